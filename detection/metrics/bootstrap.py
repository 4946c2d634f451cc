"""Bootstrap confidence intervals of the metrics.

Groups of related images are resampled together. If no groups are known, each image is its own group.
"""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

import numpy as np

from detection.metrics.ranking import Ranking
from detection.metrics.rates import ERROR_RATE_KEYS, compute_error_rates
from detection.metrics.schema import Interval
from detection.structures.instances import compute_offsets

if TYPE_CHECKING:
    from scipy.sparse import csr_array

RESAMPLE_COUNT = 1000
RESAMPLES_PER_CHUNK = 20  # keeps the weights in the CPU cache
MAX_CURVE_STEPS = 64  # per class, in a resampled precision-recall curve
# With fewer groups, all of them favor one of two equally good models more than 5% of the time.
MIN_GROUPS_FOR_SIGNIFICANCE = 6


def bootstrap_metrics(
    image_counts: np.ndarray,
    rankings: Mapping[str, Ranking],
    group_ids: np.ndarray,
    seed: int,
    resample_count: int = RESAMPLE_COUNT,
    chunk_size: int = RESAMPLES_PER_CHUNK,
) -> dict[str, np.ndarray]:
    """Return each error rate and each ranking's mAP in every resample, with NaN where it is undefined.

    `image_counts` holds the four `Counts` of each image (4 × images), and `group_ids` the group of each image, from 0.
    The same seed draws the same resamples, which makes the results of two models paired.
    """
    keys = (*ERROR_RATE_KEYS, *rankings)
    group_count = group_ids.max(initial=0) + 1
    if group_count == 1:
        return dict.fromkeys(keys, np.full(resample_count, np.nan))
    group_counts = np.array([np.bincount(group_ids, counts, group_count) for counts in image_counts])
    weighted_aps = [WeightedAP(ranking, group_ids, group_count) for ranking in rankings.values()]
    chunks = [
        np.vstack([compute_error_rates(group_counts @ weights), *(ap.compute(weights) for ap in weighted_aps)])
        for weights in iter_resample_weights(group_count, seed, resample_count, chunk_size)
    ]
    return dict(zip(keys, np.hstack(chunks), strict=True))


def iter_resample_weights(
    group_count: int, seed: int, resample_count: int = RESAMPLE_COUNT, chunk_size: int = RESAMPLES_PER_CHUNK
) -> Iterator[np.ndarray]:
    """Yield how often each group is drawn, in chunks of group_count × chunk_size."""
    rng = np.random.default_rng(seed)
    for start in range(0, resample_count, chunk_size):
        resamples = rng.integers(group_count, size=(min(chunk_size, resample_count - start), group_count))
        yield np.array([np.bincount(groups, minlength=group_count) for groups in resamples], np.float32).T.copy()


def remap_group_ids(groups: np.ndarray) -> np.ndarray:
    """Number the groups from 0 in order of first appearance, so that the original ids do not affect the bootstrap."""
    _, first_indices, inverse = np.unique(groups, return_index=True, return_inverse=True)
    return first_indices.argsort().argsort()[inverse]


def compute_confidence_interval(samples: np.ndarray, estimate: float | None) -> Interval | None:
    """Return the central 95% of `samples`, shifted so that their median equals `estimate`.

    The shift corrects a bias: resampling raises the AP of a class with few objects.
    """
    percentiles = _compute_percentiles(samples)
    if estimate is None or percentiles is None:
        return None
    low, median, high = percentiles
    return [max(estimate + (low - median), 0), min(estimate + (high - median), 1)]


def compute_paired_interval(samples: np.ndarray, difference: float | None) -> Interval | None:
    """Return an interval that covers the central 95% of `samples` both with and without the shift to `difference`.

    The bias correction alone then never makes a difference significant.
    """
    percentiles = _compute_percentiles(samples)
    if difference is None or percentiles is None:
        return None
    low, median, high = percentiles
    shift = difference - median
    return [max(low + min(shift, 0), -1), min(high + max(shift, 0), 1)]


def is_significant_among(samples: np.ndarray, difference: float, group_count: int, test_count: int) -> bool:
    """Return whether `difference` is significant at 5% after a Bonferroni correction for `test_count` tests.

    The resamples are too few for percentiles that extreme, so this is a t-test with their standard deviation.
    """
    from scipy.special import stdtrit

    standard_error = np.nanstd(samples) * np.sqrt(group_count / (group_count - 1))
    return bool(abs(difference) > stdtrit(group_count - 1, 1 - 0.025 / test_count) * standard_error)


def _compute_percentiles(samples: np.ndarray) -> list[float] | None:
    defined_samples = samples[~np.isnan(samples)]
    return np.percentile(defined_samples, [2.5, 50, 97.5]).tolist() if len(defined_samples) else None


class WeightedAP:
    """The all-point AP of a ranking, averaged over classes and IoU thresholds, as a function of group weights.

    A class's curve has a step at each true positive, or MAX_CURVE_STEPS equal steps if it has more of them. Sparse
    matrices map the weights to the counts in each step. Their rows hold the first step of every class, then the second
    step and so on, with the longest curves first, so that one slice advances all classes together.
    """

    def __init__(self, ranking: Ranking, group_ids: np.ndarray, group_count: int) -> None:
        from scipy.sparse import csr_array

        def build_count_matrix(rows: np.ndarray, image_indices: np.ndarray, row_count: int) -> csr_array:
            return csr_array(
                (np.ones(len(rows), np.float32), (rows, group_ids[image_indices])), (row_count, group_count)
            )

        # "tp" is a prediction that is a true positive at any IoU threshold.
        cumulative_tp = compute_offsets(np.any(ranking.is_true_positive, axis=0))
        class_tp_offsets = cumulative_tp[ranking.class_offsets]
        class_tp_counts = np.diff(class_tp_offsets)
        earlier_tp_counts = cumulative_tp[:-1] - class_tp_offsets[ranking.labels]
        # Predictions after the last true positive of their class do not affect AP.
        kept = np.flatnonzero(earlier_tp_counts < class_tp_counts[ranking.labels])
        labels = ranking.labels[kept]
        image_indices = ranking.image_indices[kept]

        step_counts = class_tp_counts.clip(max=MAX_CURVE_STEPS)
        class_ranks = np.argsort(-step_counts, kind="stable").argsort()
        self.classes_per_step = np.count_nonzero(step_counts > np.arange(step_counts.max(initial=1))[:, None], 1)
        self.step_offsets = compute_offsets(self.classes_per_step)
        self.iou_count = len(ranking.is_true_positive)
        step_indices = earlier_tp_counts[kept] * step_counts[labels] // class_tp_counts[labels]
        rows = self.step_offsets[step_indices] + class_ranks[labels]
        row_count = self.step_offsets[-1]

        def build_outcome_matrix(outcome_mask: np.ndarray) -> csr_array:
            iou_indices, indices = np.nonzero(outcome_mask[:, kept])
            outcome_rows = rows[indices] * self.iou_count + iou_indices
            return build_count_matrix(outcome_rows, image_indices[indices], row_count * self.iou_count)

        self.prediction_matrix = build_count_matrix(rows, image_indices, row_count)
        self.true_positive_matrix = build_outcome_matrix(ranking.is_true_positive)
        self.ignored_matrix = build_outcome_matrix(ranking.is_ignored)
        objects = ranking.ground_truth
        self.gt_matrix = build_count_matrix(class_ranks[objects.labels], objects.image_indices, ranking.class_count)

    def compute(self, weights: np.ndarray) -> np.ndarray:
        """Return the mAP of each resample. `weights` is groups × resamples."""
        shape = self.step_offsets[-1], self.iou_count, weights.shape[1]
        true_positives = (self.true_positive_matrix @ weights).reshape(shape)
        ignored = (self.ignored_matrix @ weights).reshape(shape)
        # One buffer holds the ignored counts, then the counted predictions, then the precision.
        predictions = np.subtract((self.prediction_matrix @ weights)[:, None], ignored, out=ignored)
        precision = predictions
        accumulators = np.zeros((4, self.classes_per_step[0], *shape[1:]), np.float32)
        true_positive_sum, prediction_sum, max_precision, area = accumulators
        prediction_sum += 1e-9  # lost in rounding, except where it turns 0/0 into 0
        steps = [
            (slice(start, start + class_count), slice(class_count))
            for start, class_count in zip(self.step_offsets[:-1], self.classes_per_step, strict=True)
        ]
        for rows, classes in steps:
            true_positive_sum[classes] += true_positives[rows]
            prediction_sum[classes] += predictions[rows]
            np.divide(true_positive_sum[classes], prediction_sum[classes], out=precision[rows])
        for rows, classes in reversed(steps):
            np.maximum(max_precision[classes], precision[rows], out=max_precision[classes])
            area[classes] += true_positives[rows] * max_precision[classes]
        gt_counts = self.gt_matrix @ weights
        class_aps = area.mean(1) / gt_counts[: len(area)].clip(1)
        with np.errstate(invalid="ignore"):
            return class_aps.sum(0, np.float64) / np.count_nonzero(gt_counts, 0)
