"""Average precision by the rules of the PASCAL VOC devkit."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from detection.metrics.ranking import Ranking, compute_precision_envelope, sort_by_class_and_score
from detection.structures.instances import Instances
from detection.structures.overlaps import Similarity, find_overlapping_pairs, mark_group_starts, sort_by_overlap

VOC_IOU_THRESHOLD = 0.5
# Formats whose coordinates are read unchanged, although their reference mAP50 includes the last pixel of a box.
INCLUSIVE_FORMATS = ("corners",)


@dataclass(frozen=True)
class PrecisionRecallCurve:
    """The precision-recall curve of one class."""

    envelope: np.ndarray  # at each true positive, the maximum precision at that or a higher recall
    gt_count: int

    def compute_all_point_ap(self) -> float:
        return float(self.envelope.sum() / self.gt_count)

    def compute_11_point_ap(self) -> float:
        return float(self.interpolate_precision(10).mean())

    def interpolate_precision(self, step_count: int) -> np.ndarray:
        """Return the maximum precision at a recall of at least 0, 1 / step_count, ..., 1."""
        # Recalls are compared as integers, so that exactly 3/10 reaches the point 0.3.
        scaled_recalls = step_count * np.arange(1, len(self.envelope) + 1)
        scaled_points = np.arange(step_count + 1) * self.gt_count
        return np.append(self.envelope, 0)[np.searchsorted(scaled_recalls, scaled_points)]


@dataclass(frozen=True)
class VocMatching:
    """The outcome of each prediction and each object at IoU 0.5."""

    ground_truth: Instances
    predictions: Instances
    score_ranks: np.ndarray  # per prediction; 0 for the highest score
    class_count: int
    is_matched: np.ndarray  # per prediction
    is_ignored: np.ndarray  # per prediction: whether it selects an optional object
    is_found: np.ndarray  # per object: whether a prediction matches it
    is_optional: np.ndarray  # per object: whether it is difficult or a crowd region

    @cached_property
    def order(self) -> np.ndarray:
        """The prediction in each row of the ranking."""
        # The devkit keeps equal scores in file order. Here they are ordered by image, with the matched ones first.
        return sort_by_class_and_score(self.predictions, self.score_ranks, has_priority=self.is_matched)

    @cached_property
    def ranking(self) -> Ranking:
        return Ranking(
            labels=self.predictions.labels[self.order],
            image_indices=self.predictions.image_indices[self.order],
            is_true_positive=(self.is_matched & ~self.is_ignored)[None, self.order],
            is_ignored=self.is_ignored[None, self.order],
            ground_truth=self.ground_truth[~self.is_optional],
            class_count=self.class_count,
        )


def compute_class_curves(ranking: Ranking) -> dict[int, PrecisionRecallCurve]:
    """Return a curve for each label that has ground-truth objects."""
    true_positives = ranking.find_true_positives(0)
    class_boundaries = np.searchsorted(true_positives.rows, ranking.class_offsets[1:-1])
    precisions = np.split(true_positives.precision, class_boundaries)
    return {
        label: PrecisionRecallCurve(compute_precision_envelope(precisions[label]), gt_count)
        for label, gt_count in enumerate(ranking.gt_counts.tolist())
        if gt_count
    }


def extend_by_last_pixel(instances: Instances) -> Instances:
    """Add 1 to the right and bottom edges, as the devkit does when it computes an IoU."""
    return replace(instances, xyxy=instances.xyxy + np.array([0, 0, 1, 1]))


def match_for_voc(
    ground_truth: Instances, predictions: Instances, score_ranks: np.ndarray, class_count: int, similarity: Similarity
) -> VocMatching:
    """Match the predictions as the devkit does. One that matches a difficult object or a crowd region is ignored."""
    is_optional = ground_truth.difficult | ground_truth.crowd
    pairs = find_overlapping_pairs(ground_truth, predictions, VOC_IOU_THRESHOLD, same_class=True, similarity=similarity)

    def get_gt_keys(tied: np.ndarray) -> tuple:
        rows = pairs.gt_rows[tied]
        return rows, *ground_truth.xyxy[rows].T, is_optional[rows]

    # Each prediction selects the object with the highest overlap, and a crowd region only if there is no other.
    groups = 2 * pairs.prediction_rows + ground_truth.crowd[pairs.gt_rows]
    pairs = pairs.select(sort_by_overlap(groups, pairs.overlap, get_gt_keys))
    pairs = pairs.select(mark_group_starts(pairs.prediction_rows))
    # Of the predictions that select one object, the one with the highest score is matched.
    pairs = pairs.select(np.lexsort((-predictions.scores[pairs.prediction_rows], pairs.gt_rows)))
    is_matched = np.zeros(len(predictions), bool)
    is_matched[pairs.prediction_rows[mark_group_starts(pairs.gt_rows)]] = True
    is_ignored = np.zeros(len(predictions), bool)
    is_ignored[pairs.prediction_rows[is_optional[pairs.gt_rows]]] = True

    is_found = np.bincount(pairs.gt_rows, minlength=len(ground_truth)) > 0
    return VocMatching(
        ground_truth, predictions, score_ranks, class_count, is_matched, is_ignored, is_found, is_optional
    )
