"""Which of transformers' detector families are supported, and which input sizes their networks accept."""

import math
from typing import Any, NamedTuple

from detection.utils.errors import UserError

SUPPORTED_MODELS_HINT = "Choose a model such as DETR, RT-DETR, D-FINE, RF-DETR or YOLOS"
SOFTMAX_FAMILIES = ("detr", "table-transformer", "yolos")  # the others score each class with a sigmoid
TEXT_DETECTOR_PREFIX = "pp_ocr"
INFERENCE_ONLY_PREFIX = "pp_doclayout"  # their forward raises when it is given labels


def require_supported_family(family: str) -> None:
    """Raise UserError unless a network whose `model_type` is `family` predicts boxes of fixed classes."""
    from transformers.models.auto import CONFIG_MAPPING, modeling_auto

    if family in modeling_auto.MODEL_FOR_ZERO_SHOT_OBJECT_DETECTION_MAPPING_NAMES:
        raise UserError(
            f"model_type {family!r} is a zero-shot detector, which needs text prompts and has no classes of its own. "
            f"Those are not supported. {SUPPORTED_MODELS_HINT}."
        )
    if family not in CONFIG_MAPPING:
        raise UserError(
            f"transformers has no detector of the type {family!r}, and a repository's own code is never run. "
            f"{SUPPORTED_MODELS_HINT}, or upgrade transformers."
        )
    if family not in modeling_auto.MODEL_FOR_OBJECT_DETECTION_MAPPING_NAMES:
        raise UserError(f"model_type {family!r} is not an object detector. {SUPPORTED_MODELS_HINT}.")
    if family.startswith(TEXT_DETECTOR_PREFIX):
        raise UserError(
            f"model_type {family!r} is an OCR text detector, which outputs a probability map and no class scores. "
            f"Those are not supported. {SUPPORTED_MODELS_HINT}."
        )


def require_trainable_family(family: str) -> None:
    if family.startswith(INFERENCE_ONLY_PREFIX):
        raise UserError(
            f"model_type {family!r} cannot be fine-tuned, since transformers has no loss for it. It works with predict "
            f"and evaluate. {SUPPORTED_MODELS_HINT} for --init."
        )


class InputConstraints(NamedTuple):
    """The input sizes that a network accepts. Sizes are (height, width), in pixels."""

    multiple: int = 1  # of both sides
    strides: tuple[float, ...] = (1,)  # of the feature maps
    min_cell_count: int = 0  # over all feature maps, since each query starts from a cell of its own
    fixed_size: tuple[int, int] | None = None

    def compute_valid_size(self, height: int, width: int) -> tuple[int, int]:
        """Return the nearest size that the network accepts. A valid size is returned unchanged."""
        if self.fixed_size:
            return self.fixed_size
        scale = 1.0
        while True:
            rows, columns = (self.multiple * max(1, round(side * scale / self.multiple)) for side in (height, width))
            cell_count = sum(math.ceil(rows / stride) * math.ceil(columns / stride) for stride in self.strides)
            if cell_count >= self.min_cell_count:
                return rows, columns
            scale *= 1.02


def get_input_constraints(config: Any) -> InputConstraints:
    """Derive the constraints from a transformers config."""
    if config.model_type == "rf_detr":
        patch_size = config.backbone_config.patch_size
        return InputConstraints(patch_size * config.backbone_config.num_windows, (patch_size,), config.num_queries)
    if config.model_type == "lw_detr":
        patch_size = config.backbone_config.patch_size
        strides = tuple(patch_size / factor for factor in config.projector_scale_factors)
        return InputConstraints(patch_size * config.backbone_config.num_windows_side, strides, config.num_queries)
    if hasattr(config, "feat_strides"):  # RT-DETR and its descendants
        strides = tuple(config.feat_strides)
        while len(strides) < config.num_feature_levels:
            strides += (2 * strides[-1],)
        fixed_size = tuple(config.anchor_image_size) if config.anchor_image_size else None
        return InputConstraints(max(config.feat_strides), strides, config.num_queries, fixed_size)
    if getattr(config, "two_stage", False):  # Deformable DETR
        levels = (32,) if config.num_feature_levels == 1 else (8, 16, 32, 64)[: config.num_feature_levels]
        return InputConstraints(1, levels, config.two_stage_num_proposals)
    return InputConstraints()
