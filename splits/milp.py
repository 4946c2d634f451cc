"""The mixed-integer linear program, built with PuLP and solved by HiGHS.

Identical units form one *pattern*, with one integer variable per partition. This removes their symmetry.
"""

import itertools
import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from splits.budget import Budget
from splits.problem import SIZE, SplitProblem

# The local search finds good splits sooner than these heuristics do, and a node limit does not bound their work.
HIGHS_OPTIONS = {
    "mip_heuristic_run_feasibility_jump": False,
    "mip_heuristic_run_rens": False,
    "mip_heuristic_run_rins": False,
    "mip_heuristic_run_root_reduced_cost": False,
    "mip_pscost_minreliable": 1,
    "mip_rel_gap": 0.0,
    "parallel": "off",
}


class _Solution(NamedTuple):
    pattern_counts: np.ndarray  # patterns × partitions
    lower_bound: float
    is_gap_closed: bool


def solve_milp(
    problem: SplitProblem,
    initial_assignment: np.ndarray,
    column_bounds: np.ndarray,
    budget: Budget,
    max_nodes: int,
    max_gap: float = 0.0,
) -> tuple[np.ndarray, float]:
    """Return an assignment that costs no more than `initial_assignment`, and a lower bound on the cost.

    HiGHS stops after `max_nodes` branch-and-bound nodes, or when the cost is within `max_gap` of the bound.
    """
    patterns = _group_identical_units(problem)
    initial_counts = np.array(
        [np.bincount(initial_assignment[units], minlength=problem.partition_count) for units in patterns], dtype=float
    )
    pattern_problem = replace(problem, units=problem.units[[units[0] for units in patterns]])
    solution = _run_highs(pattern_problem, initial_counts, column_bounds, budget, max_nodes, max_gap)
    budget.spent_ticks += problem.unit_count
    assignment = _apply_pattern_counts(initial_assignment, patterns, solution.pattern_counts)
    if problem.is_at_most(problem.compute_cost(initial_assignment), problem.compute_cost(assignment)):
        assignment = initial_assignment
    lower_bound = solution.lower_bound
    # The bound of HiGHS includes its tolerances, so a closed gap is restated as the exact cost of the assignment.
    if solution.is_gap_closed and problem.compute_cost(assignment) - lower_bound < 1e-4 * problem.min_weight:
        lower_bound = problem.compute_cost(assignment)
    return assignment, float(max(lower_bound, column_bounds.sum()))


def solve_totals_relaxation(
    problem: SplitProblem, initial_assignment: np.ndarray, column_bounds: np.ndarray, budget: Budget
) -> np.ndarray | None:
    """Return the optimal load if objects are assigned individually, but each partition gets as many as its units have.

    Its cost is a lower bound, which exceeds the rounding bound where all images have the same number of objects.
    Return None if HiGHS does not prove optimality.
    """
    from scipy import sparse

    class_count = len(problem.weights) - 1
    image_counts = problem.units[:, SIZE:].toarray().ravel()
    negative_object_counts = image_counts - problem.units.sum(axis=1)
    unit_types, type_indices = np.unique(
        np.column_stack([negative_object_counts, image_counts]), axis=0, return_inverse=True
    )
    # An extra first column, with target 0, is a partition's object count minus the object count of its units.
    object_rows = sparse.hstack([np.ones((class_count, 1)), sparse.eye_array(class_count), np.zeros((class_count, 1))])
    unit_rows = sparse.hstack([unit_types[:, :1], sparse.csr_array((len(unit_types), class_count)), unit_types[:, 1:]])
    zero_column = np.zeros((problem.partition_count, 1), np.int64)
    relaxation = SplitProblem(
        units=sparse.vstack([object_rows, unit_rows], format="csr", dtype=np.int64),
        fixed_load=np.hstack([zero_column, problem.fixed_load]),
        targets=np.hstack([zero_column, problem.targets]),
        weights=np.append(2 * problem.weights.max(), problem.weights),
        penalties=np.append(0, problem.penalties),
        size_limits=problem.size_limits,
    )
    initial_type_counts = np.zeros((len(unit_types), problem.partition_count))
    np.add.at(initial_type_counts, (type_indices.ravel(), initial_assignment), 1)
    initial_object_counts = (problem.compute_load(initial_assignment) - problem.fixed_load)[:, :SIZE].T
    initial_counts = np.vstack([initial_object_counts, initial_type_counts])
    solution = _run_highs(relaxation, initial_counts, np.append(0, column_bounds), budget, max_nodes=50)
    if not solution.is_gap_closed:
        return None
    return (relaxation.fixed_load + solution.pattern_counts.T @ relaxation.units)[:, 1:]


def _run_highs(
    pattern_problem: SplitProblem,
    initial_counts: np.ndarray,
    column_bounds: np.ndarray,
    budget: Budget,
    max_nodes: int,
    max_gap: float = 0.0,
) -> _Solution:
    """Solve a problem whose units are patterns, with `initial_counts` (patterns × partitions) as the warm start."""
    import highspy

    supplies = initial_counts.sum(axis=1).astype(int).tolist()
    model, objective_offset = _build_model(pattern_problem, supplies, column_bounds)
    highs = _convert_to_highs(model)
    objective_scale = pattern_problem.min_weight
    limits = {
        "time_limit": budget.get_remaining_seconds(),
        "mip_max_nodes": max_nodes,
        "mip_abs_gap": max(max_gap / objective_scale, 1e-7),
    }
    for name, value in (HIGHS_OPTIONS | limits).items():
        highs.setOptionValue(name, value)
    variable_count = initial_counts.size
    highs.setSolution(variable_count, np.arange(variable_count, dtype=np.int32), initial_counts.ravel())
    highs.run()

    info = highs.getInfo()
    status = highs.getModelStatus()
    iteration_count = max(info.simplex_iteration_count, 0)
    budget.spent_ticks += 2000 + 10 * highs.getNumNz() + iteration_count * (70 + highs.getNumNz() / 400)
    budget.timed_out |= status == highspy.HighsModelStatus.kTimeLimit
    if info.primal_solution_status != highspy.kSolutionStatusFeasible:
        return _Solution(initial_counts.astype(np.int64), 0.0, False)
    counts = np.rint(highs.getSolution().col_value[:variable_count]).astype(np.int64).reshape(initial_counts.shape)
    lower_bound = info.mip_dual_bound * objective_scale + objective_offset
    return _Solution(counts, lower_bound, status == highspy.HighsModelStatus.kOptimal)


def _build_model(problem: SplitProblem, supplies: list[int], column_bounds: np.ndarray) -> tuple[Any, float]:
    """Return the PuLP model, whose objective is in multiples of `min_weight`, and the constant cost that it omits.

    Pattern p occurs `supplies[p]` times. The first variables are the count of each pattern in each partition.
    """
    import pulp

    model = pulp.LpProblem("split", pulp.LpMinimize)
    variable_ids = itertools.count()

    def add_variable(upper_bound: int | None, category: Any = pulp.LpContinuous) -> Any:
        return model.add_variable(f"v{next(variable_ids)}", 0, upper_bound, category)

    assigned = [[add_variable(supply, pulp.LpInteger) for _ in range(problem.partition_count)] for supply in supplies]
    for variables, supply in zip(assigned, supplies, strict=True):
        model += pulp.lpSum(variables) == supply

    matrix = problem.units_csc
    limits = problem.size_limits
    column_costs = []
    for column, weight in enumerate(problem.weights.tolist()):
        span = slice(*matrix.indptr[column : column + 2])
        entries = list(zip(matrix.indices[span].tolist(), matrix.data[span].tolist(), strict=True))
        cost_terms = []
        for partition, target in enumerate(problem.targets[:, column].tolist()):
            fixed_load = int(problem.fixed_load[partition, column])
            load = pulp.lpSum(count * assigned[pattern][partition] for pattern, count in entries) + fixed_load
            surplus = add_variable(None)
            deficit = add_variable(None)
            # Loads are integers, so the step across the target has its own cost. The LP then meets the rounding bound.
            round_up = add_variable(1)
            model += load - round_up - surplus + deficit == math.floor(target)
            # A count above the capacity overshoots the target, which the LP would hide by assigning a fraction of it.
            capacity = math.floor(target) - fixed_load
            overshoots = [
                (count - capacity) * assigned[pattern][partition] for pattern, count in entries if count > capacity > 0
            ]
            if overshoots:
                model += round_up + surplus >= pulp.lpSum(overshoots)
            cost_terms.append(weight * (surplus + deficit + (1 - 2 * (target % 1)) * round_up + target % 1))
            if problem.penalties[column] and not fixed_load:
                is_empty = add_variable(1, pulp.LpInteger)
                model += load + is_empty >= 1
                cost_terms.append(float(problem.penalties[column]) * is_empty)
            if limits and column == problem.size_column:
                violation = add_variable(None)
                model += load + violation >= float(limits.min_sizes[partition])
                model += load - violation <= float(limits.max_sizes[partition])
                cost_terms.append(float(limits.penalty) * violation)
        column_costs.append(pulp.lpSum(cost_terms))
        if weight:
            model += column_costs[-1] * (1 / weight) >= float(column_bounds[column]) / weight - 1e-7
    total_cost = pulp.lpSum(column_costs)
    model += (total_cost - total_cost.constant) * (1 / problem.min_weight)
    return model, total_cost.constant


def _convert_to_highs(model: Any) -> Any:
    """Return the model's `highspy.Highs`. It is run directly, for a warm start and for the incumbent at a limit."""
    import pulp

    pulp.HiGHS(msg=False).buildSolverModel(model)
    return model.solverModel


def _group_identical_units(problem: SplitProblem) -> list[list[int]]:
    """Return the unit indices of each pattern."""
    units = problem.units
    units_by_pattern: dict[bytes, list[int]] = {}
    for unit in range(problem.unit_count):
        row = slice(units.indptr[unit], units.indptr[unit + 1])
        units_by_pattern.setdefault(units.indices[row].tobytes() + units.data[row].tobytes(), []).append(unit)
    return list(units_by_pattern.values())


def _apply_pattern_counts(
    initial_assignment: np.ndarray, patterns: list[list[int]], pattern_counts: np.ndarray
) -> np.ndarray:
    """Return an assignment with `pattern_counts` that moves as few units of `initial_assignment` as possible."""
    assignment = initial_assignment.copy()
    for units, capacities in zip(patterns, pattern_counts.copy(), strict=True):
        moved_units = []
        for unit in units:
            if capacities[initial_assignment[unit]]:
                capacities[initial_assignment[unit]] -= 1
            else:
                moved_units.append(unit)
        assignment[moved_units] = np.repeat(np.arange(len(capacities)), capacities)
    return assignment
