"""Exhaustive enumeration: the fastest proof for a few large groups, where the LP relaxation is weak."""

import itertools

import numpy as np

from splits.budget import Budget
from splits.problem import SplitProblem

MAX_BLOCK_CELLS = 50_000  # evaluated in one array that fits the CPU cache
CELLS_PER_TICK = 400
MAX_UNIT_COUNT = 40


def estimate_enumeration_ticks(problem: SplitProblem) -> float:
    if problem.unit_count > MAX_UNIT_COUNT:
        return np.inf
    return float(problem.partition_count) ** problem.unit_count * problem.targets.size / CELLS_PER_TICK


def solve_by_enumeration(problem: SplitProblem, budget: Budget) -> np.ndarray | None:
    """Return the optimal assignment, or None if the time limit is reached first."""
    partition_count = problem.partition_count
    # unit_loads[u, j] is the load that unit u adds if it is assigned to partition j.
    unit_loads = np.einsum("jk,uc->ujkc", np.eye(partition_count), problem.units.toarray())

    # The assignments of the first units are vectorized as one block of loads. Those of the rest are a loop.
    block_loads = problem.fixed_load[None].astype(float)
    block_unit_count = 0
    while block_unit_count < problem.unit_count and block_loads.size * partition_count <= MAX_BLOCK_CELLS:
        block_loads = (block_loads[:, None] + unit_loads[block_unit_count]).reshape(-1, *problem.fixed_load.shape)
        block_unit_count += 1
    loop_units = np.arange(block_unit_count, problem.unit_count)

    best_assignment = None
    best_cost = np.inf
    for loop_assignment in itertools.product(range(partition_count), repeat=len(loop_units)):
        if not budget.can_continue(np.inf):
            return None
        loads = block_loads + unit_loads[loop_units, list(loop_assignment)].sum(axis=0)
        costs = problem.compute_column_costs(loads).sum(axis=1)
        if costs.min() < best_cost:
            block_assignment = np.unravel_index(costs.argmin(), (partition_count,) * block_unit_count)
            best_assignment = np.array([*block_assignment, *loop_assignment])
            best_cost = costs.min()
    return best_assignment
