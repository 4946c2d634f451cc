"""The rules of --group-by: a regular expression on file names, a table, or a field of COCO's image records."""

import csv
import io
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from detection.data.dataset import Dataset
from detection.data.discovery.file_index import get_file_name, get_stem
from detection.data.formats.coco_writer import match_rows_to_images
from detection.utils.errors import UserError, suggest_closest
from detection.utils.files import read_json, read_text

MAX_HEADER_LINE = 100
DELIMITERS = ",;\t|"
INVISIBLE_CHARACTERS = re.compile("[\\xad\\u200b-\\u200f\\u202a-\\u202e\\u2060\\ufeff]")

type _Normalizer = Callable[[str], str]


class _CocoImages(msgspec.Struct):
    images: list[dict[str, Any]]


class _TableRow(NamedTuple):
    line_number: int
    image: str
    group: str


def get_group_names(
    dataset: Dataset, group_by: str, allow_unknown_images: bool = False, *, keep_case: bool = False
) -> Sequence[Hashable | None]:
    """Return the name of each image's group under the rule `group_by`, or None if it has none."""
    normalize = _remove_invisible_differences if keep_case else normalize_name
    if group_by.startswith("field:"):
        return _read_names_from_field(dataset, group_by.removeprefix("field:"), normalize)
    if is_group_table(group_by):
        return _read_names_from_table(dataset, Path(group_by), allow_unknown_images, normalize)
    return _extract_names_by_pattern(dataset, group_by, normalize)


def is_group_table(group_by: str) -> bool:
    return group_by.lower().endswith((".csv", ".tsv", ".txt")) or os.path.isfile(group_by)  # noqa: PTH113  (never raises)


def build_image_lookup(dataset: Dataset) -> dict[str, int]:
    """Map each image's path to its index, and also its file name, stem and id where those are unique."""
    paths = dataset.files.tolist()
    indices_by_name = defaultdict(set)
    for image_index, (path, image_id) in enumerate(zip(paths, dataset.image_ids, strict=True)):
        for name in (get_file_name(path), get_stem(path), str(image_id)):
            indices_by_name[name].add(image_index)
    index_by_name = {name: indices.pop() for name, indices in indices_by_name.items() if len(indices) == 1}
    return index_by_name | {path: image_index for image_index, path in enumerate(paths)}


def normalize_name(name: str) -> str:
    """Remove differences in letter case, whitespace, invisible characters and Unicode normalization form."""
    return " ".join(unicodedata.normalize("NFKC", INVISIBLE_CHARACTERS.sub("", name)).casefold().split())


def _remove_invisible_differences(name: str) -> str:
    return " ".join(unicodedata.normalize("NFC", INVISIBLE_CHARACTERS.sub("", name)).split())


def _extract_names_by_pattern(
    dataset: Dataset, expression: str, normalize: _Normalizer
) -> list[tuple[str, ...] | None]:
    """Return the capture groups, or else the whole match, in each file name. An `expression` with / matches paths."""
    try:
        pattern = re.compile(expression)
    except re.error as error:
        raise UserError(f"--group-by {expression} is not a valid regular expression: {error}.") from error
    files = [file if "/" in expression else get_file_name(file) for file in dataset.files.tolist()]
    matches = map(pattern.search, files)
    names = [tuple(map(normalize, match.groups("") or [match[0]])) if match else None for match in matches]
    if not any(names):
        raise UserError(
            f"--group-by {expression} matches no file name (first: {files[0]}). "
            "Pass a regular expression that matches, a FILE.csv, or field:NAME for a COCO image field."
        )
    return names


def _read_names_from_field(dataset: Dataset, field: str, normalize: _Normalizer) -> list[str | None]:
    if dataset.format != "coco":
        raise UserError(
            f"--group-by field:{field} needs COCO data, but {dataset.root} has the format {dataset.format}. "
            "Pass a regular expression or a FILE.csv instead."
        )
    rows = [row for path in dataset.sources for row in read_json(path, _CocoImages, "a COCO file").images]
    is_in_dataset = match_rows_to_images(dataset, ((row["id"], row.get("file_name")) for row in rows)) >= 0
    values = [row.get(field) for row in compress(rows, is_in_dataset)]
    names = [None if value in (None, "") else normalize(str(value)) for value in values]
    if not any(names):
        hint = suggest_closest(field, rows[0]) or f" The first image has the fields {', '.join(rows[0])}."
        raise UserError(f"--group-by field:{field}: no image in {dataset.sources[0]} has a value for {field!r}.{hint}")
    return names


def _read_names_from_table(
    dataset: Dataset, path: Path, allow_unknown_images: bool, normalize: _Normalizer
) -> list[str | None]:
    # macOS stores file names in decomposed form.
    lookup = {unicodedata.normalize("NFC", name): index for name, index in build_image_lookup(dataset).items()}
    name_by_image: dict[int, str] = {}
    unknown_rows = []
    for row in _read_table(path):
        image_name = unicodedata.normalize("NFC", row.image).replace("\\", "/")
        image_index = lookup.get(image_name, lookup.get(get_file_name(image_name)))
        group_name = normalize(row.group)
        if image_index is None:
            unknown_rows.append(row._replace(image=image_name))
        elif name_by_image.setdefault(image_index, group_name) != group_name:
            raise UserError(
                f"{path}, line {row.line_number}: {image_name} has another group on an earlier line. "
                "Remove one of the two lines."
            )
    # Extra rows are harmless if every image has a row. Otherwise they may be misspellings of the remaining images.
    if unknown_rows and len(name_by_image) < len(dataset) and not allow_unknown_images:
        row = unknown_rows[0]
        raise UserError(
            f"{path}, line {row.line_number}: {row.image!r} matches no image of {dataset.root}, or more than one. "
            f"Write the image's relative path, such as {dataset.files[0]}, or remove the line."
        )
    if not any(name_by_image.values()):
        raise UserError(f"--group-by {path} assigns no group to any image. Fill in its 'group' column.")
    return [name_by_image.get(image_index) or None for image_index in range(len(dataset))]


def _read_table(path: Path) -> list[_TableRow]:
    """Return the rows below the header that name an image."""
    if not path.exists():
        raise UserError(f"--group-by {path} does not exist. Pass a table with the columns image and group.")
    lines = list(io.StringIO(read_text(path), newline=""))
    header_index, delimiter = _find_header(path, lines)
    # Without `strict`, an unclosed quote would silently turn all later rows into one cell.
    reader = csv.reader(lines[header_index:], delimiter=delimiter, skipinitialspace=True, strict=True)
    rows = []
    line_number = header_index + 1
    try:
        column_names = list(map(normalize_name, next(reader)))
        for cells in reader:
            line_number = header_index + reader.line_num
            values = dict(zip(column_names, map(str.strip, cells), strict=False))
            if values.get("image"):
                rows.append(_TableRow(line_number, values["image"], values.get("group", "")))
    except csv.Error as error:
        raise UserError(
            f'{path}, line {line_number + 1}: a cell has an opening quote (") but no closing quote. '
            "Close the quote, or remove it."
        ) from error
    return rows


def _find_header(path: Path, lines: list[str]) -> tuple[int, str]:
    """Return the index of the first line that names the columns image and group, and its delimiter."""
    for index, line in enumerate(lines[:MAX_HEADER_LINE]):
        for delimiter in DELIMITERS:
            if {"image", "group"} <= {normalize_name(cell).strip('"') for cell in line.split(delimiter)}:
                return index, delimiter
    raise UserError(f"--group-by {path} has no header with the columns image and group. Add the line: image,group")
