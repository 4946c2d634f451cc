"""Single-pass baselines: a random split and iterative stratification."""

import numpy as np

from splits.inputs import FREE
from splits.problem import SIZE, SplitProblem


def assign_randomly(problem: SplitProblem, rng: np.random.Generator) -> np.ndarray:
    """Shuffle the units, and cut the sequence where each partition reaches its target size."""
    order = rng.permutation(problem.unit_count)
    sizes = _get_unit_sizes(problem)[order]
    capacities = np.maximum(problem.targets[:, SIZE] - problem.fixed_load[:, SIZE], 1e-9)
    boundaries = capacities.cumsum()[:-1] * sizes.sum() / capacities.sum()
    assignment = np.empty_like(order)
    assignment[order] = np.searchsorted(boundaries, sizes.cumsum() - sizes / 2)
    return _fill_empty_partitions(problem, assignment)


def assign_iteratively(problem: SplitProblem, rng: np.random.Generator) -> np.ndarray:
    """Take the class with the fewest unassigned objects, and assign each of its units to the largest deficit."""
    units = problem.units
    assignment = np.full(problem.unit_count, FREE)
    deficits = problem.targets - problem.fixed_load
    unassigned_counts = units.sum(axis=0)
    while unassigned_counts[SIZE]:
        classes = np.flatnonzero(unassigned_counts[:SIZE])
        column = classes[unassigned_counts[classes].argmin()] if len(classes) else problem.size_column
        nonzero_units = problem.get_nonzero_units(column)
        for unit in rng.permutation(nonzero_units[assignment[nonzero_units] == FREE]):
            partition = np.lexsort((deficits[:, SIZE], deficits[:, column]))[-1]
            row = slice(units.indptr[unit], units.indptr[unit + 1])
            deficits[partition, units.indices[row]] -= units.data[row]
            unassigned_counts[units.indices[row]] -= units.data[row]
            assignment[unit] = partition
    return _fill_empty_partitions(problem, assignment)


def _get_unit_sizes(problem: SplitProblem) -> np.ndarray:
    """Return the image count of each unit, which is the last stored value of its row."""
    return problem.units.data[problem.units.indptr[1:] - 1]


def _fill_empty_partitions(problem: SplitProblem, assignment: np.ndarray) -> np.ndarray:
    """Move the smallest unit that is not alone in its partition to each empty partition, in place."""
    member_counts = np.bincount(assignment, minlength=problem.partition_count) + problem.fixed_load[:, SIZE]
    for empty_partition in np.flatnonzero(member_counts == 0):
        movable_units = np.flatnonzero(member_counts[assignment] > 1)
        smallest_unit = movable_units[_get_unit_sizes(problem)[movable_units].argmin()]
        member_counts[assignment[smallest_unit]] -= 1
        assignment[smallest_unit] = empty_partition
    return assignment
