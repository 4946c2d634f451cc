"""Oriented boxes and masks follow the pixels through every augmentation."""

import cv2
import numpy as np
import pytest

from detection.config.options import AugmentConfig
from detection.structures.instances import Instances
from detection.structures.masks import PolygonMask
from detection.structures.polygons import compute_polygon_bounds, convert_rotated_to_polygons
from detection.transforms.augment import AugmentationInput, augment_sample, sample_transform
from detection.transforms.shape_targets import decode_targets

IMAGE_SIZE = (160, 120)
SAMPLE_SIZE = (192, 160)
CONFIG = AugmentConfig(flip=0.5, zoom=1.4, shift=0.2, colour=0, focus=0.5)


def make_input(representation, rng):
    """Return an image with one white object: a rotated box, or for a mask, a concave part of one."""
    (corners,) = convert_rotated_to_polygons(rng.uniform([60, 50, 50, 30, -3], [100, 70, 70, 50, 3]))
    outline = corners if representation == "obb" else np.vstack([corners, corners.mean(0)])
    mask = PolygonMask.from_points([outline])
    image = np.repeat(255 * mask.to_array(IMAGE_SIZE).astype(np.uint8)[..., None], 3, axis=2).copy()
    columns = {
        "obb": {"polygons": [corners]},
        "polygon": {"masks": [mask]},
        "rle": {"masks": [mask.encode(IMAGE_SIZE)]},
    }[representation]
    objects = Instances.from_rows(1, [0], compute_polygon_bounds(outline), [0], **columns)
    objects = objects.rescale(1 / np.array(IMAGE_SIZE))
    return AugmentationInput(image, objects.xyxy, objects.labels, np.array(IMAGE_SIZE), np.ones(1), objects)


def list_target_masks(targets):
    if targets.masks is None:
        return [PolygonMask.from_points([polygon]) for polygon in targets.polygons]
    return targets.masks


@pytest.mark.parametrize("representation", ["obb", "polygon", "rle"])
@pytest.mark.parametrize("rotate", [0, 180])
@pytest.mark.parametrize("input_count", [1, 4])
def test_targets_cover_the_rendered_object(representation, rotate, input_count):
    config = AugmentConfig(**vars(CONFIG) | {"rotate": rotate})
    compared_count = 0
    for seed in range(12):
        rng = np.random.default_rng(seed)
        inputs = [make_input(representation, rng) for _ in range(input_count)]
        image, boxes, labels, shapes = augment_sample(inputs, SAMPLE_SIZE, config, rng)
        rows, columns = np.mgrid[: SAMPLE_SIZE[1], : SAMPLE_SIZE[0]] + 0.5
        for box, mask in zip(boxes, list_target_masks(decode_targets(boxes, labels, shapes)), strict=True):
            is_in_box = (columns > box[0]) & (rows > box[1]) & (columns < box[2]) & (rows < box[3])
            differs = (mask.to_array(SAMPLE_SIZE) != (image[..., 0] > 127)) & is_in_box
            # Only the outline may differ, by rounding.
            assert not cv2.erode(differs.astype(np.uint8), np.ones((3, 3), np.uint8)).any()
            assert differs.sum() < 0.08 * is_in_box.sum()
            compared_count += 1
    assert compared_count >= 10


def test_shapes_round_trip_through_a_transform_and_its_inverse():
    config = AugmentConfig(**vars(CONFIG) | {"rotate": 180})
    for seed in range(20):
        rng = np.random.default_rng(seed)
        source = make_input("rle" if seed % 2 else "polygon", rng)
        transform = sample_transform(source, SAMPLE_SIZE, config, rng)
        to_pixels = np.column_stack([np.diag(IMAGE_SIZE), [0, 0]])
        restored = source.shapes.masks[0].transform(transform.matrix).transform(transform.inverse_matrix)
        assert (restored.transform(to_pixels).to_array(IMAGE_SIZE) == (source.image[..., 0] > 0)).all()
        polygons = make_input("obb", rng).shapes.polygons
        assert transform.invert_points(transform.apply_to_points(polygons)) == pytest.approx(polygons)
