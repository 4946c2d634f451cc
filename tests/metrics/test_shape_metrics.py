"""Mask AP against pycocotools, and rotated IoU against shapely."""

import runpy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import shapely

from detection.data import Dataset, Instances
from detection.metrics.scoring import compute_metrics
from detection.structures.masks import PolygonMask
from detection.structures.overlaps import compute_polygon_iou
from detection.structures.polygons import compute_polygon_bounds, convert_rotated_to_polygons
from detection.utils.errors import UserError

BENCHMARK = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/mask_scoring.py"))


def make_mask_dataset(rng):
    """Return 12 images with random polygons of all sizes, some of them crowds or partly outside the image."""
    points = rng.uniform(0, 280, (80, 1, 2)) + rng.uniform(-1, 1, (80, 6, 2)) * rng.uniform(8, 160, (80, 1, 1))
    objects = Instances.from_rows(
        12,
        rng.integers(11, size=80),
        compute_polygon_bounds(points),
        rng.integers(2, size=80),
        crowd=rng.random(80) < 0.15,
        masks=[PolygonMask.from_points([polygon]) for polygon in points],
    )
    ids = np.arange(12)
    return Dataset(Path(), "coco", ("a", "b"), (0, 1), ids, ids.astype(str), np.tile([320, 280], (12, 1)), objects)


@pytest.mark.parametrize("seed", range(2))
def test_mask_metrics_equal_pycocotools(seed):
    rng = np.random.default_rng(seed)
    dataset = make_mask_dataset(rng)
    predictions = BENCHMARK["distort_masks"](dataset, dataset.boxes, 4, rng)
    expected, _ = BENCHMARK["run_pycocotools"](dataset, dataset.encode_masks(dataset.boxes), predictions)
    assert expected.min() > 0
    assert list(compute_metrics(dataset, predictions, None)["coco"].values()) == pytest.approx(expected, abs=1e-9)


def test_masks_need_the_image_size():
    dataset = make_mask_dataset(np.random.default_rng(0))
    with pytest.raises(UserError, match="state no size for 0"):
        compute_metrics(replace(dataset, sizes=0 * dataset.sizes), dataset.boxes, None)


def test_rotated_iou_equals_shapely():
    rng = np.random.default_rng(0)
    rotated = rng.uniform([0, 0, 1, 1, -4], [30, 30, 60, 20, 4], (2, 1000, 5))
    rotated[1, :100] = rotated[0, :100]  # identical
    rotated[1, 100:200] = rotated[0, 100:200] + np.array([0, 0, 0, 0, 1e-9])  # nearly parallel edges
    rotated[1, 200:300] = rotated[0, 200:300] * [1, 1, 0.5, 1, 1]  # collinear edges
    rotated[1, 300:400, 3] = 0  # lines
    rotated[:, 400:500, 2:4] = 0  # points
    polygons = [convert_rotated_to_polygons(boxes) for boxes in rotated]
    is_crowd = rng.random(1000) < 0.2
    ground_truth, predictions = (
        Instances.from_rows(1, [0] * 1000, compute_polygon_bounds(corners), 0, crowd=is_crowd, polygons=corners)
        for corners in polygons
    )
    first, second = shapely.convex_hull(shapely.multipoints(polygons))
    # Snapping to a grid keeps shapely robust on collinear edges.
    intersection = shapely.area(shapely.intersection(first, second, grid_size=1e-9))
    denominator = shapely.area(second) + np.where(is_crowd, 0, shapely.area(first) - intersection)
    rows = np.arange(1000)
    actual = compute_polygon_iou(ground_truth, predictions, rows, rows)
    assert actual == pytest.approx(intersection / denominator.clip(1e-9), abs=1e-6)
