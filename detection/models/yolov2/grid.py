"""The mapping between the network's output slots and image positions, and box decoding."""

import torch
from torch import Tensor

MAX_LOG_SCALE = 6.0


class AnchorGrid:
    """A slot is one anchor in one cell. Slots are ordered by anchor, and then row-major."""

    def __init__(self, anchors: Tensor, strides: Tensor, width: int, height: int) -> None:
        """`anchors` is anchors × (width, height) in input pixels, and `strides` has the grid stride of each."""
        self.anchors = anchors
        self.strides = strides
        # ONNX export fails on a Python number divided by a tensor.
        self.column_counts = torch.full_like(strides, width) // strides
        self.row_counts = torch.full_like(strides, height) // strides
        self.slot_ends = (self.column_counts * self.row_counts).cumsum(0)
        self.slot_starts = self.slot_ends - self.column_counts * self.row_counts

    def compute_slots(self, x: Tensor, y: Tensor) -> Tensor:
        """Return the slot indices of the cells at column `x` and row `y`, which are both ... × anchors."""
        return self.slot_starts + y * self.column_counts + x

    def decode_boxes(self, head_outputs: Tensor, slots: Tensor) -> Tensor:
        """Return the xyxy boxes of `slots` in input pixels, as batch × N × 4.

        A center may be up to half a cell outside its own cell, so that adjacent cells can predict the same object.
        """
        anchor_indices = (slots[..., None] >= self.slot_ends).sum(-1)
        cell_indices = slots - self.slot_starts[anchor_indices]
        column_counts = self.column_counts[anchor_indices]
        cells = torch.stack([cell_indices % column_counts, cell_indices // column_counts], -1)
        centers = (cells + 2 * head_outputs[..., :2].sigmoid() - 0.5) * self.strides[anchor_indices][..., None]
        half_sizes = self.anchors[anchor_indices] * head_outputs[..., 2:4].clamp(max=MAX_LOG_SCALE).exp() / 2
        return torch.cat([centers - half_sizes, centers + half_sizes], -1)
