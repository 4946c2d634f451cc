"""The rounding bound: a lower bound on the cost of each column."""

import numpy as np

from splits.problem import SIZE, SplitProblem


def compute_rounding_bounds(problem: SplitProblem) -> np.ndarray:
    """Return the minimum cost of each column if objects could be assigned individually."""
    return problem.compute_column_costs(_compute_ideal_load(problem))


def _compute_ideal_load(problem: SplitProblem) -> np.ndarray:
    """Return the largest-remainder rounding of the targets, on top of the load of the fixed images.

    A cell's cost is convex and piecewise linear in its load, so filling the segments by increasing slope is exact.
    """
    fixed_load = problem.fixed_load
    supply = problem.units.sum(axis=0)
    lower_limits = np.floor(problem.targets)
    upper_limits = np.ceil(problem.targets)
    if problem.size_limits:
        lower_limits[:, SIZE] = problem.size_limits.min_sizes
        upper_limits[:, SIZE] = problem.size_limits.max_sizes
    breakpoints = [
        fixed_load,
        np.ones_like(fixed_load),
        lower_limits,
        np.floor(problem.targets),
        np.ceil(problem.targets),
        upper_limits,
        upper_limits + fixed_load + supply,
    ]
    breakpoint_loads = np.maximum.accumulate(np.array(breakpoints, dtype=np.int64))
    segment_lengths = np.diff(breakpoint_loads, axis=0)
    slopes = np.diff(problem.compute_cell_costs(breakpoint_loads), axis=0) / np.maximum(segment_lengths, 1)
    order = np.argsort(slopes.reshape(-1, len(supply)), axis=0, kind="stable")
    capacities = np.take_along_axis(segment_lengths.reshape(order.shape), order, axis=0)
    remaining_supply = supply - (capacities.cumsum(axis=0) - capacities)
    filled_lengths = np.empty_like(capacities)
    np.put_along_axis(filled_lengths, order, np.clip(remaining_supply, 0, capacities), axis=0)
    return fixed_load + filled_lengths.reshape(segment_lengths.shape).sum(axis=0)
