import cv2
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torchvision.ops import box_iou

from detection.config import make_config
from detection.inference.checkpoint import Checkpoint
from detection.inference.checkpoint_paths import BUNDLED_PATH
from detection.models import strata
from detection.models.detector import Batch, build_detector
from detection.models.strata import refiner_loss
from detection.models.strata.refiner import sample_roi_features

MINIMAL_OPTIONS = {"backbone": "test_efficientnet", "pretrained_backbone": False, "neck_width": 16, "device": "cpu"}


@pytest.mark.parametrize("seed", range(5))
def test_roi_features_match_grid_sample_inside_and_outside_the_feature_map(seed):
    torch.manual_seed(seed)
    features = torch.randn(3, 4, 5, 9)
    batch_indices = torch.randint(3, (20,))
    x = torch.rand(20, 6) * 14 - 3
    y = torch.rand(20, 7) * 10 - 3
    grid = torch.stack(torch.broadcast_tensors(x[:, None] / 4 - 1, y[:, :, None] / 2 - 1), -1)
    expected = F.grid_sample(features[batch_indices], grid, align_corners=True).permute(0, 2, 3, 1)
    torch.testing.assert_close(sample_roi_features(features, batch_indices, x, y), expected, atol=1e-5, rtol=0)


def test_a_box_that_is_not_finite_gives_no_index_error():
    coordinates = torch.tensor([[torch.nan, torch.inf, -torch.inf, 1e30]])
    assert (
        sample_roi_features(torch.ones(1, 2, 3, 3), torch.zeros(1).long(), coordinates, coordinates)
        .nan_to_num()
        .abs()
        .sum()
        == 0
    )


def test_each_proposal_is_supervised_by_its_assigned_object():
    """An oracle refiner has zero loss: it returns the ground truth, with IoU 1 on objects and 0 on background."""
    torch.manual_seed(0)
    gt_boxes = torch.tensor([[[0.0, 0, 40, 40], [200, 0, 240, 40]], [[0, 200, 40, 240], [400, 400, 440, 440]]])
    batch = Batch(torch.zeros(2, 3, 448, 448), gt_boxes, torch.tensor([[0, 0], [0, -1]]))
    boxes = torch.cat([gt_boxes + 2, gt_boxes[1, 1].expand(2, 30, 4)], 1)  # the box of the padded target is background
    point_indices = torch.tensor([[[0], [1]]] * 2)
    target_scores = torch.tensor([[[0.64], [0.04]], [[0.36], [0]]])
    sampled_objects = []

    def refine_perfectly(boxes, batch_indices):
        iou = box_iou(boxes, gt_boxes.flatten(0, 1)[:3]) * (batch_indices[:, None] == torch.tensor([0, 0, 1]))
        max_iou, object_indices = iou.max(1, keepdim=True)
        sampled_objects.extend(object_indices[: 2 * refiner_loss.POSITIVES_PER_IMAGE, 0].tolist())
        return torch.where(max_iou > 0, gt_boxes.flatten(0, 1)[object_indices[:, 0]], boxes), torch.where(
            max_iou > 0, 12.0, -12.0
        )

    loss_dict = refiner_loss.compute_refiner_loss(
        refine_perfectly, boxes, torch.full((2, 32), 0.5), point_indices, target_scores, batch
    )
    assert max(loss_dict.values()) < 1e-3
    assert [sampled_objects.count(index) for index in range(3)] == [32, 8, 24]


def test_low_scoring_peaks_are_proposed_before_high_scoring_non_peaks():
    model = build_detector(make_config("fast", MINIMAL_OPTIONS | {"max_detections": 33}), "a", {})
    finest_scores = torch.full((32, 32), 0.001)
    finest_scores[:15] = 0.6
    finest_scores[1:15:3, 1::3] = 0.9
    finest_scores[20::3, 1::3] = 0.2
    scores = torch.cat([finest_scores.flatten(), torch.full((16 * 16 + 8 * 8,), 0.001)])
    proposal_scores = scores[model._select_proposals(scores[None], 256, 256)[0]]
    assert ((proposal_scores == 0.9).sum(), (proposal_scores == 0.2).sum()) == (55, 44)


@pytest.mark.parametrize(
    ("max_detections", "image_size", "expected_count"),
    [(50, 256, 150), (200, 256, 336), (900, 256, 900), (900, 32, 21)],
)
def test_the_proposal_count_depends_on_max_detections_and_the_grid_size(max_detections, image_size, expected_count):
    model = build_detector(make_config("fast", MINIMAL_OPTIONS | {"max_detections": max_detections}), "a", {}).eval()
    assert model.predict_all_boxes(model.probe((image_size, image_size))).shape == (1, expected_count, 5)


def test_many_proposals_are_refined_in_chunks_with_the_same_result(monkeypatch):
    monkeypatch.setattr(strata, "MAX_PROPOSALS_PER_CHUNK", 2 * 21)
    model = build_detector(make_config("fast", MINIMAL_OPTIONS), "a", {}).eval().requires_grad_(False)
    images = torch.randint(256, (5, 3, 32, 32), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    expected = model.predict_all_boxes(images)[..., 4].sort(descending=True)[0]
    chunk_sizes = []
    model.refiner.register_forward_pre_hook(lambda _, inputs: chunk_sizes.append(len(inputs[0][0])))
    torch.testing.assert_close(model.predict_candidates(images)[..., 4], expected)
    assert chunk_sizes == [2, 2, 1]


@pytest.mark.parametrize("threshold", [0.0, 0.1, 0.4, 1.0])
def test_skipping_weak_proposals_changes_no_detection(real_data, threshold):
    model = Checkpoint.load(BUNDLED_PATH).build_model().eval().requires_grad_(False)
    paths = sorted((real_data / "VOC2007/JPEGImages").iterdir())[:3]
    images = torch.stack([torch.from_numpy(cv2.resize(cv2.imread(str(path)), (160, 128))) for path in paths])
    images = images.permute(0, 3, 1, 2)
    proposal_counts = []
    model.refiner.register_forward_pre_hook(lambda _, inputs: proposal_counts.append(len(inputs[1])))
    expected = model.apply_nms(model.predict_candidates(images), threshold)
    for detections, expected_detections in zip(model.detect_instances(images, threshold), expected, strict=True):
        np.testing.assert_allclose(detections.to_detector_output(), expected_detections.to_detector_output(), atol=1e-3)
    assert threshold < 0.4 or proposal_counts[1] < proposal_counts[0] / 4


def test_the_operation_count_does_not_depend_on_the_scores():
    model = build_detector(make_config("fast", MINIMAL_OPTIONS | {"img_size": 64}), "a", {}).requires_grad_(False)
    expected = model.size()
    for head in model.heads:
        head.classes.bias -= 20
    assert model.size() == expected
