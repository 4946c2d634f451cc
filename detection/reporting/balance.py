"""The class balance of a split, compared with a random split of the same sizes."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

import splits
from detection.reporting.tables import Table
from detection.utils.files import open_atomic

if TYPE_CHECKING:
    from scipy.sparse import csr_array

DISTANCE_TITLES = {"kl": "KL (nats)", "l1": "L1", "max_difference": "largest difference"}


class BalanceReport:
    """Tables and plots of a split's balance. `counts` maps each partition to its images × classes count matrix."""

    def __init__(self, class_names: Sequence[str], counts: Mapping[str, csr_array], seed: int = 0) -> None:
        from scipy.sparse import vstack

        self.class_names = class_names
        self.partition_names = list(counts)
        matrix = vstack(list(counts.values()))
        assignment = np.repeat(np.arange(len(counts)), [partition.shape[0] for partition in counts.values()])
        self.balance = splits.balance(matrix, assignment)
        self.baseline = splits.balance(matrix, np.random.default_rng(seed).permutation(assignment))

    def build_counts_table(self) -> Table:
        """Return the number of images, and of each class's objects, in each partition."""
        table = [["", "all", *self.partition_names], _format_counts_row("images", self.balance.images)]
        for class_name, counts in zip(self.class_names, self.balance.class_counts.T, strict=True):
            table.append(_format_counts_row(class_name, counts))
        return table

    def build_distances_table(self) -> Table:
        """Return the distances between the class distribution of each partition and that of the whole dataset."""
        table = [["distance from dataset", *self.partition_names]]
        for attribute, title in DISTANCE_TITLES.items():
            for row_title, balance in ((title, self.balance), ("  of a random split", self.baseline)):
                distances = getattr(balance, attribute)
                table.append([row_title, *("n/a" if value is None else f"{value:.2e}" for value in distances)])
        table.append(["missing classes", *(str(len(classes)) for classes in self.balance.lacking)])
        return table

    def compute_class_bars(self) -> list[tuple[str, np.ndarray, np.ndarray]]:
        """Return each class's name, its count per partition and its bar lengths from 0 to 1, most frequent first.

        A bar is proportional to the class's fraction of the objects in that partition.
        """
        counts = self.balance.class_counts
        lengths = counts / np.maximum(counts.sum(1, keepdims=True), 1)
        lengths /= lengths.max(initial=0) or 1
        labels = np.argsort(-counts.sum(0), kind="stable")
        return [(self.class_names[label], counts[:, label], lengths[:, label]) for label in labels]

    def save_plot(self, path: Path) -> None:
        figure = splits.balance_figure(self.balance, self.class_names, self.partition_names, self.baseline)
        with open_atomic(path) as file:
            figure.savefig(file, format="png")


def _format_counts_row(title: str, counts: Sequence[int]) -> list[str]:
    total = sum(counts)
    return [title, f"{total:,}", *(f"{count:,} {count / max(1, total):6.1%}" for count in counts)]
