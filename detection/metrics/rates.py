"""The localization, classification and detection error rates."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from detection.metrics.matching import Matching, find_level
from detection.metrics.schema import RateMetrics
from detection.structures.instances import Instances

ERROR_RATE_KEYS = ("loc_err", "clf_err", "det_err")


class Counts(NamedTuple):
    """The counts that determine all rates at one score threshold."""

    truths: int  # ground-truth objects
    predictions: int
    matched: int  # pairs, of any classes
    correct: int  # pairs whose classes agree

    def to_dict(self) -> dict[str, int]:
        return dict(zip(COUNT_KEYS, self, strict=True))


COUNT_KEYS = ("truths", "predictions", "matched", "correct")  # in JSON and CSV output, in the order of `Counts`


def compute_error_rates(counts: np.ndarray) -> np.ndarray:
    """Return the three error rates (3 × ...) from the four `Counts` (4 × ...). A zero denominator gives NaN."""
    gt_count, prediction_count, matched_count, correct_count = counts
    box_count = gt_count + prediction_count
    with np.errstate(invalid="ignore"):
        return 1 - np.array(
            [2 * matched_count / box_count, correct_count / matched_count, 2 * correct_count / box_count]
        )


def compute_rate_metrics(counts: Counts, prediction_counts: tuple[int, int] | None = None) -> RateMetrics:
    """Return the error rates with their precisions and recalls.

    The two sides of a pair can belong to different classes or sizes. For such a group, `counts` holds the matched and
    correct ground-truth objects, and `prediction_counts` the matched and correct predictions.
    """
    rates = compute_error_rates(np.array(counts)).tolist()
    loc_err, clf_err, det_err = (None if np.isnan(rate) else rate for rate in rates)
    matched_predictions, correct_predictions = prediction_counts or (counts.matched, counts.correct)
    metrics: RateMetrics = {
        "loc_err": loc_err,
        "clf_err": clf_err,
        "det_err": det_err,
        "loc_precision": _compute_ratio(matched_predictions, counts.predictions),
        "loc_recall": _compute_ratio(counts.matched, counts.truths),
        "det_precision": _compute_ratio(correct_predictions, counts.predictions),
        "det_recall": _compute_ratio(counts.correct, counts.truths),
    }
    if matched_predictions != counts.matched:
        metrics["loc_err"] = _compute_f1_error(metrics["loc_precision"], metrics["loc_recall"])
    if correct_predictions != counts.correct:
        metrics["det_err"] = _compute_f1_error(metrics["det_precision"], metrics["det_recall"])
    return metrics


def _compute_ratio(numerator: int, denominator: int) -> float | None:
    return numerator / denominator if denominator else None


def _compute_f1_error(precision: float | None, recall: float | None) -> float | None:
    if precision is None or recall is None:
        return None
    return 1 - 2 * precision * recall / (precision + recall)


@dataclass(frozen=True)
class ErrorCurve:
    """The counts at each distinct score threshold, in descending order of threshold."""

    thresholds: np.ndarray
    gt_count: int
    prediction_counts: np.ndarray
    matched_counts: np.ndarray
    correct_counts: np.ndarray

    def get_counts(self, threshold: float) -> Counts:
        level = find_level(self.thresholds, threshold)
        if level < 0:
            return Counts(self.gt_count, 0, 0, 0)
        columns = self.prediction_counts, self.matched_counts, self.correct_counts
        return Counts(self.gt_count, *(int(column[level]) for column in columns))

    def stack_counts(self) -> np.ndarray:
        """Return the four `Counts` at every threshold, as 4 × thresholds."""
        gt_counts = np.full_like(self.matched_counts, self.gt_count)
        return np.array([gt_counts, self.prediction_counts, self.matched_counts, self.correct_counts])

    def find_best_threshold(self) -> float:
        """Return the threshold with the lowest detection error. Ties go to the highest threshold."""
        if not len(self.thresholds):
            return 0.0
        half_f1 = self.correct_counts / np.maximum(self.gt_count + self.prediction_counts, 1)
        return float(self.thresholds[np.argmax(half_f1)])


def mark_counted_objects(ground_truth: Instances, ignore_difficult: bool) -> np.ndarray:
    """Return a mask of the objects that count in the rates: no crowd regions, and optionally no difficult objects."""
    return ~ground_truth.crowd & ~(ground_truth.difficult & ignore_difficult)


def compute_error_curve(
    ground_truth: Instances, predictions: Instances, matching: Matching, ignore_difficult: bool = False
) -> ErrorCurve:
    """Count the predictions, the matched pairs and the correct pairs at every score threshold."""
    pairs = matching.pairs
    level_count = len(matching.thresholds)

    def count_cumulatively(levels: np.ndarray) -> np.ndarray:
        return np.bincount(levels, minlength=level_count + 1)[:level_count].cumsum()

    def count_matched(pair_mask: np.ndarray) -> np.ndarray:
        return count_cumulatively(matching.start[pair_mask]) - count_cumulatively(matching.end[pair_mask])

    is_counted_object = mark_counted_objects(ground_truth, ignore_difficult)
    is_counted_pair = is_counted_object[pairs.gt_rows]
    has_same_class = ground_truth.labels[pairs.gt_rows] == predictions.labels[pairs.prediction_rows]
    # A prediction inside a crowd region counts only while it is matched. One matched to an ignored object never does.
    prediction_counts = (
        count_cumulatively(matching.levels[~matching.in_crowd])
        + count_matched(matching.in_crowd[pairs.prediction_rows])
        - count_matched(~is_counted_pair)
    )
    return ErrorCurve(
        thresholds=matching.thresholds,
        gt_count=int(is_counted_object.sum()),
        prediction_counts=prediction_counts,
        matched_counts=count_matched(is_counted_pair),
        correct_counts=count_matched(is_counted_pair & has_same_class),
    )
