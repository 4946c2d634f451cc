"""Assigning images to partitions with the `splits` library. An assignment holds a partition index or FREE per image."""

from collections.abc import Callable
from functools import partial
from itertools import compress
from typing import Any

import numpy as np

import splits
from detection.data.dataset import Dataset, PartitionIndices, SourceId
from detection.data.model_labels import find_model_labeled_images
from detection.partitions.videos import Video, assign_block_ids, cut_videos
from splits.inputs import FREE

VALIDATION_FRACTION = 0.2
SEEN_REASON = "the starting weights were trained on them or on their group"
MODEL_LABELED_REASON = "they are model-labelled; pass --labels-corrected once a person has checked them"
TRAINING_SPLIT_EFFORT = 0.2  # full effort takes seconds longer, for an objective that is a few percent lower


def pin_to_train(
    assignment: np.ndarray, train_index: int, group_ids: np.ndarray, masks_by_reason: dict[str, np.ndarray]
) -> list[str]:
    """Assign the free images of each mask and of their groups to train, in place. Return a note per reason."""
    notes = []
    for reason, mask in masks_by_reason.items():
        is_pinned = np.isin(group_ids, group_ids[mask]) & (assignment == FREE)
        if is_pinned.any():
            assignment[is_pinned] = train_index
            notes.append(f"{is_pinned.sum():,} images stay in train: {reason}")
    return notes


def prepare_videos(
    dataset: Dataset, videos: list[Video], assignment: np.ndarray, ratios: dict[str, float]
) -> list[Video]:
    """Return the videos within the images to split, cut into blocks where necessary."""

    def select_and_cut_videos(mask: np.ndarray) -> list[Video]:
        selected = [video.select_images(mask) for video in videos if mask[video.image_indices].any()]
        return cut_videos(dataset, selected, int(mask.sum()), min(ratios.values()))

    if not videos:
        return []
    is_free = assignment == FREE
    videos_with_blocks = select_and_cut_videos(assignment < len(ratios))
    block_ids = assign_block_ids(videos_with_blocks, np.arange(len(dataset)))
    # A pinned frame pins its block. If that leaves nothing to assign, the free frames form blocks of their own.
    if np.isin(block_ids[is_free], block_ids[~is_free]).all():
        return select_and_cut_videos(is_free)
    return videos_with_blocks


def assign_free_images(
    dataset: Dataset,
    assignment: np.ndarray,
    ratios: dict[str, float],
    method: str,
    seed: int,
    group_ids: np.ndarray,
    settings: dict[str, Any],
) -> splits.Split:
    """Assign the free images, in place. Images that are already in a partition of `ratios` count toward its size."""
    from scipy import sparse

    image_indices = np.flatnonzero(assignment < len(ratios))
    group_ids, fixed = _resolve_group_conflicts(group_ids[image_indices], assignment[image_indices])
    counts = dataset.build_count_matrix()[image_indices]
    gamma_by_class = settings.get("gamma", {})
    gamma = [
        gamma_by_class.get(name, 1 / max(1, total))
        for name, total in zip(dataset.class_names, counts.sum(axis=0), strict=True)
    ]
    groups = group_ids if len(np.unique(group_ids)) < len(image_indices) else None
    solve: Callable[..., splits.Split] = partial(
        splits.METHODS[method], ratios=list(ratios.values()), seed=seed, groups=groups, fixed=fixed
    )
    arguments: dict[str, Any] = settings | {"gamma": gamma}
    split = solve(counts, **arguments)

    has_objects = counts.sum(axis=1) > 0
    if len(np.unique(split.assignment[has_objects])) < min(len(ratios), len(np.unique(group_ids[has_objects]))):
        # With very few objects, the optimum puts all of them in train. A covered "any object" class prevents that.
        counts = sparse.hstack([counts, sparse.csr_array(has_objects[:, None], dtype=int)])
        cover = [*np.broadcast_to(settings.get("cover", False), len(gamma)), True]
        arguments.update(gamma=[*gamma, 0], cover=cover)
        split = solve(counts, **arguments)
    assignment[image_indices] = split.assignment
    return split


def find_uncorrected_images(dataset: Dataset, labels_corrected: bool) -> np.ndarray:
    """Return a mask of the model-labelled images, which is empty if `labels_corrected`."""
    return np.zeros(len(dataset), bool) if labels_corrected else find_model_labeled_images(dataset)


def select_image_keys(dataset: Dataset, mask: np.ndarray) -> list[SourceId]:
    return list(compress(dataset.get_image_keys(), mask))


def describe_missing_classes(dataset: Dataset, partitions: PartitionIndices) -> list[str]:
    """Return a note for each partition that has no object of a class that occurs in the dataset."""
    counts = dataset.build_count_matrix()
    is_in_dataset = counts.sum(axis=0) > 0
    notes = []
    for name, image_indices in partitions.items():
        is_missing = is_in_dataset & (counts[image_indices].sum(axis=0) == 0)
        if is_missing.any():
            notes.append(f"{name} lacks the classes: {', '.join(compress(dataset.class_names, is_missing))}")
    return notes


def _resolve_group_conflicts(group_ids: np.ndarray, assignment: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `groups` and `fixed` arguments for `splits`, which rejects a group that spans two fixed partitions.

    A free image is fixed to the first partition that has a member of its group. Each fixed image gets its own group id.
    """
    is_assigned = assignment != FREE
    no_partition = np.iinfo(assignment.dtype).max
    partition_by_group = np.full(group_ids.max(initial=0) + 1, no_partition)
    np.minimum.at(partition_by_group, group_ids[is_assigned], assignment[is_assigned])
    group_partitions = partition_by_group[group_ids]
    fixed = np.where(is_assigned | (group_partitions == no_partition), assignment, group_partitions)
    return np.where(fixed == FREE, group_ids, -1 - np.arange(len(group_ids))), fixed
