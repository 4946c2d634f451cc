"""Convert the rows of a predictions file to `Instances` on a dataset's images, according to one `PredictionFormat`."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from detection.config.options import TaskName
from detection.data.classes import ClassIndex
from detection.data.formats.outlines import build_geometry_columns, build_polygon_mask, describe_missing_geometry
from detection.data.formats.yolo import MAX_NORMALIZED_VALUE
from detection.data.predictions.coco import read_coco_rows
from detection.data.predictions.name_resolver import NameResolver
from detection.data.predictions.prediction_format import PredictionFormat
from detection.data.predictions.resizing import NOT_RESIZED, Resize
from detection.data.predictions.rows import KeyColumn, NameKey, PredictionRows
from detection.data.predictions.text import read_text_rows
from detection.structures.boxes import convert_cxcywh_to_xyxy, convert_xywh_to_xyxy, convert_xyxy_to_cxcywh
from detection.structures.instances import Instances, compute_offsets, concatenate_ranges
from detection.structures.masks import Mask, PolygonMask, RleMask
from detection.utils.errors import UserError

RELATIVE_UNIT_SCALES = {"normalised": 1, "percent": 100}  # the value that stands for an image's full width or height
CORNER_ORDERS = {"xyxy": [0, 1, 2, 3], "yxyx": [1, 0, 3, 2], "xxyy": [0, 2, 1, 3]}  # the permutation that gives xyxy


class Predictions(NamedTuple):
    boxes: Instances
    class_names: tuple[str, ...]  # indexed by `boxes.labels`


def read_rows(path: Path, resolver: NameResolver) -> PredictionRows:
    """Read a directory or a .txt file as text results, and any other file as COCO results."""
    is_text = path.is_dir() or path.suffix.lower() == ".txt"
    return read_text_rows(path, resolver) if is_text else read_coco_rows(path, resolver.dataset.boxes.task)


@dataclass(frozen=True)
class PredictionParser:
    """Interpret `rows` in one format. Each step raises a UserError that names the first row that is invalid in it."""

    rows: PredictionRows
    resolver: NameResolver
    options: PredictionFormat  # the explicit options, which override the defaults of the file type

    @cached_property
    def format(self) -> PredictionFormat:
        """The effective format: the defaults of the file type, overridden by `options`."""
        implied_options = PredictionFormat(box_units="pixels") if self.resize else PredictionFormat()
        return self.rows.default_format | implied_options | self.options

    @cached_property
    def resize(self) -> Resize | None:
        """The parsed value of --resized."""
        resized = self.options.resized
        if resized is None or resized == NOT_RESIZED:
            return None
        if self.options.box_units in RELATIVE_UNIT_SCALES:
            raise UserError(
                f"--resized {resized} applies to boxes in pixels. Remove --box-units {self.options.box_units}."
            )
        return Resize.parse(resized)

    @cached_property
    def pixel_origin(self) -> int:
        """The first pixel's coordinate. Integer corners follow the annotation files, unless one of them is 0."""
        if self.options.predictions_origin is not None:
            return self.options.predictions_origin
        if self.format.box_format not in CORNER_ORDERS:
            return 0
        if self.rows.pixel_origin or self.resize or not self.resolver.dataset.pixel_origin:
            return self.rows.pixel_origin
        starts, _, _ = self._locate_fields(np.arange(len(self.rows.offsets) - 1))
        corners = self._gather_coordinates(starts)
        return int(corners.all() and not (corners % 1).any())

    @cached_property
    def image_indices_by_key(self) -> np.ndarray:
        """The dataset's image index for each of `rows.images.keys`."""
        image_indices = self._resolve_keys(self.rows.images, self._resolve_image_key, "image_id or file_name")
        if self.shared_image_ids:
            for key, image_index in zip(self.rows.images.keys, image_indices, strict=True):
                if image_index not in self.resolver.evaluated_indices:
                    raise UserError(
                        f"{self.rows.path}: the dataset's partitions share image ids, such as "
                        f"{self.shared_image_ids[0]!r}, and {key!r} is not in the evaluated partition. "
                        "Pass the --partition that the predictions were made on."
                    )
        return np.array(image_indices, int)

    @cached_property
    def shared_image_ids(self) -> list:
        """The file's image ids that belong both to an evaluated image and to another image."""
        is_stem = self.format.image_ids == "stem"
        ids = [
            _add_offset(key, self.format.image_offset) for key in self.rows.images.keys if not isinstance(key, NameKey)
        ]
        return [image_id for image_id in ids if self.resolver.is_shared_image_id(image_id, is_stem)]

    def override_options(self, options: PredictionFormat) -> Self:
        """Return a parser of the same rows in which `options` take precedence."""
        return replace(self, options=self.options | options)

    def parse_predictions(self) -> Predictions:
        """Return the predictions for all images of the dataset. Classes that it lacks are appended to its own."""
        dataset = self.resolver.dataset
        image_indices = self.image_indices_by_key[self.rows.images.key_indices]
        class_names = self._resolve_keys(self.rows.classes, self.resolve_class_key, "category_id or category_name")
        class_index = ClassIndex(dataset.class_names)
        labels = np.array([class_index.add(name) for name in class_names], int)[self.rows.classes.key_indices]
        task = dataset.boxes.task
        masks = [] if task == "box" else self._parse_masks(image_indices, task)
        xyxy, scores = self.parse_boxes(np.arange(len(image_indices)), image_indices)
        geometry = build_geometry_columns(masks, xyxy, task)
        boxes = Instances.from_rows(len(dataset), image_indices, labels=labels, scores=scores, **geometry)
        return Predictions(boxes, tuple(class_index.names))

    def parse_boxes(self, row_indices: np.ndarray, image_indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the N × 4 xyxy in pixels and the N scores of `row_indices`, whose images are `image_indices`."""
        starts, counts, scores = self._locate_fields(row_indices)
        if self.format.box_format == "polygon":
            xyxy = self._parse_polygon_bounds(row_indices, starts, counts)
        else:
            xyxy = self._parse_four_coordinates(row_indices, starts, counts)
        if self.format.score_type == "track-id":
            scores = np.ones(len(row_indices))
        return self._convert_to_pixels(row_indices, xyxy, image_indices), scores

    def resolve_class_key(self, key: Any) -> str:
        """Return the class name for one of `rows.classes.keys`, or raise LookupError."""
        if isinstance(key, NameKey):
            return key.text
        dataset_names = self.resolver.dataset.class_names if self.format.class_ids == "order" else None
        class_id = _add_offset(key, self.format.id_offset)
        return self.resolver.resolve_class_id(class_id, self.format.class_names or dataset_names)

    def _resolve_image_key(self, key: Any) -> int:
        if not isinstance(key, NameKey):
            image_id = _add_offset(key, self.format.image_offset)
            return self.resolver.resolve_image_id(image_id, is_stem=self.format.image_ids == "stem")
        if key.may_be_id:
            return self.resolver.resolve_image_name(key.text)
        return self.resolver.resolve_image_file(key.text)

    def _resolve_keys[T](self, column: KeyColumn, resolve_key: Callable[[Any], T], field_names: str) -> list[T]:
        """Resolve each key of `column`. On failure, raise a UserError that names the first row with that key."""
        values = []
        for key_index, key in enumerate(column.keys):
            try:
                if key is None:
                    raise LookupError(f"there is no {field_names}. Add one.")
                values.append(resolve_key(key))
            except LookupError as error:
                first_row = int(np.argmax(column.key_indices == key_index))
                raise UserError(f"{self.rows.describe_row(first_row)}: {error}") from error
        return values

    def _locate_fields(self, row_indices: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return, for each row, the index of its first coordinate, its coordinate count, and its score."""
        numbers = self.rows.numbers
        starts = self.rows.offsets[row_indices]
        ends = self.rows.offsets[row_indices + 1]
        score_column = self.format.score_column if self.rows.default_format.score_column else "last"
        if score_column == "second":
            return starts + 1, ends - starts - 1, numbers[starts]
        if score_column == "last":
            return starts, ends - starts - 1, numbers[ends - 1]
        self._require_valid_rows(
            row_indices,
            numbers[ends - 1] % 1 == 0,
            "--score-column second-last expects a track id in the last column, but that value is not an integer.",
        )
        return starts, ends - starts - 2, numbers[ends - 2]

    def _gather_coordinates(self, starts: np.ndarray) -> np.ndarray:
        """Return the four numbers from each of `starts`, as N × 4."""
        return self.rows.numbers[starts[:, None] + np.arange(4)]

    def _parse_four_coordinates(self, row_indices: np.ndarray, starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """Return N × 4 xyxy in the file's units. With an explicit --box-format, keypoints may follow the box."""
        box_format = self.format.box_format
        has_keypoints = (counts >= 6) & (self.options.box_format is not None)  # a single extra number may be an angle
        self._require_valid_rows(
            row_indices,
            (counts == 4) | has_keypoints,
            f"--box-format {box_format} expects 4 coordinates and a score. If a track id follows the score, pass "
            "--score-column second-last. Write a rotated box as its 4 corners.",
        )
        coordinates = self._gather_coordinates(starts)
        if box_format == "xywh":
            return convert_xywh_to_xyxy(coordinates)
        if box_format == "cxcywh":
            return convert_cxcywh_to_xyxy(coordinates)
        return coordinates[:, CORNER_ORDERS[str(box_format)]]

    def _parse_polygon_bounds(self, row_indices: np.ndarray, starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """Return the N × 4 xyxy bounding boxes of the rows' polygons, in the file's units."""
        self._require_valid_rows(
            row_indices,
            (counts >= 6) & (counts % 2 == 0),
            "a polygon needs 3 or more x y pairs and a score. If a track id follows the score, pass --score-column "
            "second-last. If the row is a box and its keypoints, pass its --box-format.",
        )
        points = self.rows.numbers[concatenate_ranges(starts, counts)].reshape(-1, 2)
        first_points = compute_offsets(counts // 2)[:-1]
        return np.hstack([np.minimum.reduceat(points, first_points), np.maximum.reduceat(points, first_points)])

    def _parse_masks(self, image_indices: np.ndarray, task: TaskName) -> list[Mask]:
        """Return each row's polygon or mask in the pixels of its image. Polygons have the units of the boxes."""
        if not len(image_indices):
            return []
        masks = self.rows.masks or self._parse_polygon_masks(task)
        sizes = self.resolver.get_image_sizes(image_indices)
        resize_scales, paddings = self.resize.compute_transform(sizes) if self.resize else (np.ones(sizes.shape), 0)
        unit_scale = RELATIVE_UNIT_SCALES.get(str(self.format.box_units))
        scales = sizes / unit_scale if unit_scale else 1 / resize_scales
        offsets = -(paddings + (self.pixel_origin if self.format.box_format == "polygon" else 0)) * scales
        pixel_masks = []
        for row, (mask, (width, height)) in enumerate(zip(masks, sizes.tolist(), strict=True)):
            matrix = np.column_stack([np.diag(scales[row]), offsets[row]])
            if isinstance(mask, PolygonMask):
                if unit_scale and mask.compute_bounds().max() > MAX_NORMALIZED_VALUE * unit_scale:
                    raise UserError(f"{self.rows.describe_row(row)}: the polygon must have the units of the box.")
                mask = mask.transform(matrix)
            elif isinstance(mask, RleMask) and mask.image_size != (width, height):
                if not self.resize:
                    raise UserError(
                        f"{self.rows.describe_row(row)}: the RLE has the size {mask.rle['size']}, but its image's "
                        f"[height, width] is {[height, width]}. Check the image ids, or pass --resized."
                    )
                mask = mask.transform(matrix).encode((width, height))
            pixel_masks.append(mask)
        return pixel_masks

    def _parse_polygon_masks(self, task: TaskName) -> list[Mask]:
        """Return the polygon of each row of a text file, in the file's units."""
        if self.format.box_format != "polygon":
            raise UserError(
                describe_missing_geometry(self.rows.describe_row(int(np.diff(self.rows.offsets).argmin())), task)
            )
        starts, counts, _ = self._locate_fields(np.arange(len(self.rows.offsets) - 1))
        masks: list[Mask] = []
        try:
            for start, count in zip(starts.tolist(), counts.tolist(), strict=True):
                masks.append(build_polygon_mask(self.rows.numbers[start : start + count]))
        except ValueError as error:
            raise UserError(f"{self.rows.describe_row(len(masks))}: {error}. Correct it.") from error
        return masks

    def _convert_to_pixels(self, row_indices: np.ndarray, xyxy: np.ndarray, image_indices: np.ndarray) -> np.ndarray:
        """Convert `xyxy`, which is overwritten, from the file's units to 0-based pixels of the original images."""
        box_units = self.format.box_units
        if box_units in RELATIVE_UNIT_SCALES:
            xyxy /= RELATIVE_UNIT_SCALES[box_units]
            self._require_valid_rows(
                row_indices,
                convert_xyxy_to_cxcywh(xyxy).max(1) <= MAX_NORMALIZED_VALUE,
                f"the box is in pixels, but --box-units {box_units} is expected. "
                "Pass --box-units pixels and the file's --box-format.",
            )
            return xyxy * np.tile(self.resolver.get_image_sizes(image_indices), 2)
        if self.format.box_format in CORNER_ORDERS:
            xyxy[:, :2] -= self.pixel_origin  # 1-based corners include the last pixel, so x2 and y2 do not change
        else:
            xyxy -= self.pixel_origin  # a stated width and height do not change
        if not self.resize:
            return xyxy
        if not self.resize.needs_image_sizes:
            return self.resize.invert_boxes(xyxy, np.ones((len(xyxy), 2)))
        return self.resize.invert_boxes(xyxy, self.resolver.get_image_sizes(image_indices))

    def _require_valid_rows(self, row_indices: np.ndarray, is_valid: np.ndarray, message: str) -> None:
        if not is_valid.all():
            raise UserError(f"{self.rows.describe_row(row_indices[is_valid.argmin()])}: {message}")


def _add_offset(key: Any, offset: int | None) -> Any:
    """Add `offset` to a numeric id, and return any other key unchanged."""
    return int(key) + offset if offset and str(key).isdecimal() else key
