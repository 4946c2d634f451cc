"""Validation of the public arguments, and their conversion to arrays."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from numpy.typing import ArrayLike
    from scipy.sparse import csr_array

FREE = -1  # the partition index of an image that is not assigned yet


class SplitError(ValueError):
    """An invalid argument, or constraints that no split can satisfy."""


def to_count_matrix(counts: Any) -> csr_array:
    """Return a canonical int64 CSR copy of a dense or sparse images × classes matrix."""
    from scipy import sparse

    if not sparse.issparse(counts):
        counts = _to_numeric_array(counts, "counts")
    if counts.ndim != 2:
        raise SplitError(f"counts has shape {counts.shape}: pass a matrix with a row per image and a column per class")
    matrix = sparse.csr_array(counts)
    if not _are_integers(matrix.data) or (matrix.data < 0).any():
        raise SplitError("counts contains negative, fractional or missing values: pass non-negative integers")
    matrix = matrix.astype(np.int64, copy=True)
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    return matrix


def normalize_ratios(ratios: ArrayLike) -> np.ndarray:
    """Validate that there are at least two positive ratios with a sum of 1, and remove their rounding error."""
    values = _to_numeric_array(ratios, "ratios").astype(float)
    if values.ndim != 1 or len(values) < 2:
        raise SplitError("a split needs at least two partitions: pass one ratio per partition, such as 0.8 0.2")
    if not (np.isfinite(values) & (values > 0)).all():
        raise SplitError(f"the ratios {_format_ratios(values)} must all be above 0: omit a partition to leave it empty")
    normalized = values / values.sum()
    if abs(values.sum() - 1) > 1e-5:
        raise SplitError(
            f"the ratios {_format_ratios(values)} sum to {values.sum():g}: "
            f"make them sum to 1, such as {_format_ratios(normalized)}"
        )
    return normalized


def compute_column_weights(
    class_totals: np.ndarray, lambda_card: float, lambda_cls: float, gamma: ArrayLike | None
) -> np.ndarray:
    """Return the cost per unit of deviation for each class and, last, for the partition size."""
    class_weights = 1 / np.maximum(1, class_totals) if gamma is None else _to_numeric_array(gamma, "gamma")
    if class_weights.shape not in ((), class_totals.shape):
        raise SplitError(
            f"gamma has shape {class_weights.shape}: pass one number, or one for each of {len(class_totals)} classes"
        )
    for name, value in (("lambda_card", lambda_card), ("lambda_cls", lambda_cls), ("gamma", class_weights)):
        is_valid = np.logical_and(value >= 0, value <= 1e100)
        if not is_valid.all():
            raise SplitError(f"{name} must be between 0 and 1e100, but has the value {np.extract(~is_valid, value)[0]}")
    return np.append(float(lambda_cls) * np.broadcast_to(class_weights, class_totals.shape), lambda_card)


def to_cover_mask(cover: ArrayLike, class_count: int) -> np.ndarray:
    """Return, for each class, whether every partition must contain it."""
    mask = _to_numeric_array(cover, "cover").astype(bool)
    if mask.shape not in ((), (class_count,)):
        raise SplitError(f"cover has shape {mask.shape}: pass one boolean, or one for each of {class_count} classes")
    return np.broadcast_to(mask, class_count)


def encode_labels(values: ArrayLike, image_count: int, argument_name: str) -> np.ndarray:
    """Number the labels by first appearance, so that renaming them does not change the split."""
    labels = np.asarray(values, dtype=object)
    _require_value_per_image(labels, image_count, argument_name)
    if any(label is None or label != label for label in labels):
        raise SplitError(
            f"{argument_name} has missing values (None or NaN): pass a label for each image, "
            "and a unique one for an image that has no group"
        )
    index_by_label: dict[object, int] = {}
    return np.array([index_by_label.setdefault(label, len(index_by_label)) for label in labels], dtype=np.int64)


def to_partition_indices(
    values: ArrayLike, image_count: int, argument_name: str, min_index: int, partition_count: int | None
) -> np.ndarray:
    indices = _to_numeric_array(values, argument_name)
    _require_value_per_image(indices, image_count, argument_name)
    if not _are_integers(indices) or (indices < min_index).any():
        raise SplitError(
            f"{argument_name} must contain integers of at least {min_index}: pass a partition index for each image"
        )
    if partition_count is not None and (indices >= partition_count).any():
        raise SplitError(
            f"{argument_name} contains the partition index {indices.max()}, but there are {partition_count} "
            f"partitions: pass indices from 0 to {partition_count - 1}"
        )
    return indices.astype(np.int64)


def expand_fixed_to_groups(fixed: ArrayLike | None, group_ids: np.ndarray, partition_count: int) -> np.ndarray:
    """Return each image's fixed partition, or FREE. One fixed image fixes its whole group."""
    partition_by_group = np.full(len(group_ids), FREE)
    if fixed is None:
        return partition_by_group
    fixed = to_partition_indices(fixed, len(group_ids), "fixed", FREE, partition_count)
    np.maximum.at(partition_by_group, group_ids, fixed)
    expanded = partition_by_group[group_ids]
    conflicts = np.flatnonzero((fixed != FREE) & (fixed != expanded))
    if len(conflicts):
        image_index = conflicts[0]
        raise SplitError(
            f"fixed assigns image {image_index} to partition {fixed[image_index]}, and another image of its group to "
            f"partition {expanded[image_index]}: set one of them to -1, or change groups"
        )
    return expanded


def _format_ratios(ratios: Iterable[float]) -> str:
    return " ".join(f"{ratio:g}" for ratio in ratios)


def _to_numeric_array(values: Any, argument_name: str) -> np.ndarray:
    try:
        array = np.asarray(values)
        return array if array.dtype.kind in "biu" else array.astype(float, copy=False)
    except (TypeError, ValueError) as error:
        raise SplitError(f"{argument_name} must be a rectangular array of numbers ({error})") from None


def _are_integers(values: np.ndarray) -> bool:
    return bool((np.isfinite(values) & (values == np.trunc(values))).all())


def _require_value_per_image(values: np.ndarray, image_count: int, argument_name: str) -> None:
    if values.shape != (image_count,):
        raise SplitError(
            f"{argument_name} has shape {values.shape}: pass one value for each of the {image_count} images"
        )
