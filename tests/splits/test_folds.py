import numpy as np
import pytest
from sklearn.dummy import DummyClassifier
from sklearn.model_selection import GridSearchCV, StratifiedKFold

import splits
from benchmarks.split_data import make_long_tailed_counts


def test_label_folds_are_as_balanced_as_stratified_k_fold():
    labels = np.random.default_rng(0).choice(["cat", "dog", "emu"], 203, p=[0.7, 0.2, 0.1])

    def count_fold_sizes(validator):
        folds = [labels[indices] for _, indices in validator.split(labels, labels)]
        return [sorted((fold == name).sum() for fold in folds) for name in np.unique(labels)], sorted(map(len, folds))

    assert count_fold_sizes(splits.StratifiedFolds(5)) == count_fold_sizes(StratifiedKFold(5))


def test_a_balanced_classification_dataset_splits_exactly():
    split = splits.stratify(splits.label_counts(np.repeat(np.arange(38), 800)), splits.fold_ratios(4, test=0.2))
    assert split.optimal
    assert split.objective == pytest.approx(0, abs=1e-9)


def test_count_folds_validate_on_each_sample_once_and_keep_groups():
    groups = np.arange(600) // 2
    folds = list(
        splits.StratifiedFolds(3).split(None, make_long_tailed_counts(600, 4, seed=0, crowd_probability=0), groups)
    )
    assert sorted(np.concatenate([validation for _, validation in folds])) == list(range(600))
    for training, validation in folds:
        assert len(training) + len(validation) == 600
        assert not set(groups[training]) & set(groups[validation])


def test_grid_search_accepts_stratified_folds():
    search = GridSearchCV(DummyClassifier(), {"strategy": ["prior"]}, cv=splits.StratifiedFolds(4))
    search.fit(np.zeros((40, 1)), [0] * 32 + [1] * 8, groups=np.arange(40) // 2)
    assert [search.cv_results_[f"split{fold}_test_score"][0] for fold in range(4)] == [0.8] * 4


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: splits.StratifiedFolds(1), "at least 2"),
        (lambda: splits.StratifiedFolds(method="best"), "choose from milp, greedy, random"),
        (lambda: next(splits.StratifiedFolds(2).split([1, 2, 3])), "y is missing"),
        (lambda: next(splits.StratifiedFolds(2).split([1, 2, 3], [1, 2])), "not as long as X"),
        (lambda: splits.fold_ratios(5, test=20), "pass a fraction"),
    ],
)
def test_invalid_arguments_raise_an_actionable_error(call, message):
    with pytest.raises(splits.SplitError, match=message):
        call()
