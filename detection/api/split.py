"""Splitting a dataset into class-balanced partitions."""

import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from os import fspath
from pathlib import Path
from typing import Any

import splits
from detection.api.data import DataPaths, apply_class_map, list_data_paths, open_dataset
from detection.data import Dataset
from detection.data.classes import ClassMap
from detection.data.dataset import PartitionIndices
from detection.data.formats.partition_writers import write_partitions
from detection.data.images import ExifMode
from detection.partitions.groups import compute_group_ids, find_leaks
from detection.partitions.manifest import Manifest, locate_split_file
from detection.partitions.splitting import (
    add_test_ratio,
    get_default_ratios,
    get_predefined_test_indices,
    make_fold_ratios,
    make_split,
)
from detection.reporting.balance import BalanceReport
from detection.utils.errors import UserError, suggest_closest
from detection.utils.log import log
from detection.utils.outputs import StrPath, check_outputs, stage_directory

PARTITION_NAME = re.compile(r"\w[\w.-]{,50}")


@dataclass(frozen=True)
class Split:
    """The result of `detection.split`.

    Attributes:
        root: The dataset's directory.
        partitions: Each partition's image files, relative to `root`.
        manifest: The content of split.json: the image ids, `objective`, `lower_bound`, `optimal`, `notes` and `leaks`.
        balance: Each partition's class counts, and their distances from the whole dataset's distribution.
        format: The annotation format in which the data was read, and in which the partitions are written.
        written: A line for each file in `out`.
    """

    root: Path
    partitions: dict[str, list[str]] = field(repr=False)
    manifest: Manifest = field(repr=False)
    balance: BalanceReport = field(repr=False)
    format: str
    written: list[str]


def split(
    data: DataPaths,
    out: StrPath | None = None,
    *,
    ratios: Sequence[float] | Mapping[str, float] | None = None,
    folds: int | None = None,
    grow: StrPath | None = None,
    test_share: float | None = None,
    method: str = "milp",
    seed: int = 0,
    group_by: StrPath | None = None,
    near_duplicates: bool = False,
    labels_corrected: bool = False,
    cover: bool = False,
    lambda_card: float | None = None,
    lambda_cls: float | None = None,
    gamma: float | Mapping[str, float] | None = None,
    time_limit: float | None = None,
    format: str | None = None,
    exif: ExifMode | None = None,
    map_classes: ClassMap | None = None,
) -> Split:
    """Split a dataset so that every partition has the same class distribution, and no group spans two partitions.

    Args:
        data: A directory or an annotation file, or a list of them, which are merged by class name.
        out: A new or empty directory for split.json, balance.png and the partitions in the dataset's own format.
            Without it, nothing is written.
        ratios: The fractions of train, val and test, or of any partitions by name. The default is 0.8 and 0.2. A
            predefined test partition is kept, unless test is given a fraction.
        folds: Make this many equal folds, instead of `ratios`.
        grow: An earlier split.json to extend, instead of `ratios`. Its images stay, and new ones restore the balance.
        test_share: Hold out a new test partition of this fraction; 0 for none.
        method: "milp" (the optimizer), or one of the baselines "greedy" and "random".
        seed: The random seed, which selects one of the many equally good splits.
        group_by: Keep images together by a regular expression on their names, a table with the columns image and
            group, or "field:NAME" for a COCO image field. "none" may separate even identical files.
        near_duplicates: Keep visually similar images together. Re-encoded and resized copies always are.
        labels_corrected: A person has checked the files that are marked as model-labelled, so they may be in any
            partition.
        cover: Put every class in every partition, wherever the data allows.
        lambda_card: The weight of size deviations in the objective (1). Unless a lambda is given, each size stays
            within one image or 2% of its target.
        lambda_cls: The weight of class deviations in the objective (10).
        gamma: The weight of every class, or of some by name, where "" stands for the rest. The default is 1 / the
            class's object count.
        time_limit: The maximum search time, in seconds (60).
        format: The annotation format, such as "voc", "coco" or "yolo", if a directory contains more than one.
        exif: "apply" or "ignore": whether the labeling tool applied the images' EXIF orientation.
        map_classes: Classes to merge, rename and drop, such as `{"van": "car", "other": None}`.
            The split is balanced over the resulting classes. The written files keep the original ones.

    Returns:
        A `Split`, with each partition's images, the objective and its lower bound, and the class balance.

    Raises:
        UserError: The data cannot be read or split as requested, or `out` is not empty.

    Example:
        >>> result = detection.split("my-export", "my-split", ratios=[0.7, 0.2, 0.1], group_by="patients.csv")
        >>> len(result.partitions["val"]), result.manifest.optimal
        (200, True)
        >>> run = detection.train("my-export", split="my-split")
    """
    if sum(choice is not None for choice in (ratios, folds, grow)) > 1:
        raise UserError("ratios, folds and grow are mutually exclusive. Pass only one of them.")
    if method not in splits.METHODS:
        raise UserError(f"The split method {method!r} is unknown. Choose from {', '.join(splits.METHODS)}.")
    check_outputs(list_data_paths(data), new_directory=out)
    unmapped_dataset = open_dataset(data, format=format, exif=exif, counts_only=True)
    dataset = apply_class_map(unmapped_dataset, map_classes)
    # Only explicit options are passed on, so that --grow can inherit the others.
    options: dict[str, Any] = {
        "group_by": group_by and fspath(group_by),
        "near_duplicates": near_duplicates or None,
        "labels_corrected": labels_corrected or None,
        "cover": cover or None,
        "lambda_card": lambda_card,
        "lambda_cls": lambda_cls,
        "gamma": None if gamma is None else _resolve_class_weights(gamma, dataset),
        "time_limit": time_limit and min(time_limit, sys.float_info.max),  # split.json cannot store infinity
    }
    options = {name: value for name, value in options.items() if value is not None}
    if grow is None:
        options |= {"ratios": _resolve_ratios(dataset, ratios, folds, test_share), "keep_test": test_share is None}
    elif test_share is None:
        options = _load_grow_options(dataset, Path(grow), options.get("group_by")) | options
    else:
        raise UserError(
            f"--test-share {test_share} conflicts with --grow, which keeps the partitions. Remove --test-share."
        )
    for name in options["ratios"].keys() | options.get("fixed_partitions", {}).keys():
        if not PARTITION_NAME.fullmatch(name) or name == "all":
            raise UserError(f"{name!r} is not a valid partition name. Use letters, digits, _ and -, and not 'all'.")

    manifest = make_split(dataset, method=method, seed=seed, **options)
    partitions = manifest.resolve(dataset)
    counts = dataset.build_count_matrix()
    balance = BalanceReport(dataset.class_names, {name: counts[partitions[name]] for name in manifest.ratios}, seed)
    written = []
    if out is not None:
        exported_partitions = _exclude_leaks(dataset, manifest, partitions)
        with stage_directory(Path(out)) as directory:
            written = ["split.json", "balance.png", *write_partitions(unmapped_dataset, exported_partitions, directory)]
            balance.save_plot(directory / "balance.png")
            manifest.write(directory / "split.json")
    files = {name: dataset.files[indices].tolist() for name, indices in partitions.items()}
    return Split(dataset.root, files, manifest, balance, dataset.format, written)


def assign_partition_names(entries: Sequence[tuple[str, float]]) -> dict[str, float]:
    """Fill in the empty names of (name, ratio) pairs: train, val and test, or part0, part1... for more than three."""
    default_names = ["train", "val", "test"]
    if len(entries) > len(default_names):
        default_names = [f"part{index}" for index in range(len(entries))]
    names = [name or default for (name, _), default in zip(entries, default_names, strict=False)]
    if len({name.lower() for name in names}) < len(names):
        raise UserError(f"--ratios names a partition twice ({', '.join(names)}). Use a unique name for each.")
    return {name: ratio for name, (_, ratio) in zip(names, entries, strict=True)}


def _resolve_ratios(
    dataset: Dataset,
    ratios: Sequence[float] | Mapping[str, float] | None,
    fold_count: int | None,
    test_fraction: float | None,
) -> dict[str, float]:
    if fold_count is not None:
        if not 2 <= fold_count <= len(dataset):
            raise UserError(f"--folds is {fold_count}. Pass at least 2, and at most the image count, {len(dataset):,}.")
        ratio_by_name = make_fold_ratios(fold_count)
    elif isinstance(ratios, Mapping):
        ratio_by_name = assign_partition_names(list(ratios.items()))
    elif ratios is not None:
        ratio_by_name = assign_partition_names([("", ratio) for ratio in ratios])
    else:
        ratio_by_name = get_default_ratios(dataset)
    if not test_fraction:
        return ratio_by_name
    if not 0 < test_fraction < 1:
        raise UserError(f"--test-share is {test_fraction}. Pass a fraction below 1, or 0 for no test partition.")
    if "test" in ratio_by_name or abs(sum(ratio_by_name.values()) - 1) > 1e-5:
        listed_ratios = " ".join(f"{name}={ratio:g}" for name, ratio in ratio_by_name.items())
        raise UserError(
            f"--test-share {test_fraction} conflicts with --ratios {listed_ratios}. "
            "Pass ratios that sum to 1 and have no test partition, or remove --test-share."
        )
    return add_test_ratio(ratio_by_name, test_fraction)


def _load_grow_options(dataset: Dataset, path: Path, group_by: str | None) -> dict[str, Any]:
    """Return the `make_split` arguments that repeat the split at `path`, with its images fixed."""
    previous = Manifest.read(locate_split_file(path))
    fixed_partitions = previous.find_remaining_images(dataset)
    kept_count = sum(map(len, fixed_partitions.values()))
    if not kept_count:
        raise UserError(f"--grow {path} lists no image of {dataset.root}. Pass a split of this dataset.")
    removed_count = sum(map(len, previous.partitions.values())) - kept_count
    log.info(
        f"Growing {path}: {kept_count:,} images stay, {len(dataset) - kept_count:,} are new, "
        f"{removed_count:,} are no longer in the dataset"
    )
    held_out_names = {"test"} if len(get_predefined_test_indices(dataset)) else set()
    sizes = {name: len(keys) for name, keys in previous.partitions.items() if keys and name not in held_out_names}
    return {
        "ratios": previous.ratios or {name: size / sum(sizes.values()) for name, size in sizes.items()},
        "fixed_partitions": fixed_partitions,
        "keep_test": "test" in fixed_partitions,
        "group_by": previous.group_by,
        "near_duplicates": previous.near_duplicates,
        "labels_corrected": previous.labels_corrected,
        "known_groups": [] if group_by == "none" else previous.find_stored_groups(dataset),
    }


def _resolve_class_weights(gamma: float | Mapping[str, float], dataset: Dataset) -> dict[str, float]:
    """Return the explicit weights by class name. The key "" of `gamma` is the default for unnamed classes."""
    weights = gamma if isinstance(gamma, Mapping) else {"": gamma}
    for name in weights:
        if name and name not in dataset.class_names:
            hint = suggest_closest(name, dataset.class_names)
            raise UserError(f"--gamma names {name!r}, which is not a class of {dataset.root}.{hint}")
    defaults = dict.fromkeys(dataset.class_names, weights[""]) if "" in weights else {}
    return defaults | {name: weights[name] for name in dataset.class_names if name in weights}


def _exclude_leaks(dataset: Dataset, manifest: Manifest, partitions: PartitionIndices) -> PartitionIndices:
    """Return `partitions` without leaked images, for other trainers, which do not remove leaks themselves."""
    is_leak, _ = find_leaks(partitions, compute_group_ids(manifest.find_stored_groups(dataset), len(dataset)))
    if is_leak.any():
        log.info(f"The files for other trainers omit {is_leak.sum():,} images that leak into an evaluation partition.")
    return {name: indices[~is_leak[indices]] for name, indices in partitions.items() if not is_leak[indices].all()}
