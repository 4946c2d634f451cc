"""Run the discovery steps on a DATA argument, read the resulting sources into a dataset, and validate it."""

import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import get_args

import numpy as np

from detection.config.options import TaskName
from detection.data.checks import drop_invalid_boxes, require_valid_names
from detection.data.dataset import Dataset, DatasetIssue, concatenate_datasets, summarize_issues
from detection.data.discovery.file_index import FileIndex, get_stem
from detection.data.discovery.format_selection import select_format
from detection.data.discovery.predefined_splits import (
    drop_unlabeled_test_partition,
    remove_split_overlap,
    require_known_partitions,
)
from detection.data.discovery.sources import Layout, UnknownLayoutError
from detection.data.discovery.sources_file import is_sources_file, read_sources_file, suggest_sources_file
from detection.data.formats import FORMATS, AnnotationFormat, csv_table, parse_format, voc
from detection.data.formats.records import UNPAIRED_LABEL_KIND
from detection.data.formats.tool_formats import TOOL_FORMATS
from detection.data.images import ExifMode
from detection.data.issue_actions import BACKGROUND_ACTION, REJECTED_ACTION, SKIPPED_ACTION
from detection.data.merging import concatenate_and_sort_classes
from detection.utils.errors import UserError

MAX_LISTED_PARSE_ERRORS = 20
LABEL_STUDIO_PREFIX = re.compile("^[0-9a-f]{8}[-_]+")  # added to the name of each uploaded file


class AnnotationParseError(UserError):
    """Some annotation files cannot be parsed. `dataset` holds the other files, and an issue for each of these."""

    dataset: Dataset


def read_dataset(
    path: Path | str, format: str | None = None, exif: ExifMode | None = None, task: TaskName = "box"
) -> Dataset:
    """Read a directory, an annotation file or a sources.yaml. `format` chooses among several in one directory.

    With the `task` "obb" or "mask", every object also gets its oriented box or its mask.
    """
    path = Path(path)
    if not path.is_dir() and not path.is_file():
        reason = "is not a regular file" if path.exists() else "does not exist"
        raise UserError(f"{path} {reason}. Pass a directory, an annotation file, VOC2007, VOC2012 or COCO2017.")
    pixel_origin = None
    if format:
        format, pixel_origin = parse_format(format)
    options = ("format", format, FORMATS), ("exif", exif, get_args(ExifMode)), ("task", task, get_args(TaskName))
    for option, value, choices in options:
        if value and value not in choices:
            raise UserError(f"--{option} {value!r} is not valid. Pass one of {', '.join(choices)}.")

    if is_sources_file(path):
        file_index, layouts = read_sources_file(path)
        dataset = _read_layouts(file_index, layouts, exif, task)
    else:
        file_index, format, annotation_files = select_format(path, format)
        annotation_format = FORMATS[format]
        try:
            if format == "voc":  # VOC has separate partition lists for its images with masks
                layout = voc.detect_layout(file_index, annotation_files, task)
            else:
                layout = annotation_format.detect_layout(file_index, annotation_files)
            layout.pixel_origin = pixel_origin
            dataset = _read_layouts(file_index, [(annotation_format, layout)], exif, task)
            require_known_partitions(file_index, dataset, annotation_format.HAS_FILE_PER_IMAGE)
        except UnknownLayoutError as error:
            raise UserError(f"{error}\n{suggest_sources_file(file_index, format)}") from error

    inputs = [str(path)]
    if not path.is_dir():
        inputs += [str(file_index.root / file) for file in sorted(file_index.input_files)]
    return replace(dataset, exif=exif, inputs=tuple(inputs))


def _read_layouts(
    file_index: FileIndex, layouts: list[tuple[AnnotationFormat, Layout]], exif: ExifMode | None, task: TaskName
) -> Dataset:
    """Read and concatenate `layouts`. Raise if an annotation file cannot be parsed, or if no image is annotated."""
    parts = [_read_layout(file_index, format, replace(layout, exif=exif, task=task)) for format, layout in layouts]
    dataset = concatenate_datasets(parts) if len(parts) > 1 else parts[0]
    dataset = drop_unlabeled_test_partition(remove_split_overlap(dataset))
    dataset = concatenate_and_sort_classes([dataset])  # also merges spellings of one class
    dataset = dataset.add_issues(
        DatasetIssue("pipe, device or dead link", file, SKIPPED_ACTION) for file in file_index.irregular_files
    )
    parse_errors = [issue.detail for issue in dataset.issues if issue.action == REJECTED_ACTION]
    if parse_errors:
        lines = parse_errors[:MAX_LISTED_PARSE_ERRORS]
        if len(parse_errors) > 1:
            lines.insert(
                0,
                f"{len(parse_errors):,} annotation files cannot be read; `stratadet check --json FILE` lists them all.",
            )
        error = AnnotationParseError("\n".join(lines))
        error.dataset = dataset
        raise error
    if not len(dataset):
        causes = "".join(f" {line}." for line in summarize_issues(dataset.issues))
        raise UnknownLayoutError(
            f"{file_index.root} contains no annotated images.{causes} Pass the directory that contains both the images "
            "and the annotations, and name each label file after its image."
        )
    return dataset


def _read_layout(file_index: FileIndex, format: AnnotationFormat, layout: Layout) -> Dataset:
    """Read one layout, and validate its names, background images and boxes."""
    dataset = format.read(file_index, layout)
    require_valid_names(dataset)
    if format is TOOL_FORMATS["csv"]:
        annotation_files = [source.annotations for source in layout.sources]
        dataset = dataset.add_notes(csv_table.list_unread_columns(file_index, annotation_files))
    dataset = replace(dataset, issues=(*layout.issues, *dataset.issues))
    dataset = _drop_false_background(file_index, dataset).add_notes(layout.notes)
    if layout.covers_all_images:
        known_files = {*dataset.files.tolist(), *(issue.file for issue in dataset.issues)}
        known_files.update(note.file for note in layout.notes)
        known_files.update(pair.image for source in layout.sources for pair in source.pairs)
        kind = "image with no label file" if format.HAS_FILE_PER_IMAGE else "image in no annotation file"
        unlabeled_images = sorted(set(file_index.images) - known_files)
        dataset = dataset.add_issues(DatasetIssue(kind, image, SKIPPED_ACTION) for image in unlabeled_images)
    return drop_invalid_boxes(dataset)


def _drop_false_background(file_index: FileIndex, dataset: Dataset) -> Dataset:
    """Skip each background image that has labels in another format, or in an unreadable or misnamed file."""
    background_images = {issue.file for issue in dataset.issues if issue.action == BACKGROUND_ACTION}
    if not background_images:
        return dataset
    unpaired_files = [issue.file for issue in dataset.issues if issue.kind == UNPAIRED_LABEL_KIND]
    label_stems = {get_stem(file) for file in file_index.get_files(".xml", ".json") + file_index.irregular_files}
    label_stems |= {LABEL_STUDIO_PREFIX.sub("", get_stem(file)) for file in unpaired_files}
    labeled_images = {image for image in background_images if get_stem(image) in label_stems}
    for name, format in FORMATS.items():
        with suppress(UserError):
            annotation_files = format.find_files(file_index) if name != dataset.format else []
            if annotation_files:
                other = format.read(file_index, format.detect_layout(file_index, annotation_files))
                labeled_images |= background_images.intersection(other.files[other.boxes.counts_per_image > 0].tolist())

    kind = "image whose labels are in another format, unreadable or misnamed"
    issues = tuple(
        DatasetIssue(kind, issue.file, SKIPPED_ACTION) if issue.file in labeled_images else issue
        for issue in dataset.issues
    )
    return replace(dataset.filter_images(~np.isin(dataset.files, list(labeled_images))), issues=issues)
