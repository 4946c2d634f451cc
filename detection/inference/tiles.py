"""Merging the detections of an image's overlapping tiles, so that each object is reported once.

The network's inputs are the tiles and the downscaled whole image. A seam is a tile edge that is not an image edge.
Each tile reports the objects that it contains entirely, and the whole image reports those that fit in no tile. A box
that a seam truncates is kept only if no other input has a better detection of the same object.
"""

from typing import NamedTuple

import numpy as np

from detection.data.images import Size
from detection.structures.boxes import compute_box_sizes, compute_intersection, is_inside
from detection.structures.instances import Instances
from detection.structures.polygons import compute_polygon_intersection
from detection.transforms.affine import AffineTransform

SEAM_PIXELS = 3.0  # a box within this many input pixels of a seam counts as truncated
BOX_ERROR_PIXELS = 2.0  # the assumed localization error, in input pixels of the downscaled whole image
MIN_COVERED_FRACTION = 0.7  # a truncated box duplicates a box of its class that covers more than this fraction of it
INWARD = np.array([1, 1, -1, -1])  # the signs of an offset that shrinks an xyxy box


class _InputDetections(NamedTuple):
    """The detections of one network input, in pixels of the original image."""

    detections: Instances
    region: np.ndarray  # the xyxy box that the input shows
    is_truncated: np.ndarray
    keep: np.ndarray  # updated in place as duplicates are found


def merge_tile_detections(
    detections_by_input: list[Instances],
    transforms: list[AffineTransform],
    image_size: Size,
    tile_overlap: int,
    nms_iou: float,
) -> Instances:
    """Return one image's detections without duplicates.

    `transforms` are those of `ResizePolicy.list_transforms`: the tiles, and then the whole image.
    `detections_by_input` corresponds to them, and is in pixels of the original image.
    """
    tile_scale = transforms[0].scale
    seam_margin = SEAM_PIXELS / np.tile(tile_scale, 2) * INWARD
    error_margin = BOX_ERROR_PIXELS / np.tile(transforms[-1].scale, 2) * -INWARD
    regions = np.concatenate([transform.invert_boxes([0, 0, *transform.output_size]) for transform in transforms[:-1]])
    is_seam = np.hstack([regions[:, :2] > 0.5, regions[:, 2:] < np.subtract(image_size, 0.5)])
    interiors = np.where(is_seam, regions + seam_margin, -np.inf * INWARD)

    inputs = []
    for detections, region, interior in zip(detections_by_input[:-1], regions, interiors, strict=True):
        is_truncated = ~is_inside(detections.xyxy, interior)
        # Drop a truncated box if it lies inside another tile with a margin of 3 * SEAM_PIXELS.
        keep = ~(is_truncated & _is_inside_any(detections.xyxy, interiors + 2 * seam_margin))
        inputs.append(_InputDetections(detections, region, is_truncated, keep))

    # The whole image has the lowest resolution, so its boxes are dropped wherever a tile could contain the object.
    detections = detections_by_input[-1]
    fits_in_overlap = np.all(compute_box_sizes(detections.xyxy) * tile_scale < tile_overlap - 2 * SEAM_PIXELS, axis=1)
    keep = ~fits_in_overlap & ~_is_inside_any(detections.xyxy + error_margin, interiors)
    inputs.append(_InputDetections(detections, np.array([0, 0, *image_size]), np.zeros(len(detections), bool), keep))

    all_regions = np.stack([item.region for item in inputs])
    do_overlap = np.triu(compute_intersection(all_regions[:, None], all_regions) > 0, 1)
    for first, second in zip(*np.nonzero(do_overlap), strict=True):
        is_whole_image = second == len(inputs) - 1
        _suppress_duplicates(inputs[first], inputs[second], nms_iou, error_margin, is_whole_image)

    merged = Instances.concatenate(detections_by_input)[np.concatenate([item.keep for item in inputs])]
    return merged.regroup(1, np.zeros(len(merged), np.int64))


def _suppress_duplicates(
    first: _InputDetections,
    second: _InputDetections,
    nms_iou: float,
    error_margin: np.ndarray,
    second_is_whole_image: bool,
) -> None:
    """For each object that two overlapping inputs both detect, clear `keep` for the worse detection."""
    first_rows = _find_rows_in_region(first, second.region + error_margin)
    second_rows = _find_rows_in_region(second, first.region + error_margin)
    if not (len(first_rows) and len(second_rows)):
        return
    # Indexing with a column and a row of indices makes each result below a matrix over all pairs.
    first_index = first_rows[:, None]
    first_boxes = first.detections.xyxy[first_index]
    first_area = first.detections.area[first_index]
    first_truncated = first.is_truncated[first_index]
    second_boxes = second.detections.xyxy[second_rows]
    second_area = second.detections.area[second_rows]
    second_truncated = second.is_truncated[second_rows]

    intersection = compute_intersection(first_boxes, second_boxes)
    if first.detections.polygons is not None and second.detections.polygons is not None:
        rows, columns = np.nonzero(intersection)
        intersection[rows, columns] = compute_polygon_intersection(
            first.detections.polygons[first_rows[rows]], second.detections.polygons[second_rows[columns]]
        )
    is_duplicate = intersection > nms_iou * (first_area + second_area - intersection)
    is_duplicate |= first_truncated & (intersection > MIN_COVERED_FRACTION * first_area)
    is_duplicate |= second_truncated & (intersection > MIN_COVERED_FRACTION * second_area)
    if second_is_whole_image:  # a thin fragment of a large object may lie just outside its imprecise box
        is_duplicate |= first_truncated & is_inside(first_boxes, second_boxes + error_margin)
    is_duplicate &= first.detections.labels[first_index] == second.detections.labels[second_rows]

    # A truncated box competes with half its score.
    first_scores = first.detections.scores[first_index] / (1 + first_truncated)
    second_scores = second.detections.scores[second_rows] / (1 + second_truncated)
    first_is_better = first_scores >= second_scores
    first.keep[first_rows[(is_duplicate & ~first_is_better).any(axis=1)]] = False
    second.keep[second_rows[(is_duplicate & first_is_better).any(axis=0)]] = False


def _find_rows_in_region(item: _InputDetections, region: np.ndarray) -> np.ndarray:
    """Return the rows of the kept detections that intersect the xyxy box `region`."""
    return np.flatnonzero(item.keep & (compute_intersection(item.detections.xyxy, region) > 0))


def _is_inside_any(boxes: np.ndarray, regions: np.ndarray) -> np.ndarray:
    return is_inside(boxes, regions[:, None]).any(axis=0)
