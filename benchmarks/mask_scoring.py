"""Compare the twelve mask metrics and their CPU time with pycocotools, on seeded distortions of a dataset's masks.

python benchmarks/mask_scoring.py VOC2012 --partition val
"""

import argparse
import contextlib
import io
import time
from dataclasses import replace

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from detection.api.data import open_dataset
from detection.data import Dataset, Instances
from detection.metrics.coco_ap import CocoMatching
from detection.structures.masks import build_mask_column
from detection.structures.overlaps import compute_mask_iou

CROWD_FRACTION = 0.05
WRONG_CLASS_FRACTION = 0.5


def distort_masks(dataset: Dataset, objects: Instances, copy_count: int, rng: np.random.Generator) -> Instances:
    """Return `copy_count` predictions per object, each scaled and shifted at random, and some of a random class."""
    copies = objects[np.arange(len(objects)).repeat(copy_count)]
    errors = rng.uniform(0, 0.5, (len(copies), 1)) ** 2
    scales = np.exp(errors * rng.normal(size=(len(copies), 2)))
    centers = (copies.xyxy[:, :2] + copies.xyxy[:, 2:]) / 2
    offsets = centers * (1 - scales) + errors * copies.xywh[:, 2:] * rng.normal(size=(len(copies), 2))
    moved = copies.rescale(scales, offsets)
    sizes = dataset.sizes[copies.image_indices].tolist()
    masks = build_mask_column(mask.encode(size) for mask, size in zip(moved.masks, sizes, strict=True))
    random_labels = rng.integers(len(dataset.class_names), size=len(copies))
    labels = np.where(rng.random(len(copies)) < WRONG_CLASS_FRACTION, random_labels, copies.labels)
    predictions = replace(moved, masks=masks, labels=labels, scores=rng.random(len(copies)) / (1 + 20 * errors[:, 0]))
    return replace(predictions, area=predictions.compute_area())


def list_annotations(instances: Instances) -> list[dict]:
    return [
        {
            "id": row + 1,
            "image_id": int(instances.image_indices[row]),
            "category_id": int(instances.labels[row]),
            "segmentation": instances.masks[row].rle,
            "area": instances.area[row],
            "iscrowd": int(instances.crowd[row]),
            "score": instances.scores[row],
        }
        for row in range(len(instances))
    ]


def run_pycocotools(dataset: Dataset, objects: Instances, predictions: Instances) -> tuple[np.ndarray, float]:
    """Return the twelve metrics, and the CPU seconds of evaluating the loaded annotations."""
    coco = COCO()
    coco.dataset = {
        "info": {},
        "images": [{"id": index, "width": w, "height": h} for index, (w, h) in enumerate(dataset.sizes.tolist())],
        "categories": [{"id": label} for label in range(len(dataset.class_names))],
        "annotations": list_annotations(objects),
    }
    coco.createIndex()
    evaluator = COCOeval(coco, coco.loadRes(list_annotations(predictions)), "segm")
    start_time = time.process_time()
    evaluator.evaluate()
    evaluator.accumulate()
    evaluator.summarize()
    return evaluator.stats, time.process_time() - start_time


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--partition", default="val")
    parser.add_argument("--copies", type=int, default=10, help="predictions per object")
    options = parser.parse_args()
    dataset = open_dataset(options.data, task="mask")
    dataset = dataset.select_images(dataset.partitions[options.partition])
    rng = np.random.default_rng(0)
    objects = dataset.encode_masks(dataset.boxes)
    objects = replace(objects, crowd=objects.crowd | objects.difficult | (rng.random(len(objects)) < CROWD_FRACTION))
    predictions = distort_masks(dataset, objects, options.copies, rng)

    start_time = time.process_time()
    _, score_ranks = np.unique(-predictions.scores, return_inverse=True)
    matching = CocoMatching(objects, predictions, score_ranks, len(dataset.class_names), 100, compute_mask_iou)
    metrics = [-1 if value is None else value for value in matching.compute_result().metrics.values()]
    seconds = time.process_time() - start_time
    with contextlib.redirect_stdout(io.StringIO()):
        expected, reference_seconds = run_pycocotools(dataset, objects, predictions)
    print(
        f"{len(dataset)} images, {len(objects)} objects, {objects.crowd.sum()} crowds, {len(predictions)} predictions"
    )
    print(f"AP {metrics[0]:.4f}, largest difference of the twelve metrics {np.abs(metrics - expected).max():.1e}")
    print(f"stratadet {seconds:.2f} s, pycocotools {reference_seconds:.2f} s")


if __name__ == "__main__":
    main()
