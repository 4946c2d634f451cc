"""Read and write COCO results files."""

from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from detection.config.options import TaskName
from detection.data.dataset import Dataset, SourceId
from detection.data.formats.outlines import (
    CocoSegmentation,
    build_coco_segmentations,
    build_polygon_mask,
    describe_missing_geometry,
    parse_coco_segmentation,
)
from detection.data.predictions.prediction_format import PredictionFormat
from detection.data.predictions.rows import KeyColumn, NameKey, PredictionRows
from detection.structures.boxes import convert_xyxy_to_xywh
from detection.structures.instances import Instances
from detection.structures.masks import Mask
from detection.utils.errors import UserError
from detection.utils.files import encode_json, open_atomic, read_json

DEFAULT_FORMAT = PredictionFormat(box_format="xywh", box_units="pixels", image_ids="data", class_ids="data")
MISSING_BOX = (0.0, 0.0, 0.0, 0.0)


class CocoResult(msgspec.Struct, gc=False, kw_only=True):
    """One entry of a results file. The field names are the JSON keys."""

    image_id: SourceId | None = None
    category_id: SourceId | None = None
    bbox: tuple[float, float, float, float]
    score: float
    file_name: str | None = None
    category_name: str | None = None


class CocoMaskResult(CocoResult, kw_only=True):
    """An entry to write, for a prediction with an oriented box or a mask."""

    segmentation: Any


class CocoOutlineResult(CocoResult, kw_only=True):
    """An entry to read for --task obb or --task mask."""

    bbox: tuple[float, float, float, float] = MISSING_BOX
    segmentation: CocoSegmentation = None
    poly: list[float] | None = None  # the corners of an oriented box, as Ultralytics writes them


class CocoNamedId(msgspec.Struct, gc=False):
    """An entry of `images` or of `categories`."""

    id: SourceId
    file_name: str | None = None
    name: str | None = None


class CocoResultsObject[Entry: CocoResult](msgspec.Struct):
    """Results in the form of an annotation file, whose own images and categories define its ids."""

    annotations: list[Entry]
    images: list[CocoNamedId] | None = None
    categories: list[CocoNamedId] | None = None


def read_coco_rows(path: Path, task: TaskName) -> PredictionRows:
    """Read a results file. Each row has the four numbers of `bbox`, and then the score."""
    content = _read_results_object(path, CocoResult if task == "box" else CocoOutlineResult)
    entries = content.annotations
    masks = None if task == "box" else _parse_masks(path, entries, task)
    boxes = np.fromiter(chain.from_iterable([entry.bbox for entry in entries]), float).reshape(-1, 4)
    numbers = np.column_stack([boxes, [entry.score for entry in entries]])
    if not np.isfinite(numbers).all():
        index = np.isfinite(numbers).all(1).argmin()
        raise UserError(
            f"{path}: entry {index} has bbox {list(entries[index].bbox)} and score {entries[index].score}, "
            "which must be finite numbers. Correct or remove the entry."
        )
    return PredictionRows(
        path=path,
        images=_build_key_column(
            [(entry.file_name,) if entry.file_name else entry.image_id for entry in entries],
            {image.id: image.file_name for image in content.images or []},
        ),
        classes=_build_key_column(
            [(entry.category_name,) if entry.category_name else entry.category_id for entry in entries],
            {category.id: category.name for category in content.categories or []},
        ),
        numbers=numbers.ravel(),
        offsets=numbers.shape[1] * np.arange(len(entries) + 1),
        default_format=DEFAULT_FORMAT,
        describe_row=lambda row: f"{path}: entry {row}",
        masks=masks,
    )


def write_coco_results(path: Path, dataset: Dataset, predictions: Instances) -> None:
    results = build_coco_results(
        dataset.image_ids.tolist(), dataset.files.tolist(), dataset.class_ids, dataset.class_names, predictions
    )
    with open_atomic(path) as file:
        file.write(encode_json(results))


def build_coco_results(
    image_ids: Sequence[SourceId],
    files: Sequence[str],
    class_ids: Sequence[SourceId],
    class_names: Sequence[str],
    predictions: Instances,
) -> list[CocoResult]:
    """Return one entry per prediction, with both the id and the name of its image and its class."""
    columns = predictions.image_indices, predictions.labels, restore_exact_xywh(predictions), predictions.scores
    entries = [
        CocoResult(
            image_id=image_ids[image_index],
            category_id=class_ids[label],
            bbox=bbox,
            score=score,
            file_name=files[image_index],
            category_name=class_names[label],
        )
        for image_index, label, bbox, score in zip(*(column.tolist() for column in columns), strict=True)
    ]
    if predictions.task == "box":
        return entries
    return [
        CocoMaskResult(**msgspec.structs.asdict(entry), segmentation=segmentation)
        for entry, segmentation in zip(entries, build_coco_segmentations(predictions), strict=True)
    ]


def restore_exact_xywh(boxes: Instances) -> np.ndarray:
    """Return N × 4 xywh with the widths and heights exactly as a COCO file stated them.

    In floating point, (x + w) − x can differ from w in the last bit, which matters at an IoU of 0.5 or an area of 32².
    """
    xywh = boxes.xywh
    rounded_sizes = xywh[:, 2:].round(9)
    np.copyto(xywh[:, 2:], rounded_sizes, where=xywh[:, :2] + rounded_sizes == boxes.xyxy[:, 2:])
    return xywh


def _parse_masks(path: Path, entries: list[CocoOutlineResult], task: TaskName) -> list[Mask]:
    """Return the mask of each entry, and set each missing `bbox` to its bounds. An empty list is an empty mask."""
    masks = []
    for index, entry in enumerate(entries):
        segmentation: Any = entry.poly if task == "obb" and entry.poly else entry.segmentation
        if segmentation is None:
            raise UserError(describe_missing_geometry(f"{path}: entry {index}", task))
        try:
            mask = parse_coco_segmentation(segmentation)
        except (ValueError, OverflowError) as error:
            raise UserError(f"{path}: entry {index} has an invalid segmentation: {error}. Correct it.") from error
        masks.append(mask)
    if masks and not any(masks):
        raise UserError(describe_missing_geometry(str(path), task))
    complete_masks = [mask or build_polygon_mask() for mask in masks]
    for entry, mask in zip(entries, complete_masks, strict=True):
        if entry.bbox == MISSING_BOX:
            entry.bbox = convert_xyxy_to_xywh(mask.compute_bounds()).tolist()
    return complete_masks


def _read_results_object(path: Path, entry_type: Any) -> CocoResultsObject[Any]:
    schema: Any = list[entry_type] | CocoResultsObject[entry_type]
    try:
        content = read_json(path, schema, "a COCO results list")
    except UserError as error:
        raise UserError(f"{error} Each entry needs image_id, category_id, bbox and score.") from error
    return CocoResultsObject(content) if isinstance(content, list) else content


def _build_key_column(values: list, names_by_id: dict[SourceId, str | None]) -> KeyColumn:
    """Encode `values`. Each is an id, None, or a name in a 1-tuple, which is faster to create than a NameKey."""
    keys, key_indices = KeyColumn.from_values(values)
    names = [key[0] if isinstance(key, tuple) else names_by_id.get(key) for key in keys]
    return KeyColumn([NameKey(name) if name else key for name, key in zip(names, keys, strict=True)], key_indices)
