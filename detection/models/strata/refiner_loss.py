"""Proposal sampling for the refiner, and its loss. The proposal count is fixed, so there is no host synchronization."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from detection.models.boxes import compute_box_sizes, compute_giou_loss, compute_iou
from detection.models.detector import Batch
from detection.models.ops import gather_rows

POSITIVES_PER_IMAGE = 32  # proposals from the points that are assigned to objects
HIGH_SCORE_PROPOSALS_PER_IMAGE = 16  # proposals from any point, sampled by score
MAX_JITTER = 0.16  # the standard deviation of a side, relative to the object size; the refiner must see poor boxes too
BACKGROUND_IOU = 0.4  # below it, the IoU target is 0
BOX_WEIGHT = 2.5

# Maps boxes and their batch indices to refined boxes and IoU logits.
type RefineFunction = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


def compute_refiner_loss(
    refine_boxes: RefineFunction,
    boxes: Tensor,
    point_scores: Tensor,
    point_indices: Tensor,
    target_scores: Tensor,
    batch: Batch,
) -> dict[str, Tensor]:
    """Return the box regression loss ("refined_box") and the IoU prediction loss ("fit").

    `boxes` is batch × points × 4, and `point_scores` is batch × points. `point_indices` and `target_scores`
    are the result of `assign_points`, batch × objects × POINTS_PER_OBJECT.
    """
    batch_size = len(boxes)
    positive_count = POSITIVES_PER_IMAGE * batch_size
    sampled_indices = _sample_systematically(target_scores.sqrt().flatten(), positive_count)
    positive_batch_indices = sampled_indices // target_scores[0].numel()
    gt_boxes = batch.boxes.flatten(0, 1)[sampled_indices // target_scores.shape[2]]
    positive_boxes = boxes[positive_batch_indices, point_indices.flatten()[sampled_indices]]
    jitter_std = MAX_JITTER * torch.rand_like(positive_boxes[:, :1]) * compute_box_sizes(gt_boxes).repeat(1, 2)
    positive_boxes = positive_boxes + jitter_std * torch.randn_like(positive_boxes)

    high_score_boxes, batch_indices = _sample_high_score_boxes(boxes, point_scores)
    refined_boxes, iou_logits = refine_boxes(
        torch.cat([positive_boxes, high_score_boxes]), torch.cat([positive_batch_indices, batch_indices])
    )

    giou_losses, positive_iou = compute_giou_loss(refined_boxes[:positive_count], gt_boxes)
    refined_high_score_boxes = refined_boxes[positive_count:].detach().unflatten(0, (batch_size, -1))
    pairwise_iou = compute_iou(refined_high_score_boxes[:, :, None], batch.boxes[:, None])
    max_iou = (pairwise_iou * (batch.labels >= 0)[:, None]).amax(-1).flatten()
    iou_targets = torch.cat([positive_iou.detach(), F.threshold(max_iou, BACKGROUND_IOU, 0)])
    iou_losses = F.binary_cross_entropy_with_logits(iou_logits[:, 0], iou_targets, reduction="none")
    has_objects = target_scores.any()
    return {
        "refined_box": BOX_WEIGHT * giou_losses.mean() * has_objects,
        "fit": iou_losses[:positive_count].mean() * has_objects + iou_losses[positive_count:].mean(),
    }


def _sample_high_score_boxes(boxes: Tensor, point_scores: Tensor) -> tuple[Tensor, Tensor]:
    """Sample HIGH_SCORE_PROPOSALS_PER_IMAGE boxes per image by score. Return them (N × 4) and their batch indices."""
    # Dividing by exponential noise makes topk a weighted sample without replacement.
    weights = point_scores.square()
    point_indices = (weights / -torch.rand_like(weights).log()).topk(HIGH_SCORE_PROPOSALS_PER_IMAGE)[1]
    batch_indices = torch.arange(len(boxes), device=boxes.device).repeat_interleave(HIGH_SCORE_PROPOSALS_PER_IMAGE)
    return gather_rows(boxes, point_indices).flatten(0, 1), batch_indices


def _sample_systematically(weights: Tensor, count: int) -> Tensor:
    """Return `count` indices at evenly spaced quantiles of `weights`, so each occurs in proportion to its weight."""
    cumulative_weights = weights.cumsum(0)
    quantiles = (torch.arange(count, device=weights.device) + 0.5) / count * cumulative_weights[-1]
    return torch.searchsorted(cumulative_weights, quantiles).clamp(max=len(weights) - 1)
