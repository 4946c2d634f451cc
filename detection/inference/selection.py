"""Selecting a prediction's detections by class and score, and suppressing duplicates across classes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from numbers import Integral

import cv2
import numpy as np

from detection.models.shapes import find_polygon_survivors
from detection.structures.boxes import select_top_k
from detection.structures.instances import Instances
from detection.utils.errors import UserError, suggest_closest

type ClassesInput = str | int | Iterable[str | int]
MAX_LISTED_CLASSES = 20


@dataclass(frozen=True)
class DetectionSelector:
    """Keeps the detections of the selected classes whose score reaches their class's entry in `min_scores`."""

    thresholds: np.ndarray  # indexed by label
    min_scores: np.ndarray  # `thresholds`, or lower values for a tracker
    is_selected_class: np.ndarray
    agnostic_iou: float | None = None  # the IoU threshold of class-agnostic NMS, or None for no such NMS

    @property
    def min_score(self) -> float:
        return float(self.min_scores[self.is_selected_class].min())

    def __call__(self, detections: Instances) -> Instances:
        labels = detections.labels
        detections = detections[self.is_selected_class[labels] & (detections.scores >= self.min_scores[labels])]
        if self.agnostic_iou is None:
            return detections
        # A box that reaches its class's threshold outranks all boxes that do not.
        priorities = 1 + detections.scores + (detections.scores >= self.thresholds[detections.labels])
        if detections.polygons is not None:
            order = select_top_k(priorities)
            return detections[
                np.sort(order[find_polygon_survivors(detections[order], self.agnostic_iou, is_agnostic=True)])
            ]
        survivors = cv2.dnn.NMSBoxes(detections.xywh.tolist(), priorities.tolist(), 0, self.agnostic_iou)
        return detections[np.sort(np.asarray(survivors, np.int64))]


def resolve_classes(classes: ClassesInput | None, class_names: Sequence[str]) -> np.ndarray:
    """Return a mask, indexed by label, of the classes that `classes` gives by name or by label. None selects all."""
    if classes is None:
        return np.ones(len(class_names), bool)
    is_selected = np.zeros(len(class_names), bool)
    for value in classes if isinstance(classes, Iterable) and not isinstance(classes, str) else [classes]:
        if isinstance(value, Integral) and 0 <= int(value) < len(class_names):
            is_selected[int(value)] = True
        elif value in class_names:
            is_selected[class_names.index(value)] = True
        else:
            listed_names = ", ".join(class_names[:MAX_LISTED_CLASSES])
            if len(class_names) > MAX_LISTED_CLASSES:
                listed_names += " and others, which `stratadet info` lists"
            raise UserError(
                f"classes includes {value!r}, which is not a class of the model."
                f"{suggest_closest(str(value), class_names)} Its classes are {listed_names}."
            )
    if not is_selected.any():
        raise UserError(f"classes is {classes!r}, which selects no class. Pass class names, or None for all.")
    return is_selected
