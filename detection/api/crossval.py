"""Cross-validation: from a dataset path to a finished search."""

from collections.abc import Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Any

import splits
from detection.api.data import DataPaths, list_data_paths
from detection.api.train import open_training_dataset
from detection.config import validate_options
from detection.config.recipes import Recipe
from detection.data import Dataset
from detection.metrics.scoring import MetricsDict
from detection.partitions.manifest import Manifest
from detection.partitions.partitions import Partitions
from detection.partitions.splitting import (
    VALIDATION_FRACTION,
    add_test_ratio,
    get_predefined_test_indices,
    make_fold_ratios,
    make_split,
)
from detection.training.interruptions import StopRequest, translate_runtime_errors
from detection.utils.errors import UserError
from detection.utils.outputs import check_outputs

if TYPE_CHECKING:
    from detection.training.configuration import ConfigRequest

# These determine the folds or how candidates are compared, so the grid cannot vary them.
SEARCH_WIDE_OPTIONS = (
    *("split", "group_by", "labels_corrected", "exif", "map_classes"),
    *("init", "task", "best_metric", "threshold"),
)


def crossval(
    data: DataPaths,
    out: Path,
    config: Recipe = None,
    *,
    folds: int = 5,
    grid: Mapping[str, Sequence[Any]] | None = None,
    test_share: float = 0.2,
    array_task: int | None = None,
    format: str | None = None,
    stop: StopRequest | None = None,
    **options: Any,
) -> MetricsDict | None:
    """Start or resume the search in `out`, and return its summary. With `array_task`, only train that run."""
    from detection.training.configuration import resolve_config
    from detection.training.crossval import CrossValidation, build_search_request

    candidates = _expand_grid(grid or {})
    request = build_search_request(out, config, options)
    for candidate in candidates:
        resolve_config(request.override_flags(candidate))  # rejects an invalid candidate before any is trained
    check_outputs(list_data_paths(data), directory=out)
    dataset = open_training_dataset(data, format, request.config)
    ratios = _compute_split_ratios(dataset, folds, test_share)
    partitions = Partitions.from_dataset(dataset, load_or_create_folds(dataset, request, out, ratios))
    for name in (*partitions.folds, "test"):
        partitions[name]  # raises UserError if the partition has no usable image
    search = CrossValidation(partitions, request, candidates, out, stop or StopRequest())
    with translate_runtime_errors():
        if array_task is None:
            return search.run_search()
        last_task = len(search.tasks) - 1
        if not 0 <= array_task <= last_task:
            raise UserError(f"--task {array_task} is out of range: this search has the tasks 0 to {last_task}.")
        search.run_task(*search.tasks[array_task])
    return None


def load_or_create_folds(
    dataset: Dataset, request: ConfigRequest, output_directory: Path, ratios: dict[str, float], is_review: bool = False
) -> Manifest:
    """Return the folds that are stored in `output_directory`, creating them first if there are none.

    With `is_review`, the folds contain every image, including those of a predefined test partition.
    """
    config = request.config
    method = config.split or "milp"
    split_path = output_directory / "split.json"
    if method not in splits.METHODS:
        raise UserError(f"--split {method} cannot create folds. Choose from {', '.join(splits.METHODS)}.")
    # split.json is checked last, since another array task may be writing it right now.
    if any(output_directory.glob("[!.]*")) and not split_path.exists():
        raise UserError(
            f"{output_directory} is not empty, and cross-validation never overwrites files. Pass another --out."
        )
    if not split_path.exists():
        init_images = request.init_training_images
        split = make_split(
            dataset,
            ratios,
            method,
            config.seed,
            keep_test=not is_review,
            group_by=config.group_by,
            seen=init_images.match_images(dataset, config.group_by) if init_images else None,
            labels_corrected=is_review or config.labels_corrected,
            leave_gaps=not is_review,
        )
        if not split_path.exists():  # if array tasks start together, the first one's split is used
            split.write(split_path)
    stored = Manifest.read(split_path)
    stored_image_count = sum(map(len, stored.partitions.values())) + len(stored.gaps)
    stored_settings = (stored.ratios, stored.method, stored.seed, stored.group_by, stored_image_count)
    if stored_settings != (ratios, method, config.seed, config.group_by, len(dataset)):
        raise UserError(
            f"{output_directory} contains a cross-validation with other folds: the dataset, --folds, --test-share, "
            "--split, --seed or --group-by has changed. Pass the original values, or another --out."
        )
    return stored


def _expand_grid(grid: Mapping[str, Sequence[Any]]) -> list[dict[str, Any]]:
    """Return every combination of the grid's values, validated and without duplicates."""
    values_by_option: dict[str, list[Any]] = {}
    for key, raw_values in grid.items():
        for raw_value in raw_values:
            ((name, value),) = validate_options({key: raw_value}, "--grid").items()
            if name in SEARCH_WIDE_OPTIONS:
                raise UserError(f"--grid cannot vary {name}, which all candidates share. Pass it as a flag.")
            values_by_option.setdefault(name, []).append(value)
    unique_values = [dict.fromkeys(values) for values in values_by_option.values()]
    return [dict(zip(values_by_option, combination, strict=True)) for combination in product(*unique_values)]


def _compute_split_ratios(dataset: Dataset, fold_count: int, test_fraction: float) -> dict[str, float]:
    """Return each partition's fraction of the images. A test partition is added unless the dataset predefines one."""
    if not 1 <= fold_count <= len(dataset):
        raise UserError(f"--folds is {fold_count}, but must be from 1 to the number of images, {len(dataset):,}.")
    if not 0 < test_fraction < 1:
        raise UserError(f"--test-share is {test_fraction:g}, but must be greater than 0 and less than 1.")
    if fold_count > 1:
        ratios = make_fold_ratios(fold_count)
    else:
        ratios = {"train": 1 - VALIDATION_FRACTION, "fold0": VALIDATION_FRACTION}
    return ratios if len(get_predefined_test_indices(dataset)) else add_test_ratio(ratios, test_fraction)
