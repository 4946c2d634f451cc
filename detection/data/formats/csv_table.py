"""A CSV or TSV table whose header names its columns, such as TensorFlow's, Open Images', or a user's own.

Layout: one table with one row per box. A row with only an image name is a background image.
Coordinates: the headings determine the box format (see `HEADINGS`). Values are 0-based pixels, or fractions of the
image size, as in Open Images.
"""

import csv
import math
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from detection.data.dataset import DatasetNote
from detection.data.discovery.file_index import PARTITION_ALIASES, FileIndex, get_file_name
from detection.data.formats.columns import (
    BOX_COLUMN_SETS,
    CENTER_SIZE,
    CORNERS,
    SKIP,
    UNKNOWN,
    VERTEX,
    RowFormat,
    find_box_columns,
    format_columns_draft,
    is_number,
    parse_annotations,
    parse_number,
    split_rows,
)
from detection.data.formats.image_lookup import build_sources
from detection.data.formats.reader import ImageAnnotation
from detection.utils.errors import UserError
from detection.utils.files import read_text

# Each column's headings in order of precedence, in lowercase and without spaces or punctuation.
HEADINGS = {
    "image": "filename imagename imagepath filepath image imgname imgpath img file path imageid imgid frame name id",
    "class": "classname class labelname label categoryname category type classid labelid categoryid classes name",
    "xmin": "xmin x0 x1 xtl left minx",
    "ymin": "ymin y0 y1 ytl top miny",
    "xmax": "xmax x2 xbr right maxx x1",
    "ymax": "ymax y2 ybr bottom maxy y1",
    "x": "bboxx x",
    "y": "bboxy y",
    "x_center": "xcenter xcentre centerx centrex xc cx",
    "y_center": "ycenter ycentre centery centrey yc cy",
    "bbox": "bbox",
    "width": "bboxwidth boxwidth bboxw w width",
    "height": "bboxheight boxheight bboxh h height",
    "image_width": "imagewidth imgwidth width",
    "image_height": "imageheight imgheight height",
    "crowd": "isgroupof iscrowd crowd",
    "difficult": "difficult isdifficult",
    "split": "split partition subset set",
}
OPTIONAL_COLUMNS = ("image", "class", "image_width", "image_height", "crowd", "difficult", "split")
ANGLE_HEADING = re.compile(r".*(angle|theta|rotat|degree|radian).*|(rot|ang|deg|rad|yaw|phi|orientation)(deg|rad)?|a|r")
# Columns that cannot be the class, even in a table that has no other.
METADATA_HEADING = re.compile(
    r"|unnamed\d*|index|(box|bbox|object|annotation|track|image)?id|source|score|conf|confidence|area|depth|date|"
    r"timestamp|url|comments?|notes?|annotator"
)
MAX_PARTITION_COUNT = 3
MAX_TITLE_LINES = 10
MAX_HEADER_CHARACTERS = 2**16
HEADER_HELP = "The header must name the columns, such as filename, class, xmin, ymin, xmax, ymax."


class Header(NamedTuple):
    headings: list[str]  # as written
    row_format: RowFormat


def has_box_header(head: bytes) -> bool:
    """Return whether `head`, the start of a file, has a header with box columns."""
    return _find_header(head.decode(errors="replace")) is not None


def read_annotations(file_index: FileIndex, path: Path) -> list[ImageAnnotation]:
    text = read_text(path)
    header = _find_header(text)
    if not header or not header.row_format.has_image_column:
        raise UserError(
            f"{path} has no column for the {'image' if header else 'box'}. {HEADER_HELP} For other headings or none, "
            "set `columns` in a sources.yaml."
        )
    row_format = _resolve_other_columns(file_index, path, text, header)
    return parse_annotations(path, text, row_format, _read_class_names(file_index))


def list_unread_columns(file_index: FileIndex, files: Sequence[str]) -> list[DatasetNote]:
    """Return a note for each column of `files` that `read_annotations` does not use."""
    notes = []
    for file in files:
        header = _read_header(file_index, file)
        for heading, name in zip(header.headings, header.row_format.columns, strict=True) if header else ():
            if name == SKIP and heading and not ANGLE_HEADING.fullmatch(_normalize_heading(heading)):
                notes.append(DatasetNote(f"column {heading!r}", file, "not read"))
    return notes


def _read_header(file_index: FileIndex, file: str) -> Header | None:
    with (file_index.root / file).open(encoding="utf-8-sig", errors="replace") as stream:
        return _find_header(stream.read(MAX_HEADER_CHARACTERS))


def _find_header(text: str) -> Header | None:
    """Return the first line whose headings define a box."""
    lines = re.split("\r\n?|\n", text, maxsplit=MAX_TITLE_LINES)[:MAX_TITLE_LINES]
    for line_number, line in enumerate(lines, 1):
        delimiter = max(",;\t", key=line.count)
        cells = next(csv.reader([line[:MAX_HEADER_CHARACTERS]], delimiter=delimiter, skipinitialspace=True))
        headings = [cell.strip() for cell in cells]
        columns = _match_headings(list(map(_normalize_heading, headings)))
        if columns:
            return Header(headings, RowFormat(columns, line_number, delimiter))
    return None


def _normalize_heading(heading: str) -> str:
    """Lowercase `heading`, and remove its punctuation and the suffix that pandas gives a duplicate, as in class.1."""
    return re.sub(r"(?<=\w\w)\.\d$|[^a-z0-9]", "", heading.lower())


def _match_headings(headings: list[str]) -> tuple[str, ...]:
    """Return a column name for each normalized heading, or an empty tuple if they do not define a box."""
    vertices = find_box_columns([heading for heading in headings if VERTEX.fullmatch(heading)])
    for column_set in BOX_COLUMN_SETS:
        columns = [SKIP] * len(headings)
        for name in (*column_set, *OPTIONAL_COLUMNS):
            indices = [headings.index(heading) for heading in HEADINGS[name].split() if heading in headings]
            free_indices = [index for index in indices if columns[index] == SKIP]
            if free_indices:
                columns[free_indices[0]] = name
        if not set(column_set) <= set(columns):
            continue
        if column_set == CORNERS and len(vertices) > 4 and headings[columns.index("xmin")] in vertices:
            columns = [SKIP if name in CORNERS else name for name in columns]
            for name in vertices:
                columns[headings.index(name)] = name
        return tuple(columns)
    return ()


def _resolve_other_columns(file_index: FileIndex, path: Path, text: str, header: Header) -> RowFormat:
    """Return the row format with its angle column. Raise UserError if an unread column could change a box or class."""
    columns = list(header.row_format.columns)
    if SKIP not in columns:
        return header.row_format
    headings = list(map(_normalize_heading, header.headings))
    rows = [row for _, row in split_rows(path, text, header.row_format)]

    def get_cells(index: int) -> list[str]:
        return [row[index].strip() if index < len(row) else "" for row in rows]

    used_headings = {heading for heading, name in zip(headings, columns, strict=True) if name != SKIP}
    classes = get_cells(columns.index("class")) if "class" in columns else None
    if classes and len(set(classes)) == 1 and headings[columns.index("class")] == "type":
        classes = None  # probably the type of the shape
    has_vertices = any(map(VERTEX.fullmatch, used_headings))
    reasons = {}
    for index, heading in enumerate(headings):
        cells = get_cells(index) if columns[index] == SKIP else []
        if not any(cells):
            continue
        if heading in used_headings:
            if cells != get_cells(headings.index(heading)):
                reasons[index] = "is repeated with other values"
        elif ANGLE_HEADING.fullmatch(heading):
            columns[index] = _resolve_angle(heading, cells, columns)
            if columns[index] == UNKNOWN:
                reasons[index] = "could rotate the boxes, but its unit or the center of rotation is not stated"
        elif has_vertices and VERTEX.fullmatch(heading):
            reasons[index] = "could be a vertex of the box"
        elif "split" not in columns and _could_be_partition(header.headings[index], cells):
            reasons[index] = "could be the partition"
        elif _could_be_class(header.headings[index], cells, classes):
            reasons[index] = "could be the class"
        elif header.row_format.box_columns == CENTER_SIZE and _could_be_angle(header.headings[index], cells):
            reasons[index] = "could be an angle"
    if not reasons:
        return replace(header.row_format, columns=tuple(columns))
    causes = "; ".join(f"the column {header.headings[index]!r} {reason}" for index, reason in reasons.items())
    drafted = tuple(UNKNOWN if index in reasons else name for index, name in enumerate(columns))
    files = [file for file in file_index.get_files(".csv", ".tsv") if _read_header(file_index, file) == header]
    draft = format_columns_draft(
        file_index, build_sources(file_index, files), replace(header.row_format, columns=drafted)
    )
    raise UserError(f"In {path}, {causes}. Rename or remove that column, or use a sources.yaml. {draft}")


def _resolve_angle(heading: str, cells: list[str], columns: Sequence[str]) -> str:
    """Return the column name for the angles in `cells`: SKIP if all are 0, and UNKNOWN if they are ambiguous."""
    if not all(is_number(cell) for cell in cells if cell):
        return UNKNOWN
    max_angle = max(abs(parse_number(cell)) for cell in cells if cell)
    if not max_angle:
        return SKIP
    if find_box_columns(columns) != CENTER_SIZE or any(name.startswith("angle") for name in columns):
        return UNKNOWN
    if "rad" in heading:
        return "angle_radians"
    return "angle_degrees" if "deg" in heading or max_angle > math.ceil(math.tau) else UNKNOWN


def _is_known_heading(heading: str) -> bool:
    """Return whether `heading` is in `HEADINGS` or matches `METADATA_HEADING`."""
    normalized = _normalize_heading(heading)
    is_listed = any(normalized in names.split() for names in HEADINGS.values())
    return heading.isascii() and (is_listed or bool(METADATA_HEADING.fullmatch(normalized)))


def _could_be_partition(heading: str, cells: list[str]) -> bool:
    """Return whether an unread column has partition names, or is a flag such as fastai's `is_valid`."""
    values = {cell.lower() for cell in cells if cell}
    if _normalize_heading(heading).removeprefix("is") in PARTITION_ALIASES:
        return len(set(cells)) > 1
    partitions = set(map(PARTITION_ALIASES.get, values))
    if None in partitions:
        return "train" in partitions and len(values) <= MAX_PARTITION_COUNT
    return partitions != {"train"}


def _could_be_angle(heading: str, cells: list[str]) -> bool:
    """Return whether an unknown column has only numbers, and other ones than a flag's 0 and 1."""
    values = {cell for cell in cells if cell}
    if _is_known_heading(heading) or not all(map(is_number, values)):
        return False
    return not set(map(parse_number, values)) <= {0, 1}


def _could_be_class(heading: str, cells: list[str], classes: list[str] | None) -> bool:
    """Return whether an unread column could be the class. If `classes` were read, it must subdivide them."""
    normalized = _normalize_heading(heading)
    if classes is None:
        return normalized in HEADINGS["class"].split() or not _is_known_heading(heading)
    is_class_heading = normalized != "name" and normalized.rstrip("0123456789") in HEADINGS["class"].split()
    return is_class_heading and len(set(zip(classes, cells, strict=True))) > len(set(classes))


def _read_class_names(file_index: FileIndex) -> dict[str, str]:
    """Map Open Images class codes, such as /m/01g317, to the names in its class descriptions table."""
    files = [
        file
        for file in file_index.get_files(".csv")
        if re.search(r"class-descriptions|^classes\.", get_file_name(file))
    ]
    rows = (line.partition(",") for file in files for line in file_index.read_lines(file))
    return {code: name.strip('"') for code, _, name in rows if code.startswith("/")}
