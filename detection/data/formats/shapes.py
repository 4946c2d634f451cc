"""Annotation shapes that are reduced to their axis-aligned bounding boxes."""

from collections import Counter
from collections.abc import Iterable, Sequence
from math import cos, hypot, radians, sin
from typing import Literal, get_args

from detection.config.options import TaskName
from detection.data.dataset import DatasetNote
from detection.structures.boxes import convert_center_to_xyxy

Shape = Literal["polygon", "rotated box", "ellipse", "mask", "keypoint set"]
REDUCED_SHAPES = {"box": get_args(Shape), "obb": ("polygon", "ellipse", "mask"), "mask": ()}


def compute_point_bounds(points: Iterable[Sequence[float]]) -> tuple[float, ...]:
    """Return the xyxy box that encloses the (x, y) `points`."""
    x_values, y_values = zip(*points, strict=True)
    return min(x_values), min(y_values), max(x_values), max(y_values)


def compute_ellipse_bounds(x: float, y: float, radius_x: float, radius_y: float, degrees: float = 0) -> Sequence[float]:
    """Return the xyxy box that encloses an ellipse rotated by `degrees` about its center (`x`, `y`)."""
    cosine = cos(radians(degrees))
    sine = sin(radians(degrees))
    half_width = hypot(radius_x * cosine, radius_y * sine)
    half_height = hypot(radius_x * sine, radius_y * cosine)
    return convert_center_to_xyxy(x, y, 2 * half_width, 2 * half_height)


def build_shape_notes(file: str, shapes: Sequence[Shape], task: TaskName) -> list[DatasetNote]:
    """Return one note per type in `shapes`, the annotations of `file`, that `task` reduces to a box."""
    if not shapes:
        return []
    action = "read as oriented boxes" if task == "obb" else "read as plain boxes"
    totals = Counter(shapes).items()
    return [DatasetNote(shape, file, action, total) for shape, total in totals if shape in REDUCED_SHAPES[task]]
