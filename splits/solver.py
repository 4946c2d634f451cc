"""The `milp` method: local search finds a split, and MILP relaxations raise the lower bound until the gap closes."""

import numpy as np

from splits.baselines import assign_randomly
from splits.bounds import compute_rounding_bounds
from splits.budget import Budget
from splits.chain import ChainSearch
from splits.exhaustive import estimate_enumeration_ticks, solve_by_enumeration
from splits.fairness import restore_fairness
from splits.milp import solve_milp, solve_totals_relaxation
from splits.problem import SIZE, SplitProblem
from splits.search import run_annealing, run_descent

BASE_TICKS = 6e6  # for any problem
TICKS_PER_NONZERO = 6  # in addition, per nonzero count
SMALL_RELATIVE_GAP = 0.002  # at or below it, the tick limit is halved
ANNEALING_TICKS = 4e5  # per round
MILP_TICKS_PER_NONZERO = 400  # a conservative estimate, per nonzero count and partition
MAX_SMALL_PROBLEM_SIZE = 1000  # nonzero counts × partitions, up to which the core is the whole problem
MAX_RARE_COLUMN_UNITS = 30  # columns with at most this many nonzero units start in the core
MAX_ATYPICAL_UNITS = 10  # whose object count differs from the mode, for the totals bound to be tried
CORE_BOOST = 30
REPAIR_BOOST = 10
NEIGHBORHOOD_SIZE = 1500  # nonzero counts × partitions


def optimize_assignment(problem: SplitProblem, rng: np.random.Generator, budget: Budget) -> tuple[np.ndarray, float]:
    """Return the best assignment found, and a lower bound on the cost of any assignment."""
    random_assignment = assign_randomly(problem, rng)
    solver = Solver(problem, random_assignment, rng, budget)
    run_descent(solver.search, solver.column_bounds, solver.tick_limit, max_failures=3)
    solver.run_local_search(solver.search.assignment, ANNEALING_TICKS / 4)
    if solver.should_continue():
        solver.update_totals_bound()
    stages = (
        solver.update_column_bounds,
        solver.solve_core,
        solver.try_enumeration,
        solver.improve_incumbent,
        solver.solve_neighborhood,
    )
    while solver.should_continue():
        for run_stage in stages:
            if solver.should_continue():
                run_stage()
    return restore_fairness(problem, solver.incumbent, random_assignment, rng, budget), solver.lower_bound


class Solver:
    """The incumbent (the best assignment so far), the lower bounds, and the stages that improve them.

    The *core* is the set of hard columns that one MILP solves together.
    """

    def __init__(
        self, problem: SplitProblem, initial_assignment: np.ndarray, rng: np.random.Generator, budget: Budget
    ) -> None:
        self.problem = problem
        self.rng = rng
        self.budget = budget
        self.tick_limit = BASE_TICKS * budget.effort + TICKS_PER_NONZERO * problem.units.nnz
        self.incumbent = initial_assignment
        self.incumbent_load = problem.compute_load(self.incumbent)
        self.column_bounds = compute_rounding_bounds(problem)
        self.lower_bound = float(self.column_bounds.sum())
        self.search = ChainSearch(problem, self.incumbent, rng, budget)
        self.has_milp_bound = np.zeros(len(self.column_bounds), bool)
        is_small = problem.units.nnz * problem.partition_count <= MAX_SMALL_PROBLEM_SIZE
        is_rare = problem.nonzero_counts <= MAX_RARE_COLUMN_UNITS
        self.core_mask = (problem.nonzero_counts > 0) & (is_small | is_rare)
        self.residual_excess: np.ndarray | None = None  # per column, after the last core solution was repaired
        self.core_max_nodes = 100
        self.last_core_ticks = 0.0

    @property
    def incumbent_cost(self) -> float:
        return float(self.problem.compute_column_costs(self.incumbent_load).sum())

    def should_continue(self) -> bool:
        if self.problem.is_at_most(self.incumbent_cost, self.lower_bound):
            return False
        return self.budget.can_continue(self._get_effective_tick_limit())

    def run_local_search(
        self, initial_assignment: np.ndarray, ticks: float, weight_boosts: np.ndarray | float = 0.0
    ) -> None:
        """Anneal from `initial_assignment` for `ticks`, descend, and keep the result if it beats the incumbent."""
        self.search.reset_assignment(initial_assignment)
        run_annealing(self.search, self.column_bounds, self.lower_bound, self.budget.spent_ticks + ticks, weight_boosts)
        run_descent(self.search, self.column_bounds, self.budget.spent_ticks + ticks / 4, max_failures=3)
        self._update_incumbent(self.search.assignment)

    def improve_incumbent(self) -> None:
        self.run_local_search(self.incumbent, ANNEALING_TICKS)

    def update_totals_bound(self) -> None:
        """Round the classes jointly if nearly all units have the same object count, which couples their rounding."""
        problem = self.problem
        typical_unit_count = np.bincount(problem.units[:, :SIZE].sum(axis=1)).max()
        if problem.unit_count - typical_unit_count > MAX_ATYPICAL_UNITS:
            return
        if MILP_TICKS_PER_NONZERO * problem.targets.size > ANNEALING_TICKS:
            return
        load = solve_totals_relaxation(problem, self.incumbent, self.column_bounds, self.budget)
        if load is not None:
            self.lower_bound = max(self.lower_bound, float(problem.compute_column_costs(load).sum()))

    def update_column_bounds(self) -> None:
        """Solve each column with an excess by itself: large indivisible counts can make its bound unattainable."""
        excess = self._compute_incumbent_excess() * ~self.has_milp_bound
        for column in np.argsort(-excess, kind="stable")[: np.count_nonzero(excess)]:
            if not self.should_continue():
                return
            _, self.column_bounds[column] = self._solve_relaxation(np.array([column]), max_nodes=50)
            self.lower_bound = max(self.lower_bound, float(self.column_bounds.sum()))
            self.has_milp_bound[column] = True

    def solve_core(self) -> None:
        """Solve the core, which raises the lower bound, and then repair the other columns by local search.

        Columns that keep an excess join the core, so it grows until it is the whole problem or exceeds the budget.
        """
        problem = self.problem
        excess = self._compute_incumbent_excess() if self.residual_excess is None else self.residual_excess
        # Each nonzero unit that a column adds makes the MILP slower.
        priorities = ~self.core_mask * excess / np.maximum(problem.nonzero_counts, 1)
        core_mask = self.core_mask | (priorities > priorities.max() / 10)
        is_same_core = self.residual_excess is not None and not priorities.any()
        core_size = problem.nonzero_counts[core_mask].sum() * problem.partition_count
        estimated_ticks = max(MILP_TICKS_PER_NONZERO * core_size, self.last_core_ticks * (3 if is_same_core else 1))
        if not core_size or self.budget.spent_ticks + estimated_ticks > self._get_effective_tick_limit():
            return
        self.core_mask = core_mask
        if is_same_core:
            self.core_max_nodes *= 4

        max_gap = 0.0
        if problem.nonzero_counts[~core_mask].any():
            max_gap = min(self.incumbent_cost - self.lower_bound, problem.compute_objective(self.incumbent_load)) / 10
        start_ticks = self.budget.spent_ticks
        assignment, core_bound = self._solve_relaxation(np.flatnonzero(core_mask), self.core_max_nodes, max_gap)
        self.last_core_ticks = self.budget.spent_ticks - start_ticks
        self.lower_bound = max(self.lower_bound, core_bound + float(self.column_bounds[~core_mask].sum()))

        self.search.reset_assignment(assignment)
        repair_bounds = np.where(core_mask, np.inf, self.column_bounds)
        run_descent(self.search, repair_bounds, self.tick_limit, max_failures=6, weight_boosts=CORE_BOOST * core_mask)
        self.residual_excess = problem.compute_excess(self.search.load, self.column_bounds)
        self.run_local_search(self.search.assignment, ANNEALING_TICKS / 2, REPAIR_BOOST * core_mask)

    def try_enumeration(self) -> None:
        """Prove the optimum by enumerating all assignments, if that takes at most half of the tick limit."""
        if estimate_enumeration_ticks(self.problem) > self.tick_limit / 2:
            return
        assignment = solve_by_enumeration(self.problem, self.budget)
        if assignment is not None:
            self._update_incumbent(assignment)
            self.lower_bound = self.incumbent_cost

    def solve_neighborhood(self) -> None:
        """Reassign a random sample of units by MILP. Half of the sampling weight goes to the columns with an excess."""
        problem = self.problem
        has_count = problem.units.sign()  # ty: ignore[missing-attribute]
        unit_excess = has_count @ (self._compute_incumbent_excess() / np.maximum(problem.nonzero_counts, 1))
        sampling_weights = unit_excess + (unit_excess.mean() or 1)
        sample_size = NEIGHBORHOOD_SIZE * problem.unit_count // (problem.units.nnz * problem.partition_count)
        units = self.rng.choice(
            problem.unit_count,
            np.clip(sample_size, 1, problem.unit_count),
            replace=False,
            p=sampling_weights / sampling_weights.sum(),
        )
        restriction = problem.select_units(units, self.incumbent)
        columns = np.flatnonzero(restriction.nonzero_counts)
        subproblem, _ = restriction.select_columns(columns)
        assignment = self.incumbent.copy()
        assignment[units], _ = solve_milp(
            subproblem, assignment[units], self.column_bounds[columns], self.budget, max_nodes=20
        )
        self._update_incumbent(assignment)

    def _solve_relaxation(self, columns: np.ndarray, max_nodes: int, max_gap: float = 0.0) -> tuple[np.ndarray, float]:
        """Optimize only `columns`, from the incumbent. Return the assignment and a lower bound on their cost."""
        relaxation, units = self.problem.select_columns(columns)
        assignment = self.incumbent.copy()
        assignment[units], lower_bound = solve_milp(
            relaxation, assignment[units], self.column_bounds[columns], self.budget, max_nodes, max_gap
        )
        return assignment, lower_bound

    def _compute_incumbent_excess(self) -> np.ndarray:
        return self.problem.compute_excess(self.incumbent_load, self.column_bounds)

    def _update_incumbent(self, assignment: np.ndarray) -> None:
        """Make `assignment` the incumbent if its cost is strictly lower."""
        load = self.problem.compute_load(assignment)
        if not self.problem.is_at_most(self.incumbent_cost, self.problem.compute_column_costs(load).sum()):
            self.incumbent = assignment.copy()
            self.incumbent_load = load

    def _get_effective_tick_limit(self) -> float:
        """Return the work limit in `Budget` ticks, halved once the incumbent is close to the lower bound."""
        gap = self.incumbent_cost - self.lower_bound
        is_gap_small = gap <= SMALL_RELATIVE_GAP * self.problem.compute_objective(self.incumbent_load)
        return self.tick_limit / 2 if is_gap_small else self.tick_limit
