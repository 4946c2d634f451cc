"""YOLO: reading and writing.

Layout: one text file per image, in labels/ beside images/, or next to the image. An image without a file is
background. data.yaml, Darknet's obj.data, or classes.txt has the class names; the first two also have the partitions.
Coordinates: a row is `class x_center y_center width height`, normalized by the image size, with classes counted from 0.
A longer row is a polygon (`class x1 y1 x2 y2 ...`), or with `kpt_shape` in data.yaml, a box followed by keypoints.
An oriented box is a polygon of four vertices.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import takewhile
from typing import Any

import numpy as np
import yaml

from detection.config.options import TaskName
from detection.data.dataset import Dataset, DatasetIssue, PartitionIndices
from detection.data.discovery.file_index import (
    FileIndex,
    get_file_name,
    get_parent_directory,
    get_stem,
    group_by_directory,
    infer_partition,
    is_inside,
)
from detection.data.discovery.label_pairing import add_background_images, pair_labels_with_images
from detection.data.discovery.partition_lists import apply_partition_lists, find_partition_lists, merge_unlisted_sources
from detection.data.discovery.sources import AnnotationSource, Layout
from detection.data.formats.delimited_text import TEXT_PRESETS
from detection.data.formats.outlines import Outline, denormalize_outline
from detection.data.formats.reader import MAX_PROBED_FILES, has_image_stem
from detection.data.formats.records import (
    UNPAIRED_LABEL_KIND,
    BoxFlag,
    ImageRecord,
    LabeledBox,
    OutputFile,
    build_dataset,
    build_parse_issue,
    build_unreadable_image_issue,
    denormalize_boxes,
    encode_image_lists,
    encode_lines,
)
from detection.data.formats.shapes import Shape
from detection.data.formats.tool_formats import has_tool_format
from detection.data.formats.yolo_keypoints import are_pose_rows
from detection.data.formats.yolo_settings import CLASS_LIST_PATTERN, YoloSettings, find_settings_file
from detection.data.images import read_header
from detection.data.issue_actions import BACKGROUND_ACTION, IGNORED_ACTION, SKIPPED_ACTION
from detection.structures.boxes import convert_center_to_xyxy, convert_xyxy_to_cxcywh
from detection.structures.masks import PolygonMask, join_polygons
from detection.utils.errors import UserError
from detection.utils.files import read_text

SUFFIXES = (".yaml", ".yml", ".data")
HAS_FILE_PER_IMAGE = True
NUMERIC_ROW = re.compile(rb"\W*\d[\d.]*([ \t,;]+-?\.?\d[\d.e-]*){4}")
MAX_NORMALIZED_VALUE = 2  # a box may extend past the image edge, but larger values are pixels
MAX_BOX_ROW_LENGTH = 6  # the class, the box, and one extra value; a longer row has vertices or keypoints
TASK_KEYS = {"box": {}, "obb": {"task": "obb"}, "mask": {"task": "segment"}}  # for data.yaml
ROBOFLOW_TEST_ENTRY = "../test/images"  # Roboflow writes it to data.yaml even if there is no test partition


def find_files(file_index: FileIndex) -> list[str]:
    """Return the label files. If no other format is present, that includes invalid ones, so that they are reported."""
    files = _find_label_files(file_index)
    if not files or any(starts_with_row(file_index.read_head(file)) for file in files):
        return files
    has_text_preset = any(preset.find_files(file_index) for preset in TEXT_PRESETS.values())
    if has_text_preset or file_index.get_files(".xml", ".json") or has_tool_format(file_index):
        return []
    return files


def starts_with_row(head: bytes) -> bool:
    """Return whether the first row of `head` is a class index followed by at least four normalized values."""
    rows = (line.partition("#")[0].split() for line in head.decode("utf-8-sig", errors="replace").splitlines())
    try:
        values = [float(cell) for cell in next(filter(None, rows), [])[:5]]
    except ValueError:
        return False
    if len(values) < 5 or not values[0].is_integer():
        return False
    return all(abs(value) < MAX_NORMALIZED_VALUE for value in values[1:])


def is_other_text(file_index: FileIndex, files: list[str]) -> bool:
    """Return whether `files` have content, but neither a row nor a settings file identifies them as YOLO labels."""
    if any(starts_with_row(file_index.read_head(file)) for file in files) or find_settings_file(file_index):
        return False
    # Text with NUL bytes is UTF-16, which the reader reports as such.
    return any(head.strip() and b"\0" not in head for head in map(file_index.read_head, files))


def detect_layout(file_index: FileIndex, files: list[str]) -> Layout:
    """Pair label files with images. Partitions come from the settings file, else from lists, else from directories.

    `files` are the label files, or the one settings file that was passed as DATA.
    """
    if files[0].lower().endswith(SUFFIXES):
        label_files = _find_label_files(file_index)
        settings = YoloSettings(file_index, files[0])
    else:
        label_files = files
        settings = YoloSettings(file_index, find_settings_file(file_index))
    entries = settings.list_partition_entries()
    partition_paths = [(entry.partition, entry.resolved_path) for entry in entries if entry.resolved_path]
    unresolved_entries = {entry.partition: entry.value for entry in entries if not entry.resolved_path}

    lists: dict[str, str | None] = {path: name for name, path in partition_paths if path.lower().endswith(".txt")}
    if not partition_paths or settings.is_darknet:  # obj.data has no key for a test list
        declared_partitions = {name for name, _ in partition_paths}
        other_lists = find_partition_lists(file_index, label_files)
        lists = {file: name for file, name in other_lists.items() if name not in declared_partitions} | lists
    sources = pair_labels_with_images(file_index, label_files, file_index.images, lists)
    layout, unlisted = apply_partition_lists(file_index, add_background_images(file_index, sources), lists)
    layout.sources += [
        source._replace(partition=name)
        for name, path in partition_paths
        for source in layout.sources + unlisted
        if is_inside(source.images, path)
    ]
    unlisted = [source for source in unlisted if not any(is_inside(source.images, path) for _, path in partition_paths)]

    has_declared_train = bool(partition_paths) and any(source.partition == "train" for source in layout.sources)
    if has_declared_train:
        unlisted, unrelated = _split_unlisted_sources(layout.sources, unlisted, set(unresolved_entries))
        layout.skip_sources(unrelated, f"image that {settings.file} does not name")
    layout.sources = merge_unlisted_sources(layout.sources, unlisted)
    existing_partitions = {source.partition for source in layout.sources}
    layout.issues += [
        DatasetIssue(f"{name} partition is not where {settings.file} says", value, IGNORED_ACTION)
        for name, value in unresolved_entries.items()
        if value != ROBOFLOW_TEST_ENTRY and (has_declared_train or name not in existing_partitions)
    ]
    return replace(layout, classes=settings.file or None)


def read(file_index: FileIndex, layout: Layout) -> Dataset:
    """Read the label files, and scale their boxes to pixels. In a dataset without any image, boxes stay normalized."""
    settings = YoloSettings(file_index, layout.classes)
    class_names = settings.read_class_names()
    has_keypoints = "kpt_shape" in settings.values
    shape = _get_declared_shape(settings)
    records = []
    issues = []
    long_rows = []
    long_row_lengths: set[int] = set()
    for image, label_file, has_image, partitions in _list_images(layout):
        if file_index.images and not has_image:
            issues.append(DatasetIssue(UNPAIRED_LABEL_KIND, label_file, SKIPPED_ACTION))
            continue
        try:
            size = read_header(file_index.root / image).get_oriented_size(layout.exif) if file_index.images else None
        except OSError as error:
            issues.append(build_unreadable_image_issue(image, error))
            continue
        if not label_file:
            records.append(ImageRecord(get_stem(image), image, size or (0, 0), [], partitions))
            issues.append(DatasetIssue("image with no label file", image, BACKGROUND_ACTION))
            continue
        try:
            rows, objects = _parse_label_file(file_index.register_input(label_file), class_names, has_keypoints)
        except UserError as error:
            issues.append(build_parse_issue(label_file, error))
            continue
        if size:
            objects = denormalize_boxes(objects, size)
        shape_rows = [row for row in rows if len(row) > MAX_BOX_ROW_LENGTH]
        shapes = [shape] * len(shape_rows)
        record = ImageRecord(get_stem(image), image, size or (0, 0), objects, partitions, label_file, shapes)
        if layout.task != "box":
            outlines = [denormalize_outline(_build_outline(row, shape), size or (1, 1)) for row in rows]
            record = record._replace(outlines=outlines)
        records.append(record)
        long_row_lengths.update(map(len, shape_rows))
        if len(long_row_lengths) == 1:  # poses all have one length, so other rows need not be kept
            long_rows += shape_rows
        if any(len(row) == MAX_BOX_ROW_LENGTH for row in rows):
            issues.append(DatasetIssue("sixth column, as of a score, a track or an angle", label_file, IGNORED_ACTION))

    is_task_declared = has_keypoints or "task" in settings.values
    if not is_task_declared and len(long_row_lengths) == 1 and are_pose_rows(long_rows):
        raise UserError(
            f"The label rows in {file_index.root} look like boxes followed by keypoints. If they are, add kpt_shape to "
            "data.yaml, as in 'kpt_shape: [17, 3]'. If they are polygons, add 'task: segment'."
        )
    if not class_names:
        class_ids = sorted({int(key) for record in records for key, _, _ in record.objects})
        class_names = {class_id: str(class_id) for class_id in class_ids}
        issues.append(DatasetIssue("no data.yaml or classes.txt", ".", "classes named by their numbers"))
    dataset = build_dataset(file_index, "yolo", records, issues, class_names, layout.task)
    return replace(dataset, sources=(settings.path,) if settings.file else ())


def encode_partitions(dataset: Dataset, partitions: PartitionIndices) -> Iterator[OutputFile]:
    """Yield one list of image paths per partition, and the YAML files that refer to those lists."""
    yield from encode_image_lists(dataset, partitions)
    class_names = dataset.merged_ids | dict(zip(dataset.class_ids, dataset.class_names, strict=True))
    list_paths = {name: f"{name}.txt" for name in partitions}
    yield from encode_settings_files(list_paths, dict(sorted(class_names.items())))


def encode_settings_files(
    partition_paths: dict[str, str], class_names: Mapping[Any, str], task: TaskName = "box"
) -> Iterator[OutputFile]:
    """Yield data.yaml, or for a k-fold split, one foldN.yaml per fold with that fold as `val`."""
    fold_paths = {name: path for name, path in partition_paths.items() if re.fullmatch(r"fold\d+", name)}
    other_paths = {name: path for name, path in partition_paths.items() if name not in fold_paths}

    def encode_yaml(stem: str, fold_entries: dict[str, Any]) -> OutputFile:
        content = other_paths | fold_entries | {"names": class_names} | TASK_KEYS[task]
        return OutputFile(f"{stem}.yaml", yaml.safe_dump(content, sort_keys=False, allow_unicode=True).encode())

    if not fold_paths:
        yield encode_yaml("data", {})
    for fold, val_path in fold_paths.items():
        train_paths = [path for name, path in fold_paths.items() if name != fold]
        yield encode_yaml(fold, {"train": train_paths, "val": val_path})


def encode_label_files(dataset: Dataset) -> Iterator[bytes]:
    """Yield the label file of each image."""
    boxes = dataset.boxes
    for image_index, image_size in enumerate(dataset.sizes):
        rows = boxes.get_image_slice(image_index)
        if boxes.masks is not None:
            point_lists: Any = [join_polygons(mask.to_polygons(tuple(image_size))) for mask in boxes.masks[rows]]
        elif boxes.polygons is not None:
            point_lists = boxes.polygons[rows]
        else:
            point_lists = convert_xyxy_to_cxcywh(boxes.xyxy[rows]).reshape(-1, 2, 2)
        lines = []
        for label, points in zip(boxes.labels[rows].tolist(), point_lists, strict=True):
            cells = (f"{value:.8f}" for value in (points / image_size).ravel().tolist())
            lines.append(f"{label} {' '.join(cells)}")
        yield encode_lines(lines)


def _build_outline(row: list[float], shape: Shape) -> Outline:
    """Return the normalized outline of a valid `row`. `shape` is the type of the rows that are longer than a box."""
    if len(row) <= MAX_BOX_ROW_LENGTH or shape == "keypoint set":
        return None
    points = np.reshape(row[1:], (-1, 2))
    return points if shape == "rotated box" and len(points) == 4 else PolygonMask.from_points([points])


def _find_label_files(file_index: FileIndex) -> list[str]:
    """Return the text files that have an image's stem, start with a row of numbers, or are empty and below the root."""

    def is_label_file(file: str) -> bool:
        if CLASS_LIST_PATTERN.fullmatch(get_file_name(file)):
            return False
        if has_image_stem(file_index, file):
            return True
        head = file_index.read_head(file)
        return bool(NUMERIC_ROW.match(head)) if head else "/" in file

    def is_in_other_format(files: list[str]) -> bool:
        if any(starts_with_row(file_index.read_head(file)) for file in files):
            return False
        heads = map(file_index.read_head, files[:MAX_PROBED_FILES])
        return any(preset.has_signature(head) for head in heads for preset in TEXT_PRESETS.values())

    candidates = list(filter(is_label_file, file_index.get_files(".txt")))
    # Converters leave the original annotations beside their output.
    excluded = {directory for directory, files in group_by_directory(candidates).items() if is_in_other_format(files)}
    return [file for file in candidates if get_parent_directory(file) not in excluded]


def _split_unlisted_sources(
    declared: list[AnnotationSource], unlisted: list[AnnotationSource], unresolved_partitions: set[str]
) -> tuple[list[AnnotationSource], list[AnnotationSource]]:
    """Split the sources that the settings file omits into further partitions of the dataset, and unrelated files.

    A source is a further partition if it is a sibling of a declared one, or if the settings file has an invalid path
    for that partition. The unrelated ones may be other datasets or predictions.
    """

    def get_dataset_prefix(source: AnnotationSource) -> tuple[str, ...]:
        """Return the directories above the partition, such as ("pets",) for pets/train/images."""
        return tuple(takewhile(lambda part: not infer_partition(part), source.images.split("/")))

    declared_partitions = {None, *(source.partition for source in declared)}
    prefixes = set(map(get_dataset_prefix, declared))
    sibling_partitions = {source.partition for source in unlisted if get_dataset_prefix(source) in prefixes}
    missing_partitions = unresolved_partitions - sibling_partitions
    related = []
    unrelated = []
    for source in unlisted:
        is_in_dataset = get_dataset_prefix(source) in prefixes or source.partition in missing_partitions
        if is_in_dataset and source.partition not in declared_partitions:
            related.append(source)
        else:
            unrelated.append(source)
    return related, unrelated


def _get_declared_shape(settings: YoloSettings) -> Shape:
    """Return the shape of the rows that are longer than a box."""
    if settings.values.get("task") == "obb":
        return "rotated box"
    return "keypoint set" if "kpt_shape" in settings.values else "polygon"


def _list_images(layout: Layout) -> list[tuple[str, str, bool, tuple[str | None, ...]]]:
    """Return (image, label file, whether the image exists, partitions) for each pair of `layout`, sorted by image."""
    return sorted(
        (pair.image or f"{pair.label[: -len('.txt')]}.jpg", pair.label, bool(pair.image), partitions)
        for pair, partitions in layout.get_pair_partitions().items()
    )


def _parse_label_file(
    path: str, class_names: dict[int, str], has_keypoints: bool
) -> tuple[list[list[float]], list[LabeledBox[int]]]:
    """Return the values of each row, and its object with a normalized xyxy box."""
    rows = []
    objects = []
    for line_number, line in enumerate(read_text(path).splitlines(), 1):
        try:
            values = [float(cell) for cell in line.partition("#")[0].split()]
            if values:
                objects.append(_parse_object(values, class_names, has_keypoints))
                rows.append(values)
        except ValueError as error:
            raise UserError(
                f"{path}, line {line_number}: {error}. "
                "A YOLO row is 'class x_center y_center width height', with coordinates from 0 to 1."
            ) from error
    return rows, objects


def _parse_object(values: list[float], class_names: dict[int, str], has_keypoints: bool) -> LabeledBox[int]:
    """Convert the values of a box, polygon or pose row to an object. Raise ValueError if they are invalid."""
    class_id, *coordinates = values
    length = len(coordinates)
    if length in (4, 5) or (has_keypoints and length > 4):
        coordinates = coordinates[:4]
        xyxy = convert_center_to_xyxy(*coordinates)
    elif length >= 6 and length % 2 == 0 and not _has_visibility_flags(coordinates):
        xyxy = [min(coordinates[::2]), min(coordinates[1::2]), max(coordinates[::2]), max(coordinates[1::2])]
    else:
        raise ValueError(
            f"the row's {len(values)} values are neither a box nor a polygon (keypoints need kpt_shape in data.yaml)"
        )
    if not class_id.is_integer() or class_id < 0 or (class_names and class_id not in class_names):
        raise ValueError(f"class {class_id:g} is not among the {len(class_names)} class names, which count from 0")
    if not all(abs(value) < MAX_NORMALIZED_VALUE for value in coordinates):
        value = max(coordinates, key=abs)
        raise ValueError(f"{value:g} is not a normalized coordinate; divide pixels by the image's width or height")
    return int(class_id), xyxy, BoxFlag.NONE


def _has_visibility_flags(coordinates: list[float]) -> bool:
    """Return whether `coordinates` are a box followed by (x, y, visibility) triples, of which one is visible (2)."""
    return len(coordinates) % 3 == 1 and set(coordinates[6::3]) <= {0, 1, 2} and 2 in coordinates
