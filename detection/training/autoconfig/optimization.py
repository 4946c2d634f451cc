"""Rules that follow from the length of the run: batch size, learning rate, mosaics and gradient accumulation."""

import math
from collections.abc import Callable

import numpy as np

from detection.models.planning import REFERENCE_MEMORY_BYTES, Plan
from detection.training.autoconfig.backbone import SHORT_RUN_PASSES
from detection.training.autoconfig.cost_model import estimate_sample_seconds
from detection.training.autoconfig.epochs import plan_epoch_repeats
from detection.utils import distributed

BATCH_PIXELS = 16 * 640 * 640  # per rank, for each REFERENCE_MEMORY_BYTES of its device
MIN_RANK_BATCH_SIZE = 8
BATCH_DOUBLING_SAMPLES = [20_000, 100_000, 1_000_000]  # the batch size doubles at each of these run lengths
FINE_TUNING_LR_DIVISOR = 4


def plan_optimization(plan: Plan) -> None:
    """Choose the default detector's epoch length, batch size, learning rate and mosaic augmentation."""
    initial_config = plan.config
    plan_epoch_repeats(plan)
    config = plan.config
    sample_count = plan.samples
    if initial_config.epochs:
        sample_count *= config.epoch_repeats // initial_config.epoch_repeats
    if config.time_limit:
        sample_count = min(sample_count, round(config.time_limit / estimate_sample_seconds(plan)))
    _plan_batch_size_and_lr(plan, sample_count)
    _plan_mosaic(plan, sample_count)


def plan_accumulation(plan: Plan, can_fit_in_memory: Callable[[int], bool]) -> None:
    """Halve the batch size and double `accumulate` until a rank's batch fits in memory, unless the user set either."""
    if {"batch_size", "accumulate"} & plan.given:
        return
    world_size = distributed.get_world_size()
    batch_size = plan.config.batch_size
    accumulate = plan.config.accumulate
    while batch_size >= 2 * world_size and not can_fit_in_memory(math.ceil(batch_size / world_size)):
        batch_size //= 2
        accumulate *= 2
    if batch_size != plan.config.batch_size:
        reason = f"a batch of {plan.config.batch_size} ran out of device memory, so its gradients are accumulated"
        plan.choose(reason, batch_size=batch_size, accumulate=accumulate)


def plan_new_shape_head(plan: Plan) -> None:
    """Undo the lower learning rate of fine-tuning for the head of --task, which the initial weights lack."""
    if plan.is_fine_tuning and plan.config.opt == "muon" and "lr" in plan.chosen:
        reason = f"the head of --task {plan.config.task} is new, so it needs the full learning rate"
        plan.choose(reason, shape_lr_scale=FINE_TUNING_LR_DIVISOR)


def _plan_batch_size_and_lr(plan: Plan, sample_count: int) -> None:
    config = plan.config
    batch_size = config.batch_size if "batch_size" in plan.given else _choose_batch_size(plan, sample_count)
    step_count = max(1, sample_count / config.accumulate / batch_size)
    reason = f"the run has about {step_count:,.0f} optimizer steps; longer runs get larger batches"
    if config.opt == "muon":
        lr = min(0.012, 0.01 * (500 / step_count) ** 0.25)
        reason += " and lower learning rates"
        if plan.is_fine_tuning:
            lr /= FINE_TUNING_LR_DIVISOR
            reason += f", and fine-tuning on known classes divides the rate by {FINE_TUNING_LR_DIVISOR}"
    else:
        lr = 0.02 if config.opt == "sgd" else 0.002
        reason += f", and --opt {config.opt} has a fixed default learning rate"
    plan.choose(reason, batch_size=batch_size, lr=float(f"{lr:.2g}"))


def _choose_batch_size(plan: Plan, sample_count: int) -> int:
    """Return a total batch size that suits the run's length, and saturates each rank if the dataset allows."""
    image_count = len(plan.training)
    world_size = distributed.get_world_size()
    doublings = 0 if image_count < 64 else int(np.searchsorted(BATCH_DOUBLING_SAMPLES, sample_count, side="right"))
    preferred_size = max(8 * 2**doublings, MIN_RANK_BATCH_SIZE * world_size)
    dataset_bound = 2 ** int(math.log2(max(8, image_count // 2)))
    rank_pixels = BATCH_PIXELS * plan.memory_bytes / REFERENCE_MEMORY_BYTES * 1.1  # an "8 GiB" GPU reports less
    memory_bound = 2 ** int(math.log2(max(2, rank_pixels / math.prod(plan.config.sample_size)))) * world_size
    return max(min(preferred_size, dataset_bound, memory_bound), 2 * world_size)


def _plan_mosaic(plan: Plan, sample_count: int) -> None:
    image_count = len(plan.training)
    # Mosaics raised mAP50-95 on pothole from 26.4 to 27.4.
    if plan.config.min_scale:
        reason = "a crop of a tiled image contains few objects, and a mosaic combines four crops"
    elif sample_count > SHORT_RUN_PASSES * image_count:
        reason = (
            f"the run makes about {sample_count / image_count:,.0f} passes over the training images; "
            f"above {SHORT_RUN_PASSES}, mosaics reduce overfitting"
        )
    else:
        return
    plan.choose(reason, mosaic=0.7, mosaic_until=0.8)
