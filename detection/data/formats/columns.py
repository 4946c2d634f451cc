"""The parser of delimited text, given a name for each column.

The names come from a CSV header (`csv_table`), from a preset (`delimited_text`), or from `columns` in a sources.yaml.
They determine the box format: see `BOX_COLUMN_SETS`. Coordinates are 0-based pixels, unless all values are below 2 and
some are not integers, which makes them fractions of the image size.
"""

import csv
import io
import math
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from detection.data.discovery.file_index import FileIndex, parse_partition
from detection.data.discovery.sources import AnnotationSource
from detection.data.discovery.sources_drafts import format_sources_draft
from detection.data.formats.outlines import Outline, build_polygon_mask, build_rotated_corners
from detection.data.formats.reader import ImageAnnotation
from detection.data.formats.records import BoxFlag, LabeledBox, validate_name
from detection.data.formats.shapes import Shape, compute_point_bounds
from detection.structures.boxes import compute_rotated_bounds, convert_center_to_xyxy
from detection.utils.errors import UserError

CORNERS = ("xmin", "ymin", "xmax", "ymax")
CENTER_SIZE = ("x_center", "y_center", "width", "height")
CORNER_SIZE = ("xmin", "ymin", "width", "height")
POINT_SIZE = ("x", "y", "width", "height")  # in pixels, the point is the top left corner
PACKED = ("bbox",)  # POINT_SIZE in one cell
BOX_COLUMN_SETS = CORNERS, CENTER_SIZE, CORNER_SIZE, PACKED, POINT_SIZE
DEGREES_PER_UNIT = {"angle_degrees": 1.0, "angle_radians": math.degrees(1)}
OTHER_COLUMNS = ("image", "frame", "class", "split", "image_width", "image_height", "crowd", "difficult", "keep")
VERTEX = re.compile(r"([xy])(\d{1,4})")
SKIP = "skip"
UNKNOWN = "?"
WHITESPACE = " "
DELIMITERS = ("\t", ";", ",", WHITESPACE)
FLAG_VALUES = dict.fromkeys(("", "0", "false", "no"), False) | dict.fromkeys(("true", "yes", "difficult"), True)
GROUPED_DIGITS = re.compile(r"[1-9][.,]\d{3}")
COLUMN_HELP = (
    "A box is xmin, ymin, xmax, ymax; or width, height with xmin, ymin or x_center, y_center; or the vertices x1, y1, "
    f"x2, y2, ...\nThe other columns are {', '.join((*OTHER_COLUMNS, *DEGREES_PER_UNIT))}, and {SKIP} for one that is "
    "not needed."
)


@dataclass(frozen=True)
class RowFormat:
    """The column names, header length and delimiter of a delimited text file."""

    columns: tuple[str, ...]
    header_rows: int = 0  # lines to skip
    delimiter: str = ""  # if empty, it is detected from the first row

    @property
    def has_image_column(self) -> bool:
        """Whether a file covers several images. Otherwise it has the stem of its image."""
        return "image" in self.columns or "frame" in self.columns

    @cached_property
    def box_columns(self) -> tuple[str, ...]:
        return find_box_columns(self.columns)

    def validate(self) -> None:
        """Raise ValueError unless `columns` define exactly one box, and every column is used or skipped."""
        hint = COLUMN_HELP.replace("\n", ". ").removesuffix(".")
        known = {
            SKIP,
            *OTHER_COLUMNS,
            *DEGREES_PER_UNIT,
            *(name for column_set in BOX_COLUMN_SETS for name in column_set),
        }
        for name, count in Counter(self.columns).items():
            if name not in known and not VERTEX.fullmatch(name):
                raise ValueError(f"`columns` contains the unknown name {name!r}. {hint}")
            if count > 1 and name != SKIP:
                raise ValueError(
                    f"`columns` lists {name!r} {count} times; list it once, and name ignored columns {SKIP!r}"
                )
        if not self.box_columns:
            raise ValueError(f"columns {list(self.columns)} do not define a box. {hint}")
        used = {SKIP, *OTHER_COLUMNS, *self.box_columns}
        if self.box_columns == CENTER_SIZE:
            used.update(sorted(DEGREES_PER_UNIT.keys() & set(self.columns))[:1])
        for name in self.columns:
            if name not in used:
                raise ValueError(f"the column {name!r} cannot be combined with {', '.join(self.box_columns)}")
        if {"image", "frame"} <= set(self.columns):
            raise ValueError(
                f"`columns` lists both 'image' and 'frame', which each identify the image; replace one with {SKIP!r}"
            )


@dataclass
class _ImageRows:
    """The accumulated rows of one image."""

    size: Sequence[float] = (0, 0)
    objects: list[LabeledBox[str]] = field(default_factory=list)
    shapes: list[Shape] = field(default_factory=list)
    outline_loaders: list[Callable[[], Outline] | None] = field(default_factory=list)
    partitions: dict[str | None, None] = field(default_factory=dict)  # an ordered set


def find_box_columns(names: Collection[str]) -> tuple[str, ...]:
    """Return the columns among `names` that define the box, or an empty tuple."""
    for column_set in BOX_COLUMN_SETS:
        if all(name in names for name in column_set):
            return column_set
    numbers = sorted({match[2] for match in map(VERTEX.fullmatch, names) if match}, key=int)
    vertices = [(f"x{number}", f"y{number}") for number in numbers]
    complete = [name for vertex in vertices if set(vertex) <= set(names) for name in vertex]
    return tuple(complete) if len(complete) >= 4 else ()


def parse_annotations(
    path: Path, text: str, row_format: RowFormat, class_names: Mapping[str, str] = {}
) -> list[ImageAnnotation]:
    """Parse `text`, the content of `path`, into one annotation per image and partition.

    Args:
        path: The file, for error messages.
        text: Its content.
        row_format: Its columns.
        class_names: Replacements for the values of the class column.
    """
    indices = {name: index for index, name in enumerate(row_format.columns) if name != SKIP}
    images = {} if row_format.has_image_column else {"": _ImageRows(partitions={None: None})}
    box_cells: set[str] = set()
    for line_number, row in split_rows(path, text, row_format):
        cells = {name: row[index].strip() for name, index in indices.items() if index < len(row)}
        try:
            if any(cell.strip() for cell in row[len(row_format.columns) :]):
                raise ValueError(f"the row has more cells than the {len(row_format.columns)} columns")
            box_cells.update(_add_row(images, cells, row_format, class_names))
        except ValueError as error:
            columns = ", ".join(row_format.columns)
            raise UserError(
                f"{path}, line {line_number}: {error}. Correct that row. The columns are {columns}."
            ) from error
    if row_format.has_image_column:
        _reject_grouped_digits(path, box_cells)
    values = list(map(parse_number, box_cells))
    is_normalized = all(value < 2 for value in values) and any(value % 1 for value in values)
    if is_normalized and row_format.box_columns in (POINT_SIZE, PACKED):
        raise UserError(
            f"{path} has normalized boxes, whose x and y could be a corner or the center. "
            "Rename these columns to xmin and ymin, or to x_center and y_center."
        )
    if is_normalized and indices.keys() & DEGREES_PER_UNIT and any(rows.shapes for rows in images.values()):
        raise UserError(f"{path} has rotated boxes with values from 0 to 1. Convert the values to pixels.")
    annotations = []
    for image, rows in images.items():
        # An image in two partitions has all its boxes in both, so that it loses none when one partition is chosen.
        partitions: list[str | None] = [name for name in rows.partitions if name]
        for index, partition in enumerate(partitions or [None]):
            shapes = rows.shapes if index == 0 else ()
            outlines = (load_outline() if load_outline else None for load_outline in rows.outline_loaders)
            annotations.append(
                ImageAnnotation(
                    image,
                    rows.objects,
                    rows.size,
                    partition,
                    is_normalized,
                    shapes=shapes,
                    outlines=outlines,
                )
            )
    return annotations


def split_rows(path: Path, text: str, row_format: RowFormat) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number and the cells of each row that is neither a header nor empty."""
    lines = list(io.StringIO(text, newline=""))[row_format.header_rows :]
    first_row = next((line for line in lines if line.strip()), "")
    delimiter = row_format.delimiter or detect_delimiter(first_row, len(row_format.columns))
    if delimiter == WHITESPACE:
        for line_number, line in enumerate(lines, 1 + row_format.header_rows):
            if line.strip():
                yield line_number, _join_class_words(line.split(), row_format.columns)
        return
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for row in reader:
            if any(map(str.strip, row)):
                yield row_format.header_rows + reader.line_num, row
    except csv.Error as error:
        raise UserError(
            f"{path}, line {row_format.header_rows + reader.line_num}: {error}. Correct that row."
        ) from error


def detect_delimiter(line: str, column_count: int) -> str:
    """Return the delimiter that splits `line` into the number of cells closest to `column_count`.

    A delimiter that gives fewer than the four cells of a box is not considered.
    """
    cell_counts = {delimiter: line.count(delimiter) + 1 for delimiter in DELIMITERS}
    cell_counts[WHITESPACE] = len(line.split())
    candidates = [delimiter for delimiter, count in cell_counts.items() if count >= 4] or [WHITESPACE]
    return min(candidates, key=lambda delimiter: abs(cell_counts[delimiter] - column_count))


def parse_number(cell: str) -> float:
    """Parse a number with a decimal point or a decimal comma."""
    return float(cell.replace(",", "."))


def is_number(cell: str) -> bool:
    try:
        return math.isfinite(parse_number(cell))
    except ValueError:
        return False


def format_columns_draft(file_index: FileIndex, sources: Sequence[AnnotationSource], row_format: RowFormat) -> str:
    """Return the end of an error message: a sources.yaml in which the user names the columns."""
    options = {"columns": row_format.columns, "header_rows": row_format.header_rows}
    draft = format_sources_draft(file_index, "text", sources, options, COLUMN_HELP)
    return f"Save this as sources.yaml, correct `columns` (replace each {UNKNOWN}), and pass it as DATA.\n\n{draft}"


def _add_row(
    images: dict[str, _ImageRows], cells: dict[str, str], row_format: RowFormat, class_names: Mapping[str, str]
) -> list[str]:
    """Add one row to `images`, and return the cells of its box."""
    image = cells.get("image") or cells.get("frame", "")
    if row_format.has_image_column and not image:
        raise ValueError("the image name is empty")
    if image not in images:
        images[validate_name(image, is_path=True)] = _ImageRows()
    rows = images[image]
    if not rows.objects:
        rows.size = [parse_number(cells.get(name) or "0") for name in ("image_width", "image_height")]
    rows.partitions[parse_partition(cells["split"]) if "split" in cells else None] = None
    box_cells = [cells.get(name, "") for name in row_format.box_columns]
    if row_format.box_columns == PACKED:
        box_cells = re.findall(r"[^\s,;()\[\]]+", box_cells[0])
    if not any(box_cells) and row_format.has_image_column:  # an image without objects
        return []
    class_name = validate_name(cells.get("class", ""))
    value_count = max(4, len(row_format.box_columns))
    if not all(box_cells) or len(box_cells) != value_count or ("class" in row_format.columns and not class_name):
        raise ValueError(f"a box needs a class and {value_count} numbers")
    values = list(map(parse_number, box_cells))
    xyxy = _convert_to_xyxy(values, row_format.box_columns)
    load_outline: Callable[[], Outline] | None = None
    if value_count == 8:
        rows.shapes.append("rotated box")
        load_outline = partial(np.reshape, values, (4, 2))
    elif value_count > 4:
        rows.shapes.append("polygon")
        load_outline = partial(build_polygon_mask, values)
    for name, scale in DEGREES_PER_UNIT.items():
        if cells.get(name) and parse_number(cells[name]):
            load_outline = partial(build_rotated_corners, xyxy, parse_number(cells[name]) * scale)
            xyxy = compute_rotated_bounds(xyxy, f"{parse_number(cells[name]) * scale:f}")
            rows.shapes.append("rotated box")
    rows.objects.append((class_names.get(class_name, class_name), tuple(xyxy), _parse_box_flag(cells)))
    rows.outline_loaders.append(load_outline)
    return box_cells


def _convert_to_xyxy(values: list[float], box_columns: tuple[str, ...]) -> Sequence[float]:
    if box_columns == CENTER_SIZE:
        return convert_center_to_xyxy(*values)
    if box_columns in (CORNER_SIZE, POINT_SIZE, PACKED):
        x, y, width, height = values
        return x, y, x + width, y + height
    if len(values) > 4:
        return compute_point_bounds(zip(values[::2], values[1::2], strict=True))
    return values


def _parse_box_flag(cells: dict[str, str]) -> BoxFlag:
    """Return the flag of a row, from its `keep`, `crowd` and `difficult` cells."""

    def is_set(name: str, default: str = "") -> bool:
        cell = (cells.get(name) or default).lower()
        if cell in FLAG_VALUES:
            return FLAG_VALUES[cell]
        # Open Images has -1 for unknown, and DOTA has 2 for truncated. Other numbers show a shifted row.
        if not is_number(cell) or parse_number(cell) not in (-1, 0, 1, 2):
            raise ValueError(f"{name} is {cell!r}, but must be 0 or 1")
        return parse_number(cell) > 0

    if "keep" in cells and not is_set("keep", "1"):
        return BoxFlag.IGNORE
    if is_set("crowd"):
        return BoxFlag.CROWD
    return BoxFlag.DIFFICULT if is_set("difficult") else BoxFlag.NONE


def _join_class_words(cells: list[str], columns: Sequence[str]) -> list[str]:
    """Join the words of a class name, such as "traffic light", that splitting at whitespace has separated."""
    if "class" not in columns:
        return cells
    start = columns.index("class")
    is_before_text = set(columns[start + 1 : start + 2]) & {"image", "split", "difficult", SKIP}
    # A text column after the class takes its own word, so that only surplus words can belong to the name.
    limit = start + 1 + len(cells) - len(columns) if is_before_text else len(cells)
    end = start + 1
    while end < min(limit, len(cells)) and not is_number(cells[end]):
        end += 1
    return [*cells[:start], " ".join(cells[start:end]), *cells[end:]]


def _reject_grouped_digits(path: Path, cells: set[str]) -> None:
    """Raise UserError if every number with a comma, or with a point, has the form 1,250, which is ambiguous."""
    for separator in ",.":
        matches = [cell for cell in cells if separator in cell]
        if matches and all(map(GROUPED_DIGITS.fullmatch, matches)):
            raise UserError(
                f"In {path}, {min(matches)} may have a thousands separator or a decimal separator. "
                "Save the file without digit grouping."
            )
