"""Matching of predictions to ground truth, at every score threshold at once.

As the threshold falls, predictions are added, and a ground-truth object switches to each one that overlaps it more.
So each pair is matched over one interval of thresholds. Computing those intervals avoids matching at each threshold.
"""

from dataclasses import dataclass

import numpy as np

from detection.structures.instances import Instances
from detection.structures.overlaps import (
    OverlapPairs,
    Similarity,
    compute_box_iou,
    find_overlapping_pairs,
    mark_group_starts,
    sort_by_overlap,
)

MIN_CROWD_OVERLAP = 0.5  # an unmatched prediction is ignored if this fraction of it lies inside a crowd region


@dataclass(frozen=True)
class Matching:
    """Level i stands for the score threshold thresholds[i]. Pair k is matched where start[k] <= level < end[k]."""

    thresholds: np.ndarray  # the distinct scores, descending
    levels: np.ndarray  # per prediction: the level of its score
    in_crowd: np.ndarray  # per prediction: whether it lies inside a crowd region
    pairs: OverlapPairs
    start: np.ndarray
    end: np.ndarray


def find_level(thresholds: np.ndarray, threshold: float) -> int:
    """Return the index of the lowest of the descending `thresholds` that is at least `threshold`, or -1."""
    return int(np.count_nonzero(thresholds >= threshold)) - 1


def match_predictions(
    ground_truth: Instances,
    predictions: Instances,
    iou_threshold: float,
    *,
    same_class: bool = False,
    similarity: Similarity = compute_box_iou,
) -> Matching:
    """Match each object to the prediction that overlaps it most. Classes are ignored unless `same_class` is set.

    If several objects select the same prediction, the one with the highest overlap gets it. Ties are broken by the
    objects' own values, so the order of the input does not affect any metric.
    """
    negated_scores, levels = np.unique(-predictions.scores, return_inverse=True)
    level_count = len(negated_scores)
    pairs = find_overlapping_pairs(
        ground_truth, predictions, min(iou_threshold, MIN_CROWD_OVERLAP), same_class=same_class, similarity=similarity
    )
    is_crowd = ground_truth.crowd[pairs.gt_rows]
    in_crowd = np.zeros(len(predictions), bool)
    in_crowd[pairs.prediction_rows[is_crowd & (pairs.overlap >= MIN_CROWD_OVERLAP)]] = True
    pairs = pairs.select(~is_crowd & (pairs.overlap >= iou_threshold))

    def get_prediction_keys(tied: np.ndarray) -> tuple:
        rows = pairs.prediction_rows[tied]
        return rows, *predictions.xyxy[rows].T, predictions.labels[rows], levels[rows]

    # An object selects a prediction from that prediction's level until the level of one that it prefers.
    pairs = pairs.select(sort_by_overlap(pairs.gt_rows, pairs.overlap, get_prediction_keys))
    end = _compute_exclusive_cummin(levels[pairs.prediction_rows], pairs.gt_rows, level_count)
    is_selected = levels[pairs.prediction_rows] < end
    pairs = pairs.select(is_selected)
    end = end[is_selected]

    def get_gt_keys(tied: np.ndarray) -> tuple:
        rows = pairs.gt_rows[tied]
        boxes = ground_truth.xyxy[rows]
        return rows, ground_truth.area[rows], *boxes.T, ground_truth.difficult[rows], ground_truth.labels[rows]

    # The pair is matched once every object with a higher overlap has switched to another prediction.
    order = sort_by_overlap(pairs.prediction_rows, pairs.overlap, get_gt_keys)
    pairs = pairs.select(order)
    end = end[order]
    release_levels = level_count - _compute_exclusive_cummin(level_count - end, pairs.prediction_rows, level_count)
    start = np.maximum(levels[pairs.prediction_rows], release_levels)
    is_matched = start < end
    return Matching(-negated_scores, levels, in_crowd, pairs.select(is_matched), start[is_matched], end[is_matched])


def _compute_exclusive_cummin(values: np.ndarray, groups: np.ndarray, max_value: int) -> np.ndarray:
    """Return, for each row, the minimum of the earlier values in its group, or `max_value` for a group's first row.

    `groups` must be sorted, and `values` must lie in [0, max_value].
    """
    # Shifting each group below all earlier ones restarts the cumulative minimum at each group.
    shift = groups * (max_value + 1)
    cumulative_min = np.minimum.accumulate(values - shift) + shift
    return np.where(mark_group_starts(groups), max_value, np.roll(cumulative_min, 1))
