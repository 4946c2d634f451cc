import tracemalloc
from dataclasses import replace

import cv2
import numpy as np
import pytest

from detection.inference.predictor import ImageReader, Predictor
from detection.inference.scale_search import ImageSides, ScaleSearch, infer_image_sides
from detection.models.shapes import attach_shapes
from detection.structures.boxes import compute_box_sizes, convert_xywh_to_xyxy
from detection.structures.instances import Instances
from detection.structures.masks import PolygonMask, RleMask, build_mask_column
from detection.structures.overlaps import find_overlapping_pairs, get_similarity
from detection.structures.polygons import compute_polygon_bounds, convert_rotated_to_polygons
from detection.transforms.geometry import ResizePolicy


def make_tiling_policy(width, height):
    return ResizePolicy((width, height), letterbox=True, min_scale=1.0)


def make_reader(image):
    return ImageReader(image.shape[1::-1], image.copy)


def make_detections(xyxy, score):
    return Instances.from_rows(1, [0] * len(xyxy), xyxy, 0, scores=score)


def detect_red_rectangles(inputs, threshold):
    """Act as an exact detector that gives a truncated rectangle the same score as a complete one."""
    outputs = []
    for image in inputs:
        _, _, components, _ = cv2.connectedComponentsWithStats((image[..., 0] > 190).astype(np.uint8))
        outputs.append(make_detections(convert_xywh_to_xyxy(components[1:, : cv2.CC_STAT_AREA]), 0.9))
    return outputs


def draw_random_rectangles(seed):
    """Return a 900 × 700 image with separate red rectangles, and their boxes."""
    rng = np.random.default_rng(seed)
    image = np.zeros((700, 900, 3), np.uint8)
    boxes = []
    for max_side in [420] * 2 + [130] * 6 + [30] * 80:  # larger than a tile, larger than the overlap, and smaller
        width, height = rng.integers(max_side // 3, max_side, 2)
        x = rng.integers(0, 900 - width)
        y = rng.integers(0, 700 - height)
        if not image[max(y - 14, 0) : y + height + 14, max(x - 14, 0) : x + width + 14].any():
            image[y : y + height, x : x + width, 0] = 255
            boxes.append([x, y, x + width, y + height])
    return image, np.array(boxes)


def measure_box_errors(detections, expected_boxes):
    """Return each expected box's largest coordinate difference from the nearest detection."""
    return np.abs(detections.xyxy[:, None] - expected_boxes).max(axis=2).min(axis=0)


@pytest.mark.parametrize("seed", range(20))
def test_objects_on_a_seam_or_larger_than_a_tile_are_detected_once(seed):
    image, expected_boxes = draw_random_rectangles(seed)
    predictor = Predictor(detect_red_rectangles, make_tiling_policy(256, 192), nms_iou=0.6)
    (detections,) = predictor.stream([make_reader(image)])
    errors = measure_box_errors(detections, expected_boxes)
    assert len(detections) == len(expected_boxes) > 10
    assert errors.max() <= 5  # the whole image is downscaled by 3.6
    is_small = compute_box_sizes(expected_boxes).max(axis=1) <= 30
    assert errors[is_small].max() == 0


def test_the_batch_size_does_not_grow_with_the_tile_count():
    batch_sizes = []

    def record_batch_size(inputs, threshold):
        batch_sizes.append(len(inputs))
        return detect_red_rectangles(inputs, threshold)

    predictor = Predictor(record_batch_size, make_tiling_policy(64, 64), nms_iou=0.6)
    list(predictor.stream([make_reader(np.zeros((900, 900, 3), np.uint8))]))
    assert sum(batch_sizes) > 300
    assert max(batch_sizes) == predictor.batch_size


def test_a_score_threshold_does_not_change_which_duplicate_is_suppressed():
    def run_network(inputs, threshold):
        """Give a truncated box in the first tile a higher score than the complete box in the second."""
        outputs = [
            make_detections([[48, 10, 64, 30]], 0.6),
            make_detections([[12, 10, 40, 30]], 0.4),
            Instances.create_empty(),
        ]
        return [detections[detections.scores >= threshold] for detections in outputs]

    predictor = Predictor(run_network, make_tiling_policy(64, 64), nms_iou=0.6)
    for threshold in (0.0, 0.5):
        (detections,) = predictor.stream([make_reader(np.zeros((64, 100, 3), np.uint8))], threshold)
        assert not np.any(detections.scores >= 0.5)


def detect_16_pixel_squares(inputs, threshold):
    """Act as a detector whose score decreases as an object's size departs from its training size of 16 pixels."""
    return [
        replace(detections, scores=np.exp(-np.abs(np.log(compute_box_sizes(detections.xyxy) / 16)).sum(axis=1)))
        for detections in detect_red_rectangles(inputs, threshold)
    ]


@pytest.mark.parametrize(("frame_count", "zoom"), [(1, 1), (1, 1.5), (1, 6), (3, 1), (2, 2), (1, 0.5)])
def test_scale_search_handles_a_wider_area_and_another_resolution(frame_count, zoom):
    """The image is a grid of `frame_count` × `frame_count` training-size frames, resized by `zoom`."""
    top_lefts = np.mgrid[20 : 256 * frame_count : 64, 20 : 192 * frame_count : 64].reshape(2, -1).T
    expected_boxes = (np.hstack([top_lefts, top_lefts + 16]) * zoom).astype(int)
    image = np.zeros((int(192 * frame_count * zoom), int(256 * frame_count * zoom), 3), np.uint8)
    for left, top, right, bottom in expected_boxes:
        image[top:bottom, left:right] = 255
    search = ScaleSearch(ImageSides(256, 256, 256), score_threshold=0.5)
    predictor = Predictor(detect_16_pixel_squares, make_tiling_policy(128, 96), nms_iou=0.6, scale_search=search)
    (detections,) = predictor.stream([make_reader(image)])
    detections = detections[detections.scores > 0.75]
    assert len(detections) == len(expected_boxes)
    assert measure_box_errors(detections, expected_boxes).max() <= max(1, zoom)


def test_scale_search_is_skipped_at_training_sizes_and_without_tiling():
    search = ScaleSearch(ImageSides(200, 400, 900), score_threshold=0.5)
    tiled = make_tiling_policy(128, 96)
    untiled = ResizePolicy((128, 96), letterbox=True)
    assert [search.list_policies(tiled, (side, 150)) for side in (200, 400, 900)] == [[tiled]] * 3
    assert search.list_policies(untiled, (9000, 9000)) == [untiled]


def test_version_2_image_sides_are_inferred_only_from_a_planned_min_scale():
    options = {"img_size": 928, "aspect": 1.33, "min_scale": 1.45}
    assert ImageSides(*infer_image_sides(options, ["min_scale"])).median == pytest.approx(640)
    assert infer_image_sides(options, []) is None
    assert infer_image_sides({"img_size": 1920, "aspect": 1.78, "min_scale": 1.0}, ["min_scale"]) is None


@pytest.mark.slow
@pytest.mark.parametrize("prefetch", [False, True])
def test_five_large_images_take_the_peak_memory_of_one(monkeypatch, prefetch):
    monkeypatch.setattr("detection.inference.predictor.READ_AHEAD_BYTES", 2**20)
    policy = make_tiling_policy(256, 256)
    predictor = Predictor(
        detect_red_rectangles, policy, nms_iou=0.6, thread_count=4, prefetch=prefetch, batch_pixels=4 * 256 * 256
    )
    peak_bytes = []
    for image_count in (1, 5):
        readers = [ImageReader((1500, 1500), lambda: np.zeros((1500, 1500, 3), np.uint8))] * image_count
        tracemalloc.start()
        assert len(list(predictor.stream(readers))) == image_count
        peak_bytes.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peak_bytes[1] < 1.1 * peak_bytes[0]


@pytest.mark.parametrize("task", ["obb", "mask"])
def test_shapes_that_cross_seams_are_reported_once(task):
    def detect_red_shapes(inputs, threshold):
        outputs = []
        for image in inputs:
            count, labels, stats, _ = cv2.connectedComponentsWithStats((image[..., 0] > 127).astype(np.uint8))
            detections = make_detections(convert_xywh_to_xyxy(stats[1:, : cv2.CC_STAT_AREA]), 0.9)
            components = [labels == label for label in range(1, count)]
            if task == "mask":
                outputs.append(replace(detections, masks=build_mask_column(map(RleMask.from_array, components))))
            else:
                rectangles = [cv2.minAreaRect(np.argwhere(pixels.T).astype(np.float32) + 0.5) for pixels in components]
                corners = np.reshape([cv2.boxPoints(rectangle) for rectangle in rectangles], (-1, 4, 2))
                outputs.append(attach_shapes(detections, corners, task, 0.55))
        return outputs

    # Pairs of adjacent diagonal bars across the seams, and one bar that fits in no tile.
    rotated = [[x + shift, 60 - shift, 70, 10, np.pi / 4] for x in range(50, 560, 83) for shift in (0, 10)]
    polygons = convert_rotated_to_polygons([*rotated, [300, 200, 420, 50, 0.1]])
    masks = [PolygonMask.from_points([polygon]) for polygon in polygons]
    image = np.zeros((300, 600, 3), np.uint8)
    image[np.any([mask.to_array((600, 300)) for mask in masks], axis=0), 0] = 255
    columns = {"masks": masks} if task == "mask" else {"polygons": polygons}
    expected = Instances.from_rows(1, [0] * len(masks), compute_polygon_bounds(polygons), 0, **columns)
    expected = expected.encode_masks([(600, 300)])
    (detections,) = Predictor(detect_red_shapes, make_tiling_policy(320, 320), 0.55).stream([make_reader(image)])
    pairs = find_overlapping_pairs(expected, detections, 0.85, similarity=get_similarity(expected))
    assert len(detections) == len(expected)
    assert pairs.gt_rows.tolist() == list(range(len(expected)))
