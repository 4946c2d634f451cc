"""Converting the results of one Label Studio annotation to boxes. Coordinates are in percent of the upright image."""

from collections import defaultdict
from collections.abc import Sequence
from math import cos, radians, sin
from typing import Any

import numpy as np
from msgspec import Struct

from detection.data.formats.label_studio_brush import compute_brush_box, decode_brush_mask
from detection.data.formats.outlines import Outline, build_ellipse_mask, build_polygon_mask
from detection.data.formats.reader import ImageAnnotation
from detection.data.formats.records import BoxFlag, LabeledBox
from detection.data.formats.shapes import Shape, compute_ellipse_bounds, compute_point_bounds
from detection.structures.masks import RleMask


class Region(Struct, gc=False, rename={"radius_x": "radiusX", "radius_y": "radiusY"}):
    """One result. Its shape and labels are nested in `value` in a JSON export, and are top-level keys in JSON-MIN."""

    id: str | int | None = None
    to_name: str | None = None  # the name of the image's tag in the labeling configuration
    item_index: int | None = None  # the image's index, if that tag shows a list of images
    value: Region | None = None
    original_width: float | None = None
    original_height: float | None = None
    x: float | None = None
    y: float = 0
    width: float = 0
    height: float | None = None
    radius_x: float = 0
    radius_y: float = 0
    rotation: float | None = None
    points: Sequence[tuple[float, float]] = ()
    rle: Any = None
    rectanglelabels: Sequence[str | int] = ()
    polygonlabels: Sequence[str | int] = ()
    ellipselabels: Sequence[str | int] = ()
    brushlabels: Sequence[str | int] = ()
    labels: Sequence[str | int] = ()
    choices: Sequence[Any] = ()
    taxonomy: Sequence[Sequence[Any]] = ()

    def get_geometry_key(self) -> str:
        """Return a key that is equal for two results with the same shape."""
        box = self.x, self.y, self.width, self.height, self.radius_x, self.radius_y, self.rotation or 0
        return repr((box, self.points, self.rle))


def convert_results(image: str, results: Sequence[Region]) -> ImageAnnotation:
    """Merge the results that share an id into one region each: its shape and its class may be separate results."""
    declared_sizes = (
        (result.original_width, result.original_height or 0) for result in results if result.original_width
    )
    size = next(declared_sizes, (0, 0))
    results_by_region = defaultdict(list)
    for index, result in enumerate(results):
        results_by_region[result.id or (index,)].append(result)
    objects: list[LabeledBox[str]] = []
    shapes: list[Shape] = []
    object_values = []
    skipped_items = []
    boxless_types = []
    for region_results in results_by_region.values():
        values = [result.value or result for result in region_results]
        try:
            all_bounds = [_compute_bounds(value, size) for value in values]
        except ValueError, TypeError:
            return ImageAnnotation(image, [], unreadable_type="brush mask")
        bounds = next(filter(None, all_bounds), None)
        if bounds:
            percent_xyxy, shape = bounds
            object_values.append(values[all_bounds.index(bounds)] if shape else None)
            class_names = _get_class_names(values)
            class_name = class_names[0] if class_names else ""
            objects.append((class_name, [percent / 100 for percent in percent_xyxy], BoxFlag.NONE))
            if shape:
                shapes.append(shape)
            skipped_items += ["second label of a region"] * len(class_names[1:])
        elif any(value.x is not None for value in values):
            boxless_types.append("keypoint")
        elif any(result.original_width for result in region_results):  # a whole-image result has no size
            return ImageAnnotation(image, [], unreadable_type="region of an unknown type")
    return ImageAnnotation(
        image,
        objects,
        size,
        is_normalized=bool(objects),
        skipped_items=skipped_items,
        shapes=shapes,
        boxless_types=boxless_types,
        outlines=(_build_outline(value, size) if value else None for value in object_values),
    )


def _get_class_names(values: Sequence[Region]) -> list[str]:
    """Return a region's labels, or if it has none, its per-region choices and taxonomy leaves."""
    labels: list[Any] = []
    choices: list[Any] = []
    for value in values:
        labels += [
            *value.rectanglelabels,
            *value.polygonlabels,
            *value.ellipselabels,
            *value.brushlabels,
            *value.labels,
        ]
        choices += [*value.choices, *(path[-1] for path in value.taxonomy if path)]
    return list(dict.fromkeys(map(str, labels or choices)))


def _compute_bounds(value: Region, size: Sequence[float]) -> tuple[Sequence[float], Shape | None] | None:
    """Return a shape's xyxy box in percent, and its type unless that is a plain box. Return None if it has no area.

    A rotation is clockwise in pixels, so x is multiplied by the aspect ratio before it and divided after it.
    """
    aspect = size[0] / size[1] if all(size) else 1
    x = value.x or 0
    degrees = value.rotation or 0
    if value.rle is not None:
        width, height = size
        x1, y1, x2, y2 = compute_brush_box(list(value.rle), int(width), int(height))
        return (100 * x1 / width, 100 * y1 / height, 100 * x2 / width, 100 * y2 / height), "mask"
    if value.points:
        return compute_point_bounds(value.points), "polygon"
    if value.radius_x:
        left, top, right, bottom = compute_ellipse_bounds(
            x * aspect, value.y, value.radius_x * aspect, value.radius_y, degrees
        )
        return (left / aspect, top, right / aspect, bottom), "ellipse"
    if value.height is None:
        return None
    return compute_point_bounds(_compute_corners(value, aspect)), "rotated box" if degrees % 360 else None


def _compute_corners(value: Region, aspect: float) -> list[tuple[float, float]]:
    """Return the consecutive corners of a rectangle in percent. `aspect` is the image's width / height."""
    # A rectangle rotates about (x, y), and a negative width or height extends it to the other side of that corner.
    x = value.x or 0
    height = value.height or 0
    cosine = cos(radians(value.rotation or 0))
    sine = sin(radians(value.rotation or 0))
    offsets = (0, 0), (value.width, 0), (value.width, height), (0, height)
    return [(x + dx * cosine - dy * sine / aspect, value.y + dx * sine * aspect + dy * cosine) for dx, dy in offsets]


def _build_outline(value: Region, size: Sequence[float]) -> Outline:
    """Return the outline of a shape that is not a plain box, in fractions of the image's `size`."""
    if value.points:
        return build_polygon_mask(np.divide(value.points, 100))
    if not all(size):
        raise ValueError("a rotated box or an ellipse needs original_width and original_height")
    width, height = size
    to_fractions = np.array([[1 / width, 0, 0], [0, 1 / height, 0]])
    if value.rle is not None:
        return RleMask.from_array(decode_brush_mask(value.rle, int(width), int(height))).transform(to_fractions)
    if value.radius_x:
        x, y, radius_x, radius_y = (
            np.multiply([value.x or 0, value.y, value.radius_x, value.radius_y], [*size, *size]) / 100
        )
        return build_ellipse_mask(x, y, radius_x, radius_y, value.rotation or 0).transform(to_fractions)
    return np.divide(_compute_corners(value, width / height), 100)
