"""KITTI object detection.

Layout: one text file per image, such as label_2/000001.txt for image_2/000001.png.
Coordinates: a row is `class truncated occluded alpha left top right bottom`, in 0-based pixels, followed by seven or
eight values that are not read. The class DontCare marks an ignore region.
"""

import re
from collections.abc import Iterator
from pathlib import Path

from detection.data.discovery.file_index import FileIndex
from detection.data.formats.reader import ImageAnnotation
from detection.data.formats.records import BoxFlag
from detection.utils.errors import UserError
from detection.utils.files import read_text

NUMBER = re.compile(r"-?[\d.]+(?:[eE][-+]?\d+)?")
SIGNATURE = re.compile(rf"\A\s*[^\d\s][^\n:]*?(?:[ \t]+{NUMBER.pattern}){{14}}".encode())
STANDARD_FIELD_COUNT = 15
IGNORE_CLASS = "dontcare"


def read_annotations(file_index: FileIndex, path: Path) -> Iterator[ImageAnnotation]:
    objects = []
    for line_number, line in enumerate(read_text(path).splitlines(), 1):
        fields = line.split()
        if not fields:
            continue
        word_count = _count_class_words(fields)
        try:
            _, _, _, left, top, right, bottom = map(float, fields[word_count : word_count + 7])
        except ValueError as error:
            raise UserError(
                f"{path}, line {line_number}: {error}. "
                "A KITTI row starts with 'class truncated occluded alpha left top right bottom'."
            ) from error
        class_name = " ".join(fields[:word_count])
        flag = BoxFlag.IGNORE if class_name.lower() == IGNORE_CLASS else BoxFlag.NONE
        objects.append((class_name, (left, top, right, bottom), flag))
    yield ImageAnnotation("", objects)


def _count_class_words(fields: list[str]) -> int:
    """Return how many of a row's leading `fields` form its class name, which may contain spaces."""
    if len(fields) == STANDARD_FIELD_COUNT:
        return 1
    return next((index for index in range(1, len(fields)) if NUMBER.fullmatch(fields[index])), 1)
