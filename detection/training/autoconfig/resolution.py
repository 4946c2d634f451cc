"""Rules for the default detector's input: aspect ratio, size, crops, tiling and progressive resizing."""

import math
from typing import NamedTuple

import numpy as np

from detection.config.options import STRIDE
from detection.data import Dataset
from detection.models.backbones import requires_fixed_input_size
from detection.models.planning import Plan, get_training_objects
from detection.training.autoconfig.cost_model import (
    REFERENCE_SECONDS,
    REFERENCE_SIDE,
    compute_budget_side,
    estimate_budget_seconds,
)
from detection.training.batches import CACHE_BYTES

REFERENCE_OBJECT_SIZE = 0.2  # the median object size that REFERENCE_SIDE suits, relative to the image
MIN_OBJECT_PIXELS = 10  # the target size of small objects, if the images and the compute budget allow it
FINE_LEVEL_OBJECT_PIXELS = 12  # a smaller median object size adds a pyramid level of stride 4
MAX_SIDE = 4096
MAX_INPUT_PIXELS = 1920 * 1088  # a larger image is tiled
MIN_CROP_SIZE = 192
CROP_THRESHOLD = 1.3  # training uses crops if the image side exceeds the budget's side by this factor
DECODING_COST = 0.007  # of decoding a JPEG pixel, relative to training on a pixel
MAX_DECODING_FRACTION = 0.25  # of the training time
# Stretching requires that the quantiles of the images' aspect ratio differ by these factors.
MIN_ASPECT_QUANTILE_RATIO = 1.2  # 85th over 15th percentile; below it, a letterboxed input has little padding
MAX_ASPECT_QUANTILE_RATIO = 2.5  # 95th over 5th percentile; it allows photographs in both orientations
STRETCH_BLOCKING_OPTIONS = {"aspect", "crop_size", "min_scale"}


class ObjectSizes(NamedTuple):
    """Quantiles of the object size, as fractions of the image's longer side."""

    small: float  # 10th percentile
    median: float
    large: float  # 90th percentile of the objects' longer sides


def plan_resolution(plan: Plan) -> None:
    """Choose the input size from the compute budget and the object sizes, and the options that follow from it."""
    native_side = float(np.median(plan.training.sizes.max(1)))
    object_sizes = measure_object_sizes(plan.training)
    budget_seconds = estimate_budget_seconds(plan)
    if not plan.config.time_limit:
        budget_seconds = max(budget_seconds, REFERENCE_SECONDS)
    budget_side = compute_budget_side(budget_seconds)
    square_side = budget_side * np.clip((REFERENCE_OBJECT_SIZE / object_sizes.median) ** 0.3, 0.8, 1.2)
    # Crops make a high resolution cheap, provided that they still contain the large objects.
    cropped_side = min(MIN_OBJECT_PIXELS / object_sizes.small, 1.25 * budget_side / object_sizes.large)

    required_side = plan.config.img_size if "img_size" in plan.given else cropped_side
    is_stretched = _should_stretch(plan, needs_crops=required_side > CROP_THRESHOLD * square_side)
    if is_stretched:
        _plan_stretch(plan)
    else:
        _plan_aspect(plan)
    # A stretched input gets the img_size of a square one, so it has fewer pixels and allows more steps.
    elongation = 1 if is_stretched else max(plan.config.aspect, 1 / plan.config.aspect)
    can_vary_input_size = not requires_fixed_input_size(plan.config)
    can_crop = can_vary_input_size and not is_stretched
    uncropped_side = max(plan.min_img_size, square_side * math.sqrt(elongation))
    max_upscaled_side = max(native_side, min(1.5 * native_side, 1280))
    max_affordable_side = math.inf if can_crop else CROP_THRESHOLD * square_side
    small_object_side = min(cropped_side, max_affordable_side) if can_vary_input_size else 0
    target_side = min(max_upscaled_side, max(uncropped_side, small_object_side))
    img_size = _round_to_stride(min(target_side, math.sqrt(MAX_INPUT_PIXELS * elongation), MAX_SIDE))

    scale = (plan.config.img_size if "img_size" in plan.given else max(img_size, target_side)) / native_side
    small_pixels, median_pixels, large_pixels = (size * native_side * scale for size in object_sizes)
    if target_side == max_upscaled_side:
        rule = f"limited by the images' own size ({native_side:.0f} px, median)"
    elif target_side == plan.min_img_size:
        rule = "the initial model already detects all classes, and is most accurate at this size"
    elif target_side == uncropped_side:
        rule = f"the compute budget allows about {uncropped_side:.0f} px"
    else:
        rule = (
            f"raised from the compute budget's {uncropped_side:.0f} px "
            f"to bring small objects toward {MIN_OBJECT_PIXELS} px"
        )
    plan.choose(
        f"{rule}; objects then measure {small_pixels:.0f} px (10th percentile) and {median_pixels:.0f} px (median)",
        img_size=img_size,
    )

    scaled_side = scale * native_side
    if can_crop and scaled_side > CROP_THRESHOLD * uncropped_side:
        min_crop_size = max(MIN_CROP_SIZE * budget_side / REFERENCE_SIDE, MIN_CROP_SIZE)
        crop_size = _round_to_stride(max(min_crop_size, 1.3 * object_sizes.large * native_side * scale))
        reason = (
            f"{scaled_side:.0f} px images exceed the compute budget's {uncropped_side:.0f} px, so training uses crops "
            f"that fit the large objects ({large_pixels:.0f} px, 90th percentile)"
        )
        plan.choose(reason, crop_size=min(crop_size, MAX_SIDE))
        if 2 * crop_size < scaled_side:
            _plan_tiling(plan, scale, scaled_side, crop_size)
    if median_pixels < FINE_LEVEL_OBJECT_PIXELS:
        reason = (
            f"the median object measures {median_pixels:.1f} px; "
            f"below {FINE_LEVEL_OBJECT_PIXELS} px, a finer pyramid level is added"
        )
        # This level raised mAP50-95 from 25.7 to 28.9 on football frames that were downscaled to a third.
        plan.choose(reason, finest_stride=4)
    if can_vary_input_size:
        _plan_progressive_resizing(plan, small_pixels)


def measure_object_sizes(dataset: Dataset) -> ObjectSizes:
    """Return the size quantiles of the objects. Those of rare classes weigh more, since mAP averages over classes."""
    objects, normalized_boxes = get_training_objects(dataset)
    relative_image_sizes = dataset.sizes / dataset.sizes.max(1, keepdims=True)
    box_sizes = (normalized_boxes[:, 2:] - normalized_boxes[:, :2]) * relative_image_sizes[objects.image_indices]
    weights = np.bincount(objects.labels)[objects.labels] ** -0.5
    # A thin object is as hard to detect as a small one.
    effective_sizes = np.minimum(np.sqrt(box_sizes.prod(1)), 2 * box_sizes.min(1))
    small, median = np.quantile(effective_sizes, [0.1, 0.5], weights=weights, method="inverted_cdf")
    large = np.quantile(box_sizes.max(1), 0.9, weights=weights, method="inverted_cdf")
    return ObjectSizes(small, median, large)


def _should_stretch(plan: Plan, needs_crops: bool) -> bool:
    """Follow --resize, or else stretch if the initial model did, and the aspect ratios vary about as much as COCO's."""
    if "resize" in plan.given:
        return bool(plan.config.resize == "stretch")
    if plan.initial_resize != "stretch" or plan.config.task != "box":
        return False
    if needs_crops or plan.given & STRETCH_BLOCKING_OPTIONS:
        return False
    widths, heights = plan.training.sizes.T
    aspect_p5, aspect_p15, aspect_p85, aspect_p95 = np.quantile(widths / heights, [0.05, 0.15, 0.85, 0.95])
    has_padding = aspect_p85 / aspect_p15 > MIN_ASPECT_QUANTILE_RATIO
    return bool(has_padding and aspect_p95 / aspect_p5 <= MAX_ASPECT_QUANTILE_RATIO)


def _plan_stretch(plan: Plan) -> None:
    widths, heights = plan.training.sizes.T
    aspect = float(np.exp(np.log(widths / heights).mean()).clip(0.05, 20))
    plan.choose("the images vary in aspect ratio, and the initial model was trained without padding", resize="stretch")
    plan.choose("the input has the images' mean aspect ratio", aspect=round(aspect, 2))


def _plan_aspect(plan: Plan) -> None:
    widths, heights = plan.training.sizes.T
    low, high = np.quantile(widths / heights, [0.15, 0.85])
    aspect = round(float(np.clip(np.clip(1, low, high), 0.05, 20)), 2)
    if f"{low:.2f}" == f"{high:.2f}":
        reason = f"most training images have an aspect ratio of {low:.2f}"
    else:
        reason = f"most training images have aspect ratios of {low:.2f} to {high:.2f}; the closest to square is used"
    plan.choose(reason, aspect=aspect)


def _plan_tiling(plan: Plan, scale: float, scaled_side: float, crop_size: int) -> None:
    """Keep the scale of large images at inference, and reuse each decoded image if they do not fit in the cache."""
    reason = (
        f"{scaled_side:.0f} px images are over twice the crop size, "
        "so images larger than the input are tiled instead of downscaled"
    )
    plan.choose(reason, min_scale=round(min(scale, 8), 3), zoom=1.25)
    pixel_counts = plan.training.sizes.prod(1).astype(float)
    decoded_bytes = 3 * pixel_counts.sum()
    if decoded_bytes > CACHE_BYTES:
        crop_count = np.ceil(DECODING_COST * pixel_counts.mean() / crop_size**2 / MAX_DECODING_FRACTION)
        reason = (
            f"the decoded images take {decoded_bytes / 2**30:.1f} GiB and the cache holds "
            f"{CACHE_BYTES / 2**30:.0f} GiB, so each decoded image is used for several crops"
        )
        plan.choose(reason, crops_per_image=int(np.clip(crop_count, 2, 4)))


def _plan_progressive_resizing(plan: Plan, small_object_pixels: float) -> None:
    # Progressive resizing raised mAP50-95 on pothole from 26.4 to 27.9.
    start_scale = round(float(np.clip(0.7 * MIN_OBJECT_PIXELS / small_object_pixels, 0.55, 1)), 2)
    if start_scale < 0.9 and plan.config.img_size > 128 and not plan.is_fine_tuning:
        reason = (
            "training starts on smaller, faster samples, "
            f"in which small objects still measure {start_scale * small_object_pixels:.0f} px"
        )
        plan.choose(reason, start_scale=start_scale)


def _round_to_stride(pixels: float) -> int:
    return STRIDE * max(2, round(pixels / STRIDE))
