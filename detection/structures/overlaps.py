"""Similarity functions, and the search for overlapping pairs of a ground-truth object and a prediction."""

from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

import numpy as np

from detection.structures.boxes import compute_box_area, compute_intersection
from detection.structures.instances import Instances, compute_offsets, concatenate_ranges
from detection.structures.polygons import compute_polygon_area, compute_polygon_bounds, compute_polygon_intersection

PAIRS_PER_CHUNK = 1 << 14  # keeps the temporary arrays in the CPU cache
STRIP_COUNT = 64  # vertical strips per image in the spatial index

type RowPairs = tuple[np.ndarray, np.ndarray]  # ground-truth rows and prediction rows, of equal length


class Similarity(Protocol):
    """A function that returns the overlap, from 0 to 1, of each pair (gt_rows[i], prediction_rows[i]).

    For a crowd region, it returns the fraction of the prediction that lies inside the region. It must read the shapes
    from its arguments, since the metrics reorder and filter the rows. It may be called with no pairs.
    """

    def __call__(
        self, ground_truth: Instances, predictions: Instances, gt_rows: np.ndarray, prediction_rows: np.ndarray, /
    ) -> np.ndarray: ...


class OverlapPairs(NamedTuple):
    """Pairs of a ground-truth object and a prediction, as three columns of equal length."""

    gt_rows: np.ndarray
    prediction_rows: np.ndarray
    overlap: np.ndarray

    def select(self, index: np.ndarray) -> OverlapPairs:
        """Return the pairs that a boolean mask or an array of indices selects."""
        return OverlapPairs(self.gt_rows[index], self.prediction_rows[index], self.overlap[index])


def compute_box_iou(
    ground_truth: Instances, predictions: Instances, gt_rows: np.ndarray, prediction_rows: np.ndarray
) -> np.ndarray:
    """Return the IoU of the axis-aligned boxes of each pair. This is the default `Similarity`."""
    gt_boxes = ground_truth.xyxy.take(gt_rows, 0)
    predicted_boxes = predictions.xyxy.take(prediction_rows, 0)
    intersection = compute_intersection(gt_boxes, predicted_boxes)
    return _divide_by_union(
        intersection, compute_box_area(gt_boxes), compute_box_area(predicted_boxes), ground_truth.crowd[gt_rows]
    )


def compute_polygon_iou(
    ground_truth: Instances, predictions: Instances, gt_rows: np.ndarray, prediction_rows: np.ndarray
) -> np.ndarray:
    """Return the IoU of the oriented boxes of each pair. This is the `Similarity` of --task obb."""
    overlap = np.zeros(len(gt_rows))
    if not len(gt_rows):
        return overlap
    assert ground_truth.polygons is not None and predictions.polygons is not None
    gt_polygons = ground_truth.polygons[gt_rows]
    polygons = predictions.polygons[prediction_rows]
    near = np.flatnonzero(compute_intersection(compute_polygon_bounds(gt_polygons), compute_polygon_bounds(polygons)))
    overlap[near] = _divide_by_union(
        compute_polygon_intersection(gt_polygons[near], polygons[near]),
        compute_polygon_area(gt_polygons[near]),
        compute_polygon_area(polygons[near]),
        ground_truth.crowd[gt_rows[near]],
    )
    return overlap


def compute_mask_iou(
    ground_truth: Instances, predictions: Instances, gt_rows: np.ndarray, prediction_rows: np.ndarray
) -> np.ndarray:
    """Return the IoU of the masks of each pair, after `encode_masks`. This is the `Similarity` of --task mask."""
    from pycocotools import mask as coco_mask

    overlap = np.zeros(len(gt_rows))
    if not len(gt_rows):
        return overlap
    assert ground_truth.masks is not None and predictions.masks is not None
    # Each call parses its masks once, so it takes all those of one image.
    image_indices = ground_truth.image_indices[gt_rows]
    order = np.argsort(image_indices, kind="stable")
    for pairs in np.split(order, np.flatnonzero(np.diff(image_indices[order])) + 1):
        unique_gt_rows, gt_indices = np.unique(gt_rows[pairs], return_inverse=True)
        unique_rows, indices = np.unique(prediction_rows[pairs], return_inverse=True)
        iou = coco_mask.iou(
            [mask.rle for mask in predictions.masks[unique_rows]],
            [mask.rle for mask in ground_truth.masks[unique_gt_rows]],
            ground_truth.crowd[unique_gt_rows].tolist(),
        )
        overlap[pairs] = np.asarray(iou)[indices, gt_indices]
    return overlap


def get_similarity(instances: Instances) -> Similarity:
    """Return the similarity function of the task that `instances` have the columns of."""
    return {"box": compute_box_iou, "obb": compute_polygon_iou, "mask": compute_mask_iou}[instances.task]


def _divide_by_union(
    intersection: np.ndarray, gt_area: np.ndarray, predicted_area: np.ndarray, is_crowd: np.ndarray
) -> np.ndarray:
    denominator = np.where(is_crowd, predicted_area, gt_area + predicted_area - intersection)
    # Only a degenerate shape can make the denominator zero or negative, and its intersection is zero.
    return intersection / np.where(denominator > 0, denominator, 1)


def find_overlapping_pairs(
    ground_truth: Instances,
    predictions: Instances,
    min_overlap: float,
    *,
    same_class: bool = False,
    similarity: Similarity = compute_box_iou,
) -> OverlapPairs:
    """Return all pairs within an image whose similarity is at least `min_overlap`, which must be above 0."""
    if similarity is compute_box_iou:
        candidates = _iter_nearby_pairs(ground_truth, predictions, min_overlap)
    else:
        candidates = _iter_all_pairs(ground_truth, predictions)
    chunks = []
    for gt_rows, prediction_rows in candidates:
        if same_class:
            kept = np.flatnonzero(ground_truth.labels[gt_rows] == predictions.labels[prediction_rows])
            gt_rows = gt_rows[kept]
            prediction_rows = prediction_rows[kept]
        overlap = similarity(ground_truth, predictions, gt_rows, prediction_rows)
        chunks.append(OverlapPairs(gt_rows, prediction_rows, overlap).select(np.flatnonzero(overlap >= min_overlap)))
    return OverlapPairs(*(np.concatenate(column) for column in zip(*chunks, strict=True)))


def _iter_all_pairs(ground_truth: Instances, predictions: Instances) -> Iterator[RowPairs]:
    """Pair each ground-truth object with every prediction in its image."""
    images = ground_truth.image_indices
    return _iter_chunks(predictions.offsets[images], predictions.counts_per_image[images])


def _iter_nearby_pairs(ground_truth: Instances, predictions: Instances, min_iou: float) -> Iterator[RowPairs]:
    """Pair each ground-truth box with the predictions whose center is near enough along x to reach `min_iou`."""
    left = ground_truth.xyxy[:, 0]
    right = ground_truth.xyxy[:, 2]
    strips_per_pixel = STRIP_COUNT / max(right.max(initial=0), 1)

    def locate_strips(image_indices: np.ndarray, x: np.ndarray) -> np.ndarray:
        return image_indices * STRIP_COUNT + (x * strips_per_pixel).clip(0, STRIP_COUNT - 1).astype(np.int64)

    center_strips = locate_strips(predictions.image_indices, (predictions.xyxy[:, 0] + predictions.xyxy[:, 2]) / 2)
    order = np.argsort(center_strips)
    offsets = compute_offsets(np.bincount(center_strips, minlength=ground_truth.image_count * STRIP_COUNT))
    # At an IoU of 0.5 or more, the center lies inside the ground-truth box. Below that, it may lie this far outside.
    margin = np.abs(right - left) * (max(0.5 / min_iou - 1, 0) + 1e-6)
    starts = offsets[locate_strips(ground_truth.image_indices, left - margin)]
    ends = offsets[locate_strips(ground_truth.image_indices, right + margin) + 1]
    for gt_rows, sorted_indices in _iter_chunks(starts, (ends - starts).clip(0)):
        yield gt_rows, order[sorted_indices]


def _iter_chunks(starts: np.ndarray, counts: np.ndarray) -> Iterator[RowPairs]:
    """Pair each row i with counts[i] consecutive indices from starts[i], in chunks of about PAIRS_PER_CHUNK."""
    chunk_ends = np.flatnonzero(np.diff(np.cumsum(counts) // PAIRS_PER_CHUNK)) + 1
    for rows in np.split(np.arange(len(starts)), chunk_ends):
        yield np.repeat(rows, counts[rows]), concatenate_ranges(starts[rows], counts[rows])


def sort_by_overlap(groups: np.ndarray, overlap: np.ndarray, get_tie_keys: Callable[[np.ndarray], tuple]) -> np.ndarray:
    """Return the indices that sort by group, then by descending overlap, then by `get_tie_keys(indices)`.

    The tie keys are in the order of `np.lexsort`, least significant first. They are computed for the tied pairs only.
    """
    combined_key = groups - overlap / 2
    order = np.argsort(combined_key)
    equals_previous = np.diff(combined_key[order], prepend=np.nan, append=np.nan) == 0
    is_tied = equals_previous[1:] | equals_previous[:-1]
    tied = order[is_tied]
    order[is_tied] = tied[np.lexsort((*get_tie_keys(tied), -overlap[tied], groups[tied]))]
    return order


def mark_group_starts(sorted_keys: np.ndarray) -> np.ndarray:
    """Return a mask of the first row of each run of equal keys, which must not be negative."""
    return np.diff(sorted_keys, prepend=-1) != 0
