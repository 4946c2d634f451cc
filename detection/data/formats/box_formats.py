"""The conventions for a box of four numbers, and tests for which convention a file uses."""

from typing import Literal

import numpy as np

BoxFormat = Literal["xywh", "xyxy", "cxcywh"]
AREA_TOLERANCE = 0.01  # relative
EDGE_TOLERANCE = 2  # pixels
MAX_VARIANCE_RATIO = 0.25  # of (last two values - first two) to the last two; below it, the boxes are xyxy
MIN_SAMPLE_COUNT = 4  # boxes needed to estimate a variance


def convert_to_xyxy(boxes: np.ndarray, box_format: BoxFormat) -> np.ndarray:
    """Convert N × 4 `boxes` from `box_format` to xyxy."""
    if box_format == "xyxy":
        return boxes
    top_left = boxes[:, :2] - boxes[:, 2:] / 2 if box_format == "cxcywh" else boxes[:, :2]
    return np.hstack([top_left, top_left + boxes[:, 2:]])


def is_xyxy_by_area(boxes: np.ndarray, areas: np.ndarray) -> bool:
    """Return whether most `areas` (NaN where absent) are those of `boxes` read as xyxy, and not as xywh.

    An area that matches neither, such as a mask's, is no evidence for xyxy.
    """
    sizes = boxes[:, 2:] - boxes[:, :2]
    if (sizes < 0).any():
        return False
    with np.errstate(all="ignore"):
        matches_xyxy = np.isclose(sizes.prod(1), areas, rtol=AREA_TOLERANCE)
        matches_xywh = np.isclose(boxes[:, 2:].prod(1), areas, rtol=AREA_TOLERANCE)
    is_informative = (areas > 0) & ~(matches_xyxy & matches_xywh)
    return bool(2 * np.count_nonzero(matches_xyxy & is_informative) > np.count_nonzero(is_informative))


def is_xyxy_by_variance(boxes: np.ndarray) -> bool:
    """Return whether the last two values of N × 4 `boxes` vary with the first two, as maxima do and sizes do not."""
    if len(boxes) < MIN_SAMPLE_COUNT:
        return False
    size_variance = (boxes[:, 2:] - boxes[:, :2]).var(0).sum()
    return bool(size_variance < MAX_VARIANCE_RATIO * boxes[:, 2:].var(0).sum())


def is_inside_image(xyxy: np.ndarray, image_sizes: np.ndarray) -> np.ndarray:
    """Return which boxes are not inverted, and lie within their row of `image_sizes` (width, height)."""
    is_ordered = xyxy[:, 2:] >= xyxy[:, :2]
    return (is_ordered & (xyxy[:, :2] >= -EDGE_TOLERANCE) & (xyxy[:, 2:] <= image_sizes + EDGE_TOLERANCE)).all(1)
