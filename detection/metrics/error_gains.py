"""The mAP50 that would be gained by fixing one type of error alone, after TIDE (Bolya et al., ECCV 2020)."""

from dataclasses import replace

import numpy as np

from detection.metrics.outcomes import MIN_FOREGROUND_IOU
from detection.metrics.ranking import Ranking
from detection.metrics.voc_ap import VOC_IOU_THRESHOLD, VocMatching, compute_class_curves
from detection.structures.overlaps import (
    OverlapPairs,
    Similarity,
    find_overlapping_pairs,
    mark_group_starts,
    sort_by_overlap,
)


def compute_error_gains(matching: VocMatching, similarity: Similarity) -> dict[str, float | None]:
    """Return the increase in mAP50 for each error type, or None if there are no objects.

    A false positive has the first of these types that applies:

    - poorly_placed: its highest overlap with an object of its class is from 0.1 up to 0.5.
    - wrong_class: it overlaps an object of another class by at least 0.5.
    - duplicate: it overlaps an object of its class by at least 0.5.
    - background: it overlaps every object by less than 0.1.

    One that has both a wrong class and a low overlap has no type, since no single fix corrects it. An object is missed
    if it is unmatched and no poorly_placed or wrong_class prediction refers to it.
    """
    ranking = matching.ranking
    if not len(ranking.ground_truth):
        return dict.fromkeys(("missed", "wrong_class", "poorly_placed", "duplicate", "background"))
    predictions = matching.predictions
    pairs = find_overlapping_pairs(matching.ground_truth, predictions, MIN_FOREGROUND_IOU, similarity=similarity)
    is_false_positive = ~matching.is_matched & ~matching.is_ignored
    pairs = pairs.select(is_false_positive[pairs.prediction_rows] & ~matching.is_optional[pairs.gt_rows])

    def mark_predictions(selected_pairs: OverlapPairs) -> np.ndarray:
        return np.bincount(selected_pairs.prediction_rows, minlength=len(predictions)) > 0

    has_same_class = matching.ground_truth.labels[pairs.gt_rows] == predictions.labels[pairs.prediction_rows]
    has_high_overlap = pairs.overlap >= VOC_IOU_THRESHOLD
    is_duplicate = mark_predictions(pairs.select(has_same_class & has_high_overlap))
    localization_pairs = _select_best_pairs(
        matching, pairs.select(has_same_class & ~is_duplicate[pairs.prediction_rows])
    )
    is_poorly_placed = mark_predictions(localization_pairs)
    class_pairs = _select_best_pairs(
        matching, pairs.select(~has_same_class & has_high_overlap & ~is_poorly_placed[pairs.prediction_rows])
    )
    is_duplicate &= ~mark_predictions(class_pairs)
    is_background = is_false_positive & ~mark_predictions(pairs)

    is_remaining_object = matching.is_found.copy()
    is_remaining_object[localization_pairs.gt_rows] = True
    is_remaining_object[class_pairs.gt_rows] = True
    fixed_rankings = {
        "missed": replace(ranking, ground_truth=matching.ground_truth[is_remaining_object & ~matching.is_optional]),
        "wrong_class": _correct_predictions(matching, class_pairs),
        "poorly_placed": _correct_predictions(matching, localization_pairs),
        "duplicate": replace(ranking, is_ignored=ranking.is_ignored | is_duplicate[matching.order]),
        "background": replace(ranking, is_ignored=ranking.is_ignored | is_background[matching.order]),
    }
    baseline = _compute_map(ranking)
    return {error_type: _compute_map(fixed) - baseline for error_type, fixed in fixed_rankings.items()}


def _select_best_pairs(matching: VocMatching, pairs: OverlapPairs) -> OverlapPairs:
    """Keep the pair with the highest overlap of each prediction. Ties do not depend on the order of the objects."""
    ground_truth = matching.ground_truth

    def get_gt_keys(tied: np.ndarray) -> tuple:
        rows = pairs.gt_rows[tied]
        return rows, matching.is_found[rows], *ground_truth.xyxy[rows].T, ground_truth.labels[rows]

    pairs = pairs.select(sort_by_overlap(pairs.prediction_rows, pairs.overlap, get_gt_keys))
    return pairs.select(mark_group_starts(pairs.prediction_rows))


def _correct_predictions(matching: VocMatching, pairs: OverlapPairs) -> Ranking:
    """Match each unmatched object of `pairs` to its highest-scoring prediction, and ignore the other predictions."""
    is_ignored = matching.is_ignored.copy()
    is_ignored[pairs.prediction_rows] = True
    pairs = pairs.select(~matching.is_found[pairs.gt_rows])
    pairs = pairs.select(np.lexsort((matching.score_ranks[pairs.prediction_rows], pairs.gt_rows)))
    pairs = pairs.select(mark_group_starts(pairs.gt_rows))
    is_ignored[pairs.prediction_rows] = False
    is_matched = matching.is_matched.copy()
    is_matched[pairs.prediction_rows] = True
    labels = matching.predictions.labels.copy()
    labels[pairs.prediction_rows] = matching.ground_truth.labels[pairs.gt_rows]
    predictions = replace(matching.predictions, labels=labels)
    return replace(matching, predictions=predictions, is_matched=is_matched, is_ignored=is_ignored).ranking


def _compute_map(ranking: Ranking) -> float:
    """Return the mAP50 over the classes that have objects, or 1 if the fix removed every object."""
    class_aps = [curve.compute_all_point_ap() for curve in compute_class_curves(ranking).values()]
    return float(np.mean(class_aps)) if class_aps else 1.0
