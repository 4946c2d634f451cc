"""--keep-classes: the model has the dataset's classes, followed by the other classes of the --init model.

A label therefore means the same class in the dataset and in the model. `MultiNetworkDetector` is the model.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from detection.config import Config
from detection.data import Dataset
from detection.data.classes import format_class_list, match_classes
from detection.data.dataset import SourceId, generate_unused_ids
from detection.inference.checkpoint import Checkpoint
from detection.inference.predictor import DatasetPredictions
from detection.inference.thresholds import get_class_thresholds
from detection.models.detector import Detector
from detection.models.planning import Plan
from detection.models.strata.multi_network import list_networks, select_source_network
from detection.utils.log import log


def list_model_classes(
    training: Dataset, config: Config, init_checkpoint: Checkpoint | None
) -> tuple[tuple[str, ...], tuple[SourceId, ...]]:
    """Return the names and the ids of the model's classes. A kept class keeps its id, unless the dataset uses it."""
    if not (config.keep_classes and init_checkpoint):
        return training.class_names, training.class_ids
    shared_labels = set(match_classes(training.class_names, init_checkpoint.class_names).values())
    unused_ids = generate_unused_ids([*training.class_ids, *init_checkpoint.class_ids])
    names = list(training.class_names)
    ids = list(training.class_ids)
    for label, (name, class_id) in enumerate(zip(init_checkpoint.class_names, init_checkpoint.class_ids, strict=True)):
        if label not in shared_labels:
            names.append(name)
            ids.append(next(unused_ids) if class_id in training.class_ids else class_id)
    return tuple(names), tuple(ids)


def plan_kept_classes(plan: Plan, init_config: Config) -> None:
    """Revise the choices that were made for the dataset alone, and would harm the kept classes."""
    if plan.config.max_detections < init_config.max_detections:
        plan.choose("the kept classes need the limit of the --init model", max_detections=init_config.max_detections)


def warn_about_unlabeled_classes(training: Dataset, init_class_names: Sequence[str]) -> None:
    """Warn about kept classes that the dataset lists but has no objects of, since validation still scores them."""
    is_unlabeled = _find_unlabeled_classes(training, len(training.class_names))
    shared_labels = match_classes(training.class_names, init_class_names)
    names = [training.class_names[label] for label in shared_labels if is_unlabeled[label]]
    if names:
        log.warning(
            f"The dataset lists {format_class_list(names)}, but has no training objects of them, so they are kept. "
            "If its validation images do not label them either, their detections count as errors and raise the score "
            "threshold. Remove them from the dataset's classes, or pass --map-classes NAME= for each."
        )


def fit_kept_networks(training: Dataset, class_names: Sequence[str], init_model: Detector) -> dict[str, Any]:
    """Return the arguments of a MultiNetworkDetector with `class_names`, or {} if no class is kept."""
    is_unlabeled = _find_unlabeled_classes(training, len(class_names))
    init_labels = match_classes(training.class_names, init_model.class_names)
    label_by_name = {name: label for label, name in enumerate(class_names)}
    label_by_name |= {init_model.class_names[init_label]: label for label, init_label in init_labels.items()}
    network_labels = []
    for network in list_networks(init_model):
        labels = [label_by_name[name] for name in network.class_names if is_unlabeled[label_by_name[name]]]
        if labels:
            network_labels.append(labels)
    trained_labels = sorted(set(range(len(class_names))).difference(*network_labels))
    return {"network_labels": [trained_labels, *network_labels]} if network_labels else {}


def get_kept_thresholds(model: Detector, init_checkpoint: Checkpoint | None) -> dict[str, float]:
    """Return the --init model's score threshold for each kept class, since the run tunes only its own network's."""
    if init_checkpoint is None:
        return {}
    thresholds = get_class_thresholds(init_checkpoint.prediction_threshold, init_checkpoint.class_names).tolist()
    init_labels = match_classes(model.class_names, init_checkpoint.class_names)
    kept_names = [name for network in list_networks(model)[1:] for name in network.class_names]
    return {name: thresholds[init_labels[model.class_names.index(name)]] for name in kept_names}


def warn_about_reinitialized_classes(model: Detector, init_model: Detector) -> None:
    """Warn about the trained classes that `init_model` detects, but not with the network that training starts from."""
    class_names = list_networks(model)[0].class_names
    transferred_labels = match_classes(class_names, select_source_network(init_model, class_names).class_names)
    shared_labels = match_classes(class_names, init_model.class_names)
    names = [class_names[label] for label in shared_labels if label not in transferred_labels]
    if names:
        log.warning(
            f"{model.config.init} has several networks, and training starts from the one with the most of the "
            f"dataset's classes. These classes are in another one, so they start untrained: {format_class_list(names)}"
        )


def select_validation_model(model: Detector, dataset: Dataset) -> Detector:
    """Return the trained network alone if it has all the classes of `dataset`, since the others would only add time."""
    trained_network = list_networks(model)[0]
    return trained_network if len(trained_network.class_names) == len(dataset.class_names) else model


def drop_kept_classes(predictions: DatasetPredictions, dataset: Dataset) -> DatasetPredictions:
    """Remove the predictions of classes that `dataset` has no labels for, since they are not false positives."""
    boxes = predictions.boxes
    return predictions._replace(boxes=boxes[boxes.labels < len(dataset.class_names)])


def _find_unlabeled_classes(training: Dataset, class_count: int) -> np.ndarray:
    """Return, for each of `class_count` labels, whether `training` has no objects with it."""
    return np.bincount(training.get_objects().labels, minlength=class_count) == 0
