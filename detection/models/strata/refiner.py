"""The second stage, which samples RoI features for each proposal, adjusts its sides, and predicts its IoU.

A point is far from the edges of a large object, whereas the refiner reads the features on those edges.
The attribute names of the submodules are `state_dict` keys, so checkpoints depend on them.

In 240 s runs on pothole, mAP50-95 was 33.0 without a refiner, 35.9 with 8 × 8 samples of the pyramid, 37.7 with 10 × 10
samples and the backbone stage, and 38.9 with the IoU also trained on background. The refiner raised road-signs from
71.8 to 75.0 and football from 54.7 to 59.3. In 450 s on VOC2007, it adds 1.6 to mAP50-95 but costs 1.4 of mAP50.
Averaging each refined box with its neighbors gains nothing.
"""

from collections.abc import Sequence
from itertools import product

import torch
from torch import Tensor, nn

from detection.models.boxes import compute_box_centers, compute_box_sizes
from detection.models.strata.network import build_conv_block

ROI_SIZE = 10  # samples along each side
ROI_SCALE = 1.4  # the size of the RoI relative to the box
DELTA_SCALE = 0.1  # of the box size, so that the regression targets are near 1
MIN_BOX_SIZE = 2  # pixels


class Refiner(nn.Module):
    """Reads two feature maps: the pyramid's finest level for semantics, and an early backbone stage for detail."""

    def __init__(self, in_channels: tuple[int, int], strides: tuple[int, int], width: int) -> None:
        super().__init__()
        self.strides = strides
        self.narrow = nn.ModuleList(
            [build_conv_block(in_channels[0], width), build_conv_block(in_channels[1], width // 2)]
        )
        self.mix = build_conv_block(width + width // 2, width, 3, stride=2)
        self.hidden = build_conv_block(width * (ROI_SIZE // 2) ** 2, 4 * width)
        self.output = nn.Conv2d(4 * width, 5, 1)
        nn.init.normal_(self.output.weight, std=0.01)
        self.output.bias = nn.Parameter(torch.zeros(5))

    def forward(self, feature_maps: Sequence[Tensor], boxes: Tensor, batch_indices: Tensor) -> tuple[Tensor, Tensor]:
        """Return the refined boxes (N × 4) and their IoU logits (N × 1), for N × 4 xyxy `boxes` and their images."""
        centers = compute_box_centers(boxes)
        box_sizes = compute_box_sizes(boxes).clamp(min=MIN_BOX_SIZE)
        sample_offsets = (torch.arange(ROI_SIZE, device=boxes.device) / (ROI_SIZE - 1) - 0.5) * ROI_SCALE
        sample_coordinates = centers[..., None] + box_sizes[..., None] * sample_offsets
        roi_features = [
            sample_roi_features(project(features), batch_indices, *(sample_coordinates / stride - 0.5).unbind(1))
            for project, features, stride in zip(self.narrow, feature_maps, self.strides, strict=True)
        ]
        mixed = self.mix(torch.cat(roi_features, 3).permute(0, 3, 1, 2))
        hidden = self.hidden(mixed.reshape(boxes.shape[0], -1, 1, 1))
        box_deltas, iou_logits = self.output(hidden).flatten(1).float().split([4, 1], 1)
        return boxes + DELTA_SCALE * box_deltas * torch.cat([box_sizes, box_sizes], 1), iou_logits


def sample_roi_features(features: Tensor, batch_indices: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """Sample batch × channels × H × W `features` bilinearly with zero padding, and return N × Y × X × channels.

    `x` (N × X) and `y` (N × Y) are in cells. This replaces `grid_sample`, which OpenCV 4 cannot load from ONNX.
    """
    channel_count, height, width = features.shape[1:]
    flat_features = features.permute(0, 2, 3, 1).reshape(-1, channel_count)
    corner_terms = []
    for (rows, row_weights), (columns, column_weights) in product(
        _find_adjacent_cells(y, height), _find_adjacent_cells(x, width)
    ):
        flat_indices = ((batch_indices[:, None] * height + rows) * width)[:, :, None] + columns[:, None]
        weights = row_weights[:, :, None] * column_weights[:, None]
        corner_terms.append(flat_features.index_select(0, flat_indices.flatten()) * weights.reshape(-1, 1))
    return sum(corner_terms[1:], corner_terms[0]).view(-1, y.shape[1], x.shape[1], channel_count)


def _find_adjacent_cells(coordinates: Tensor, cell_count: int) -> list[tuple[Tensor, Tensor]]:
    """Return the indices and the linear interpolation weights of the cells on both sides of each coordinate."""
    # `where` maps NaN to a valid index, which `clamp` alone does not.
    lower_cells = torch.where(coordinates > 0, coordinates, 0).clamp(0, cell_count - 2).floor().long()
    return [(cells, (1 - (coordinates - cells).abs()).relu()) for cells in (lower_cells, lower_cells + 1)]
