import io

import numpy as np
import pytest
from scipy import stats

import splits
from benchmarks.split_data import make_long_tailed_counts


def test_distances_equal_scipy():
    counts = make_long_tailed_counts(300, 20, seed=0).toarray()
    assignment = np.random.default_rng(0).integers(3, size=300)
    balance = splits.balance(counts, assignment)
    dataset_distribution = counts.sum(axis=0) / counts.sum()
    for partition in range(3):
        partition_counts = counts[assignment == partition].sum(axis=0)
        assert balance.images[partition] == (assignment == partition).sum()
        assert balance.class_counts[partition].tolist() == partition_counts.tolist()
        assert balance.kl[partition] == pytest.approx(stats.entropy(partition_counts, dataset_distribution))
        assert balance.l1[partition] == pytest.approx(
            np.linalg.norm(partition_counts / partition_counts.sum() - dataset_distribution, 1)
        )
        assert balance.max_difference[partition] == pytest.approx(
            np.linalg.norm(partition_counts / partition_counts.sum() - dataset_distribution, np.inf)
        )


def test_a_partition_without_objects_has_no_distances_and_lacks_all_present_classes():
    balance = splits.balance([[2, 0, 0], [0, 2, 0], [0, 0, 0]], [0, 1, 2], partitions=4)
    assert balance.kl == [pytest.approx(np.log(2)), pytest.approx(np.log(2)), None, None]
    assert balance.lacking == [[1], [0], [0, 1], [0, 1]]


@pytest.mark.parametrize("assignment", [[0], [0, -1], [0, 0.5]])
def test_an_invalid_assignment_is_rejected(assignment):
    with pytest.raises(splits.SplitError, match="assignment"):
        splits.balance([[1], [1]], assignment)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("class_count", [3, 1200])
def test_the_figure_draws_names_as_plain_text(class_count):
    counts = make_long_tailed_counts(2000, class_count, seed=0)
    balance = splits.balance(counts, np.arange(2000) % 2)
    names = [rf"$\bad{index}$" for index in range(class_count)]
    figure = splits.balance_figure(balance, names, [r"$\train$", "val"], baseline=balance)
    figure.savefig(io.BytesIO(), format="png")
    assert ([label.get_text() for label in figure.axes[1].get_xticklabels()] == names) == (class_count == 3)


@pytest.mark.filterwarnings("error")
def test_the_figure_plots_class_percentages_by_descending_frequency():
    figure = splits.balance_figure(splits.balance([[1, 3, 0], [1, 0, 0]], [0, 1]), "abc", ["train", "val"])
    assert [line.get_ydata().tolist() for line in figure.axes[0].lines] == [[75, 25], [0, 100]]


@pytest.mark.filterwarnings("error")
def test_the_figure_draws_data_without_objects():
    splits.balance_figure(splits.balance([[0], [0]], [0, 1]), ["a"], ["train", "val"]).savefig(io.BytesIO())
