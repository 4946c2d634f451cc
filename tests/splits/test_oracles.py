"""The solver against brute force, and against the textbook MILP solved to optimality by SciPy."""

import itertools

import numpy as np
import pytest
from scipy import optimize

import splits

RATIOS = [(0.8, 0.2), (0.5, 0.5), (0.7, 0.2, 0.1), (1 / 3, 1 / 3, 1 / 3)]


@pytest.fixture(autouse=True)
def disable_enumeration(monkeypatch):
    """These problems are small enough to enumerate, which would hide a weak MILP."""
    monkeypatch.setattr("splits.solver.estimate_enumeration_ticks", lambda problem: np.inf)


def make_skewed_counts(rng, image_count, class_count):
    return rng.poisson(0.6, (image_count, class_count)) * rng.choice([1, 1, 1, 7], (image_count, class_count))


def score_assignments(assignments, counts, ratios, lambda_card=1.0, lambda_cls=10.0, gamma=None):
    """Return the objective and the number of missing classes of each assignment, from the definition."""
    totals = counts.sum(axis=0)
    gamma = 1 / np.maximum(1, totals) if gamma is None else gamma
    objective = 0
    missing_class_count = 0
    for partition, ratio in enumerate(ratios):
        membership = (assignments == partition).astype(int)
        objective += lambda_card * abs(membership.sum(axis=-1) - ratio * len(counts))
        objective += lambda_cls * (gamma * abs(membership @ counts - ratio * totals)).sum(axis=-1)
        missing_class_count += ((membership @ counts == 0) & (totals > 0)).sum(axis=-1)
    return objective, missing_class_count


def measure_size_violation(assignments, ratios):
    """Return how many images must move for each size to be within one image or 2% of its target."""
    targets = np.array(ratios) * assignments.shape[-1]
    sizes = (assignments[..., None] == np.arange(len(ratios))).sum(axis=-2)
    return np.ceil(abs(sizes - targets) - np.maximum(1, 0.02 * targets) - 1e-9).clip(0).sum(axis=-1)


def compute_brute_force_optimum(counts, ratios):
    candidates = enumerate_assignments(np.arange(len(counts)), len(ratios), np.full(len(counts), -1))
    return score_assignments(candidates[measure_size_violation(candidates, ratios) == 0], counts, ratios)[0].min()


def enumerate_assignments(groups, partition_count, fixed):
    assignments = np.array(list(itertools.product(range(partition_count), repeat=groups.max() + 1)))[:, groups]
    has_no_empty_partition = np.all(
        [(assignments == partition).any(axis=1) for partition in range(partition_count)], axis=0
    )
    return assignments[has_no_empty_partition & ((assignments == fixed) | (fixed < 0)).all(axis=1)]


def solve_reference_model(counts, ratios, groups):
    membership = (groups == np.unique(groups)[:, None]).astype(int)
    columns = membership @ np.column_stack([counts, np.ones(len(counts))])
    weights = np.tile(np.append(10 / np.maximum(1, counts.sum(axis=0)), 1), len(ratios))
    x_count = len(ratios) * len(columns)
    slack = np.eye(len(weights))

    def pad_slack_columns(matrix):
        return np.hstack([matrix, np.zeros((len(matrix), 2 * len(weights)))])

    targets = np.outer(ratios, columns.sum(axis=0)).ravel()
    result = optimize.milp(
        np.concatenate([np.zeros(x_count), weights, weights]),
        integrality=np.arange(x_count + 2 * len(weights)) < x_count,
        constraints=[
            (pad_slack_columns(np.tile(np.eye(len(columns)), len(ratios))), 1, 1),
            (pad_slack_columns(np.kron(np.eye(len(ratios)), np.ones(len(columns)))), 1, np.inf),
            (np.hstack([np.kron(np.eye(len(ratios)), columns.T), -slack, slack]), targets, targets),
        ],
        options={"mip_rel_gap": 0},
    )
    assert result.success
    return result.fun


def make_random_arguments(seed):
    rng = np.random.default_rng(seed)
    ratios = RATIOS[seed % 4]
    unit_count = int(rng.integers(5, 13 if len(ratios) == 2 else 9))
    groups = np.append(np.arange(unit_count), rng.integers(unit_count, size=8 * rng.integers(2)))
    fixed = np.full(len(groups), -1)
    if rng.random() < 0.3:
        fixed[:2] = rng.integers(len(ratios), size=2)
    weights = {}
    if rng.random() < 0.4:
        weights = {"lambda_card": rng.choice([0, 0.1, 5]), "lambda_cls": rng.choice([1, 30]), "gamma": rng.random(4)}
    return make_skewed_counts(rng, len(groups), 4), ratios, groups, fixed, weights, bool(rng.random() < 0.4)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(40))
def test_equals_brute_force(seed):
    counts, ratios, groups, fixed, weights, cover = make_random_arguments(seed)
    candidates = enumerate_assignments(groups, len(ratios), fixed)
    objectives, missing_class_count = score_assignments(candidates, counts, ratios, **weights)
    size_violations = measure_size_violation(candidates, ratios)
    penalties = 1000 * missing_class_count * cover + size_violations * (not weights)
    optimum = objectives[penalties == penalties.min()].min()

    for name, method in splits.METHODS.items():
        split = method(counts, ratios, seed=seed, groups=groups, fixed=fixed, cover=cover, **weights)
        (index,) = np.flatnonzero((candidates == split.assignment).all(axis=1))
        assert split.objective == pytest.approx(objectives[index])
        assert split.lower_bound <= objectives[penalties <= penalties[index]].min() + 1e-9
        assert split.optimal or name != "milp"
        if split.optimal:
            assert split.objective == pytest.approx(optimum) == split.lower_bound
            assert penalties[index] == penalties.min()
        assert split.ratios_hold == (size_violations[index] == 0)


@pytest.mark.slow
@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_equals_the_reference_model(seed, grouped):
    rng = np.random.default_rng(seed)
    ratios = RATIOS[seed]
    unit_count = 20 if len(ratios) == 2 else 12
    groups = np.append(np.arange(unit_count), rng.integers(unit_count, size=20 * grouped))
    counts = make_skewed_counts(rng, len(groups), 4)
    split = splits.stratify(counts, ratios, groups=groups if grouped else None, lambda_card=1)
    assert split.optimal
    assert split.objective == pytest.approx(solve_reference_model(counts, ratios, groups), abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_bounds_from_a_growing_core_stay_below_the_optimum(seed, monkeypatch):
    monkeypatch.setattr("splits.solver.MAX_SMALL_PROBLEM_SIZE", 0)
    monkeypatch.setattr("splits.solver.MAX_RARE_COLUMN_UNITS", 2)
    counts = make_skewed_counts(np.random.default_rng(seed), 14, 8)
    split = splits.stratify(counts, (0.7, 0.3))
    assert split.lower_bound == pytest.approx(compute_brute_force_optimum(counts, (0.7, 0.3))) == split.objective


@pytest.mark.parametrize("seed", range(8))
def test_enumeration_alone_equals_brute_force(seed, monkeypatch):
    monkeypatch.undo()
    for stage in ("run_local_search", "update_column_bounds", "solve_core"):
        monkeypatch.setattr(f"splits.solver.Solver.{stage}", lambda *_: None)
    monkeypatch.setattr("splits.exhaustive.MAX_BLOCK_CELLS", 1000)
    test_equals_brute_force(seed)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("class_count", [3, 30])
def test_constant_object_counts_keep_the_ratios_and_give_a_tight_bound(seed, class_count):
    """With many classes, most have one object, and the objective alone would assign all of those to train."""
    counts = np.random.default_rng(seed).multinomial(4, np.ones(class_count) / class_count, 13)
    split = splits.stratify(counts, (0.7, 0.3), seed=seed)
    assert split.ratios_hold
    assert split.lower_bound == pytest.approx(compute_brute_force_optimum(counts, (0.7, 0.3))) == split.objective


@pytest.mark.slow
def test_neighborhood_search_alone_reaches_the_optimum(monkeypatch):
    for stage in ("run_local_search", "solve_core"):
        monkeypatch.setattr(f"splits.solver.Solver.{stage}", lambda *_: None)
    monkeypatch.setattr("splits.solver.NEIGHBORHOOD_SIZE", 60)
    monkeypatch.setattr("splits.solver.BASE_TICKS", 4e5)
    counts = make_skewed_counts(np.random.default_rng(0), 14, 4)
    assert splits.stratify(counts, (0.7, 0.3)).objective == pytest.approx(
        compute_brute_force_optimum(counts, (0.7, 0.3))
    )


@pytest.mark.parametrize("seed", range(5))
def test_the_rounding_bound_is_largest_remainder_rounding(seed):
    rng = np.random.default_rng(seed)
    counts = make_skewed_counts(rng, 50, 6)
    ratios = rng.dirichlet([5] * 4)
    expected = 0
    for total, weight in [*((total, 10 / total) for total in counts.sum(axis=0)), (50, 1)]:
        remainders = np.sort(ratios * total % 1)[::-1]
        rounded_up = round(remainders.sum())
        expected += weight * ((1 - remainders[:rounded_up]).sum() + remainders[rounded_up:].sum())
    assert splits.random(counts, ratios).lower_bound == pytest.approx(expected)
