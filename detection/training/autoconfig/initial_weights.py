"""The rule for the default detector's initial weights: strata-coco, or an ImageNet backbone alone."""

from collections.abc import Mapping
from typing import Any

from detection.config.detectors import StrataConfig
from detection.data import Dataset
from detection.data.classes import match_classes
from detection.inference.checkpoint import Checkpoint
from detection.inference.checkpoint_paths import BUNDLED_NAME, BUNDLED_PATH
from detection.models.planning import Plan
from detection.partitions.fingerprint import TrainingImageHashes
from detection.utils.errors import UserError, format_count

# strata-coco has the default network, and replaces the pretrained backbone.
REQUIRED_DEFAULTS = ("backbone", "neck_width", "pretrained_backbone", "backbone_weights")


def plan_initial_weights(plan: Plan) -> None:
    """Start from strata-coco if it fits the network, and was trained on none of the evaluation images."""
    config = plan.config
    if config.init or ("pretrained" in plan.given and not config.pretrained):
        return
    for name in REQUIRED_DEFAULTS:
        if getattr(config, name) != getattr(StrataConfig, name):
            if config.pretrained:
                raise UserError(
                    f"--pretrained starts from {BUNDLED_NAME}, which requires {name}={getattr(StrataConfig, name)}, "
                    f"but this run has {name}={getattr(config, name)}. Change that option, or pass --no-pretrained."
                )
            return

    leaked_files = [file for dataset in plan.evaluation_datasets for file in _find_coco_files(dataset)]
    if leaked_files:
        leak = (
            f"{BUNDLED_NAME} was trained on {format_count(len(leaked_files), 'image')} of validation or test "
            f"(first: {leaked_files[0]})"
        )
        if config.pretrained:
            raise UserError(f"{leak}, which would inflate the metrics. Remove those images, or pass --no-pretrained.")
        plan.choose(f"{leak}, so the run starts from the ImageNet backbone", pretrained=False)
        return

    class_names = plan.training.class_names
    checkpoint = Checkpoint.load(BUNDLED_PATH)
    shared_count = len(match_classes(class_names, checkpoint.class_names))
    plan.is_fine_tuning = shared_count == len(class_names)
    plan.initial_resize = checkpoint.config.resize
    if plan.is_fine_tuning:
        # In 105 s on VOC2007, mAP50-95 was 39.0 at this size, and 35.4 at the 224 px that the budget suggests.
        plan.min_img_size = checkpoint.config.img_size
    classes = f"{shared_count} of the dataset's {format_count(len(class_names), 'class')}"
    plan.choose(f"the run starts from {BUNDLED_NAME}, which has outputs for {classes}", pretrained=True)


def has_bundled_network(options: Mapping[str, Any]) -> bool:
    """Return whether a run with `options` can start from strata-coco. A missing option has its default."""
    return all(options[name] == getattr(StrataConfig, name) for name in REQUIRED_DEFAULTS if name in options)


def _find_coco_files(dataset: Dataset) -> list[str]:
    """Return the files that are COCO training images, under any name and at any size."""
    return dataset.files[TrainingImageHashes((), coco=True).match_images(dataset)].tolist()
