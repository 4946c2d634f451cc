"""The heads of --task obb and --task mask: their losses, static shapes and NMS."""

import math

import numpy as np
import pytest
import torch

from detection.models.detector import Batch
from detection.models.shapes import attach_shapes
from detection.models.strata import SHAPE_HEADS
from detection.models.strata.obb_head import compute_corner_loss, compute_corners, decode_rotated, encode_rotated
from detection.structures.instances import Instances
from detection.structures.polygons import convert_rotated_to_polygons

BOUNDS = torch.tensor([[10.0, 20, 70, 60]])


@pytest.mark.parametrize("height", [10, 39.9, 40])
def test_obb_targets_are_continuous_in_the_angle_and_invertible(height):
    angles = torch.linspace(-math.pi, math.pi, 2001)
    rotated = torch.cat([torch.tensor([40, 40, 40, height]).expand(len(angles), 4), angles[:, None]], 1)
    swapped = rotated[:, [0, 1, 3, 2, 4]] + torch.tensor([0, 0, 0, 0, math.pi / 2])
    encodings = encode_rotated(rotated, BOUNDS)
    assert encodings.diff(dim=0).abs().max() < 0.02
    torch.testing.assert_close(encode_rotated(swapped, BOUNDS), encodings, atol=1e-4, rtol=0)
    assert compute_corner_loss(decode_rotated(encodings, BOUNDS), rotated).max() < 1e-4

    losses = compute_corner_loss(rotated, rotated[:1].expand_as(rotated))
    assert losses.diff().abs().max() < 0.01
    assert losses[250] > 0.1  # an eighth of a turn, which matters for a square too
    torch.testing.assert_close(compute_corner_loss(swapped, rotated[:1].expand_as(rotated)), losses, atol=1e-4, rtol=0)
    assert compute_corners(rotated).numpy() == pytest.approx(convert_rotated_to_polygons(rotated.numpy()), abs=1e-4)


@pytest.mark.parametrize(
    ("task", "shapes"), [("obb", torch.zeros(2, 8, 5)), ("mask", torch.zeros(2, 8, 48, 48).byte())]
)
def test_loss_is_zero_without_objects_and_reads_no_values(task, shapes):
    head = SHAPE_HEADS[task]((16, 8), (8, 4), 16)
    feature_maps = [torch.randn(2, 16, 8, 8), torch.randn(2, 8, 16, 16)]
    batch = Batch(torch.zeros(2, 3, 64, 64), torch.zeros(2, 8, 4), torch.full((2, 8), -1), shapes)
    loss = sum(head.compute_loss(feature_maps, batch).values())
    loss.backward()
    assert loss == 0
    assert all(parameter.grad.count_nonzero() == 0 for parameter in head.parameters())
    # The meta device has no values, so a synchronization or a data-dependent shape raises an error.
    meta = torch.device("meta")
    losses = head.to(meta).compute_loss([features.to(meta) for features in feature_maps], batch.to(meta))
    assert {term.shape for term in losses.values()} == {()}


def test_rotated_nms_keeps_diagonal_neighbors_and_drops_duplicates():
    rotated = [[50, 50, 80, 8, math.pi / 4], [56, 44, 80, 8, math.pi / 4], [51, 51, 80, 8, math.pi / 4]]
    detections = Instances.from_image(np.ones((3, 4)), np.zeros(3, int), np.array([0.9, 0.8, 0.7]))
    assert attach_shapes(detections, convert_rotated_to_polygons(rotated), "obb", 0.55).scores.tolist() == [0.9, 0.8]
