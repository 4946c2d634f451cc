"""Stratified k-fold cross-validation, with scikit-learn's cross-validator interface."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from splits.inputs import SplitError, encode_labels
from splits.methods import DEFAULT_TIME_LIMIT, METHODS

if TYPE_CHECKING:
    from numpy.typing import ArrayLike
    from scipy.sparse import csr_array


def fold_ratios(folds: int, test: float = 0.0) -> list[float]:
    """Return the ratios of `folds` equal folds, followed by the held-out fraction `test` unless it is 0."""
    if not isinstance(folds, int | np.integer) or folds < 2:
        raise SplitError(f"the number of folds is {folds!r}: pass an integer of at least 2")
    if not 0 <= test < 1:
        raise SplitError(f"test is {test}: pass a fraction that is at least 0 and below 1")
    ratios = [(1 - test) / folds] * folds
    if test:
        ratios.append(test)
    return ratios


def label_counts(labels: ArrayLike) -> csr_array:
    """Return the one-hot count matrix of a classification dataset, with classes in order of first appearance."""
    from scipy import sparse

    image_count = np.size(labels)
    class_indices = encode_labels(labels, image_count, "labels")
    shape = (image_count, class_indices.max(initial=-1) + 1)
    return sparse.csr_array((np.ones(image_count, np.int64), class_indices, np.arange(image_count + 1)), shape=shape)


@dataclass(frozen=True)
class StratifiedFolds:
    """A cross-validator for scikit-learn's `cv=`. `y` is a label vector, or a samples × classes count matrix."""

    n_splits: int = 5
    seed: int = 0
    method: str = "milp"
    cover: bool = False
    time_limit: float = DEFAULT_TIME_LIMIT

    def __post_init__(self) -> None:
        fold_ratios(self.n_splits)  # validates n_splits
        if self.method not in METHODS:
            raise SplitError(f"method {self.method!r} is unknown: choose from {', '.join(METHODS)}")

    def get_n_splits(self, X: Any = None, y: Any = None, groups: Any = None) -> int:
        return self.n_splits

    def split(self, X: Any, y: Any = None, groups: ArrayLike | None = None) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the training and validation indices of each fold."""
        if y is None or (X is not None and _count_rows(X) != _count_rows(y)):
            raise SplitError("y is missing or not as long as X: pass a label, or a row of counts, for each sample")
        counts = label_counts(y) if np.ndim(y) == 1 else y
        ratios = fold_ratios(self.n_splits)
        assignment = METHODS[self.method](
            counts, ratios, seed=self.seed, groups=groups, time_limit=self.time_limit, cover=self.cover
        ).assignment
        for fold in range(self.n_splits):
            yield np.flatnonzero(assignment != fold), np.flatnonzero(assignment == fold)


def _count_rows(data: Any) -> int:
    return data.shape[0] if hasattr(data, "shape") else len(data)
