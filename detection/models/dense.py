"""The base class of detectors that score a fixed grid of locations and then apply NMS. Only these can be exported."""

from abc import abstractmethod

import torch
from torch import Tensor

from detection.models.detector import Detector
from detection.models.nms import NonMaxSuppression
from detection.structures.instances import Instances


class DenseDetector(Detector):
    FOLDS = True

    @abstractmethod
    def predict_candidates(self, images: Tensor) -> Tensor:
        """Return (images, K, 6) rows of x1, y1, x2, y2, score and label before NMS, sorted by descending score."""

    @abstractmethod
    def predict_all_boxes(self, images: Tensor) -> Tensor:
        """Return (images, boxes, 4 + classes): xyxy and the class scores. Use only widely supported ONNX operators."""

    def detect_instances(self, images: Tensor, threshold: float | None = None) -> list[Instances]:
        """Return each image's detections after NMS, without those that score below `threshold`.

        Any threshold, even 0, lets a detector skip work that cannot change the result. None gives a constant cost.
        """
        return self.apply_nms(self.predict_candidates(images), threshold)

    def apply_nms(self, candidates: Tensor, threshold: float | None) -> list[Instances]:
        """Convert the result of `predict_candidates` to each image's detections."""
        # NMS over a few hundred boxes is faster on the host, after one copy, than with a GPU's synchronizations.
        nms = NonMaxSuppression(self.config.nms_iou, self.config.max_detections)
        return [nms(Instances.from_detector_output(rows), threshold or 0) for rows in candidates.numpy(force=True)]

    def detect(self, images: Tensor) -> list[Tensor]:
        return [torch.from_numpy(detections.to_detector_output()) for detections in self.detect_instances(images)]
