"""The YOLOv2 detector: its network, loss and box decoding behind the Detector interface."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from detection.config.detectors import YoloConfig
from detection.data import Dataset
from detection.data.classes import match_classes
from detection.models.backbones import build_backbone
from detection.models.dense import DenseDetector
from detection.models.detector import Batch, Detector
from detection.models.ops import gather_rows, select_top_candidates
from detection.models.planning import Plan, compute_object_sizes
from detection.models.yolov2.anchors import (
    assign_anchor_strides,
    choose_anchors,
    choose_grid_stride,
    measure_smallest_class,
)
from detection.models.yolov2.grid import AnchorGrid
from detection.models.yolov2.head import Head
from detection.models.yolov2.loss import compute_yolo_loss

CANDIDATES_PER_DETECTION = 3


class Yolo(DenseDetector):
    Options = YoloConfig
    STRUCTURE = ("backbone", "head", "head_width")
    anchors: Tensor  # anchors × (width, height), in input pixels
    strides: Tensor  # the grid stride of each anchor

    def __init__(
        self, config: YoloConfig, class_names: Sequence[str], pretrained: bool = False, *, anchors: list[list[float]]
    ) -> None:
        super().__init__(config, class_names)
        strides = assign_anchor_strides(anchors, config.grid_stride)
        self.register_buffer("anchors", torch.tensor(anchors, dtype=torch.float32))
        self.register_buffer("strides", torch.tensor(strides), persistent=False)
        self.backbone = build_backbone(config.backbone, config, pretrained)
        self.head = Head(config, self.backbone, strides, len(class_names))

    @classmethod
    def plan(cls, plan: Plan) -> None:
        if plan.config.grid_stride:
            return
        plan.given.discard("grid_stride")
        box_sizes, labels = compute_object_sizes(plan.training, plan.config)
        plan.choose(
            f"the median object of the smallest class is {measure_smallest_class(box_sizes, labels):.0f} px, "
            "and should span at least 2 grid cells",
            grid_stride=choose_grid_stride(box_sizes, labels),
        )

    @classmethod
    def fit(cls, training: Dataset, config: YoloConfig, source: Detector | None) -> dict[str, Any]:
        """Choose the anchors. Keep those of `source` if its output layers can be reused, since they depend on them."""
        has_same_anchor_options = source and all(
            getattr(source.config, name) == getattr(config, name) for name in ("grid_stride", "anchors")
        )
        if source and has_same_anchor_options and match_classes(training.class_names, source.class_names):
            return source.fitted
        box_sizes, _ = compute_object_sizes(training, config)
        return {"anchors": choose_anchors(config, box_sizes).astype(np.float32).tolist()}

    def forward(self, images: Tensor) -> Tensor:
        """Return the head outputs, batch × slots × (4 box logits, objectness logit, class logits)."""
        return self.head(self.backbone(images, self.head.strides))

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        return compute_yolo_loss(self(batch.images), self._make_grid(batch.images), batch.boxes, batch.labels)

    def predict_candidates(self, images: Tensor) -> Tensor:
        head_outputs = self(images)
        count = min(self.config.max_detections * CANDIDATES_PER_DETECTION, head_outputs.shape[1])
        objectness_logits, slots = head_outputs[..., 4].topk(count)
        slot_outputs = gather_rows(head_outputs, slots)
        class_scores = objectness_logits.sigmoid()[..., None] * slot_outputs[..., 5:].softmax(-1)
        return select_top_candidates(self._make_grid(images).decode_boxes(slot_outputs, slots), class_scores, count)

    def predict_all_boxes(self, images: Tensor) -> Tensor:
        head_outputs = self(images)
        slots = torch.arange(head_outputs.shape[1], device=head_outputs.device)[None]
        boxes = self._make_grid(images).decode_boxes(head_outputs, slots)
        return torch.cat([boxes, head_outputs[..., 4:5].sigmoid() * head_outputs[..., 5:].softmax(-1)], -1)

    def class_rows(self, name: str, weights: Tensor) -> Tensor | None:
        if not name.startswith("head.predictors."):
            return None
        return weights.unflatten(0, (-1, 5 + len(self.class_names))).movedim(1, 0)

    def take_over(self, source: Detector) -> None:
        """Copy the weights of `source`, but keep this model's anchors."""
        super().take_over(source)
        self.anchors.copy_(torch.tensor(self.fitted["anchors"]))

    def _make_grid(self, images: Tensor) -> AnchorGrid:
        if images.ndim == 1:  # with cached features, `images` holds row indices into the cache
            return AnchorGrid(self.anchors, self.strides, *self.config.input_size)
        return AnchorGrid(self.anchors, self.strides, images.shape[3], images.shape[2])
