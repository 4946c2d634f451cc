import numpy as np
import pytest
import torch
from torchvision import ops

from detection.structures import boxes


def make_random_boxes(count, seed):
    return np.sort(np.random.default_rng(seed).uniform(0, 100, (count, 2, 2)), axis=1).reshape(-1, 4)


def test_pairwise_iou_matches_torchvision():
    first = make_random_boxes(30, seed=0)
    second = make_random_boxes(20, seed=1)
    expected = ops.box_iou(torch.from_numpy(first), torch.from_numpy(second)).numpy()
    assert 0 < np.count_nonzero(expected) < expected.size
    np.testing.assert_allclose(boxes.compute_iou(first[:, None], second), expected)
    np.testing.assert_allclose(boxes.compute_iou(first[:20], second), expected.diagonal())


def test_iou_of_two_points_is_zero():
    assert boxes.compute_iou(np.ones((1, 4)), np.ones((1, 4))).tolist() == [0]


@pytest.mark.parametrize("box_format", ["xywh", "cxcywh"])
def test_conversions_match_torchvision(box_format):
    xyxy = make_random_boxes(10, seed=0)
    expected = ops.box_convert(torch.from_numpy(xyxy), "xyxy", box_format).numpy()
    np.testing.assert_allclose(getattr(boxes, f"convert_xyxy_to_{box_format}")(xyxy), expected)
    np.testing.assert_allclose(getattr(boxes, f"convert_{box_format}_to_xyxy")(expected), xyxy)


def test_clip_boxes_takes_one_size_or_one_per_box():
    xyxy = np.array([[-5.0, -5, 50, 50], [2, 3, 50, 50]])
    assert boxes.clip_boxes(xyxy, (20, 10)).tolist() == [[0, 0, 20, 10], [2, 3, 20, 10]]
    assert boxes.clip_boxes(xyxy, np.array([[20, 10], [60, 30]])).tolist() == [[0, 0, 20, 10], [2, 3, 50, 30]]


def test_select_top_k_keeps_the_order_of_ties():
    assert boxes.select_top_k(np.array([0.5, 0.9, 0.5, 0.1]), 3).tolist() == [1, 0, 2]
