"""From a shape head's output to `Instances`, in NumPy, shared by PyTorch and ONNX models."""

from dataclasses import replace

import numpy as np

from detection.config.options import TaskName
from detection.structures.boxes import compute_box_sizes, compute_intersection
from detection.structures.instances import Instances
from detection.structures.masks import FOREGROUND, GridMask, build_mask_column
from detection.structures.overlaps import compute_polygon_iou
from detection.structures.polygons import compute_polygon_area, compute_polygon_bounds

MASK_ROI_SCALE = 1.2  # a predicted mask spans its box enlarged by this factor
# The bounds of adjacent diagonal objects overlap heavily. This keeps both up to an aspect ratio of about 18.
BOUNDS_NMS_IOU = 0.8


def get_box_nms_iou(task: TaskName, nms_iou: float) -> float:
    """Return the threshold of the NMS before the shape head. For oriented boxes, `nms_iou` applies after the head."""
    return max(nms_iou, BOUNDS_NMS_IOU) if task == "obb" else nms_iou


def attach_shapes(detections: Instances, shapes: np.ndarray, task: TaskName, nms_iou: float) -> Instances:
    """Return one image's `detections`, which are sorted by descending score, with the head's output for each."""
    if task == "mask":
        return _attach_masks(detections, shapes)
    polygons = shapes.astype(np.float64)
    detections = replace(
        detections, xyxy=compute_polygon_bounds(polygons), area=compute_polygon_area(polygons), polygons=polygons
    )
    return detections[find_polygon_survivors(detections, nms_iou, is_agnostic=False)]


def find_polygon_survivors(detections: Instances, iou_threshold: float, is_agnostic: bool) -> np.ndarray:
    """Return a mask of the rows that NMS by rotated IoU keeps. `detections` are of one image, with the best first."""
    area = detections.compute_area()
    assert detections.polygons is not None
    bounds = compute_polygon_bounds(detections.polygons)
    bounds_intersection = compute_intersection(bounds[:, None], bounds)
    may_overlap = bounds_intersection > iou_threshold * np.maximum(area[:, None], area)
    if not is_agnostic:
        may_overlap &= detections.labels[:, None] == detections.labels
    better_rows, worse_rows = np.nonzero(np.triu(may_overlap, 1))
    is_duplicate = compute_polygon_iou(detections, detections, better_rows, worse_rows) > iou_threshold
    keep = np.ones(len(detections), np.bool_)
    for better_row, worse_row in zip(better_rows[is_duplicate], worse_rows[is_duplicate], strict=True):
        if keep[better_row]:
            keep[worse_row] = False
    return keep


def _attach_masks(detections: Instances, probabilities: np.ndarray) -> Instances:
    grids = (probabilities * FOREGROUND).round().astype(np.uint8)
    margins = np.tile(compute_box_sizes(detections.xyxy), 2) * (MASK_ROI_SCALE - 1) / 2
    rois = detections.xyxy + margins * [-1, -1, 1, 1]
    return replace(detections, masks=build_mask_column(map(GridMask.from_box, grids, rois, strict=True)))
