"""Estimates of the default detector's training time, and of the input size that a compute budget allows."""

import math

from detection.config.detectors import StrataConfig
from detection.models.planning import Plan
from detection.utils import distributed

SMALL_BACKBONE = StrataConfig.backbone
LARGE_BACKBONE = "convnext_tiny.in12k_ft_in1k"
# The relative training time per pixel. ViT-S has about as many operations per pixel as ConvNeXt-T.
BACKBONE_COSTS = {SMALL_BACKBONE: 1, LARGE_BACKBONE: 7, "vit_small_patch14_dinov2.lvd142m": 7}
DEFAULT_BACKBONE_COST = 3
PIXELS_PER_CORE_SECOND = 1.4e6  # the reference CPU core's training throughput at cost 1, for a typical input
# Once the input is known, a sample's time on that core is estimated from these two.
SECONDS_PER_SAMPLE = 0.013  # for the refiner and the optimizer, which dominate on small crops
SECONDS_PER_PIXEL = 0.9e-6
MAX_CPU_SPEED = 20  # in reference cores; a faster rank is treated as a GPU
# A budget of REFERENCE_SECONDS is best spent on square inputs of REFERENCE_SIDE pixels.
REFERENCE_SECONDS = 450
REFERENCE_SIDE = 304
MAX_BUDGET_SIDE = 640


def is_cpu_speed(plan: Plan) -> bool:
    return plan.speed / distributed.get_world_size() < MAX_CPU_SPEED


def get_backbone_cost(plan: Plan) -> float:
    return BACKBONE_COSTS.get(plan.config.backbone, DEFAULT_BACKBONE_COST)


def estimate_budget_seconds(plan: Plan, backbone_cost: float | None = None) -> float:
    """Return the run's compute budget, as the seconds in which one reference core does as much at cost 1."""
    sample_budget = plan.samples * REFERENCE_SIDE**2 / PIXELS_PER_CORE_SECOND
    time_budget = (plan.config.time_limit or math.inf) * plan.speed / (backbone_cost or get_backbone_cost(plan))
    return min(sample_budget, time_budget)


def estimate_sample_seconds(plan: Plan) -> float:
    """Return the mean training time of one sample, at the measured speed of all ranks."""
    pixel_seconds = SECONDS_PER_PIXEL * estimate_mean_sample_pixels(plan)
    return (SECONDS_PER_SAMPLE + pixel_seconds * get_backbone_cost(plan)) / plan.speed


def estimate_mean_sample_pixels(plan: Plan) -> float:
    """Return the mean pixel count of a sample over the run, which progressive resizing lowers."""
    mean_scale = (1 + plan.config.start_scale) / 2
    return math.prod(plan.config.sample_size) * mean_scale**2


def compute_budget_side(budget_seconds: float) -> float:
    """Return the side in pixels of the square input that suits a compute budget."""
    return min(MAX_BUDGET_SIDE, REFERENCE_SIDE * (budget_seconds / REFERENCE_SECONDS) ** 0.2)
