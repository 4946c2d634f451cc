"""The gain from fixing each type of error, against editing the boxes and evaluating them again."""

import numpy as np
import pytest

from detection.data import Instances
from tests.metrics.helpers import evaluate_without_coco, make_single_image
from tests.metrics.test_similarity import compute_proximity, make_boxes


def compute_iou(a, b):
    intersection = max(min(a[2], b[2]) - max(a[0], b[0]), 0) * max(min(a[3], b[3]) - max(a[1], b[1]), 0)
    return intersection / ((a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - intersection)


def make_case(seed):
    """Return objects and predictions as dicts. Most predictions are jittered objects, and scores are often tied."""
    rng = np.random.default_rng(seed)

    def make_row():
        top_left = rng.uniform(0, 120, 2)
        box = [*top_left, *(top_left + rng.uniform(20, 50, 2))]
        return {"image": rng.integers(4), "box": box, "label": rng.integers(3)}

    objects = [make_row() | {"difficult": rng.random() < 0.1} for _ in range(24)]
    predictions = [make_row() for _ in range(10)]
    for index in rng.integers(len(objects), size=36):
        row = objects[index]
        label = row["label"] if rng.random() < 0.7 else rng.integers(3)
        box = row["box"] + rng.uniform(-1, 1, 4) * rng.choice([2, 9]) + np.tile(rng.normal(0, 4, 2), 2)
        predictions.append({"image": row["image"], "box": box, "label": label})
    return objects, [row | {"score": rng.integers(1, 20) / 20} for row in predictions]


def evaluate_rows(objects, predictions):
    def build_instances(rows, **columns):
        return Instances.from_rows(4, *([row[key] for row in rows] for key in ("image", "box", "label")), **columns)

    return evaluate_without_coco(
        build_instances(objects, difficult=[row["difficult"] for row in objects]),
        build_instances(predictions, scores=[row["score"] for row in predictions]),
    )


def classify_errors(objects, predictions):
    """Return (prediction, error type, object index) in descending order of score, and the matched object indices."""

    def find_best_object(prediction, has_same_class, with_difficult=False):
        candidates = [
            (compute_iou(row["box"], prediction["box"]), index)
            for index, row in enumerate(objects)
            if row["image"] == prediction["image"]
            and (row["label"] == prediction["label"]) == has_same_class
            and (with_difficult or not row["difficult"])
        ]
        return max(candidates, default=(0, None))

    matched_indices = set()
    errors = []
    for prediction in sorted(predictions, key=lambda row: -row["score"]):
        iou, index = find_best_object(prediction, True, with_difficult=True)
        same_iou, same_index = find_best_object(prediction, True)
        other_iou, other_index = find_best_object(prediction, False)
        if iou >= 0.5 and (objects[index]["difficult"] or index not in matched_indices):
            matched_indices.add(index)
            errors.append((prediction, None, None))
        elif 0.1 <= same_iou < 0.5:
            errors.append((prediction, "poorly_placed", same_index))
        elif other_iou >= 0.5:
            errors.append((prediction, "wrong_class", other_index))
        elif same_iou >= 0.5:
            errors.append((prediction, "duplicate", None))
        else:
            errors.append((prediction, "background" if other_iou < 0.1 else None, None))
    return errors, matched_indices


def fix_errors(objects, predictions, fixed_type):
    errors, matched_indices = classify_errors(objects, predictions)
    if fixed_type == "missed":
        kept_indices = matched_indices | {index for _, _, index in errors}
        return [row for index, row in enumerate(objects) if index in kept_indices or row["difficult"]], predictions
    fixed_predictions = []
    for prediction, error_type, index in errors:
        if error_type != fixed_type:
            fixed_predictions.append(prediction)
        elif index is not None and index not in matched_indices:
            matched_indices.add(index)
            fixed_predictions.append(objects[index] | {"score": prediction["score"]})
    return objects, fixed_predictions


def test_gains_equal_a_brute_force_recomputation():
    types_with_gain = set()
    for seed in range(8):
        objects, predictions = make_case(seed)
        metrics = evaluate_rows(objects, predictions).metrics
        for error_type, gain in metrics["error_gains"].items():
            fixed_map = evaluate_rows(*fix_errors(objects, predictions, error_type)).summary["voc_map"]
            assert gain == pytest.approx(fixed_map - metrics["voc_map"], abs=1e-12), (seed, error_type)
            if gain > 0:
                types_with_gain.add(error_type)
    assert types_with_gain == metrics["errors"].keys()


def test_gains_use_the_similarity_on_a_worked_example():
    # In order of score: background, true positive, duplicate, poorly placed, true positive. No boxes intersect.
    predictions = make_boxes([500, 22, 40, 2070, 1043], scores=[0.9, 0.8, 0.7, 0.6, 0.5])
    evaluation = evaluate_without_coco(make_boxes([0, 1000, 2000, 3000]), predictions, similarity=compute_proximity)
    baseline = (1 / 2 + 2 / 5) / 4
    assert evaluation.metrics["error_gains"] == pytest.approx(
        {
            "missed": (1 / 2 + 2 / 5) / 3 - baseline,
            "wrong_class": 0,
            "poorly_placed": 3 * (3 / 5) / 4 - baseline,
            "duplicate": (1 / 2 + 2 / 4) / 4 - baseline,
            "background": (1 + 2 / 4) / 4 - baseline,
        }
    )


def test_gains_without_predictions_or_without_objects():
    boxes = make_boxes([0])
    gains = evaluate_without_coco(boxes, make_single_image([])).metrics["error_gains"]
    assert gains == dict.fromkeys(gains, 0) | {"missed": 1}
    assert evaluate_without_coco(make_single_image([]), boxes).metrics["error_gains"] == dict.fromkeys(gains)
