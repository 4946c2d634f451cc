"""Predictions ranked by class and score, from which VOC AP, COCO AP and their bootstrap are all computed."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from detection.structures.instances import Instances, compute_offsets


class TruePositives(NamedTuple):
    """The true positives at one IoU threshold. The counts run within each class, up to and including the row."""

    rows: np.ndarray
    true_positive_counts: np.ndarray
    prediction_counts: np.ndarray  # without the ignored predictions

    @property
    def precision(self) -> np.ndarray:
        return self.true_positive_counts / self.prediction_counts


@dataclass(frozen=True)
class Ranking:
    """Predictions sorted by class and then by descending score, with their outcomes at one or more IoU thresholds."""

    labels: np.ndarray
    image_indices: np.ndarray
    is_true_positive: np.ndarray  # IoU thresholds × predictions
    is_ignored: np.ndarray  # IoU thresholds × predictions; neither a true nor a false positive
    ground_truth: Instances  # the objects that count in recall
    class_count: int

    @cached_property
    def gt_counts(self) -> np.ndarray:
        """The number of ground-truth objects of each class."""
        return np.bincount(self.ground_truth.labels, minlength=self.class_count)

    @cached_property
    def class_offsets(self) -> np.ndarray:
        """The first row of each class, followed by the row count."""
        return compute_offsets(np.bincount(self.labels, minlength=self.class_count))

    def find_true_positives(self, iou_index: int) -> TruePositives:
        rows = np.flatnonzero(self.is_true_positive[iou_index])
        labels = self.labels[rows]

        def count_up_to_rows(sorted_rows: np.ndarray) -> np.ndarray:
            return (
                np.searchsorted(sorted_rows, rows, "right") - np.searchsorted(sorted_rows, self.class_offsets)[labels]
            )

        # It is faster to count whichever are fewer: the ignored predictions or the others.
        is_ignored = self.is_ignored[iou_index]
        if 2 * np.count_nonzero(is_ignored) < len(is_ignored):
            prediction_counts = rows + 1 - self.class_offsets[labels] - count_up_to_rows(np.flatnonzero(is_ignored))
        else:
            prediction_counts = count_up_to_rows(np.flatnonzero(~is_ignored))
        true_positive_counts = np.arange(1, len(rows) + 1) - np.searchsorted(rows, self.class_offsets)[labels]
        return TruePositives(rows, true_positive_counts, prediction_counts)

    def iter_slices(self, slice_ids: np.ndarray) -> Iterator[Ranking]:
        """Yield the ranking of each slice, with its images renumbered from 0. `slice_ids` has an index per image."""
        slice_count = int(slice_ids.max()) + 1
        rows_per_slice = split_indices(slice_ids[self.image_indices], slice_count)
        for rows, image_indices in zip(rows_per_slice, split_indices(slice_ids, slice_count), strict=True):
            yield Ranking(
                labels=self.labels[rows],
                image_indices=np.searchsorted(image_indices, self.image_indices[rows]),
                is_true_positive=self.is_true_positive.take(rows, 1),
                is_ignored=self.is_ignored.take(rows, 1),
                ground_truth=self.ground_truth.select_images(image_indices),
                class_count=self.class_count,
            )


def compute_precision_envelope(precision: np.ndarray) -> np.ndarray:
    """Replace each precision by the maximum at the same or a higher recall, along the last axis."""
    return np.maximum.accumulate(precision[..., ::-1], -1)[..., ::-1]


def sort_integer_keys(keys: np.ndarray) -> np.ndarray:
    """Return the stable argsort of non-negative integers. NumPy uses radix sort for types of up to 16 bits."""
    return np.argsort(keys.astype(np.min_scalar_type(keys.max(initial=0))), kind="stable")


def split_indices(keys: np.ndarray, key_count: int) -> list[np.ndarray]:
    """Return, for each key from 0 to key_count − 1, the ascending indices at which it occurs."""
    return np.split(sort_integer_keys(keys), np.cumsum(np.bincount(keys, minlength=key_count))[:-1])


def sort_by_class_and_score(
    predictions: Instances, score_ranks: np.ndarray, *, has_priority: np.ndarray | None = None
) -> np.ndarray:
    """Return the indices that sort by class and then by `score_ranks`, in which the highest score has rank 0.

    Ties are ordered by image, then with the `has_priority` rows first, then as in the input.
    """
    if has_priority is None:
        order = np.arange(len(predictions))
    else:
        order = np.argsort(2 * predictions.image_indices - has_priority, kind="stable")
    for keys in (score_ranks & 0xFFFF, score_ranks >> 16, predictions.labels):
        order = order[sort_integer_keys(keys[order])]
    return order
