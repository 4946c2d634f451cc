"""Detect that a predictions file numbers its classes differently, from the objects that its boxes match.

Throughout, `labels` is an array with the dataset's label for each class key of the file, or UNKNOWN_LABEL.
"""

import math
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from detection.data.predictions.box_format_detection import MatchStatistics
from detection.data.predictions.parser import PredictionParser
from detection.data.predictions.prediction_format import PredictionFormat

COMMON_NUMBERINGS = [
    PredictionFormat(class_ids=class_ids, id_offset=offset)
    for class_ids in (None, "order", "data")
    for offset in (None, 0, -1, 1)
]
# Among the matches whose class changes, a numbering needs MIN_CORRECT_RATIO times as many correct, plus the margin.
MIN_CORRECT_RATIO = 3
MIN_CORRECT_MARGIN = 5
MIN_GAIN_FRACTION = 0.05  # of all matched objects
MIN_KAPPA = 0.4  # the accuracy, on a scale from chance (0) to perfect (1)
MIN_ODDS = 30  # against a chance result, for each numbering that could have been tried
MIN_COMMON_NUMBERING_RATIO = 0.8  # of the best permutation's correct count, at which a common numbering is preferred
MAX_LISTED_CLASS_NAMES = 30
UNKNOWN_LABEL = -1


class NumberingCandidate(NamedTuple):
    options: PredictionFormat | None  # None if the model's class list is too long to print, or cannot be inferred
    correct_count: int  # the matched objects that get the correct class
    baseline_correct_count: int  # the same with the current numbering
    example: str


def find_better_numbering(parser: PredictionParser, statistics: MatchStatistics) -> NumberingCandidate | None:
    """Return a common numbering, or else a permutation of the classes, if it is far better than the current one."""
    is_explicit = parser.format.class_names or parser.options.class_ids
    if is_explicit or not parser.rows.classes.has_ids() or not statistics.match_count:
        return None
    keys = parser.rows.classes.keys
    class_names = parser.resolver.dataset.class_names
    baseline_labels = _resolve_labels(parser)
    permuted_labels = _find_best_permutation(baseline_labels, statistics, len(class_names))

    labels, options = _find_common_numbering(parser, baseline_labels, statistics)
    min_correct_count = MIN_COMMON_NUMBERING_RATIO * _count_correct(permuted_labels, statistics)
    if options is None or _count_correct(labels, statistics) < min_correct_count:
        changed_count = int(
            np.count_nonzero((permuted_labels != baseline_labels)[np.unique(statistics.class_key_indices)])
        )
        unchanged_count = max(len(class_names) - changed_count, 0)
        log_permutation_count = math.lgamma(len(class_names) + 1) - math.lgamma(unchanged_count + 1)
        if not _is_far_better(permuted_labels, baseline_labels, statistics, log_permutation_count):
            return None
        labels = permuted_labels
        options = _build_class_names_options(keys, labels, class_names, parser.options.id_offset)

    key_indices = statistics.class_key_indices
    is_corrected = (labels != baseline_labels)[key_indices] & (labels[key_indices] == statistics.gt_labels)
    example_index = np.bincount(key_indices, is_corrected).argmax()
    return NumberingCandidate(
        options=options,
        correct_count=_count_correct(labels, statistics),
        baseline_correct_count=_count_correct(baseline_labels, statistics),
        example=f"class {keys[example_index]!r} matches objects of {class_names[labels[example_index]]!r}",
    )


def _resolve_labels(parser: PredictionParser) -> np.ndarray:
    labels = np.full(len(parser.rows.classes.keys), UNKNOWN_LABEL)
    for key_index, key in enumerate(parser.rows.classes.keys):
        with suppress(LookupError):
            label = parser.resolver.classes.find(parser.resolve_class_key(key))
            labels[key_index] = UNKNOWN_LABEL if label is None else label
    return labels


def _count_correct(labels: np.ndarray, statistics: MatchStatistics) -> int:
    return int(np.count_nonzero(labels[statistics.class_key_indices] == statistics.gt_labels))


def _find_common_numbering(
    parser: PredictionParser, baseline_labels: np.ndarray, statistics: MatchStatistics
) -> tuple[np.ndarray, PredictionFormat | None]:
    """Return the labels and options of the best of COMMON_NUMBERINGS. The options are None unless it is convincing."""
    candidates = [(_resolve_labels(parser.override_options(options)), options) for options in COMMON_NUMBERINGS]
    candidates = [(labels, options) for labels, options in candidates if UNKNOWN_LABEL not in labels]
    if not candidates:
        return baseline_labels, None
    labels, options = max(candidates, key=lambda candidate: _count_correct(candidate[0], statistics))
    if UNKNOWN_LABEL in baseline_labels:  # unknown ids are an error anyway, so a hint needs less evidence
        is_convincing = 2 * _count_correct(labels, statistics) > statistics.match_count
    else:
        is_convincing = _is_far_better(labels, baseline_labels, statistics, math.log(2))
    return labels, options if is_convincing else None


def _find_best_permutation(baseline_labels: np.ndarray, statistics: MatchStatistics, class_count: int) -> np.ndarray:
    """Assign labels to class keys one to one, greedily by match count. Ties go to `baseline_labels`."""
    matches = np.column_stack([statistics.class_key_indices, statistics.gt_labels])
    pairs, match_counts = np.unique(matches, axis=0, return_counts=True)
    pair_key_indices, pair_labels = pairs.T
    ranked_pairs = pairs[np.lexsort((baseline_labels[pair_key_indices] != pair_labels, -match_counts))].tolist()
    labels = np.full(len(baseline_labels), UNKNOWN_LABEL)
    unused_labels = dict.fromkeys(range(class_count))  # an ordered set
    for key_index, label in [*ranked_pairs, *enumerate(baseline_labels.tolist())]:
        if labels[key_index] == UNKNOWN_LABEL and label in unused_labels:
            labels[key_index] = label
            del unused_labels[label]
    for key_index, label in zip(np.flatnonzero(labels == UNKNOWN_LABEL), unused_labels, strict=False):
        labels[key_index] = label
    return labels


def _is_far_better(
    labels: np.ndarray, baseline_labels: np.ndarray, statistics: MatchStatistics, log_candidate_count: float
) -> bool:
    """Return whether `labels` beat `baseline_labels`, and also a model that predicts a random or a constant class.

    `log_candidate_count` is the logarithm of the number of numberings tried, for the multiple-comparison correction.
    """
    is_changed = (labels != baseline_labels)[statistics.class_key_indices]
    gt_labels = statistics.gt_labels[is_changed]
    old_labels = baseline_labels[statistics.class_key_indices[is_changed]]
    new_labels = labels[statistics.class_key_indices[is_changed]]
    old_correct_count = np.count_nonzero(old_labels == gt_labels)
    new_correct_count = np.count_nonzero(new_labels == gt_labels)
    if new_correct_count < MIN_CORRECT_RATIO * old_correct_count + MIN_CORRECT_MARGIN:
        return False
    if new_correct_count - old_correct_count < MIN_GAIN_FRACTION * statistics.match_count:
        return False

    # A model confuses similar classes, so the chance level is computed among the affected classes alone.
    affected_labels = statistics.gt_labels[np.isin(statistics.gt_labels, [*old_labels, *new_labels])]
    class_counts = np.append(np.bincount(affected_labels, minlength=new_labels.max() + 1), 0)  # 0 for UNKNOWN_LABEL
    random_accuracy = class_counts[new_labels].mean() / len(affected_labels)
    accuracy = new_correct_count / len(gt_labels)
    if random_accuracy == 1 or accuracy - random_accuracy < MIN_KAPPA * (1 - random_accuracy):
        return False

    # The Chernoff bound on the probability of reaching this accuracy by chance.
    outcomes = (accuracy, random_accuracy), (1 - accuracy, 1 - random_accuracy)
    kl_divergence = sum(observed * math.log(observed / expected) for observed, expected in outcomes if observed)
    return bool(len(gt_labels) * kl_divergence >= math.log(MIN_ODDS) + log_candidate_count)


def _build_class_names_options(
    keys: list, labels: np.ndarray, class_names: tuple[str, ...], id_offset: int | None
) -> PredictionFormat | None:
    """Express `labels` as --class-names, if the file has one id per class and they count from 0 or 1."""
    if len(class_names) > MAX_LISTED_CLASS_NAMES or sorted(labels.tolist()) != list(range(len(class_names))):
        return None
    for first_id in (0, 1):
        class_ids = range(first_id, first_id + len(class_names))
        if set(keys) == set(class_ids):
            model_names = tuple(class_names[labels[keys.index(class_id)]] for class_id in class_ids)
            return PredictionFormat(id_offset=-first_id if first_id or id_offset else None, class_names=model_names)
    return None
