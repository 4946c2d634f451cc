"""The search for likely annotation errors in a dataset."""

import time
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np

from detection.api.crossval import load_or_create_folds
from detection.api.data import DataPaths, list_data_paths, open_dataset
from detection.api.prediction_sources import ClassMapping, align_classes, read_prediction_source
from detection.api.train import open_training_dataset
from detection.config import make_config
from detection.config.options import DEFAULT_ARCH
from detection.config.recipes import Recipe
from detection.data import Dataset, Instances
from detection.data.predictions import PredictionFormat
from detection.data.predictions.text import read_class_names
from detection.metrics.label_issues import find_label_issues
from detection.metrics.scoring import compute_metrics
from detection.partitions.partitions import Partitions, select_evaluation_split
from detection.partitions.splitting import make_fold_ratios
from detection.reporting.label_issues import serialize_label_issue, write_review_page
from detection.structures.overlaps import get_similarity
from detection.training.interruptions import StopRequest, translate_runtime_errors
from detection.utils.errors import UserError
from detection.utils.files import write_json
from detection.utils.log import log
from detection.utils.outputs import StrPath, check_outputs

MIN_RELIABLE_MAP50 = 0.3


def review(
    data: DataPaths,
    out: StrPath,
    config: Recipe = None,
    *,
    folds: int = 3,
    predictions: StrPath | None = None,
    format: str | None = None,
    stop: StopRequest | None = None,
    **options: Any,
) -> list[dict[str, Any]]:
    """Rank the annotations of every partition by how strongly out-of-fold predictions disagree with them.

    Args:
        data: A dataset directory or an annotation file, or a list of them to merge by class name. It is not modified.
        out: The directory for suspects.json, report.html and each fold's run. Repeating the call resumes the work.
        config: The training recipe for each fold. The default is that of `train`.
        folds: The number of models to train, each on all folds but one.
        predictions: A predictions file or directory, as for `evaluate`, to use instead of training.
        format: The annotation format to read, if the directory has more than one.
        stop: Setting its `signal` makes the current run save and raise `Stopped`.
        **options: The options of `train`, where `time_limit` covers all folds together. With `predictions`, the
            options of `evaluate` that describe the file format.

    Returns:
        The content of suspects.json: an entry per issue, most likely first, with `file_name`, `kind`, `bbox`, `score`.

    Raises:
        UserError: The dataset or the predictions cannot be read, or `out` contains unrelated files.

    Example:
        >>> issues = detection.review("my-export", "review", time_limit=900)
        >>> issues[0]["file_name"], issues[0]["kind"]
        ('images/0412.jpg', 'wrong_class')
    """
    start_time = time.monotonic()
    out = Path(out)
    check_outputs([*list_data_paths(data), predictions], directory=out)
    check_outputs([predictions], label_issues=out / "suspects.json", review=out / "report.html")
    format_options = {field.name: options.pop(field.name, None) for field in fields(PredictionFormat)}
    if predictions is None:
        from detection.training.crossval import CrossValidation, build_search_request

        request = build_search_request(out, config, options)
        dataset = open_training_dataset(data, format, request.config)
        if not 2 <= folds <= len(dataset):
            raise UserError(f"--folds must be between 2 and the number of images ({len(dataset):,}), not {folds}.")
        manifest = load_or_create_folds(dataset, request, out, make_fold_ratios(folds), is_review=True)
        search = CrossValidation(Partitions.from_dataset(dataset, manifest), request, [{}], out, stop or StopRequest())
        with translate_runtime_errors():
            dataset, detections = search.predict_out_of_fold(request.config.time_limit, start_time)
    else:
        data_config = make_config({"arch": DEFAULT_ARCH}, options)
        dataset = open_dataset(data, format=format, exif=data_config.exif, task=data_config.task)
        classes = ClassMapping(dataset, (), data_config.map_classes)
        dataset, detections = _read_predictions(Path(predictions), classes, format_options)

    map50 = compute_metrics(dataset, detections, None, with_coco=False)["voc_map"] or 0
    if map50 < MIN_RELIABLE_MAP50:
        log.warning(f"The predictions have an mAP50 of only {map50:.0%}, so most reported issues are model errors.")
    issues = find_label_issues(dataset.encode_masks(dataset.boxes), detections, get_similarity(dataset.boxes))
    entries = [serialize_label_issue(issue, dataset, detections) for issue in issues]
    write_review_page(out / "report.html", dataset, detections, issues, entries, map50)
    write_json(out / "suspects.json", entries)
    return entries


def _read_predictions(path: Path, classes: ClassMapping, format_options: dict[str, Any]) -> tuple[Dataset, Instances]:
    """Return the dataset and the predictions, without the partitions for which the file has no predictions.

    Every annotation in such a partition would otherwise be reported as spurious.
    """
    class_names = format_options["class_names"]
    if class_names:
        if isinstance(class_names, str):
            class_names = read_class_names(Path(class_names))
        format_options = format_options | {"class_names": tuple(class_names)}
    split = select_evaluation_split(classes.dataset, "all", needs_images=False)
    source = read_prediction_source(path, classes, split, PredictionFormat(**format_options), is_compared=False)
    classes.validate_user_map(source.original_class_names)
    dataset, predictions_by_source = align_classes(classes.dataset, {str(path): source})
    predictions = predictions_by_source[str(path)]
    if not len(predictions):
        raise UserError(f"{path} has no predictions. Pass another file, or remove --predictions to train models.")
    is_reviewed = np.ones(len(dataset), bool)
    for name, image_indices in dataset.partitions.items():
        if not predictions.counts_per_image[image_indices].any():
            log.info(f"Skipping the partition {name}, since {path} has no predictions for it.")
            is_reviewed[image_indices] = False
    return dataset.filter_images(is_reviewed), predictions.select_images(np.flatnonzero(is_reviewed))
