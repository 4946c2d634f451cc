"""BDD100K and Scalabel.

Layout: a JSON list of frames, a Scalabel export with the key `frames`, or one JSON file per image.
Coordinates: `box2d` has x1, y1, x2 and y2 in 0-based pixels. `poly2d` has (x, y) vertices in pixels.
"""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from msgspec import Struct

from detection.data.discovery.file_index import FileIndex
from detection.data.formats.reader import ImageAnnotation
from detection.data.formats.records import LabeledBox
from detection.data.formats.shapes import Shape, compute_point_bounds
from detection.utils.errors import UserError
from detection.utils.files import read_json

SIGNATURE = re.compile(rb'"(box2d|poly2d|timeofday|videoName)"\s*:')
ROAD_CATEGORY = re.compile(r"lane(/.*)?|area/.*|drivable area")  # the labels of other tasks, in the same files


class Box(Struct, gc=False):
    x1: float
    y1: float
    x2: float
    y2: float


class Polygon(Struct, gc=False):
    vertices: list[tuple[float, float]]


class Attributes(Struct, gc=False):
    crowd: bool | None = None
    ignored: bool | None = None


class Label(Struct, gc=False):
    category: str | int
    box2d: Box | None = None
    poly2d: list[Polygon | tuple[float, float, Any]] | None = None  # with one file per image, a list of vertices
    attributes: Attributes | None = None


class Frame(Struct, gc=False):
    name: str = ""
    labels: list[Label] | None = None
    objects: list[Label] | None = None  # replaces `labels` with one file per image


class Document(Struct):
    frames: list[Frame]
    name: str = ""  # replaces the frame's name with one file per image


def read_annotations(file_index: FileIndex, path: Path) -> Iterator[ImageAnnotation]:
    """Yield one annotation per frame. A frame without `labels` is unlabeled, not background."""
    schema: Any = list[Frame] | Document
    content = read_json(path, schema, "a BDD100K label file")
    document = content if isinstance(content, Document) else Document(content)
    default_name = document.name if len(document.frames) == 1 else ""
    for frame_number, frame in enumerate(document.frames, 1):
        image = frame.name or default_name
        if not image:
            raise UserError(f"{path}, frame {frame_number} has no key 'name'. Set it to the name of the image file.")
        labels = frame.objects if frame.labels is None else frame.labels
        annotation = ImageAnnotation(image, None) if labels is None else _build_annotation(image, labels)
        yield annotation._replace(location=f"frame {frame_number}")


def _build_annotation(image: str, labels: Sequence[Label]) -> ImageAnnotation:
    objects: list[LabeledBox[str]] = []
    shapes: list[Shape] = []
    ignored_keys = []
    for label in labels:
        category = str(label.category)
        is_crowd = bool(label.attributes and (label.attributes.crowd or label.attributes.ignored))
        if label.box2d:
            objects.append((category, (label.box2d.x1, label.box2d.y1, label.box2d.x2, label.box2d.y2), is_crowd))
            continue
        if ROAD_CATEGORY.fullmatch(category):
            ignored_keys = ["poly2d"]
            continue
        vertices = _list_vertices(label)
        if not vertices:
            return ImageAnnotation(image, [], unreadable_type="label without 'box2d' or 'poly2d'")
        objects.append((category, compute_point_bounds(vertices), is_crowd))
        shapes.append("polygon")
    return ImageAnnotation(image, objects, shapes=shapes, ignored_keys=ignored_keys)


def _list_vertices(label: Label) -> list[tuple[float, float]]:
    """Return the (x, y) vertices of all polygons in the label's `poly2d`."""
    vertices = []
    for item in label.poly2d or ():
        vertices += item.vertices if isinstance(item, Polygon) else [item[:2]]
    return vertices
