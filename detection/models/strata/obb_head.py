"""The head of --task obb. One stage estimates a rotated box from its bounds, and a second refines it in its own frame.

A rotated box is (x, y, width, height, angle). A quarter turn with the sides swapped is the same box, so no target
depends on that choice. The first stage regresses the elongation as a vector at twice the angle, and a unit vector at
four times the angle, which also orients a square. The second minimizes the distance to the nearest order of corners.

The attribute names of the submodules are `state_dict` keys, so checkpoints depend on them.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from detection.models.boxes import compute_box_centers, compute_box_sizes
from detection.models.strata.network import build_conv_block
from detection.models.strata.shape_head import ShapeHead, make_unit_offsets, sample_points

ROI_SIZE = 10  # samples along each side
ROI_SCALE = 1.5
MIN_SIDE = 1.0  # pixels
DELTA_SCALE = 0.1
ELONGATION_WEIGHT = 4.0  # in the decoded angle: the elongation vector dominates above an aspect ratio of about 2.7
ENCODING_WEIGHTS = (2.0, 2.0, 1.0, 1.0, 1.0, 0.25, 0.25)
CORNER_WEIGHT = 8.0


class OrientedBoxHead(ShapeHead):
    def __init__(self, in_channels: Sequence[int], strides: Sequence[int], width: int) -> None:
        super().__init__(in_channels, (width // 2, width // 2), strides)
        self.estimate = _build_stage(width, len(ENCODING_WEIGHTS))
        self.refine = _build_stage(width, 5)

    def forward(self, feature_maps: Sequence[Tensor], boxes: Tensor, batch_indices: Tensor) -> Tensor:
        """Return the N × 4 × 2 corners of the rotated boxes."""
        return compute_corners(self._predict_stages(feature_maps, boxes, batch_indices)[1])

    def compute_roi_loss(
        self, feature_maps: Sequence[Tensor], boxes: Tensor, batch_indices: Tensor, gt_boxes: Tensor, gt_shapes: Tensor
    ) -> dict[str, Tensor]:
        encodings, rotated = self._predict_stages(feature_maps, boxes, batch_indices)
        errors = F.smooth_l1_loss(encodings, encode_rotated(gt_shapes, boxes), reduction="none", beta=0.05)
        terms = [weight * error for weight, error in zip(ENCODING_WEIGHTS, errors.unbind(1), strict=True)]
        return {
            "orientation": torch.stack(terms).sum(0),
            "corners": CORNER_WEIGHT * compute_corner_loss(rotated, gt_shapes),
        }

    def _predict_stages(
        self, feature_maps: Sequence[Tensor], boxes: Tensor, batch_indices: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the first stage's encodings, and the second stage's rotated boxes."""
        projected_maps = self.project_features(feature_maps)
        centers = compute_box_centers(boxes)
        sizes = compute_box_sizes(boxes).clamp(min=MIN_SIDE)
        zeros = torch.zeros_like(sizes[:, :1])
        # A square RoI preserves angles. With outputs of 0, the result is the axis-aligned box.
        squares = torch.cat([centers, sizes.amax(1, keepdim=True).expand(-1, 2), zeros], 1)
        outputs = self.estimate(self._sample_rois(projected_maps, batch_indices, squares)).flatten(1).float()
        encodings = encode_rotated(torch.cat([centers, sizes, zeros], 1), boxes) + outputs
        estimates = decode_rotated(encodings.detach(), boxes)

        outputs = self.refine(self._sample_rois(projected_maps, batch_indices, estimates)).flatten(1).float()
        shifts, log_scales, turns = (DELTA_SCALE * outputs).clamp(-1, 1).split([2, 2, 1], 1)
        centers = _map_from_frames(estimates, shifts[:, :1, None], shifts[:, 1:, None]).flatten(1)
        return encodings, torch.cat([centers, estimates[:, 2:4] * log_scales.exp(), estimates[:, 4:] + turns], 1)

    def _sample_rois(self, feature_maps: Sequence[Tensor], batch_indices: Tensor, rotated: Tensor) -> Tensor:
        offsets = ROI_SCALE * make_unit_offsets(ROI_SIZE, rotated.device)
        points = _map_from_frames(rotated, offsets, offsets[:, None])
        samples = [
            sample_points(features, batch_indices, *(points / stride).unbind(-1))
            for features, stride in zip(feature_maps, self.strides, strict=True)
        ]
        return torch.cat(samples, 1)


def encode_rotated(rotated: Tensor, boxes: Tensor) -> Tensor:
    """Return N × 7 values that are continuous in the shapes of `rotated`, relative to the xyxy `boxes`."""
    scales = _compute_box_scales(boxes)
    log_width, log_height = (rotated[:, 2:4].clamp(min=MIN_SIDE) / scales).log().split(1, 1)
    angles = rotated[:, 4:]
    offsets = (rotated[:, :2] - compute_box_centers(boxes)) / scales
    elongations = (log_width - log_height) / 2 * _make_unit_vectors(2 * angles)
    return torch.cat([offsets, (log_width + log_height) / 2, elongations, _make_unit_vectors(4 * angles)], 1)


def decode_rotated(encodings: Tensor, boxes: Tensor) -> Tensor:
    """Invert `encode_rotated`."""
    scales = _compute_box_scales(boxes)
    offsets, log_sizes, elongations, directions = encodings.clamp(-4, 4).split([2, 1, 2, 2], 1)
    x, y = elongations.split(1, 1)
    # As a complex number, the square of the elongation vector is at four times the angle too.
    directions = directions + ELONGATION_WEIGHT * torch.cat([x * x - y * y, 2 * x * y], 1)
    angles = torch.atan2(directions[:, 1:], directions[:, :1]) / 4
    log_ratios = (elongations * _make_unit_vectors(2 * angles)).sum(1, keepdim=True)
    sizes = scales * torch.cat([log_sizes + log_ratios, log_sizes - log_ratios], 1).exp()
    return torch.cat([compute_box_centers(boxes) + offsets * scales, sizes, angles], 1)


def compute_corners(rotated: Tensor) -> Tensor:
    """Return the N × 4 × 2 corners of rotated boxes, clockwise on the screen."""
    signs = 2 * make_unit_offsets(2, rotated.device)
    top, bottom = _map_from_frames(rotated, signs, signs[:, None]).unbind(1)
    return torch.stack([top[:, 0], top[:, 1], bottom[:, 1], bottom[:, 0]], 1)


def compute_corner_loss(rotated: Tensor, gt_rotated: Tensor) -> Tensor:
    """Return the mean corner error along each side of the ground truth, relative to it, for the best corner order."""
    corners = compute_corners(rotated)
    orders = torch.stack([corners.roll(shift, 1) for shift in range(4)], 1)
    x, y = (orders - compute_corners(gt_rotated)[:, None]).unbind(-1)
    width, height = gt_rotated[:, 2:4, None, None].clamp(min=MIN_SIDE).unbind(1)
    cos, sin = _make_unit_vectors(gt_rotated[:, 4:])[..., None, None].unbind(1)
    errors = ((x * cos + y * sin) / width).abs() + ((y * cos - x * sin) / height).abs()
    return errors.mean(2).amin(1).log1p() / 2  # the logarithm limits the gradient of thin, poorly estimated boxes


def _build_stage(width: int, output_count: int) -> nn.Sequential:
    output = nn.Conv2d(4 * width, output_count, 1)
    nn.init.normal_(output.weight, std=0.01)
    output.bias = nn.Parameter(torch.zeros(output_count))
    return nn.Sequential(
        build_conv_block(width, width, 3, stride=2),
        nn.Flatten(),
        nn.Unflatten(1, (-1, 1, 1)),
        build_conv_block(width * (ROI_SIZE // 2) ** 2, 4 * width),
        output,
    )


def _map_from_frames(rotated: Tensor, u: Tensor, v: Tensor) -> Tensor:
    """Return N × Y × X × 2 points at `u` widths and `v` heights from each center. Both broadcast to N × Y × X."""
    x, y, width, height, angles = rotated[..., None, None].unbind(1)
    cos = angles.cos()
    sin = angles.sin()
    return torch.stack([x + u * width * cos - v * height * sin, y + u * width * sin + v * height * cos], -1)


def _make_unit_vectors(angles: Tensor) -> Tensor:
    return torch.cat([angles.cos(), angles.sin()], 1)


def _compute_box_scales(boxes: Tensor) -> Tensor:
    width, height = compute_box_sizes(boxes).clamp(min=MIN_SIDE).split(1, 1)
    return (width * height).sqrt()
