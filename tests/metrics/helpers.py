"""Builders of small inputs for the metrics tests."""

import numpy as np

from detection.data import Dataset, Instances
from detection.metrics.scoring import Evaluation


def make_grid_boxes(rng, image_count, box_count, **columns):
    """Return random boxes on a coarse grid, so that equal IoUs are common."""
    top_left = rng.integers(0, 3, (box_count, 2))
    xyxy = 20 * np.hstack([top_left, top_left + rng.integers(1, 6, (box_count, 2))])
    image_indices = rng.integers(image_count, size=box_count)
    return Instances.from_rows(image_count, image_indices, xyxy, rng.integers(3, size=box_count), **columns)


def make_random_case(seed, image_count=60, optional_fraction=0.0, score_levels=8):
    """Return ground truth and predictions. `optional_fraction` of the objects are difficult, and as many are crowds."""
    rng = np.random.default_rng(seed)
    difficult, crowd = rng.random((2, 5 * image_count)) < optional_fraction
    ground_truth = make_grid_boxes(rng, image_count, 5 * image_count, difficult=difficult, crowd=crowd)
    scores = rng.integers(1, score_levels + 1, 8 * image_count) / score_levels
    return ground_truth, make_grid_boxes(rng, image_count, 8 * image_count, scores=scores)


def make_single_image(xyxy, labels=0, **columns):
    return Instances.from_rows(1, [0] * len(xyxy), xyxy, labels, **columns)


def make_dataset(ground_truth):
    ids = np.arange(ground_truth.image_count)
    return Dataset(None, "test", ("a", "b", "c"), (1, 2, 3), ids.astype(object), ids.astype(str), ids, ground_truth)


def evaluate_without_coco(ground_truth, predictions, threshold=0, **settings):
    return Evaluation(make_dataset(ground_truth), predictions, threshold, with_coco=False, **settings)
