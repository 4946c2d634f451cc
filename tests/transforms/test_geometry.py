import cv2
import numpy as np
import pytest

from detection.config import Config
from detection.inference.predictor import ImageReader, Predictor
from detection.structures.instances import Instances
from detection.transforms.affine import AffineTransform
from detection.transforms.augment import AugmentationInput, augment_sample, sample_transform
from detection.transforms.geometry import ResizePolicy, extract_crops

POLICY_OPTIONS = {"stretch": {}, "letterbox": {"letterbox": True}, "tile": {"letterbox": True, "min_scale": 1.0}}


def make_random_policy(mode, rng):
    return ResizePolicy(tuple((32 * rng.integers(2, 9, 2)).tolist()), **POLICY_OPTIONS[mode])


def make_random_boxes(image_size, rng, count=20):
    return np.sort(rng.random((count, 2, 2)) * image_size, axis=1).reshape(-1, 4)


def find_white_boxes(image):
    """Return a list with the bounding box of the white pixels, or an empty list if there are none."""
    y, x = np.nonzero(image[..., 0] > 127)
    return [[x.min(), y.min(), x.max() + 1, y.max() + 1]] if len(y) else []


@pytest.mark.parametrize("mode", POLICY_OPTIONS)
def test_resize_transforms_are_invertible_and_cover_the_image(mode):
    rng = np.random.default_rng(0)
    for _ in range(100):
        policy = make_random_policy(mode, rng)
        image_size = tuple(np.exp(rng.uniform(0, 7.5, 2)).astype(int).tolist())
        boxes = make_random_boxes(image_size, rng)
        transforms = policy.list_transforms(image_size)
        for transform in transforms:
            restored = transform.invert_boxes(transform.apply_to_boxes(boxes).astype(np.float32))
            np.testing.assert_allclose(restored, boxes, atol=0.01, rtol=0)
        tile_transforms = transforms[:-1] or transforms
        points = np.stack([transform.apply_to_points(boxes[:, :2]) for transform in tile_transforms])
        is_in_tile = ((points >= 0) & (points <= policy.size)).all(axis=2)
        assert is_in_tile.any(axis=0).all()
        if mode != "stretch":  # the aspect ratio is kept, up to rounding to whole pixels
            scaled_width, scaled_height = transforms[0].scale * image_size
            assert abs(scaled_width * image_size[1] - scaled_height * image_size[0]) <= max(image_size)


def test_random_transforms_are_invertible():
    rng = np.random.default_rng(0)
    for _ in range(300):
        image_size = rng.integers(20, 5000, 2)
        boxes = make_random_boxes((1, 1), rng)
        source = AugmentationInput(None, boxes, np.zeros(20, int), image_size * rng.uniform(0.1, 2), np.ones(20))
        transform = sample_transform(source, (256, 192), Config(zoom=2, focus=0.5), rng)
        restored = transform.invert_boxes(transform.apply_to_boxes(boxes).astype(np.float32))
        assert abs((restored - boxes) * np.tile(image_size, 2)).max() < 0.01


@pytest.mark.parametrize("degrees", [30, 90, 200])
def test_a_rotation_maps_points_boxes_and_pixels_consistently(degrees):
    image = np.zeros((240, 300, 3), np.uint8)  # at three times the resolution of the coordinates
    image[90:150, 105:195] = 255
    transform = AffineTransform(cv2.getRotationMatrix2D((50, 45), degrees, 1.2), (100, 90))
    warped = transform.warp_image(image, (100, 80))
    np.testing.assert_allclose(transform.apply_to_boxes([35, 30, 65, 50]), find_white_boxes(warped), atol=1)
    points = np.random.default_rng(0).uniform(0, 100, (10, 2))
    np.testing.assert_allclose(transform.invert_points(transform.apply_to_points(points)), points)


@pytest.mark.parametrize("mode", POLICY_OPTIONS)
def test_the_predictor_maps_boxes_back_to_their_image_pixels(mode):
    def detect_white_boxes(inputs, threshold):
        return [Instances.from_rows(1, [0] * len(boxes), boxes, 0) for boxes in map(find_white_boxes, inputs)]

    rng = np.random.default_rng(1)
    side = 10 if mode == "tile" else 40
    for _ in range(25):
        policy = make_random_policy(mode, rng)
        image_size = tuple(rng.integers(100, 400, 2).tolist())
        left, top = rng.integers(np.subtract(image_size, 40))
        image = np.zeros((image_size[1], image_size[0], 3), np.uint8)
        image[top : top + side, left : left + side] = 255
        (detections,) = Predictor(detect_white_boxes, policy, 0.5).stream([ImageReader(image_size, image.copy)])
        input_pixel_size = 1 / policy.list_transforms(image_size)[0].scale.min()
        expected = [left, top, left + side, top + side]
        np.testing.assert_allclose(detections.xyxy[0], expected, atol=max(input_pixel_size, 0.5))


@pytest.mark.parametrize("input_count", [1, 4])
@pytest.mark.parametrize("height", [60, 900])
def test_augmented_boxes_match_the_augmented_image(input_count, height):
    image = np.zeros((height, 120, 3), np.uint8)
    image[height // 3 : height // 2, 30:80] = 255
    scaled_size = np.array([160, 128]) / input_count**0.5
    source = AugmentationInput(image, np.array([[1 / 4, 1 / 3, 2 / 3, 1 / 2]]), np.array([2]), scaled_size, np.ones(1))
    config = Config(colour=0, focus=0.5)
    box_count = 0
    for seed in range(40):
        augmented, boxes, labels = augment_sample(
            [source] * input_count, (160, 128), config, np.random.default_rng(seed)
        )
        assert labels.tolist() == [2] * len(boxes)
        for left, top, right, bottom in boxes.round().astype(int):
            assert (augmented[top + 2 : bottom - 2, left + 2 : right - 2] > 200).all()
            box_count += 1
            if input_count == 1:
                np.testing.assert_allclose(boxes, find_white_boxes(augmented), atol=1)
    assert box_count >= 35


@pytest.mark.parametrize("letterbox", [False, True])
def test_training_inputs_without_augmentation_match_validation_inputs(letterbox):
    image_size = (135, 90)
    image = np.random.default_rng(0).integers(256, size=(90, 135, 3), dtype=np.uint8)
    policy = ResizePolicy((96, 64), letterbox)
    scaled_size = np.array(policy.get_scaled_size(image_size))
    source = AugmentationInput(image, np.zeros((0, 4)), np.zeros(0, int), scaled_size, np.zeros(0))
    config = Config(flip=0, zoom=1, shift=0, colour=0)
    training_input, _, _ = augment_sample([source], policy.size, config, np.random.default_rng(0))
    (validation_input,) = policy.stack_crops(extract_crops(image, image_size, policy.list_transforms(image_size)))
    assert np.abs(training_input.astype(int) - validation_input).mean() < 2
