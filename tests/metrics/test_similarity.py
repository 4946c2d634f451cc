"""The metrics with similarity functions other than box IoU."""

from dataclasses import replace

import numpy as np
import pytest

from detection.metrics.label_issues import find_label_issues
from detection.metrics.operating_points import ThresholdCriterion
from detection.metrics.scoring import Evaluation
from detection.utils.errors import UserError
from tests.metrics.helpers import make_dataset, make_random_case, make_single_image


def compute_mask_iou(ground_truth, predictions, gt_rows, prediction_rows):
    """Return the IoU of sets of grid cells, which for boxes on a 20-pixel grid equals their box IoU."""

    def rasterize_box(xyxy):
        left, top, right, bottom = xyxy.astype(int) // 20
        return {(x, y) for x in range(left, right) for y in range(top, bottom)}

    ious = []
    for gt_row, prediction_row in zip(gt_rows, prediction_rows, strict=True):
        gt_mask = rasterize_box(ground_truth.xyxy[gt_row])
        predicted_mask = rasterize_box(predictions.xyxy[prediction_row])
        union = predicted_mask if ground_truth.crowd[gt_row] else gt_mask | predicted_mask
        ious.append(len(gt_mask & predicted_mask) / len(union))
    return np.array(ious)


def compute_proximity(ground_truth, predictions, gt_rows, prediction_rows):
    """Return 1 for equal left edges, falling to 0 at a distance of 100 pixels. The boxes need not intersect."""
    distances = np.abs(ground_truth.xyxy[gt_rows, 0] - predictions.xyxy[prediction_rows, 0])
    return (1 - distances / 100).clip(0)


def make_boxes(left_edges, labels=0, **columns):
    return make_single_image([[left, 0, left + 10, 10] for left in left_edges], labels, **columns)


@pytest.mark.parametrize("seed", range(2))
def test_mask_iou_of_rectangles_reproduces_every_box_metric(seed):
    ground_truth, predictions = make_random_case(seed, image_count=12, optional_fraction=0.15)
    dataset = make_dataset(ground_truth)
    expected = Evaluation(dataset, predictions, 0.3).metrics
    assert Evaluation(dataset, predictions, 0.3, similarity=compute_mask_iou).metrics == expected


def test_every_metric_uses_the_similarity_on_a_worked_example():
    dataset = make_dataset(make_boxes([0, 1000, 2000]))
    # The proximities are 0.78 (true positive), 0.6 (duplicate), 0.3 (localization), 0 (background) and 0.57 (true
    # positive). No prediction intersects an object.
    predictions = make_boxes([22, 40, 2070, 500, 1043], scores=[0.9, 0.8, 0.7, 0.6, 0.5])
    assert Evaluation(dataset, predictions, 0).metrics["counts"]["matched"] == 0

    metrics = Evaluation(dataset, predictions, 0, similarity=compute_proximity).metrics
    assert metrics["counts"] == {"truths": 3, "predictions": 5, "matched": 2, "correct": 2}
    assert metrics["errors"] == {"missed": 1, "wrong_class": 0, "poorly_placed": 1, "duplicate": 1, "background": 1}
    assert metrics["voc_map"] == pytest.approx((1 + 2 / 5) / 3)
    # Of COCO's 101 recall points, 34 are at most 1/3, and 33 more are at most 2/3. The first true positive holds at
    # six of the ten thresholds, and the second at two.
    assert metrics["coco_ap"] == pytest.approx((6 * 34 + 2 * 33 * 2 / 5) / 101 / 10)

    criterion = ThresholdCriterion("recall", 0.6, similarity=compute_proximity)
    assert criterion.choose_threshold(dataset.boxes, predictions) == (0.5, 2 / 3)


def test_last_pixel_rule_applies_only_to_box_iou():
    ground_truth = make_boxes([0])
    dataset = replace(make_dataset(ground_truth), format="corners")

    def assert_original_boxes(gt_instances, predictions, gt_rows, prediction_rows):
        assert gt_instances.xyxy.tolist() == predictions.xyxy.tolist() == [[0, 0, 10, 10]]
        return np.ones(len(gt_rows))

    assert Evaluation(dataset, ground_truth, 0, similarity=assert_original_boxes).summary["voc_map"] == 1


def test_label_issues_use_the_similarity():
    left_edges = 1000 * np.arange(50)
    predictions = make_boxes(left_edges + 20, labels=[1] + [0] * 49)
    issues = find_label_issues(make_boxes(left_edges), predictions, compute_proximity)
    assert [(issue.issue_type, issue.gt_row) for issue in issues] == [("wrong_class", 0)]


def test_external_coco_backends_reject_another_similarity():
    boxes = make_boxes([0])
    with pytest.raises(UserError, match="supports only box IoU"):
        Evaluation(make_dataset(boxes), boxes, 0, coco_backend="pycocotools", similarity=compute_proximity)
