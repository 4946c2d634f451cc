"""Merge several datasets, each with its own root, into one."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from detection.data.dataset import Dataset, PartitionIndices, concatenate_datasets
from detection.data.discovery.file_index import PARTITION_ALIASES, infer_partition
from detection.data.discovery.predefined_splits import remove_split_overlap
from detection.data.download import get_benchmark_name
from detection.data.formats import voc


def merge_datasets(datasets: Sequence[Dataset]) -> Dataset:
    """Merge `datasets` under one root. Classes are matched by name, and each image keeps its predefined partition."""
    if len(datasets) == 1:
        return datasets[0]
    root = _choose_root(datasets)
    parts = []
    unpartitioned_files: set[str] = set()
    for dataset, root_partition in zip(datasets, _infer_root_partitions(datasets), strict=True):
        part = replace(_move_to_root(dataset, root), partitions=_add_train_partition(dataset, root_partition))
        if not root_partition and not dataset.partitions:
            unpartitioned_files.update(part.files.tolist())
        parts.append(part)
    merged = remove_split_overlap(concatenate_and_sort_classes(parts))
    return replace(merged, unpartitioned_files=frozenset(unpartitioned_files))


def concatenate_and_sort_classes(parts: Sequence[Dataset]) -> Dataset:
    """Concatenate `parts`. If all are VOC, whose files define no class order, sort the classes."""
    dataset = concatenate_datasets(parts)
    return voc.sort_classes(dataset) if all(part.format == "voc" for part in parts) else dataset


def _choose_root(datasets: Sequence[Dataset]) -> Path:
    """Return the root of the merged dataset, whose name decides the default split.

    A benchmark's val partition is split again by default. A user's val partition may keep videos apart, so such a
    dataset takes precedence.
    """
    benchmarks = [dataset for dataset in datasets if get_benchmark_name(dataset.root)]
    user_datasets_with_val = [
        dataset for dataset in datasets if "val" in dataset.partitions and not get_benchmark_name(dataset.root)
    ]
    return (user_datasets_with_val or benchmarks or datasets)[0].root.absolute()


def _infer_root_partitions(datasets: Sequence[Dataset]) -> list[str | None]:
    """Return the partition that the root of each dataset names, as in pets/train and pets/test.

    A name with further words, such as test_tubes, counts only if another root names a different partition.
    """
    names = [dataset.root.resolve().name.lower() for dataset in datasets]
    partitions = [infer_partition(name) for name in names]
    if len(set(partitions) - {None}) > 1:
        return partitions
    return [PARTITION_ALIASES.get(name) for name in names]


def _add_train_partition(dataset: Dataset, root_partition: str | None) -> PartitionIndices:
    """Return the partitions of `dataset`. If it has no train partition, its unassigned images become one."""
    all_indices = np.arange(len(dataset))
    partitions = dataset.partitions or {root_partition or "train": all_indices}
    if "train" in partitions:
        return partitions
    held_out_indices = [index for indices in partitions.values() for index in indices]
    return partitions | {"train": np.setdiff1d(all_indices, held_out_indices)}


def _move_to_root(dataset: Dataset, root: Path) -> Dataset:
    """Return `dataset` with the files of its images, issues and notes relative to `root`."""
    relative_path = _get_relative_path(root.resolve(), dataset.root.resolve())
    prefix = "" if relative_path == "." else f"{relative_path}/"
    return replace(
        dataset,
        root=root,
        files=np.strings.add(prefix, dataset.files),
        issues=tuple(issue._replace(file=prefix + issue.file) for issue in dataset.issues),
        notes=tuple(note._replace(file=prefix + note.file) for note in dataset.notes),
    )


def _get_relative_path(start: Path, target: Path) -> str:
    """Return `target` relative to `start`, with forward slashes. On another Windows drive, it stays absolute."""
    path = os.path.relpath(target, start) if start.drive == target.drive else str(target)
    return path.replace(os.sep, "/")
