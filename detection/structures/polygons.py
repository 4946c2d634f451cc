"""NumPy operations on oriented boxes, which are stored as polygons: (..., 4, 2) arrays of consecutive corners.

A polygon is any convex quadrilateral, in either winding order. So an affine transform maps it exactly, and DOTA's
annotations need no fitting. A rotated box is (center x, center y, width, height, angle), with the angle in radians,
clockwise on the screen from the x axis to the width.
"""

import numpy as np
from numpy.typing import ArrayLike

UNIT_CORNERS = np.array([[-0.5, -0.5], [0.5, -0.5], [0.5, 0.5], [-0.5, 0.5]])


def convert_boxes_to_polygons(xyxy: ArrayLike) -> np.ndarray:
    """Return the (N, 4, 2) corners of axis-aligned boxes, clockwise from the top left."""
    return np.reshape(xyxy, (-1, 4))[:, [[0, 1], [2, 1], [2, 3], [0, 3]]]


def convert_rotated_to_polygons(rotated: ArrayLike) -> np.ndarray:
    """Return the (N, 4, 2) corners of (N, 5) rotated boxes."""
    boxes = np.asarray(rotated, np.float64).reshape(-1, 5)
    offsets = UNIT_CORNERS * boxes[:, None, 2:4]
    return boxes[:, None, :2] + _rotate_points(offsets, boxes[:, 4:])


def convert_polygons_to_rotated(polygons: np.ndarray) -> np.ndarray:
    """Return the (N, 5) rotated boxes of least area that enclose `polygons` and are parallel to one of their edges.

    This inverts `convert_rotated_to_polygons`, since the first edge wins a tie.
    """
    edges = np.roll(polygons, -1, axis=1) - polygons
    angles = np.arctan2(edges[..., 1], edges[..., 0])
    aligned = _rotate_points(polygons[:, None], -angles[..., None])  # N × edges × corners × 2
    sizes = np.ptp(aligned, axis=2)
    centers = _rotate_points(aligned.min(axis=2) + sizes / 2, angles)
    best_edges = (sizes.prod(axis=2) * (1 + 1e-6 * np.arange(4))).argmin(axis=1)
    return np.concatenate([centers, sizes, angles[..., None]], axis=2)[np.arange(len(polygons)), best_edges]


def make_polygons_convex(polygons: ArrayLike) -> np.ndarray:
    """Return the (N, 4, 2) convex hulls of four points each. Convex polygons are unchanged."""
    hulls = np.array(polygons, np.float64).reshape(-1, 4, 2)
    turns = _compute_turns(hulls)
    for row in np.flatnonzero((turns > 0).any(axis=1) & (turns < 0).any(axis=1)):
        # The hull is the ordering of the points, or of three of them, that has the largest area.
        orders = [[0, 1, 2, 3], [0, 1, 3, 2], [0, 2, 1, 3], [0, 1, 2, 2], [0, 1, 3, 3], [0, 2, 3, 3], [1, 2, 3, 3]]
        candidates = hulls[row][orders]
        hulls[row] = candidates[compute_polygon_area(candidates).argmax()]
    return hulls


def compute_polygon_bounds(polygons: np.ndarray) -> np.ndarray:
    """Return the (..., 4) xyxy bounds of (..., K, 2) points."""
    return np.concatenate([polygons.min(axis=-2), polygons.max(axis=-2)], axis=-1)


def compute_polygon_area(polygons: np.ndarray) -> np.ndarray:
    """Return the areas of (..., K, 2) simple polygons."""
    return np.abs(_compute_signed_area(polygons))


def compute_polygon_intersection(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the intersection areas of two (N, 4, 2) arrays of polygons, row by row.

    This is Sutherland-Hodgman clipping with static shapes. A vertex outside an edge of `second` is projected onto that
    edge's line, where it adds no area. The result is continuous in the corners, so touching edges need no tolerance.
    """
    # Points are complex numbers here: multiplying by a unit number rotates them.
    origins = second[:, :1]
    points = (first - origins) @ np.array([1, 1j])
    corners = (second - origins) @ np.array([1, 1j])
    second_area = _compute_signed_area(second)
    corners = np.where(second_area[:, None] < 0, corners[:, ::-1], corners)
    edges = np.roll(corners, -1, axis=1) - corners
    directions = np.exp(1j * np.angle(edges))
    for corner, edge, direction in zip(corners.T[..., None], edges.T[..., None], directions.T[..., None], strict=True):
        points = (points - corner) * direction.conj()  # the edge is now the real axis, with the interior above it
        following = np.roll(points, -1, axis=1)
        heights = np.where(edge != 0, points.imag, 0)
        drops = heights - np.roll(heights, -1, axis=1)
        is_crossing = (heights < 0) != (np.roll(heights, -1, axis=1) < 0)
        fractions = np.divide(heights, drops, out=np.zeros_like(heights), where=is_crossing)
        projected = points - 1j * np.minimum(heights, 0)
        crossings = np.where(is_crossing, points + fractions * (following - points), projected)
        points = np.stack([projected, crossings], axis=2).reshape(len(points), 2 * points.shape[1]) * direction + corner
    area = np.abs((points.conj() * np.roll(points, -1, axis=1)).imag.sum(axis=1)) / 2
    return np.minimum(area, np.minimum(compute_polygon_area(first), np.abs(second_area)))


def _compute_signed_area(polygons: np.ndarray) -> np.ndarray:
    points = polygons - polygons[..., :1, :]
    return _compute_cross_product(points, np.roll(points, -1, axis=-2)).sum(axis=-1) / 2


def _compute_turns(polygons: np.ndarray) -> np.ndarray:
    """Return the cross product of the two edges at each corner, whose sign is the direction of the turn."""
    edges = np.roll(polygons, -1, axis=-2) - polygons
    return _compute_cross_product(edges, np.roll(edges, -1, axis=-2))


def _compute_cross_product(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return first[..., 0] * second[..., 1] - first[..., 1] * second[..., 0]


def _rotate_points(points: np.ndarray, angles: np.ndarray) -> np.ndarray:
    """Rotate (..., 2) points about the origin. `angles` broadcasts against their leading dimensions."""
    cos = np.cos(angles)
    sin = np.sin(angles)
    x = points[..., 0]
    y = points[..., 1]
    return np.stack([x * cos - y * sin, x * sin + y * cos], axis=-1)
