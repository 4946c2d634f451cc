"""Open the DATA argument of a command, and log what it contains."""

from collections.abc import Sequence
from os import PathLike, fspath
from pathlib import Path

from detection.config.options import TaskName
from detection.config.recipes import format_flag, validate_options
from detection.data import Dataset, read_dataset
from detection.data.classes import ClassMap, remap_classes, validate_class_map
from detection.data.dataset import log_issues, summarize_notes
from detection.data.download import resolve_data_path
from detection.data.formats.class_directories import read_class_directories
from detection.data.images import ExifMode
from detection.data.merging import merge_datasets
from detection.utils.errors import UserError, format_count
from detection.utils.log import log

DataPaths = str | PathLike[str] | Sequence[str | PathLike[str]]
OBJECT_NOUNS = {"box": "boxes", "obb": "oriented boxes", "mask": "masks"}


def list_data_paths(data: DataPaths) -> list[str]:
    """Return `data`, which is one path or several, as a list of strings."""
    paths = [data] if isinstance(data, str | PathLike) else data
    return [fspath(path) for path in paths]


def open_dataset(
    data: DataPaths,
    *,
    format: str | None = None,
    exif: ExifMode | None = None,
    map_classes: ClassMap | None = None,
    counts_only: bool = False,
    task: TaskName = "box",
) -> Dataset:
    """Read one dataset, or merge several by class name, and log the counts, issues and notes.

    `counts_only` is for splitting, which needs only class counts. It also accepts YOLO labels without their images,
    and one directory of images per class.
    """
    paths = list_data_paths(data)
    datasets = []
    for path in map(resolve_data_path, paths):
        dataset = _read_path(path, format, exif, task, allow_class_directories=counts_only and len(paths) == 1)
        datasets.append(dataset)
        sources = "".join(f", {source.relative_to(dataset.root)}" for source in dataset.sources[:3])
        log.info(f"Data: {dataset.format.upper()} format in {dataset.root}{sources}: {_describe_counts(dataset)}")
        if dataset.has_normalized_boxes() and not counts_only:
            raise UserError(
                f"{path} has YOLO labels but no images, whose sizes are needed to convert the normalized boxes to "
                "pixels. Add the images."
            )
    dataset = merge_datasets(datasets)
    if len(datasets) > 1:
        log.info(f"Merged by class name: {_describe_counts(dataset)}")
    log_issues(dataset)
    for line in summarize_notes(dataset.notes):
        log.info(f"  Note: {line}")
    return apply_class_map(dataset, map_classes)


def apply_class_map(dataset: Dataset, map_classes: ClassMap | None) -> Dataset:
    """Apply --map-classes. Raise UserError if it names a class that `dataset` lacks."""
    pairs = validate_options({"map_classes": map_classes}, "options")["map_classes"]
    if not pairs:
        return dataset
    validate_class_map(pairs, dataset.class_names)
    dataset = remap_classes(dataset, pairs)
    log.info(f"With {format_flag('map_classes', pairs)}: {_describe_counts(dataset)}")
    return dataset


def _read_path(
    path: Path, format: str | None, exif: ExifMode | None, task: TaskName, allow_class_directories: bool
) -> Dataset:
    """Read the annotations at `path`, falling back to one directory of images per class if that is allowed."""
    try:
        return read_dataset(path, format, exif, task)
    except UserError:
        dataset = read_class_directories(path) if allow_class_directories else None
        if not dataset:
            raise
        return dataset


def _describe_counts(dataset: Dataset) -> str:
    partitions = ", ".join(f"{name} {len(indices):,}" for name, indices in dataset.partitions.items())
    box_count = dataset.count_boxes_per_class().sum()
    noun = OBJECT_NOUNS[dataset.boxes.task]
    classes = format_count(len(dataset.class_names), "class")
    return f"{len(dataset):,} images ({partitions or 'no partitions'}), {box_count:,} {noun}, {classes}"
