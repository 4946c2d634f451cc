"""Anchor assignment and the YOLO loss, on padded targets: no loop over images or boxes, and no host synchronization."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from detection.models.boxes import compute_box_sizes, compute_ciou_terms
from detection.models.ops import gather_rows
from detection.models.yolov2.grid import AnchorGrid
from detection.utils import distributed

MAX_ANCHOR_RATIO = 3.0  # an anchor matches an object whose width and height are within this factor of its own
BOX_WEIGHT = 2.0
CLASS_WEIGHT = 0.5


def compute_yolo_loss(head_outputs: Tensor, grid: AnchorGrid, gt_boxes: Tensor, labels: Tensor) -> dict[str, Tensor]:
    """Return the weighted loss terms by name.

    `head_outputs` is batch × slots × (5 + classes). `gt_boxes` is batch × objects × 4, xyxy in input pixels.
    `labels` is batch × objects, with -1 for padding.
    """
    slots, is_assigned = assign_slots(grid, head_outputs.shape[1], gt_boxes, labels)
    slots_per_object = slots.shape[1] // labels.shape[1]
    gt_boxes = gt_boxes.repeat_interleave(slots_per_object, 1)
    labels = labels.repeat_interleave(slots_per_object, 1)
    slot_outputs = gather_rows(head_outputs, slots)
    iou, ciou_penalty = compute_ciou_terms(grid.decode_boxes(slot_outputs, slots), gt_boxes)
    class_losses = -slot_outputs[..., 5:].log_softmax(-1).gather(2, labels.clamp(min=0)[..., None])[..., 0]
    # The objectness target is the IoU, so that scores rank boxes by localization quality.
    objectness_targets = torch.zeros_like(head_outputs[..., 4]).scatter_add(1, slots, iou.detach() * is_assigned)
    # Gradients are averaged over ranks, so each rank divides by the mean of the ranks' counts.
    normalizer = distributed.all_reduce_sum(is_assigned.sum()).clamp(min=1) / distributed.get_world_size()
    box_loss = BOX_WEIGHT * ((1 - iou + ciou_penalty) * is_assigned).sum() / normalizer
    objectness_loss = F.binary_cross_entropy_with_logits(head_outputs[..., 4], objectness_targets, reduction="sum")
    return {
        "box": box_loss,
        "objectness": objectness_loss / normalizer,
        "class": CLASS_WEIGHT * (class_losses * is_assigned).sum() / normalizer,
    }


def assign_slots(grid: AnchorGrid, slot_count: int, gt_boxes: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Assign each object to its matching anchors in its three nearest cells, with at most one object per slot.

    Return the candidate slots and whether each is assigned, both as batch × (objects · 3 · anchors).
    """
    last_cells = torch.stack([grid.column_counts, grid.row_counts]).float() - 1
    # In cells, as batch × objects × (x, y) × anchors.
    centers = (gt_boxes[..., :2, None] + gt_boxes[..., 2:, None]) / (2 * grid.strides)
    center_cells = centers.floor().clamp(min=0).minimum(last_cells)
    adjacent_cells = center_cells + (centers - center_cells - 0.5).sign()
    x, y = center_cells.unbind(2)
    adjacent_x, adjacent_y = adjacent_cells.unbind(2)
    cells = torch.stack([torch.stack([x, adjacent_x, x], 2), torch.stack([y, y, adjacent_y], 2)])
    is_on_grid = ((cells >= 0) & (cells <= last_cells[:, None, None, None])).all(0)
    slots = grid.compute_slots(*(cells * is_on_grid).long()).flatten(1)

    log_ratios = (compute_box_sizes(gt_boxes)[..., None, :].clamp(min=1e-3) / grid.anchors).log().abs().amax(-1)
    is_match = (log_ratios < math.log(MAX_ANCHOR_RATIO)) | (log_ratios == log_ratios.amin(-1, keepdim=True))
    is_candidate = (is_on_grid & is_match[:, :, None] & (labels >= 0)[..., None, None]).flatten(1)

    # Of several candidates for one slot, an object whose center is in the cell wins, and then the best anchor match.
    is_adjacent = (torch.arange(3, device=gt_boxes.device) > 0)[:, None]
    costs = (log_ratios[:, :, None] + 100 * is_adjacent).flatten(1).masked_fill(~is_candidate, math.inf)
    ranks = costs.argsort(dim=1, stable=True).argsort(dim=1).float()  # MPS cannot scatter_reduce integers
    min_ranks = ranks.new_zeros(len(gt_boxes), slot_count).scatter_reduce(1, slots, ranks, "amin", include_self=False)
    return slots, is_candidate & (min_ranks.gather(1, slots) == ranks)
