import json

import numpy as np
import pytest
from scipy.stats import binomtest

import detection
from detection.data import Instances
from detection.metrics.operating_points import ThresholdCriterion, compute_wilson_interval
from detection.utils.errors import UserError


def test_the_chosen_threshold_matches_a_manual_calculation():
    """There are five objects. By descending score, the predictions are TP, FP, TP, TP, FP, FP and TP."""
    ground_truth = Instances.from_rows(5, range(5), [[0, 0, 9, 9]] * 5, 0)
    predictions = Instances.from_rows(
        5,
        [0, 0, 1, 2, 2, 2, 3],
        [[x, 0, x + 9, 9] for x in (0, 50, 0, 0, 50, 70, 0)],
        0,
        scores=np.arange(7, 0, -1) / 8,
    )
    assert ThresholdCriterion("recall", 0.6).choose_threshold(ground_truth, predictions) == (3.5 / 8, 0.8)
    assert ThresholdCriterion("recall", 0.8).choose_threshold(ground_truth, predictions) == (1 / 8, 0.8)
    assert ThresholdCriterion("recall", 0.81).choose_threshold(ground_truth, predictions) == (None, 0.8)
    assert ThresholdCriterion("precision", 0.6).choose_threshold(ground_truth, predictions) == (3.5 / 8, 1)
    assert ThresholdCriterion("precision", 0.9).choose_threshold(ground_truth, predictions) == (6.5 / 8, 1)
    assert ThresholdCriterion("recall", 0.5).choose_threshold(ground_truth[np.zeros(5, bool)], predictions) == (
        None,
        None,
    )


@pytest.mark.parametrize("detected_count", [0, 7, 20])
def test_the_confidence_interval_is_wilsons_with_one_object_per_image(detected_count):
    expected = binomtest(detected_count, 20).proportion_ci(method="wilson")
    detected_counts = (np.arange(20) < detected_count).astype(float)
    assert compute_wilson_interval(detected_counts, np.ones(20)) == pytest.approx(list(expected), abs=0.01)


def test_the_confidence_interval_has_95_percent_coverage_with_correlated_objects():
    rng = np.random.default_rng(0)
    object_counts = rng.integers(1, 30, (1000, 60))
    detected_counts = rng.binomial(object_counts, rng.beta(0.8, 0.2, object_counts.shape))
    lower, upper = np.transpose(list(map(compute_wilson_interval, detected_counts, object_counts, strict=True)))
    assert 0.92 < np.mean((lower < 0.8) & (upper > 0.8)) < 0.98


def test_a_higher_scoring_box_of_another_class_does_not_lower_recall():
    ground_truth = Instances.from_rows(1, [0], [[0, 0, 9, 9]], 0)
    predictions = Instances.from_rows(1, [0, 0], [[0, 0, 9, 9], [1, 0, 9, 9]], [1, 0], scores=[0.9, 0.5])
    assert ThresholdCriterion("recall", 1).choose_threshold(ground_truth, predictions) == (0.5, 1)
    assert (
        ThresholdCriterion("recall", 1).compute_metrics(0.5, ground_truth, predictions, np.zeros(1))["precision"] == 0.5
    )


def test_evaluate_reports_the_same_counts_at_the_chosen_threshold(shapes, trained_run):
    result = detection.choose_threshold(shapes, trained_run.folder, min_recall=0.5)
    (point,) = result["points"]
    assert point["val"]["recall"] >= 0.5
    for name in ("val", "test"):
        options = {"checkpoint": trained_run.folder, "partition": name, "score_threshold": result["threshold"]}
        metrics = detection.evaluate(shapes, **options)
        assert point[name]["predictions"] == metrics["counts"]["predictions"]
        assert metrics["det_recall"] <= point[name]["recall"] < metrics["det_recall"] + 0.2


def test_predict_applies_per_class_thresholds_from_a_file(stratadet, shapes, trained_run, tmp_path):
    threshold_path = tmp_path / "threshold.json"
    options = ("--checkpoint", trained_run.folder, "--min-precision", 0.6, "--per-class", "--json", threshold_path)
    for _ in range(2):  # the second run recognizes its earlier output, and replaces it
        stratadet("threshold", shapes, *options)
    result = json.loads(threshold_path.read_text())

    def predict_entries(threshold):
        path = tmp_path / "predictions.json"
        stratadet("predict", trained_run.folder, shapes / "JPEGImages", "--score-threshold", threshold, "--json", path)
        return json.loads(path.read_text())

    expected = [entry for entry in predict_entries(0) if entry["score"] >= result["threshold"][entry["category_name"]]]
    assert len(set(result["threshold"].values())) == 3
    assert predict_entries(threshold_path) == expected != []
    assert all(point["val"]["precision"] >= 0.6 for point in result["points"] if point["reached"])


def test_invalid_arguments_raise_user_errors(shapes, trained_run, tmp_path):
    stems = sorted(file.stem for file in (shapes / "JPEGImages").iterdir())
    (tmp_path / "split.json").write_text(json.dumps({"partitions": {"train": stems[:1], "val": stems[1:]}}))
    for options, message in [
        ({"min_recall": 1, "iou_threshold": 0.95}, "No threshold gives a recall"),
        ({"min_recall": 95}, "pass 0.95"),
        ({}, "either"),
        ({"min_recall": 0.5, "split": tmp_path / "split.json"}, "was trained on"),
    ]:
        with pytest.raises(UserError, match=message):
            detection.choose_threshold(shapes, trained_run.folder, **options)
    image = np.zeros((8, 8, 3), np.uint8)
    for threshold, message in [
        ({"cirle": 0.5}, "circle"),
        ({"circle": 0.5}, "lack the model's class"),
        ("0,5", "neither"),
    ]:
        with pytest.raises(UserError, match=message):
            trained_run.model.predict(image, threshold)
