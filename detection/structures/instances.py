"""Instances, the container for the ground truth or the predictions of one image or a whole dataset."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from detection.config.options import TaskName
from detection.structures.boxes import compute_box_area, convert_xyxy_to_xywh
from detection.structures.masks import PolygonMask, build_mask_column
from detection.structures.polygons import compute_polygon_area, convert_boxes_to_polygons


@dataclass(frozen=True)
class Instances:
    """Objects as named columns with one row per object. Image i has the rows from offsets[i] to offsets[i + 1].

    Every field but `offsets` is a column. To add an optional one, declare a field whose default is None: the
    constructors then take it by keyword, and indexing and concatenation carry it along.
    """

    offsets: np.ndarray
    xyxy: np.ndarray  # (N, 4), in pixels of the original image, or of the network input before they are mapped back
    labels: np.ndarray  # class indices from 0
    scores: np.ndarray  # 1 for ground truth
    area: np.ndarray  # the annotation's if it has one, since COCO measures an object by its mask; else the box's
    difficult: np.ndarray
    crowd: np.ndarray
    polygons: np.ndarray | None = None  # (N, 4, 2) corners of oriented boxes, which may extend beyond the image
    masks: np.ndarray | None = None  # of Mask objects

    __iter__ = None  # Python would otherwise iterate by calling __getitem__ with integers

    def __post_init__(self) -> None:
        row_count = int(self.offsets[-1])
        for name, column in self._get_columns().items():
            if len(column) != row_count:
                raise ValueError(f"The column {name} has {len(column)} rows, but offsets ends at {row_count}.")

    @classmethod
    def from_rows(
        cls,
        image_count: int,
        image_indices: ArrayLike,
        xyxy: ArrayLike,
        labels: ArrayLike,
        *,
        scores: ArrayLike = 1.0,
        area: ArrayLike = np.nan,
        difficult: ArrayLike = False,
        crowd: ArrayLike = False,
        **optional_columns: ArrayLike | None,
    ) -> Self:
        """Group rows in any order by `image_indices`. Scalars are broadcast, and a NaN `area` is computed."""
        image_indices = np.asarray(image_indices, np.int64)
        order = np.argsort(image_indices, kind="stable")

        def build_column(values: ArrayLike, dtype: type) -> np.ndarray:
            return np.broadcast_to(np.asarray(values, dtype), order.shape)[order]

        boxes = np.asarray(xyxy, np.float64).reshape(-1, 4)[order]
        instances = cls(
            offsets=compute_offsets(np.bincount(image_indices, minlength=image_count)),
            xyxy=boxes,
            labels=build_column(labels, np.int64),
            scores=build_column(scores, np.float64),
            area=build_column(area, np.float64),
            difficult=build_column(difficult, np.bool_),
            crowd=build_column(crowd, np.bool_),
            **{name: np.asarray(values)[order] for name, values in optional_columns.items() if values is not None},
        )
        is_missing = np.isnan(instances.area)
        if is_missing.any():
            instances.area[is_missing] = (instances if is_missing.all() else instances[is_missing]).compute_area()
        return instances

    @classmethod
    def from_image(
        cls, xyxy: np.ndarray, labels: np.ndarray, scores: np.ndarray, **optional_columns: np.ndarray
    ) -> Self:
        """Wrap the detections of one image. The arrays are neither copied nor cast, since this runs for each image."""
        row_count = len(labels)
        return cls(
            offsets=np.array([0, row_count]),
            xyxy=xyxy,
            labels=labels,
            scores=scores,
            area=compute_box_area(xyxy),
            difficult=np.zeros(row_count, np.bool_),
            crowd=np.zeros(row_count, np.bool_),
            **optional_columns,
        )

    @classmethod
    def from_detector_output(cls, rows: np.ndarray) -> Self:
        """Convert one image's (N, 6) rows of x1, y1, x2, y2, score and label, as `Detector.detect` returns them."""
        return cls.from_image(rows[:, :4], rows[:, 5].astype(np.int64), rows[:, 4])

    @classmethod
    def create_empty(cls, image_count: int = 1) -> Self:
        return cls.from_rows(image_count, [], [], [])

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """Return the images of all `parts`, in order. A part without rows may lack an optional column."""
        arrays_by_name: dict[str, list[np.ndarray]] = {}
        for part in parts:
            for name, column in part._get_columns().items():
                arrays_by_name.setdefault(name, []).append(column)
        offsets = compute_offsets(np.concatenate([part.counts_per_image for part in parts]))
        return cls(offsets, **{name: np.concatenate(arrays) for name, arrays in arrays_by_name.items()})

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: np.ndarray | slice) -> Self:
        """Select rows by a boolean mask, a slice or indices, which may reorder rows only within an image."""
        if self.image_count == 1:
            return self._take_rows(rows, np.array([0, len(self.labels[rows])]))
        if isinstance(rows, np.ndarray) and rows.dtype == np.bool_:
            return self._take_rows(rows, compute_offsets(rows)[self.offsets])
        image_indices = self.image_indices[rows]
        if np.any(np.diff(image_indices) < 0):
            raise ValueError("The row indices must keep the images in order. Use select_images to reorder images.")
        return self._take_rows(rows, compute_offsets(np.bincount(image_indices, minlength=self.image_count)))

    @property
    def task(self) -> TaskName:
        """The value of --task that the columns correspond to."""
        if self.masks is not None:
            return "mask"
        return "box" if self.polygons is None else "obb"

    @property
    def image_count(self) -> int:
        return len(self.offsets) - 1

    @property
    def counts_per_image(self) -> np.ndarray:
        return self.offsets[1:] - self.offsets[:-1]

    @cached_property
    def image_indices(self) -> np.ndarray:
        """The image index of each row."""
        return np.repeat(np.arange(self.image_count), self.counts_per_image)

    @property
    def xywh(self) -> np.ndarray:
        return convert_xyxy_to_xywh(self.xyxy)

    def get_image_slice(self, image_index: int) -> slice:
        """Return the slice of the rows of one image."""
        return slice(self.offsets[image_index], self.offsets[image_index + 1])

    def select_images(self, image_indices: np.ndarray) -> Self:
        """Return only the images at `image_indices`, renumbered from 0 in that order."""
        counts = self.counts_per_image[image_indices]
        return self._take_rows(concatenate_ranges(self.offsets[image_indices], counts), compute_offsets(counts))

    def regroup(self, image_count: int, image_indices: np.ndarray) -> Self:
        """Move row i to image `image_indices[i]` of `image_count` images. Rows of one image keep their order."""
        offsets = compute_offsets(np.bincount(image_indices, minlength=image_count))
        return self._take_rows(np.argsort(image_indices, kind="stable"), offsets)

    def remap_labels(self, label_map: ArrayLike) -> Self:
        """Replace each label by `label_map[label]`."""
        return replace(self, labels=np.asarray(label_map, np.int64)[self.labels])

    def replace_boxes(self, xyxy: np.ndarray) -> Self:
        """Return a copy with the boxes `xyxy`, and with their areas."""
        return replace(self, xyxy=xyxy, area=compute_box_area(xyxy))

    def compute_area(self) -> np.ndarray:
        """Return the area of each mask or oriented box, or else of each box."""
        if self.masks is not None:
            return np.array([mask.compute_area() for mask in self.masks], np.float64)
        return compute_box_area(self.xyxy) if self.polygons is None else compute_polygon_area(self.polygons)

    def rescale(self, scale: ArrayLike = 1.0, offset: ArrayLike = 0.0) -> Self:
        """Map boxes, areas, polygons and masks by `point * scale + offset`. Each broadcasts to (N, 2); scale > 0."""
        scales = np.broadcast_to(scale, (len(self), 2))
        offsets = np.broadcast_to(offset, (len(self), 2))
        columns = {"xyxy": self.xyxy * np.tile(scales, 2) + np.tile(offsets, 2), "area": self.area * scales.prod(1)}
        if self.polygons is not None:
            columns["polygons"] = self.polygons * scales[:, None] + offsets[:, None]
        if self.masks is not None:
            columns["masks"] = self.masks.copy()
            for row in np.flatnonzero(((scales != 1) | (offsets != 0)).any(axis=1)):
                columns["masks"][row] = self.masks[row].transform(np.column_stack([np.diag(scales[row]), offsets[row]]))
        return replace(self, **columns)

    def convert_task(self, task: TaskName) -> Self:
        """Return the objects with the columns of `task`. Unless they have those, each box becomes its shape."""
        if task == self.task:
            return self
        return replace(
            self.replace_boxes(self.xyxy),
            polygons=convert_boxes_to_polygons(self.xyxy) if task == "obb" else None,
            masks=build_mask_column(map(PolygonMask.from_box, self.xyxy)) if task == "mask" else None,
        )

    def encode_masks(self, image_sizes: ArrayLike) -> Self:
        """Rasterize any masks as `RleMask`, which mask IoU requires. `image_sizes` is (images, 2)."""
        if self.masks is None:
            return self
        sizes = np.asarray(image_sizes)[self.image_indices].tolist()
        masks = (mask.encode(tuple(size)) for mask, size in zip(self.masks, sizes, strict=True))
        return replace(self, masks=build_mask_column(masks))

    def to_detector_output(self) -> np.ndarray:
        """Return (N, 6) rows of x1, y1, x2, y2, score and label, in the dtype of the boxes."""
        return np.column_stack([self.xyxy, self.scores, self.labels.astype(self.xyxy.dtype)])

    def _take_rows(self, rows: np.ndarray | slice, offsets: np.ndarray) -> Self:
        return type(self)(offsets, **{name: column[rows] for name, column in self._get_columns().items()})

    def _get_columns(self) -> dict[str, np.ndarray]:
        """Return the columns by name, without the optional ones that are None."""
        values = vars(self)
        return {
            name: values[name] for name in self.__dataclass_fields__ if name != "offsets" and values[name] is not None
        }


def compute_offsets(counts: np.ndarray) -> np.ndarray:
    """Return the cumulative sums of `counts`, preceded by 0."""
    return np.concatenate([[0], np.cumsum(counts, dtype=np.int64)])


def concatenate_ranges(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return arange(start, start + count) for each start and count, concatenated."""
    offsets = compute_offsets(counts)
    return np.repeat(starts - offsets[:-1], counts) + np.arange(offsets[-1])
