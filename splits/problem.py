"""The optimization problem that all methods share.

A *unit* is what is assigned as a whole: a group, or an image without one. A *column* is a class or, last, the image
count. A *load* is a partitions × columns array of totals, and a *cell* is one of its elements. The *objective* is the
weighted L1 distance of the load from the targets. The *cost* is the objective plus the constraint penalties.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from splits import inputs
from splits.inputs import FREE, SplitError

if TYPE_CHECKING:
    from numpy.typing import ArrayLike
    from scipy.sparse import csc_array, csr_array

SIZE = -1  # the index of the image count column
SIZE_TOLERANCE = 0.02  # relative to a partition's target size; at least one image
DEFAULT_LAMBDA_CARD = 1.0
DEFAULT_LAMBDA_CLS = 10.0


class SizeLimits(NamedTuple):
    """The allowed size range of each partition. It is a soft constraint, since groups can make it infeasible."""

    min_sizes: np.ndarray
    max_sizes: np.ndarray
    penalty: float  # per image outside the range; exceeds any gain in the objective

    def measure_violation(self, sizes: np.ndarray) -> np.ndarray:
        """Return the number of images by which each size is outside its range."""
        return np.maximum(np.maximum(self.min_sizes - sizes, sizes - self.max_sizes), 0)


@dataclass(frozen=True, eq=False)
class SplitProblem:
    units: csr_array  # free units × columns
    fixed_load: np.ndarray  # of the fixed images
    targets: np.ndarray  # partitions × columns
    weights: np.ndarray  # per column, the cost of a deviation of 1 from a target
    penalties: np.ndarray  # per column, the cost of a cell with zero load: 0, or more than any objective
    size_limits: SizeLimits | None = None

    @property
    def partition_count(self) -> int:
        return len(self.targets)

    @property
    def unit_count(self) -> int:
        return self.units.shape[0]

    @property
    def size_column(self) -> int:
        """SIZE as a non-negative index."""
        return len(self.weights) - 1

    @cached_property
    def units_csc(self) -> csc_array:
        return self.units.tocsc()

    @cached_property
    def nonzero_counts(self) -> np.ndarray:
        """For each column, the number of units with a nonzero count in it."""
        return np.diff(self.units_csc.indptr)

    @cached_property
    def min_weight(self) -> float:
        """The smallest positive weight, or 1 if there is none."""
        return float(min(self.weights[self.weights > 0], default=1))

    @cached_property
    def tolerance(self) -> float:
        """The largest cost difference that can be rounding error."""
        return 1e-6 * self.min_weight + 2e-15 * float(self.penalties.max())

    def get_nonzero_units(self, column: int) -> np.ndarray:
        """Return the indices of the units with a nonzero count in `column`."""
        start, stop = self.units_csc.indptr[column : column + 2]
        return self.units_csc.indices[start:stop]

    def compute_load(self, assignment: np.ndarray) -> np.ndarray:
        return self.fixed_load + sum_rows_by_label(self.units, assignment, self.partition_count).toarray()

    def compute_objective(self, load: np.ndarray) -> float:
        return float(compute_cell_costs(load, self.targets, self.weights, 0).sum())

    def compute_cell_costs(self, load: np.ndarray) -> np.ndarray:
        """Return the cost of each cell, including penalties. `load` may have leading batch dimensions."""
        costs = compute_cell_costs(load, self.targets, self.weights, self.penalties)
        if self.size_limits:
            costs[..., SIZE] += self.size_limits.penalty * self.size_limits.measure_violation(load[..., SIZE])
        return costs

    def compute_column_costs(self, load: np.ndarray) -> np.ndarray:
        return self.compute_cell_costs(load).sum(axis=-2)

    def compute_cost(self, assignment: np.ndarray) -> float:
        return float(self.compute_column_costs(self.compute_load(assignment)).sum())

    def compute_excess(self, load: np.ndarray, column_bounds: np.ndarray) -> np.ndarray:
        """Return each column's cost minus its lower bound, or 0 where that is within `tolerance`."""
        excess = self.compute_column_costs(load) - column_bounds
        return np.where(excess > self.tolerance, excess, 0.0)

    def is_at_most(self, cost: float, limit: float) -> bool:
        """Return whether `cost <= limit`, up to rounding error."""
        return bool(cost <= limit * (1 + 1e-15) + self.tolerance)

    def select_columns(self, columns: np.ndarray) -> tuple[SplitProblem, np.ndarray]:
        """Return the relaxation that has only the sorted `columns`, and the indices of the units that it keeps."""
        matrix = self.units_csc[:, columns]
        unit_indices = np.unique(matrix.indices)
        relaxation = SplitProblem(
            units=matrix.tocsr()[unit_indices],
            fixed_load=self.fixed_load[:, columns],
            targets=self.targets[:, columns],
            weights=self.weights[columns],
            penalties=self.penalties[columns],
            size_limits=self.size_limits if columns[-1] == self.size_column else None,
        )
        return relaxation, unit_indices

    def select_units(self, unit_indices: np.ndarray, assignment: np.ndarray) -> SplitProblem:
        """Return the restriction in which all other units are fixed to their partition in `assignment`."""
        units = self.units[unit_indices]
        free_load = sum_rows_by_label(units, assignment[unit_indices], self.partition_count).toarray()
        return replace(self, units=units, fixed_load=self.compute_load(assignment) - free_load)


def compute_size_limits(target_sizes: np.ndarray) -> SizeLimits:
    """Return the integer sizes within SIZE_TOLERANCE of the targets, with a penalty of 0."""
    tolerances = np.maximum(1, SIZE_TOLERANCE * target_sizes) + 1e-9
    return SizeLimits(np.ceil(target_sizes - tolerances), np.floor(target_sizes + tolerances), 0.0)


def compute_cell_costs(
    load: np.ndarray, targets: np.ndarray, weights: np.ndarray, penalties: np.ndarray | int
) -> np.ndarray:
    return weights * np.abs(load - targets) + penalties * (load == 0)


def sum_rows_by_label(matrix: csr_array, labels: np.ndarray, label_count: int) -> csr_array:
    """Return a matrix whose row k is the sum of the rows of `matrix` with label k."""
    from scipy import sparse

    row_count = len(labels)
    one_hot = sparse.csc_array(
        (np.ones(row_count, np.int64), labels, np.arange(row_count + 1)), shape=(label_count, row_count)
    )
    return one_hot.tocsr() @ matrix


def build_problem(
    counts: Any,
    ratios: ArrayLike,
    groups: ArrayLike | None,
    lambda_card: float | None,
    lambda_cls: float | None,
    gamma: ArrayLike | None,
    fixed: ArrayLike | None,
    cover: ArrayLike,
) -> tuple[SplitProblem, np.ndarray, np.ndarray]:
    """Validate the arguments. Return the problem, each image's fixed partition or FREE, and each free image's unit."""
    from scipy import sparse

    class_counts = inputs.to_count_matrix(counts)
    normalized_ratios = inputs.normalize_ratios(ratios)
    image_count, class_count = class_counts.shape
    partition_count = len(normalized_ratios)
    group_ids = np.arange(image_count) if groups is None else inputs.encode_labels(groups, image_count, "groups")
    assignment = inputs.expand_fixed_to_groups(fixed, group_ids, partition_count)
    is_free = assignment == FREE
    free_group_ids, unit_indices = np.unique(group_ids[is_free], return_inverse=True)
    unit_count = len(free_group_ids)
    _require_enough_units(unit_count, assignment[~is_free], partition_count, "images" if groups is None else "groups")

    matrix = sparse.hstack([class_counts, sparse.csr_array(np.ones((image_count, 1), np.int64))], format="csr")
    totals = matrix.sum(axis=0)
    weights = inputs.compute_column_weights(
        totals[:SIZE],
        DEFAULT_LAMBDA_CARD if lambda_card is None else lambda_card,
        DEFAULT_LAMBDA_CLS if lambda_cls is None else lambda_cls,
        gamma,
    )
    is_required = np.append(inputs.to_cover_mask(cover, class_count), True) & (totals > 0)
    units = sum_rows_by_label(matrix[is_free], unit_indices, unit_count)
    units.sort_indices()
    fixed_load = sum_rows_by_label(matrix[~is_free], assignment[~is_free], partition_count).toarray()
    targets = np.outer(normalized_ratios, totals)

    empty_cell_penalty = 2 * (weights * totals).sum() or 1.0  # more than any objective
    limits = None
    if lambda_card is None and lambda_cls is None:
        limits = compute_size_limits(targets[:, SIZE])
        max_class_cost = 2 * (weights * totals)[:SIZE].sum()
        size_penalty = max_class_cost + weights[SIZE] * (limits.max_sizes - limits.min_sizes).sum() + 1
        limits = limits._replace(penalty=size_penalty)
        # Filling the required cells moves at most one unit per cell, and must outweigh the resulting size penalty.
        max_moved_images = int(units.data.max(initial=0)) * partition_count * int(is_required.sum())
        empty_cell_penalty += 2 * size_penalty * min(image_count, max_moved_images)
    problem = SplitProblem(units, fixed_load, targets, weights, is_required * empty_cell_penalty, limits)
    return problem, assignment, unit_indices


def _require_enough_units(unit_count: int, fixed_partitions: np.ndarray, partition_count: int, unit_name: str) -> None:
    """Raise SplitError unless there is a free unit for each partition that has no fixed image."""
    empty_count = partition_count - len(np.unique(fixed_partitions))
    if unit_count >= empty_count:
        return
    if len(fixed_partitions):
        raise SplitError(
            f"the fixed images leave {empty_count} of {partition_count} partitions empty, with {unit_count} free "
            f"{unit_name} to fill them: fix fewer images, or request fewer partitions"
        )
    raise SplitError(
        f"{partition_count} partitions need at least {partition_count} {unit_name}, and the data has {unit_count}: "
        f"request fewer partitions or folds, or add more {unit_name}"
    )
