"""VGG Image Annotator (VIA) 1 and 2.

Layout: a CSV export with one row per region, a JSON export with one entry per image, or a project file. The class is
one of the `region_attributes`, whose names the user chooses.
Coordinates: 0-based pixels. A rect has x, y, width and height, where (x, y) is the top left corner. An ellipse's
`theta` is in radians.
"""

import csv
import io
import json
import re
from collections.abc import Iterator, Sequence
from math import degrees
from pathlib import Path
from typing import Any, NamedTuple

from detection.data.discovery.file_index import FileIndex
from detection.data.formats.class_keys import find_class_key
from detection.data.formats.outlines import Outline, build_ellipse_mask, build_polygon_mask
from detection.data.formats.reader import ImageAnnotation
from detection.data.formats.records import BoxFlag, describe_parse_error
from detection.data.formats.shapes import Shape, compute_ellipse_bounds, compute_point_bounds
from detection.utils.errors import UserError
from detection.utils.files import read_json, read_text

SIGNATURE = re.compile(rb'(?i)region_shape_attributes|"_via_(settings|img_metadata)"|"filename"[^{}]*"regions"\s*:')
SHAPE_COLUMN = "region_shape_attributes"
PARSE_ERRORS = (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError, csv.Error)


class Region(NamedTuple):
    """One region, or with an empty `shape`, an image without regions."""

    location: str
    image: str
    shape: dict[str, Any]
    attributes: dict[str, Any]


def read_annotations(file_index: FileIndex, path: Path) -> Iterator[ImageAnnotation]:
    """Yield one annotation per region, and an empty one for each image without regions."""
    regions = list(_read_json_regions(path) if path.suffix.lower() == ".json" else _read_csv_regions(path))
    keys = {key for region in regions for key, value in region.attributes.items() if value not in ("", {})}
    try:
        # The user names the attributes, so the only one is the class, whatever its name.
        class_key = min(keys) if len(keys) == 1 else find_class_key(keys)
    except ValueError as error:
        raise UserError(f"{path} has several region attributes: {error}.") from error
    ignored_keys = sorted(keys - {class_key})
    for region in regions:
        try:
            yield _build_annotation(region, class_key)._replace(location=region.location, ignored_keys=ignored_keys)
        except PARSE_ERRORS as error:
            raise _build_error(path, region.location, error) from error


def _read_csv_regions(path: Path) -> Iterator[Region]:
    text = read_text(path)
    header_line = next((line for line in text.splitlines() if SHAPE_COLUMN in line.lower()), "")
    delimiter = max(",;\t", key=header_line.count)  # a spreadsheet program uses its locale's delimiter
    rows = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        headers = ([cell.strip("# ").lower() for cell in row] for row in rows)
        header = next((header for header in headers if SHAPE_COLUMN in header), None)
        if header is None:
            raise KeyError(SHAPE_COLUMN)
        if any(header.count(column) > 1 for column in header if column):
            raise ValueError("the header repeats a column name")
        for row in rows:
            if any(cell.strip() for cell in row):
                cells = dict(zip(header, row, strict=False))
                shape = _parse_json_cell(cells, SHAPE_COLUMN)
                attributes = _parse_json_cell(cells, "region_attributes")
                yield Region(f"line {rows.line_num}", cells["filename"].strip(), shape, attributes)
    except PARSE_ERRORS as error:
        raise _build_error(path, f"line {rows.line_num}", error) from error


def _parse_json_cell(cells: dict[str, str], column: str) -> dict[str, Any]:
    try:
        return dict(json.loads(cells[column] or "{}"))
    except (ValueError, TypeError) as error:
        raise ValueError(f"{column!r} is {cells[column][:60]!a}, which is not a JSON object") from error


def _read_json_regions(path: Path) -> Iterator[Region]:
    content = read_json(path, dict[str, Any], "a VIA export")
    location = "_via_img_metadata"
    try:
        for key, image in content.get("_via_img_metadata", content).items():
            location = f"entry {key!a}"
            regions = image["regions"]
            if not regions:
                yield Region(location, str(image["filename"]), {}, {})
            for region in regions.values() if isinstance(regions, dict) else regions:  # VIA 1 numbers them in a map
                shape = dict(region["shape_attributes"])
                yield Region(location, str(image["filename"]), shape, dict(region.get("region_attributes", {})))
    except PARSE_ERRORS as error:
        raise _build_error(path, location, error) from error


def _build_annotation(region: Region, class_key: str | None) -> ImageAnnotation:
    if not region.image:
        raise ValueError("'filename' is empty")
    if not region.shape:
        if any(region.attributes.values()):
            raise ValueError(f"a region has the attributes {region.attributes!a}, but no shape")
        return ImageAnnotation(region.image, [])
    shape_name = region.shape["name"]
    if shape_name in ("point", "polyline"):
        return ImageAnnotation(region.image, [], boxless_types=[shape_name])
    bounds = _compute_bounds(region.shape)
    if bounds is None:
        return ImageAnnotation(region.image, [], unreadable_type=f"shape {shape_name!a}")
    xyxy, shapes = bounds
    class_name = region.attributes.get(class_key or "")
    if isinstance(class_name, dict):  # a checkbox attribute
        checked_names = [name for name, is_checked in class_name.items() if is_checked]
        if len(checked_names) > 1:
            raise ValueError(f"the attribute {class_key!a} assigns several classes to one region: {checked_names!a}")
        class_name = "".join(checked_names)
    class_name = "" if class_name is None else str(class_name).strip()
    return ImageAnnotation(
        region.image, [(class_name, xyxy, BoxFlag.NONE)], shapes=shapes, outlines=map(_build_outline, [region.shape])
    )


def _compute_bounds(shape: dict[str, Any]) -> tuple[Sequence[float], list[Shape]] | None:
    """Return the xyxy box of `shape`, and its type unless that is a plain box. Return None for an unknown type."""
    match shape["name"]:
        case "rect":
            x, y, width, height = (float(shape[key]) for key in ("x", "y", "width", "height"))
            return compute_point_bounds([(x, y), (x + width, y + height)]), []
        case "polygon":
            points = zip(map(float, shape["all_points_x"]), map(float, shape["all_points_y"]), strict=True)
            return compute_point_bounds(points), ["polygon"]
        case "circle" | "ellipse":
            return compute_ellipse_bounds(*_parse_ellipse(shape)), ["ellipse"]
    return None


def _build_outline(shape: dict[str, Any]) -> Outline:
    if shape["name"] == "polygon":
        return build_polygon_mask(list(zip(shape["all_points_x"], shape["all_points_y"], strict=True)))
    return None if shape["name"] == "rect" else build_ellipse_mask(*_parse_ellipse(shape))


def _parse_ellipse(shape: dict[str, Any]) -> list[float]:
    """Return the center, the two radii and the rotation in degrees of a circle or an ellipse."""
    radius_keys = ("r", "r") if shape["name"] == "circle" else ("rx", "ry")
    return [*(float(shape[key]) for key in ("cx", "cy", *radius_keys)), degrees(float(shape.get("theta", 0)))]


def _build_error(path: Path, location: str, error: Exception) -> UserError:
    reason = describe_parse_error(error, "field")
    return UserError(f"{path}, {location}: {reason}. Correct the file, or export the annotations from VIA again.")
