"""Local search over chains: greedy descent and simulated annealing.

`weight_boosts` multiplies the weight of each column by 1 + its boost. `tick_limit` is a value of `spent_ticks`.
"""

import numpy as np

from splits.chain import ChainSearch

INITIAL_TEMPERATURE = 0.7  # relative to the median excess of a column over its bound
BOOST_INCREMENT = 0.2
BOOST_DECAY = 0.995
RANDOM_PAIR_PROBABILITY = 0.4  # that an annealing chain runs between two uniformly random partitions


def run_descent(
    search: ChainSearch,
    column_bounds: np.ndarray,
    tick_limit: float,
    max_failures: int,
    weight_boosts: np.ndarray | float = 0.0,
) -> None:
    """Apply non-worsening chains until each column is at its bound or has `max_failures` consecutive failures."""
    problem = search.problem
    weights = problem.weights * (1 + weight_boosts)
    failure_counts = np.zeros(len(column_bounds), int)
    while True:
        has_excess = problem.compute_excess(search.load, column_bounds) > 0
        columns = np.flatnonzero(has_excess & (failure_counts < max_failures))
        if not len(columns) or not search.budget.can_continue(tick_limit):
            return
        column = int(columns[search.rng.integers(len(columns))])
        pair = _choose_partition_pair(search, column, noise=2 if failure_counts[column] else 1e-3)
        if search.try_chain(column, pair, weights):
            failure_counts[column] = 0
        else:
            failure_counts[column] += 1


def run_annealing(
    search: ChainSearch,
    column_bounds: np.ndarray,
    target_cost: float,
    tick_limit: float,
    weight_boosts: np.ndarray | float = 0.0,
) -> None:
    """Escape local minima by accepting some worsening chains, and by boosting a column whenever a chain fails on it.

    Stop early at `target_cost`. Leave `search` at the best assignment that it visited.
    """
    problem = search.problem
    rng = search.rng
    budget = search.budget
    total_ticks = tick_limit - budget.spent_ticks
    weight_boosts = weight_boosts + np.zeros(len(column_bounds))
    # Without this limit, a column with an unavoidable penalty would be sampled almost every time.
    max_excess = problem.weights * problem.targets.sum(axis=0) + problem.min_weight
    best_assignment = search.assignment.copy()
    best_cost = problem.compute_column_costs(search.load).sum()
    while not problem.is_at_most(best_cost, target_cost) and budget.can_continue(tick_limit):
        excess = np.minimum(problem.compute_excess(search.load, column_bounds), max_excess)
        if not excess.any():
            break
        column = rng.choice(len(excess), p=np.sqrt(excess) / np.sqrt(excess).sum())
        if rng.random() < RANDOM_PAIR_PROBABILITY:
            pair = rng.permutation(problem.partition_count)[:2]
        else:
            pair = _choose_partition_pair(search, column, noise=2)
        remaining_ticks = tick_limit - budget.spent_ticks
        temperature = INITIAL_TEMPERATURE * np.median(excess[excess > 0]) * remaining_ticks / total_ticks
        if not search.try_chain(column, pair, problem.weights * (1 + weight_boosts), temperature * rng.exponential()):
            weight_boosts *= BOOST_DECAY
            weight_boosts[column] += BOOST_INCREMENT
        cost = problem.compute_column_costs(search.load).sum()
        if not problem.is_at_most(best_cost, cost):
            best_assignment = search.assignment.copy()
            best_cost = cost
    search.reset_assignment(best_assignment)


def _choose_partition_pair(search: ChainSearch, column: int, noise: float) -> np.ndarray:
    """Return the partitions with the largest and the smallest surplus in `column`, after adding uniform `noise`."""
    surplus = search.load[:, column] - search.problem.targets[:, column]
    return np.argsort(surplus + noise * search.rng.random(len(surplus)), kind="stable")[[-1, 0]]
