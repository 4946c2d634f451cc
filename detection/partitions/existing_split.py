"""Use of a split that already exists: the dataset's predefined one, or a split.json."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec import structs

import splits
from detection.data.dataset import Dataset, PartitionIndices, SourceId
from detection.partitions.assignment import (
    MODEL_LABELED_REASON,
    SEEN_REASON,
    TRAINING_SPLIT_EFFORT,
    VALIDATION_FRACTION,
    assign_free_images,
    describe_missing_classes,
    find_uncorrected_images,
    pin_to_train,
    prepare_videos,
    select_image_keys,
)
from detection.partitions.groups import describe_leaks, find_groups, list_groups
from detection.partitions.manifest import Manifest, locate_split_file
from detection.partitions.thumbnails import load_thumbnails
from detection.partitions.videos import Video, assign_block_ids, describe_videos, find_gaps, find_videos
from detection.utils.errors import UserError
from detection.utils.log import log
from splits.inputs import FREE


class _ExtendedSplit(NamedTuple):
    partitions: PartitionIndices
    gaps: list[SourceId]
    notes: list[str]


def recover_groups(split: Manifest, dataset: Dataset, group_by: str | None = None) -> list[list[int]]:
    """Return the groups that `split` records. If it records none, recompute them from its rule, or else `group_by`."""
    if split.groups is not None:
        return split.find_stored_groups(dataset)
    try:
        return list_groups(find_groups(dataset, split.group_by or group_by, split.near_duplicates).ids)
    except (UserError, OSError) as error:
        log.warning(
            f"The saved split does not list its groups of related images, and they cannot be recomputed ({error}). "
            "Only the automatic groups are used to find leaks. Pass --group-by."
        )
        return list_groups(find_groups(dataset).ids)


def adopt_existing_split(
    dataset: Dataset,
    choice: str,
    group_by: str | None,
    seen: np.ndarray | None,
    labels_corrected: bool,
    unpartitioned_seed: int | None = None,
) -> Manifest:
    """Return the predefined split or a file's, with its groups and leaks, and with train-only images moved to train.

    With `unpartitioned_seed`, merged data that has no predefined partitions is split between train and val.
    """
    split, partitions = _load_existing_split(dataset, choice)
    known_groups = []
    if group_by != "none" and (split.groups or split.group_by or split.near_duplicates):
        known_groups = recover_groups(split, dataset)
    all_indices = [index for indices in partitions.values() for index in indices]
    use_counts = np.bincount(all_indices, minlength=len(dataset))
    if use_counts.max() > 1:
        raise UserError(
            f"--split {choice} lists {dataset.files[use_counts.argmax()]} twice. Keep each image in one partition."
        )
    group_rule = group_by or ("none" if split.group_by == "none" else None)
    thumbnails = None if group_rule == "none" else load_thumbnails(dataset)
    groups = find_groups(dataset, group_rule, known_groups=known_groups, thumbnails=thumbnails)
    notes = split.notes + groups.notes
    unused_files = dataset.files[use_counts == 0]
    if len(unused_files) > len(split.gaps):
        notes.append(f"{len(unused_files):,} images are in no partition and go unused (first: {unused_files[0]})")

    labels_corrected = labels_corrected or split.labels_corrected
    is_model_labeled = find_uncorrected_images(dataset, labels_corrected)
    is_seen = np.zeros(len(dataset), bool) if seen is None else np.isin(groups.ids, groups.ids[seen])
    exclusions = [("val", is_seen, SEEN_REASON)]
    exclusions += [(name, is_model_labeled, MODEL_LABELED_REASON) for name in partitions if name != "train"]
    for name, mask, reason in exclusions:
        indices = partitions.get(name, np.zeros(0, int))
        moved_indices = indices[mask[indices]]
        if len(moved_indices):
            partitions = _move_images(partitions, moved_indices, "train")
            notes.append(f"{len(moved_indices):,} images were moved from {name} to train: {reason}")
            split = structs.replace(split, objective=None, lower_bound=None, optimal=False)

    gaps = split.gaps
    if unpartitioned_seed is not None and dataset.unpartitioned_files:
        train_only_masks = {SEEN_REASON: is_seen, MODEL_LABELED_REASON: is_model_labeled}
        videos = [] if thumbnails is None or group_rule else find_videos(dataset, thumbnails)
        partitions, gaps, extension_notes = _split_unpartitioned_images(
            dataset, partitions, groups.ids, videos, train_only_masks, unpartitioned_seed
        )
        notes += extension_notes
    updated = Manifest.from_indices(dataset, partitions, groups.ids)
    return structs.replace(
        split,
        partitions=updated.partitions,
        files=updated.files,
        groups=updated.groups,
        group_by=group_by or split.group_by,
        labels_corrected=labels_corrected,
        notes=list(dict.fromkeys(notes + describe_missing_classes(dataset, partitions))),
        leaks=describe_leaks(dataset, partitions, groups.ids),
        gaps=gaps,
    )


def _load_existing_split(dataset: Dataset, choice: str) -> tuple[Manifest, PartitionIndices]:
    """Return the manifest and partitions for `choice`: "official", a split.json, or a directory that contains one."""
    if choice == "official":
        if not dataset.partitions:
            raise UserError(
                f"--split official needs predefined partitions, but {dataset.root} has none. Pass --split milp."
            )
        return Manifest(method="official", partitions={}), dataset.partitions
    path = locate_split_file(Path(choice))
    if not path.is_file():
        raise UserError(
            f"--split takes {', '.join(splits.METHODS)}, official or a split.json, but {path} is not a file."
        )
    split = Manifest.read(path)
    return split, split.resolve(dataset)


def _move_images(partitions: PartitionIndices, image_indices: np.ndarray, target: str | None) -> PartitionIndices:
    """Return the partitions with `image_indices` in `target`, or in none. Empty partitions are dropped."""
    updated = {name: indices[~np.isin(indices, image_indices)] for name, indices in partitions.items()}
    if target:
        updated[target] = np.union1d(updated.get(target, image_indices[:0]), image_indices)
    return {name: indices for name, indices in updated.items() if len(indices)}


def _split_unpartitioned_images(
    dataset: Dataset,
    partitions: PartitionIndices,
    group_ids: np.ndarray,
    videos: list[Video],
    train_only_masks: dict[str, np.ndarray],
    seed: int,
) -> _ExtendedSplit:
    """Move VALIDATION_FRACTION of the images that merging put in train to val, with every class that val lacks."""
    is_candidate = np.array([file in dataset.unpartitioned_files for file in dataset.files.tolist()])
    if is_candidate[dataset.partitions["train"]].all():  # the other data is only val or test, so this is meant as train
        return _ExtendedSplit(partitions, [], [])
    is_candidate &= np.isin(np.arange(len(dataset)), partitions.get("train", []))
    ratios = {"train": 1 - VALIDATION_FRACTION, "val": VALIDATION_FRACTION}
    train_index, val_index, excluded_index = range(3)
    assignment = np.where(is_candidate, FREE, excluded_index)
    assignment[is_candidate & np.isin(group_ids, group_ids[~is_candidate])] = train_index
    notes = pin_to_train(assignment, train_index, group_ids, train_only_masks)
    if FREE not in assignment or len(np.unique(group_ids[is_candidate])) < len(ratios):
        return _ExtendedSplit(partitions, [], notes)

    counts = dataset.build_count_matrix()
    is_missing_from_val = counts[partitions.get("val", np.zeros(0, int))].sum(axis=0) == 0
    has_several_images = (counts > 0).sum(axis=0) > 1  # the only image of a class is more useful in train
    settings = {"cover": (is_missing_from_val & has_several_images).tolist(), "effort": TRAINING_SPLIT_EFFORT}
    videos = prepare_videos(dataset, videos, assignment, ratios)
    assign_free_images(dataset, assignment, ratios, "milp", seed, assign_block_ids(videos, group_ids), settings)
    is_gap = find_gaps(videos, assignment)
    val_indices = np.flatnonzero(assignment == val_index)
    notes.append(
        f"{is_candidate.sum():,} merged images had no predefined partition: {len(val_indices):,} were assigned to val"
    )
    partitions = _move_images(partitions, val_indices, "val")
    partitions = _move_images(partitions, np.flatnonzero(is_gap), None)
    return _ExtendedSplit(
        partitions, select_image_keys(dataset, is_gap), notes + describe_videos(dataset, videos, is_gap)
    )
