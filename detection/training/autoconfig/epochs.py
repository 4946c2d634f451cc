"""Rules that bound the cost of validation: the length of an epoch, and the size of the validation subset."""

import math
from dataclasses import replace

from detection.models.planning import Plan
from detection.training.autoconfig.cost_model import (
    PIXELS_PER_CORE_SECOND,
    estimate_mean_sample_pixels,
    get_backbone_cost,
    is_cpu_speed,
)
from detection.training.schedule import compute_epoch_count
from detection.transforms.geometry import ResizePolicy

VALIDATION_COST = 0.5  # of inference on a pixel, relative to training on it
VALIDATION_FRACTION = 0.055  # of a time-limited run, for all epochs together
SINGLE_VALIDATION_FRACTION = 0.025  # of a time-limited run, for one epoch
MIN_VALIDATION_IMAGES = 32
SUFFICIENT_VALIDATION_IMAGES = 150  # to compare epochs
MIN_GPU_EPOCHS = 10
MIN_GPU_EPOCH_SECONDS = 10  # validating and saving take most of a second on a GPU, even for a few images
FAST_GPU_SPEED_FACTOR = 10  # an estimate, relative to the nominal speed that a run without a time limit plans with


def plan_epoch_repeats(plan: Plan) -> None:
    """Choose the number of passes over the training images between two validations."""
    config = plan.config
    sample_pixels = math.prod(config.sample_size)
    if config.time_limit:
        validation_count = min(plan.validation_images, SUFFICIENT_VALIDATION_IMAGES)
        repeats = math.ceil(validation_count / _estimate_validation_images_per_pass(plan))
        reason = f"validating {validation_count:,} images once per epoch then takes about 5% of the time"
    else:
        repeats = max(1, round(math.prod(config.input_size) / sample_pixels / 4))
        crop_fraction = sample_pixels / math.prod(config.input_size)
        reason = f"a crop covers {crop_fraction:.1%} of the input, and an epoch should cover about 25%"

    if not is_cpu_speed(plan) and not config.epochs and _plan_gpu_epoch_repeats(plan, repeats):
        return
    if repeats > 1 and not (config.time_limit and config.epochs):
        plan.choose(reason, epoch_repeats=repeats)


def _plan_gpu_epoch_repeats(plan: Plan, min_repeats: int) -> bool:
    """Combine short passes into epochs, and return whether that takes more than `min_repeats` passes per epoch."""
    config = plan.config
    image_count = len(plan.training)
    speed = plan.speed if config.time_limit else FAST_GPU_SPEED_FACTOR * plan.speed
    pass_cost = image_count * math.prod(config.sample_size) * get_backbone_cost(plan)
    pass_seconds = pass_cost / (speed * PIXELS_PER_CORE_SECOND)
    pass_count = min_repeats * compute_epoch_count(replace(config, epoch_repeats=min_repeats), image_count)
    run_seconds = config.time_limit or pass_seconds * pass_count
    repeats = round(min(MIN_GPU_EPOCH_SECONDS, run_seconds / MIN_GPU_EPOCHS) / pass_seconds)
    if repeats <= min_repeats or "epoch_repeats" in plan.given:
        return False
    reason = (
        f"a pass over the training images may take as little as {pass_seconds:.2g} s, "
        f"and validation should run at most every {repeats * pass_seconds:.2g} s"
    )
    if config.time_limit:
        plan.choose(reason, epoch_repeats=repeats)
    else:  # the default epoch count has bounds, so longer epochs would otherwise lengthen the run
        plan.choose(reason, epoch_repeats=repeats, epochs=round(pass_count / repeats))
    return True


def plan_validation_subset(plan: Plan, seconds_per_image: float) -> None:
    """Validate a time-limited run's epochs on a subset, if all images take too long at `seconds_per_image`."""
    epoch_bound = _estimate_validation_images_per_pass(plan) * plan.config.epoch_repeats
    time_bound = SINGLE_VALIDATION_FRACTION * plan.config.time_limit / seconds_per_image
    image_count = max(MIN_VALIDATION_IMAGES, round(min(epoch_bound, time_bound)))
    if image_count < 0.8 * plan.validation_images:
        reason = (
            f"validating all {plan.validation_images:,} images takes about "
            f"{seconds_per_image * plan.validation_images:.0f} s; to keep validation near 5% of the time, "
            "only the best epoch is evaluated on all of them"
        )
        plan.choose(reason, val_images=image_count)


def _estimate_validation_images_per_pass(plan: Plan) -> float:
    """Return how many validation images take VALIDATION_FRACTION of the time of one pass over the training images."""
    config = plan.config
    pass_pixels = len(plan.training) * estimate_mean_sample_pixels(plan)
    image_pixels = ResizePolicy.from_config(config).count_input_pixels(plan.training.sizes) / len(plan.training)
    return float(VALIDATION_FRACTION * pass_pixels / (VALIDATION_COST * image_pixels))
