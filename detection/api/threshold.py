"""The choice of a score threshold that reaches a target recall or precision on validation."""

from os import fspath
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from detection.api import prediction_sources
from detection.api.data import DataPaths, list_data_paths
from detection.api.prediction_sources import ClassMapping
from detection.config import validate_options
from detection.data import Instances
from detection.data.classes import ClassMap, format_class_list
from detection.data.images import ExifMode
from detection.inference.checkpoint_paths import resolve_checkpoint_path
from detection.inference.loading import load
from detection.inference.model import Model
from detection.inference.thresholds import get_class_thresholds
from detection.metrics.operating_points import TargetMetric, ThresholdCriterion
from detection.partitions.partitions import EvaluationSplit, select_evaluation_split
from detection.utils.errors import UserError
from detection.utils.files import write_json
from detection.utils.log import log
from detection.utils.outputs import StrPath, check_outputs

ALL_CLASSES = "all classes"


class _PartitionPredictions(NamedTuple):
    """The ground truth and a model's predictions on one partition, with common labels."""

    ground_truth: Instances
    predictions: Instances
    class_names: tuple[str, ...]
    groups: np.ndarray

    def select_class(self, name: str) -> tuple[Instances, Instances]:
        """Return the ground truth and the predictions of one class, or of ALL_CLASSES."""
        if name is ALL_CLASSES:  # by identity, since a class could have the same name
            return self.ground_truth, self.predictions
        label = self.class_names.index(name)
        return self.ground_truth[self.ground_truth.labels == label], self.predictions[self.predictions.labels == label]


def choose_threshold(
    data: DataPaths,
    checkpoint: StrPath,
    *,
    min_recall: float | None = None,
    min_precision: float | None = None,
    per_class: bool = False,
    iou_threshold: float = 0.5,
    ignore_difficult: bool = False,
    json: StrPath | None = None,
    format: str | None = None,
    exif: ExifMode | None = None,
    map_classes: ClassMap | None = None,
    split: StrPath | None = None,
    device: str = "auto",
) -> dict[str, Any]:
    """Choose the score threshold that reaches a target recall or precision on validation, and evaluate it on test.

    Args:
        data: A dataset directory or an annotation file, or a list of them to merge.
        checkpoint: Any path that `load` accepts.
        min_recall: The fraction of the objects that must be detected with the correct class.
        min_precision: The fraction of the predictions that must be correct. Pass either this or `min_recall`.
        per_class: Choose a threshold for each class. A class that cannot reach the target keeps the model's threshold.
        iou_threshold: The minimum IoU of a true positive.
        ignore_difficult: Ignore VOC's difficult objects.
        json: A file to write the result to. `predict` and `export` accept it as their score threshold.
        format: As for `evaluate`. The same holds for `exif`, `map_classes`, `split` and `device`.

    Returns:
        A dict. `threshold` is a number, or a dict by class name, and `Model.predict` accepts either. `points` has an
        entry for each class, or one for all: `name`, `threshold`, `reached`, `best_possible`, and under `val` and
        `test` the recall and precision with their 95% confidence intervals. `test` needs a test partition.

    Raises:
        UserError: No threshold reaches the target, or the model was trained on validation images.

    Example:
        >>> result = detection.choose_threshold("my-export", "runs/my-export-1", min_recall=0.95)
        >>> detections = detection.load("runs/my-export-1").predict("image.jpg", result["threshold"])
    """
    criterion = _build_criterion({"recall": min_recall, "precision": min_precision}, iou_threshold, ignore_difficult)
    options = validate_options({"map_classes": map_classes, "split": split and fspath(split)}, "threshold")
    model = load(checkpoint, device)
    run = None if model.checkpoint.is_published else model.checkpoint
    classes = ClassMapping.from_data(data, run, format, exif, options["map_classes"])
    classes.validate_user_map(model.class_names)
    dataset = classes.dataset
    check_outputs([*list_data_paths(data), *dataset.inputs, resolve_checkpoint_path(checkpoint)], thresholds=json)
    split_options = prediction_sources.get_split_arguments(run)
    if split:
        split_options["split"] = options["split"]
    val_split = select_evaluation_split(dataset, "val", **split_options)
    partitions = {"val": _predict_partition(Path(checkpoint), model, classes, val_split)}

    mapped_names = classes.map_source_names(model.class_names, model.checkpoint.class_map)
    names = [name for name in dataset.class_names if name in mapped_names] if per_class else [ALL_CLASSES]
    choices = {name: criterion.choose_threshold(*partitions["val"].select_class(name)) for name in names}
    thresholds = {name: choice.threshold for name, choice in choices.items() if choice.threshold is not None}
    target = f"{criterion.metric} of {criterion.min_value:.1%} on validation"
    if not thresholds:
        scope = " for any class" if per_class else ""
        max_value = max(choice.max_value or 0 for choice in choices.values())
        raise UserError(
            f"No threshold gives a {target}{scope}. The maximum is {max_value:.1%}. "
            f"Lower --min-{criterion.metric}, or train the model longer."
        )
    failed_names = [name for name in names if name not in thresholds]
    if failed_names:
        log.warning(
            f"These classes cannot reach a {target} and keep the model's threshold: {format_class_list(failed_names)}"
        )
    if len(val_split.partitions.get("test", ())):
        test_split = select_evaluation_split(dataset, "test", **split_options)
        partitions["test"] = _predict_partition(Path(checkpoint), model, classes, test_split)

    model_thresholds = get_class_thresholds(model.threshold, model.class_names).tolist()
    points = []
    for name, choice in choices.items():
        is_reached = name in thresholds
        threshold = thresholds[name] if is_reached else model_thresholds[mapped_names.index(name)]
        point = {"name": name, "threshold": threshold, "reached": is_reached, "best_possible": choice.max_value}
        for partition_name, partition in partitions.items():
            point[partition_name] = criterion.compute_metrics(
                threshold, *partition.select_class(name), partition.groups
            )
        points.append(point)
    if not per_class:
        thresholds = dict.fromkeys(dataset.class_names, thresholds[ALL_CLASSES])
    class_thresholds = {
        name: thresholds.get(mapped_name, default)
        for name, mapped_name, default in zip(model.class_names, mapped_names, model_thresholds, strict=True)
    }
    # The kept classes of a --keep-classes model belong to another network, whose scores are not comparable.
    has_class_thresholds = per_class or isinstance(model.threshold, dict)
    result = {
        "threshold": class_thresholds if has_class_thresholds else choices[ALL_CLASSES].threshold,
        "wanted": criterion.to_dict(),
        "points": points,
    }
    if json:
        write_json(Path(json), result)
    return result


def _build_criterion(
    min_values: dict[TargetMetric, float | None], iou_threshold: float, ignore_difficult: bool
) -> ThresholdCriterion:
    targets = [(metric, min_value) for metric, min_value in min_values.items() if min_value is not None]
    if len(targets) != 1:
        raise UserError("Pass either --min-recall or --min-precision, but not both.")
    metric, min_value = targets[0]
    for flag, value in ((f"--min-{metric}", min_value), ("--iou-threshold", iou_threshold)):
        if not 0 < value <= 1:
            raise UserError(f"{flag} must be above 0 and at most 1, not {value}. For 95%, pass 0.95.")
    return ThresholdCriterion(metric, min_value, iou_threshold, ignore_difficult)


def _predict_partition(
    path: Path, model: Model, classes: ClassMapping, split: EvaluationSplit
) -> _PartitionPredictions:
    """Run the model on a partition. Training images in it are an error for val, and a warning for test."""
    leaked_count = int(model.checkpoint.training_image_hashes.match_images(split.dataset).sum())
    if leaked_count:
        reason = f"{path} was trained on {leaked_count:,} of the {len(split.dataset):,} {split.name} images"
        if split.name == "val":
            raise UserError(f"{reason}, which would bias the threshold. Pass a dataset or a --split without them.")
        log.warning(f"{reason}, so the {split.name} metrics are optimistic.")
    source = prediction_sources.predict_with_model(path, model, classes, split)
    dataset, predictions = prediction_sources.align_classes(split.dataset, {str(path): source})
    return _PartitionPredictions(dataset.boxes, predictions[str(path)], dataset.class_names, split.groups)
