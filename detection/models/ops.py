"""Layers and tensor operations that the built-in detectors share."""

import torch
from torch import Tensor, nn


class Residual(nn.Sequential):
    def forward(self, features: Tensor) -> Tensor:
        return features + super().forward(features)


def gather_rows(rows: Tensor, indices: Tensor) -> Tensor:
    """Index `rows` (batch × N × values) by `indices` (batch × ...), and return batch × ... × values."""
    gathered = rows.gather(1, indices.flatten(1)[..., None].expand(-1, -1, rows.shape[2]))
    return gathered if indices.ndim == 2 else gathered.unflatten(1, indices.shape[1:])


def select_top_candidates(boxes: Tensor, class_scores: Tensor, count: int) -> Tensor:
    """Return the `count` best pairs of box and class, as batch × count × (xyxy, score, label).

    `boxes` is batch × N × 4, and `class_scores` is batch × N × classes. A box may be selected with several labels.
    """
    class_count = class_scores.shape[2]
    scores, flat_indices = class_scores.flatten(1).topk(count)
    selected_boxes = boxes.gather(1, (flat_indices // class_count)[..., None].expand(-1, -1, 4))
    return torch.cat([selected_boxes, scores[..., None], (flat_indices % class_count)[..., None].float()], -1)
