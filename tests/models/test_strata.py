import numpy as np
import pytest
import torch
from torchvision.ops import box_iou, generalized_box_iou_loss

import detection
from detection.config import make_config
from detection.data.synthetic import write_shapes
from detection.models.detector import Batch, build_detector
from detection.models.strata import loss
from detection.models.strata.points import (
    BOX_LOGIT_COUNT,
    MAX_DISTANCE,
    MIN_DISTANCE,
    compute_distribution_loss,
    decode_boxes,
    make_grid_points,
)
from detection.training.interruptions import StopRequest
from detection.training.muon import Muon, orthogonalize
from detection.utils.errors import Stopped, UserError

STRIDES = (8, 16, 32)
WIDTH = 160
HEIGHT = 96
POINTS = make_grid_points(WIDTH, HEIGHT, STRIDES, "cpu")
MINIMAL_OPTIONS = {"backbone": "test_efficientnet", "pretrained_backbone": False, "neck_width": 16, "device": "cpu"}


def make_random_batch(seed, object_count=4, min_size=2.0, size_exponent=3):
    torch.manual_seed(seed)
    top_left = torch.rand(2, object_count, 2) * torch.tensor([WIDTH - 60, HEIGHT - 60])
    boxes = torch.cat([top_left, top_left + min_size + torch.rand(2, object_count, 2) ** size_exponent * 45], -1)
    batch = Batch(torch.zeros(2, 3, HEIGHT, WIDTH), boxes, torch.randint(3, (2, object_count)))
    return torch.randn(2, len(POINTS), BOX_LOGIT_COUNT + 3) / 2, batch


def skip_refinement(boxes, batch_indices):
    return boxes, torch.zeros(len(boxes), 1)


def compute_first_stage_losses(head_outputs, batch):
    loss_dict = loss.compute_strata_loss(head_outputs, batch, STRIDES, skip_refinement)
    return {name: loss_dict[name] for name in ("box", "distribution", "class")}


def run_assignment(head_outputs, batch):
    return loss.assign_points(
        decode_boxes(head_outputs[..., :BOX_LOGIT_COUNT], POINTS),
        head_outputs[..., BOX_LOGIT_COUNT:],
        POINTS,
        batch,
        STRIDES,
    )


@pytest.mark.parametrize("seed", range(10))
def test_every_object_gets_nearby_points_and_no_point_is_assigned_twice(seed):
    head_outputs, batch = make_random_batch(seed, object_count=1)
    point_indices, target_scores = run_assignment(head_outputs, batch)
    centers = batch.boxes.unflatten(2, (2, 2)).mean(2)
    box_sizes = batch.boxes[..., 2:] - batch.boxes[..., :2]
    assert (target_scores > 0).any(-1).all()
    is_inside = (POINTS[point_indices][..., :2] - centers[:, :, None]).abs() <= box_sizes.clamp(min=12)[:, :, None] / 2
    assert is_inside[target_scores > 0].all()

    head_outputs, batch = make_random_batch(seed, object_count=30, min_size=12, size_exponent=1)
    point_indices, target_scores = run_assignment(head_outputs, batch)
    for batch_index in range(2):
        assigned_points = point_indices[batch_index][target_scores[batch_index] > 0]
        assert len(assigned_points) == len(assigned_points.unique()) > 30
        predicted_boxes = decode_boxes(head_outputs[batch_index, :, :BOX_LOGIT_COUNT], POINTS)
        for gt_box, points, targets in zip(
            batch.boxes[batch_index], point_indices[batch_index], target_scores[batch_index], strict=True
        ):
            if targets.any():
                torch.testing.assert_close(
                    targets.max(), box_iou(predicted_boxes[points[targets > 0]], gt_box[None]).max()
                )


@pytest.mark.parametrize("top", range(30, 62, 3))
def test_a_long_thin_line_has_a_point_that_can_span_it(top):
    line = torch.tensor([[[20.0, top, 580, top + 9]]])
    batch = Batch(torch.zeros(1, 3, 96, 608), line, torch.zeros(1, 1).long())
    points = make_grid_points(608, 96, STRIDES, "cpu")
    candidates, is_valid = loss._find_candidate_points(points, batch, STRIDES)
    valid_points = points[candidates[is_valid]]
    distances = (
        torch.cat([valid_points[:, :2] - line[0, :, :2], line[0, :, 2:] - valid_points[:, :2]], 1) / valid_points[:, 2:]
    )
    assert ((distances >= MIN_DISTANCE) & (distances <= MAX_DISTANCE)).all(1).any()


def test_the_box_term_is_torchvisions_giou_and_padding_changes_nothing():
    head_outputs, batch = make_random_batch(0, min_size=12)
    loss_dict = compute_first_stage_losses(head_outputs, batch)
    point_indices, target_scores = run_assignment(head_outputs, batch)
    predicted_boxes = torch.stack(
        [
            decode_boxes(head_outputs[batch_index, :, :BOX_LOGIT_COUNT], POINTS)[point_indices[batch_index]]
            for batch_index in range(2)
        ]
    )
    expected = (
        generalized_box_iou_loss(predicted_boxes, batch.boxes[:, :, None].expand_as(predicted_boxes)) * target_scores
    ).sum()
    torch.testing.assert_close(loss_dict["box"], loss.BOX_WEIGHT * expected / target_scores.sum().clamp(min=1))
    padded = Batch(batch.images, torch.cat([batch.boxes] * 2, 1), torch.cat([batch.labels, 0 * batch.labels - 1], 1))
    torch.testing.assert_close(compute_first_stage_losses(head_outputs, padded), loss_dict)
    empty = loss.compute_strata_loss(
        head_outputs, batch._replace(labels=0 * batch.labels - 1), STRIDES, skip_refinement
    )
    assert empty["box"] == empty["refined_box"] == 0


def test_the_target_distribution_decodes_to_the_ground_truth_box():
    torch.manual_seed(0)
    points = POINTS[::7]
    distances = (torch.rand(len(points), 4) * 15 - 0.4) * points[:, 2:]
    boxes = points[:, [0, 1, 0, 1]] + distances * torch.tensor([-1, -1, 1, 1])
    box_logits = torch.zeros(len(points), BOX_LOGIT_COUNT, requires_grad=True)
    compute_distribution_loss(box_logits, points, boxes).sum().backward()
    targets = 4 / BOX_LOGIT_COUNT - 4 * box_logits.grad  # the gradient is the probability minus the target
    torch.testing.assert_close(decode_boxes(targets.clamp(min=1e-9).log(), points), boxes, atol=0.01, rtol=0)


@pytest.mark.slow
def test_a_step_has_no_graph_break_and_no_host_synchronization():
    model = build_detector(make_config("fast", MINIMAL_OPTIONS), "abc", {}).to("meta")
    batch = Batch(*(tensor.to("meta") for tensor in make_random_batch(0)[1]))
    sum(torch.compile(model.loss, fullgraph=True, backend="eager")(batch).values()).backward()
    assert all(weights.grad is not None for weights in model.parameters())
    optimizer = Muon([{"params": [model.pyramid.up[0][0].weight], "orthogonal": True}])
    optimizer.step()


@pytest.mark.parametrize("shape", [(16, 144), (96, 24)])
def test_orthogonalization_keeps_the_singular_vectors_and_equalizes_the_singular_values(shape):
    torch.manual_seed(0)
    matrix = torch.randn(shape) * torch.logspace(0, -1, shape[1])
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    projected = left.T @ orthogonalize([torch.randn(shape), matrix, torch.randn(8, 8)])[1] @ right.T
    assert 0.6 < projected.diagonal().min() <= projected.diagonal().max() < 1.25
    torch.testing.assert_close(projected, projected.diagonal().diag(), atol=5e-3, rtol=0)


@pytest.mark.slow
def test_strata_learns_tight_boxes_and_a_resumed_run_equals_an_uninterrupted_one(tmp_path):
    write_shapes(tmp_path / "data", 80)
    options = MINIMAL_OPTIONS | {"img_size": 96, "epochs": 14, "start_scale": 0.7, "mosaic": 0.3, "mosaic_until": 0.5}
    full_run = detection.train(tmp_path / "data", out=tmp_path / "whole", **options)
    assert full_run.scores["voc_map"] > 0.6
    best = full_run.history[full_run.scores["best_epoch"] - 1]["coco_ap"]  # in mixed precision, where the CPU has it
    assert best == max(record["coco_ap"] for record in full_run.history) > 0.3
    assert full_run.scores["coco_ap"] == pytest.approx(best, abs=0.03)
    assert (full_run.config.arch, full_run.config.input_size) == ("strata", (96, 96))

    options["epochs"] = 2
    stop = StopRequest()
    full_run = detection.train(tmp_path / "data", out=tmp_path / "short", **options)
    with pytest.raises(Stopped):
        callbacks = [lambda _: setattr(stop, "signal", 15)]
        detection.train(tmp_path / "data", out=tmp_path / "run", stop=stop, callbacks=callbacks, **options)
    resumed = detection.train(tmp_path / "data", out=tmp_path / "run", resume=True)
    repeated = detection.train(tmp_path / "data", full_run.folder / "config.yaml", tmp_path / "again")
    assert resumed.history == full_run.history == repeated.history
    image_path = tmp_path / "data/JPEGImages/synthetic_00001.jpg"
    np.testing.assert_array_equal(
        resumed.model.predict(image_path, 0).boxes, full_run.model.predict(image_path, 0).boxes
    )


def test_a_yolov2_option_is_rejected_with_a_hint():
    with pytest.raises(UserError, match="--arch yolov2"):
        make_config("fast", {"head_width": 128})
