import itertools
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from scipy import sparse

import splits
from benchmarks import split_data

parametrize_methods = pytest.mark.parametrize("method", splits.METHODS.values(), ids=list(splits.METHODS))


@pytest.fixture(scope="module")
def counts():
    return split_data.make_long_tailed_counts(2000, 12, seed=0, crowd_probability=0).toarray()


@parametrize_methods
def test_the_seed_determines_the_split(method, counts):
    first, repeated, other = (method(counts, [0.8, 0.2], seed=seed).assignment for seed in (1, 1, 2))
    assert (first == repeated).all()
    assert (first & other).sum() / first.sum() < 0.3


@pytest.mark.slow
def test_the_tick_limit_ends_an_unproved_solve_independently_of_the_clock(monkeypatch):
    monkeypatch.setattr("splits.solver.BASE_TICKS", 8e5)
    counts = split_data.make_long_tailed_counts(300, 25, seed=0, labels_per_image=4, crowd_probability=0.2)
    first = splits.stratify(counts, [0.7, 0.2, 0.1], time_limit=np.inf)
    monkeypatch.setattr("splits.budget.monotonic", itertools.count(step=100.0).__next__)
    second = splits.stratify(counts, [0.7, 0.2, 0.1], time_limit=1e9)
    assert not (first.optimal or first.timed_out or second.timed_out)
    assert (first.assignment == second.assignment).all()
    assert first.lower_bound == second.lower_bound < first.objective


@pytest.mark.slow
@pytest.mark.parametrize("time_limit", [0, 50, 700])
def test_a_timeout_gives_a_valid_split_and_sets_timed_out(time_limit, monkeypatch):
    monkeypatch.setattr("splits.budget.monotonic", itertools.count().__next__)
    split = splits.stratify(
        split_data.make_long_tailed_counts(300, 25, seed=0, labels_per_image=4), [0.7, 0.2, 0.1], time_limit=time_limit
    )
    assert (split.timed_out, split.optimal) == (True, False)
    assert set(split.assignment) == {0, 1, 2}
    assert 0 < split.lower_bound < split.objective


@parametrize_methods
def test_result_fields_have_builtin_types(method, counts):
    split = method(counts, [0.7, 0.2, 0.1])
    fields = split.objective, split.lower_bound, split.optimal, split.timed_out
    assert list(map(type, fields)) == [float, float, bool, bool]


@pytest.mark.parametrize(
    "convert_matrix", [sparse.csr_matrix, sparse.coo_array, sparse.lil_array, np.float32, np.ndarray.tolist]
)
def test_the_matrix_type_does_not_change_the_split(convert_matrix, counts):
    expected = splits.stratify(counts, [0.8, 0.2]).assignment
    assert (splits.stratify(convert_matrix(counts), [0.8, 0.2]).assignment == expected).all()


def test_arguments_are_not_mutated():
    matrix = sparse.csr_array(([1, 2, 0, 1], [1, 1, 0, 0], [0, 2, 3, 4]), shape=(3, 2))
    fixed = np.array([-1, 0, -1])
    splits.stratify(matrix, [0.5, 0.5], fixed=fixed)
    assert (matrix.data.tolist(), fixed.tolist()) == ([1, 2, 0, 1], [-1, 0, -1])


@parametrize_methods
def test_groups_stay_together_whatever_their_names(method, counts):
    group_ids = np.random.default_rng(0).integers(900, size=len(counts))
    assignment = method(counts, [0.8, 0.2], groups=group_ids).assignment
    assert not set(group_ids[assignment == 0]) & set(group_ids[assignment == 1])
    assert (method(counts, [0.8, 0.2], groups=[f"video {-n}" for n in group_ids]).assignment == assignment).all()


@parametrize_methods
@pytest.mark.parametrize("class_count", [0, 2])
def test_no_partition_is_empty(method, class_count):
    split = method(np.ones((4, class_count)), [0.997, 0.001, 0.001, 0.001], lambda_card=class_count)
    assert sorted(split.assignment) == [0, 1, 2, 3]


def test_new_images_restore_the_balance_around_fixed_ones(counts):
    fixed = np.full(len(counts), -1)
    fixed[:1000] = splits.random(counts[:1000], [0.8, 0.2]).assignment
    grown = splits.stratify(counts, [0.8, 0.2], fixed=fixed)
    assert (grown.assignment[:1000] == fixed[:1000]).all()
    assert grown.objective == pytest.approx(splits.stratify(counts, [0.8, 0.2]).objective)


@parametrize_methods
def test_a_fully_fixed_split_is_returned_unchanged(method):
    split = method([[1], [2], [3]], [0.5, 0.5], fixed=[1, 0, 0])
    assert (split.assignment.tolist(), split.optimal) == ([1, 0, 0], True)


@parametrize_methods
def test_cover_supplies_every_class_that_has_enough_images(method, counts):
    rare_counts = np.zeros((len(counts), 2), int)
    rare_counts[:3, 0] = 1
    rare_counts[3:5, 1] = 4
    counts = np.hstack([rare_counts, counts])
    lacking = splits.balance(counts, method(counts, [0.9, 0.05, 0.05], cover=True).assignment).lacking
    assert sorted(lacking) == [[], [], [1]]


def test_the_methods_rank_as_expected(counts):
    milp, greedy, random = (method(counts, [0.2] * 5).objective for method in splits.METHODS.values())
    assert milp < greedy
    assert splits.balance(counts, splits.greedy(counts, [0.8, 0.2]).assignment).kl[1] < 1e-3
    assert milp < random / 10


def assert_unbiased_validation(counts, seed_count):
    class_counts = (counts > 0).sum(axis=1)
    object_counts = counts.sum(axis=1)
    validation_masks = [splits.stratify(counts, [0.8, 0.2], seed=seed).assignment == 1 for seed in range(seed_count)]
    for indicator in (class_counts > 1, object_counts >= np.quantile(object_counts, 0.9)):
        standard_error = indicator.std() * np.sqrt(0.8 / (0.2 * len(indicator) * seed_count))
        assert (
            abs(np.mean([indicator[mask].mean() for mask in validation_masks]) - indicator.mean()) < 3 * standard_error
        )


def test_validation_is_an_unbiased_sample(counts):
    assert_unbiased_validation(counts, seed_count=30)


@pytest.mark.slow
def test_validation_is_unbiased_with_crowded_images():
    assert_unbiased_validation(split_data.make_long_tailed_counts(1500, 60, seed=0), seed_count=5)


@pytest.mark.data
def test_voc_validation_is_an_unbiased_sample(real_counts):
    assert_unbiased_validation(real_counts["VOC2012"], seed_count=20)


@pytest.fixture(scope="module")
def real_counts(real_data):
    return {name: split_data.load_real_counts(name, real_data) for name in split_data.REAL_DATASETS}


@pytest.mark.data
@pytest.mark.parametrize(
    ("name", "ratios", "optimum"),
    [
        ("VOC2012", [0.8, 0.2], 0.09313),
        ("VOC2012", [0.2] * 5, 0.32595),
        ("COCO val", [0.8, 0.2], 3.26623),
        ("COCO val", [0.2] * 5, 11.19675),
        ("COCO train", [0.8, 0.2], 0.51774),
        ("COCO train", [0.2] * 5, 1.98466),
    ],
)
def test_known_optima_are_proved(real_counts, name, ratios, optimum):
    for seed in range(2):
        split = splits.stratify(real_counts[name], ratios, seed=seed)
        assert split.optimal
        assert split.objective == pytest.approx(optimum, abs=5e-6)


@pytest.mark.slow
def test_large_indivisible_counts_get_a_bound_above_the_rounding_bound():
    counts = split_data.make_long_tailed_counts(1500, 60, seed=1)
    split = splits.stratify(counts, [0.7, 0.2, 0.1])
    assert split.objective <= 1.02 * split.lower_bound
    assert split.lower_bound > 1.1 * splits.random(counts, [0.7, 0.2, 0.1]).lower_bound


@parametrize_methods
@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"ratios": [80, 20]}, "sum to 100: make them sum to 1, such as 0.8 0.2"),
        ({"ratios": [1.0]}, "at least two partitions"),
        ({"ratios": [1.0, 0.0]}, "must all be above 0"),
        ({"ratios": [0.5, np.nan]}, "must all be above 0"),
        ({"ratios": [0.2] * 5}, "at least 5 images, and the data has 4: request fewer"),
        ({"counts": np.zeros((0, 3))}, "the data has 0"),
        ({"groups": ["a"] * 4}, "at least 2 groups, and the data has 1: request fewer"),
        ({"groups": [1, 2]}, "one value for each of the 4 images"),
        ({"groups": [1, 2, np.nan, None]}, "missing values"),
        ({"counts": [1, 2, 3, 4]}, "a row per image"),
        ({"counts": [[1], [2, 3]]}, "rectangular array"),
        ({"counts": [[1], [-1]]}, "non-negative integers"),
        ({"counts": [[1], [0.5]]}, "non-negative integers"),
        ({"counts": [[1], [np.inf]]}, "non-negative integers"),
        ({"fixed": [0, 0, 0, 0]}, "fix fewer images"),
        ({"fixed": [0, 2, -1, -1]}, "indices from 0 to 1"),
        ({"fixed": [0, -2, -1, -1]}, "of at least -1"),
        ({"fixed": [0, 1, -1, -1], "groups": [7, 7, 8, 9]}, "set one of them to -1"),
        ({"gamma": [1, 2, 3]}, "each of 2 classes"),
        ({"lambda_cls": -1}, "lambda_cls must be between 0 and 1e100, but has the value -1"),
        ({"time_limit": -1}, "at least 0"),
        ({"seed": -1}, "at least 0"),
    ],
)
def test_invalid_arguments_raise_an_actionable_error(method, overrides, message):
    with pytest.raises(splits.SplitError, match=message):
        method(**({"counts": np.ones((4, 2)), "ratios": [0.5, 0.5]} | overrides))


@pytest.mark.slow
def test_importing_splits_imports_no_large_dependency():
    code = "import sys, splits; print(*sys.modules)"
    root = Path(splits.__file__).parents[1]
    imported_modules = subprocess.run(
        [sys.executable, "-c", code], cwd=root, capture_output=True, text=True, check=True
    ).stdout
    assert not {"detection", "highspy", "matplotlib", "pulp", "scipy", "torch"} & set(imported_modules.split())
