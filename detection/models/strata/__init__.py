"""The default detector. It is anchor-free: each point of a feature pyramid predicts its distances to a box's sides."""

import copy
import re
from collections.abc import Sequence
from functools import partial
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from detection.config.detectors import StrataConfig
from detection.data import Dataset
from detection.models.backbones import build_backbone
from detection.models.dense import DenseDetector
from detection.models.detector import Batch, Detector, ParameterGroup
from detection.models.nms import MIN_SCORE
from detection.models.ops import gather_rows, select_top_candidates
from detection.models.strata.loss import compute_strata_loss
from detection.models.strata.mask_head import MaskHead
from detection.models.strata.network import FeaturePyramid, Head, compute_level_widths
from detection.models.strata.obb_head import OrientedBoxHead
from detection.models.strata.points import BOX_LOGIT_COUNT, decode_boxes, make_grid_points, make_initial_box_logits
from detection.models.strata.refiner import Refiner
from detection.models.strata.vit_adapter import VitBackbone
from detection.models.vit import compute_layer_lr_scales
from detection.structures.instances import Instances

CANDIDATES_PER_DETECTION = 4
PROPOSALS_PER_DETECTION = 3  # an object has a score peak on several pyramid levels
MIN_PROPOSALS = 30
MAX_PROPOSALS_PER_CHUNK = 16 * 300  # over the images of one forward pass; refining one takes about 70 kB
DETAIL_STRIDE = 4
LEVEL_MODULE_LISTS = ("pyramid.narrow", "pyramid.down", "pyramid.fuse", "pyramid.up", "heads")  # from fine to coarse
NON_PEAK_FACTOR = 0.2  # scales the proposal priority of a point that has a higher-scoring neighbor
SHAPE_HEADS = {"obb": OrientedBoxHead, "mask": MaskHead}


class Strata(DenseDetector):
    """A backbone, a feature pyramid with one head per level, and a second stage that refines the best boxes."""

    Options = StrataConfig
    STRUCTURE = ("backbone", "neck_width", "finest_stride", "vit_adapter")

    def __init__(self, config: StrataConfig, class_names: Sequence[str], pretrained: bool = False) -> None:
        super().__init__(config, class_names)
        self.strides = tuple(stride for stride in (4, 8, 16, 32) if stride >= config.finest_stride)
        self.backbone = build_backbone(config.backbone, config, pretrained)
        if config.vit_adapter:
            self.backbone = VitBackbone(self.backbone)
        widths = compute_level_widths(config.neck_width, self.strides)
        backbone_channels = [self.backbone.get_channel_count(stride) for stride in self.strides]
        has_batch_norm = any(isinstance(layer, nn.BatchNorm2d) for layer in self.backbone.modules())
        self.pyramid = FeaturePyramid(backbone_channels, widths, normalize_inputs=not has_batch_norm)
        self.heads = nn.ModuleList(
            Head(
                width,
                box_width=min(width, config.neck_width),
                initial_box_logits=make_initial_box_logits(),
                class_count=len(class_names),
                class_kernel_size=3 if stride > 8 else 1,
            )
            for width, stride in zip(widths, self.strides, strict=True)
        )
        refiner_channels = (widths[0], self.backbone.get_channel_count(DETAIL_STRIDE))
        self.refiner = Refiner(refiner_channels, (self.strides[0], DETAIL_STRIDE), config.neck_width // 2)
        head_class = SHAPE_HEADS.get(config.task)
        self.shape_head = (
            head_class(refiner_channels, self.refiner.strides, config.neck_width // 2) if head_class else None
        )

    @classmethod
    def fit(cls, training: Dataset, config: StrataConfig, source: Detector | None) -> dict[str, Any]:
        """Return no arguments. Those of a --keep-classes `source` describe its networks, and are not inherited."""
        return {}

    def forward(self, images: Tensor) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        """Return the fp32 head outputs, batch × points × (box logits, class logits), and the refiner's feature maps."""
        detail_features, *feature_maps = self.extract_features(images)
        feature_maps = self.pyramid(feature_maps)
        head_outputs = torch.cat([head(features) for head, features in zip(self.heads, feature_maps, strict=True)], 1)
        return head_outputs.float(), (feature_maps[0], detail_features)

    def extract_features(self, images: Tensor) -> list[Tensor]:
        """Return the backbone's feature maps: one for the refiner, and then one per pyramid level."""
        return self.backbone(images, (DETAIL_STRIDE, *self.strides))

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        head_outputs, feature_maps = self(batch.images)
        losses = compute_strata_loss(head_outputs, batch, self.strides, partial(self.refiner, feature_maps))
        return losses if self.shape_head is None else losses | self.shape_head.compute_loss(feature_maps, batch)

    def detect_instances(self, images: Tensor, threshold: float | None = None) -> list[Instances]:
        detections = []
        for chunk in self._split_images(images):
            outputs, feature_maps = self.predict_boxes_and_features(chunk, threshold)
            candidates = self._select_candidates(outputs)
            if self.shape_head is None:
                detections += self.apply_nms(candidates, threshold)
            else:
                detections += self.shape_head.detect(feature_maps, candidates, self.config, threshold or 0)
        return detections

    def predict_candidates(self, images: Tensor, threshold: float | None = None) -> Tensor:
        """With a `threshold`, the rows that score below it may be missing or replaced by padding."""
        outputs = [self.predict_boxes_and_features(chunk, threshold)[0] for chunk in self._split_images(images)]
        return self._select_candidates(pad_sequence([boxes for chunk in outputs for boxes in chunk], batch_first=True))

    def predict_all_boxes(self, images: Tensor) -> Tensor:
        """Return the refined proposals. A score is the square root of the class probability times the predicted IoU."""
        return self.predict_boxes_and_features(images)[0]

    def predict_boxes_and_features(
        self, images: Tensor, threshold: float | None = None
    ) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        """Return the result of `predict_all_boxes`, and the feature maps that `shape_head` reads.

        A `threshold` skips proposals that cannot reach that score. The shapes then vary, so an export passes none.
        """
        head_outputs, feature_maps = self(images)
        height, width = images.shape[2:]
        point_scores = head_outputs[..., BOX_LOGIT_COUNT:].amax(-1).sigmoid()
        point_indices = self._select_proposals(point_scores, width, height)
        if threshold is not None:
            point_indices = _drop_weak_proposals(point_indices, point_scores, max(MIN_SCORE, threshold**2))
        proposal_outputs = gather_rows(head_outputs, point_indices)
        box_logits, class_logits = proposal_outputs.split([BOX_LOGIT_COUNT, len(self.class_names)], -1)
        points = F.embedding(point_indices, make_grid_points(width, height, self.strides, images.device))
        boxes = decode_boxes(box_logits, points)
        batch_indices = torch.arange(images.shape[0], device=images.device)[:, None].expand_as(point_indices)
        boxes, iou_logits = self.refiner(feature_maps, boxes.flatten(0, 1), batch_indices.flatten())
        class_probabilities = class_logits.flatten(0, 1).sigmoid()
        scores = class_probabilities.sqrt() * iou_logits.sigmoid() * (class_probabilities >= MIN_SCORE)
        return torch.cat([boxes, scores], 1).unflatten(0, point_indices.shape), feature_maps

    def pretrained_part(self) -> nn.Module:
        """Return the backbone without a ViT's adapter."""
        return self.backbone.body if self.config.vit_adapter else self.backbone

    def get_parameter_groups(self) -> list[ParameterGroup]:
        """Give the shape head a group. With --vit-adapter, split the pretrained group by layer for --layer-decay."""
        backbone_group, main_group, _ = super().get_parameter_groups()
        shape_parameters = list(self.shape_head.parameters()) if self.shape_head else []
        excluded = set(shape_parameters)
        other_groups = [
            ParameterGroup([parameter for parameter in main_group.parameters if parameter not in excluded]),
            ParameterGroup(shape_parameters, self.config.shape_lr_scale),
        ]
        if not (self.config.vit_adapter and backbone_group.is_pretrained):
            return [backbone_group, *other_groups]
        lr_scales = compute_layer_lr_scales(self.backbone.body.model, self.config.layer_decay)
        layer_groups: dict[float, ParameterGroup] = {}
        for parameter in backbone_group.parameters:
            lr_scale = backbone_group.lr_scale * lr_scales.get(parameter, 1.0)
            group = layer_groups.setdefault(lr_scale, ParameterGroup([], lr_scale, is_pretrained=True))
            group.parameters.append(parameter)
        return [*layer_groups.values(), *other_groups]

    def take_over(self, source: Detector) -> None:
        """Copy the weights of `source`, whose pyramid may lack the level of stride 4."""
        if source.config.finest_stride > self.config.finest_stride:
            source = copy.deepcopy(source)
            for name in LEVEL_MODULE_LISTS:
                cast(nn.ModuleList, source.get_submodule(name)).insert(0, nn.Identity())
            # The new level adds nothing to the trained ones at first.
            nn.init.zeros_(self.get_parameter("pyramid.up.0.1.weight"))
        super().take_over(source)

    def class_rows(self, name: str, weights: Tensor) -> Tensor | None:
        return weights if re.match(r"heads\.\d\.classes\.", name) else None

    def _split_images(self, images: Tensor) -> Sequence[Tensor]:
        height, width = images.shape[2:]
        return images.split(max(1, MAX_PROPOSALS_PER_CHUNK // self._count_proposals(width, height)))

    def _select_candidates(self, outputs: Tensor) -> Tensor:
        count = min(self.config.max_detections * CANDIDATES_PER_DETECTION, outputs.shape[1] * len(self.class_names))
        return select_top_candidates(outputs[..., :4], outputs[..., 4:], count)

    def _select_proposals(self, scores: Tensor, width: int, height: int) -> Tensor:
        """Return the indices of the points to refine, batch × proposals, from `scores` of batch × points.

        Local maxima are preferred, so that in a crowd the highest-scoring objects do not take all proposals.
        """
        grid_sizes = [(height // stride, width // stride) for stride in self.strides]
        level_scores = scores.split([rows * columns for rows, columns in grid_sizes], 1)
        local_maxima = [
            _apply_max_pool(level.view(-1, 1, *grid_size)).flatten(1)
            for level, grid_size in zip(level_scores, grid_sizes, strict=True)
        ]
        priorities = torch.where(scores >= torch.cat(local_maxima, 1), scores, NON_PEAK_FACTOR * scores)
        return priorities.topk(self._count_proposals(width, height))[1]

    def _count_proposals(self, width: int, height: int) -> int:
        """Return the number of proposals per image of this input size."""
        point_count = sum((height // stride) * (width // stride) for stride in self.strides)
        max_peak_count = point_count // 4
        max_detections = self.config.max_detections
        peak_count = min(PROPOSALS_PER_DETECTION * max_detections, max_peak_count)
        return min(max(peak_count, max_detections, MIN_PROPOSALS), point_count)


def _drop_weak_proposals(point_indices: Tensor, point_scores: Tensor, min_score: float) -> Tensor:
    """Keep each image's best proposals: as many as any image has at or above `min_score`, and at least one."""
    scores = point_scores.gather(1, point_indices)
    count = max(1, int((scores >= min_score).sum(1).max()))
    return point_indices.gather(1, scores.topk(count)[1])


def _apply_max_pool(grid: Tensor) -> Tensor:
    """Return the maximum of each 3 × 3 neighborhood. OpenCV 5 cannot run an fp32 MaxPool node in an int8 model."""
    padded = F.pad(grid, (1, 1, 1, 1))
    vertical_maxima = padded[:, :, :-2].maximum(padded[:, :, 1:-1]).maximum(padded[:, :, 2:])
    return vertical_maxima[..., :-2].maximum(vertical_maxima[..., 1:-1]).maximum(vertical_maxima[..., 2:])
