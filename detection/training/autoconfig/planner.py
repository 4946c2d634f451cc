"""Applying the plan's rules in order. Each rule sees the earlier choices, and none depends on a specific dataset.

The rules' comments give validation mAP50-95 from single runs of 100 to 130 s on one core, on a prototype detector.
docs/benchmarks.md lists the alternatives that were measured and rejected.
"""

import copy
from functools import partial

from detection.config import Config
from detection.config.detectors import StrataConfig
from detection.data import Dataset
from detection.inference.checkpoint import Checkpoint
from detection.models.dense import DenseDetector
from detection.models.detector import Detector, get_registered_detector
from detection.models.planning import REFERENCE_MEMORY_BYTES, Plan
from detection.partitions.partitions import Partitions
from detection.runtime.device import DeviceContext
from detection.training.autoconfig.backbone import convert_frozen_stride, plan_backbone, plan_freezing
from detection.training.autoconfig.device_profile import can_fit_in_memory, measure_speed, measure_validation_seconds
from detection.training.autoconfig.epochs import plan_validation_subset
from detection.training.autoconfig.flip_safety import plan_flips
from detection.training.autoconfig.initial_weights import plan_initial_weights
from detection.training.autoconfig.object_counts import (
    lower_max_detections,
    plan_background,
    plan_class_balance,
    raise_max_detections,
)
from detection.training.autoconfig.optimization import plan_accumulation, plan_optimization
from detection.training.autoconfig.resolution import plan_resolution
from detection.training.autoconfig.rotation import plan_rotation
from detection.training.configuration import has_all_classes
from detection.training.kept_classes import select_validation_model
from detection.training.schedule import compute_epoch_count
from detection.training.validation import get_evaluation_context
from detection.utils import distributed
from detection.utils.log import log


def create_plan(
    partitions: Partitions,
    config: Config,
    fixed_options: set[str],
    init_checkpoint: Checkpoint | None,
    device_context: DeviceContext,
) -> Plan:
    """Choose the options that do not depend on the built model. Those in `fixed_options` keep their values."""
    image_count = len(partitions.train)
    plan = Plan(
        training=partitions.train,
        validation_images=len(partitions.val),
        config=config,
        evaluation_datasets=partitions.list_evaluation_datasets(),
        given=fixed_options,
        samples=compute_epoch_count(config, image_count) * config.epoch_repeats * image_count,
        speed=device_context.relative_throughput,
        is_fine_tuning=has_all_classes(init_checkpoint, partitions.train.class_names),
        initial_resize=init_checkpoint.config.resize if init_checkpoint else None,
        memory_bytes=device_context.gpu_memory_bytes or REFERENCE_MEMORY_BYTES,
    )
    if config.time_limit:
        plan.speed = measure_speed(device_context) * distributed.get_world_size()
        plan.reasons.append(f"Training throughput was measured at {plan.speed:.3g} times that of a reference CPU core.")
    convert_frozen_stride(plan)
    if isinstance(config, StrataConfig):
        plan_default_detector(plan)
    get_registered_detector(config.arch).plan(plan)
    plan_flips(plan)
    plan_rotation(plan)
    raise_max_detections(plan)
    plan_background(plan)
    return plan


def plan_default_detector(plan: Plan) -> None:
    """Apply the rules that are specific to --arch strata."""
    plan_backbone(plan)
    plan_initial_weights(plan)
    plan_freezing(plan)
    plan_resolution(plan)
    plan_optimization(plan)
    lower_max_detections(plan)
    plan_class_balance(plan)


def finalize_plan(plan: Plan, model: Detector, validation: Dataset, device_context: DeviceContext) -> None:
    """Choose the options that depend on the measured memory use and latency of `model`."""
    if device_context.gpu_memory_bytes and isinstance(model, DenseDetector):
        plan_accumulation(plan, partial(can_fit_in_memory, model, device_context))
    if plan.config.time_limit:
        evaluation_context = get_evaluation_context(device_context, plan.config)
        model_copy = evaluation_context.move_to_device(copy.deepcopy(select_validation_model(model, validation)))
        plan_validation_subset(plan, measure_validation_seconds(model_copy, validation, evaluation_context))


def log_plan(reasons: list[str]) -> None:
    if reasons:
        log.info("\n  ".join(["Plan (pass a flag to override its value):", *reasons]))
