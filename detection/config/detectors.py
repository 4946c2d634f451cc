"""The detector registry, and the options of the built-in detectors.

The options are defined apart from the networks, so that --help and option validation do not import torch.
"""

from dataclasses import dataclass, fields
from typing import Annotated, Any, Literal, NamedTuple

from msgspec import Meta

from detection.config.options import (
    Config,
    Fraction,
    NonNegativeFloat,
    OptimizerName,
    PositiveFloat,
    PositiveInt,
    ResizeMode,
    ScheduleName,
    ZoomFactor,
    define_option,
)
from detection.utils.errors import UserError, suggest_closest

DARKNET = "darknet19"
BACKBONE_HELP = "the backbone: darknet19 or the name of any timm model"
PRETRAINED_HELP = "initialize the whole detector with its COCO weights, which for --arch strata are strata-coco"
ChannelCount = Annotated[int, Meta(ge=16, multiple_of=16)]


def override_default(name: str, default: Any) -> Any:
    """Return the shared option `name` with another default and the same help text."""
    (metadata,) = (field.metadata for field in fields(Config) if field.name == name)
    return define_option(default, metadata["help"], metadata["short"])


@dataclass(frozen=True)
class StrataConfig(Config):
    """The default detector, --arch strata"""

    resize: ResizeMode = override_default("resize", "letterbox")
    nms_iou: Fraction = override_default("nms_iou", 0.55)
    focus: Fraction = override_default("focus", 0.85)
    zoom: ZoomFactor = override_default("zoom", 1.4)
    shift: Fraction = override_default("shift", 0.05)
    opt: OptimizerName = override_default("opt", "muon")
    lr: PositiveFloat = override_default("lr", 8e-3)
    backbone_lr_scale: PositiveFloat = override_default("backbone_lr_scale", 0.05)
    sched: ScheduleName = override_default("sched", "linear")
    batch_size: PositiveInt = override_default("batch_size", 8)
    backbone: str = define_option("mobilenetv3_large_100.ra_in1k", BACKBONE_HELP)
    pretrained: bool = define_option(False, PRETRAINED_HELP)
    neck_width: ChannelCount = define_option(
        64, "the channels of the feature pyramid at stride 8; each coarser level has 1.5 times as many"
    )
    finest_stride: Literal[4, 8] = define_option(
        8, "the stride of the finest pyramid level; 4 adds a level for objects of a few pixels"
    )
    shape_lr_scale: PositiveFloat = define_option(
        1.0, "the learning rate of the head of --task obb or mask, as a multiple of --lr"
    )
    vit_adapter: bool = define_option(
        False, "run a plain ViT backbone at any input size, with features from four depths and a convolutional stem"
    )
    layer_decay: Annotated[float, Meta(gt=0, le=1)] = define_option(
        1.0, "with --vit-adapter, the learning rate of each pretrained block as a multiple of the next block's"
    )

    @property
    def starts_from_coco(self) -> bool:
        return self.pretrained


@dataclass(frozen=True)
class YoloConfig(Config):
    """YOLOv2, --arch yolov2"""

    arch: str = override_default("arch", "yolov2")
    backbone: str = define_option(DARKNET, BACKBONE_HELP)
    head: Literal["paper", "light"] = define_option(
        "paper", "the head design; light reduces the backbone's channels before the first 3×3 convolution"
    )
    head_width: ChannelCount = define_option(1024, "the number of channels in the head")
    dilation: PositiveInt = define_option(
        1, "the dilation of the head's second 3×3 convolution, which enlarges the receptive field at no cost"
    )
    grid_stride: Literal[0, 8, 16, 32] = define_option(
        32, "the stride of the finest output grid; 16 and 8 suit small objects, and 0 selects it by object size"
    )
    anchors: Literal["auto", "paper", "fit"] = define_option(
        "auto", "the anchor boxes; auto fits them to the dataset if the paper's five match it poorly or are too few"
    )
    cache_features: bool = define_option(
        False, "compute a frozen backbone's features once per image; disables all augmentation except flips"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.cache_features and (self.frozen_stride < 32 or self.resize != "stretch"):
            raise UserError("--cache-features requires --freeze-backbone and --resize stretch.")
        if self.anchors == "paper" and self.grid_stride != 32:
            raise UserError(
                f"--anchors paper requires --grid-stride 32, but grid_stride={self.grid_stride}. "
                "Pass --grid-stride 32 or --anchors auto."
            )


@dataclass(frozen=True)
class TorchvisionConfig(Config):
    """torchvision's detectors"""

    pretrained: bool = define_option(False, PRETRAINED_HELP)

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("freeze_until", "freeze_blocks", "multi_scale", "crop_size", "compile"):
            if getattr(self, name):
                raise UserError(
                    f"The option {name} does not apply to --arch {self.arch}. Remove it from the flags or the recipe."
                )

    @property
    def starts_from_coco(self) -> bool:
        return self.pretrained


@dataclass(frozen=True)
class HubConfig(Config):
    """Hub detectors, --init hf:OWNER/NAME"""

    lr: PositiveFloat = override_default("lr", 1e-4)
    backbone_lr_scale: PositiveFloat = override_default("backbone_lr_scale", 0.1)
    clip_grad: NonNegativeFloat = override_default("clip_grad", 0.1)
    batch_size: PositiveInt = override_default("batch_size", 4)
    samples: PositiveInt = override_default("samples", 30_000)


class DetectorSpec(NamedTuple):
    """An entry of the detector registry."""

    options: type[Config]
    detector: Any  # a Detector subclass or instance; for a built-in one, "module:class" relative to detection.models


TORCHVISION_ARCHS = (
    "fasterrcnn_resnet50_fpn_v2",
    "retinanet_resnet50_fpn_v2",
    "fcos_resnet50_fpn",
    "ssdlite320_mobilenet_v3_large",
)
TORCHVISION_SPEC = DetectorSpec(TorchvisionConfig, "adapters.torchvision_adapter:TorchvisionDetector")
DETECTORS = {
    "strata": DetectorSpec(StrataConfig, "strata:Strata"),
    "yolov2": DetectorSpec(YoloConfig, "yolov2:Yolo"),
    **dict.fromkeys(TORCHVISION_ARCHS, TORCHVISION_SPEC),
    "hub": DetectorSpec(HubConfig, "adapters.hub:HubDetector"),
}


def get_detector_spec(arch: str) -> DetectorSpec:
    if arch not in DETECTORS:
        raise UserError(
            f"Unknown detector {arch!r}.{suggest_closest(arch, DETECTORS)} Choose from {', '.join(DETECTORS)}. "
            "For a custom detector, first import the file that registers it, or pass it as model=."
        )
    return DETECTORS[arch]
