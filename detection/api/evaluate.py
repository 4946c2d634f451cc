"""The evaluation of checkpoints and predictions files."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from os import PathLike, fspath
from pathlib import Path
from typing import Any, Literal

import msgspec

import detection
from detection.api import prediction_sources
from detection.api.data import DataPaths, list_data_paths
from detection.api.prediction_sources import ClassMapping, PredictionSource
from detection.config import validate_options
from detection.config.options import TaskName
from detection.data import Dataset
from detection.data.images import ExifMode
from detection.data.predictions import PredictionFormat, write_coco_results, write_voc_results
from detection.data.predictions.text import read_class_names
from detection.inference.checkpoint_paths import is_hub_model, resolve_checkpoint_path
from detection.metrics.schema import Comparison
from detection.metrics.scoring import BUILTIN_BACKEND, Evaluation, MetricsDict, compare_evaluations, validate_settings
from detection.metrics.slices import compare_slices, evaluate_slices
from detection.partitions.group_names import get_group_names, is_group_table, normalize_name
from detection.partitions.partitions import EvaluationSplit, select_evaluation_split
from detection.utils import distributed
from detection.utils.errors import UserError, suggest_closest
from detection.utils.files import write_json
from detection.utils.log import log
from detection.utils.outputs import StrPath, check_outputs

UNASSIGNED_SLICE_NAME = "(none)"
SPLIT_OPTIONS = ("split", "group_by", "seed")
MODEL_OPTIONS = ("device", "precision", "workers")
CONFIG_OPTIONS = (*SPLIT_OPTIONS, *MODEL_OPTIONS, "map_classes")  # defined by the training Config


@dataclass(frozen=True)
class EvaluationOptions:
    """The options of `evaluate` that belong neither to the training Config nor to PredictionFormat."""

    format: str | None = None
    exif: ExifMode | None = None
    task: TaskName | None = None
    score_threshold: float | Literal["best"] | None = None
    iou_threshold: float = 0.5
    ignore_difficult: bool = False
    max_detections: int | None = None
    coco_backend: str = BUILTIN_BACKEND
    slice_by: str | None = None
    json: str | None = None
    report: str | None = None
    curve: str | None = None
    per_image: str | None = None
    save_coco: str | None = None
    save_voc: str | None = None


def evaluate(
    data: DataPaths,
    *,
    checkpoint: StrPath | Sequence[StrPath] | None = None,
    predictions: StrPath | Sequence[StrPath] | None = None,
    partition: str | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Evaluate checkpoints, or the predictions of any detector, on a dataset.

    Args:
        data: A dataset directory or an annotation file, or a list of them to merge.
        checkpoint: A run directory, a checkpoint, an exported .onnx, hf:OWNER/NAME or its directory, or a list of them.
        predictions: A COCO results file or a directory of VOC or YOLO results, or a list of them.
        partition: A partition name, or "all". The default is test if there is one, else val, else all.
        **options: The flags of `stratadet evaluate`, with _ between words.
            Data: `format`, `exif`, `task`, `map_classes`, `split`, `group_by`, `seed`.
            Metrics: `score_threshold`, `iou_threshold`, `ignore_difficult`, `max_detections`, `coco_backend`,
            `slice_by`.
            Checkpoints: `device`, `precision`, `workers`.
            Predictions files: `box_format`, `box_units`, `resized`, `predictions_origin`, `score_column`, `score_type`,
            `image_ids`, `image_offset`, `class_ids`, `id_offset`, `class_names` (a list, or a file of names).
            Output paths: `json`, `report`, `curve`, `per_image`, `save_coco`, `save_voc`.

    Returns:
        The content of `evaluate --json`. For one source, that is its metrics, such as `coco_ap` (mAP50-95), `voc_map`
        (mAP50), `det_err`, `intervals` and `per_class`. For several, it is `{"results": [...], "comparisons": [...]}`,
        with the checkpoints first.

    Raises:
        UserError: An input cannot be read, a predictions file appears to be in a different format than specified, or
            an output would overwrite an input or an unrelated file.

    Example:
        >>> metrics = detection.evaluate("my-export", checkpoint="runs/my-export-1", report="report.html")
        >>> metrics["coco_ap"], metrics["intervals"]["coco_ap"]
    """
    checkpoint_paths = [Path(path) for path in list_data_paths(checkpoint or [])]
    prediction_paths = [Path(path) for path in list_data_paths(predictions or [])]
    input_paths = [*map(resolve_checkpoint_path, checkpoint_paths), *prediction_paths]
    settings, prediction_format, config_options = _parse_options(options)
    _validate_request(input_paths, settings)

    model_options = {key: config_options[key] for key in MODEL_OPTIONS if key in config_options}
    if settings.max_detections is not None:
        model_options["max_detections"] = settings.max_detections
    models = {path: detection.load(path, **model_options) for path in checkpoint_paths}
    # The first checkpoint from a training run provides the default class map and split.
    run = next((model.checkpoint for model in models.values() if not model.checkpoint.is_published), None)
    model_tasks = {model.checkpoint.config.task for model in models.values()}
    task = settings.task or (model_tasks.pop() if len(model_tasks) == 1 else "box")
    user_map = config_options.get("map_classes", ())
    classes = ClassMapping.from_data(data, run, settings.format, settings.exif, user_map, task)
    dataset = classes.dataset
    distributed.run_on_main_process(lambda: _check_output_paths(dataset, input_paths, settings))

    split_options = prediction_sources.get_split_arguments(run)
    split_options |= {key: config_options[key] for key in SPLIT_OPTIONS if key in config_options}
    split = distributed.run_on_main_process(
        lambda: select_evaluation_split(dataset, partition, needs_images=bool(models), **split_options)
    )
    slice_names = distributed.run_on_main_process(lambda: _read_slice_names(dataset, split, settings.slice_by))

    def read_file_sources() -> dict[str, PredictionSource]:
        is_compared = len(input_paths) > 1
        return {
            str(path): prediction_sources.read_prediction_source(path, classes, split, prediction_format, is_compared)
            for path in prediction_paths
        }

    # Files are read before any model runs, so that an error in one is reported at once.
    file_sources = distributed.run_on_main_process(read_file_sources)
    classes.validate_user_map(
        *(model.class_names for model in models.values()),
        *(source.original_class_names for source in file_sources.values()),
    )
    sources = {
        str(path): prediction_sources.predict_with_model(path, model, classes, split) for path, model in models.items()
    }
    sources |= file_sources
    seed = config_options.get("seed", 0)
    return distributed.run_on_main_process(
        lambda: _evaluate_sources(dataset, split, sources, settings, seed, slice_names)
    )


def _parse_options(options: Mapping[str, Any]) -> tuple[EvaluationOptions, PredictionFormat, dict[str, Any]]:
    """Validate the options, and divide them into evaluation, file format and Config options. None means unset."""
    values: dict[str, Any] = {
        key: fspath(value) if isinstance(value, PathLike) else value
        for key, value in options.items()
        if value is not None
    }
    if isinstance(values.get("class_names"), str):
        values["class_names"] = read_class_names(Path(values["class_names"]))
    known_keys = [*(field.name for field in (*fields(EvaluationOptions), *fields(PredictionFormat))), *CONFIG_OPTIONS]
    for key in values:
        if key not in known_keys:
            raise UserError(f"evaluate has no option {key!r}.{suggest_closest(key, known_keys)}")
    config_options = validate_options({key: values[key] for key in CONFIG_OPTIONS if key in values}, "evaluate")
    try:
        return msgspec.convert(values, EvaluationOptions), msgspec.convert(values, PredictionFormat), config_options
    except msgspec.ValidationError as error:
        raise UserError(f"Invalid option for evaluate: {error}. See stratadet evaluate --help.") from error


def _validate_request(input_paths: list[Path], settings: EvaluationOptions) -> None:
    validate_settings(settings.iou_threshold, settings.max_detections, settings.coco_backend)
    if isinstance(settings.score_threshold, float) and not math.isfinite(settings.score_threshold):
        raise UserError(f"--score-threshold must be a finite number or 'best', not {settings.score_threshold}.")
    if not input_paths:
        raise UserError("There is nothing to evaluate. Pass --checkpoint or --predictions.")
    if len(input_paths) > 1 and (settings.curve or settings.save_coco or settings.save_voc):
        raise UserError(
            f"--curve, --save-coco and --save-voc need one checkpoint or predictions file, but {len(input_paths)} were "
            "passed. Evaluate each separately."
        )
    resolved_paths = [path.resolve() for path in input_paths]
    for path, resolved_path in zip(input_paths, resolved_paths, strict=True):
        if not resolved_path.exists() and not is_hub_model(path):
            raise UserError(f"{path} does not exist. Pass a checkpoint, a run directory or a predictions file.")
        if resolved_paths.count(resolved_path) > 1:
            raise UserError(f"{path} was passed twice. Pass each checkpoint or predictions file once.")


def _check_output_paths(dataset: Dataset, input_paths: list[Path], settings: EvaluationOptions) -> None:
    # Outputs may be written into a directory of text predictions, except for --save-voc, which would add to them.
    protected_paths = [*dataset.inputs, *(str(path) for path in input_paths if settings.save_voc or path.is_file())]
    if settings.slice_by and is_group_table(settings.slice_by):
        protected_paths.append(settings.slice_by)
    check_outputs(
        protected_paths,
        metrics=settings.json,
        report=settings.report,
        curve=settings.curve,
        per_image=settings.per_image,
        predictions=settings.save_coco,
        voc_results=settings.save_voc,
    )


def _read_slice_names(dataset: Dataset, split: EvaluationSplit, slice_by: str | None) -> list[str]:
    """Return the slice of each image of `split`, or an empty list without `slice_by`."""
    if slice_by is None:
        return []
    if not slice_by:
        raise UserError("--slice-by is empty. Pass a regular expression, a FILE.csv or field:NAME.")
    try:
        group_names = get_group_names(dataset, slice_by, keep_case=True)
    except UserError as error:
        raise UserError(str(error).replace("--group-by", "--slice-by", 1)) from error
    slice_names = []
    for image_index in split.image_indices.tolist():
        name = group_names[image_index]
        if isinstance(name, tuple):  # the capture groups of a regular expression
            name = "/".join(map(str, name)) if any(name) else None
        slice_names.append(str(name or UNASSIGNED_SLICE_NAME))
    unassigned_count = slice_names.count(UNASSIGNED_SLICE_NAME)
    if unassigned_count:
        first_file = split.dataset.files[slice_names.index(UNASSIGNED_SLICE_NAME)]
        message = f"--slice-by {slice_by} assigns no slice to {unassigned_count:,} images (first: {first_file})"
        if unassigned_count == len(slice_names):
            raise UserError(f"{message}, which are all of the partition {split.name}. Pass a rule that covers them.")
        log.warning(f"{message}. They form the slice {UNASSIGNED_SLICE_NAME}.")
    _warn_about_similar_names(slice_by, slice_names)
    return slice_names


def _warn_about_similar_names(slice_by: str, slice_names: Sequence[str]) -> None:
    first_spellings: dict[str, str] = {}
    for name in dict.fromkeys(slice_names):
        first_spelling = first_spellings.setdefault(normalize_name(name), name)
        if first_spelling != name:
            log.warning(
                f"--slice-by {slice_by} gives the separate slices {first_spelling!r} and {name!r}. If they are one "
                "slice, spell its name in one way."
            )
            return


def _evaluate_sources(
    full_dataset: Dataset,
    split: EvaluationSplit,
    sources: Mapping[str, PredictionSource],
    settings: EvaluationOptions,
    seed: int,
    slice_names: Sequence[str],
) -> MetricsDict:
    """Compute and compare the metrics of all sources, write the requested outputs, and return the JSON content."""
    dataset, predictions = prediction_sources.align_classes(split.dataset, sources)
    skipped_image_count = len(split.partitions.get(split.name, full_dataset)) - len(dataset)
    thresholds = prediction_sources.select_thresholds(sources, split, settings.score_threshold)
    evaluations = {}
    results: dict[str, MetricsDict] = {}
    for name, source in sources.items():
        evaluations[name] = Evaluation(
            dataset,
            predictions[name],
            thresholds[name].value,
            tuned_on=thresholds[name].tuned_on,
            iou_threshold=settings.iou_threshold,
            ignore_difficult=settings.ignore_difficult,
            coco_backend=settings.coco_backend,
            max_detections=settings.max_detections,
            seed=seed,
            groups=split.groups,
        )
        results[name] = {
            "source": name,
            "partition": split.name,
            "images_trained_on": source.leaked_image_count,
            "classes_left_out": list(source.ignored_class_names),
            "images_unreadable": skipped_image_count + source.unreadable_image_count,
            **evaluations[name].metrics,
        }
    comparisons = compare_evaluations(evaluations)
    if slice_names:
        image_order = next(iter(evaluations.values())).image_order
        slice_names = [slice_names[index] for index in image_order.tolist()]
        slices = {name: evaluate_slices(evaluation, slice_names) for name, evaluation in evaluations.items()}
        for name, source_slices in slices.items():
            results[name]["slices"] = {slice_name: result.summary for slice_name, result in source_slices.items()}
        for comparison in comparisons:
            comparison["slices"] = compare_slices(slices, comparison["a"], comparison["b"])
    if comparisons:
        output: MetricsDict = {"results": list(results.values()), "comparisons": comparisons}
    else:
        (output,) = results.values()
    if settings.json:
        write_json(Path(settings.json), output)
    _write_artifacts(settings, split.name, evaluations, results, comparisons, slice_names)
    return output


def _write_artifacts(
    settings: EvaluationOptions,
    partition: str,
    evaluations: Mapping[str, Evaluation],
    results: Mapping[str, MetricsDict],
    comparisons: Sequence[Comparison],
    slice_names: Sequence[str],
) -> None:
    """Write the report, the CSV files and the predictions, where `settings` has a path for them."""
    from detection.reporting.report import write_curve, write_per_image_counts, write_report

    evaluation = next(iter(evaluations.values()))
    if settings.report:
        title = f"{evaluation.dataset.root.resolve().name}, partition {partition}"
        write_report(Path(settings.report), title, evaluations, results, comparisons)
    if settings.curve:
        write_curve(Path(settings.curve), evaluation.curve)
    if settings.per_image:
        write_per_image_counts(Path(settings.per_image), evaluations, slice_names)
    if settings.save_coco:
        write_coco_results(Path(settings.save_coco), evaluation.dataset, evaluation.predictions)
    if settings.save_voc:
        write_voc_results(Path(settings.save_voc), partition, evaluation.dataset, evaluation.predictions)
