"""The head of --task mask: a small U-Net on each box's RoI features, shared by all classes.

The attribute names of the submodules are `state_dict` keys, so checkpoints depend on them.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from detection.models.boxes import compute_box_centers, compute_box_sizes
from detection.models.ops import Residual
from detection.models.shapes import MASK_ROI_SCALE
from detection.models.strata.network import build_conv_block
from detection.models.strata.shape_head import ShapeHead, make_unit_offsets, sample_points
from detection.structures.masks import FOREGROUND

MASK_SIZE = 32  # the side of the output grid; the pyramid is sampled at half of it
DETAIL_WIDTH = 8
PRIOR_SLOPE = 3.0  # the logits start as those of the ellipse that is inscribed in the box
CROSS_ENTROPY_WEIGHT = 3.0
DICE_WEIGHT = 2.0


class MaskHead(ShapeHead):
    def __init__(self, in_channels: Sequence[int], strides: Sequence[int], width: int) -> None:
        super().__init__(in_channels, (width, DETAIL_WIDTH), strides)
        middle_width = 3 * width // 2
        self.encode_middle = build_conv_block(width, middle_width, 3, stride=2)
        self.encode_coarse = nn.Sequential(
            build_conv_block(middle_width, 2 * width, 3, stride=2),
            Residual(*build_conv_block(2 * width, 2 * width, 3)),
            build_conv_block(2 * width, middle_width),
        )
        self.decode_middle = build_conv_block(middle_width, width, 3)
        self.decode_fine = build_conv_block(width, width // 2, 3)
        # This predicts, at half the resolution, a logit and the weight of each detail channel.
        self.output = nn.Conv2d(width // 2, 1 + DETAIL_WIDTH, 1)
        nn.init.normal_(self.output.weight, std=0.01)
        self.output.bias = nn.Parameter(torch.zeros(1 + DETAIL_WIDTH))

    def forward(self, feature_maps: Sequence[Tensor], boxes: Tensor, batch_indices: Tensor) -> Tensor:
        """Return N × MASK_SIZE × MASK_SIZE probabilities, over each box enlarged by MASK_ROI_SCALE."""
        return self._predict_logits(feature_maps, boxes, batch_indices).sigmoid()

    def compute_roi_loss(
        self, feature_maps: Sequence[Tensor], boxes: Tensor, batch_indices: Tensor, gt_boxes: Tensor, gt_shapes: Tensor
    ) -> dict[str, Tensor]:
        logits = self._predict_logits(feature_maps, boxes, batch_indices)
        # A target grid spans its ground-truth box, so it is resampled at the points of the jittered box.
        cells_per_pixel = gt_shapes.shape[-1] / compute_box_sizes(gt_boxes).clamp(min=1e-3)
        boxes_in_cells = (boxes - gt_boxes[:, :2].repeat(1, 2)) * cells_per_pixel.repeat(1, 2)
        roi_indices = torch.arange(len(boxes), device=boxes.device)
        targets = _sample_rois(gt_shapes[:, None] / FOREGROUND, roi_indices, boxes_in_cells, MASK_SIZE)[:, 0]
        cross_entropy = F.binary_cross_entropy_with_logits(logits, targets, reduction="none").mean((1, 2))
        probabilities = logits.sigmoid()
        dice = 2 * (probabilities * targets).sum((1, 2)) / ((probabilities + targets).sum((1, 2)) + 1)
        return {"mask": CROSS_ENTROPY_WEIGHT * cross_entropy + DICE_WEIGHT * (1 - dice)}

    def _predict_logits(self, feature_maps: Sequence[Tensor], boxes: Tensor, batch_indices: Tensor) -> Tensor:
        semantic_map, detail_map = self.project_features(feature_maps)
        fine = _sample_rois(semantic_map, batch_indices, boxes / self.strides[0], MASK_SIZE // 2)
        detail = _sample_rois(detail_map, batch_indices, boxes / self.strides[1], MASK_SIZE)
        middle = self.encode_middle(fine)
        middle = self.decode_middle(middle + F.interpolate(self.encode_coarse(middle), scale_factor=2.0))
        fine = self.decode_fine(fine + F.interpolate(middle, scale_factor=2.0))
        outputs = F.interpolate(self.output(fine).float(), scale_factor=2.0, mode="bilinear")
        squared_offsets = (2 * MASK_ROI_SCALE * make_unit_offsets(MASK_SIZE, boxes.device)).square()
        prior = PRIOR_SLOPE * (1 - squared_offsets - squared_offsets[:, None])
        return prior + outputs[:, 0] + (outputs[:, 1:] * detail).sum(1)


def _sample_rois(features: Tensor, batch_indices: Tensor, boxes: Tensor, size: int) -> Tensor:
    """Return N × channels × size × size samples of the enlarged `boxes`, which are in cells of `features`."""
    offsets = MASK_ROI_SCALE * make_unit_offsets(size, boxes.device)
    x, y = (compute_box_centers(boxes)[..., None] + compute_box_sizes(boxes)[..., None] * offsets).unbind(1)
    return sample_points(features, batch_indices, x[:, None], y[:, :, None])
