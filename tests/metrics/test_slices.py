"""Metrics by slice: their values, and which slices are marked as worse."""

from dataclasses import replace

import numpy as np
import pytest

from detection.data import Instances
from detection.metrics.scoring import Evaluation
from detection.metrics.slice_significance import compute_slice_p_values
from detection.metrics.slices import SIGNIFICANCE_LEVEL, compare_slices, evaluate_slices
from detection.structures.overlaps import compute_box_iou
from tests.metrics.helpers import make_dataset, make_random_case
from tests.metrics.test_similarity import compute_proximity

CAMERA_IDS = np.arange(180) % 9
CAMERA_NAMES = [f"cam{camera_id}" for camera_id in CAMERA_IDS]


def evaluate_cameras(recall, shift=0, seed=0, **settings):
    """Evaluate images with five objects each. `recall` and `shift` (in pixels) are scalars or one value per image."""
    rng = np.random.default_rng(seed)
    image_indices = np.repeat(np.arange(180), 5)
    boxes = np.array([0, 0, 40, 40]) + 100 * (np.arange(900) % 5)[:, None]
    ground_truth = Instances.from_rows(180, image_indices, boxes, rng.integers(3, size=900))
    shifted_boxes = boxes + np.broadcast_to(shift, 180)[image_indices, None]
    predictions = replace(ground_truth, xyxy=shifted_boxes.astype(float), scores=rng.random(900))
    is_detected = rng.random(900) < np.broadcast_to(recall, 180)[image_indices]
    return evaluate_slices(
        Evaluation(make_dataset(ground_truth), predictions[is_detected], 0, **settings), CAMERA_NAMES
    )


def list_worse_slices(slices):
    return [name for name, result in slices.items() if result.summary["worse"]]


@pytest.mark.parametrize("similarity", [compute_box_iou, compute_proximity])
def test_each_slice_equals_an_evaluation_of_that_slice_alone(similarity):
    ground_truth, predictions = make_random_case(0, optional_fraction=0.1)
    dataset = make_dataset(ground_truth)
    names = np.random.default_rng(0).choice(["site10", "site2", "site1"], 60)
    names[7] = "single"
    groups = np.arange(60) // 4
    settings = {"similarity": similarity, "ignore_difficult": True, "seed": 3}
    slices = evaluate_slices(Evaluation(dataset, predictions, 0.3, groups=groups, **settings), names.tolist())
    assert list(slices) == ["single", "site1", "site2", "site10"]
    for name, result in slices.items():
        indices = np.flatnonzero(names == name)
        expected = Evaluation(
            dataset.select_images(indices), predictions.select_images(indices), 0.3, groups=groups[indices], **settings
        ).metrics
        for key in result.summary.keys() - {"p_value", "worse", "intervals"}:
            assert result.summary[key] == expected[key], key
        for key, interval in expected["intervals"].items():
            assert result.summary["intervals"][key] == pytest.approx(interval, abs=1e-6), key


@pytest.mark.parametrize("groups", [None, CAMERA_IDS], ids=["ungrouped", "grouped by camera"])
def test_a_camera_with_low_recall_is_marked(groups):
    assert list_worse_slices(evaluate_cameras(np.where(CAMERA_IDS == 4, 0.1, 0.9), groups=groups)) == ["cam4"]


def test_a_camera_with_loose_boxes_is_marked_although_its_error_rates_are_normal():
    slices = evaluate_cameras(1, shift=np.where(CAMERA_IDS == 2, 5, 0))
    assert slices["cam2"].summary["det_err"] == 0
    assert list_worse_slices(slices) == ["cam2"]


def test_correlated_images_of_one_group_are_not_evidence_against_their_slice():
    # Each camera has four videos of five identical frames. A video fails as a whole, and three of cam0's fail.
    video_ids = CAMERA_IDS + 9 * (np.arange(180) // 45)
    recall = ~np.isin(video_ids, [0, 9, 18, 1, 2, 3, 4, 5, 6])
    assert list_worse_slices(evaluate_cameras(recall)) == ["cam0"]
    assert list_worse_slices(evaluate_cameras(recall, groups=video_ids)) == []


def test_chance_rarely_marks_a_slice_although_the_slices_differ_in_size_and_density():
    slice_ids = np.repeat(np.arange(5), [1, 3, 6, 10, 20])
    marked_count = 0
    for seed in range(200):
        rng = np.random.default_rng(seed)
        trials = rng.poisson(np.array([5, 2, 60, 1, 5])[slice_ids, None])
        errors = rng.binomial(trials, rng.beta(1, 6, trials.shape))
        marked_count += compute_slice_p_values(errors, trials, slice_ids, seed).min() <= SIGNIFICANCE_LEVEL
    assert marked_count <= 10


def test_perfect_and_empty_predictions_mark_no_slice():
    assert list_worse_slices(evaluate_cameras(1)) == list_worse_slices(evaluate_cameras(0)) == []


def test_two_models_differ_only_in_the_slice_where_one_fails():
    slices = {"old": evaluate_cameras(np.where(CAMERA_IDS == 4, 0.1, 0.9)), "new": evaluate_cameras(0.92)}
    differences = compare_slices(slices, "old", "new")
    assert {name: entry["det_err"]["better"] for name, entry in differences.items() if entry["det_err"]["better"]} == {
        "cam4": "new"
    }
    expected = slices["new"]["cam4"].summary["coco_ap"] - slices["old"]["cam4"].summary["coco_ap"]
    assert differences["cam4"]["coco_ap"]["difference"] == expected
