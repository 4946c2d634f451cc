"""NumPy box operations.

Unless a name says otherwise, boxes are (..., 4) arrays of x1, y1, x2, y2 (xyxy). Operations on two arrays broadcast:
they compare row by row, or all pairs if the first is indexed with `[:, None]`.
"""

import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike


def compute_box_sizes(xyxy: np.ndarray) -> np.ndarray:
    """Return the (..., 2) widths and heights."""
    return xyxy[..., 2:] - xyxy[..., :2]


def compute_box_centers(xyxy: np.ndarray) -> np.ndarray:
    return (xyxy[..., :2] + xyxy[..., 2:]) / 2


def compute_box_area(xyxy: np.ndarray) -> np.ndarray:
    return (xyxy[..., 2] - xyxy[..., 0]) * (xyxy[..., 3] - xyxy[..., 1])


def has_positive_size(xyxy: np.ndarray) -> np.ndarray:
    """Return a mask of the boxes whose width and height are both positive."""
    return (xyxy[..., 2:] > xyxy[..., :2]).all(axis=-1)


def compute_intersection(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the intersection areas, which are 0 for disjoint boxes."""
    width = np.minimum(first[..., 2], second[..., 2]) - np.maximum(first[..., 0], second[..., 0])
    height = np.minimum(first[..., 3], second[..., 3]) - np.maximum(first[..., 1], second[..., 1])
    return np.maximum(width, 0) * np.maximum(height, 0)


def compute_iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the intersection over union, which is 0 where the union is empty."""
    intersection = compute_intersection(first, second)
    union = compute_box_area(first) + compute_box_area(second) - intersection
    return intersection / np.where(union > 0, union, 1)


def is_inside(inner: np.ndarray, outer: np.ndarray) -> np.ndarray:
    """Return a mask of the `inner` boxes that lie entirely in their `outer` box, edges included."""
    return ((outer[..., :2] <= inner[..., :2]) & (inner[..., 2:] <= outer[..., 2:])).all(axis=-1)


def clip_boxes(xyxy: np.ndarray, sizes: ArrayLike) -> np.ndarray:
    """Clip boxes to their image. `sizes` is one (width, height), or one for each box."""
    return xyxy.clip(0, np.concatenate([sizes, sizes], axis=-1))


def convert_xywh_to_xyxy(xywh: ArrayLike) -> np.ndarray:
    """Return a new (N, 4) float64 array. `xywh` may be any sequence, including an empty one."""
    xyxy = np.array(xywh, np.float64).reshape(-1, 4)
    xyxy[:, 2:] += xyxy[:, :2]
    return xyxy


def convert_xyxy_to_xywh(xyxy: np.ndarray) -> np.ndarray:
    return np.concatenate([xyxy[..., :2], compute_box_sizes(xyxy)], axis=-1)


def convert_cxcywh_to_xyxy(cxcywh: np.ndarray) -> np.ndarray:
    centers = cxcywh[..., :2]
    half_sizes = cxcywh[..., 2:] / 2
    return np.concatenate([centers - half_sizes, centers + half_sizes], axis=-1)


def convert_xyxy_to_cxcywh(xyxy: np.ndarray) -> np.ndarray:
    return np.concatenate([compute_box_centers(xyxy), compute_box_sizes(xyxy)], axis=-1)


def convert_center_to_xyxy(x: float, y: float, width: float, height: float) -> list[float]:
    """Convert one box given as scalars, for parsers that read one annotation at a time."""
    return [x - width / 2, y - height / 2, x + width / 2, y + height / 2]


def parse_degrees(rotation: object) -> float:
    """Parse an annotation's `rotation` attribute. Any value that is not a decimal number counts as 0."""
    text = str(rotation).strip()
    return float(text) if re.fullmatch(r"-?\d+\.?\d*", text) else 0


def compute_rotated_bounds(xyxy: Sequence[float], rotation: object) -> list[float]:
    """Return the axis-aligned bounds of one box rotated about its center. For `rotation`, see `parse_degrees`."""
    degrees = parse_degrees(rotation)
    if not degrees:
        return list(xyxy)
    left, top, right, bottom = xyxy
    width = right - left
    height = bottom - top
    cos = abs(np.cos(np.radians(degrees)))
    sin = abs(np.sin(np.radians(degrees)))
    return convert_center_to_xyxy(
        (left + right) / 2, (top + bottom) / 2, width * cos + height * sin, width * sin + height * cos
    )


def select_top_k(scores: np.ndarray, count: int | None = None) -> np.ndarray:
    """Return the indices of the `count` highest scores (default: all), in descending order. Ties keep their order."""
    return np.argsort(-scores, kind="stable")[:count]
