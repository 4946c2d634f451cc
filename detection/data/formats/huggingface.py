"""Hugging Face ImageFolder datasets.

Layout: metadata.jsonl among the images, with one line per image. `objects` is a dict of lists or a list of dicts.
Coordinates: `bbox` is [x, y, width, height] in 0-based pixels, unless `bbox_format` or the `area` values show xyxy,
or `bbox_format` is cxcywh.
"""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from detection.data.discovery.file_index import FileIndex, parse_partition
from detection.data.formats.box_formats import BoxFormat, convert_to_xyxy, is_inside_image, is_xyxy_by_area
from detection.data.formats.class_keys import find_class_key
from detection.data.formats.reader import ImageAnnotation
from detection.data.formats.records import describe_parse_error
from detection.data.formats.shapes import Shape
from detection.data.images import read_header
from detection.utils.errors import UserError
from detection.utils.files import read_text

SIGNATURE = re.compile(rb'\A\W*\{(?=[^\n]*"(objects|bbox)"\s*:)')
LINE_HINT = 'A valid line is {"file_name": "a.jpg", "objects": {"bbox": [[x, y, width, height]], "category": [0]}}.'
FORMAT_KEYS = ("bbox_format", "box_format", "bbox_mode")
ANGLE_KEYS = ("angle", "angles", "rotation", "rotations", "theta")
SHAPE_KEYS: dict[str, Shape] = {"segmentation": "polygon", "keypoints": "keypoint set"}
ROW_KEYS = {"objects", "image", "image_id", "id", "width", "height", "split", *FORMAT_KEYS}
OBJECT_KEYS = {"bbox", "id", "bbox_id", "area", "iscrowd", *ANGLE_KEYS, *SHAPE_KEYS}
BOX_FORMATS: dict[str, BoxFormat] = {
    "xywh": "xywh",
    "xywh_abs": "xywh",
    "coco": "xywh",
    "xyxy": "xyxy",
    "xyxy_abs": "xyxy",
    "pascal_voc": "xyxy",
    "cxcywh": "cxcywh",
}
MAX_OUTSIDE_FRACTION = 0.1  # if more xywh boxes exceed their image, and another box format fits, the file is rejected


@dataclass
class Row:
    """One line, with its boxes still in the file's format."""

    annotation: ImageAnnotation
    boxes: Sequence[Sequence[float]] = ()
    class_names: Sequence[str] = ()
    crowd_flags: Sequence[bool] = ()
    areas: Sequence[float] = ()
    box_format: BoxFormat | None = None


def read_annotations(file_index: FileIndex, path: Path) -> Iterator[ImageAnnotation]:
    """Parse all lines, determine the file's box format, and yield one annotation per line."""
    rows = []
    for line_number, line in enumerate(read_text(path).split("\n"), 1):
        try:
            if line.strip():
                rows.append(_parse_row(json.loads(line), f"line {line_number}"))
        except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError) as error:
            raise UserError(f"{path}, line {line_number}: {describe_parse_error(error)}. {LINE_HINT}") from error
    boxes = np.array([box for row in rows for box in row.boxes], float).reshape(-1, 4)
    xyxy_rows = iter(convert_to_xyxy(boxes, _resolve_box_format(file_index, path, rows, boxes)).tolist())
    for row in rows:
        labels = zip(row.class_names, row.crowd_flags, strict=True)
        objects = [(class_name, next(xyxy_rows), is_crowd) for class_name, is_crowd in labels]
        yield row.annotation if row.annotation.objects is None else row.annotation._replace(objects=objects)


def _parse_row(values: dict[str, Any], location: str) -> Row:
    """Parse the JSON `values` of one line. Raise ValueError if a key could change a box or its class."""
    image_key = _find_image_key(values)
    size = float(values.get("width") or 0), float(values.get("height") or 0)
    partition = parse_partition(str(values.get("split") or ""))
    objects = values.get("objects", values if "bbox" in values else None)
    annotation = ImageAnnotation(
        str(values[image_key]), None if objects is None else [], size, partition, location=location
    )
    columns = _convert_to_columns(objects or {})
    box_format = _parse_box_format(values | columns)
    if not any(columns[key] for key in columns.keys() - ROW_KEYS - {image_key}):
        return Row(annotation, box_format=box_format)
    if not columns["bbox"]:
        if objects is values:  # the other keys may describe the image
            return Row(annotation, box_format=box_format)
        raise ValueError("'objects' describes objects, but its 'bbox' is empty; add one box per object")

    boxes = [tuple(map(float, box)) for box in _get_column(columns, "bbox")]
    if any(len(box) != 4 for box in boxes):
        raise ValueError("every 'bbox' needs four numbers")
    for key in columns.keys() & ANGLE_KEYS:
        if any(_get_column(columns, key)):
            raise ValueError(
                f"the key {key!r} rotates a box; set 'bbox' to the axis-aligned bounding box, and remove {key!r}"
            )
    known_keys = ROW_KEYS | OBJECT_KEYS | {image_key}
    object_keys = columns.keys() - known_keys
    row_keys = values.keys() - known_keys - object_keys
    class_key = find_class_key(object_keys)
    if class_key is None and row_keys:
        raise ValueError(
            f"'objects' has no class key, but the line's key {min(row_keys)!a} may contain the class; "
            "add a 'category' list to 'objects'"
        )
    class_names = _get_column(columns, class_key) if class_key else [""] * len(boxes)
    if not all(isinstance(name, str | int | float) for name in class_names):
        raise ValueError(f"{class_key!r} needs one class per object")
    shapes = [shape for key, shape in SHAPE_KEYS.items() for value in _get_column(columns, key) if value]
    return Row(
        annotation._replace(shapes=shapes, ignored_keys=sorted(object_keys - {class_key})),
        boxes,
        [str(name) for name in class_names],
        [bool(flag) for flag in _get_column(columns, "iscrowd")],
        [float(area or "nan") for area in _get_column(columns, "area")],
        box_format,
    )


def _find_image_key(values: dict[str, Any]) -> str:
    """Return `file_name`, or else the only `*_file_name`, which Hugging Face also accepts."""
    keys = [key for key in values if key.endswith("_file_name") and values[key]]
    if values.get("file_name"):
        return "file_name"
    if not keys:
        raise KeyError("file_name")
    if len(keys) > 1 and "image_file_name" not in keys:
        raise ValueError(
            f"the keys {keys[0]!a} and {keys[1]!a} both name a file; "
            "rename the key of the annotated image to 'file_name'"
        )
    return "image_file_name" if "image_file_name" in keys else keys[0]


def _convert_to_columns(objects: Any) -> dict[str, Any]:
    """Return `objects`, a dict of lists or a list of dicts, as a dict of lists."""
    if isinstance(objects, dict):
        return objects
    if not isinstance(objects, list) or not all(isinstance(item, dict) for item in objects):
        raise ValueError("'objects' is neither a JSON object of lists nor a list of JSON objects")
    keys = dict.fromkeys(key for item in objects for key in item)
    return {key: [item.get(key) for item in objects] for key in keys}


def _get_column(columns: dict[str, Any], key: str) -> list[Any]:
    """Return one value per box. An absent or empty column gives None for each."""
    column = columns.get(key) or [None] * len(columns["bbox"])
    if not isinstance(column, list) or len(column) != len(columns["bbox"]):
        raise ValueError(f"{key!r} must be a list with one value per 'bbox'")
    return column


def _parse_box_format(values: dict[str, Any]) -> BoxFormat | None:
    """Return the box format that `values` declare, or None."""
    for key in FORMAT_KEYS:
        if values.get(key) not in (None, []):
            names = values[key] if isinstance(values[key], list) else [values[key]]
            box_formats = {BOX_FORMATS.get(str(name).lower()) for name in names}
            if None in box_formats or len(box_formats) > 1:
                raise ValueError(f"{key!r} is {values[key]!a}, but must be one of 'xywh', 'xyxy' and 'cxcywh'")
            return box_formats.pop()
    return None


def _resolve_box_format(file_index: FileIndex, path: Path, rows: list[Row], boxes: np.ndarray) -> BoxFormat:
    """Return the format that a line declares, or that `area` proves, or else xywh, unless the images contradict it."""
    declared_formats = sorted({row.box_format for row in rows if row.box_format})
    if len(declared_formats) > 1:
        raise UserError(
            f"{path} declares the box formats {' and '.join(declared_formats)}. Convert all its boxes to one format."
        )
    if declared_formats:
        return declared_formats[0]
    if is_xyxy_by_area(boxes, np.array([area for row in rows for area in row.areas])):
        return "xyxy"

    def is_valid(box_format: BoxFormat, image_sizes: np.ndarray) -> np.ndarray:
        return is_inside_image(convert_to_xyxy(boxes, box_format), image_sizes)

    alternatives: list[BoxFormat] = ["xyxy", "cxcywh"]
    alternatives = [name for name in alternatives if is_valid(name, np.full(2, np.inf)).all()]
    if not len(boxes) or not alternatives:  # the common case, which needs no image to be opened
        return "xywh"
    image_sizes = _read_image_sizes(file_index, path, rows)
    outside_count = np.count_nonzero(~is_valid("xywh", image_sizes))
    alternatives = [name for name in alternatives if is_valid(name, image_sizes).all()]
    if alternatives and outside_count > MAX_OUTSIDE_FRACTION * len(boxes):
        raise UserError(
            f"{path}: {outside_count:,} of {len(boxes):,} boxes extend past their image in the box format xywh (x, y, "
            f"width, height), and none does in {' or '.join(alternatives)}. State the format in the first line, as "
            f'"bbox_format": "{alternatives[0]}" or "bbox_format": "xywh".'
        )
    return "xywh"


def _read_image_sizes(file_index: FileIndex, path: Path, rows: list[Row]) -> np.ndarray:
    """Return the size of each box's image: as declared, else from its header, else infinite."""
    image_paths = {file_index.root / image for image in file_index.images}
    sizes = []
    for row in rows:
        size = row.annotation.size
        image_path = path.parent / row.annotation.image
        if row.boxes and not all(size) and image_path in image_paths:
            with suppress(OSError):
                size = read_header(image_path).upright_size
        sizes += [size if all(size) else (np.inf, np.inf)] * len(row.boxes)
    return np.array(sizes, float)
