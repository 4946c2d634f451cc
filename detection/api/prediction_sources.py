"""Predictions to evaluate, from files or models: their class mapping, and the score threshold of each source."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from detection.api.data import DataPaths, open_dataset
from detection.config.options import TaskName
from detection.config.recipes import format_flag
from detection.data import Dataset, Instances
from detection.data.classes import (
    ClassIndex,
    align_class_spellings,
    describe_shared_classes,
    format_class_list,
    map_class_names,
    remap_classes,
    rename_box_classes,
    validate_class_map,
)
from detection.data.dataset import generate_unused_ids
from detection.data.images import ExifMode
from detection.data.predictions import PredictionFormat
from detection.data.predictions.format_detection import read_predictions
from detection.inference.provenance import Provenance
from detection.inference.thresholds import get_class_thresholds
from detection.metrics.matching import match_predictions
from detection.metrics.rates import compute_error_curve
from detection.partitions.fingerprint import TrainingImageHashes
from detection.partitions.partitions import EvaluationSplit
from detection.structures.overlaps import get_similarity
from detection.utils import distributed
from detection.utils.errors import UserError, suggest_closest
from detection.utils.log import log

if TYPE_CHECKING:
    from detection.inference.model import Model


class ScoreThreshold(NamedTuple):
    value: float | None  # None selects the best threshold for the evaluated images
    tuned_on: str | None = None  # a partition name


class PredictionSource(NamedTuple):
    """The predictions of one model or file on the evaluated images."""

    predictions: Instances
    class_names: tuple[str, ...]
    default_threshold: ScoreThreshold  # used if no other source is compared with it
    validation_threshold: float | None  # the best threshold on the validation images, if it is known
    leaked_image_count: int = 0  # evaluated images that the model was trained on
    unreadable_image_count: int = 0
    original_class_names: tuple[str, ...] = ()  # before --map-classes
    ignored_class_names: Sequence[str] = ()  # not in the dataset, of a published or --keep-classes model


class ClassMapping:
    """A dataset with two class maps applied: the --map-classes of the training run, and then the user's."""

    def __init__(self, original_dataset: Dataset, run_map: Sequence[str], user_map: Sequence[str]) -> None:
        self.original_dataset = original_dataset
        self.run_map = tuple(run_map)
        self.user_map = _get_pending_mappings(user_map, run_map)
        self.dataset = remap_classes(original_dataset, self.run_map, self.user_map)
        for class_map in (self.run_map, self.user_map):
            if class_map:
                log.info(f"Applying {format_flag('map_classes', class_map)}")

    @classmethod
    def from_data(
        cls,
        data: DataPaths,
        run: Provenance | None,
        format: str | None,
        exif: ExifMode | None = None,
        user_map: Sequence[str] = (),
        task: TaskName | None = None,
    ) -> Self:
        """Open the dataset with the EXIF mode, the class map and by default the task that `run` was trained with."""
        if run and not exif:
            exif = run.config.exif
        task = task or (run.config.task if run else "box")
        dataset = distributed.run_on_main_process(lambda: open_dataset(data, format=format, exif=exif, task=task))
        return cls(dataset, run.class_map if run else (), user_map)

    def validate_user_map(self, *source_class_names: Sequence[str]) -> None:
        """Raise UserError if the user's map names a class that neither the dataset nor any source has."""
        dataset_names = map_class_names(self.original_dataset.class_names, self.run_map)
        validate_class_map(self.user_map, dataset_names, *source_class_names)

    def map_source_names(self, names: Sequence[str], applied_map: Sequence[str] = ()) -> list[str]:
        """Return a source's class names as the dataset spells them, with "" for a dropped class.

        `applied_map` is the class map that the source's own training run has already applied.
        """
        # Mapped together with the dataset's names, so that two classes of the dataset are never treated as synonyms.
        dataset_names = self.original_dataset.class_names
        all_names = [*dataset_names, *align_class_spellings(dataset_names, names)]
        pending_maps = [_get_pending_mappings(class_map, applied_map) for class_map in (self.run_map, self.user_map)]
        mapped_names = map_class_names(all_names, *pending_maps)
        return align_class_spellings(self.dataset.class_names, mapped_names[len(dataset_names) :])


def _get_pending_mappings(class_map: Sequence[str], applied_map: Sequence[str]) -> tuple[str, ...]:
    """Remove `applied_map` from a `class_map` that repeats all of it, so that it is not applied twice."""
    if set(applied_map) <= set(class_map):
        return tuple(mapping for mapping in class_map if mapping not in applied_map)
    return tuple(class_map)


def get_split_arguments(run: Provenance | None) -> dict[str, Any]:
    """Return the keyword arguments with which `select_evaluation_split` uses the split of `run`."""
    return {"split": run.split, "seen": TrainingImageHashes(run.trained_on)} if run else {}


def read_prediction_source(
    path: Path, classes: ClassMapping, split: EvaluationSplit, prediction_format: PredictionFormat, is_compared: bool
) -> PredictionSource:
    """Read a predictions file. If `is_compared`, also tune a threshold on its validation predictions, if it has any."""
    dataset = classes.dataset
    all_predictions, original_names = read_predictions(
        path, classes.original_dataset, split.image_indices, prediction_format
    )
    # The list starts with the dataset's classes, including those that the file never predicts.
    used_labels = set(all_predictions.labels.tolist())
    used_names = [name if label in used_labels else "" for label, name in enumerate(original_names)]
    mapped_names = classes.map_source_names(used_names)
    if any(mapped and mapped != original for mapped, original in zip(mapped_names, used_names, strict=True)):
        log.info(f"{path} has {describe_shared_classes(dataset.class_names, used_names, mapped_names)}.")
    all_predictions, class_names = rename_box_classes(all_predictions, mapped_names, dataset.class_names)

    predictions = all_predictions.select_images(split.image_indices)
    outside_count = len(all_predictions) - len(predictions)
    if outside_count and not len(predictions):
        raise UserError(
            f"{path} has no predictions for the partition {split.name}. Pass --partition with the one that it covers."
        )
    if outside_count:
        log.info(
            f"{path}: {outside_count:,} predictions are for images outside the partition {split.name}, and are "
            "ignored. See --partition."
        )
    empty_image_count = np.count_nonzero(predictions.counts_per_image == 0)
    if empty_image_count:
        log.info(
            f"{path}: {empty_image_count:,} of the {predictions.image_count:,} images have no predictions. "
            "Their objects count as false negatives."
        )

    validation_threshold = None
    val_indices = split.partitions.get("val", np.zeros(0, int))
    if is_compared and len(val_indices):
        val_predictions = all_predictions.select_images(val_indices)
        # The file covers validation only if it does so at least half as densely as the evaluated partition.
        if 2 * np.mean(val_predictions.counts_per_image > 0) > np.mean(predictions.counts_per_image > 0):
            validation = dataset.select_images(val_indices)
            val_objects = validation.encode_masks(validation.boxes)
            val_predictions = validation.encode_masks(val_predictions)
            matching = match_predictions(val_objects, val_predictions, 0.5, similarity=get_similarity(val_objects))
            validation_threshold = compute_error_curve(val_objects, val_predictions, matching).find_best_threshold()
    return PredictionSource(
        predictions,
        class_names,
        default_threshold=ScoreThreshold(float(predictions.scores.min(initial=0))),
        validation_threshold=validation_threshold,
        original_class_names=original_names,
    )


def predict_with_model(path: Path, model: Model, classes: ClassMapping, split: EvaluationSplit) -> PredictionSource:
    """Run `model` on the evaluated images. `path` names it in messages."""
    dataset = classes.dataset
    checkpoint = model.checkpoint
    mapped_names = classes.map_source_names(model.class_names, checkpoint.class_map)
    model_classes = ClassIndex(mapped_names)
    missing_names = [name for name in dataset.class_names if model_classes.find(name) is None]
    if len(missing_names) == len(dataset.class_names):
        raise UserError(
            f"The classes of {path} ({', '.join(model.class_names[:5])}) share no name with those of {dataset.root} "
            f"({', '.join(dataset.class_names[:5])}). Pass --map-classes OLD=NEW to match them."
        )
    log.info(f"{path} has {describe_shared_classes(dataset.class_names, model.class_names, mapped_names)}.")
    if missing_names:
        log.info(f"Dataset classes that {path} lacks: {format_class_list(missing_names)}")
    ignored_names = []
    if checkpoint.is_published or checkpoint.keeps_classes:
        ignored_names = [name for name in dict.fromkeys(mapped_names) if name and name not in dataset.class_names]
    if ignored_names:
        log.info(f"Classes of {path} that are not in the dataset and are ignored: {format_class_list(ignored_names)}")
    if checkpoint.saw_coco:
        coco_count = TrainingImageHashes([], coco=True).match_images(split.dataset).sum()
        if coco_count:
            log.warning(f"{path} was trained on COCO, whose training set has {coco_count:,} of the evaluated images.")
    log.info(f"Hardware: {model.hardware}")

    predictions, unreadable_images = model.predict_dataset(split.dataset)
    task = dataset.boxes.task
    if checkpoint.config.task != task:
        log.info(f"{path} was trained with --task {checkpoint.config.task}, so --task {task} scores its plain boxes.")
    predictions = predictions.convert_task(task)
    evaluated_names = ["" if name in ignored_names else name for name in mapped_names]
    predictions, class_names = rename_box_classes(predictions, evaluated_names)
    # Evaluation has one threshold. That of a --keep-classes model's older network suits a dataset of only its classes.
    class_thresholds = get_class_thresholds(model.threshold, model.class_names).tolist()
    thresholds = {threshold for threshold, name in zip(class_thresholds, evaluated_names, strict=True) if name}
    threshold = thresholds.pop() if len(thresholds) == 1 else checkpoint.threshold
    # The checkpoint's threshold was tuned on the validation images of its run, which may differ from this split's.
    run_val_indices = set(checkpoint.split.find_remaining_images(dataset).get("val", ()))
    has_same_val = bool(run_val_indices) and run_val_indices == set(split.partitions.get("val", ()))
    is_tuned = checkpoint.is_tuned and threshold == checkpoint.threshold
    return PredictionSource(
        predictions,
        class_names,
        default_threshold=ScoreThreshold(threshold, "val" if is_tuned else None),
        validation_threshold=checkpoint.threshold if checkpoint.is_tuned and has_same_val else None,
        leaked_image_count=int(checkpoint.training_image_hashes.match_images(split.dataset).sum()),
        unreadable_image_count=len(unreadable_images),
        ignored_class_names=ignored_names,
    )


def align_classes(dataset: Dataset, sources: Mapping[str, PredictionSource]) -> tuple[Dataset, dict[str, Instances]]:
    """Return the dataset and each source's predictions with common labels, matched by class name.

    A class that only a source has is added to the dataset, without objects. All masks are rasterized.
    """
    dataset_classes = ClassIndex(dataset.class_names)
    all_classes = ClassIndex(dataset.class_names)
    predictions = {}
    for source_name, source in sources.items():
        extra_names = [name for name in source.class_names if dataset_classes.find(name) is None]
        if extra_names:
            log.warning(
                f"{source_name} has classes that are not in the dataset, so their predictions count as wrong: "
                f"{format_class_list(extra_names)}.{suggest_closest(extra_names[0], dataset.class_names)}"
            )
        labeled = source.predictions.remap_labels(list(map(all_classes.add, source.class_names)))
        predictions[source_name] = dataset.encode_masks(labeled)
    dataset = replace(dataset, boxes=dataset.encode_masks(dataset.boxes))
    extra_ids = islice(generate_unused_ids(dataset.class_ids), len(all_classes.names) - len(dataset_classes.names))
    return dataset.reorder_classes(all_classes.names, [*dataset.class_ids, *extra_ids]), predictions


def select_thresholds(
    sources: Mapping[str, PredictionSource], split: EvaluationSplit, requested: float | str | None
) -> dict[str, ScoreThreshold]:
    """Return each source's score threshold, given the value of --score-threshold.

    Compared sources are all tuned on the same partition, since the comparison would otherwise be biased.
    """
    if isinstance(requested, float):
        return dict.fromkeys(sources, ScoreThreshold(requested))
    if requested is None:
        if len(sources) == 1:
            return {name: source.default_threshold for name, source in sources.items()}
        if split.name != "val" and all(source.validation_threshold is not None for source in sources.values()):
            return {name: ScoreThreshold(source.validation_threshold, "val") for name, source in sources.items()}
    return dict.fromkeys(sources, ScoreThreshold(None, split.name))
