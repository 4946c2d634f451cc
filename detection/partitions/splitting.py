"""The choice of a run's split, and the creation of a new one."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from msgspec import structs

import splits
from detection.data.dataset import Dataset, PartitionIndices
from detection.data.download import get_benchmark_name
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
from detection.partitions.existing_split import adopt_existing_split
from detection.partitions.groups import compute_group_ids, describe_leaks, find_groups, find_leaks
from detection.partitions.manifest import Manifest
from detection.partitions.thumbnails import load_thumbnails
from detection.partitions.videos import assign_block_ids, describe_videos, find_gaps, find_videos
from detection.utils.errors import UserError
from splits.inputs import FREE

COCO_VALIDATION_IMAGE_COUNT = 5000  # the size of val2017; a fifth of train2017 would only cost training data
PREDEFINED_SPLIT_NOTE = (
    "this is the dataset's predefined split, which may keep videos or patients apart; "
    "pass --split milp for a class-balanced one"
)
SIZE_DEVIATION_NOTE = "the partition sizes differ from the ratios by over 2%"


def choose_split(
    dataset: Dataset,
    choice: str | None,
    seed: int,
    *,
    group_by: str | None = None,
    seen: np.ndarray | None = None,
    labels_corrected: bool = False,
) -> Manifest:
    """Return the split for the --split value `choice`. The default is a usable predefined split, or else "milp".

    No image of the mask `seen` is in val. Model-labelled images are only in train, unless `labels_corrected`.
    """
    options: dict[str, Any] = {"group_by": group_by, "seen": seen, "labels_corrected": labels_corrected}
    if choice is None and {"train", "val"} <= dataset.partitions.keys() and get_benchmark_name(dataset.root) is None:
        split = adopt_existing_split(dataset, "official", unpartitioned_seed=seed, **options)
        partitions = split.resolve(dataset)
        is_leak, _ = find_leaks(partitions, compute_group_ids(split.find_stored_groups(dataset), len(dataset)))
        if {"train", "val"} <= partitions.keys() and not is_leak[partitions["train"]].all():
            return structs.replace(split, notes=[*split.notes, PREDEFINED_SPLIT_NOTE])
    choice = choice or "milp"
    if choice in splits.METHODS:
        return make_split(dataset, get_default_ratios(dataset), choice, seed, effort=TRAINING_SPLIT_EFFORT, **options)
    return adopt_existing_split(dataset, choice, **options)


def make_split(
    dataset: Dataset,
    ratios: dict[str, float],
    method: str,
    seed: int,
    *,
    keep_test: bool = True,
    fixed_partitions: PartitionIndices | None = None,
    group_by: str | None = None,
    near_duplicates: bool = False,
    seen: np.ndarray | None = None,
    labels_corrected: bool = False,
    leave_gaps: bool = True,
    known_groups: Sequence[list[int]] = (),
    **settings: Any,
) -> Manifest:
    """Split `dataset` into partitions of `ratios` with the `splits` method `method`.

    Args:
        keep_test: Hold out the predefined test partition, unless `ratios` has a "test" of its own.
        fixed_partitions: Images that stay in their partition.
        group_by: A --group-by rule. Without one, videos or contiguous blocks of their frames are kept together.
        seen: A mask of the images that the starting weights were trained on. Their groups are assigned to train.
        labels_corrected: Allow model-labelled images outside train.
        leave_gaps: Leave out the video frames between blocks of different partitions.
        known_groups: Further groups, as lists of image indices.
        settings: Arguments of `splits.stratify`, with `gamma` as a dict by class name.
    """
    fixed_partitions = fixed_partitions or {}
    thumbnails = None if group_by == "none" else load_thumbnails(dataset)
    groups = find_groups(dataset, group_by, near_duplicates, known_groups=known_groups, thumbnails=thumbnails)
    predefined_leaks = describe_leaks(dataset, dataset.partitions, groups.ids)
    notes = groups.notes + [f"in the predefined split, {leak}" for leak in predefined_leaks]
    partition_names = list(dict.fromkeys([*ratios, *fixed_partitions, "train", "test"]))
    train_index = partition_names.index("train")
    test_index = partition_names.index("test")

    assignment = np.full(len(dataset), FREE)
    test_images = get_predefined_test_indices(dataset)
    if len(test_images) and keep_test and "test" not in ratios:
        assignment[test_images] = test_index
        notes.append(f"the {len(test_images):,} predefined test images stay in test; the ratios apply to the rest")
    elif len(test_images):
        notes.append(f"the {len(test_images):,} predefined test images were pooled with the rest and split again")
    is_fixed = np.zeros(len(dataset), bool)
    for name, image_indices in fixed_partitions.items():
        assignment[image_indices] = partition_names.index(name)
        is_fixed[image_indices] = True
    is_model_labeled = find_uncorrected_images(dataset, labels_corrected)
    assignment[is_model_labeled] = FREE
    # Copies of test images must not influence model selection in val. In train, a run excludes them as leaks.
    if "train" in ratios and "test" not in ratios:
        is_in_test_group = np.isin(groups.ids, groups.ids[assignment == test_index])
        assignment[is_in_test_group & (assignment == FREE) & ~is_model_labeled] = train_index
    train_only_masks = {MODEL_LABELED_REASON: is_model_labeled}
    if seen is not None:
        train_only_masks[SEEN_REASON] = seen
    pinned_notes = pin_to_train(assignment, train_index, groups.ids, train_only_masks)
    if pinned_notes and not fixed_partitions and FREE not in assignment:
        raise _make_no_validation_images_error(dataset, is_model_labeled, seen)

    videos = [] if thumbnails is None or group_by else find_videos(dataset, thumbnails)
    videos = prepare_videos(dataset, videos, assignment, ratios)
    block_ids = assign_block_ids(videos, groups.ids)
    try:
        result = assign_free_images(dataset, assignment, ratios, method, seed, block_ids, settings)
    except splits.SplitError as error:
        hint = f" ({'; '.join(groups.notes)}; pass --group-by none to ignore groups)" if "groups" in str(error) else ""
        raise UserError(f"Cannot split {dataset.root}: {error}{hint}.") from error

    priorities = np.where(assignment == train_index, 0, 1 + assignment)
    is_gap = find_gaps(videos if leave_gaps else [], priorities) & ~is_fixed
    assignment[is_gap] = FREE
    notes += pinned_notes + describe_videos(dataset, videos, is_gap)
    if not result.ratios_hold:
        if settings.keys() & {"lambda_card", "lambda_cls"}:
            notes.append(f"{SIZE_DEVIATION_NOTE}, which --lambda-card and --lambda-cls allow")
        else:
            notes.append(f"{SIZE_DEVIATION_NOTE}: the groups and other constraints allow no closer sizes")
    partitions = {
        name: np.flatnonzero(assignment == index) for index, name in enumerate(partition_names) if index in assignment
    }
    return Manifest.from_indices(
        dataset,
        partitions,
        groups.ids,
        method=method,
        seed=seed,
        ratios=ratios,
        group_by=group_by,
        near_duplicates=near_duplicates,
        labels_corrected=labels_corrected,
        settings=settings,
        objective=result.objective,
        lower_bound=result.lower_bound,
        optimal=result.optimal,
        timed_out=result.timed_out,
        notes=notes + describe_missing_classes(dataset, partitions),
        leaks=describe_leaks(dataset, partitions, groups.ids),
        gaps=select_image_keys(dataset, is_gap),
    )


def get_default_ratios(dataset: Dataset) -> dict[str, float]:
    val_fraction = VALIDATION_FRACTION
    if get_benchmark_name(dataset.root) == "COCO2017":
        image_count = len(dataset) - len(get_predefined_test_indices(dataset))
        val_fraction = min(val_fraction, COCO_VALIDATION_IMAGE_COUNT / max(1, image_count))
    return {"train": 1 - val_fraction, "val": val_fraction}


def make_fold_ratios(fold_count: int) -> dict[str, float]:
    return {f"fold{index}": 1 / fold_count for index in range(fold_count)}


def add_test_ratio(ratios: dict[str, float], test_fraction: float) -> dict[str, float]:
    """Return `ratios`, scaled down to make room for a test partition of `test_fraction`."""
    return {name: ratio * (1 - test_fraction) for name, ratio in ratios.items()} | {"test": test_fraction}


def get_predefined_test_indices(dataset: Dataset) -> np.ndarray:
    """Return the images of the dataset's own test partition, which for COCO2017 is val2017."""
    benchmark_name = get_benchmark_name(dataset.root)
    name = "val" if benchmark_name == "COCO2017" and "test" not in dataset.partitions else "test"
    test_indices = dataset.partitions.get(name, np.zeros(0, int))
    # If all images are "test", as in a single file named blood_test.json, nothing is being held out.
    if len(test_indices) == len(dataset) and not benchmark_name:
        return test_indices[:0]
    return test_indices


def _make_no_validation_images_error(
    dataset: Dataset, is_model_labeled: np.ndarray, seen: np.ndarray | None
) -> UserError:
    if is_model_labeled.any():
        other_reason = " or was used to train the starting weights" if seen is not None and seen.any() else ""
        return UserError(
            f"No image of {dataset.root} can be used for validation: each is model-labelled{other_reason} "
            f"(first: {dataset.get_label_file(int(is_model_labeled.argmax()))}). "
            "Pass --labels-corrected if a person has checked these labels, or add images that a person labeled."
        )
    return UserError(
        f"The starting weights were trained on every image of {dataset.root} that could be used for validation. "
        "Add images that they were not trained on, such as their own run's validation images."
    )
