"""Task-aligned assignment (TOOD) and the loss, on padded targets: no loop over boxes and no host synchronization."""

import torch
import torch.nn.functional as F
from torch import Tensor

from detection.models.boxes import compute_box_centers, compute_box_sizes, compute_giou_loss, compute_iou
from detection.models.detector import Batch
from detection.models.ops import gather_rows
from detection.models.strata.points import BOX_LOGIT_COUNT, compute_distribution_loss, decode_boxes, make_grid_points
from detection.models.strata.refiner_loss import RefineFunction, compute_refiner_loss
from detection.utils import distributed

# In cells around an object's center, on every level. Memory is then proportional to objects, not objects × points.
CANDIDATE_RADIUS = 2
LONG_OBJECT_CELLS = 10  # on the next finer level, this is near the largest box that a point can predict
POINTS_PER_OBJECT = 10
IOU_EXPONENT = 6  # the alignment metric is score × IoU ** IOU_EXPONENT
BOX_WEIGHT = 2.5
DISTRIBUTION_WEIGHT = 0.5
CLASS_WEIGHT = 0.5


def compute_strata_loss(
    head_outputs: Tensor, batch: Batch, strides: tuple[int, ...], refine_boxes: RefineFunction
) -> dict[str, Tensor]:
    """Return the weighted loss terms by name. `head_outputs` is batch × points × (box logits, class logits)."""
    height, width = batch.images.shape[2:]
    box_logits = head_outputs[..., :BOX_LOGIT_COUNT]
    class_logits = head_outputs[..., BOX_LOGIT_COUNT:]
    points = make_grid_points(width, height, strides, head_outputs.device)
    gt_boxes = batch.boxes[:, :, None]
    with torch.no_grad():
        boxes = decode_boxes(box_logits, points)
        point_indices, target_scores = assign_points(boxes, class_logits, points, batch, strides)
        # The class target reflects the IoU of the point's box, so that scores rank boxes by localization quality.
        flat_indices = _compute_flat_indices(point_indices, batch.labels, class_logits.shape[2])
        class_targets = head_outputs.new_zeros(class_logits.shape).flatten(1)
        class_targets = class_targets.scatter_reduce(1, flat_indices, target_scores.flatten(1), "amax")
    assigned_logits = gather_rows(box_logits, point_indices)
    assigned_points = points[point_indices]
    giou_losses, _ = compute_giou_loss(decode_boxes(assigned_logits, assigned_points), gt_boxes)
    normalizer = _compute_normalizer(target_scores)
    class_loss = F.binary_cross_entropy_with_logits(class_logits, class_targets.view_as(class_logits), reduction="sum")
    box_loss = BOX_WEIGHT * (giou_losses * target_scores).sum() / normalizer
    distribution_losses = compute_distribution_loss(assigned_logits, assigned_points, gt_boxes)
    point_scores = class_logits.detach().amax(-1).sigmoid()
    return {
        "box": box_loss,
        "distribution": DISTRIBUTION_WEIGHT * (distribution_losses * target_scores).sum() / normalizer,
        "class": CLASS_WEIGHT * class_loss / normalizer,
        **compute_refiner_loss(refine_boxes, boxes, point_scores, point_indices, target_scores, batch),
    }


def _compute_normalizer(weights: Tensor) -> Tensor:
    """Return the divisor of a weighted loss. Gradients are averaged over ranks, so it is the mean of their sums."""
    return distributed.all_reduce_sum(weights.sum()).clamp(min=1) / distributed.get_world_size()


def assign_points(
    boxes: Tensor, class_logits: Tensor, points: Tensor, batch: Batch, strides: tuple[int, ...]
) -> tuple[Tensor, Tensor]:
    """Return the indices of each object's top points by alignment metric, and their target scores (0 if unassigned).

    `boxes` is batch × points × 4, `class_logits` is batch × points × classes, and `points` is points × 3.
    Both results are batch × objects × POINTS_PER_OBJECT.
    """
    candidates, is_valid = _find_candidate_points(points, batch, strides)
    iou = compute_iou(gather_rows(boxes, candidates), batch.boxes[:, :, None])
    flat_indices = _compute_flat_indices(candidates, batch.labels, class_logits.shape[2])
    scores = class_logits.flatten(1).gather(1, flat_indices).view_as(candidates).sigmoid()
    alignment_metric = (scores * (iou + 0.01) ** IOU_EXPONENT + 1e-30) * is_valid
    alignment_metric, top_indices = alignment_metric.topk(POINTS_PER_OBJECT)
    point_indices = candidates.gather(2, top_indices)
    iou = iou.gather(2, top_indices)

    # A point that several objects selected is assigned to the one with the highest IoU.
    priorities = ((iou + 1e-3) * (alignment_metric > 0)).flatten(1).nan_to_num()  # NaN can hang scatter_reduce on MPS
    flat_points = point_indices.flatten(1)
    max_priorities = priorities.new_zeros(boxes.shape[:2]).scatter_reduce(1, flat_points, priorities, "amax")
    is_assigned = ((max_priorities.gather(1, flat_points) == priorities) & (priorities > 0)).view_as(point_indices)
    alignment_metric = alignment_metric * is_assigned
    iou = iou * is_assigned
    normalized_metric = alignment_metric / alignment_metric.amax(-1, keepdim=True).clamp(min=1e-30)
    return point_indices, (normalized_metric * iou.amax(-1, keepdim=True)).nan_to_num()


def _compute_flat_indices(point_indices: Tensor, labels: Tensor, class_count: int) -> Tensor:
    """Return each (point, object's class) as an index into the flattened class logits: batch × (objects · points)."""
    return (point_indices * class_count + labels.clamp(min=0)[..., None]).flatten(1)


def _find_candidate_points(points: Tensor, batch: Batch, strides: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """Return the indices of the points around each object's center, and whether each is inside the object.

    Both are batch × objects × candidates. An object counts as at least 1.5 cells of the finest level wide.
    """
    height, width = batch.images.shape[2:]
    centers = compute_box_centers(batch.boxes)
    box_sizes = compute_box_sizes(batch.boxes)
    cell_offsets = torch.arange(-CANDIDATE_RADIUS, CANDIDATE_RADIUS + 1, device=points.device)
    level_start = 0
    level_indices = []
    level_masks = []
    for stride in strides:
        column_count = width // stride
        row_count = height // stride
        center_cells = (centers / stride).long()[..., None, None]
        x = center_cells[:, :, 0] + cell_offsets
        y = center_cells[:, :, 1] + cell_offsets[:, None]
        is_on_grid = ((x >= 0) & (x < column_count) & (y >= 0) & (y < row_count)).flatten(2)
        level_masks.append(is_on_grid)
        level_indices.append((level_start + y * column_count + x).flatten(2) * is_on_grid)
        level_start += column_count * row_count
    point_indices = torch.cat(level_indices, 2)
    coordinates, point_strides = points[point_indices].split([2, 1], -1)
    # Only a coarse level can span a long thin object, such as a line of text, so its nearest row there is inside too.
    is_long = box_sizes.amax(-1)[..., None, None] > LONG_OBJECT_CELLS * point_strides
    min_sizes = (1.01 * point_strides * is_long).clamp(min=1.5 * strides[0])
    is_inside = (2 * (coordinates - centers[:, :, None]).abs() < box_sizes[:, :, None].maximum(min_sizes)).all(-1)
    return point_indices, torch.cat(level_masks, 2) & is_inside & (batch.labels >= 0)[..., None]
