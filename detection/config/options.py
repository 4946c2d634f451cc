"""The training options that all detectors share, in sections. A section's docstring is its title in --help."""

import math
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from msgspec import Meta

from detection.utils.errors import UserError

PositiveInt = Annotated[int, Meta(ge=1)]
NonNegativeInt = Annotated[int, Meta(ge=0)]
PositiveFloat = Annotated[float, Meta(gt=0, le=1e12)]
NonNegativeFloat = Annotated[float, Meta(ge=0, le=1e12)]
Fraction = Annotated[float, Meta(ge=0, le=1)]
ZoomFactor = Annotated[float, Meta(ge=1, le=10)]
Precision = Literal["auto", "fp32", "bf16", "fp16"]
TaskName = Literal["box", "obb", "mask"]
ResizeMode = Literal["stretch", "letterbox"]
OptimizerName = Literal["sgd", "adamw", "muon", "radam", "tadam", "adamp", "adabelief"]
ScheduleName = Literal["onecycle", "cosine", "linear"]

DEFAULT_ARCH = "strata"
MAY_CHANGE_ON_RESUME = ("device", "workers", "compile", "save_every", "tensorboard", "mlflow", "wandb")
STRIDE = 32  # the width and height of a network input are multiples of this


def define_option(default: Any, help_text: str, short_flag: str | None = None) -> Any:
    """Return a dataclass field that carries its --help text."""
    return field(default=default, metadata={"help": help_text, "short": short_flag})


@dataclass(frozen=True)
class ModelConfig:
    """Model"""

    arch: str = define_option(
        DEFAULT_ARCH,
        "the detector architecture. yolov2 without a recipe is the network of the YOLOv2 paper, "
        "and a --config file without an arch key selects it",
    )
    task: TaskName = define_option("box", "what to predict for each object: a box, an oriented box or a mask")
    init: str | None = define_option(
        None, "fine-tune this run directory, checkpoint, strata-coco or hf:OWNER/NAME on the dataset"
    )
    keep_classes: bool = define_option(
        False, "with --init, keep detecting that model's classes, although the dataset has no labels for them"
    )
    pretrained_backbone: bool = define_option(True, "initialize the backbone with its pretrained weights")
    backbone_weights: str | None = define_option(
        None, "load the backbone weights from this PyTorch or Darknet file instead of downloading them"
    )
    freeze_backbone: bool = define_option(False, "freeze the whole backbone and train only the head")
    freeze_until: Literal[0, 2, 4, 8, 16, 32] = define_option(0, "freeze the backbone's stages up to this stride")
    freeze_blocks: NonNegativeInt = define_option(0, "freeze the first N blocks of a transformer backbone")
    freeze_depthwise: bool = define_option(
        False, "freeze a pretrained backbone's depthwise kernels larger than 3×3, which speeds up training"
    )
    freeze_norm: bool = define_option(
        False, "freeze a pretrained backbone's BatchNorm statistics, which speeds up training"
    )
    nms_iou: Fraction = define_option(0.45, "the IoU threshold of per-class non-maximum suppression (NMS)")
    max_detections: PositiveInt = define_option(300, "the maximum number of detections per image")


@dataclass(frozen=True)
class InputConfig:
    """Input"""

    img_size: Annotated[int, Meta(ge=64, le=4096, multiple_of=STRIDE)] = define_option(
        416, "the longer side of the network input, in pixels"
    )
    aspect: Annotated[float, Meta(ge=0.05, le=20)] = define_option(
        1.0, "the aspect ratio (width / height) of the network input"
    )
    resize: ResizeMode = define_option(
        "stretch", "how an image is resized to the input; letterbox keeps its aspect ratio and pads it"
    )
    min_scale: Annotated[float, Meta(ge=0, le=8)] = define_option(
        0.0, "the minimum resize factor with letterbox; an image that then exceeds the input is split into tiles"
    )
    crop_size: Annotated[int, Meta(ge=0, le=4096, multiple_of=STRIDE)] = define_option(
        0, "train on crops of at most this width and height; 0 trains on the whole input"
    )

    @property
    def input_size(self) -> tuple[int, int]:
        """The width and height of the network input."""
        side_ratio = min(self.aspect, 1 / self.aspect)
        shorter_side = STRIDE * max(2, math.ceil(self.img_size * side_ratio / STRIDE - 0.05))
        return (self.img_size, shorter_side) if self.aspect >= 1 else (shorter_side, self.img_size)

    @property
    def sample_size(self) -> tuple[int, int]:
        """The width and height of a training sample."""
        width, height = (min(side, self.crop_size or side) for side in self.input_size)
        return width, height


@dataclass(frozen=True)
class AugmentConfig:
    """Augmentation"""

    flip: Fraction = define_option(
        0.5, "the probability of a horizontal flip; the plan sets 0 if flipping may change an object's class"
    )
    zoom: ZoomFactor = define_option(1.5, "the maximum factor of random scaling, up or down")
    rotate: Annotated[float, Meta(ge=0, le=180)] = define_option(
        0.0, "the maximum random rotation in degrees, with --task obb or mask; the plan may set 180 for obb"
    )
    shift: Fraction = define_option(0.1, "the maximum random translation, as a fraction of the sample size")
    colour: Fraction = define_option(0.3, "the strength of color jitter (brightness, contrast and saturation)")
    focus: Fraction = define_option(
        0.0, "the probability that a crop is positioned to contain an object; rare classes are preferred"
    )
    crops_per_image: PositiveInt = define_option(
        1, "the number of consecutive samples that are cropped from one decoded image"
    )
    max_background: Fraction = define_option(
        1.0, "the maximum fraction of samples drawn from background images (those with no objects)"
    )
    balance_classes: Fraction = define_option(
        0.0, "oversample the images of rare classes: 0 samples all images equally, and 1 all classes about equally"
    )
    mosaic: Fraction = define_option(0.0, "the probability that a sample is a mosaic of four images")
    mosaic_until: Fraction = define_option(1.0, "disable mosaic augmentation after this fraction of the run")
    multi_scale: Annotated[float, Meta(ge=0, le=0.5)] = define_option(
        0.0, "vary the sample size of each batch at random by up to this fraction"
    )
    start_scale: Annotated[float, Meta(ge=0.25, le=1)] = define_option(
        1.0,
        "progressive resizing: start at this fraction of the sample size, and reach the full size at 75% of the run",
    )


@dataclass(frozen=True)
class OptimConfig:
    """Optimization"""

    opt: OptimizerName = define_option("adamw", "the optimizer")
    lr: PositiveFloat = define_option(1e-3, "the peak learning rate")
    backbone_lr_scale: PositiveFloat = define_option(
        1.0, "a pretrained backbone's learning rate, as a multiple of --lr"
    )
    weight_decay: NonNegativeFloat | None = define_option(
        None, "the weight decay (default: 0.05 for adamw, muon and radam, 0.0005 for sgd, otherwise 0)"
    )
    sched: ScheduleName = define_option("cosine", "the learning-rate schedule")
    warmup: Annotated[float, Meta(ge=0, lt=1)] | None = define_option(
        None, "the learning-rate warmup, as a fraction of the run (default: 0.3 for onecycle, otherwise 0.05)"
    )
    batch_size: PositiveInt = define_option(16, "the total batch size over all GPUs", "-b")
    accumulate: PositiveInt = define_option(1, "accumulate the gradients of this many batches per optimizer step")
    clip_grad: NonNegativeFloat = define_option(10.0, "the maximum gradient norm; 0 disables clipping")
    ema: Annotated[float, Meta(ge=0, lt=1)] = define_option(
        0.9995, "the decay of the weights' exponential moving average (EMA), which is validated and saved"
    )
    epochs: PositiveInt | None = define_option(
        None, "the number of epochs (default: derived from --time-limit or --samples)"
    )
    epoch_repeats: PositiveInt = define_option(
        1, "the number of passes over the training images per epoch; validation runs once per epoch"
    )
    val_images: NonNegativeInt = define_option(
        0, "validate each epoch on a subset of this many images, and the best epoch on all; 0 always uses all"
    )
    samples: PositiveInt = define_option(
        200_000, "without --epochs, train on about this many samples in total, within 10 to 150 epochs"
    )
    time_limit: PositiveFloat | None = define_option(
        None, "finish within this many seconds; the plan and the learning-rate schedule adapt to the limit"
    )


@dataclass(frozen=True)
class RunConfig:
    """Run"""

    split: str | None = define_option(
        None,
        "how to select the validation images: milp (class-balanced), greedy, random, official or a split.json "
        "(default: the dataset's predefined train and val partitions, otherwise milp)",
    )
    group_by: str | None = define_option(
        None, "keep related images in one partition: a regular expression on file names, FILE.csv, field:NAME or none"
    )
    labels_corrected: bool = define_option(
        False, "allow annotation files that are still marked as model-labelled in the val and test partitions"
    )
    exif: Literal["apply", "ignore"] | None = define_option(
        None, "whether the annotation tool applied the images' EXIF orientation"
    )
    map_classes: tuple[str, ...] = define_option((), "rename or merge classes with OLD=NEW, or drop one with OLD=")
    seed: Annotated[int, Meta(ge=0, le=2**31 - 1)] = define_option(
        0, "the random seed of the split, the initial weights and the augmentation"
    )
    best_metric: Literal["coco_ap", "voc_map", "voc07_map", "det_err", "loc_err", "last"] = define_option(
        "coco_ap", "the validation metric that selects best.pt; coco_ap is mAP50-95 and voc_map is mAP50"
    )
    patience: PositiveInt | None = define_option(
        None, "early stopping: stop after this many epochs without an improvement in --best-metric"
    )
    save_every: PositiveFloat = define_option(300.0, "the maximum interval between saves of last.pt, in seconds")
    tensorboard: bool = define_option(
        False, "also write TensorBoard logs to the run directory; requires the tensorboard extra"
    )
    mlflow: bool = define_option(
        False, "also log the run to MLflow, at MLFLOW_TRACKING_URI or else in ./mlflow.db; requires the mlflow extra"
    )
    wandb: bool = define_option(False, "also log the run to Weights & Biases; requires the wandb extra")
    sync_bn: bool = define_option(False, "synchronize BatchNorm statistics over all ranks; CUDA only")
    threshold: Fraction | None = define_option(
        None, "store this score threshold instead of the one tuned on the validation images"
    )
    fixed_threshold: Fraction | None = define_option(None, "also report the error rates at this score threshold")
    device: str = define_option("auto", "the device to run on: auto, cpu, cuda, cuda:1 or mps")
    precision: Precision = define_option(
        "auto", "the floating-point format; auto trains in mixed precision if supported, and evaluates in fp32"
    )
    compile: bool = define_option(False, "train with torch.compile, which adds a minute or two of start-up time")
    workers: NonNegativeInt | None = define_option(
        None, "the number of data loader workers (default: 0 on a CPU, otherwise one per core)", "-j"
    )


@dataclass(frozen=True)
class Config(RunConfig, OptimConfig, AugmentConfig, InputConfig, ModelConfig):
    """The options of all sections in one flat namespace. A detector adds its own options in a subclass."""

    def __post_init__(self) -> None:
        is_frozen = self.frozen_stride or self.freeze_blocks or self.freeze_depthwise or self.freeze_norm
        if is_frozen and not self.starts_pretrained:
            raise UserError(
                "A backbone with random weights cannot be frozen. Pass --backbone-weights FILE, remove "
                "--no-pretrained-backbone, or remove the --freeze-* option (--no-freeze-backbone overrides a recipe's)."
            )
        if self.keep_classes and not self.init:
            raise UserError("--keep-classes requires --init, the model whose classes are kept. Pass --init RUN.")
        if self.keep_classes and self.arch != DEFAULT_ARCH:
            raise UserError(
                f"--keep-classes supports only --arch {DEFAULT_ARCH}, but this run has arch={self.arch}. "
                f"Remove --keep-classes, or pass a {DEFAULT_ARCH} model as --init."
            )
        if self.task != "box" and self.arch != DEFAULT_ARCH:
            raise UserError(
                f"--task {self.task} supports only --arch {DEFAULT_ARCH}, but this run has arch={self.arch}. "
                "Remove --arch or the recipe that sets it, or pass --task box."
            )
        if self.task != "box" and self.keep_classes:
            raise UserError(f"--keep-classes supports only --task box, not --task {self.task}. Remove --keep-classes.")
        if self.task == "box" and self.rotate:
            raise UserError(
                f"--rotate {self.rotate:g} requires --task obb or --task mask, since the box of a rotated object is "
                "unknown. Pass --rotate 0."
            )
        if self.min_scale and self.resize != "letterbox":
            raise UserError(f"--min-scale {self.min_scale:g} requires --resize letterbox, not --resize {self.resize}.")

    @property
    def starts_from_coco(self) -> bool:
        """Whether training starts from detector weights that were pretrained on COCO."""
        return False

    @property
    def starts_pretrained(self) -> bool:
        """Whether the backbone starts from trained rather than random weights."""
        return bool(self.init or self.starts_from_coco or self.pretrained_backbone or self.backbone_weights)

    @property
    def frozen_stride(self) -> int:
        """The stride up to which the backbone is frozen. freeze_blocks overrides any freeze_until below 32."""
        if self.freeze_backbone or self.freeze_until == 32:
            return 32
        return 0 if self.freeze_blocks else self.freeze_until


SECTIONS = (ModelConfig, InputConfig, AugmentConfig, OptimConfig, RunConfig)
