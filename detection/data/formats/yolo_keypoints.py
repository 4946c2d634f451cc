"""Distinguishing YOLO pose rows from polygon rows, which can have the same number of values.

A pose row is `class x_center y_center width height`, followed by an (x, y) pair or an (x, y, visibility) triple per
keypoint. Read as a polygon, its center and size would become two vertices, and its box would be wrong.
"""

import numpy as np

BOX_RADIUS = 0.6  # in box sizes from the center: the box, and a margin of 0.1 on each side
MIN_INSIDE_FRACTION = 0.9  # of rows or keypoints
MAX_CENTER_OFFSET = 0.15  # from the center of the keypoints, relative to their extent
MAX_VERTEX_DISTANCE = 3  # of the second vertex from the first, relative to the extent of the others
MIN_NON_POLYGON_FRACTION = 0.25  # of rows
MAX_PAIRS_INSIDE_FRACTION = 0.7  # of the points that (x, y, confidence) triples give if they are read as pairs


def are_pose_rows(rows: list[list[float]]) -> bool:
    """Return whether `rows`, which all have one odd length, start with a box that encloses their other points."""
    coordinates = np.array(rows)[:, 1:]
    row_count, value_count = coordinates.shape
    has_visibility_flags = value_count % 3 == 1 and np.isin(coordinates[:, 6::3], (0, 1)).all()
    centers = coordinates[:, :2]
    sizes = coordinates[:, 2:4]
    points = coordinates[:, 4:].reshape(row_count, -1, 3 if has_visibility_flags else 2)[..., :2]
    points = np.where(points.any(2, keepdims=True), points, centers[:, None])  # an invisible keypoint is at (0, 0)
    minima = points.min(1)
    maxima = points.max(1)
    is_enclosed = ((minima > centers - BOX_RADIUS * sizes) & (maxima < centers + BOX_RADIUS * sizes)).all(1)

    # Three signs that the first four values are not two vertices of an outline.
    is_self_intersecting = _has_crossing_edges(coordinates.reshape(row_count, -1, 2))
    extents = (np.maximum(maxima, centers) - np.minimum(minima, centers)).max(1, keepdims=True)
    has_distant_vertex = (abs(sizes - centers) > MAX_VERTEX_DISTANCE * extents).any(1)
    is_centered = (abs((minima + maxima) / 2 - centers) < MAX_CENTER_OFFSET * (maxima - minima)).all(1)
    is_non_polygon = is_self_intersecting | has_distant_vertex | is_centered

    if is_non_polygon.any() and _has_keypoint_confidences(coordinates):
        return True
    if is_enclosed.mean() < MIN_INSIDE_FRACTION:
        return False
    return bool(has_visibility_flags or is_non_polygon.mean() > MIN_NON_POLYGON_FRACTION)


def _has_crossing_edges(polygons: np.ndarray) -> np.ndarray:
    """Return, for N × V × 2 `polygons`, whether an edge at one of the first two vertices crosses another.

    An object's outline has no such edge, whereas the center and the size of a pose are unrelated to its keypoints.
    """

    def compute_side(start: np.ndarray, end: np.ndarray, point: np.ndarray) -> np.ndarray:
        """Return the cross product, whose sign tells on which side of the edge `point` lies."""
        edge = end - start
        offset = point - start
        return edge[..., 0] * offset[..., 1] - edge[..., 1] * offset[..., 0]

    starts = polygons[:, None]
    ends = np.roll(starts, -1, axis=2)
    first_starts = polygons[:, [-1, 0, 1], None]
    first_ends = polygons[:, [0, 1, 2], None]
    splits_other = compute_side(first_starts, first_ends, starts) * compute_side(first_starts, first_ends, ends) < 0
    is_split = compute_side(starts, ends, first_starts) * compute_side(starts, ends, first_ends) < 0
    return (splits_other & is_split).any((1, 2))


def _has_keypoint_confidences(coordinates: np.ndarray) -> bool:
    """Return whether each row of `coordinates` is a box followed by (x, y, confidence) triples, as predictions are.

    A score or a track id may follow. Read as (x, y) pairs, such rows have points far outside the box, whereas the
    vertices of a polygon lie equally close however they are grouped.
    """
    row_count, value_count = coordinates.shape
    keypoint_count = (value_count - 4) // 3
    if keypoint_count < 2:
        return False
    centers = coordinates[:, None, :2]
    radii = BOX_RADIUS * coordinates[:, None, 2:4]
    triples = coordinates[:, 4 : 4 + 3 * keypoint_count].reshape(row_count, -1, 3)
    keypoints = triples[..., :2]
    confidences = triples[..., 2]
    pairs = coordinates[:, 4:].reshape(row_count, -1, 2)
    is_visible = keypoints.any(2) & (confidences >= np.median(confidences))
    is_keypoint_inside = (abs(keypoints - centers) < radii).all(2)
    is_pair_inside = (abs(pairs - centers) < radii).all(2)
    return bool(
        is_visible.any()
        and is_keypoint_inside[is_visible].mean() >= MIN_INSIDE_FRACTION
        and is_pair_inside.mean() < MAX_PAIRS_INSIDE_FRACTION
    )
