"""Delimited text without a header: well-known presets, and any other format whose columns a sources.yaml names.

Layout and coordinates of each preset, in 0-based pixels unless --format has the suffix -1-based:
- visdrone: one file per image, with rows `xmin,ymin,width,height,keep,class,truncation,occlusion`.
- mot: one gt.txt per sequence, with rows `frame,track,xmin,ymin,width,height,keep,class,visibility`.
- dota: one file per image, with rows `x1 y1 x2 y2 x3 y3 x4 y4 class difficult`.
- retinanet: one file for all images, with rows `image,xmin,ymin,xmax,ymax,class`.
- corners: one file per image, with rows `class xmin ymin xmax ymax`, optionally followed by `difficult`.
"""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from detection.data.dataset import Dataset, DatasetNote
from detection.data.discovery.file_index import FileIndex, get_stem, is_inside
from detection.data.discovery.label_pairing import pair_labels_with_images
from detection.data.discovery.sources import AnnotationSource, Layout
from detection.data.formats.box_formats import convert_to_xyxy, is_inside_image, is_xyxy_by_variance
from detection.data.formats.columns import (
    CENTER_SIZE,
    CORNER_SIZE,
    CORNERS,
    PACKED,
    POINT_SIZE,
    SKIP,
    UNKNOWN,
    RowFormat,
    format_columns_draft,
    is_number,
    parse_annotations,
)
from detection.data.formats.image_lookup import build_sources
from detection.data.formats.reader import FormatReader, ImageAnnotation, has_image_stem
from detection.data.images import IMAGE_SUFFIXES, read_header
from detection.structures.boxes import compute_box_sizes
from detection.utils.errors import UserError
from detection.utils.files import read_text

TEXT_SUFFIXES = (".txt", ".csv", ".tsv")
MAX_INVERTED_FRACTION = 0.05  # of boxes read as corners; with more, the columns are probably something else
MAX_QUOTED_CHARACTERS = 200
NUMBER = r"-?\d+(?:\.\d*)?(?:[eE][-+]?\d+)?"
WORD = r"[^\s\d.,;+-][^\s,;]*"
SEPARATOR = r"(?:[,;\t] ?)"
IMAGE_FILE = rf"(?i:[^\r\n]+(?:{'|'.join(map(re.escape, IMAGE_SUFFIXES))}))\"?"
VISDRONE_CLASSES = "ignored pedestrian people bicycle car van truck tricycle awning-tricycle bus motor others"
MOT_CLASSES = (
    "pedestrian person_on_vehicle car bicycle motorbike non_motorized_vehicle static_person distractor occluder "
    "occluder_on_the_ground occluder_full reflection crowd"
)


class BoxRow(NamedTuple):
    """The first line of a file that looks like a box."""

    line_index: int
    text: str
    cells: list[str]


@dataclass(frozen=True)
class TextFormat:
    """An `AnnotationFormat` defined by a `RowFormat`. A preset also has regular expressions to identify its files."""

    name: str
    row_format: RowFormat
    row_pattern: str = ""  # if empty, every text file is in this format
    header_pattern: str = ""  # for the lines above the first row
    path_pattern: str = ""  # for the end of the path
    class_names: Mapping[int, str] = field(default_factory=dict)
    SUFFIXES: tuple[str, ...] = TEXT_SUFFIXES

    @property
    def HAS_FILE_PER_IMAGE(self) -> bool:
        return not self.row_format.has_image_column

    def has_signature(self, head: bytes) -> bool:
        """Return whether `head`, the start of a file, begins with a row of this preset."""
        header = rf"(?:(?:{self.header_pattern})\s+)*" if self.header_pattern else ""
        pattern = rf"\s*{header}(?:{self.row_pattern})[ \t]*(?:[\r\n]|\Z)"
        return bool(re.match(pattern, head.decode("utf-8-sig", errors="replace")))

    def find_files(self, file_index: FileIndex) -> list[str]:
        if not self.row_pattern:
            files = file_index.get_files(*self.SUFFIXES)
            return [file for file in files if self.row_format.has_image_column or has_image_stem(file_index, file)]
        if self.path_pattern:
            files = [file for file in file_index.get_files(*self.SUFFIXES) if re.search(self.path_pattern, file)]
            return [file for file in files if self.has_signature(file_index.read_head(file))]
        return self._build_reader().find_files(file_index)

    def detect_layout(self, file_index: FileIndex, files: list[str]) -> Layout:
        return self._build_reader().detect_layout(file_index, files)

    def read(self, file_index: FileIndex, layout: Layout) -> Dataset:
        """Read `layout`. A preset also checks its column order, names its classes, and notes the columns it read."""
        dataset = self._build_reader(layout.sources).read(file_index, layout)
        if layout.pixel_origin:
            dataset = self._subtract_origin(dataset)
        if not self.row_pattern or not layout.sources:
            return dataset
        if self.row_format.box_columns == CORNERS:
            self._require_corner_order(file_index, layout, dataset)
        if not layout.classes and all(name.isdecimal() for name in dataset.class_names):
            names = [self.class_names.get(int(name), name) for name in dataset.class_names]
            dataset = replace(dataset, class_names=tuple(names))
        action = f"read as {', '.join(self.row_format.columns)}"
        row_count = int(dataset.count_boxes_per_class().sum()) + dataset.count_ignore_regions()
        return dataset.add_notes([DatasetNote("row", layout.sources[0].annotations or ".", action, row_count)])

    def _build_reader(self, sources: Sequence[AnnotationSource] = ()) -> FormatReader:
        def read_annotations(file_index: FileIndex, path: Path) -> list[ImageAnnotation]:
            annotations = self._parse_file(path)
            if "frame" not in self.row_format.columns:
                return annotations
            directory = next(source.images for source in sources if file_index.root / source.annotations == path)
            return _resolve_frames(file_index, path, directory, annotations)

        return FormatReader(self.name, self.SUFFIXES, self.has_signature, read_annotations, self.HAS_FILE_PER_IMAGE)

    def _parse_file(self, path: Path) -> list[ImageAnnotation]:
        text = read_text(path)
        row_format = self.row_format
        if self.header_pattern:
            headers = takewhile(re.compile(rf"\s*(?:{self.header_pattern})?\s*").fullmatch, text.splitlines())
            row_format = replace(row_format, header_rows=len(list(headers)))
        return parse_annotations(path, text, row_format)

    def _subtract_origin(self, dataset: Dataset) -> Dataset:
        """Convert 1-based boxes. As in the VOC devkit, xmax and ymax are then the last pixel inside the box."""
        is_inclusive = self.row_format.box_columns not in (CENTER_SIZE, CORNER_SIZE, POINT_SIZE, PACKED)
        offsets = (1, 1, 0, 0) if is_inclusive else (1, 1, 1, 1)
        if dataset.boxes.task == "box":
            boxes = dataset.boxes.replace_boxes(dataset.boxes.xyxy - offsets)
        else:  # a vertex is the center of its pixel
            boxes = dataset.boxes.rescale(offset=-0.5 if is_inclusive else -1)
        return replace(dataset, boxes=boxes, pixel_origin=1)

    def _require_corner_order(self, file_index: FileIndex, layout: Layout, dataset: Dataset) -> None:
        """Raise UserError unless the values show that they are corners, since such a file has no header that does."""
        is_inverted = (compute_box_sizes(dataset.boxes.xyxy) < 0).any(1)
        if is_inverted.sum() > MAX_INVERTED_FRACTION * len(is_inverted):
            image_index = dataset.boxes.image_indices[is_inverted][0]
            reason = (
                f"Read as {', '.join(CORNERS)}, {is_inverted.sum():,} of {len(is_inverted):,} boxes are inverted, "
                "so the columns have another meaning."
            )
        elif layout.pixel_origin is None and _could_be_xywh(dataset):
            image_index = dataset.boxes.image_indices[0]
            reason = (
                f"The boxes fit their images both as {', '.join(CORNERS)} and as {', '.join(CORNER_SIZE)}. "
                f"For the first, pass --format {self.name}. For the second, use a sources.yaml."
            )
        else:
            return
        path = dataset.get_label_file(image_index)
        columns = tuple(UNKNOWN if name in CORNERS else name for name in self.row_format.columns)
        raise UserError(
            f"{path} has the first row {_list_lines(read_text(str(path)))[0]!r}. {reason} "
            + format_columns_draft(file_index, layout.sources, RowFormat(columns))
        )


class MotFormat(TextFormat):
    """MOTChallenge, whose columns after the seventh depend on the year."""

    def _parse_file(self, path: Path) -> list[ImageAnnotation]:
        text = read_text(path)
        if text.lstrip().partition("\n")[0].count(",") == 9:  # MOT15 has world coordinates, and only pedestrians
            return parse_annotations(path, text, RowFormat((*self.row_format.columns[:7], SKIP, SKIP, SKIP)), {"": "1"})
        labels = path.with_name("labels.txt")  # CVAT's export, whose class ids count from 1
        names = _list_lines(read_text(labels)) if labels.is_file() else []
        return parse_annotations(path, text, self.row_format, {str(index): name for index, name in enumerate(names, 1)})


TEXT_PRESETS = {
    preset.name: preset
    for preset in (
        TextFormat(
            "visdrone",
            RowFormat((*CORNER_SIZE, "keep", "class", SKIP, SKIP), delimiter=","),
            row_pattern=rf"(?:{NUMBER}, ?){{4}}[01], ?(?:\d|1[01]), ?[0-2], ?[0-2],?",
            class_names=dict(enumerate(VISDRONE_CLASSES.split())),
            SUFFIXES=(".txt",),
        ),
        MotFormat(
            "mot",
            RowFormat(("frame", SKIP, *CORNER_SIZE, "keep", "class", SKIP), delimiter=","),
            row_pattern=rf"\d+(?:, ?{NUMBER}){{8,9}}",
            path_pattern=r"(^|/)gt\.txt$",
            class_names=dict(enumerate(MOT_CLASSES.split(), 1)),
            SUFFIXES=(".txt",),
        ),
        TextFormat(
            "dota",
            RowFormat(("x1", "y1", "x2", "y2", "x3", "y3", "x4", "y4", "class", "difficult"), delimiter=" "),
            row_pattern=rf"(?:{NUMBER}[ \t]+){{8}}(?:{WORD}[ \t]+)*{WORD}(?:[ \t]+[0-2])?",
            header_pattern=r"(?:imagesource|gsd|acquisition dates):[^\r\n]*",
            SUFFIXES=(".txt",),
        ),
        TextFormat(
            "retinanet",
            RowFormat(("image", *CORNERS, "class")),
            row_pattern=rf"(?:{IMAGE_FILE}{SEPARATOR}{{5}}\s+)*+"  # images without objects
            rf"{IMAGE_FILE}(?:{SEPARATOR}\"?{NUMBER}\"?){{4}}{SEPARATOR}{WORD}[^,;\t\r\n]*{SEPARATOR}?",
        ),
        TextFormat(
            "corners",
            RowFormat(("class", *CORNERS, "difficult"), delimiter=" "),
            row_pattern=rf"(?!{IMAGE_FILE}\s)(?:{WORD}[ \t]+)+{NUMBER}(?:[ \t]+{NUMBER}){{3}}(?:[ \t]+difficult)?",
            SUFFIXES=(".txt",),
        ),
    )
}


def describe_unknown_text(file_index: FileIndex, files: Sequence[str]) -> str:
    """Return the error message for the first of `files` that has a row of box values, or "" if none has."""
    rows = {file: _find_box_row(file_index.read_head(file)) for file in files}
    candidates = [(file, row) for file, row in rows.items() if row]
    if not candidates:
        return ""
    first_file, first_box_row = candidates[0]
    cells = [cell.strip('"').lower() for cell in first_box_row.cells]
    columns = tuple("image" if cell.endswith(tuple(IMAGE_SUFFIXES)) else UNKNOWN for cell in cells)
    if has_image_stem(file_index, first_file):
        label_files = [file for file, _ in candidates if has_image_stem(file_index, file)]
        sources = pair_labels_with_images(file_index, label_files, file_index.images, ())
    else:
        sources = build_sources(file_index, [file for file, row in candidates if len(row.cells) == len(cells)])
    return (
        f"{file_index.root / first_file} is delimited text in an unknown format, and no header names its box "
        f"columns. Its first row is {first_box_row.text[:MAX_QUOTED_CHARACTERS]!r}. (A YOLO row is 'class x_center "
        "y_center width height', with coordinates from 0 to 1: divide pixels by the image's width or height.) "
        + format_columns_draft(file_index, sources, RowFormat(columns, first_box_row.line_index))
    )


def _could_be_xywh(dataset: Dataset) -> bool:
    """Return whether the boxes, which were read as corners, are as plausible as x, y, width, height."""
    boxes = dataset.boxes
    if not len(boxes) or is_xyxy_by_variance(boxes.xyxy):
        return False
    for image_index in np.flatnonzero(boxes.counts_per_image).tolist():
        try:
            image_size = read_header(dataset.get_image_path(image_index)).upright_size
        except OSError:
            return False
        xyxy = convert_to_xyxy(boxes.xyxy[boxes.get_image_slice(image_index)], "xywh")
        if not is_inside_image(xyxy, np.array(image_size)).all():
            return False
    return True


def _find_box_row(head: bytes) -> BoxRow | None:
    """Return the first line of `head` in which at least four cells, and a third of all cells, are numbers."""
    for index, line in enumerate(head.decode("utf-8-sig", errors="replace").splitlines()):
        for delimiter in ("\t", ";", ",", None):
            cells = [cell.strip() for cell in line.strip().rstrip(",;").split(delimiter)]
            if sum(is_number(cell.strip('"')) for cell in cells) >= max(4, len(cells) / 3):
                return BoxRow(index, line.strip(), cells)
    return None


def _list_lines(text: str) -> list[str]:
    """Return the stripped lines of `text` that are not blank."""
    return [line.strip() for line in text.splitlines() if line.strip()]


def _resolve_frames(
    file_index: FileIndex, path: Path, directory: str, annotations: list[ImageAnnotation]
) -> list[ImageAnnotation]:
    """Replace each annotation's frame number by the image in `directory` whose stem ends in that number."""
    images: dict[int, list[str]] = defaultdict(list)
    for image in file_index.images:
        match = is_inside(image, directory) and re.search(r"\d{1,18}$", get_stem(image))
        if match:
            images[int(match[0])].append(image)
    resolved = []
    for annotation in annotations:
        if not annotation.image.isdecimal():
            raise UserError(f"{path}: the frame {annotation.image!r} is not an integer. Correct the frame column.")
        matches = images.get(int(annotation.image)) or [f"{int(annotation.image):06d}.jpg"]
        if len(matches) > 1:
            raise UserError(
                f"{path}: frame {annotation.image} could be {matches[0]} or {matches[1]}. "
                "In a sources.yaml, set `images` to the directory of this sequence."
            )
        resolved.append(annotation._replace(image=matches[0]))
    if annotations and 0 in images and all(int(annotation.image) for annotation in annotations):
        raise UserError(
            f"{path} has no frame 0, but {images[0][0]} exists, so frame numbers and image numbers may be offset by "
            "one. If the file counts from 1, renumber the images from 1. Otherwise remove that image."
        )
    return resolved
