"""Apple Create ML.

Layout: a JSON list with one entry per image, in one file for the dataset or in one file per image.
Coordinates: `coordinates` has x, y, width and height in pixels, where (x, y) is the center of the box.
"""

import re
from collections.abc import Iterator
from pathlib import Path

from msgspec import Struct

from detection.data.discovery.file_index import FileIndex
from detection.data.formats.reader import ImageAnnotation
from detection.data.formats.records import BoxFlag
from detection.structures.boxes import convert_center_to_xyxy
from detection.utils.errors import UserError
from detection.utils.files import read_json

SIGNATURE = re.compile(
    rb'\A\W*\[\s*\{(?s:.*"coordinates"\s*:\s*\{|\s*"image(filename)?"[^{]*"annotations?"\s*:\s*\[\s*\])'
)


class Coordinates(Struct, gc=False):
    x: float
    y: float
    width: float
    height: float


class Annotation(Struct, gc=False):
    label: str | int
    coordinates: Coordinates


class ImageEntry(Struct, gc=False):
    """The annotations of one image. Both of its keys have two spellings."""

    image: str = ""
    imagefilename: str = ""
    annotations: list[Annotation] | None = None
    annotation: list[Annotation] | None = None


def read_annotations(file_index: FileIndex, path: Path) -> Iterator[ImageAnnotation]:
    for entry_number, entry in enumerate(read_json(path, list[ImageEntry], "a Create ML file"), 1):
        image = entry.image or entry.imagefilename
        if not image:
            raise UserError(f"{path}, entry {entry_number} has no key 'image'. Set it to the name of the image file.")
        objects = []
        for annotation in entry.annotations or entry.annotation or ():
            box = annotation.coordinates
            xyxy = convert_center_to_xyxy(box.x, box.y, box.width, box.height)
            objects.append((str(annotation.label), xyxy, BoxFlag.NONE))
        yield ImageAnnotation(image, objects, location=f"entry {entry_number}")
