"""Read and write text predictions: one file per class as in the VOC devkit, or one file per image as in YOLO."""

import math
import re
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from urllib.parse import quote, unquote

import numpy as np

from detection.data.dataset import Dataset
from detection.data.discovery.file_index import normalize_case
from detection.data.formats.columns import SKIP, WHITESPACE, RowFormat, detect_delimiter, is_number, split_rows
from detection.data.formats.yolo import MAX_NORMALIZED_VALUE
from detection.data.predictions.name_resolver import NameResolver
from detection.data.predictions.prediction_format import PredictionFormat
from detection.data.predictions.rows import KeyColumn, NameKey, PredictionRows
from detection.structures.instances import Instances, compute_offsets
from detection.utils.errors import UserError
from detection.utils.files import open_atomic, read_text

DEVKIT_FILE_STEM = re.compile(r"(?:(?:comp\d.*?_)?det_[^_]+|Task1)_(.+)")  # the class name; Task1 is DOTA's
DEVKIT_LINE_SYNTAX = "image score xmin ymin xmax ymax"
YOLO_LINE_SYNTAX = "class x_center y_center width height score"
CLASS_NAMES_FILE = "classes.txt"
BOX_NUMBER_COUNT = 5  # four coordinates and a score
MIN_POLYGON_NUMBER_COUNT = 7  # three points and a score
FIELD_COUNT = 1 + BOX_NUMBER_COUNT  # with the image or class that starts the line


def read_text_rows(path: Path, resolver: NameResolver) -> PredictionRows:
    """Read one text file or a directory of them. The file names show whether there is one per class or per image."""
    files = sorted(path.glob("[!.]*.[tT][xX][tT]")) if path.is_dir() else [path]
    if not files:
        raise UserError(
            f"{path} contains no .txt file. Pass a directory of VOC or YOLO results, or a COCO results file."
        )
    class_names_path = files[0].with_name(CLASS_NAMES_FILE)
    classes_by_file = {
        file: _parse_devkit_class(file, resolver) for file in files if file != class_names_path and file.is_file()
    }
    class_files = {file: name for file, name in classes_by_file.items() if name is not None}
    image_files = [file for file in classes_by_file if file not in class_files]
    for file in image_files:
        try:
            resolver.resolve_image_file(str(file))
        except LookupError as error:
            raise UserError(f"{file}: {error} Text results are named IMAGE.txt or comp4_det_SET_CLASS.txt.") from error
    if class_files and image_files:
        raise UserError(
            f"{next(iter(class_files))} is named after a class, but {image_files[0]} after an image. "
            "Put the per-class and the per-image files in separate directories."
        )
    if class_files:
        return _read_class_files(path, class_files, resolver)
    return _read_image_files(path, image_files, class_names_path, resolver)


def read_class_names(path: Path) -> tuple[str, ...]:
    """Read a file with one class name per line."""
    return tuple(read_text(path).strip().splitlines())


def write_voc_results(output_directory: Path, partition: str, dataset: Dataset, predictions: Instances) -> None:
    """Write one VOC devkit file per class. The prefix comp4 is the competition that allows pretrained backbones."""
    stems = [Path(file).stem for file in dataset.files.tolist()]
    if len(set(stems)) < len(stems):
        stems = [Path(file).with_suffix("").as_posix() for file in dataset.files.tolist()]
    safe_partition = re.sub(r"[^a-zA-Z0-9]", "-", partition)
    for label, class_name in enumerate(dataset.class_names):
        boxes = predictions[predictions.labels == label]
        # A box counts from 1, as in the VOC devkit. An oriented box is its corners from 0, as in DOTA's.
        coordinates = boxes.xyxy + np.array([1, 1, 0, 0]) if boxes.polygons is None else boxes.polygons.reshape(-1, 8)
        lines = [
            f"{stems[index]} {score} {' '.join(map(str, values))}\n"
            for index, score, values in zip(
                boxes.image_indices, boxes.scores.tolist(), coordinates.tolist(), strict=True
            )
        ]
        safe_class_name = re.sub(r"[^\w .-]", lambda match: quote(match[0], safe=""), class_name)
        with open_atomic(output_directory / f"comp4_det_{safe_partition}_{safe_class_name}.txt") as file:
            file.write("".join(lines).encode())


class _TextTable:
    """The lines of several files. Each line has a name, which is an image or a class, and then numbers."""

    def __init__(self, files: list[Path], line_syntax: str, is_known_name: Callable[[str], bool]) -> None:
        is_known_name = cache(is_known_name)
        self._files = files
        self._file_indices: list[int] = []
        self._line_numbers: list[int] = []
        self.number_counts: list[int] = []
        names = []
        numbers = []
        for file_index, file in enumerate(files):
            for line_number, name, line_values in _parse_lines(file, line_syntax, is_known_name):
                self._file_indices.append(file_index)
                self._line_numbers.append(line_number)
                self.number_counts.append(len(line_values))
                names.append(name)
                numbers += line_values
        self.names = KeyColumn.from_values(names)
        self.numbers = np.array(numbers, float)
        self.offsets = compute_offsets(np.array(self.number_counts, int))
        self.has_polygons = min(self.number_counts, default=0) >= MIN_POLYGON_NUMBER_COUNT

    def build_file_column(self, file_names: list[str]) -> KeyColumn:
        """Return a column that gives each row the entry of `file_names` for its file."""
        file_indices, key_indices = KeyColumn.from_values(self._file_indices)
        return KeyColumn([NameKey(file_names[index]) for index in file_indices], key_indices)

    def describe_row(self, row: int) -> str:
        return f"{self._files[self._file_indices[row]]}: line {self._line_numbers[row]}"


def _read_class_files(path: Path, classes_by_file: dict[Path, str], resolver: NameResolver) -> PredictionRows:
    """Read VOC devkit files, each of which has the predictions of one class."""
    table = _TextTable(
        list(classes_by_file), DEVKIT_LINE_SYNTAX, lambda name: normalize_case(name) in resolver.images_by_stem
    )
    images = table.names._replace(keys=[NameKey(name, may_be_id=True) for name in table.names.keys])
    classes = table.build_file_column(list(classes_by_file.values()))
    default_format = PredictionFormat(
        box_format="polygon" if table.has_polygons else "xyxy", box_units="pixels", score_column="second"
    )
    return PredictionRows(
        path, images, classes, table.numbers, table.offsets, default_format, table.describe_row, pixel_origin=1
    )


def _read_image_files(path: Path, files: list[Path], class_names_path: Path, resolver: NameResolver) -> PredictionRows:
    """Read YOLO-style files, each of which has the predictions of one image."""
    table = _TextTable(files, YOLO_LINE_SYNTAX, lambda name: resolver.classes.find(name) is not None)
    images = table.build_file_column(list(map(str, files)))
    classes = table.names._replace(keys=list(map(_parse_class_key, table.names.keys)))
    default_format = PredictionFormat(
        box_format="polygon" if table.has_polygons else "cxcywh",
        box_units="normalised",
        score_column="last",
        # A YOLO dataset's class ids can have gaps. For any other dataset, a YOLO model counts the classes in order.
        class_ids="data" if resolver.dataset.format == "yolo" else "order",
        class_names=read_class_names(class_names_path) if class_names_path.is_file() else None,
    )
    if not classes.has_ids() and _has_scores_before_pixels(table):
        default_format |= PredictionFormat(box_format="xyxy", box_units="pixels", score_column="second")
    return PredictionRows(path, images, classes, table.numbers, table.offsets, default_format, table.describe_row)


def _has_scores_before_pixels(table: _TextTable) -> bool:
    """Return whether the lines are 'name score left top right bottom', with values too large for YOLO's format."""
    if set(table.number_counts) != {BOX_NUMBER_COUNT}:
        return False
    scores, left, top, right, _ = table.numbers.reshape(-1, BOX_NUMBER_COUNT).T
    return bool(((scores >= 0) & (scores <= 1)).all() and np.max([left, top, right]) > MAX_NORMALIZED_VALUE)


def _parse_lines(
    file: Path, line_syntax: str, is_known_name: Callable[[str], bool]
) -> Iterator[tuple[int, str, list[float]]]:
    """Yield the line number, the name and the numbers of each nonblank line."""
    text = read_text(file)
    lines = text.splitlines()
    first_line = next(filter(str.strip, lines), "")
    delimiter = detect_delimiter(first_line.rstrip(",; "), FIELD_COUNT)
    if delimiter == WHITESPACE:
        rows = ((number, _split_line(line, is_known_name)) for number, line in enumerate(lines, 1) if line.strip())
    else:
        cell_rows = split_rows(file, text, RowFormat((SKIP,) * FIELD_COUNT, delimiter=delimiter))
        rows = ((number, (cells[0].strip(), list(filter(str.strip, cells[1:])))) for number, cells in cell_rows)
    for line_number, (name, fields) in rows:
        try:
            numbers = [float(field) for field in fields]
        except ValueError:
            numbers = []
        if len(numbers) < BOX_NUMBER_COUNT or not math.isfinite(sum(numbers)):
            line = lines[line_number - 1].strip()
            raise UserError(
                f"{file}: line {line_number} is {line[:100]!r}. Write each line as '{line_syntax}', with finite "
                "numbers separated by spaces."
            )
        yield line_number, name, numbers


def _split_line(line: str, is_known_name: Callable[[str], bool]) -> tuple[str, list[str]]:
    """Split a line into a name, which may contain spaces and end in a number, and five or more numeric fields."""
    head, *fields = line.strip().rsplit(maxsplit=BOX_NUMBER_COUNT)
    words = head.split()
    if len(words) == 1 or is_known_name(head):
        return head, fields
    word_count = len(words)
    while word_count > 1 and is_number(words[word_count - 1]):
        word_count -= 1
    prefixes = (" ".join(words[:count]) for count in range(word_count, min(word_count + 2, len(words))))
    name = next(filter(is_known_name, prefixes), None)
    if name is None:
        name = " ".join(words[:word_count])
        if word_count == len(words) - 1 and words[-1].isdecimal() and not is_number(name):  # as in "class 7"
            return head, fields
    return name, [*words[len(name.split()) :], *fields]


def _parse_devkit_class(file: Path, resolver: NameResolver) -> str | None:
    """Return the class that `file` is named after, or None if it is not a per-class file."""
    if normalize_case(file.stem) in resolver.images_by_stem:
        return None
    match = DEVKIT_FILE_STEM.fullmatch(file.stem)
    name = unquote(match[1] if match else file.stem)
    return name if match or resolver.classes.find(name) is not None else None


def _parse_class_key(field: str) -> int | float | NameKey:
    """Parse the first field of a YOLO line as a class id, or else as a class name."""
    try:
        number = float(field)
    except ValueError:
        return NameKey(field)
    return int(number) if number.is_integer() else number
