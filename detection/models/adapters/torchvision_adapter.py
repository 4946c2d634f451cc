"""An adapter for torchvision's detectors, from uint8 images, padded targets and labels that start at 0."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.models import get_model, get_model_weights

from detection.config.detectors import TorchvisionConfig
from detection.data.download import set_network_timeout
from detection.models.backbones import build_backbone
from detection.models.detector import Batch, Detector
from detection.models.nms import MIN_SCORE
from detection.utils.errors import UserError

RESNET = "resnet50.a1_in1k"
MOBILENET = "mobilenetv3_large_100.ra_in1k"
CLASS_DEPENDENT_KEY = re.compile(r"box_predictor|classification_head\.(cls_logits|module_list\.\d\.1\.)")


class TorchvisionDetector(Detector):
    Options = TorchvisionConfig
    FOLDS = True

    def __init__(self, config: TorchvisionConfig, class_names: Sequence[str], pretrained: bool = False) -> None:
        super().__init__(config, class_names)
        self.is_ssd = config.arch.startswith("ssd")
        if self.is_ssd and config.frozen_stride and not config.pretrained:
            raise UserError(
                f"--arch {config.arch} has no ImageNet weights for its last backbone stage, so the backbone cannot be "
                "frozen. Pass --pretrained to start from COCO weights."
            )
        options: dict[str, Any] = {
            "score_thresh": MIN_SCORE,
            "nms_thresh": config.nms_iou,
            "detections_per_img": config.max_detections,
        }
        if config.arch.startswith("fasterrcnn"):
            options = {f"box_{name}": value for name, value in options.items()}
        if not self.is_ssd:  # SSDLite always resizes to 320
            options |= {"min_size": min(config.input_size), "max_size": config.img_size}
        # No weights are requested here, since torchvision's layers depend on that choice. Its class 0 is background.
        self.model: Any = get_model(config.arch, weights_backbone=None, num_classes=1 + len(class_names), **options)
        if pretrained and config.pretrained:
            self._load_coco_weights()
        elif pretrained:
            self._load_imagenet_weights()

    def forward(self, images: Tensor) -> Tensor:
        """Return the flattened backbone features, by which `fuse_conv_bn` verifies its result."""
        return torch.cat([features.flatten(1) for features in self.model.backbone(images / 255).values()], 1)

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        targets = [
            {"boxes": xyxy[labels >= 0], "labels": labels[labels >= 0] + 1}
            for xyxy, labels in zip(batch.boxes, batch.labels, strict=True)
        ]
        loss_dict = self.model(list(batch.images / 255), targets)
        return {name.removeprefix("loss_"): value for name, value in loss_dict.items()}

    def detect(self, images: Tensor) -> list[Tensor]:
        with torch.autocast(images.device.type, enabled=False):  # half precision would round boxes to whole pixels
            results = self.model(list(images / 255))
        detections = []
        for result in results:
            labels = result["labels"].cpu() - 1
            detections.append(torch.column_stack([result["boxes"].cpu(), result["scores"].cpu(), labels])[labels >= 0])
        return detections

    def pretrained_part(self) -> nn.Module:
        return self.model.backbone.features if self.is_ssd else self.model.backbone.body

    def class_rows(self, name: str, weights: Tensor) -> Tensor | None:
        """Rows are ordered anchors × classes, or classes × coordinates in Faster R-CNN. The background is first."""
        if not CLASS_DEPENDENT_KEY.search(name):
            return None
        output_count = 1 + len(self.class_names)
        anchor_count = 1 if "box_predictor" in name else len(weights) // output_count
        return weights.unflatten(0, (anchor_count, output_count, -1)).movedim(1, 0)

    def _load_imagenet_weights(self) -> None:
        """Copy timm's backbone, which has the same tensors in the same order up to SSDLite's narrower last stage."""
        source = build_backbone(MOBILENET if self.is_ssd else RESNET, self.config, pretrained=True)
        target_state = self.pretrained_part().state_dict()
        for target_tensor, source_tensor in zip(target_state.values(), source.body.state_dict().values(), strict=True):
            if target_tensor.shape != source_tensor.shape:
                break
            target_tensor.copy_(source_tensor)

    def _load_coco_weights(self) -> None:
        """Load torchvision's COCO weights. A class that COCO has under the same name keeps its trained outputs."""
        published_weights = get_model_weights(self.config.arch)["DEFAULT"]
        try:
            with set_network_timeout():
                state = published_weights.get_state_dict(check_hash=True, map_location="cpu", weights_only=True)
        except (OSError, RuntimeError) as error:
            raise UserError(
                f"Could not download the COCO weights of {self.config.arch} ({error}). "
                f"Save {published_weights.url} in {torch.hub.get_dir()}/checkpoints, or remove --pretrained."
            ) from error
        source = TorchvisionDetector(self.config, published_weights.meta["categories"][1:])
        source.model.load_state_dict(state)  # only this translates the legacy key names of some published files
        self.take_over(source)
