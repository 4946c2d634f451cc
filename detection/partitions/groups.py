"""Groups of images that must be in one partition, and leaks: groups that span two partitions."""

from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np

from detection.data.dataset import Dataset, PartitionIndices
from detection.data.discovery.predefined_splits import find_highest_ranked_in_group
from detection.partitions import duplicates
from detection.partitions.copies import find_copies
from detection.partitions.group_names import get_group_names
from detection.partitions.thumbnails import load_thumbnails

# Of a group that spans several partitions, only the members with the highest priority are used.
PARTITION_PRIORITIES = {"train": 0, "val": 2, "test": 2}
FOLD_PRIORITY = 1  # for any other partition


class Groups(NamedTuple):
    ids: np.ndarray  # a group id per image
    notes: list[str]  # a summary for the user


def find_groups(
    dataset: Dataset,
    group_by: str | None = None,
    near_duplicates: bool = False,
    *,
    known_groups: Sequence[list[int]] = (),
    image_indices: list[int] | None = None,
    thumbnails: np.ndarray | None = None,
) -> Groups:
    """Merge the copies of each image, the groups of the rule `group_by`, and `known_groups`.

    `group_by` is a table's path, field:NAME, a regular expression, or "none", which ignores copies too.
    `image_indices` limits the search for identical files and Roboflow copies. Re-encoded and resized copies are found
    only if the dataset's `thumbnails` are passed.
    """
    groups_by_reason = {}
    notes = []
    if group_by != "none":
        identical_files = duplicates.find_identical_files(dataset, image_indices)
        groups_by_reason["identical files"] = identical_files
        groups_by_reason["Roboflow copies"] = duplicates.find_roboflow_copies(dataset, image_indices)
        if thumbnails is not None:
            content_ids = compute_group_ids(identical_files, len(dataset))
            pairs = [pair for pair in find_copies(dataset, thumbnails) if len(set(content_ids[pair])) > 1]
            groups_by_reason["re-encoded or resized copies"] = pairs
    if group_by and group_by != "none":
        names = get_group_names(dataset, group_by)
        groups_by_reason[f"grouped by {group_by}"] = duplicates.group_by_key(names.__getitem__, range(len(dataset)))
        if None in names:
            notes.append(
                f"WARNING: --group-by {group_by} assigns no group to {names.count(None):,} images "
                f"(first: {dataset.files[names.index(None)]})"
            )
    if near_duplicates:
        if thumbnails is None:
            thumbnails = load_thumbnails(dataset)
        hash_by_image = duplicates.compute_near_duplicate_hashes(thumbnails)
        groups_by_reason["near-duplicates"] = list(duplicates.find_near_duplicates(hash_by_image))
        unreadable_count = len(dataset) - len(hash_by_image)
        if unreadable_count:
            notes.append(f"WARNING: --near-duplicates skipped {unreadable_count:,} missing or unreadable images")
    for reason, groups in groups_by_reason.items():
        if groups:
            sizes = np.bincount(compute_group_ids(groups, len(dataset)))
            sizes = sizes[sizes > 1]
            notes.append(f"{reason}: {sizes.sum():,} images in {len(sizes):,} groups of up to {sizes.max():,}")
    all_groups = [group for groups in (*groups_by_reason.values(), known_groups) for group in groups]
    return Groups(compute_group_ids(all_groups, len(dataset)), notes)


def describe_leaks(dataset: Dataset, partitions: PartitionIndices, group_ids: np.ndarray) -> list[str]:
    """Return a message for each pair of partitions that have a group in common."""
    messages = []
    for (first_name, first_indices), (second_name, second_indices) in combinations(partitions.items(), 2):
        leaked_indices = second_indices[np.isin(group_ids[second_indices], group_ids[first_indices])]
        if len(leaked_indices):
            counterpart = first_indices[group_ids[first_indices] == group_ids[leaked_indices[0]]][0]
            messages.append(
                f"{len(leaked_indices):,} images of {second_name} have a copy or a member of their group in "
                f"{first_name} (first: {dataset.files[leaked_indices[0]]} and {dataset.files[counterpart]})"
            )
    return messages


def find_leaks(partitions: PartitionIndices, group_ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a mask of the images to exclude, and for each image the index of a member of its group that is kept."""
    priorities = np.full(len(group_ids), -1)
    for name, image_indices in partitions.items():
        priorities[image_indices] = PARTITION_PRIORITIES.get(name, FOLD_PRIORITY)
    kept_indices = find_highest_ranked_in_group(group_ids, priorities)
    return (priorities >= 0) & (priorities < priorities[kept_indices]), kept_indices


def list_groups(group_ids: np.ndarray) -> list[list[int]]:
    """Return the image indices of each group with two or more images."""
    grouped_indices = np.flatnonzero(np.bincount(group_ids)[group_ids] > 1)
    return duplicates.group_by_key(group_ids.tolist().__getitem__, grouped_indices.tolist())


def compute_group_ids(groups: list[list[int]], image_count: int) -> np.ndarray:
    """Return a group id per image. Groups that have an image in common are merged."""
    if not groups:
        return np.arange(image_count)
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    edges = np.array([(group[0], member) for group in groups for member in group[1:]])
    graph = coo_array((np.ones(len(edges)), edges.T), shape=(image_count, image_count))
    return connected_components(graph, directed=False)[1]
