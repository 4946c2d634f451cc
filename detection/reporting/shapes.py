"""Drawing oriented boxes and masks, on an image or in SVG."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from detection.structures.instances import Instances

MASK_OPACITY = 0.4
SUBPIXEL_BITS = 4
OUTLINE_TOLERANCE = 0.002  # of the image's longer side; simplified outlines keep a report small


def draw_shapes(
    image: np.ndarray,
    instances: Instances,
    colors: Sequence[Sequence[int]],
    scale: ArrayLike = 1.0,
    line_width: int = 2,
) -> None:
    """Draw the polygons or masks of one image's `instances`, if any, on the RGB `image` in place.

    `colors` has one RGB color per row. `scale`, a number or (x, y), maps their coordinates to the pixels of `image`.
    """
    import cv2

    instances = instances.rescale(scale)
    if instances.polygons is not None:
        corners = ((instances.polygons - 0.5) * 2**SUBPIXEL_BITS).round().astype(np.int32)
        for polygon, color in zip(corners, colors, strict=True):
            cv2.polylines(image, [np.asarray(polygon)], True, tuple(color), line_width, cv2.LINE_AA, SUBPIXEL_BITS)
    if instances.masks is not None:
        height, width = image.shape[:2]
        for mask, color in zip(instances.masks, colors, strict=True):
            decoded = mask.encode((width, height)).decode()
            left, top = decoded.matrix[:, 2].astype(int)
            pixels = np.ascontiguousarray(decoded.grid)
            window = image[top : top + pixels.shape[0], left : left + pixels.shape[1]]
            is_inside = pixels > 0
            window[is_inside] = (1 - MASK_OPACITY) * window[is_inside] + MASK_OPACITY * np.array(color)
            window[is_inside & (cv2.erode(pixels, np.ones((3, 3), np.uint8), borderValue=(0,)) == 0)] = color


def format_svg_outline(instances: Instances, row: int, image_size: tuple[int, int]) -> str:
    """Return the SVG path data of one row's oriented box or mask, or an empty string if it has only a box."""
    if instances.masks is not None:
        import cv2

        tolerance = OUTLINE_TOLERANCE * max(image_size)
        polygons = instances.masks[row].to_polygons(image_size)
        outlines = [cv2.approxPolyDP(points.astype(np.float32), tolerance, closed=True) for points in polygons]
    else:
        outlines = [] if instances.polygons is None else [instances.polygons[row]]
    return "".join(f"M{' '.join(f'{value:.1f}' for value in points.flat)}Z" for points in outlines)
