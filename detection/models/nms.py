"""Candidate selection and non-maximum suppression (NMS) in NumPy, shared by PyTorch and ONNX models."""

from dataclasses import dataclass

import cv2
import numpy as np

from detection.structures.boxes import convert_xyxy_to_xywh, select_top_k
from detection.structures.instances import Instances

MIN_SCORE = 0.002


@dataclass(frozen=True)
class NonMaxSuppression:
    """Per-class NMS."""

    iou_threshold: float
    max_detections: int

    def __call__(self, candidates: Instances, score_threshold: float = 0.0) -> Instances:
        """Return the surviving `candidates` of one image, which must be sorted by descending score.

        Those below `score_threshold` are dropped first, since they cannot suppress a box with a higher score.
        """
        rows = np.flatnonzero((candidates.scores >= max(score_threshold, MIN_SCORE)) & (candidates.area > 0))
        xywh = convert_xyxy_to_xywh(candidates.xyxy[rows])
        scores = candidates.scores[rows]
        labels = candidates.labels[rows]
        keep = np.zeros(len(rows), bool)
        for label in np.unique(labels):
            in_class = np.flatnonzero(labels == label)
            survivors = cv2.dnn.NMSBoxes(xywh[in_class].tolist(), scores[in_class].tolist(), 0, self.iou_threshold)
            keep[in_class[survivors]] = True
        return candidates[rows[keep][: self.max_detections]]


def select_candidates(xyxy: np.ndarray, class_scores: np.ndarray, count: int) -> Instances:
    """Return the `count` best (box, class) pairs of (N, 4) boxes and (N, classes) scores, by descending score."""
    box_indices, labels = np.nonzero(class_scores >= MIN_SCORE)
    scores = class_scores[box_indices, labels]
    best = select_top_k(scores, count)
    return Instances.from_image(xyxy[box_indices[best]], labels[best], scores[best])
