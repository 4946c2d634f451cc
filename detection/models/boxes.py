"""Differentiable element-wise IoU of xyxy box tensors, whose leading dimensions broadcast."""

import math

import torch
from torch import Tensor

EPSILON = 1e-7


def compute_iou(first: Tensor, second: Tensor) -> Tensor:
    """Return the IoU of two ... × 4 tensors of boxes."""
    return _compute_overlap(first, second)[0]


def compute_giou_loss(boxes: Tensor, gt_boxes: Tensor) -> tuple[Tensor, Tensor]:
    """Return 1 − generalized IoU, and the plain IoU."""
    iou, union, enclosing_sizes = _compute_overlap(boxes, gt_boxes)
    return 2 - iou - union / _compute_area(enclosing_sizes).maximum(union), iou


def compute_ciou_terms(boxes: Tensor, gt_boxes: Tensor) -> tuple[Tensor, Tensor]:
    """Return the IoU, and the Complete IoU penalty for center distance and aspect ratio."""
    sizes = compute_box_sizes(boxes)
    gt_sizes = compute_box_sizes(gt_boxes)
    iou, _, enclosing_sizes = _compute_overlap(boxes, gt_boxes)
    offsets = boxes - gt_boxes
    squared_distance = ((offsets[..., :2] + offsets[..., 2:]) / 2).square().sum(-1)
    squared_diagonal = enclosing_sizes.square().sum(-1) + EPSILON
    angle = torch.atan(sizes[..., 0] / (sizes[..., 1] + 1e-4))
    gt_angle = torch.atan(gt_sizes[..., 0] / (gt_sizes[..., 1] + 1e-4))
    aspect_error = (2 / math.pi * (angle - gt_angle)).square()
    distance_penalty = squared_distance / squared_diagonal
    aspect_weight = (aspect_error / (1 - iou + aspect_error + EPSILON)).detach()
    return iou, distance_penalty + aspect_error * aspect_weight


def compute_box_sizes(boxes: Tensor) -> Tensor:
    """Return the width and height of ... × 4 boxes, as ... × 2."""
    return boxes[..., 2:] - boxes[..., :2]


def compute_box_centers(boxes: Tensor) -> Tensor:
    return (boxes[..., :2] + boxes[..., 2:]) / 2


def _compute_overlap(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the IoU, the area of the union, and the width and height of the enclosing box."""
    minimum = torch.minimum(first, second)
    maximum = torch.maximum(first, second)
    intersection = _compute_area(minimum[..., 2:] - maximum[..., :2])
    union = _compute_area(compute_box_sizes(first)) + _compute_area(compute_box_sizes(second)) - intersection + EPSILON
    return intersection / union, union, maximum[..., 2:] - minimum[..., :2]


def _compute_area(sizes: Tensor) -> Tensor:
    sizes = sizes.clamp(min=0)
    return sizes[..., 0] * sizes[..., 1]  # the gradient of prod() would synchronize with the host to look for zeros
