"""Discovery, step 5: validate a dataset's predefined split, so that no held-out image is trained on."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations

import numpy as np

from detection.data.dataset import Dataset, DatasetIssue, PartitionIndices
from detection.data.discovery.file_index import (
    FileIndex,
    get_directory_key,
    get_parent_directory,
    get_stem,
    infer_partition,
    normalize_case,
)
from detection.data.discovery.sources import UnknownLayoutError
from detection.utils.files import read_bytes

PARTITION_ORDER = ("train", "val", "test")


def remove_split_overlap(dataset: Dataset) -> Dataset:
    """Keep each image file once, in the last partition of PARTITION_ORDER that contains it."""
    _, file_ids = np.unique(dataset.files, return_inverse=True)
    partitions, issues = _drop_repeated_partitions(dataset, file_ids)
    ranks = np.full(len(dataset), -1)  # each image's index in PARTITION_ORDER
    for rank, name in enumerate(PARTITION_ORDER):
        ranks[partitions.get(name, [])] = rank
    kept_indices = find_highest_ranked_in_group(file_ids, ranks)
    kept_ranks = ranks[kept_indices]
    keep = kept_indices == np.arange(len(dataset))

    for rank, name in enumerate(PARTITION_ORDER):
        indices = partitions.get(name, np.array([], int))
        for index in indices[kept_ranks[indices] > rank]:
            kind = f"image in both {name} and {PARTITION_ORDER[kept_ranks[index]]}"
            issues.append(DatasetIssue(kind, str(dataset.files[index]), f"left out of {name}"))
    duplicate_files = dataset.files[~keep & ((ranks == kept_ranks) | (ranks < 0))].tolist()
    issues += [DatasetIssue("image annotated twice", file, "one entry kept") for file in duplicate_files]
    if "train" in partitions:
        action = "used only with --split milp" if "val" in partitions else "pooled with train, and split"
        unassigned_files = dataset.files[keep & (ranks < 0)].tolist()
        issues += [DatasetIssue("image in no partition", file, action) for file in unassigned_files]
    partitions = {name: np.flatnonzero(ranks == rank) for rank, name in enumerate(PARTITION_ORDER)}
    return replace(dataset, partitions=partitions).filter_images(keep).add_issues(issues)


def drop_unlabeled_test_partition(dataset: Dataset) -> Dataset:
    """Skip a test partition without boxes, as competitions publish. Every detection on it would be a false positive."""
    test_indices = dataset.partitions.get("test", np.array([], int))
    if not len(dataset.boxes) or dataset.boxes.counts_per_image[test_indices].any():
        return dataset
    test_files = dataset.files[test_indices].tolist()
    issues = [DatasetIssue("test partition has no boxes", file, "image left out") for file in test_files]
    return dataset.filter_images(~np.isin(np.arange(len(dataset)), test_indices)).add_issues(issues)


def require_known_partitions(file_index: FileIndex, dataset: Dataset, has_file_per_image: bool) -> None:
    """Raise UnknownLayoutError if the train partition has a sibling with an unknown name, which may be held out."""
    is_assigned = np.zeros(len(dataset), bool)
    for indices in dataset.partitions.values():
        is_assigned[indices] = True
    if "train" not in dataset.partitions or is_assigned.all():
        return
    train_files = dataset.files[dataset.partitions["train"]].tolist()
    unassigned_files = dataset.files[~is_assigned].tolist()
    names = [
        *_find_unknown_directories(file_index, train_files, unassigned_files),
        *_find_unknown_lists(file_index, train_files, unassigned_files),
    ]
    if not has_file_per_image:
        names += _find_unknown_annotation_files(dataset, is_assigned)
    if names:
        raise UnknownLayoutError(
            f"{file_index.root} has a train partition and also {names[0]}, whose name is not a known partition, so its "
            "images may be held out. Rename it to val or test, move its images into train, or set its `partition` in "
            "the sources.yaml below."
        )


def find_highest_ranked_in_group(group_ids: np.ndarray, ranks: np.ndarray) -> np.ndarray:
    """Return, for each image, the index of the image with the highest rank in its group. Ties go to the first."""
    order = np.argsort(-ranks, kind="stable")
    distinct_ids, first_positions = np.unique(group_ids[order], return_index=True)
    return order[first_positions][np.searchsorted(distinct_ids, group_ids)]


def _drop_repeated_partitions(dataset: Dataset, file_ids: np.ndarray) -> tuple[PartitionIndices, list[DatasetIssue]]:
    """Drop a val or test partition that contains all of train, and a test partition that equals val."""
    partitions = dict(dataset.partitions)
    issues = []
    for earlier, later in combinations(PARTITION_ORDER, 2):
        if earlier not in partitions or later not in partitions:
            continue
        earlier_ids = file_ids[partitions[earlier]]
        later_ids = file_ids[partitions[later]]
        if np.isin(earlier_ids, later_ids).all() and (earlier == "train" or np.isin(later_ids, earlier_ids).all()):
            file = str(dataset.files[partitions.pop(later)[0]])
            issues.append(DatasetIssue(f"{later} partition repeats all of {earlier}", file, "not used as a partition"))
    return partitions, issues


def _find_unknown_directories(
    file_index: FileIndex, train_files: list[str], unassigned_files: list[str]
) -> Iterator[str]:
    """Yield the directories of `unassigned_files` that are neither a train directory nor a parent of one."""
    partitions = file_index.directory_partitions
    train_directories = set(map(get_parent_directory, train_files))
    train_keys = {get_directory_key(directory) for directory in train_directories if partitions[directory] == "train"}
    parent_keys = {key[:length] for key in train_keys for length in range(len(key) + 1)}
    for directory in sorted(set(map(get_parent_directory, unassigned_files))):
        if train_keys and not partitions[directory] and get_directory_key(directory) not in parent_keys:
            yield f"{directory}/"


def _find_unknown_annotation_files(dataset: Dataset, is_assigned: np.ndarray) -> list[str]:
    """Return the annotation files none of whose images is in a partition."""
    files = dataset.label_files if dataset.source_indices is None else np.array(dataset.sources)[dataset.source_indices]
    if files is None:
        return []
    return sorted(map(str, set(files[~is_assigned]) - set(files[is_assigned])))


def _find_unknown_lists(file_index: FileIndex, train_files: list[str], unassigned_files: list[str]) -> Iterator[str]:
    """Yield the lists beside the train list that name some of `unassigned_files`, except a list of all images."""
    list_files = [
        file for file in file_index.get_files(".txt") if normalize_case(get_stem(file)) not in file_index.image_stems
    ]
    train_list_directories = {
        get_parent_directory(file)
        for file in list_files
        if file in file_index.input_files and infer_partition(get_stem(file)) == "train"
    }
    train_stems = set(map(get_stem, train_files))
    unassigned_stems = set(map(get_stem, unassigned_files)) - train_stems
    for file in list_files:
        if get_parent_directory(file) in train_list_directories and not infer_partition(get_stem(file)):
            lines = read_bytes(file_index.root / file).decode("utf-8-sig", errors="replace").splitlines()
            stems = {get_stem(line.strip().strip('"').replace("\\", "/")) for line in lines}
            if stems & unassigned_stems and not train_stems <= stems:
                yield file
