"""Distances between each partition's class distribution and the whole dataset's."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from splits import inputs
from splits.problem import sum_rows_by_label

if TYPE_CHECKING:
    from numpy.typing import ArrayLike


@dataclass(frozen=True, eq=False)
class Balance:
    """Each field has one entry per partition. The distances are None for a partition with no objects."""

    images: list[int]  # image counts
    class_counts: np.ndarray  # partitions × classes
    kl: list[float | None]  # KL(partition ‖ whole dataset), in nats
    l1: list[float | None]
    max_difference: list[float | None]
    lacking: list[list[int]]  # classes that occur in the dataset, but not in the partition


def balance(counts: Any, assignment: ArrayLike, partitions: int | None = None) -> Balance:
    """Measure the class balance of any assignment. Pass the count `partitions` if the last ones may be empty."""
    matrix = inputs.to_count_matrix(counts)
    partition_indices = inputs.to_partition_indices(assignment, matrix.shape[0], "assignment", 0, partitions)
    image_counts = np.bincount(partition_indices, minlength=partitions or 0)
    class_counts = sum_rows_by_label(matrix, partition_indices, len(image_counts)).toarray()
    totals = class_counts.sum(axis=0)
    reference = totals / max(1, totals.sum())

    def measure_distances(compute_distance: Callable[[np.ndarray], float]) -> list[float | None]:
        return [float(compute_distance(row / row.sum())) if row.any() else None for row in class_counts]

    return Balance(
        images=image_counts.tolist(),
        class_counts=class_counts,
        kl=measure_distances(lambda distribution: _compute_kl_divergence(distribution, reference)),
        l1=measure_distances(lambda distribution: np.abs(distribution - reference).sum()),
        max_difference=measure_distances(lambda distribution: np.abs(distribution - reference).max()),
        lacking=[np.flatnonzero((row == 0) & (totals > 0)).tolist() for row in class_counts],
    )


def _compute_kl_divergence(distribution: np.ndarray, reference: np.ndarray) -> float:
    support = distribution > 0
    return max(0.0, float((distribution[support] * np.log(distribution[support] / reference[support])).sum()))
