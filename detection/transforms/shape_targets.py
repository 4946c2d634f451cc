"""The training targets of oriented boxes and masks, after a sample's geometric transform."""

import numpy as np

from detection.structures.boxes import clip_boxes, compute_box_area
from detection.structures.instances import Instances
from detection.structures.masks import FOREGROUND, GridMask, Mask, build_mask_column
from detection.structures.polygons import (
    compute_polygon_area,
    compute_polygon_bounds,
    compute_polygon_intersection,
    convert_boxes_to_polygons,
    convert_polygons_to_rotated,
    convert_rotated_to_polygons,
)
from detection.transforms.affine import AffineTransform

MASK_TARGET_SIZE = 48  # a mask target is a grid of this side over its box, whatever the image's size
MIN_VISIBLE_FRACTION = 0.25  # an object is dropped if no more than this fraction of its area remains after cropping

# The indices of the visible objects, their xyxy boxes and their shapes.
type ShapeTargets = tuple[np.ndarray, np.ndarray, np.ndarray]


def build_polygon_targets(objects: Instances, transform: AffineTransform, origin: tuple[int, int]) -> ShapeTargets:
    """Return rotated boxes (N × 5) for a region of a sample that starts at `origin`. They are not cropped to it."""
    assert objects.polygons is not None
    polygons = transform.apply_to_points(objects.polygons)
    window = convert_boxes_to_polygons([0, 0, *transform.output_size]).repeat(len(polygons), 0).astype(float)
    visible_area = compute_polygon_intersection(polygons, window)
    rows = np.flatnonzero(visible_area > MIN_VISIBLE_FRACTION * compute_polygon_area(polygons))
    boxes = clip_boxes(compute_polygon_bounds(polygons[rows]), transform.output_size)
    return rows, boxes + origin * 2, convert_polygons_to_rotated(polygons[rows] + origin).astype(np.float32)


def build_mask_targets(objects: Instances, transform: AffineTransform, origin: tuple[int, int]) -> ShapeTargets:
    """Return uint8 grids, each over the box of its object's visible pixels."""
    assert objects.masks is not None
    unclipped = transform.apply_to_boxes(objects.xyxy)
    boxes = clip_boxes(unclipped, transform.output_size)
    is_visible = compute_box_area(boxes) > MIN_VISIBLE_FRACTION * compute_box_area(unclipped)
    grids = np.zeros((len(boxes), MASK_TARGET_SIZE, MASK_TARGET_SIZE), np.uint8)
    for row in np.flatnonzero(is_visible):
        mask = objects.masks[row].transform(transform.matrix)
        grids[row] = _render_grid(mask, boxes[row])
        is_visible[row] = grids[row].any()
        # Cropping and rotation leave a box larger than the mask.
        if is_visible[row] and not (transform.is_axis_aligned and (boxes[row] == unclipped[row]).all()):
            cells = np.argwhere(grids[row])[:, ::-1]
            fractions = np.stack([cells.min(0), cells.max(0) + 1]) / MASK_TARGET_SIZE
            boxes[row] = (boxes[row, :2] + fractions * (boxes[row, 2:] - boxes[row, :2])).ravel()
            grids[row] = _render_grid(mask, boxes[row])
    return np.flatnonzero(is_visible), boxes[is_visible] + origin * 2, grids[is_visible]


def decode_targets(boxes: np.ndarray, labels: np.ndarray, shapes: np.ndarray | None = None) -> Instances:
    """Return one sample's targets as objects. `shapes` is the result of either function above."""
    columns = {}
    if shapes is not None and shapes.ndim == 2:
        columns["polygons"] = convert_rotated_to_polygons(shapes)
    elif shapes is not None:
        columns["masks"] = build_mask_column(map(GridMask.from_box, shapes, boxes, strict=True))
    return Instances.from_image(boxes, labels, np.ones(len(labels)), **columns)


def _render_grid(mask: Mask, xyxy: np.ndarray) -> np.ndarray:
    scale = MASK_TARGET_SIZE / (xyxy[2:] - xyxy[:2])
    to_grid = AffineTransform.from_scale(scale, -xyxy[:2] * scale, (MASK_TARGET_SIZE, MASK_TARGET_SIZE))
    return mask.transform(to_grid.matrix).to_array(to_grid.output_size) * np.uint8(FOREGROUND)


TARGET_BUILDERS = {"obb": build_polygon_targets, "mask": build_mask_targets}
