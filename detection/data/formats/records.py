"""Code that all formats share: per-image records and their conversion to a `Dataset`, issues, and output files."""

import os
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from enum import IntEnum
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from detection.config.options import TaskName
from detection.data.dataset import Dataset, DatasetIssue, DatasetNote, PartitionIndices, SourceId, sanitize_image_sizes
from detection.data.discovery.file_index import FileIndex
from detection.data.discovery.predefined_splits import PARTITION_ORDER
from detection.data.discovery.sources import UnknownLayoutError
from detection.data.formats.outlines import Outline, build_geometry_columns, describe_missing_geometry, has_geometry
from detection.data.formats.shapes import Shape, build_shape_notes
from detection.data.issue_actions import REJECTED_ACTION, SKIPPED_ACTION
from detection.structures.instances import Instances
from detection.utils.errors import UserError, format_count

UNPAIRED_LABEL_KIND = "label file with no image"
BOXLESS_ANNOTATION_KIND = "image with an annotation that gives no box"
INVALID_CHARACTER = re.compile("[\0\ud800-\udfff]")
INVALID_PATH_CHARACTER = re.compile("[\0\ud800-\udc7f\udd00-\udfff]")  # U+DC80 to U+DCFF escape non-UTF-8 bytes

# The class key, the box as xyxy, and a BoxFlag. A plain tuple is faster to create than a named one.
type LabeledBox[ClassKey] = tuple[ClassKey, Sequence[float], int]


class BoxFlag(IntEnum):
    """The flag of a `LabeledBox`. False and True equal NONE and CROWD."""

    NONE = 0
    CROWD = 1
    DIFFICULT = 2
    IGNORE = 3  # a region that covers every class; its class key is not used


class ImageRecord(NamedTuple):
    """One image of a dataset, with its boxes in pixels."""

    id: SourceId
    file: str
    size: Sequence[float]  # width and height; 0 if unknown
    objects: Sequence[LabeledBox[SourceId]]
    partitions: Collection[str | None]
    label_file: str = ""
    shapes: Sequence[Shape] = ()  # one item per annotation that is not a plain box
    outlines: Sequence[Outline] = ()  # one item per object, in pixels; empty with --task box


class OutputFile(NamedTuple):
    """A file that a writer has encoded."""

    path: str  # relative to the output directory
    content: bytes
    remark: str = ""  # printed after the path


def build_dataset(
    file_index: FileIndex,
    format: str,
    records: Sequence[ImageRecord],
    issues: Iterable[DatasetIssue],
    class_names_by_id: Mapping[int, str] = {},
    task: TaskName = "box",
) -> Dataset:
    """Convert `records` to the columns of a dataset.

    With `class_names_by_id`, each object's class key is one of its ids. Otherwise the key is the class name, and the
    classes get ids from 1 in order of appearance.
    """
    notes = [note for record in records for note in build_shape_notes(record.label_file, record.shapes, task)]
    if task != "box":
        geometry_issues, geometry_notes = _check_geometry(file_index.root, format, records, task)
        issues = [*issues, *geometry_issues]
        notes += geometry_notes
    outlines = [outline for record in records for outline in record.outlines]
    objects = [labeled_box for record in records for labeled_box in record.objects]
    used_keys = dict.fromkeys(key for key, _, flag in objects if flag != BoxFlag.IGNORE)
    class_keys: Iterable[SourceId] = class_names_by_id or used_keys
    labels_by_key = {key: label for label, key in enumerate(class_keys)}
    image_indices = np.repeat(np.arange(len(records)), [len(record.objects) for record in records])
    partitions = {name: np.flatnonzero([name in record.partitions for record in records]) for name in PARTITION_ORDER}
    label_files = [f"{file_index.root}/{record.label_file}" if record.label_file else "" for record in records]
    return Dataset(
        root=file_index.root,
        format=format,
        class_names=tuple(class_names_by_id.values() or map(str, labels_by_key)),
        class_ids=tuple(class_names_by_id or range(1, len(labels_by_key) + 1)),
        image_ids=np.array([record.id for record in records], object),
        files=np.array([record.file for record in records], str),
        sizes=sanitize_image_sizes([record.size for record in records]),
        boxes=_build_instances(len(records), image_indices, objects, labels_by_key, outlines, task),
        partitions={name: indices for name, indices in partitions.items() if len(indices)},
        issues=tuple(issues),
        notes=tuple(notes),
        label_files=np.array(label_files, object),
    )


def _check_geometry(
    root: Path, format: str, records: Sequence[ImageRecord], task: TaskName
) -> tuple[list[DatasetIssue], list[DatasetNote]]:
    """Reject each file with an object that lacks the geometry of `task`. Raise UserError if all objects lack it."""
    missing_counts: Counter[str] = Counter()  # by annotation file
    first_images: dict[str, str] = {}
    object_count = 0
    for record in records:
        for (_, _, flag), outline in zip(record.objects, record.outlines, strict=True):
            if flag & BoxFlag.CROWD:  # a crowd or ignore region may be a plain box
                continue
            object_count += 1
            if not has_geometry(outline, task):
                missing_counts[record.label_file] += 1
                first_images.setdefault(record.label_file, record.file)
    if missing_counts and missing_counts.total() == object_count:
        subject = f"{root / next(iter(missing_counts))}, like every {format.upper()} file that was read,"
        raise UserError(describe_missing_geometry(subject, task))
    if task == "obb" and format != "yolo":  # labeling tools store no angle for a box that was not rotated
        return [], [
            DatasetNote("plain box", file, "read with the angle 0", total) for file, total in missing_counts.items()
        ]
    issues = []
    for file, total in missing_counts.items():
        subject = f"{root / file}: an object of {first_images[file]} ({format_count(total, 'object')} in this file)"
        issues.append(build_parse_issue(file, UserError(describe_missing_geometry(subject, task))))
    return issues, []


def _build_instances(
    image_count: int,
    image_indices: np.ndarray,
    objects: Sequence[LabeledBox[SourceId]],
    labels_by_key: Mapping[Any, int],
    outlines: Sequence[Outline],
    task: TaskName,
) -> Instances:
    """Convert `objects` to columns, and repeat each ignore region once per class."""
    class_count = len(labels_by_key)
    flags = np.array([flag for _, _, flag in objects], np.int64)
    is_ignored = flags == BoxFlag.IGNORE
    rows = np.repeat(np.arange(len(objects)), np.where(is_ignored, class_count, 1))
    labels = np.array([labels_by_key.get(key, 0) for key, _, _ in objects], np.int64)[rows]
    labels[is_ignored[rows]] = np.tile(np.arange(class_count), is_ignored.sum())
    xyxy = np.array([box for _, box, _ in objects], np.float64).reshape(-1, 4)
    crowd = flags[rows] & BoxFlag.CROWD
    difficult = flags[rows] & BoxFlag.DIFFICULT
    geometry = {name: column[rows] for name, column in build_geometry_columns(outlines, xyxy, task).items()}
    return Instances.from_rows(
        image_count, image_indices[rows], labels=labels, crowd=crowd, difficult=difficult, **geometry
    )


def denormalize_boxes[ClassKey](
    objects: Iterable[LabeledBox[ClassKey]], image_size: Sequence[float]
) -> list[LabeledBox[ClassKey]]:
    """Scale the boxes of `objects` from fractions of `image_size` (width, height) to pixels."""
    width, height = image_size
    return [(key, (x1 * width, y1 * height, x2 * width, y2 * height), flag) for key, (x1, y1, x2, y2), flag in objects]


def validate_name(name: str, *, is_path: bool = False) -> str:
    """Return `name`, or raise ValueError if it contains a NUL or a lone surrogate, which no output can store."""
    match = (INVALID_PATH_CHARACTER if is_path else INVALID_CHARACTER).search(name)
    if match:
        raise ValueError(f"the name {name!a} contains the invalid character U+{ord(match[0]):04X}")
    return name


def describe_parse_error(error: Exception, key_noun: str = "key") -> str:
    """Return the reason to report for `error`. The text of a KeyError is only its key, so it gets a sentence."""
    if isinstance(error, KeyError):
        return f"the {key_noun} {error} is missing"
    return str(error)


def build_parse_issue(file: str, error: UserError) -> DatasetIssue:
    """Record an invalid annotation file. Readers continue after one, so that one message can list them all."""
    return DatasetIssue("annotation file that cannot be read", file, REJECTED_ACTION, str(error))


def build_unreadable_image_issue(image: str, error: OSError) -> DatasetIssue:
    return DatasetIssue("missing or unreadable image", image, SKIPPED_ACTION, str(error))


def build_conflict_error(root: Path, first_file: str, second_file: str, image: str) -> UnknownLayoutError:
    """Return the error for an image that two annotation files both annotate."""
    return UnknownLayoutError(
        f"In {root}, {first_file} and {second_file} both annotate {image}. Pass only one of these files as DATA."
    )


def encode_image_lists(dataset: Dataset, partitions: PartitionIndices) -> Iterator[OutputFile]:
    """Yield PARTITION.txt for each partition, with the absolute path of one image per line."""
    root = dataset.root.resolve()
    for name, image_indices in partitions.items():
        paths = (os.path.normpath(root / file) for file in dataset.files[image_indices].tolist())
        yield OutputFile(f"{name}.txt", encode_lines(paths))


def encode_lines(lines: Iterable[str]) -> bytes:
    """Encode `lines` as a UTF-8 text file. File names that are not UTF-8 keep their original bytes."""
    return "".join(f"{line}\n" for line in lines).encode(errors="surrogateescape")
