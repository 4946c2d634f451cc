"""Read a predictions file, and reject it if another common format matches the ground truth far better."""

import shlex
from dataclasses import replace
from pathlib import Path

import numpy as np

from detection.data.dataset import Dataset
from detection.data.predictions.box_format_detection import BoxFormatDetector, FormatCandidate, MatchStatistics
from detection.data.predictions.class_id_detection import NumberingCandidate, find_better_numbering
from detection.data.predictions.name_resolver import NameResolver
from detection.data.predictions.parser import CORNER_ORDERS, PredictionParser, Predictions, read_rows
from detection.data.predictions.prediction_format import PredictionFormat
from detection.data.predictions.resizing import NOT_RESIZED
from detection.structures.instances import Instances
from detection.utils.errors import UserError
from detection.utils.log import log

# A warning is logged if fewer than this fraction of at least this many top predictions match an object.
WARNING_MATCH_FRACTION = 0.05
WARNING_MIN_PREDICTIONS = 20
RESIZED_DESCRIPTION = "boxes are in the pixels of a resized image"
OPTION_VALUE_DESCRIPTIONS = {
    "xywh": "each box is left, top, width and height",
    "xyxy": "each box is left, top, right and bottom",
    "cxcywh": "each box is its center, width and height",
    "yxyx": "each box is top, left, bottom and right",
    "xxyy": "each box is left, right, top and bottom",
    "pixels": "boxes are in pixels",
    "normalised": "boxes are normalized by the image's width and height",
    "percent": "boxes are in percent of the image's width and height",
    "second": "the score is in the second column",
    "last": "the score is in the last column",
    "second-last": "the score is in the second-last column, before a track id",
    "stem": "image ids are the stems of the file names",
    1: "image ids are one too low",
    -1: "image ids are one too high",
}


def read_predictions(
    path: Path, dataset: Dataset, evaluated_indices: np.ndarray, options: PredictionFormat | None = None
) -> Predictions:
    """Read the predictions at `path` for all images of `dataset`.

    Args:
        path: A COCO results file, a text file, or a directory of text files.
        dataset: The ground truth.
        evaluated_indices: The images that an id or name refers to if several partitions use it.
        options: The explicit format options, which format detection never overrides.

    Raises:
        UserError: If a row is invalid, or another format matches far better. The message names that format's flags.
    """
    resolver = NameResolver(dataset, evaluated_indices)
    parser = PredictionParser(read_rows(path, resolver), resolver, options or PredictionFormat())
    detector = BoxFormatDetector(parser)
    statistics = detector.baseline
    better_format = detector.find_better_format()
    if better_format:
        raise UserError(_describe_better_format(parser, statistics, better_format))
    better_numbering = find_better_numbering(parser, statistics)
    if better_numbering:
        raise UserError(_describe_better_numbering(parser, statistics, better_numbering))
    predictions = parser.parse_predictions()
    if parser.options.score_type is None and _has_track_ids_as_scores(predictions.boxes):
        raise UserError(_describe_track_ids(path, predictions.boxes))
    _warn_if_few_matches(path, statistics)
    _log_assumptions(parser)
    return predictions


def _warn_if_few_matches(path: Path, statistics: MatchStatistics) -> None:
    prediction_count = statistics.prediction_count
    if (
        prediction_count >= WARNING_MIN_PREDICTIONS
        and statistics.match_count < WARNING_MATCH_FRACTION * prediction_count
    ):
        log.warning(
            f"{path}: a sample of its {prediction_count:,} most confident predictions matches only "
            f"{statistics.match_count:,} ground-truth objects. If you expect more, check that the boxes are in the "
            "pixels of the original images, or pass --resized."
        )


def _log_assumptions(parser: PredictionParser) -> None:
    """Log the choices that the ground truth cannot confirm: the pixel origin, and the meaning of shared image ids."""
    path = parser.rows.path
    annotation_origin = parser.resolver.dataset.pixel_origin
    has_pixel_corners = parser.format.box_units == "pixels" and parser.format.box_format in CORNER_ORDERS
    is_origin_inferred = parser.format.predictions_origin is None and not parser.rows.pixel_origin
    if has_pixel_corners and annotation_origin and is_origin_inferred:
        log.info(
            f"{path}: pixel coordinates are read as counting from {parser.pixel_origin}, and the annotation files "
            f"count from {annotation_origin}. Pass --predictions-origin {1 - parser.pixel_origin} if that is wrong."
        )
    if parser.shared_image_ids:
        log.info(
            f"{path}: the partitions share image ids, such as {parser.shared_image_ids[0]!r}. "
            "They are read as ids of the evaluated partition."
        )


def _has_track_ids_as_scores(boxes: Instances) -> bool:
    """Return whether the scores look like track ids: integers that no two objects of a class share in an image."""
    if (boxes.scores % 1).any():
        return False
    tracked = boxes[boxes.scores > 0]  # -1 or 0 marks an untracked box
    keys = np.column_stack([tracked.image_indices, tracked.labels, tracked.scores])
    return len(np.unique(tracked.scores)) > 1 and len(np.unique(keys, axis=0)) == len(keys)


def _describe_track_ids(path: Path, boxes: Instances) -> str:
    return (
        f"{path} seems to have track ids instead of scores: they are integers from {boxes.scores.min():.0f} to "
        f"{boxes.scores.max():.0f}, and none repeats for a class in an image. Save the predictions with their "
        "confidences, or pass --score-type track-id to give every box the score 1. "
        "If the integers are confidences, pass --score-type confidence."
    )


def _describe_better_format(parser: PredictionParser, baseline: MatchStatistics, candidate: FormatCandidate) -> str:
    """Return the error message that names the flags of `candidate`, and those that keep the current format."""
    changed_options = candidate.options.get_explicit_options()
    descriptions = [
        RESIZED_DESCRIPTION if name == "resized" else OPTION_VALUE_DESCRIPTIONS[value]
        for name, value in changed_options.items()
    ]
    flags = [candidate.options.format_flags()] if changed_options else []
    current_values = parser.format.get_explicit_options()
    current_options = PredictionFormat(**{name: current_values.get(name, 0) for name in changed_options})
    if parser.format.box_units == "pixels" and changed_options.keys() & {"resized", "box_units"}:
        current_options |= PredictionFormat(resized=NOT_RESIZED)  # or other units would be detected as a resize
    elif "resized" in changed_options:
        current_options = replace(current_options, resized=None)
    if candidate.partition:
        descriptions.append(f"its image ids, which the partitions share, are those of {candidate.partition}")
        flags.append(f"--partition {shlex.quote(candidate.partition)}")
        current_options |= PredictionFormat(image_ids="data")
    return (
        f"{parser.rows.path} matches the ground truth far better if {', and '.join(descriptions)}: its most confident "
        f"boxes then match {candidate.statistics.match_count:,} objects instead of {baseline.match_count:,}. "
        f"Pass {' '.join(flags)}.{_describe_override(parser, current_options)}"
    )


def _describe_better_numbering(
    parser: PredictionParser, statistics: MatchStatistics, candidate: NumberingCandidate
) -> str:
    """Return the error message that names the flags of `candidate`, and those that keep the current numbering."""
    if candidate.options:
        hint = f"Pass {candidate.options.format_flags()}. Check this against the model's class list."
    else:
        hint = "Pass the model's class list with --class-names, starting at id 0."
    return (
        f"{parser.rows.path} matches the ground truth far better with another class order or numbering: its "
        f"{candidate.example}, and {candidate.correct_count:,} of {statistics.match_count:,} matched objects would "
        f"have the correct class instead of {candidate.baseline_correct_count:,}. "
        f"{hint}{_describe_override(parser, PredictionFormat(class_ids=parser.format.class_ids))}"
    )


def _describe_override(parser: PredictionParser, current_options: PredictionFormat) -> str:
    """Return a sentence with the flags that keep the current format, or "" if the file is invalid in that format."""
    try:
        parser.parse_predictions()
    except UserError:
        return ""
    return f" To keep the current interpretation, pass {current_options.format_flags()}."
