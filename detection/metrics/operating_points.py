"""The score threshold that reaches a target recall or precision, and its metrics on other images."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from detection.data import Instances
from detection.metrics.matching import Matching, match_predictions
from detection.metrics.outcomes import Outcomes
from detection.metrics.rates import compute_error_curve
from detection.metrics.schema import Interval
from detection.structures.overlaps import Similarity, get_similarity

Z_95 = 1.959964  # the normal quantile of a two-sided 95% interval
TargetMetric = Literal["recall", "precision"]


class ThresholdChoice(NamedTuple):
    threshold: float | None  # None if no threshold reaches the target
    max_value: float | None  # of the target metric over all thresholds; None if there are no objects


@dataclass(frozen=True)
class ThresholdCriterion:
    """A minimum recall or precision. Unlike in the error rates, predictions are matched within each class."""

    metric: TargetMetric
    min_value: float
    iou_threshold: float = 0.5
    ignore_difficult: bool = False
    similarity: Similarity | None = None  # the default is that of the ground truth's task

    def choose_threshold(self, ground_truth: Instances, predictions: Instances) -> ThresholdChoice:
        """Return the highest threshold that reaches the recall, or the one with the best recall at the precision."""
        matching = self._match_by_class(ground_truth, predictions)
        curve = compute_error_curve(ground_truth, predictions, matching, self.ignore_difficult)
        if not curve.gt_count:
            return ThresholdChoice(None, None)
        denominator = curve.gt_count if self.metric == "recall" else curve.prediction_counts.clip(1)
        values = curve.correct_counts / denominator
        levels = np.flatnonzero(values >= self.min_value)
        if not len(levels):
            return ThresholdChoice(None, float(values.max(initial=0)))
        level = levels[0] if self.metric == "recall" else levels[curve.correct_counts[levels].argmax()]
        # The midpoint to the next lower score, so that rounding in another runtime drops no prediction.
        return ThresholdChoice(float(curve.thresholds[level : level + 2].mean()), float(values.max()))

    def compute_metrics(
        self, threshold: float, ground_truth: Instances, predictions: Instances, groups: np.ndarray
    ) -> dict[str, Any]:
        """Return the recall and precision at `threshold`, with confidence intervals. `groups` has an id per image."""
        matching = self._match_by_class(ground_truth, predictions)
        outcomes = Outcomes.from_matching(matching, ground_truth, predictions, threshold, self.ignore_difficult)
        _, group_ids = np.unique(groups, return_inverse=True)
        gt_counts, prediction_counts, _, correct_counts = (
            np.bincount(group_ids, counts) for counts in outcomes.count_per_image()
        )
        metrics: dict[str, Any] = {"objects": int(gt_counts.sum()), "predictions": int(prediction_counts.sum())}
        for name, trials in (("recall", gt_counts), ("precision", prediction_counts)):
            metrics[name] = float(correct_counts.sum() / trials.sum()) if trials.any() else None
            metrics[f"{name}_interval"] = compute_wilson_interval(correct_counts, trials) if trials.any() else None
        return metrics

    def to_dict(self) -> dict[str, Any]:
        """Return the criterion under the keys of a threshold file."""
        return {
            "measure": self.metric,
            "least": self.min_value,
            "iou_threshold": self.iou_threshold,
            "ignore_difficult": self.ignore_difficult,
        }

    def _match_by_class(self, ground_truth: Instances, predictions: Instances) -> Matching:
        similarity = self.similarity or get_similarity(ground_truth)
        return match_predictions(ground_truth, predictions, self.iou_threshold, same_class=True, similarity=similarity)


def compute_wilson_interval(successes: np.ndarray, trials: np.ndarray) -> Interval:
    """Return the 95% Wilson interval of a proportion, from the counts of each group.

    The effective sample size is reduced as far as the trials within a group are correlated. A bootstrap is not used,
    since it would give 20 successes in 20 trials an interval of zero width.
    """
    trial_count = trials.sum()
    group_count = np.count_nonzero(trials)
    proportion = successes.sum() / trial_count
    variance = np.square(successes - proportion * trials).sum() / trial_count**2 * group_count / max(group_count - 1, 1)
    # If all groups have the same proportion, there is no evidence that the trials within a group are independent.
    sample_size = min(trial_count, proportion * (1 - proportion) / variance) if variance > 1e-15 else group_count
    center = sample_size * proportion + Z_95**2 / 2
    half_width = Z_95 * np.sqrt(sample_size * proportion * (1 - proportion) + Z_95**2 / 4)
    return (np.array([center - half_width, center + half_width]) / (sample_size + Z_95**2)).clip(0, 1).tolist()
