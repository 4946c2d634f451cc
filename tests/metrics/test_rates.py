from collections import Counter
from statistics import harmonic_mean

import numpy as np
import pytest
import torch

from detection.metrics.matching import match_predictions
from detection.metrics.rates import Counts, compute_error_curve, compute_rate_metrics
from detection.metrics.scoring import Evaluation
from detection.models.pylocron import holocron
from detection.structures.overlaps import find_overlapping_pairs
from tests.metrics.helpers import evaluate_without_coco, make_dataset, make_random_case, make_single_image


def iter_holocron_pairs(ground_truth, predictions, iou):
    for image in range(ground_truth.image_count):
        rows = []
        for boxes in (ground_truth, predictions):
            image_rows = np.arange(*boxes.offsets[image : image + 2])
            rows.append(
                image_rows[np.lexsort((*boxes.xyxy[image_rows].T, boxes.labels[image_rows], -boxes.scores[image_rows]))]
            )
        if len(rows[0]) and len(rows[1]):
            pairs = holocron.trainer.detection.assign_iou(
                torch.from_numpy(ground_truth.xyxy[rows[0]]), torch.from_numpy(predictions.xyxy[rows[1]]), iou
            )
            yield from ((rows[0][gt_row], rows[1][row]) for gt_row, row in zip(*pairs, strict=True))


@pytest.mark.slow
@pytest.mark.parametrize("iou", [0.25, 0.5, 0.75])
def test_error_curve_matches_holocron_at_each_threshold(iou):
    ground_truth, predictions = make_random_case(int(100 * iou), image_count=1000, score_levels=4)
    curve = compute_error_curve(ground_truth, predictions, match_predictions(ground_truth, predictions, iou))
    for threshold in [*curve.thresholds, 2]:
        kept = predictions[predictions.scores >= threshold]
        is_correct = [
            ground_truth.labels[gt_row] == kept.labels[row]
            for gt_row, row in iter_holocron_pairs(ground_truth, kept, iou)
        ]
        assert curve.get_counts(threshold) == Counts(len(ground_truth), len(kept), len(is_correct), sum(is_correct))


@pytest.mark.parametrize("min_iou", [0.01, 0.1, 0.5, 0.9, 1])
def test_pair_search_matches_brute_force(min_iou):
    rng = np.random.default_rng(0)
    top_left = rng.integers(-20, 100, (3000, 2))
    xyxy = np.hstack([top_left, top_left + 2 ** rng.integers(0, 8, (3000, 2))]) / 4
    ground_truth = make_single_image(xyxy[:600], crowd=rng.random(600) < 0.3)
    predictions = make_single_image(xyxy[500:])
    gt_boxes = ground_truth.xyxy[:, None]
    starts = np.maximum(gt_boxes[..., :2], predictions.xyxy[:, :2])
    ends = np.minimum(gt_boxes[..., 2:], predictions.xyxy[:, 2:])
    intersection = (ends - starts).clip(0).prod(2)
    denominator = np.where(
        ground_truth.crowd[:, None], predictions.area, ground_truth.area[:, None] + predictions.area - intersection
    )
    pairs = find_overlapping_pairs(ground_truth, predictions, min_iou)
    assert sorted(np.column_stack(pairs[:2]).tolist()) == np.argwhere(intersection / denominator >= min_iou).tolist()


@pytest.mark.slow
def test_breakdowns_match_holocron_pairs():
    ground_truth, predictions = make_random_case(0)
    metrics = evaluate_without_coco(ground_truth, predictions, 0.5).metrics
    kept = predictions[predictions.scores >= 0.5]
    pairs = list(iter_holocron_pairs(ground_truth, kept, 0.5))
    cells = Counter((ground_truth.labels[gt_row], kept.labels[row]) for gt_row, row in pairs)
    assert [row[:3] for row in metrics["confusion"]["matrix"][:3]] == [
        [cells[gt_label, label] for label in range(3)] for gt_label in range(3)
    ]
    correct = [(gt_row, row) for gt_row, row in pairs if ground_truth.labels[gt_row] == kept.labels[row]]
    groupings = {
        "per_class": (ground_truth.labels, kept.labels),
        "per_size": [(boxes.area >= 32**2).astype(int) + (boxes.area >= 96**2) for boxes in (ground_truth, kept)],
    }
    for table, (gt_groups, predicted_groups) in groupings.items():
        for group, group_metrics in enumerate(metrics[table].values()):
            for prefix, counted_pairs in (("loc", pairs), ("det", correct)):
                is_gt_in_group = gt_groups == group
                is_predicted_in_group = predicted_groups == group
                recall = sum(is_gt_in_group[gt_row] for gt_row, _ in counted_pairs) / sum(is_gt_in_group)
                precision = sum(is_predicted_in_group[row] for _, row in counted_pairs) / sum(is_predicted_in_group)
                expected_error = 1 - harmonic_mean([float(recall), float(precision)])
                assert group_metrics[f"{prefix}_recall"] == pytest.approx(recall)
                assert group_metrics[f"{prefix}_precision"] == pytest.approx(precision)
                assert group_metrics[f"{prefix}_err"] == pytest.approx(expected_error)


@pytest.mark.parametrize("ignore_difficult", [False, True])
@pytest.mark.parametrize("threshold", [0, 0.5, 1, 2])
def test_breakdowns_sum_to_the_total_counts(ignore_difficult, threshold):
    ground_truth, predictions = make_random_case(1, optional_fraction=0.2)
    metrics = evaluate_without_coco(ground_truth, predictions, threshold, ignore_difficult=ignore_difficult).metrics
    repeated = evaluate_without_coco(
        ground_truth, predictions[predictions.scores >= threshold], ignore_difficult=ignore_difficult
    )
    assert metrics["counts"] == repeated.summary["counts"]
    counts = Counts(**metrics["counts"])
    errors = metrics["errors"]
    matrix = np.array(metrics["confusion"]["matrix"])
    assert counts == (matrix[:-1].sum(), matrix[:, :-1].sum(), matrix[:-1, :-1].sum(), matrix.trace())
    assert errors["missed"] == counts.truths - counts.matched
    assert sum(errors.values()) == counts.truths + counts.predictions - counts.matched - counts.correct
    for table in ("per_class", "per_size"):
        assert counts == tuple(sum(row["counts"][key] for row in metrics[table].values()) for key in Counts._fields)
    assert metrics["best"]["det_err"] <= metrics["det_err"]


@pytest.mark.parametrize("ignore_difficult", [False, True])
def test_metrics_do_not_depend_on_input_order(ignore_difficult):
    ground_truth, predictions = make_random_case(2, image_count=300, optional_fraction=0.2, score_levels=3)
    rng = np.random.default_rng(0)

    def shuffle_rows(boxes):
        return boxes[np.lexsort((rng.random(len(boxes)), boxes.image_indices))]

    order = rng.permutation(300)
    dataset = make_dataset(shuffle_rows(ground_truth)).select_images(order)
    shuffled = shuffle_rows(predictions).select_images(order)
    repeated = Evaluation(dataset, shuffled, 0.5, with_coco=False, ignore_difficult=ignore_difficult)
    expected = evaluate_without_coco(ground_truth, predictions, 0.5, ignore_difficult=ignore_difficult).metrics
    assert repeated.metrics == expected


@pytest.mark.parametrize(
    ("counts", "prediction_counts", "rates"),
    [
        ((4, 6, 4, 3), None, (0.2, 0.25, 0.4)),
        ((4, 0, 0, 0), None, (1, None, 1)),
        ((0, 0, 0, 0), None, (None, None, None)),
        ((4, 0, 2, 0), (0, 0), (None, 1, 1)),
        ((4, 3, 2, 0), (0, 0), (1, 1, 1)),
    ],
)
def test_rates_match_their_formulas(counts, prediction_counts, rates):
    assert tuple(compute_rate_metrics(Counts(*counts), prediction_counts).values())[:3] == pytest.approx(rates)


def test_crowds_and_difficult_objects_are_ignored():
    normal = [0, 0, 10, 10]
    difficult = [20, 0, 30, 10]
    crowd = [0, 0, 15, 99]
    ground_truth = make_single_image([normal, difficult, crowd], difficult=[0, 1, 0], crowd=[0, 0, 1])
    predictions = make_single_image([normal, difficult, [10, 50, 20, 60], [11, 50, 21, 60]])
    assert evaluate_without_coco(ground_truth, predictions).curve.get_counts(0) == Counts(2, 3, 2, 2)
    assert evaluate_without_coco(ground_truth, predictions, ignore_difficult=True).curve.get_counts(0) == Counts(
        1, 2, 1, 1
    )


def test_identical_objects_select_the_same_prediction():
    copies = make_single_image([[0, 0, 9, 9]] * 50)
    metrics = evaluate_without_coco(copies, copies).summary
    assert (metrics["counts"]["matched"], metrics["voc_map"]) == (1, 1 / 50)


def test_each_error_type_is_counted():
    a, b, c, background = ([x, 0, x + 10, 10] for x in range(0, 80, 20))
    predictions = make_single_image(
        [a, [0, 0, 10, 9], [0, 0, 9, 10], b, [47, 0, 57, 10], background], [0, 0, 0, 1, 0, 0]
    )
    errors = evaluate_without_coco(make_single_image([a, b, c]), predictions).metrics["errors"]
    assert errors == {"missed": 1, "wrong_class": 1, "poorly_placed": 1, "duplicate": 2, "background": 1}


def test_matching_5000_boxes_in_one_image():
    top_left = 7 * np.indices((100, 50)).reshape(2, -1).T
    boxes = make_single_image(np.hstack([top_left, top_left + 10]))
    curve = compute_error_curve(boxes, boxes, match_predictions(boxes, boxes, 0.5))
    assert curve.get_counts(1) == (5000,) * 4
