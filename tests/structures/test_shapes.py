"""Oriented boxes against shapely, and masks against pycocotools."""

import numpy as np
import pytest
import shapely
from pycocotools import mask as coco_mask

from detection.structures.instances import Instances
from detection.structures.masks import PolygonMask, RleMask, join_polygons
from detection.structures.polygons import (
    compute_polygon_area,
    compute_polygon_intersection,
    convert_polygons_to_rotated,
    convert_rotated_to_polygons,
    make_polygons_convex,
)


def sample_pixels(seed):
    """Return a small random mask, which may be empty, full, or touch any edge."""
    rng = np.random.default_rng(seed)
    pixels = rng.random(rng.integers(1, 24, 2)) < rng.choice([0, 0.2, 0.8, 1])
    top, left = rng.integers(0, 3, 2)
    return np.pad(pixels, [(top, rng.integers(3)), (left, rng.integers(3))])


def test_intersection_of_convex_hulls_equals_shapely():
    rng = np.random.default_rng(0)
    # Points on a small integer grid give shared edges, repeated corners, lines and points.
    points = np.concatenate([rng.integers(0, 4, (2, 2000, 4, 2)), rng.uniform(0, 50, (2, 500, 4, 2)) + 1e4], axis=1)
    first, second = map(make_polygons_convex, points)
    hulls = shapely.convex_hull(shapely.multipoints(points))
    assert compute_polygon_area(first) == pytest.approx(shapely.area(hulls[0]), abs=1e-8)
    expected = shapely.area(shapely.intersection(*hulls))
    assert compute_polygon_intersection(first, second) == pytest.approx(expected, abs=1e-8)


def test_rotated_boxes_round_trip_through_polygons():
    rotated = np.random.default_rng(0).uniform([0, 0, 1, 1, -3], [500, 500, 90, 90, 3], (200, 5))
    assert convert_polygons_to_rotated(convert_rotated_to_polygons(rotated)) == pytest.approx(rotated)


def test_rle_equals_pycocotools_and_round_trips():
    for seed in range(200):
        pixels = sample_pixels(seed)
        size = pixels.shape[::-1]
        mask = RleMask.from_array(pixels)
        assert mask.rle == coco_mask.encode(np.asfortranarray(pixels, np.uint8))
        assert RleMask.from_coco(mask.to_coco(size)["counts"], size) == mask
        assert mask.decode().encode(size) == mask
        outlines = mask.to_polygons(size)
        assert PolygonMask.from_points(outlines).encode(size) == mask
        if outlines:
            assert PolygonMask.from_points([join_polygons(outlines)]).encode(size) == mask


@pytest.mark.parametrize("counts", [[3, 4], [13, -1], "", "0o", "é", "11"])
def test_invalid_rle_is_rejected(counts):
    with pytest.raises(ValueError, match="RLE counts"):
        RleMask.from_coco(counts, (4, 3))


def test_rescale_maps_every_column():
    masks = [PolygonMask.from_box([1, 2, 4, 6]), PolygonMask.from_box([1, 2, 4, 6]).encode((8, 8))]
    instances = Instances.from_rows(1, [0, 0], [[1, 2, 4, 6]] * 2, [0, 0], masks=masks).rescale((2, 1), (1, 0))
    assert instances.task == "mask"
    assert instances.area.tolist() == [24, 24]
    for mask in instances.encode_masks([(16, 8)]).masks:
        assert mask.compute_bounds().tolist() == instances.xyxy[0].tolist() == [3, 2, 9, 6]
