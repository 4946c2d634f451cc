"""The checkpoint file and its migrations. It holds only tensors and built-in types, and needs no download."""

import pickle
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Self

import msgspec
import torch
from torch import Tensor

from detection.config.detectors import get_detector_spec
from detection.config.recipes import drop_unused_options
from detection.data.classes import remove_class_drops
from detection.data.dataset import SourceId
from detection.data.intensity import Scaling, decode_scaling, encode_scaling
from detection.inference.checkpoint_paths import is_hub_model, resolve_checkpoint_path
from detection.inference.provenance import Provenance
from detection.inference.scale_search import ImageSides, infer_image_sides
from detection.inference.thresholds import Threshold
from detection.models.detector import Detector, build_detector
from detection.partitions.manifest import Manifest
from detection.utils.errors import UserError
from detection.utils.files import check_format_version, open_atomic

FORMAT_VERSION = 3
# Each key that a migrated file must have, and the Checkpoint field that it stores. Never rename a key.
FIELD_BY_KEY = {
    "config": "config",
    "split": "split",
    "trained_on": "trained_on",
    "trained_on_groups": "trained_on_groups",
    "trained_on_hashes": "trained_on_hashes",
    "saw_coco": "saw_coco",
    "threshold": "threshold",
    "metrics": "metrics",
    "class_names": "class_names",
    "class_ids": "class_ids",
    "data": "data",
    "weights": "weights",
    "fitted": "fitted",
    "chosen": "chosen",
    "plan": "plan",
    "intensity_scaling": "scaling",
    "image_sides": "image_sides",
    "has_transform": "has_transform",
    "shared_class_count": "shared_class_count",
    "kept_thresholds": "kept_thresholds",
    "epoch": "epoch",
    "state": "state",
}
INVALID_FILE_ERRORS = (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, TypeError, ValueError, OSError)


@dataclass(frozen=True, kw_only=True)
class Checkpoint(Provenance):
    class_names: tuple[str, ...]
    class_ids: tuple[SourceId, ...]
    data: dict[str, str]  # the dataset's fingerprint
    weights: dict[str, Tensor]  # the state dict of the exponential moving average (EMA) model
    fitted: dict[str, Any] = field(default_factory=dict)  # the constructor arguments from Detector.fit
    chosen: list[str] = field(default_factory=list)  # the names of the options that the plan set
    plan: list[str] = field(default_factory=list)  # the plan's reasons, as sentences
    scaling: Scaling = None  # the intensity scaling of images with more than 8 bits per channel
    image_sides: ImageSides | None = None  # of the training and validation images
    has_transform: bool = False  # whether the run was trained with a user's `transform`
    shared_class_count: int = 0  # the number of the dataset's classes that the --init model has
    kept_thresholds: dict[str, float] = field(default_factory=dict)  # of --keep-classes: the --init model's, by name
    epoch: int = 0
    state: dict[str, Any] | None = None  # the trainer's state for resuming; only last.pt has it

    @property
    def class_map(self) -> tuple[str, ...]:
        """The run's --map-classes. A kept class is evaluated, even if its labels were dropped for training."""
        if not self.keeps_classes:
            return self.config.map_classes
        return remove_class_drops(self.config.map_classes, self.class_names)

    @property
    def network_labels(self) -> list[list[int]]:
        """The labels that each network detects, from the newest to the oldest. Only --keep-classes gives several."""
        has_networks = self.keeps_classes and bool(self.fitted)
        return self.fitted["network_labels"] if has_networks else [list(range(len(self.class_names)))]

    @property
    def detector_description(self) -> str:
        description = super().detector_description
        network_count = len(self.network_labels)
        return f"{network_count} networks of {description}" if network_count > 1 else description

    @property
    def prediction_threshold(self) -> Threshold:
        """The default threshold for prediction. A kept class has the one that was tuned for its own network."""
        if not self.kept_thresholds:
            return self.threshold
        return dict.fromkeys(self.class_names, self.threshold) | self.kept_thresholds

    def build_model(self, **config_overrides: Any) -> Detector:
        """Build the detector with the checkpoint's weights, in eval mode."""
        model = build_detector(replace(self.config, **config_overrides), self.class_names, self.fitted)
        try:
            model.load_state_dict(self.weights)
        except RuntimeError as error:
            raise UserError(
                f"The checkpoint's weights do not match the current definition of the detector {self.config.arch}. "
                f"Use the code that it was trained with. {error}"
            ) from error
        return model.eval()

    def save(self, path: Path) -> None:
        """Write the checkpoint atomically."""
        content = {key: getattr(self, name) for key, name in FIELD_BY_KEY.items()}
        content |= {
            "format_version": FORMAT_VERSION,
            "config": asdict(self.config),
            "split": msgspec.to_builtins(self.split),
            "intensity_scaling": encode_scaling(self.scaling),
            "image_sides": tuple(self.image_sides) if self.image_sides else None,
            "anchors": self.fitted.get("anchors", []),
            "weights": {name: tensor.cpu().contiguous() for name, tensor in self.weights.items()},
        }
        try:
            with open_atomic(path) as file:
                torch.save(content, file)
        except (OSError, RuntimeError) as error:
            raise UserError(
                f"Could not write the checkpoint {path} ({error.__context__ or error}). The previous one is intact: "
                "free some disk space, and run the command again with --out and --resume."
            ) from error

    @classmethod
    def load(cls, path: Path, arch: str | None = None) -> Self:
        """Load a checkpoint file, a run directory's best.pt or a Hugging Face model.

        `arch` overrides the stored detector name, for a user's detector that is registered under another name.
        """
        if is_hub_model(path):
            from detection.inference.hub_checkpoint import load_hub_checkpoint_fields

            return cls(**load_hub_checkpoint_fields(path))
        path = resolve_checkpoint_path(path)
        hint = "Pass a run directory, or its best.pt or last.pt."
        if not path.is_file():
            raise UserError(f"The checkpoint {path} does not exist. {hint}")
        if path.suffix == ".onnx":
            raise UserError(f"{path} is an ONNX export, but this command requires a PyTorch checkpoint. {hint}")
        with path.open("rb") as file:
            try:
                return cls(**_decode_content(torch.load(file, "cpu", weights_only=True), path, arch))
            except KeyError as error:
                raise UserError(
                    f"{path} is not a valid stratadet checkpoint: it lacks the key {error.args[0]!r}. "
                    "Pass a run's unmodified best.pt or last.pt."
                ) from error
            except INVALID_FILE_ERRORS as error:
                raise UserError(f"{path} is corrupt, or is not a stratadet checkpoint. {hint}") from error


def _decode_content(content: dict[str, Any], path: Path, arch: str | None) -> dict[str, Any]:
    """Convert the content of a file of any supported version to the arguments of a Checkpoint."""
    check_format_version(path, content["format_version"], FORMAT_VERSION)
    content = _migrate_content(content)
    options = content["config"] | ({"arch": arch} if arch else {})
    config_class = get_detector_spec(options["arch"]).options
    unknown_options = sorted(options.keys() - {option.name for option in fields(config_class)})
    if unknown_options:
        raise UserError(
            f"{path} has the option {unknown_options[0]}, which the detector {options['arch']} does not define. "
            "Use the detector class that the checkpoint was trained with."
        )
    content["config"] = config_class(**options)
    content["split"] = msgspec.convert(content["split"], Manifest)
    content["intensity_scaling"] = decode_scaling(content["intensity_scaling"])
    content["image_sides"] = ImageSides(*content["image_sides"]) if content["image_sides"] else None
    return {name: content[key] for key, name in FIELD_BY_KEY.items()}


def _migrate_content(content: dict[str, Any]) -> dict[str, Any]:
    """Convert a file's content to FORMAT_VERSION. A migration adds only the keys that its version did not have."""
    if content["format_version"] < 2:
        content = _migrate_version_1(content)
    if content["format_version"] < 3:
        content = _migrate_version_2(content)
    return {"metrics": {}, "kept_thresholds": {}} | content  # optional keys


def _migrate_version_1(content: dict[str, Any]) -> dict[str, Any]:
    """Convert version 1 to version 2.

    In version 1, every detector had all options and an `anchors` buffer, epoch records were nested, and the loss
    had no separate terms.
    """
    config = content["config"]
    state = content["state"]
    is_yolov2 = config["arch"] == "yolov2"
    if state:
        state["meter"]["sums"] = {"loss": state["meter"].pop("loss")}
        for record in state["history"]:
            record["coco_ap"] = record.get("coco", {}).get("AP")
            for key in [key for key, value in record.items() if isinstance(value, dict | str | bool)]:
                del record[key]
    if not is_yolov2:
        del content["weights"]["anchors"]
        if state:
            del state["learner"]["network"]["anchors"]
    return content | {
        "config": drop_unused_options(config),
        "fitted": {"anchors": content["anchors"]} if is_yolov2 else {},
        "saw_coco": config["pretrained"],
        "chosen": [],
        "plan": [],
        "white_level": None,
        "has_transform": False,
    }


def _migrate_version_2(content: dict[str, Any]) -> dict[str, Any]:
    """Add the keys of version 3, with values that leave the run's behavior unchanged."""
    if content["state"]:
        content["state"]["initial_record"] = None
    return content | {
        "trained_on_groups": (),
        "trained_on_hashes": (),
        "shared_class_count": 0,
        "intensity_scaling": {"white_level": content["white_level"]},
        "image_sides": infer_image_sides(content["config"], content["chosen"]),
    }
