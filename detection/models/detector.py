"""The `Detector` interface that training and inference use, and the functions that register and build detectors."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from detection.config import DETECTORS, Config
from detection.config.detectors import DetectorSpec, get_detector_spec
from detection.data import Dataset
from detection.data.classes import match_classes
from detection.data.images import Size
from detection.models.planning import Plan
from detection.transforms.geometry import ResizePolicy
from detection.utils.errors import UserError

QUICK_PART_LR_SCALE = 10
MULTI_NETWORK_DETECTOR = "strata.multi_network:MultiNetworkDetector"


class Batch(NamedTuple):
    """A batch of training samples. Every image's objects are padded to the same count, with the label -1."""

    images: Tensor  # uint8 RGB, images × 3 × height × width
    boxes: Tensor  # images × objects × xyxy, in the pixels of `images`
    labels: Tensor  # images × objects, class indices from 0
    shapes: Tensor = torch.empty(0)  # images × objects × the targets of --task obb or mask; see shape_targets.py

    def to(self, device: torch.device) -> Batch:
        """Return the batch with its tensors on `device`."""
        # On devices other than CUDA, a non-blocking copy may be read before it is complete.
        return Batch(*(tensor.to(device, non_blocking=device.type == "cuda") for tensor in self))


class ParameterGroup(NamedTuple):
    """Parameters that share a learning rate."""

    parameters: list[nn.Parameter]
    lr_scale: float = 1.0  # relative to config.lr
    is_pretrained: bool = False  # if so, --opt muon updates them with AdamW


class Detector(nn.Module, ABC):
    """The base class of all detectors. A subclass must implement `loss` and `detect`; the other methods are optional.

    A run builds it as `cls(config, class_names, pretrained, **fitted)`. `pretrained` says whether to load pretrained
    weights, and is false if a checkpoint is about to be loaded. `fitted` is the dict that `fit` returned.

    Attributes:
        Options: a frozen dataclass that adds the detector's own options to `Config`.
        STRUCTURE: the options that determine the network's layers, which --init cannot change.
        FOLDS: whether `forward` takes uint8 images, which is required to verify Conv-BatchNorm fusion.
    """

    Options: ClassVar[type[Config]] = Config
    STRUCTURE: ClassVar[tuple[str, ...]] = ()
    FOLDS: ClassVar[bool] = False

    def __init__(self, config: Any = None, class_names: Sequence[str] = (), pretrained: bool = False) -> None:
        super().__init__()
        self.config = config
        self.class_names = tuple(class_names)
        self.fitted: dict[str, Any] = {}

    @abstractmethod
    def loss(self, batch: Batch) -> dict[str, Tensor]:
        """Return the loss terms by name. Their sum is minimized, and each term is logged."""

    @abstractmethod
    def detect(self, images: Tensor) -> list[Tensor]:
        """Return an N × 6 tensor per image: x1, y1, x2, y2 (in the pixels of `images`), score and label."""

    @classmethod
    def plan(cls, plan: Plan) -> None:
        """Choose options from the training data and the time limit, by calling `plan.choose(reason, **options)`."""

    @classmethod
    def fit(cls, training: Dataset, config: Any, source: Detector | None) -> dict[str, Any]:
        """Compute constructor arguments from the training data, such as anchors, as built-in Python types.

        `source` is the model of --init, if any.
        """
        return source.fitted if source else {}

    def geometry(self) -> ResizePolicy:
        """Return the policy that resizes, pads and tiles an image into the inputs of `detect`."""
        return ResizePolicy.from_config(self.config)

    def pretrained_part(self) -> nn.Module:
        """Return the module that the backbone options apply to: freezing and `backbone_lr_scale`."""
        return getattr(self, "backbone", None) or nn.Identity()

    def quick_part(self) -> nn.Module:
        """Return a module outside `pretrained_part` that is trained at 10 times the learning rate."""
        return nn.Identity()

    def get_parameter_groups(self) -> list[ParameterGroup]:
        """Return the optimizer's parameter groups: `pretrained_part`, the remaining parameters, and `quick_part`."""
        backbone_parameters = list(self.pretrained_part().parameters())
        quick_parameters = list(self.quick_part().parameters())
        grouped = {*backbone_parameters, *quick_parameters}
        is_pretrained = self.config.starts_pretrained
        return [
            ParameterGroup(backbone_parameters, self.config.backbone_lr_scale if is_pretrained else 1, is_pretrained),
            ParameterGroup([parameter for parameter in self.parameters() if parameter not in grouped]),
            ParameterGroup(quick_parameters, QUICK_PART_LR_SCALE),
        ]

    def class_rows(self, name: str, weights: Tensor) -> Tensor | None:
        """Return a view of `weights` whose last rows are one per class, or None if they do not depend on the classes.

        `name` is the key of `weights` in the state dict.
        """
        return None

    def take_over(self, source: Detector) -> None:
        """Copy the weights of `source`. Classes that both models have keep their outputs; others stay initialized."""
        source_labels = match_classes(self.class_names, source.class_names)
        source_state = source.state_dict()
        for name, weights in self.state_dict().items():
            if name not in source_state:
                continue
            rows = self.class_rows(name, weights)
            if rows is None:
                if weights.shape == source_state[name].shape:
                    weights.copy_(source_state[name])
                elif name.startswith("backbone."):  # a transformer's position embeddings
                    raise UserError(
                        f"The backbone of --init has a fixed input size. Pass --img-size {source.config.img_size}."
                    )
                continue
            source_rows = source.class_rows(name, source_state[name])
            if self.fitted == source.fitted and source_rows is not None:
                offset = len(rows) - len(self.class_names)  # the box or background rows come first
                rows[:offset] = source_rows[:offset]
                for label, source_label in source_labels.items():
                    rows[offset + label] = source_rows[offset + source_label]

    def probe(self, size: Size | None = None) -> Tensor:
        """Return a dummy input for tracing: one random uint8 image of `size`, by default the training sample size."""
        width, height = size or self.config.sample_size
        noise = torch.randint(256, (1, height, width, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
        return noise.permute(0, 3, 1, 2).to(next(self.parameters()).device)

    @torch.no_grad()
    def size(self) -> dict[str, int]:
        """Count the `parameters`, and the multiply-accumulate operations (`macs`) of `detect` on one input."""
        with FlopCounterMode(display=False) as counter:
            self.eval().detect(self.probe(self.config.input_size))
        parameter_count = sum(parameter.numel() for parameter in self.parameters())
        return {"parameters": parameter_count, "macs": counter.get_total_flops() // 2}


def register[Registered: type[Detector] | Detector](name: str) -> Callable[[Registered], Registered]:
    """Return a decorator that registers a Detector as `arch=name`, for training and for loading its checkpoints.

    Example:
        @detection.register("mine")
        class Mine(detection.Detector): ...
    """

    def register_detector(detector: Registered) -> Registered:
        if name in DETECTORS and isinstance(DETECTORS[name].detector, str):
            raise UserError(f"{name!r} is the name of a built-in detector. Register yours under another name.")
        DETECTORS[name] = DetectorSpec(detector.Options, detector)
        return detector

    return register_detector


def resolve_arch(model: str | type[Detector] | Detector) -> str:
    """Return the registered name of `model`. An unregistered model is first registered under its class name."""
    if isinstance(model, str):
        return model
    model_class = model if isinstance(model, type) else type(model)
    if not issubclass(model_class, Detector):
        raise UserError(
            f"model= must be a subclass or an instance of detection.Detector, and {model_class.__name__} is neither."
        )
    name = next((name for name, spec in DETECTORS.items() if spec.detector is model), model_class.__name__)
    register(name)(model)
    return name


def get_registered_detector(arch: str) -> Any:
    """Return the class or instance that is registered as `arch`. Only built-in modules are imported by name."""
    detector = get_detector_spec(arch).detector
    return _import_detector(detector) if isinstance(detector, str) else detector


def _import_detector(name: str) -> Any:
    """Import the built-in detector `module:class`. Its module imports this one, so it is loaded on demand."""
    module_name, _, class_name = name.partition(":")
    return getattr(import_module(f"detection.models.{module_name}"), class_name)


def build_detector(
    config: Config, class_names: Sequence[str], fitted: dict[str, Any], pretrained: bool = False
) -> Detector:
    """Build the detector `config.arch`, seeded by `config.seed` and without changing the global random state.

    Weights are downloaded only if `pretrained` is true.
    """
    detector = get_registered_detector(config.arch)
    if config.keep_classes and fitted:
        detector = _import_detector(MULTI_NETWORK_DETECTOR)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(config.seed)
        if isinstance(detector, type):
            model = detector(config, class_names, pretrained, **fitted)
        else:
            model = copy.deepcopy(detector)
    model.config = config
    model.class_names = tuple(class_names)
    model.fitted = fitted
    return model
