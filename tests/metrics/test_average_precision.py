import contextlib
import io
import json
from dataclasses import replace

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from detection.data import Instances, read_dataset
from detection.data.predictions.format_detection import read_predictions
from detection.metrics.coco_ap import compute_default_max_detections
from detection.metrics.scoring import Evaluation, compute_metrics
from detection.reporting.tables import build_notes
from tests.metrics.helpers import evaluate_without_coco, make_dataset, make_random_case, make_single_image


def test_voc_ap_on_a_worked_example():
    a, b, c, difficult, background = ([x, 0, x + 10, 10] for x in range(0, 100, 20))
    ground_truth = make_single_image([a, b, c, difficult], difficult=[0, 0, 0, 1])
    # TP, ignored, duplicate FP, background FP, TP: precision 1 at recall 1/3, and 1/2 at recall 2/3.
    metrics = evaluate_without_coco(
        ground_truth, make_single_image([a, difficult, a, background, b], scores=[0.9, 0.8, 0.7, 0.6, 0.5])
    ).metrics
    assert (metrics["voc_map"], metrics["voc07_map"]) == pytest.approx((1 / 3 + 1 / 6, (4 + 3 / 2) / 11))
    assert metrics["per_class"]["b"]["voc_ap"] is None


def compute_devkit_ap(ground_truth, predictions, label):
    """Return the all-point and 11-point AP, computed one prediction at a time on sets of 1-based inclusive pixels."""

    def rasterize_box(xyxy):
        left, top, right, bottom = xyxy.astype(int) // 20 + [1, 1, 0, 0]
        return {(x, y) for x in range(left, right + 1) for y in range(top, bottom + 1)}

    matched_rows = set()
    is_true_positive = []
    for row in sorted(np.flatnonzero(predictions.labels == label), key=lambda row: -predictions.scores[row]):
        predicted_pixels = rasterize_box(predictions.xyxy[row])
        is_candidate = (ground_truth.image_indices == predictions.image_indices[row]) & (ground_truth.labels == label)
        gt_rows = sorted(
            np.flatnonzero(is_candidate),
            key=lambda gt_row: (ground_truth.difficult[gt_row], *ground_truth.xyxy[gt_row, ::-1]),
        )
        ious = {}
        for gt_row in gt_rows:
            gt_pixels = rasterize_box(ground_truth.xyxy[gt_row])
            ious[gt_row] = len(predicted_pixels & gt_pixels) / len(predicted_pixels | gt_pixels)
        best_row = max(ious, key=ious.get, default=None)
        if best_row is None or ious[best_row] < 0.5:
            is_true_positive.append(False)
        elif not ground_truth.difficult[best_row]:
            is_true_positive.append(best_row not in matched_rows)
            matched_rows.add(best_row)
    true_positive_counts = np.cumsum(is_true_positive)
    precision = true_positive_counts / np.arange(1, len(true_positive_counts) + 1)
    recall = true_positive_counts / np.sum((ground_truth.labels == label) & ~ground_truth.difficult)
    area = sum(step * precision[rank:].max() for rank, step in enumerate(np.diff(recall, prepend=0)))
    return area, np.mean([precision[recall >= point / 10].max(initial=0) for point in range(11)])


@pytest.mark.parametrize("seed", range(5))
def test_voc_ap_matches_a_reference_loop(seed):
    ground_truth, predictions = make_random_case(seed, image_count=40, optional_fraction=0.2, score_levels=10**9)
    ground_truth = ground_truth[~ground_truth.crowd]
    for label, row in enumerate(evaluate_without_coco(ground_truth, predictions).metrics["per_class"].values()):
        assert (row["voc_ap"], row["voc07_ap"]) == pytest.approx(
            compute_devkit_ap(ground_truth, predictions, label), abs=1e-12
        )


def compute_pycocotools_metrics(annotations, results):
    with contextlib.redirect_stdout(io.StringIO()):
        reference = COCO(annotations)
        evaluation = COCOeval(reference, reference.loadRes(str(results)), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return [None if value == -1 else value for value in evaluation.stats]


def compute_coco_metrics(annotations, results, **settings):
    dataset = read_dataset(annotations)
    predictions = read_predictions(results, dataset, np.arange(len(dataset))).boxes
    return list(compute_metrics(dataset, predictions, 0, **settings)["coco"].values())


@pytest.mark.parametrize("backend", ["builtin", "hotcoco", "pycocotools"])
@pytest.mark.parametrize("seed", range(4))
def test_coco_metrics_match_pycocotools_exactly(tmp_path, seed, backend):
    """Cover crowds, empty images, equal scores, and decimal boxes whose IoUs and areas lie exactly on a threshold."""
    rng = np.random.default_rng(seed)
    ids = rng.permutation(1000)[:30].tolist()

    def make_entry(images, sizes):
        bbox = [*rng.choice([0.1, 7.7, 100.3], 2, p=[0.6, 0.3, 0.1]), *rng.choice(sizes, 2)]
        return {"image_id": int(rng.choice(images)), "category_id": int(rng.choice([1, 7])), "bbox": bbox}

    sizes = [16.0, 32, 48, 64, 96, 24.1, 48.2]
    ground_truth = [make_entry(ids[:24], sizes) | {"id": n + 1, "iscrowd": int(rng.random() < 0.1)} for n in range(150)]
    content = {
        "images": [{"id": image, "file_name": f"{image}.jpg"} for image in ids],
        "categories": [{"id": label, "name": str(label)} for label in (7, 1, 9)][:: 1 if seed % 2 else -1],
        "annotations": [row | {"area": row["bbox"][2] * row["bbox"][3] * rng.choice([1, 0.6])} for row in ground_truth],
        "info": {},
    }
    results = [
        make_entry(ids[3:27] + ids[3:4] * 20, [*sizes, 0, -5]) | {"score": rng.integers(9) / 8} for _ in range(600)
    ]
    files = tmp_path / "truth.json", tmp_path / "results.json"
    for file, written in zip(files, (content, results), strict=True):
        file.write_text(json.dumps(written))
    assert compute_coco_metrics(*files, coco_backend=backend) == pytest.approx(
        compute_pycocotools_metrics(*files), abs=1e-15
    )


@pytest.mark.parametrize("backend", ["builtin", "hotcoco", "pycocotools"])
def test_coco_metrics_with_empty_inputs_and_a_detection_limit(backend):
    boxes = make_single_image(make_box_row(200))
    empty = make_single_image([])

    def evaluate_with_backend(ground_truth, predictions, **settings):
        return Evaluation(make_dataset(ground_truth), predictions, 0, coco_backend=backend, **settings).metrics

    assert set(evaluate_with_backend(boxes, empty)["coco"].values()) == {0, None}
    assert set(evaluate_with_backend(empty, boxes)["coco"].values()) == {None}
    capped = evaluate_with_backend(boxes, boxes, max_detections=100)
    uncapped = evaluate_with_backend(boxes, boxes)
    assert (capped["coco_cap"]["predictions_left_out"], capped["coco"]["AR100"]) == (100, 0.5)
    assert uncapped["coco_cap"]["predictions_left_out"] == 0
    assert (uncapped["coco_ap"], uncapped["per_class"]["a"]["coco_ap"]) == pytest.approx((1, 1))


def make_box_row(count):
    return [[10 * index, 0, 10 * index + 9, 9] for index in range(count)]


@pytest.mark.parametrize(
    ("object_count", "expected_cap"), [(100, 100), (101, 200), (200, 300), (201, 400), (999, 1500)]
)
def test_perfect_predictions_score_100_at_any_density(object_count, expected_cap):
    boxes = make_single_image(make_box_row(object_count))
    metrics = compute_metrics(make_dataset(boxes), boxes, None)
    assert (metrics["coco_ap"], metrics["coco"][f"AR{expected_cap}"]) == (1, 1)
    assert any(f"top {expected_cap:,} predictions" in line for line in build_notes(metrics)) == (expected_cap != 100)


def test_default_detection_limit_is_per_image_and_class_and_excludes_crowds():
    images = np.repeat([0, 0, 1, 1], 100)
    labels = np.repeat([0, 1, 0, 0], 100)
    is_last_block = np.arange(400) >= 300
    objects = Instances.from_rows(2, images, make_box_row(400), labels)
    assert compute_default_max_detections(replace(objects, crowd=is_last_block)) == 100
    assert compute_default_max_detections(replace(objects, difficult=is_last_block)) == 300


@pytest.mark.parametrize(("true_positive_rank", "expected_note_count"), [(0, 0), (149, 1)])
def test_detection_limit_is_reported_only_if_it_changes_ap(true_positive_rank, expected_note_count):
    boxes = make_box_row(150)
    predictions = make_single_image(boxes, scores=np.linspace(0.9, 0.1, 150))
    metrics = compute_metrics(make_dataset(make_single_image([boxes[true_positive_rank]])), predictions, 0)
    assert metrics["coco_cap"]["predictions_left_out"] == 50
    assert metrics["coco_cap"]["uncapped_ap"] == pytest.approx(1 / (true_positive_rank + 1))
    assert sum("--max-detections" in line for line in build_notes(metrics)) == expected_note_count


@pytest.mark.parametrize("seed", range(6))
def test_coco_metrics_match_pycocotools_with_competing_predictions(seed):
    ground_truth, predictions = make_random_case(seed, image_count=30, optional_fraction=0.1)
    merged = [replace(boxes, offsets=boxes.offsets[::10]) for boxes in (ground_truth, predictions)]
    actual, expected = (
        compute_metrics(make_dataset(merged[0]), merged[1], 0, coco_backend=backend, max_detections=25)["coco"]
        for backend in ("builtin", "pycocotools")
    )
    assert actual == pytest.approx(expected, abs=1e-15)


def test_coco_ap_ignores_difficult_objects_and_replaces_zero_areas():
    normal, difficult, missed = ([x, 0, x + 100, 100] for x in (0, 200, 400))
    ground_truth = make_single_image([normal, difficult, missed], difficult=[0, 1, 1], area=0)
    predictions = make_single_image([difficult, normal], scores=[0.9, 0.8])
    metrics = Evaluation(make_dataset(ground_truth), predictions, 0).metrics
    assert (metrics["coco_ap"], metrics["coco"]["APl"], metrics["coco"]["APs"]) == (1, 1, None)
    assert metrics["per_size"]["large"]["counts"]["truths"] == 3


def test_coco_metrics_match_the_official_example(real_data):
    directory = real_data / "cocoapi-eval"
    files = directory / "instances_val2014_100.json", directory / "instances_val2014_fakebbox100_results.json"
    official = [0.505, 0.697, 0.573, 0.586, 0.519, 0.501, 0.387, 0.594, 0.595, 0.640, 0.566, 0.564]
    assert [round(value, 3) for value in compute_coco_metrics(*files)] == official
    assert compute_coco_metrics(*files) == pytest.approx(compute_pycocotools_metrics(*files), abs=1e-15)
