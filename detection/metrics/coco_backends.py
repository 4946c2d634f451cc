"""The COCO box metrics from pycocotools or hotcoco, as a cross-check. Their memory is quadratic in boxes per image."""

import contextlib
import io
from typing import Any

import numpy as np

from detection.data.predictions.coco import restore_exact_xywh
from detection.metrics.coco_ap import CocoResult
from detection.structures.instances import Instances


def evaluate_with_backend(
    backend: str, ground_truth: Instances, predictions: Instances, class_count: int, max_detections: int
) -> CocoResult:
    """Run the `COCOeval` of `backend`, which is a key of EXTERNAL_BACKENDS."""
    images = [{"id": index} for index in range(ground_truth.image_count)]
    categories = [{"id": label, "name": str(label)} for label in range(class_count)]
    # The N × 7 array that loadRes accepts.
    results = np.column_stack(
        [predictions.image_indices, restore_exact_xywh(predictions), predictions.scores, predictions.labels]
    )
    with contextlib.redirect_stdout(io.StringIO()):
        evaluator = EXTERNAL_BACKENDS[backend](images, categories, ground_truth, results)
        evaluator.params.maxDets = [1, 10, max_detections]
        evaluator.evaluate()
        evaluator.accumulate()
    # The summary of pycocotools gives an AP of -1 unless the limit is 100, so the tables are averaged here.
    precision = np.asarray(evaluator.eval["precision"])[..., -1].mean(1)
    recall = np.asarray(evaluator.eval["recall"])
    return CocoResult.from_tables(
        np.where(precision < 0, np.nan, precision), np.where(recall < 0, np.nan, recall), max_detections
    )


def _create_hotcoco_evaluator(images: list, categories: list, ground_truth: Instances, results: np.ndarray) -> Any:
    import hotcoco

    coco = hotcoco.COCO.from_arrays(
        images=images,
        categories=categories,
        image_ids=ground_truth.image_indices,
        category_ids=ground_truth.labels,
        boxes=restore_exact_xywh(ground_truth),
        area=ground_truth.area,
        iscrowd=ground_truth.crowd,
    )
    return hotcoco.COCOeval(coco, coco.load_res(results), "bbox")


def _create_pycocotools_evaluator(images: list, categories: list, ground_truth: Instances, results: np.ndarray) -> Any:
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    columns = {
        "id": np.arange(1, len(ground_truth) + 1),  # pycocotools uses the id 0 for "unmatched"
        "image_id": ground_truth.image_indices,
        "category_id": ground_truth.labels,
        "bbox": restore_exact_xywh(ground_truth),
        "area": ground_truth.area,
        "iscrowd": ground_truth.crowd.astype(int),
    }
    rows = zip(*(column.tolist() for column in columns.values()), strict=True)
    annotations = [dict(zip(columns, row, strict=True)) for row in rows]
    coco = COCO()
    coco.dataset = {"info": {}, "images": images, "categories": categories, "annotations": annotations}
    coco.createIndex()
    return COCOeval(coco, coco.loadRes(results) if len(results) else COCO(), "bbox")


EXTERNAL_BACKENDS = {"pycocotools": _create_pycocotools_evaluator, "hotcoco": _create_hotcoco_evaluator}
