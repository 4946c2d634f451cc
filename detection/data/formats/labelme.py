"""LabelMe.

Layout: one JSON file per image, with a list of `shapes`.
Coordinates: `points` are (x, y) in 0-based pixels. A rectangle has two opposite corners, a circle has its center and a
point on its circumference, and a polygon has its vertices. A mask has its window's first and last pixel, and
that window as a base64 PNG. The label __ignore__ marks an ignore region.
"""

import base64
import io
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from math import dist
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import Struct
from PIL import Image

from detection.data.discovery.file_index import FileIndex
from detection.data.formats.outlines import Outline, build_ellipse_mask, build_polygon_mask, build_window_mask
from detection.data.formats.reader import ImageAnnotation
from detection.data.formats.records import BoxFlag
from detection.data.formats.shapes import Shape, compute_ellipse_bounds, compute_point_bounds
from detection.utils.files import read_json

SIGNATURE = re.compile(rb'"shapes"\s*:\s*\[|"image(Path|Data)"\s*:|\A\W*version"[^,]*,\s*"flags"')
BOXLESS_TYPES = ("point", "points", "line", "linestrip")
IGNORE_LABEL = "__ignore__"
SHAPES_BY_TYPE: dict[str, Shape] = {
    "circle": "ellipse",
    "mask": "mask",
    "rotation": "rotated box",
    "oriented_rectangle": "rotated box",
}


class LabelMeShape(Struct, gc=False):
    label: str | int
    points: list[tuple[float, float]]
    shape_type: str | None = None  # early versions have only polygons, and omit it
    group_id: int | str | None = None
    mask: Any = None


class LabelMeFile(Struct, rename="camel"):
    shapes: list[LabelMeShape]
    image_width: float | None = None
    image_height: float | None = None


def read_annotations(file_index: FileIndex, path: Path) -> Iterator[ImageAnnotation]:
    """Yield the annotation of the file's image. Polygons with the same label and group are parts of one object."""
    content = read_json(path, LabelMeFile, "a LabelMe file")
    points_by_object: dict[tuple[str, object], list[Sequence[float]]] = defaultdict(list)
    shapes_by_object: dict[tuple[str, object], Shape] = {}
    parts_by_object: dict[tuple[str, object], list[LabelMeShape]] = defaultdict(list)
    boxless_types = []
    for index, shape in enumerate(content.shapes):
        points = shape.points
        shape_type = shape.shape_type or "polygon"
        if shape_type in BOXLESS_TYPES or len(points) < 2:
            boxless_types.append("point or line")
            continue
        if shape_type == "circle":
            radius = dist(points[0], points[1])
            left, top, right, bottom = compute_ellipse_bounds(*points[0], radius, radius)
            points = [(left, top), (right, bottom)]
        is_grouped = shape_type == "polygon" and shape.group_id is not None
        # The tuple distinguishes a group id from an equal index.
        object_key = (str(shape.label), (shape.group_id,) if is_grouped else index)
        points_by_object[object_key] += points
        parts_by_object[object_key].append(shape)
        if shape_type != "rectangle":
            shapes_by_object[object_key] = SHAPES_BY_TYPE.get(shape_type, "polygon")
    objects = [
        (label, compute_point_bounds(points), BoxFlag.IGNORE if label == IGNORE_LABEL else BoxFlag.NONE)
        for (label, _), points in points_by_object.items()
    ]
    size = (content.image_width or 0, content.image_height or 0)
    shapes = list(shapes_by_object.values())
    outlines = map(_build_outline, parts_by_object.values())
    yield ImageAnnotation("", objects, size, shapes=shapes, boxless_types=boxless_types, outlines=outlines)


def _build_outline(parts: list[LabelMeShape]) -> Outline:
    """Return the outline of one object. Only a polygon can have several `parts`."""
    shape = parts[0]
    points = shape.points
    if shape.shape_type == "rectangle":
        return None
    if shape.shape_type == "circle":
        radius = dist(points[0], points[1])
        return build_ellipse_mask(*points[0], radius, radius)
    if shape.shape_type == "mask":
        try:
            pixels = np.asarray(Image.open(io.BytesIO(base64.b64decode(shape.mask))).convert("L"))
        except (OSError, TypeError, SyntaxError, Image.DecompressionBombError) as error:
            raise ValueError(f"the mask of the shape {shape.label!r} is not a base64 PNG") from error
        left, top = points[0]
        return build_window_mask(pixels > 0, int(left), int(top))
    if SHAPES_BY_TYPE.get(shape.shape_type or "") == "rotated box" and len(points) == 4:
        return np.array(points)
    mask = build_polygon_mask(*(part.points for part in parts))
    return mask if mask.polygons else None  # two points of an unknown type define only a box
