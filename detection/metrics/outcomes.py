"""The outcome of each object and prediction at one score threshold, broken down by image, class, size and error."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from detection.metrics.matching import Matching, find_level
from detection.metrics.rates import Counts, compute_rate_metrics, mark_counted_objects
from detection.metrics.schema import GroupMetrics
from detection.structures.instances import Instances
from detection.structures.overlaps import Similarity, find_overlapping_pairs

SIZE_NAMES = ("small", "medium", "large")
SIZE_BOUNDARIES = (32**2, 96**2)  # areas in square pixels
MIN_FOREGROUND_IOU = 0.1  # a false positive with a lower IoU with every object is a background error
UNMATCHED = -1


@dataclass(frozen=True)
class MatchedInstances:
    """The ground-truth objects or the predictions that count, each with the label that it is matched to."""

    instances: Instances
    matched_labels: np.ndarray  # UNMATCHED for a row without a match

    @property
    def is_matched(self) -> np.ndarray:
        return self.matched_labels != UNMATCHED

    @property
    def is_correct(self) -> np.ndarray:
        return self.matched_labels == self.instances.labels

    def count_per_group(self, groups: np.ndarray, group_count: int) -> np.ndarray:
        """Return the numbers of all, matched and correct rows, as 3 × group_count. `groups` has an index per row."""
        selections = groups, groups[self.is_matched], groups[self.is_correct]
        return np.array([np.bincount(selection, minlength=group_count) for selection in selections])


@dataclass(frozen=True)
class Outcomes:
    """Both sides of a matching at one score threshold."""

    ground_truth: MatchedInstances
    predictions: MatchedInstances

    @classmethod
    def from_matching(
        cls,
        matching: Matching,
        ground_truth: Instances,
        predictions: Instances,
        threshold: float,
        ignore_difficult: bool,
    ) -> Self:
        level = find_level(matching.thresholds, threshold)
        pairs = matching.pairs.select((matching.start <= level) & (level < matching.end))
        is_counted_object = mark_counted_objects(ground_truth, ignore_difficult)
        is_counted_prediction = (matching.levels <= level) & ~matching.in_crowd
        is_counted_prediction[pairs.prediction_rows] = is_counted_object[pairs.gt_rows]
        predicted_labels = np.full(len(ground_truth), UNMATCHED)
        predicted_labels[pairs.gt_rows] = predictions.labels[pairs.prediction_rows]
        gt_labels = np.full(len(predictions), UNMATCHED)
        gt_labels[pairs.prediction_rows] = ground_truth.labels[pairs.gt_rows]
        return cls(
            MatchedInstances(ground_truth[is_counted_object], predicted_labels[is_counted_object]),
            MatchedInstances(predictions[is_counted_prediction], gt_labels[is_counted_prediction]),
        )

    def count_per_image(self) -> np.ndarray:
        """Return the four `Counts` of each image, as 4 × images."""
        objects = self.ground_truth.instances
        gt_counts, matched, correct = self.ground_truth.count_per_group(objects.image_indices, objects.image_count)
        return np.array([gt_counts, self.predictions.instances.counts_per_image, matched, correct])

    def compute_class_metrics(self, class_count: int) -> list[GroupMetrics]:
        gt_labels = self.ground_truth.instances.labels
        return self._compute_group_metrics(gt_labels, self.predictions.instances.labels, class_count)

    def compute_size_metrics(self) -> dict[str, GroupMetrics]:
        gt_sizes = np.digitize(self.ground_truth.instances.area, SIZE_BOUNDARIES)
        predicted_sizes = np.digitize(self.predictions.instances.area, SIZE_BOUNDARIES)
        metrics = self._compute_group_metrics(gt_sizes, predicted_sizes, len(SIZE_NAMES))
        return dict(zip(SIZE_NAMES, metrics, strict=True))

    def count_confusions(self, class_count: int) -> np.ndarray:
        """Return the nonzero cells of the confusion matrix, as rows of ground-truth label, predicted label and count.

        The background has the label `class_count`.
        """
        matrix_size = class_count + 1
        # The remainder maps UNMATCHED to the background column.
        gt_cells = self.ground_truth.instances.labels * matrix_size + self.ground_truth.matched_labels % matrix_size
        false_positive_labels = self.predictions.instances.labels[~self.predictions.is_matched]
        false_positive_cells = class_count * matrix_size + false_positive_labels
        cells, counts = np.unique(np.append(gt_cells, false_positive_cells), return_counts=True)
        return np.column_stack([*np.divmod(cells, matrix_size), counts])

    def count_error_types(self, iou_threshold: float, similarity: Similarity) -> dict[str, int]:
        """Count the missed objects, the wrong classes, and the three types of false positive."""
        false_positives = self.predictions.instances[~self.predictions.is_matched]
        pairs = find_overlapping_pairs(
            self.ground_truth.instances, false_positives, min(MIN_FOREGROUND_IOU, iou_threshold), similarity=similarity
        )
        foreground_count = int(np.count_nonzero(np.bincount(pairs.prediction_rows)))
        duplicate_count = int(np.count_nonzero(np.bincount(pairs.prediction_rows[pairs.overlap >= iou_threshold])))
        return {
            "missed": int((~self.ground_truth.is_matched).sum()),
            "wrong_class": int((self.ground_truth.is_matched & ~self.ground_truth.is_correct).sum()),
            "poorly_placed": foreground_count - duplicate_count,
            "duplicate": duplicate_count,
            "background": len(false_positives) - foreground_count,
        }

    def _compute_group_metrics(
        self, gt_groups: np.ndarray, prediction_groups: np.ndarray, group_count: int
    ) -> list[GroupMetrics]:
        gt_counts = self.ground_truth.count_per_group(gt_groups, group_count)
        prediction_counts = self.predictions.count_per_group(prediction_groups, group_count)
        metrics: list[GroupMetrics] = []
        for gt_row, prediction_row in zip(gt_counts.T.tolist(), prediction_counts.T.tolist(), strict=True):
            gt_count, matched_objects, correct_objects = gt_row
            prediction_count, matched_predictions, correct_predictions = prediction_row
            counts = Counts(gt_count, prediction_count, matched_objects, correct_objects)
            rates = compute_rate_metrics(counts, (matched_predictions, correct_predictions))
            extra_counts = {"matched_predictions": matched_predictions, "correct_predictions": correct_predictions}
            metrics.append({**rates, "counts": counts.to_dict() | extra_counts})
        return metrics
