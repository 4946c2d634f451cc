"""Training augmentation on uint8 images: zoom, shift, flip, rotation, mosaic and color jitter.

Only `sample_parameters` draws random numbers. `render_image` and `transform_targets` apply its result.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from detection.config.options import AugmentConfig
from detection.data.images import Size
from detection.structures.boxes import clip_boxes, compute_box_area
from detection.structures.instances import Instances
from detection.transforms.affine import PAD_VALUE, AffineTransform
from detection.transforms.shape_targets import MIN_VISIBLE_FRACTION, TARGET_BUILDERS

# An image, its xyxy boxes in pixels and their labels, followed by their shapes if the inputs have any.
Sample = tuple[np.ndarray, ...]
Region = tuple[int, int, int, int]  # left, top, right and bottom, in pixels of the sample
LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114])
ASPECT_JITTER = 0.4  # the range of the log aspect ratio change, relative to that of the log zoom


class AugmentationInput(NamedTuple):
    """One image of a sample, with its objects."""

    image: np.ndarray  # at any resolution
    boxes: np.ndarray  # xyxy, normalized to [0, 1]
    labels: np.ndarray
    scaled_size: np.ndarray  # the image's width and height in the sample, before the random zoom
    focus_weights: np.ndarray  # the relative probability that a focused crop is placed on each object
    shapes: Instances | None = None  # the same objects with their polygons or masks, normalized like `boxes`


class AugmentationParameters(NamedTuple):
    """All the random choices of one sample."""

    size: Size
    regions: list[Region]  # one per input: the whole sample, or the four cells of a mosaic
    transforms: list[AffineTransform]  # from each input's normalized coordinates to its region
    color_matrix: np.ndarray | None  # 3 × 4, applied to (R, G, B, 1)


def augment_sample(
    inputs: Sequence[AugmentationInput], size: Size, config: AugmentConfig, rng: np.random.Generator
) -> Sample:
    """Return a training sample of `size` from one input, or a mosaic from four."""
    parameters = sample_parameters(inputs, size, config, rng)
    return render_image(inputs, parameters), *transform_targets(inputs, parameters)


def sample_parameters(
    inputs: Sequence[AugmentationInput], size: Size, config: AugmentConfig, rng: np.random.Generator
) -> AugmentationParameters:
    """Draw a sample's parameters. Seeded and resumed runs depend on the order of the calls to `rng`."""
    width, height = size
    regions = [(0, 0, width, height)]
    if len(inputs) > 1:
        x, y = rng.integers(np.array(size) // 3, 2 * np.array(size) // 3).tolist()
        regions = [(0, 0, x, y), (x, 0, width, y), (0, y, x, height), (x, y, width, height)]
    transforms = [
        sample_transform(source, (right - left, bottom - top), config, rng)
        for source, (left, top, right, bottom) in zip(inputs, regions, strict=True)
    ]
    color_matrix = _sample_color_matrix(config.colour, rng) if config.colour else None
    return AugmentationParameters(size, regions, transforms, color_matrix)


def sample_transform(
    source: AugmentationInput, output_size: Size, config: AugmentConfig, rng: np.random.Generator
) -> AffineTransform:
    """Draw a zoom, a translation, a flip and a rotation, as a transform from normalized coordinates to the output."""
    log_zoom, log_aspect = rng.uniform(-1, 1, 2) * math.log(config.zoom)
    if source.shapes is not None and source.shapes.polygons is not None:
        log_aspect = 0  # stretching would turn a rotated rectangle into a parallelogram
    scale = source.scaled_size * np.exp([log_zoom + ASPECT_JITTER * log_aspect, log_zoom - ASPECT_JITTER * log_aspect])
    window = np.array(output_size)
    position = rng.random(2)
    translation = (window - scale) * position + window * rng.uniform(-config.shift, config.shift, 2)
    is_flipped = rng.random() < config.flip
    if config.focus and len(source.boxes) and rng.random() < config.focus:
        box = source.boxes[rng.choice(len(source.boxes), p=source.focus_weights / source.focus_weights.sum())]
        top_left, bottom_right = (flip_boxes(box) if is_flipped else box).reshape(2, 2) * scale
        margin = config.shift * window
        min_translation = np.minimum(window - scale, 0) - margin
        max_translation = np.maximum(window - scale, 0) + margin
        # The translations from `start` to `end` keep the chosen box inside the window.
        start, end = np.clip([-top_left, window - bottom_right], min_translation, max_translation)
        translation = start + (end - start) * position
    if is_flipped:
        translation[0] += scale[0]
        scale[0] = -scale[0]
    transform = AffineTransform.from_scale(scale, translation, output_size)
    return transform.rotate_output(rng.uniform(-config.rotate, config.rotate)) if config.rotate else transform


def render_image(inputs: Sequence[AugmentationInput], parameters: AugmentationParameters) -> np.ndarray:
    """Warp each input into its region, and apply the color jitter."""
    width, height = parameters.size
    image = np.empty((height, width, 3), np.uint8)
    for source, region, transform in zip(inputs, parameters.regions, parameters.transforms, strict=True):
        left, top, right, bottom = region
        image[top:bottom, left:right] = transform.warp_image(source.image, (1, 1))
    if parameters.color_matrix is None:
        return image
    return cv2.transform(image, parameters.color_matrix)


def transform_targets(
    inputs: Sequence[AugmentationInput], parameters: AugmentationParameters
) -> tuple[np.ndarray, ...]:
    """Return the boxes, in pixels of the sample, the labels and any shapes of the objects that remain visible."""
    targets: list[tuple[np.ndarray, ...]] = []
    for source, (left, top, _, _), transform in zip(inputs, parameters.regions, parameters.transforms, strict=True):
        if source.shapes is None:
            unclipped = transform.apply_to_boxes(source.boxes)
            clipped = clip_boxes(unclipped, transform.output_size)
            is_visible = compute_box_area(clipped) > MIN_VISIBLE_FRACTION * compute_box_area(unclipped)
            targets.append((np.add(clipped[is_visible], [left, top, left, top]), source.labels[is_visible]))
        else:
            rows, boxes, shapes = TARGET_BUILDERS[source.shapes.task](source.shapes, transform, (left, top))
            targets.append((boxes, source.labels[rows], shapes))
    return tuple(np.concatenate(column) for column in zip(*targets, strict=True))


def flip_boxes(boxes: np.ndarray) -> np.ndarray:
    """Flip normalized xyxy boxes horizontally."""
    return np.abs([1, 0, 1, 0] - boxes[..., [2, 1, 0, 3]])


def _sample_color_matrix(strength: float, rng: np.random.Generator) -> np.ndarray:
    """Draw brightness, contrast, saturation and small per-channel gains, combined into one 3 × 4 matrix."""
    brightness, contrast, saturation = 1 + rng.uniform(-strength, strength, 3)
    channel_gains = brightness * (1 + rng.uniform(-strength, strength, (3, 1)) / 6)
    saturation_matrix = saturation * np.eye(3) + (1 - saturation) * LUMA_WEIGHTS
    return channel_gains * np.column_stack([contrast * saturation_matrix, np.full(3, (1 - contrast) * PAD_VALUE)])
