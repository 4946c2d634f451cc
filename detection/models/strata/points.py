"""The points of the pyramid levels, and the conversion between a point's box logits and its box.

A point predicts a distribution over its distance to each side of the box, as in Generalized Focal Loss (Li et al.,
2020). Distances are in cells. The bins are finer near the point, and begin half a cell behind it, for tiny objects.

Under AdamW, distributions changed the mAP50-95 of two-minute runs from 53.4 to 57.3 on road-signs, and from 26.4 to
25.7 on pothole.
"""

import math

import torch
from torch import Tensor

BIN_COUNT = 12
BOX_LOGIT_COUNT = 4 * BIN_COUNT
MIN_DISTANCE = -0.5
MAX_DISTANCE = 15.5
LINEAR_RANGE = 1.5  # the bins follow a sinh curve: about evenly spaced within this range, and geometric beyond it
BIN_STEP = math.asinh((MAX_DISTANCE - MIN_DISTANCE) / LINEAR_RANGE) / (BIN_COUNT - 1)


def make_grid_points(width: int, height: int, strides: tuple[int, ...], device: torch.device) -> Tensor:
    """Return the cell centers as points × (x, y, stride) in pixels, ordered by level and then row-major."""
    levels = []
    for stride in strides:
        x = (torch.arange(width // stride, device=device) + 0.5) * stride
        y = (torch.arange(height // stride, device=device) + 0.5) * stride
        x, y = torch.meshgrid(x, y, indexing="xy")
        levels.append(torch.stack([x, y, torch.full_like(x, stride)], -1).flatten(0, 1))
    return torch.cat(levels)


def make_initial_box_logits() -> Tensor:
    """Return BOX_LOGIT_COUNT logits of a broad distribution whose mean is about two cells on each side."""
    return (-(torch.arange(BIN_COUNT) - 0.35 * BIN_COUNT).square() / BIN_COUNT).repeat(4)


def decode_boxes(box_logits: Tensor, points: Tensor) -> Tensor:
    """Return ... × 4 xyxy boxes from the expected distances. `box_logits` is ... × BOX_LOGIT_COUNT."""
    probabilities = box_logits.unflatten(-1, (4, BIN_COUNT)).softmax(-1)
    distances = (probabilities * _make_bin_distances(box_logits.device)).sum(-1) * points[..., 2:]
    return torch.cat([points[..., :2] - distances[..., :2], points[..., :2] + distances[..., 2:]], -1)


def compute_distribution_loss(box_logits: Tensor, points: Tensor, gt_boxes: Tensor) -> Tensor:
    """Return the distribution focal loss of each point, averaged over the four sides.

    The target is split between the two bins around the true distance, so that its mean is that distance.
    """
    pixel_distances = torch.cat([points[..., :2] - gt_boxes[..., :2], gt_boxes[..., 2:] - points[..., :2]], -1)
    distances = (pixel_distances / points[..., 2:]).clamp(MIN_DISTANCE, MAX_DISTANCE)[..., None]
    bins = _make_bin_distances(box_logits.device)
    tail_masses = ((distances - bins[:-1]) / bins.diff()).clamp(0, 1)  # the target's probability beyond each bin
    targets = -torch.cat([torch.ones_like(distances), tail_masses, torch.zeros_like(distances)], -1).diff()
    return -(box_logits.unflatten(-1, (4, BIN_COUNT)).log_softmax(-1) * targets).sum(-1).mean(-1)


def _make_bin_distances(device: torch.device) -> Tensor:
    """Compute the distance of each bin on `device`, since a host-to-device copy would block."""
    exponentials = (torch.arange(BIN_COUNT, device=device) * BIN_STEP).exp()
    return MIN_DISTANCE + LINEAR_RANGE * (exponentials - 1 / exponentials) / 2
