"""Measure how well a prediction format places boxes on the ground truth, and search for a format that is far better."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from detection.data.predictions.name_resolver import NameResolver
from detection.data.predictions.parser import PredictionParser
from detection.data.predictions.prediction_format import PredictionFormat
from detection.data.predictions.resize_detection import estimate_resizes, rank_within_images
from detection.structures.boxes import select_top_k
from detection.structures.instances import Instances
from detection.structures.overlaps import find_overlapping_pairs
from detection.utils.errors import UserError

SAMPLE_ROW_COUNT = 30_000
MATCH_IOU = 0.5
MIN_SCORE_RATIO = 2  # of a candidate's match score to the current format's
MIN_GAIN = 4  # in perfectly matched boxes
MIN_GAIN_FRACTION = 0.05  # of the compared predictions
MIN_FITTED_GAIN = 2 * MIN_GAIN  # for a resize, whose size is fitted to the file and so gains more by chance
DECISIVE_SCORE = 0.5  # a mean score that no format reaches by chance on MIN_DECISIVE_MATCHES objects
MIN_DECISIVE_MATCHES = 3
MIN_RESIZE_SCORE_RATIO = 1.2  # for a resize that leaves the boxes near their objects
TIE_SCORE_RATIO = 0.98  # among candidates within this ratio of the best score, the simplest is reported
BOX_OPTION_VALUES: dict[str, tuple] = {
    "box_format": ("xywh", "xyxy", "cxcywh", "yxyx", "xxyy"),
    "box_units": ("pixels", "normalised", "percent"),
    "score_column": ("second", "last", "second-last"),
}


class MatchStatistics(NamedTuple):
    """The class-agnostic matches of each image's top-k predictions, where k is its number of objects."""

    total_score: float = 0  # summed over the objects: 0 at an IoU of 0.5 or less, and 1 at an IoU of 1
    prediction_count: int = 1
    gt_labels: np.ndarray = np.zeros(0, int)  # the label of each matched object
    class_key_indices: np.ndarray = np.zeros(0, int)  # the class of the most confident prediction on it

    @property
    def mean_score(self) -> float:
        return self.total_score / self.prediction_count

    @property
    def match_count(self) -> int:
        return len(self.gt_labels)


class FormatCandidate(NamedTuple):
    statistics: MatchStatistics
    options: PredictionFormat  # only those that differ from the current format
    partition: str | None = None  # the other partition whose image ids the file uses


class BoxFormatDetector:
    """Compare formats on a seeded sample of a file's images, so that the cost does not grow with the file.

    In the methods, `image_indices` holds the dataset's index of each sampled image, which depends on the format.
    """

    def __init__(self, parser: PredictionParser) -> None:
        self._parser = parser
        images = parser.rows.images
        shuffled_keys = np.random.default_rng(0).permutation(len(images.keys))
        cumulative_row_counts = np.bincount(images.key_indices)[shuffled_keys].cumsum()
        self._key_indices = shuffled_keys[: 1 + np.searchsorted(cumulative_row_counts, SAMPLE_ROW_COUNT)]
        sample_indices_by_key = np.full(len(images.keys), -1)
        sample_indices_by_key[self._key_indices] = np.arange(len(self._key_indices))
        self._row_indices = np.flatnonzero(sample_indices_by_key[images.key_indices] >= 0)
        self._sample_indices = sample_indices_by_key[images.key_indices[self._row_indices]]  # each row's image

        self.baseline = MatchStatistics()  # of the current format
        with suppress(UserError):  # parsing the whole file raises it again, unless a better format is reported first
            self.baseline = self._compute_statistics(parser, self._get_image_indices(parser))

    def find_better_format(self) -> FormatCandidate | None:
        """Return the common format that matches best, if it is far better. Explicit options are not varied."""
        candidates = self._find_plain_candidates() if self._has_low_baseline() else []
        if all(candidate.statistics.mean_score * MIN_RESIZE_SCORE_RATIO < 1 for candidate in candidates):
            with suppress(UserError):
                candidates += self._find_resized_candidates()
        return _select_candidate(candidates)

    def _has_low_baseline(self) -> bool:
        """Return whether another format could exceed the current score by MIN_SCORE_RATIO."""
        return MIN_SCORE_RATIO * self.baseline.mean_score < 1

    def _find_plain_candidates(self) -> list[FormatCandidate]:
        """Try each combination of image id options and box options, without resizing."""
        parser = self._parser
        candidates = []
        for resolver, partition, image_options in _iter_image_options(parser):
            try:
                image_parser = PredictionParser(parser.rows, resolver, parser.options | image_options)
                image_indices = self._get_image_indices(image_parser)
            except UserError:
                continue
            for box_options in _iter_box_options(parser):
                with suppress(UserError):
                    box_parser = PredictionParser(parser.rows, resolver, parser.options | box_options)
                    statistics = self._compute_statistics(box_parser, image_indices)
                    if self._is_far_better(statistics, box_parser, image_indices, MIN_GAIN):
                        candidates.append(FormatCandidate(statistics, image_options | box_options, partition))
        return candidates

    def _find_resized_candidates(self) -> list[FormatCandidate]:
        """Try each box format in pixels, with the resizes that are estimated for it."""
        parser = self._parser
        if parser.options.resized is not None or self.baseline.mean_score * MIN_RESIZE_SCORE_RATIO >= 1:
            return []
        image_indices = self._get_image_indices(parser)
        candidates = []
        for box_options in _iter_box_options(parser) if self._has_low_baseline() else [PredictionFormat()]:
            unresized_parser = parser.override_options(box_options)
            if unresized_parser.format.box_units != "pixels":
                continue
            is_current_box_format = not box_options.get_explicit_options()
            with suppress(UserError):
                ground_truth, predictions = self._parse_sample(unresized_parser, image_indices)
                for resize in estimate_resizes(ground_truth, predictions, image_indices, parser.resolver):
                    options = box_options | PredictionFormat(resized=str(resize))
                    resized_parser = parser.override_options(options)
                    statistics = self._compute_statistics(resized_parser, image_indices)
                    is_small_resize = is_current_box_format and _is_significantly_better(statistics, self.baseline)
                    if is_small_resize or self._is_far_better(
                        statistics, resized_parser, image_indices, MIN_FITTED_GAIN
                    ):
                        candidates.append(FormatCandidate(statistics, options))
        return candidates

    def _get_image_indices(self, parser: PredictionParser) -> np.ndarray:
        return parser.image_indices_by_key[self._key_indices]

    def _parse_sample(self, parser: PredictionParser, image_indices: np.ndarray) -> tuple[Instances, Instances]:
        """Return the sample's objects, and equally many top predictions per image, labeled by class key index."""
        ground_truth = parser.resolver.dataset.boxes.select_images(image_indices)
        ground_truth = ground_truth[~ground_truth.crowd]
        xyxy, scores = parser.parse_boxes(self._row_indices, image_indices[self._sample_indices])
        order = select_top_k(scores)
        key_indices = parser.rows.classes.key_indices[self._row_indices[order]]
        predictions = Instances.from_rows(len(image_indices), self._sample_indices[order], xyxy[order], key_indices)
        max_counts = ground_truth.counts_per_image.clip(1)
        return ground_truth, predictions[rank_within_images(predictions) < max_counts[predictions.image_indices]]

    def _compute_statistics(self, parser: PredictionParser, image_indices: np.ndarray) -> MatchStatistics:
        ground_truth, predictions = self._parse_sample(parser, image_indices)
        pairs = find_overlapping_pairs(ground_truth, predictions, MATCH_IOU)
        best_ious = np.zeros(len(ground_truth))
        np.maximum.at(best_ious, pairs.gt_rows, pairs.overlap)
        top_prediction_rows = np.full(len(ground_truth), len(predictions))
        np.minimum.at(top_prediction_rows, pairs.gt_rows, pairs.prediction_rows)
        is_matched = best_ious > 0
        return MatchStatistics(
            total_score=(2 * best_ious[is_matched] - 1).sum(),
            prediction_count=max(len(predictions), 1),
            gt_labels=ground_truth.labels[is_matched],
            class_key_indices=predictions.labels[top_prediction_rows[is_matched]],
        )

    def _is_far_better(
        self, statistics: MatchStatistics, parser: PredictionParser, image_indices: np.ndarray, min_gain: float
    ) -> bool:
        """Return whether `statistics`, which `parser` gave, exceed both the baseline and what chance would give."""
        gain = statistics.mean_score - MIN_SCORE_RATIO * self.baseline.mean_score
        if statistics.mean_score >= DECISIVE_SCORE and statistics.match_count >= MIN_DECISIVE_MATCHES:
            return gain > 0
        if gain < max(min_gain / statistics.prediction_count, MIN_GAIN_FRACTION):
            return False
        # Large central boxes match something in any image, so compare with the same boxes on the wrong images.
        shuffled_statistics = self._compute_statistics(parser, np.roll(image_indices, 1))
        return statistics.mean_score >= MIN_SCORE_RATIO * shuffled_statistics.mean_score


def _select_candidate(candidates: list[FormatCandidate]) -> FormatCandidate | None:
    """Return the best candidate without a resize, unless one with a resize is clearly better."""
    best_score = max((candidate.statistics.mean_score for candidate in candidates), default=0)
    plain_candidates = [candidate for candidate in candidates if not candidate.options.resized]
    best_plain = max(plain_candidates, key=lambda candidate: candidate.statistics.mean_score, default=None)
    if best_plain and best_plain.statistics.mean_score * MIN_RESIZE_SCORE_RATIO >= best_score:
        return best_plain
    min_score = TIE_SCORE_RATIO * best_score
    return next((candidate for candidate in candidates if candidate.statistics.mean_score >= min_score), None)


def _is_significantly_better(statistics: MatchStatistics, baseline: MatchStatistics) -> bool:
    """Return whether a format that matches mostly the same objects as `baseline` matches them more tightly."""
    matches_same_objects = MIN_SCORE_RATIO * baseline.match_count >= statistics.match_count
    # One object's gain has a standard deviation of about 0.3, so the square root is about three standard errors.
    exceeds_noise = statistics.total_score - baseline.total_score >= max(MIN_GAIN, statistics.match_count**0.5)
    # This is a mean IoU of 0.75. Looser boxes would gain from almost any correction.
    is_tight = 2 * statistics.total_score >= statistics.match_count
    has_higher_score = statistics.mean_score >= MIN_RESIZE_SCORE_RATIO * baseline.mean_score
    return matches_same_objects and is_tight and exceeds_noise and has_higher_score


def _iter_image_options(parser: PredictionParser) -> Iterator[tuple[NameResolver, str | None, PredictionFormat]]:
    """Yield the resolver, partition and options of each interpretation of the image ids, the current one first."""
    resolver = parser.resolver
    yield resolver, None, PredictionFormat()
    is_explicit = parser.options.image_ids is not None or parser.options.image_offset is not None
    if is_explicit or not parser.rows.images.has_ids():
        return
    yield resolver, None, PredictionFormat(image_ids="stem")
    yield resolver, None, PredictionFormat(image_offset=1)
    yield resolver, None, PredictionFormat(image_offset=-1)
    if len(resolver.dataset.partitions) > 1 and parser.shared_image_ids:
        for partition, image_indices in resolver.dataset.partitions.items():
            yield NameResolver(resolver.dataset, image_indices), partition, PredictionFormat()


def _iter_box_options(parser: PredictionParser) -> Iterator[PredictionFormat]:
    """Yield each combination of box options as its differences from the file type's defaults, the empty one first."""
    defaults = parser.rows.default_format.get_explicit_options()
    explicit_options = parser.options.get_explicit_options()
    choices: dict[str, list[Any]] = {
        name: [None, *(value for value in values if value != defaults[name])]
        for name, values in BOX_OPTION_VALUES.items()
        if name in defaults and name not in explicit_options
    }
    for values in product(*choices.values()):
        yield PredictionFormat(**dict(zip(choices, values, strict=True)))
