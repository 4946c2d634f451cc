"""The mask of one object, in three immutable representations. Their memory follows the object's size.

Sizes are (width, height), and a matrix is a 2 × 3 affine transform of coordinates that refer to pixel edges.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from detection.structures.polygons import compute_polygon_area, compute_polygon_bounds, convert_boxes_to_polygons

FOREGROUND = 255  # in a GridMask; a pixel belongs to the object if its interpolated value is above half of this

type Size = tuple[int, int]


class Mask(ABC):
    """The pixels of one object, in the coordinates of its image."""

    __slots__ = ()

    @abstractmethod
    def compute_bounds(self) -> np.ndarray:
        """Return the xyxy bounds, which are all 0 for an empty mask."""

    @abstractmethod
    def compute_area(self) -> float:
        """Return the area in pixels."""

    @abstractmethod
    def transform(self, matrix: np.ndarray) -> Mask:
        """Return the mask in the coordinates that `matrix` maps to, without resampling it."""

    @abstractmethod
    def encode(self, image_size: Size) -> RleMask:
        """Rasterize the part of the mask that lies in an image of `image_size`."""

    def to_polygons(self, image_size: Size) -> list[np.ndarray]:
        """Return (K, 2) outlines that rasterize to the mask. Each hole is joined to its outline by a cut."""
        grid_mask = self.encode(image_size).decode()
        return [outline + grid_mask.matrix[:, 2] for outline in _trace_outlines(grid_mask.grid > 0)]

    def to_coco(self, image_size: Size) -> list[list[float]] | dict[str, Any]:
        """Return the value of a COCO annotation's `segmentation`."""
        rle = self.encode(image_size).rle
        return {"size": rle["size"], "counts": rle["counts"].decode()}

    def to_array(self, image_size: Size) -> np.ndarray:
        """Return a boolean array of the whole image, height × width."""
        runs = _decompress_runs(self.encode(image_size).counts)
        return (np.arange(len(runs)) % 2 == 1).repeat(runs).reshape(image_size).T


@dataclass(frozen=True, slots=True, eq=False)
class PolygonMask(Mask):
    """The union of polygons, which pycocotools rasterizes."""

    polygons: tuple[np.ndarray, ...]  # each (K, 2) float64, with K >= 3

    @classmethod
    def from_points(cls, polygons: Iterable[ArrayLike]) -> Self:
        """Take each polygon as (K, 2) points or as x1, y1, x2, y2, ... Those with fewer than 3 points are omitted."""
        arrays = [np.asarray(polygon, np.float64).reshape(-1, 2) for polygon in polygons]
        return cls(tuple(points for points in arrays if len(points) >= 3))

    @classmethod
    def from_box(cls, xyxy: ArrayLike) -> Self:
        return cls.from_points(convert_boxes_to_polygons(xyxy))

    def compute_bounds(self) -> np.ndarray:
        return compute_polygon_bounds(np.concatenate(self.polygons)) if self.polygons else np.zeros(4)

    def compute_area(self) -> float:
        return float(sum(map(compute_polygon_area, self.polygons)))

    def transform(self, matrix: np.ndarray) -> PolygonMask:
        return PolygonMask(tuple(points @ matrix[:, :2].T + matrix[:, 2] for points in self.polygons))

    def encode(self, image_size: Size) -> RleMask:
        from pycocotools import mask as coco_mask

        if not self.polygons:
            return RleMask.from_array(np.zeros((0, 0), np.bool_), image_size=image_size)
        width, height = map(int, image_size)
        parts = coco_mask.frPyObjects([points.ravel() for points in self.polygons], height, width)
        return RleMask(coco_mask.merge(parts)["counts"], (width, height))

    def to_polygons(self, image_size: Size) -> list[np.ndarray]:
        return list(self.polygons)

    def to_coco(self, image_size: Size) -> list[list[float]]:
        return [points.ravel().tolist() for points in self.polygons]


@dataclass(frozen=True, slots=True)
class RleMask(Mask):
    """COCO's compressed run-length encoding (RLE), whose length is proportional to the object's outline."""

    counts: bytes
    image_size: Size

    @classmethod
    def from_coco(cls, counts: str | bytes | Sequence[int], image_size: Size) -> Self:
        """Take the `counts` of a COCO RLE. Raise ValueError unless they cover exactly `image_size`."""
        width, height = map(int, image_size)
        if isinstance(counts, str):
            counts = counts.encode()
        runs = _decompress_runs(counts) if isinstance(counts, bytes) else np.asarray(counts, np.int64)
        if runs.ndim != 1 or (runs < 0).any() or runs.sum() != width * height:
            raise ValueError(f"the RLE counts do not cover the mask's size of {width} × {height} pixels")
        return cls(counts if isinstance(counts, bytes) else _compress_runs(runs, (width, height)), (width, height))

    @classmethod
    def from_array(cls, pixels: np.ndarray, origin: Sequence[int] = (0, 0), image_size: Size | None = None) -> Self:
        """Encode boolean `pixels`: the whole image, or a window inside it whose top left corner is `origin`."""
        width, height = map(int, pixels.shape[::-1] if image_size is None else image_size)
        padded = np.zeros((pixels.shape[1], pixels.shape[0] + 2), np.bool_)
        padded[:, 1:-1] = pixels.T
        columns, rows = np.divmod(np.flatnonzero(padded[:, 1:] != padded[:, :-1]), pixels.shape[0] + 1)
        changes = (columns + origin[0]) * height + rows + origin[1]
        if len(pixels) == height:  # a run that continues in the next column has two changes at one position
            positions, repeats = np.unique(changes, return_counts=True)
            changes = positions[repeats == 1]
        boundaries = np.concatenate([[0], changes[changes < width * height], [width * height]])
        return cls(_compress_runs(boundaries[1:] - boundaries[:-1], (width, height)), (width, height))

    @property
    def rle(self) -> Any:
        """The argument of pycocotools' mask functions."""
        return {"size": [self.image_size[1], self.image_size[0]], "counts": self.counts}

    def compute_bounds(self) -> np.ndarray:
        from pycocotools import mask as coco_mask

        left, top, width, height = coco_mask.toBbox(self.rle)
        return np.array([left, top, left + width, top + height])

    def compute_area(self) -> float:
        from pycocotools import mask as coco_mask

        return float(coco_mask.area(self.rle))

    def transform(self, matrix: np.ndarray) -> GridMask:
        return self.decode().transform(matrix)

    def encode(self, image_size: Size) -> RleMask:
        return self if tuple(image_size) == self.image_size else self.decode().encode(image_size)

    def decode(self) -> GridMask:
        """Return the pixels inside the mask's bounds."""
        left, top, right, bottom = self.compute_bounds().astype(int).tolist()
        width = max(right - left, 1)
        height = max(bottom - top, 1)
        changes = np.cumsum(_decompress_runs(self.counts))[:-1]
        columns, rows = np.divmod(changes, self.image_size[1])
        positions = ((columns - left) * height + (rows - top).clip(0, height)).clip(0, width * height)
        runs = np.diff(positions, prepend=0, append=width * height)
        values = (np.arange(len(runs)) % 2 * FOREGROUND).astype(np.uint8)
        return GridMask(values.repeat(runs).reshape(width, height).T, np.array([[1.0, 0, left], [0, 1, top]]))


@dataclass(frozen=True, slots=True, eq=False)
class GridMask(Mask):
    """A window of values at any resolution, such as a network's output, which is interpolated bilinearly."""

    grid: np.ndarray  # uint8, from 0 to FOREGROUND
    matrix: np.ndarray  # from the grid's coordinates to the image's

    @classmethod
    def from_box(cls, grid: np.ndarray, xyxy: np.ndarray) -> Self:
        """Stretch `grid` over the box `xyxy`."""
        left, top, right, bottom = xyxy.tolist()
        row_count, column_count = grid.shape
        return cls(grid, np.array([[(right - left) / column_count, 0, left], [0, (bottom - top) / row_count, top]]))

    def compute_bounds(self) -> np.ndarray:
        rows, columns = np.nonzero(self.grid > FOREGROUND // 2)
        if not len(rows):
            return np.zeros(4)
        return self._map_box([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])

    def compute_area(self) -> float:
        return float(np.count_nonzero(self.grid > FOREGROUND // 2) * abs(np.linalg.det(self.matrix[:, :2])))

    def transform(self, matrix: np.ndarray) -> GridMask:
        combined = matrix[:, :2] @ self.matrix
        combined[:, 2] += matrix[:, 2]
        return GridMask(self.grid, combined)

    def encode(self, image_size: Size) -> RleMask:
        import cv2

        bounds = self._map_box([0, 0, *self.grid.shape[::-1]])
        left, top, right, bottom = bounds.round().clip(0, [*image_size, *image_size]).astype(int).tolist()
        if right <= left or bottom <= top:
            return RleMask.from_array(np.zeros((0, 0), np.bool_), image_size=image_size)
        matrix = self.matrix.copy()
        matrix[:, 2] += matrix[:, :2].sum(axis=1) / 2 - (left + 0.5, top + 0.5)  # OpenCV refers to pixel centers
        # An axis-aligned grid fills the window, so its outermost values extend to the window's edges.
        border = cv2.BORDER_CONSTANT if matrix[0, 1] or matrix[1, 0] else cv2.BORDER_REPLICATE
        window = cv2.warpAffine(self.grid, matrix, (right - left, bottom - top), borderMode=border)
        return RleMask.from_array(window > FOREGROUND // 2, (left, top), image_size)

    def _map_box(self, xyxy: ArrayLike) -> np.ndarray:
        return compute_polygon_bounds(convert_boxes_to_polygons(xyxy)[0] @ self.matrix[:, :2].T + self.matrix[:, 2])


def build_mask_column(masks: Iterable[Mask]) -> np.ndarray:
    """Return `masks` as the object array that `Instances.masks` holds."""
    return np.fromiter(masks, object)


def _compress_runs(runs: np.ndarray, image_size: Size) -> bytes:
    from pycocotools import mask as coco_mask

    width, height = image_size
    rle: Any = {"size": [height, width], "counts": runs}
    return coco_mask.frPyObjects(rle, height, width)["counts"]


def _decompress_runs(counts: bytes) -> np.ndarray:
    """Return the run lengths. Each is signed, has 5 bits per character, and is relative to the run two before it."""
    codes = np.frombuffer(counts, np.uint8).astype(np.int64) - 48
    if not len(codes) or ((codes < 0) | (codes > 63)).any() or codes[-1] & 32:
        raise ValueError("the RLE counts are not in COCO's compressed form")
    ends = np.flatnonzero(codes < 32)
    lengths = np.diff(ends, prepend=-1)
    starts = ends + 1 - lengths
    runs = np.add.reduceat((codes & 31) << 5 * (np.arange(len(codes)) - starts.repeat(lengths)), starts)
    runs -= (codes[ends] >> 4) << 5 * lengths
    runs[1::2] = runs[1::2].cumsum()
    runs[2::2] = runs[2::2].cumsum()
    return runs


def _trace_outlines(pixels: np.ndarray) -> list[np.ndarray]:
    """Return one polygon along the pixel edges of each connected component of boolean `pixels`."""
    import cv2

    # OpenCV traces through pixel centers. At twice the resolution, those are a quarter of a pixel from the edges.
    doubled = pixels.astype(np.uint8).repeat(2, axis=0).repeat(2, axis=1)
    contours, hierarchy = cv2.findContours(doubled, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
    rings = [((contour[:, 0] + 1) // 2).astype(np.float64) for contour in contours]
    parents = hierarchy[0, :, 3].tolist() if rings else []
    outlines = {index: ring for index, ring in enumerate(rings) if parents[index] < 0}
    for ring, parent in zip(rings, parents, strict=True):
        if parent >= 0:
            outlines[parent] = join_polygons([outlines[parent], ring])
    return [outline[(outline != np.roll(outline, 1, axis=0)).any(axis=1)] for outline in outlines.values()]


def join_polygons(polygons: Sequence[np.ndarray]) -> np.ndarray:
    """Join (K, 2) polygons into one by cuts of zero width, for formats that have one polygon per object."""
    joined = polygons[0]
    for polygon in polygons[1:]:
        index = np.square(joined - polygon[0]).sum(axis=1).argmin()
        joined = np.concatenate([joined[: index + 1], polygon, polygon[:1], joined[index:]])
    return joined
