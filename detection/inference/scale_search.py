"""Choosing the scale at which a tiled model predicts an image whose size is outside the range of its training images.

Such an image may show a wider area at the training resolution, or the same area at another resolution. Its size does
not tell which, so the model runs at both scales and between them, and the most confident result is kept.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from detection.data.images import Size
from detection.structures.instances import Instances
from detection.transforms.geometry import SCALE_TOLERANCE, ResizePolicy

MAX_SCALE_STEP = 2.0  # the ratio of adjacent scales, so that all coarser scales add at most about half as many tiles
MIN_CONFIDENCE_GAIN = 1.1  # another scale replaces the training scale only if it is this much more confident
VERSION_2_INPUT_PIXELS = 1_900_000  # from about this input size, version 2 tiled the training images themselves
VERSION_2_MAX_SIDE_RATIO = 1.5  # assumed for the largest training image over the median; version 2 did not store it


class ImageSides(NamedTuple):
    """Statistics of the longer sides of a run's images, in pixels. They are stored by position."""

    minimum: float
    median: float
    maximum: float

    @classmethod
    def from_sizes(cls, *sizes: np.ndarray) -> Self:
        """Compute the statistics from (N, 2) arrays of widths and heights."""
        return cls(*np.quantile(np.concatenate(sizes).max(axis=1), [0, 0.5, 1]).tolist())


@dataclass(frozen=True)
class ScaleSearch:
    image_sides: ImageSides
    score_threshold: float  # the model's tuned threshold, so that the caller's threshold does not change the scale

    def list_policies(self, policy: ResizePolicy, image_size: Size) -> list[ResizePolicy]:
        """Return `policy`, followed by a copy for each other scale to try on an image of `image_size`."""
        side = max(image_size)
        minimum, median, maximum = self.image_sides
        if not policy.min_scale or minimum / SCALE_TOLERANCE <= side <= maximum * SCALE_TOLERANCE:
            return [policy]
        ratio = median / side
        step_count = math.ceil(abs(math.log(ratio, MAX_SCALE_STEP)))
        policy_by_scaled_size: dict[Size, ResizePolicy] = {}
        for factor in np.geomspace(1, ratio, step_count + 1).tolist():
            candidate = replace(policy, min_scale=policy.min_scale * factor)
            policy_by_scaled_size.setdefault(candidate.get_scaled_size(image_size), candidate)
        return list(policy_by_scaled_size.values())

    def select_detections(self, detections_by_scale: Sequence[Instances]) -> Instances:
        """Return the most confident of an image's results, which are in the order of `list_policies`."""
        if len(detections_by_scale) == 1:
            return detections_by_scale[0]
        # Squaring keeps the many marginal false positives of a fine scale from outweighing a few confident detections.
        confidences = [
            np.square((detections.scores - self.score_threshold).clip(0)).sum() for detections in detections_by_scale
        ]
        confidences[0] *= MIN_CONFIDENCE_GAIN
        return detections_by_scale[int(np.argmax(confidences))]


def infer_image_sides(options: Mapping[str, Any], planned_options: Sequence[str]) -> tuple[float, float, float] | None:
    """Recover the ImageSides of a version 2 checkpoint, whose plan set min_scale to img_size over the median side."""
    if "min_scale" not in planned_options or not options["min_scale"]:
        return None
    input_pixels = options["img_size"] ** 2 * min(options["aspect"], 1 / options["aspect"])
    if input_pixels >= VERSION_2_INPUT_PIXELS or options["img_size"] >= 4096:
        return None
    median = options["img_size"] / options["min_scale"]
    return 0.0, median, VERSION_2_MAX_SIDE_RATIO * median
