"""The pixel origin of VOC files, and shapes that become plain boxes."""

import json

import numpy as np
import pytest

from detection.data import read_dataset
from detection.data.dataset import summarize_notes
from detection.utils.errors import UserError

IMAGE_SIZE = (100, 50)


def build_voc_file(content, source=""):
    return f"<annotation><source>{source}</source><object><name>cat</name>{content}</object></annotation>"


def build_element(tag, **children):
    return f"<{tag}>{''.join(f'<{name}>{value}</{name}>' for name, value in children.items())}</{tag}>"


def build_bndbox(xmin):
    return build_element("bndbox", xmin=xmin, ymin=5, xmax=30, ymax=20)


@pytest.mark.parametrize(
    ("xmin", "format", "source", "offset"),
    [
        (0, None, "", 0),
        (1, None, "", 1),
        (1, "voc-0-based", "", 0),
        (0, "voc-1-based", "", 1),
        (0, None, "<coordinate_origin>1</coordinate_origin>", 1),
    ],
)
def test_voc_origin_applies_to_every_file(write_dataset, xmin, format, source, offset):
    files = {
        "train/a.xml": build_voc_file(build_bndbox(9), source),
        "val/b.xml": build_voc_file(build_bndbox(xmin), source),
    }
    dataset = read_dataset(write_dataset(files), format)
    assert dataset.boxes.xyxy.tolist() == [[9 - offset, 5 - offset, 30, 20], [xmin - offset, 5 - offset, 30, 20]]


def test_robndbox_becomes_its_bounding_box(write_dataset):
    box = build_element("robndbox", cx=50, cy=25, w=30, h=10, angle=np.arctan2(3, 4))
    dataset = read_dataset(write_dataset({"a.xml": build_voc_file(box)}))
    np.testing.assert_allclose(dataset.boxes.xyxy, [[35, 12, 65, 38]], atol=1e-3)
    assert summarize_notes(dataset.notes) == ["1 × rotated box: read as plain boxes (first: a.xml)"]


@pytest.mark.parametrize(
    ("content", "tag"), [("<ellipse/>", "<ellipse>"), (build_bndbox(3) + "<angle>30</angle>", "<angle> is '30'")]
)
def test_unread_voc_geometry_is_named(write_dataset, content, tag):
    with pytest.raises(UserError, match=tag):
        read_dataset(write_dataset({"a.xml": build_voc_file(content), "a.png": IMAGE_SIZE}))


def write_yolo_rows(write_dataset, rows, name, settings="names: [cat]"):
    text = "\n".join(" ".join(["0", *(f"{value:.5f}" for value in row)]) for row in rows)
    return write_dataset({"labels/a.txt": text, "images/a.png": IMAGE_SIZE, "data.yaml": settings}, name)


@pytest.mark.parametrize(("keypoint_count", "score_count"), [(2, 0), (4, 0), (17, 0), (17, 1), (5, 1), (6, 2)])
def test_predicted_poses_need_kpt_shape(write_dataset, keypoint_count, score_count):
    rng = np.random.default_rng(keypoint_count)
    boxes = rng.uniform([0.2, 0.2, 0.05, 0.1], [0.8, 0.8, 0.3, 0.4], (12, 4))
    points = boxes[:, None, :2] + rng.uniform(-0.5, 0.5, (12, keypoint_count, 2)) * boxes[:, None, 2:]
    keypoints = np.dstack([points, rng.uniform(0.3, 1, (12, keypoint_count))]).reshape(12, -1)
    rows = np.hstack([boxes, keypoints, rng.uniform(0.3, 1, (12, score_count))])
    with pytest.raises(UserError, match="kpt_shape"):
        read_dataset(write_yolo_rows(write_dataset, rows, "undeclared"))
    dataset = read_dataset(write_yolo_rows(write_dataset, rows, "declared", f"kpt_shape: [{keypoint_count}, 3]"))
    np.testing.assert_allclose(dataset.boxes.xywh[:, 2:], boxes[:, 2:] * IMAGE_SIZE, atol=0.01)
    assert summarize_notes(dataset.notes) == ["12 × keypoint set: read as plain boxes (first: labels/a.txt)"]


@pytest.mark.parametrize("vertex_count", [4, 5, 8, 20])
def test_polygons_are_not_detected_as_poses(write_dataset, vertex_count):
    rng = np.random.default_rng(vertex_count)
    angles = np.linspace(0, 2 * np.pi, vertex_count, endpoint=False) + rng.uniform(0, 6, (100, 1))
    offsets = np.dstack([np.cos(angles), np.sin(angles)]) * rng.uniform(0.02, 0.15, (100, 1, 2))
    polygons = rng.uniform(0.2, 0.8, (100, 1, 2)) + offsets
    dataset = read_dataset(write_yolo_rows(write_dataset, polygons.reshape(100, -1), "data"))
    np.testing.assert_allclose(dataset.boxes.xyxy[:, :2], polygons.min(1) * IMAGE_SIZE, atol=0.01)
    assert summarize_notes(dataset.notes) == ["100 × polygon: read as plain boxes (first: labels/a.txt)"]


@pytest.mark.parametrize("vertex_count", [4, 5, 8, 20])
def test_few_small_polygons_are_not_detected_as_poses(write_dataset, vertex_count):
    rng = np.random.default_rng(vertex_count)
    for index in range(10):
        angles = np.linspace(0, 2 * np.pi, vertex_count, endpoint=False) + rng.uniform(0, 6, (3, 1))
        offsets = np.dstack([np.cos(angles), np.sin(angles)]) * rng.uniform(0.02, 0.1, (3, 1, 2))
        polygons = rng.uniform(0.3, 0.8, (3, 1, 2)) + offsets
        dataset = read_dataset(write_yolo_rows(write_dataset, polygons.reshape(3, -1), f"data{index}"))
        np.testing.assert_allclose(dataset.boxes.xyxy[:, 2:], polygons.max(1) * IMAGE_SIZE, atol=0.01)


def test_keypoints_at_the_corners_of_their_box_need_kpt_shape(write_dataset):
    row = [0.5, 0.5, 0.6, 0.4, 0.2, 0.3, 0.8, 0.3, 0.8, 0.7, 0.2, 0.7]
    with pytest.raises(UserError, match="kpt_shape"):
        read_dataset(write_yolo_rows(write_dataset, [row], "data"))


@pytest.mark.parametrize(
    ("class_name", "file_name"), [("cat\0", "a.png"), ("cat", "a\0b"), ("cat\ud800", "a.png"), ("cat", "a\udc00.png")]
)
def test_invalid_character_in_a_name_is_reported_with_its_line(write_dataset, class_name, file_name):
    content = {
        "images": [{"id": 1, "file_name": file_name}],
        "annotations": [{"image_id": 1, "category_id": 1, "bbox": [1, 2, 30, 20]}],
        "categories": [{"id": 1, "name": class_name}],
    }
    text = json.dumps(content, indent=1)
    line_number = text[: text.index("\\u")].count("\n") + 1
    with pytest.raises(UserError, match=rf"labels\.json, line {line_number}: .*invalid character"):
        read_dataset(write_dataset({"labels.json": text, "a.png": IMAGE_SIZE}))
