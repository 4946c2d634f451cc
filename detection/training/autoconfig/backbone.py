"""Rules for the backbone: which one to use, and which of its layers to freeze."""

import math

from detection.models.backbones import count_transformer_blocks
from detection.models.planning import Plan
from detection.models.vit import get_vit_options
from detection.training.autoconfig.cost_model import (
    LARGE_BACKBONE,
    PIXELS_PER_CORE_SECOND,
    SMALL_BACKBONE,
    compute_budget_side,
    estimate_budget_seconds,
    is_cpu_speed,
)

LARGE_BACKBONE_SECONDS = 2500  # the compute budget from which the large backbone is the more accurate one
SHORT_RUN_PASSES = 3  # a run with fewer passes over the training images is limited by speed, not by overfitting
VIT_LAYER_DECAY = 0.8
FROZEN_FRACTION_BY_STRIDE = {2: 0.125, 4: 0.25, 8: 0.5, 16: 0.75}  # of a transformer's blocks


def plan_backbone(plan: Plan) -> None:
    """Choose the default detector's pretrained backbone and its neck width."""
    if get_vit_options(plan.config.backbone):
        plan.choose("a plain ViT has one resolution, and needs a convolutional stem for detail", vit_adapter=True)
    if not plan.config.starts_pretrained:
        return
    if plan.config.vit_adapter:
        plan.choose("earlier blocks have more general features, and need less training", layer_decay=VIT_LAYER_DECAY)
    if not plan.config.pretrained:
        _plan_large_backbone(plan)
    if plan.config.backbone != SMALL_BACKBONE:
        reason = "backbones other than MobileNetV3-Large get a wider neck and a lower backbone learning rate"
        plan.choose(reason, neck_width=96, backbone_lr_scale=0.015)


def plan_freezing(plan: Plan) -> None:
    """Choose the frozen layers of a pretrained backbone."""
    if not plan.config.starts_pretrained:
        return
    is_cpu = is_cpu_speed(plan)
    reason = "BatchNorm statistics, and on a CPU large depthwise kernels, are slow to train and add little accuracy"
    # Freezing the BatchNorm statistics raised mAP50-95 on pothole from 21.5 to 24.0.
    plan.choose(reason, freeze_depthwise=is_cpu, freeze_norm=True)

    if {"freeze_until", "freeze_blocks"} & plan.given:
        return
    budget_seconds = estimate_budget_seconds(plan)
    sample_count = budget_seconds * PIXELS_PER_CORE_SECOND / compute_budget_side(budget_seconds) ** 2
    # mAP50-95 at stride 16 against 4: 17.4 against 15.4 in under one pass (VOC2007), 22.1 against 26.4 in several.
    if plan.config.time_limit and sample_count < SHORT_RUN_PASSES * len(plan.training):
        reason = (
            f"the time limit allows about {sample_count / len(plan.training):.2g} passes over the training images; "
            f"below {SHORT_RUN_PASSES}, more layers are frozen for speed"
        )
        _choose_frozen_layers(plan, 16, reason)
    else:
        stride = 8 if is_cpu and plan.config.backbone == LARGE_BACKBONE else 4
        _choose_frozen_layers(plan, stride, "the first pretrained layers detect edges and colors, and need no training")


def convert_frozen_stride(plan: Plan) -> None:
    """Convert an explicit --freeze-until to a transformer's blocks. It stays set, so the same command resumes."""
    stride = plan.config.freeze_until
    if stride in FROZEN_FRACTION_BY_STRIDE and count_transformer_blocks(getattr(plan.config, "backbone", "")):
        _choose_frozen_layers(plan, stride, f"--freeze-until {stride} is converted, since a transformer has one stride")


def _plan_large_backbone(plan: Plan) -> None:
    config = plan.config
    budget_seconds = estimate_budget_seconds(plan, backbone_cost=1) if config.time_limit else math.inf
    if not config.time_limit:
        reason = "without --time-limit, the larger and more accurate backbone is used"
    elif budget_seconds >= LARGE_BACKBONE_SECONDS:
        reason = (
            f"the time limit equals {budget_seconds:,.0f} s on one CPU core; "
            f"from {LARGE_BACKBONE_SECONDS:,} s, the larger backbone is more accurate"
        )
    elif config.backbone_weights:
        reason = "--backbone-weights must match the backbone, so the time limit does not select a smaller one"
    else:
        return
    plan.choose(reason, backbone=LARGE_BACKBONE)


def _choose_frozen_layers(plan: Plan, stride: int, reason: str) -> None:
    """Freeze the backbone up to `stride`, or the corresponding fraction of a transformer's blocks."""
    block_count = count_transformer_blocks(plan.config.backbone)
    if block_count:
        fraction = FROZEN_FRACTION_BY_STRIDE[stride]
        reason = f"{reason} ({fraction:.0%} of the backbone's {block_count} blocks)"
        plan.choose(reason, freeze_blocks=round(block_count * fraction))
    else:
        plan.choose(reason, freeze_until=stride)
