"""The outlines that annotation files store, and their conversion to the `Instances` column of a task."""

from collections.abc import Iterable, Sequence
from math import radians
from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import ArrayLike

from detection.config.options import TaskName
from detection.structures.instances import Instances
from detection.structures.masks import FOREGROUND, GridMask, Mask, PolygonMask, RleMask, build_mask_column
from detection.structures.polygons import (
    compute_polygon_bounds,
    convert_boxes_to_polygons,
    convert_rotated_to_polygons,
    make_polygons_convex,
)

# A mask, the (4, 2) corners of a rotated box, or None for a plain box.
type Outline = Mask | np.ndarray | None

GEOMETRY_NAMES = {"obb": "rotated box or polygon", "mask": "polygon or mask"}
ELLIPSE_VERTEX_COUNT = 64
MAX_COORDINATE = 1e6  # rasterizing a polygon allocates memory in proportion to its perimeter


class CocoRle(Struct, gc=False):
    size: tuple[int, int]  # height and width
    counts: str | list[int]


CocoSegmentation = list[list[float] | float] | CocoRle | None


def build_polygon_mask(*polygons: ArrayLike) -> PolygonMask:
    """Return the union of `polygons`, each given as (K, 2) points or as x1, y1, x2, y2, ..."""
    arrays = [np.asarray(polygon, np.float64) for polygon in polygons]
    for values in arrays:
        if values.size % 2:
            raise ValueError(f"a polygon has {values.size} coordinates, but needs an x and a y for each vertex")
        largest = abs(values).max(initial=0)
        if not largest <= MAX_COORDINATE:
            raise ValueError(f"a polygon has a coordinate of magnitude {largest:g}; the limit is {MAX_COORDINATE:,.0f}")
    return PolygonMask.from_points(arrays)


def build_ellipse_mask(x: float, y: float, radius_x: float, radius_y: float, degrees: float = 0) -> PolygonMask:
    """Approximate an ellipse that is rotated clockwise by `degrees` about its center (`x`, `y`)."""
    # Half a step makes four edges parallel to the axes, so that the fitted oriented box has the ellipse's angle.
    angles = (np.arange(ELLIPSE_VERTEX_COUNT) + 0.5) * 2 * np.pi / ELLIPSE_VERTEX_COUNT
    points = (radius_x * np.cos(angles) + 1j * radius_y * np.sin(angles)) * np.exp(1j * radians(degrees))
    return build_polygon_mask(np.column_stack([x + points.real, y + points.imag]))


def build_window_mask(pixels: np.ndarray, left: int, top: int) -> RleMask:
    """Encode the boolean `pixels` of a window whose top left corner is at (`left`, `top`) in the image."""
    height, width = pixels.shape
    grid_mask = GridMask(pixels.astype(np.uint8) * FOREGROUND, np.array([[1.0, 0, left], [0, 1, top]]))
    return grid_mask.encode((max(left + width, 1), max(top + height, 1)))


def build_rotated_corners(xyxy: Sequence[float], degrees: float) -> np.ndarray:
    """Return the corners of the box `xyxy`, rotated clockwise by `degrees` about its center."""
    left, top, right, bottom = xyxy
    rotated_box = (left + right) / 2, (top + bottom) / 2, right - left, bottom - top, radians(degrees)
    return convert_rotated_to_polygons(rotated_box)[0]


def parse_coco_segmentation(segmentation: CocoSegmentation) -> Mask | None:
    """Convert COCO's polygons or RLE. Return None if there are neither."""
    if isinstance(segmentation, CocoRle):
        height, width = segmentation.size
        return RleMask.from_coco(segmentation.counts, (width, height))
    if not segmentation or not any(segmentation):
        return None
    polygons: Any = segmentation if isinstance(segmentation[0], list) else [segmentation]
    return build_polygon_mask(*polygons)


def build_coco_segmentations(instances: Instances, image_sizes: np.ndarray | None = None) -> list[Any]:
    """Return the `segmentation` of each row. Without `image_sizes`, an RLE keeps its own size."""
    if instances.polygons is not None:
        return instances.polygons.reshape(-1, 1, 8).tolist()
    if instances.masks is None:
        return [[] for _ in range(len(instances))]
    if image_sizes is None:
        return [mask.to_coco(_get_extent(mask)) for mask in instances.masks]
    sizes = image_sizes[instances.image_indices].tolist()
    return [mask.to_coco(tuple(size)) for mask, size in zip(instances.masks, sizes, strict=True)]


def denormalize_outline(outline: Outline, image_size: Sequence[float]) -> Outline:
    """Scale `outline` from fractions of `image_size` (width, height) to pixels."""
    width, height = image_size
    if not isinstance(outline, Mask):
        return None if outline is None else outline * (width, height)
    mask = outline.transform(np.array([[width, 0, 0], [0, height, 0]]))
    return mask if isinstance(mask, PolygonMask) else mask.encode((int(width), int(height)))


def has_geometry(outline: Outline, task: TaskName) -> bool:
    """Return whether `outline` defines the geometry of `task`. A mask defines an oriented box, but not the reverse."""
    return isinstance(outline, Mask) if task == "mask" else outline is not None


def describe_missing_geometry(subject: str, task: TaskName) -> str:
    """Return the error message for `subject`, a file and the objects in it that lack the geometry of `task`."""
    return (
        f"{subject} has no {GEOMETRY_NAMES[task]}, which --task {task} requires. "
        "Add it, or export a format that stores it, or pass --task box."
    )


def build_geometry_columns(outlines: Iterable[Outline], xyxy: np.ndarray, task: TaskName) -> dict[str, np.ndarray]:
    """Return `xyxy` and the column of `task`, as arguments of `Instances.from_rows`.

    A row without an outline, such as an ignore region, gets that of its box. A NaN box gets the bounds of its outline.
    """
    if task == "box":
        return {"xyxy": xyxy}
    rows = zip(outlines, xyxy, strict=True)
    if task == "obb":
        corners = [convert_boxes_to_polygons(box)[0] if item is None else _fit_corners(item) for item, box in rows]
        polygons = make_polygons_convex(corners)
        return {"xyxy": compute_polygon_bounds(polygons), "polygons": polygons}
    masks = build_mask_column(item if isinstance(item, Mask) else PolygonMask.from_box(box) for item, box in rows)
    xyxy = xyxy.copy()
    for row in np.flatnonzero(np.isnan(xyxy[:, 0])):
        xyxy[row] = masks[row].compute_bounds()
    return {"xyxy": xyxy, "masks": masks}


def _get_extent(mask: Mask) -> tuple[int, int]:
    """Return the size of an image that contains `mask`."""
    if isinstance(mask, RleMask):
        return mask.image_size
    right, bottom = np.ceil(mask.compute_bounds()[2:]).clip(1).astype(int).tolist()
    return right, bottom


def _fit_corners(outline: Mask | np.ndarray) -> np.ndarray:
    """Return the corners of a quadrilateral, or else those of the smallest rectangle that encloses `outline`."""
    import cv2

    if not isinstance(outline, Mask):
        return outline
    polygons = outline.to_polygons(_get_extent(outline))
    if not polygons:
        return np.zeros((4, 2))
    points = np.concatenate(polygons)
    if len(points) == 4 or (len(points) == 5 and (points[0] == points[4]).all()):
        return points[:4]
    center, size, degrees = cv2.minAreaRect(points.astype(np.float32))
    return convert_rotated_to_polygons([*center, *size, radians(degrees)])[0]
