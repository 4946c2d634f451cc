"""Removal of the sampling bias that class balancing introduces.

Balancing rare classes moves multi-class images into the small partitions, and crowded images are hard to assign. Among
the splits of no higher cost, this module searches for one with as many of both as a random split has.
"""

import numpy as np

from splits.budget import Budget
from splits.chain import ChainSearch
from splits.problem import SIZE, SplitProblem, sum_rows_by_label
from splits.search import run_descent

CROWDED_QUANTILE = 0.9
BASE_TICKS = 3e5  # per descent, plus half a tick per nonzero count
MAX_FAILURES = 30
INDICATOR_WEIGHT = 10  # relative to the minimum column weight


def restore_fairness(
    problem: SplitProblem,
    assignment: np.ndarray,
    random_assignment: np.ndarray,
    rng: np.random.Generator,
    budget: Budget,
) -> np.ndarray:
    """Move the counts of multi-class and crowded units toward those of `random_assignment`, at no higher cost."""
    from scipy import sparse

    if (assignment == random_assignment).all():
        return assignment
    class_counts = problem.units[:, :SIZE]
    object_counts = class_counts.sum(axis=1)
    is_multi_class = np.diff(class_counts.indptr) > 1
    is_crowded = object_counts >= np.quantile(object_counts, CROWDED_QUANTILE)
    indicators = sparse.csr_array(np.column_stack([is_multi_class, is_crowded]), dtype=np.int64)
    indicator_targets = sum_rows_by_label(indicators, random_assignment, problem.partition_count).toarray()
    indicator_weight = INDICATOR_WEIGHT * problem.min_weight
    extended_problem = SplitProblem(
        units=sparse.hstack([indicators, problem.units], format="csr"),
        fixed_load=np.hstack([np.zeros_like(indicator_targets), problem.fixed_load]),
        targets=np.hstack([indicator_targets, problem.targets]),
        weights=np.append([indicator_weight, indicator_weight], problem.weights),
        penalties=np.append([0, 0], problem.penalties),
        size_limits=problem.size_limits,
    )
    search = ChainSearch(extended_problem, assignment, rng, budget)
    column_costs = problem.compute_column_costs(problem.compute_load(assignment))
    ticks = BASE_TICKS + problem.units.nnz / 2
    run_descent(search, np.append([0, 0], column_costs), budget.spent_ticks + ticks, MAX_FAILURES)

    # The second descent gives the indicators zero weight, to recover the class balance that the first one lost.
    weight_boosts = np.append([-1, -1], np.zeros(len(column_costs)))
    column_bounds = np.append([np.inf, np.inf], column_costs)
    run_descent(search, column_bounds, budget.spent_ticks + ticks, 2 * MAX_FAILURES, weight_boosts)
    if problem.is_at_most(problem.compute_cost(search.assignment), problem.compute_cost(assignment)):
        return search.assignment
    return assignment
