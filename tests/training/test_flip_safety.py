"""The detection of classes that a horizontal flip would change."""

from dataclasses import replace

import cv2
import numpy as np
import pytest

from detection.data import Dataset, Instances, read_dataset
from detection.models.planning import get_training_objects
from detection.training.autoconfig import flip_safety
from detection.training.autoconfig.flip_safety import find_flip_asymmetry

# Polygons in the unit square.
L_SHAPE = np.array([(0, 0), (0.3, 0), (0.3, 0.7), (0.8, 0.7), (0.8, 1), (0, 1)])
SQUARE = [(0, 0), (1, 0), (1, 1), (0, 1)]
TRIANGLE = [(0.5, 0), (1, 1), (0, 1)]


def write_dataset(directory, sample_object, class_names=("a", "b"), image_count=60):
    """Write images with one object each. `sample_object(label, rng)` returns its polygon and relative x position."""
    rng = np.random.default_rng(0)
    xyxy = []
    for index in range(image_count):
        image = rng.integers(0, 60, (96, 192, 3), np.uint8) + rng.integers(0, 190, 3, np.uint8)
        polygon, relative_x = sample_object(index % 2, rng)
        side = rng.uniform(24, 50)
        points = (np.array(polygon) * side + [relative_x * (190 - side), rng.uniform(0, 94 - side)]).astype(np.int32)
        color = (image[0, 0].astype(int) + rng.integers(90, 170, 3)) % 256
        cv2.fillPoly(image, [points], color.tolist())
        cv2.imwrite(str(directory / f"{index}.png"), image)
        xyxy.append([*points.min(0), *points.max(0) + 1])
    indices = np.arange(image_count)
    boxes = Instances.from_rows(image_count, indices, xyxy, indices % 2)
    files = np.array([f"{index}.png" for index in indices])
    sizes = np.tile((192, 96), (image_count, 1))
    return Dataset(directory, "coco", class_names, class_names, indices, files, sizes, boxes)


def make_l_shape(is_flipped, quarter_turns=0):
    polygon = np.abs([is_flipped, 0] - L_SHAPE)
    for _ in range(quarter_turns):
        polygon = np.abs([1, 0] - polygon[:, ::-1])
    return polygon


def sample_symmetric_object(label, rng):
    return [SQUARE, TRIANGLE][label], rng.random()


@pytest.mark.parametrize(
    ("sample_object", "expected"),
    [
        (lambda label, rng: (make_l_shape(label), rng.random()), "face the same direction"),
        (lambda label, rng: (make_l_shape(label, rng.integers(4)), rng.random()), "mirror image"),
        (lambda label, rng: (SQUARE, 0.6 * label + 0.4 * rng.random()), "'a' is nearly always to the left of 'b'"),
    ],
)
def test_asymmetry_is_found_from_the_images_alone(tmp_path, sample_object, expected):
    assert expected in find_flip_asymmetry(write_dataset(tmp_path, sample_object))


@pytest.mark.parametrize(
    "sample_object",
    [sample_symmetric_object, lambda label, rng: (make_l_shape(rng.integers(2)) if label else TRIANGLE, rng.random())],
)
def test_classes_that_do_not_depend_on_left_and_right_are_flipped(tmp_path, sample_object):
    assert find_flip_asymmetry(write_dataset(tmp_path, sample_object)) is None


@pytest.mark.parametrize(
    ("class_name", "is_flip_safe"),
    [(name, False) for name in ("turnLeft", "hand_R", "handR")]
    + [(name, True) for name in ("flower", "bright", "leftovers", "copyright", "Ball")],
)
def test_a_direction_in_a_class_name_disables_flips(tmp_path, class_name, is_flip_safe):
    dataset = write_dataset(tmp_path, sample_symmetric_object, (class_name, "other"), image_count=16)
    assert (find_flip_asymmetry(dataset) is None) == is_flip_safe


def test_the_number_of_compared_objects_is_bounded_for_an_image_with_many_classes(tmp_path, monkeypatch):
    dataset = write_dataset(tmp_path, lambda label, rng: (SQUARE, 0.5), image_count=1)
    object_count = 2000
    xyxy = dataset.boxes.xyxy.repeat(object_count, 0)
    dataset = replace(dataset, boxes=Instances.from_rows(1, [0] * object_count, xyxy, np.arange(object_count) % 200))
    monkeypatch.setattr(flip_safety, "MAX_OBJECTS", 50)
    assert len(flip_safety._extract_object_features(dataset, *get_training_objects(dataset)).labels) == 50


@pytest.mark.slow
def test_voc_is_flipped(real_data):
    dataset = read_dataset(real_data / "VOC2007")
    assert find_flip_asymmetry(dataset.select_images(dataset.partitions["train"])) is None
