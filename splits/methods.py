"""The public split methods, which share one signature."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from splits.baselines import assign_iteratively, assign_randomly
from splits.bounds import compute_rounding_bounds
from splits.budget import Budget
from splits.chain import ChainSearch
from splits.inputs import FREE, SplitError
from splits.problem import SIZE, SplitProblem, build_problem, compute_size_limits
from splits.search import run_descent
from splits.solver import optimize_assignment

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

DEFAULT_TIME_LIMIT = 60.0


@dataclass(frozen=True, eq=False)
class Split:
    assignment: np.ndarray  # a partition index per image
    objective: float
    lower_bound: float  # no split with these arguments has a lower objective
    optimal: bool  # the objective equals the bound
    timed_out: bool  # the time limit ended the search, so another run may give another split
    ratios_hold: bool  # each size is within one image or 2% of its target


@dataclass(frozen=True)
class Method:
    """Split an images × classes count matrix, dense or sparse, into partitions of the given ratios.

    Images with the same label in `groups` stay together. `fixed` has a partition index per image, or -1 if it is free.
    `cover` puts every class, or those that it flags, in every partition wherever the data allows. `lambda_card` (1)
    weights a size deviation, and `lambda_cls` (10) times `gamma[c]` (1 / the class's total) a deviation in class c.
    Unless a lambda is given, each size stays within one image or 2% of its target, or as near as the groups allow.
    `effort` scales the work that is spent on a split that cannot be proved optimal.
    """

    # Returns a partition index per unit, and a lower bound on the cost.
    solve: Callable[[SplitProblem, np.random.Generator, Budget], tuple[np.ndarray, float]]

    def __call__(
        self,
        counts: Any,
        ratios: ArrayLike,
        *,
        seed: int = 0,
        groups: ArrayLike | None = None,
        time_limit: float = DEFAULT_TIME_LIMIT,
        lambda_card: float | None = None,
        lambda_cls: float | None = None,
        gamma: ArrayLike | None = None,
        fixed: ArrayLike | None = None,
        cover: ArrayLike = False,
        effort: float = 1.0,
    ) -> Split:
        if not time_limit >= 0:
            raise SplitError(f"time_limit is {time_limit}: pass a number of seconds that is at least 0")
        if not isinstance(seed, int | np.integer) or seed < 0:
            raise SplitError(f"seed is {seed!r}: pass an integer of at least 0")
        if not 0 < effort < np.inf:
            raise SplitError(f"effort is {effort}: pass a finite number above 0 (default: 1)")
        budget = Budget(time_limit, effort)
        problem, assignment, unit_indices = build_problem(
            counts, ratios, groups, lambda_card, lambda_cls, gamma, fixed, cover
        )
        unit_assignment, cost_bound = self.solve(problem, np.random.default_rng(seed), budget)
        assignment[assignment == FREE] = unit_assignment[unit_indices]

        load = problem.compute_load(unit_assignment)
        objective = problem.compute_objective(load)
        cost = float(problem.compute_column_costs(load).sum())
        is_optimal = problem.is_at_most(cost, cost_bound)
        lower_bound = objective
        if not is_optimal:
            unpenalized_problem = replace(problem, penalties=0 * problem.penalties, size_limits=None)
            rounding_bound = float(compute_rounding_bounds(unpenalized_problem).sum())
            # `cost_bound` includes penalties. Minus this split's, it bounds all splits whose penalties are no higher.
            lower_bound = max(float(cost_bound) - (cost - objective), rounding_bound)
        ratios_hold = not compute_size_limits(problem.targets[:, SIZE]).measure_violation(load[:, SIZE]).any()
        return Split(assignment, objective, lower_bound, is_optimal, budget.timed_out, ratios_hold)


def _make_baseline(assign_units: Callable[[SplitProblem, np.random.Generator], np.ndarray]) -> Method:
    def solve_baseline(problem: SplitProblem, rng: np.random.Generator, budget: Budget) -> tuple[np.ndarray, float]:
        # With zero weights, the descent only enforces the size limits and `cover`.
        constraint_problem = replace(problem, weights=np.zeros_like(problem.weights))
        search = ChainSearch(constraint_problem, assign_units(problem, rng), rng, budget)
        run_descent(search, compute_rounding_bounds(constraint_problem), np.inf, max_failures=20)
        return search.assignment, compute_rounding_bounds(problem).sum()

    return Method(solve_baseline)


stratify = Method(optimize_assignment)
greedy = _make_baseline(assign_iteratively)
random = _make_baseline(assign_randomly)
METHODS = {"milp": stratify, "greedy": greedy, "random": random}
