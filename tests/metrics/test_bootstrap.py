from dataclasses import replace

import numpy as np
import pytest

from detection.data import Instances
from detection.metrics.bootstrap import iter_resample_weights
from detection.metrics.scoring import Evaluation, compare_evaluations, compute_metrics
from tests.metrics.helpers import evaluate_without_coco, make_dataset, make_random_case


def make_long_tailed_case(class_count, image_count=200):
    rng = np.random.default_rng(0)
    top_left = rng.uniform(0, 900, (5 * image_count, 2))
    xyxy = np.hstack([top_left, top_left + 30])
    image_indices = np.arange(5 * image_count) % image_count
    ground_truth = Instances.from_rows(
        image_count, image_indices, xyxy, rng.integers(class_count, size=len(image_indices))
    )
    labels = np.where(
        rng.random((2, len(ground_truth))) < 0.7,
        ground_truth.labels,
        rng.integers(class_count, size=(2, len(ground_truth))),
    )
    shifted = np.tile(ground_truth.xyxy, (2, 1)) + rng.normal(0, 2, (labels.size, 4))
    predictions = Instances.from_rows(
        image_count, np.tile(ground_truth.image_indices, 2), shifted, labels.ravel(), scores=rng.random(len(shifted))
    )
    names = tuple(map(str, range(class_count)))
    return replace(make_dataset(ground_truth), class_names=names, class_ids=names), predictions


def test_intervals_contain_the_estimates_with_many_rare_classes():
    evaluation = Evaluation(*make_long_tailed_case(1600), 0)
    metrics = evaluation.metrics
    assert np.percentile(evaluation.bootstrap_samples["voc_map"], 2.5) > metrics["voc_map"]
    assert len(metrics["intervals"]) == 5
    assert all(low <= metrics[name] <= high for name, (low, high) in metrics["intervals"].items())
    assert metrics["confusion"]["matrix"] is None
    assert sum(count for gt_label, _, count in metrics["confusion"]["cells"] if gt_label < 1600) == 1000


def test_bootstrap_ap_of_large_classes_approximates_exact_ap():
    dataset, predictions = make_long_tailed_case(3)
    samples_by_metric = Evaluation(dataset, predictions, 0).bootstrap_samples
    resampled_indices = [
        np.repeat(np.arange(200), weights.astype(int)) for weights in next(iter_resample_weights(200, 0)).T
    ]
    exact = [
        compute_metrics(
            make_dataset(dataset.boxes.select_images(image_indices)), predictions.select_images(image_indices), 0
        )
        for image_indices in resampled_indices
    ]
    for name in ("voc_map", "coco_ap"):
        expected = np.array([metrics[name] for metrics in exact])
        assert np.std(samples_by_metric[name][: len(resampled_indices)] - expected) < 0.15 * expected.std()


def test_bootstrap_resamples_groups_and_needs_enough_for_significance():
    ground_truth = Instances.from_rows(400, range(400), [[0, 0, 9, 9]] * 400, 0)
    groups = np.arange(400) // 16
    predictions = replace(ground_truth, labels=groups % 2)
    low, high = evaluate_without_coco(ground_truth, predictions, groups=groups).metrics["intervals"]["det_err"]
    assert high - low == pytest.approx(2 * 1.96 * 0.5 / 25**0.5, abs=0.04)
    assert evaluate_without_coco(ground_truth, predictions, groups=0 * groups).metrics["intervals"]["det_err"] is None
    for count, better in ((5, None), (7, "B")):
        pair = (
            evaluate_without_coco(ground_truth, boxes, groups=groups % count) for boxes in (predictions, ground_truth)
        )
        assert compare_evaluations(dict(zip("AB", pair, strict=True)))[0]["differences"]["det_err"]["better"] == better


def test_bootstrap_sample_equals_evaluating_the_resampled_images():
    ground_truth, predictions = make_random_case(3, image_count=12, optional_fraction=0.1, score_levels=10**9)
    samples_by_metric = evaluate_without_coco(ground_truth, predictions, 0.3).bootstrap_samples
    for resample, weights in enumerate(next(iter_resample_weights(12, 0)).T[:20]):
        resampled_indices = np.repeat(np.arange(12), weights.astype(int))
        resampled_objects = ground_truth.select_images(resampled_indices)
        expected = evaluate_without_coco(resampled_objects, predictions.select_images(resampled_indices), 0.3).summary
        for key, samples in samples_by_metric.items():
            assert samples[resample] == pytest.approx(expected[key], abs=1e-6)


def test_interval_is_binomial_for_bernoulli_images():
    ground_truth = Instances.from_rows(400, range(400), [[0, 0, 9, 9]] * 400, 0)
    predictions = replace(ground_truth, labels=np.arange(400) % 2)
    interval = evaluate_without_coco(ground_truth, predictions).metrics["intervals"]["det_err"]
    assert interval == pytest.approx([0.5 - 1.96 * 0.025, 0.5 + 1.96 * 0.025], abs=0.006)


def test_paired_interval_detects_a_gain_despite_overlapping_intervals():
    ground_truth = Instances.from_rows(400, range(400), [[0, 0, 9, 9]] * 400, 0)
    worse, better = (
        evaluate_without_coco(ground_truth, replace(ground_truth, labels=(np.arange(400) >= n).astype(int)))
        for n in (200, 210)
    )
    assert better.metrics["intervals"]["det_err"][1] > worse.metrics["intervals"]["det_err"][0]
    gain, same, _ = compare_evaluations({"A": worse, "B": better, "A again": worse})
    assert gain["differences"]["det_err"]["difference"] == pytest.approx(-0.025)
    assert [entry["better"] for entry in gain["differences"].values()] == [None, "B", "B", "B"]
    assert same["differences"]["det_err"] == {"difference": 0, "interval": [0, 0], "better": None}
