"""The base class of the heads that predict an oriented box or a mask for each detected box.

A head runs after NMS, so its cost follows the number of objects. It is trained on jittered ground-truth boxes.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from detection.config.options import Config
from detection.models.boxes import compute_box_sizes
from detection.models.detector import Batch
from detection.models.nms import NonMaxSuppression
from detection.models.shapes import attach_shapes, get_box_nms_iou
from detection.models.strata.network import build_conv_block
from detection.structures.instances import Instances

ROIS_PER_IMAGE = 16
MAX_JITTER = 0.12  # the standard deviation of a box side, relative to the object size


class ShapeHead(nn.Module, ABC):
    """Reads the refiner's two feature maps: the pyramid's finest level, and an early backbone stage."""

    def __init__(self, in_channels: Sequence[int], widths: Sequence[int], strides: Sequence[int]) -> None:
        super().__init__()
        self.strides = strides
        self.projections = nn.ModuleList(map(build_conv_block, in_channels, widths, strict=True))

    @abstractmethod
    def forward(self, feature_maps: Sequence[Tensor], boxes: Tensor, batch_indices: Tensor) -> Tensor:
        """Return one shape for each of the N × 4 xyxy `boxes`, in the form that `attach_shapes` takes."""

    @abstractmethod
    def compute_roi_loss(
        self, feature_maps: Sequence[Tensor], boxes: Tensor, batch_indices: Tensor, gt_boxes: Tensor, gt_shapes: Tensor
    ) -> dict[str, Tensor]:
        """Return each weighted loss term, with one value per box."""

    def compute_loss(self, feature_maps: Sequence[Tensor], batch: Batch) -> dict[str, Tensor]:
        """Return the loss terms on a fixed number of RoIs, which are spread evenly over the batch's objects."""
        image_count, capacity = batch.labels.shape
        roi_count = ROIS_PER_IMAGE * image_count
        cumulative_counts = (batch.labels >= 0).flatten().cumsum(0).float()
        offsets = torch.arange(roi_count, device=batch.labels.device) + torch.rand_like(cumulative_counts[0])
        quantiles = offsets.clamp(max=roi_count - 0.01) / roi_count * cumulative_counts[-1]
        indices = torch.searchsorted(cumulative_counts, quantiles, right=True).clamp(max=image_count * capacity - 1)
        gt_boxes = batch.boxes.flatten(0, 1)[indices]
        jitter_std = MAX_JITTER * torch.rand_like(gt_boxes[:, :1]) * compute_box_sizes(gt_boxes).repeat(1, 2)
        boxes = gt_boxes + jitter_std * torch.randn_like(gt_boxes)
        gt_shapes = batch.shapes.flatten(0, 1)[indices]
        losses = self.compute_roi_loss(feature_maps, boxes, indices // capacity, gt_boxes, gt_shapes)
        return {name: loss.mean() * (cumulative_counts[-1] > 0) for name, loss in losses.items()}

    def detect(
        self, feature_maps: Sequence[Tensor], candidates: Tensor, config: Config, threshold: float
    ) -> list[Instances]:
        """Apply NMS to the result of `predict_candidates`, and return each image's detections with their shapes."""
        apply_nms = NonMaxSuppression(get_box_nms_iou(config.task, config.nms_iou), config.max_detections)
        results = []
        for index, rows in enumerate(candidates.numpy(force=True)):
            detections = apply_nms(Instances.from_detector_output(rows), threshold)
            # The layers need at least one box. One image at a time bounds the memory of the RoI features.
            boxes = torch.from_numpy(detections.xyxy if len(detections) else rows[:1, :4]).to(candidates.device)
            image_maps = [features[index : index + 1] for features in feature_maps]
            shapes = self(image_maps, boxes, boxes.new_zeros(len(boxes), dtype=torch.long))[: len(detections)]
            results.append(attach_shapes(detections, shapes.numpy(force=True), config.task, config.nms_iou))
        return results

    def project_features(self, feature_maps: Sequence[Tensor]) -> list[Tensor]:
        return [project(features) for project, features in zip(self.projections, feature_maps, strict=True)]


def make_unit_offsets(count: int, device: torch.device) -> Tensor:
    """Return the centers of `count` equal cells from -0.5 to 0.5."""
    return (torch.arange(count, device=device) + 0.5) / count - 0.5


def sample_points(features: Tensor, batch_indices: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """Sample batch × channels × H × W `features` bilinearly with zero padding, and return N × channels × Y × X.

    `x` and `y` are in cells from the map's edge, and broadcast to N × Y × X.
    """
    channel_count, height, width = features.shape[1:]
    flat_features = features.permute(0, 2, 3, 1).reshape(-1, channel_count)
    rows, row_weights = _find_neighbors(y, height)
    columns, column_weights = _find_neighbors(x, width)
    indices = ((batch_indices[:, None, None] * height + rows) * width)[:, None] + columns  # 2 × 2 × N × Y × X
    weights = (row_weights[:, None] * column_weights).to(features.dtype)
    samples = flat_features.index_select(0, indices.flatten()) * weights.reshape(-1, 1)
    return samples.view(4, -1, *indices.shape[3:], channel_count).sum(0).permute(0, 3, 1, 2)


def _find_neighbors(coordinates: Tensor, cell_count: int) -> tuple[Tensor, Tensor]:
    """Return the indices and the interpolation weights of the cells on both sides, along a new first axis."""
    centered = coordinates - 0.5
    # `where` maps NaN to a valid index, which `clamp` alone does not.
    lower_cells = torch.where(centered > 0, centered, 0).clamp(0, cell_count - 2).floor().long()
    cells = torch.stack([lower_cells, lower_cells + 1])
    return cells, (1 - (centered - cells).abs()).relu()
