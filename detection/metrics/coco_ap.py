"""The twelve COCO metrics, computed from sparse pairs, so that memory grows linearly with the number of boxes."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from detection.data.predictions.coco import restore_exact_xywh
from detection.metrics.ranking import (
    Ranking,
    TruePositives,
    compute_precision_envelope,
    sort_by_class_and_score,
    sort_integer_keys,
)
from detection.structures.instances import Instances, compute_offsets
from detection.structures.overlaps import (
    OverlapPairs,
    Similarity,
    compute_box_iou,
    find_overlapping_pairs,
    mark_group_starts,
    sort_by_overlap,
)

STANDARD_MAX_DETECTIONS = 100
DENSE_IMAGE_FACTOR = 1.5  # times the largest number of objects of one class in one image
# Built as pycocotools builds them, since their last bits decide values that lie exactly on a threshold.
IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
RECALL_POINTS = np.linspace(0, 1, 101)
AREA_RANGES = ((0, 1e10), (0, 32**2), (32**2, 96**2), (96**2, 1e10))  # all, small, medium, large


@dataclass(frozen=True)
class CocoResult:
    """COCO's metrics, with None where pycocotools gives -1: a size or class without ground-truth objects."""

    metrics: dict[str, float | None]
    class_aps: list[float | None]

    @classmethod
    def from_tables(cls, precision: np.ndarray, recall: np.ndarray, max_detections: int) -> Self:
        """Average the tables, in which NaN marks a class without ground-truth objects.

        `precision` is IoU thresholds × classes × area ranges. `recall` has one more axis, for the three limits on the
        number of detections.
        """
        tables = {
            "AP": precision[..., 0],
            "AP50": precision[0, :, 0],
            "AP75": precision[5, :, 0],
            **{f"AP{size}": precision[..., index] for index, size in enumerate("sml", 1)},
            **{f"AR{limit}": recall[..., 0, index] for index, limit in enumerate((1, 10, max_detections))},
            **{f"AR{size}": recall[..., index, -1] for index, size in enumerate("sml", 1)},
        }
        return cls(
            {name: None if np.isnan(table).all() else float(np.nanmean(table)) for name, table in tables.items()},
            [None if np.isnan(ap) else ap for ap in precision[..., 0].mean(0).tolist()],
        )


def compute_default_max_detections(ground_truth: Instances) -> int:
    """Return COCO's limit on predictions per image and class, or a higher one if an image has more such objects."""
    objects = ground_truth[~ground_truth.crowd]
    _, counts = np.unique(objects.labels * ground_truth.image_count + objects.image_indices, return_counts=True)
    max_count = int(counts.max(initial=0))
    if max_count <= STANDARD_MAX_DETECTIONS:
        return STANDARD_MAX_DETECTIONS
    return 100 * math.ceil(DENSE_IMAGE_FACTOR * max_count / 100)


class CocoMatching:
    """COCO's greedy matching of the `max_detections` highest-scoring predictions per image and class.

    `score_ranks` has a rank per prediction, which is 0 for the highest score.
    """

    def __init__(
        self,
        ground_truth: Instances,
        predictions: Instances,
        score_ranks: np.ndarray,
        class_count: int,
        max_detections: int,
        similarity: Similarity,
    ) -> None:
        # Published results on VOC treat its difficult objects as crowd regions.
        self.ground_truth = replace(ground_truth, crowd=ground_truth.crowd | ground_truth.difficult)
        self.class_count = class_count
        self.max_detections = max_detections

        order = sort_by_class_and_score(predictions, score_ranks)
        ranks_in_image = _rank_within_image(predictions.image_indices[order], predictions.labels[order])
        is_kept = ranks_in_image < max_detections
        order = order[is_kept]
        self.ranks_in_image = ranks_in_image[is_kept]
        self.dropped_count = len(predictions) - len(order)
        self.labels = predictions.labels[order]
        self.image_indices = predictions.image_indices[order]

        # The tolerance keeps the pairs whose exact box IoU rounds up to the lowest threshold.
        pairs = find_overlapping_pairs(
            self.ground_truth, predictions, IOU_THRESHOLDS[0] - 1e-6, same_class=True, similarity=similarity
        )
        if similarity is compute_box_iou:
            xywh = restore_exact_xywh(predictions)
            pairs = pairs._replace(overlap=_compute_exact_box_iou(self.ground_truth, xywh, pairs))
            self.area = (xywh[:, 2] * xywh[:, 3])[order]
        else:
            self.area = predictions.area[order]

        # From here on, a prediction is identified by its row in the ranking.
        ranking_rows = np.full(len(predictions), -1)
        ranking_rows[order] = np.arange(len(order))
        pairs = pairs._replace(prediction_rows=ranking_rows[pairs.prediction_rows])
        pairs = pairs.select(pairs.prediction_rows >= 0)
        # Among equal overlaps, pycocotools takes the last object.
        pair_order = sort_by_overlap(pairs.prediction_rows, pairs.overlap, lambda tied: (-pairs.gt_rows[tied],))
        self.pairs = pairs.select(pair_order)
        self.ranking = self._build_ranking(*AREA_RANGES[0])

    def compute_result(self, by_size: bool = True) -> CocoResult:
        """Compute the twelve metrics. Without `by_size`, those of small, medium and large objects are None."""
        precision = np.full((len(IOU_THRESHOLDS), self.class_count, len(AREA_RANGES)), np.nan)
        recall = np.full((*precision.shape, 3), np.nan)
        for area_index, area_range in enumerate(AREA_RANGES if by_size else AREA_RANGES[:1]):
            ranking = self._build_ranking(*area_range) if area_index else self.ranking
            classes = np.flatnonzero(ranking.gt_counts)
            if not len(classes):
                continue
            for iou_index in range(len(IOU_THRESHOLDS)):
                true_positives = ranking.find_true_positives(iou_index)
                labels = self.labels[true_positives.rows]
                precision[iou_index, classes, area_index] = _compute_class_aps(ranking, true_positives)
                ranks = self.ranks_in_image[true_positives.rows]
                for limit_index, limit in enumerate((1, 10, self.max_detections)):
                    counts = np.bincount(labels[ranks < limit], minlength=self.class_count)
                    recall[iou_index, classes, area_index, limit_index] = counts[classes] / ranking.gt_counts[classes]
        return CocoResult.from_tables(precision, recall, self.max_detections)

    def _build_ranking(self, min_area: float, max_area: float) -> Ranking:
        """Match at each IoU threshold. Objects and unmatched predictions outside the area range are ignored."""
        ground_truth = self.ground_truth
        is_optional = ground_truth.crowd | (ground_truth.area < min_area) | (ground_truth.area > max_area)
        # Each prediction tries the required objects before the optional ones.
        sort_keys = 2 * self.pairs.prediction_rows + is_optional[self.pairs.gt_rows]
        pairs = self.pairs.select(np.argsort(sort_keys, kind="stable"))
        is_ignored = np.tile((self.area < min_area) | (self.area > max_area), (len(IOU_THRESHOLDS), 1))
        is_true_positive = np.zeros_like(is_ignored)
        for iou_index, iou_threshold in enumerate(IOU_THRESHOLDS):
            pairs = pairs.select(pairs.overlap >= iou_threshold)
            matches = pairs.select(_match_greedily(pairs, ground_truth.crowd))
            is_ignored[iou_index, matches.prediction_rows] = is_optional[matches.gt_rows]
            is_true_positive[iou_index, matches.prediction_rows] = ~is_optional[matches.gt_rows]
        return Ranking(
            self.labels, self.image_indices, is_true_positive, is_ignored, ground_truth[~is_optional], self.class_count
        )


def compute_mean_ap(ranking: Ranking) -> float | None:
    """Return the mAP50-95 of a `CocoMatching.ranking` or of a slice of it, or None if it has no objects."""
    if not len(ranking.ground_truth):
        return None
    precision = np.full((len(IOU_THRESHOLDS), ranking.class_count), np.nan)
    for iou_index in range(len(IOU_THRESHOLDS)):
        precision[iou_index, ranking.gt_counts > 0] = _compute_class_aps(
            ranking, ranking.find_true_positives(iou_index)
        )
    return float(np.nanmean(precision))


def _compute_class_aps(ranking: Ranking, true_positives: TruePositives) -> np.ndarray:
    """Return the 101-point AP of each class that has objects."""
    labels = ranking.labels[true_positives.rows]
    recalls = true_positives.true_positive_counts / ranking.gt_counts[labels]
    cells = labels * len(RECALL_POINTS) + np.searchsorted(RECALL_POINTS, recalls, "right") - 1
    max_precision = np.zeros((ranking.class_count, len(RECALL_POINTS)))
    np.maximum.at(max_precision.reshape(-1), cells, true_positives.precision)
    return compute_precision_envelope(max_precision[ranking.gt_counts > 0]).mean(1)


def _rank_within_image(image_indices: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return, for each row, the number of earlier rows with the same image and label. Rows must be sorted by label."""
    order = sort_integer_keys(image_indices)
    is_group_start = mark_group_starts(image_indices[order]) | mark_group_starts(labels[order])
    group_indices = compute_offsets(is_group_start)[1:] - 1
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(order)) - np.flatnonzero(is_group_start)[group_indices]
    return ranks


def _compute_exact_box_iou(ground_truth: Instances, prediction_xywh: np.ndarray, pairs: OverlapPairs) -> np.ndarray:
    """Return the IoU of each pair with the arithmetic of pycocotools, so that it is equal to the last bit."""
    gt_origins, gt_sizes = np.hsplit(restore_exact_xywh(ground_truth)[pairs.gt_rows], 2)
    predicted_origins, predicted_sizes = np.hsplit(prediction_xywh[pairs.prediction_rows], 2)
    ends = np.minimum(gt_origins + gt_sizes, predicted_origins + predicted_sizes)
    intersection = (ends - np.maximum(gt_origins, predicted_origins)).prod(1)
    predicted_area = predicted_sizes.prod(1)
    union = predicted_area + gt_sizes.prod(1) - intersection
    return intersection / np.where(ground_truth.crowd[pairs.gt_rows], predicted_area, union)


def _match_greedily(pairs: OverlapPairs, is_crowd: np.ndarray) -> np.ndarray:
    """Return the indices of the pairs that match if each prediction in turn takes its first free object or crowd.

    `pairs` is sorted by prediction and then by preference. The loop is vectorized as deferred acceptance: all
    predictions propose at once, each object keeps its earliest proposal, and a rejected prediction tries its next pair.
    """
    no_pair = len(pairs.gt_rows)
    is_first_pair = np.append(mark_group_starts(pairs.prediction_rows), True)
    accepted = np.full(len(is_crowd), no_pair)
    proposals = np.flatnonzero(is_first_pair[:-1])
    crowd_matches = []
    while len(proposals):
        targets_crowd = is_crowd[pairs.gt_rows[proposals]]
        crowd_matches.append(proposals[targets_crowd])
        proposals = proposals[~targets_crowd]
        gt_rows = pairs.gt_rows[proposals]
        previous = accepted[gt_rows]
        np.minimum.at(accepted, gt_rows, proposals)
        is_accepted = accepted[gt_rows] == proposals
        displaced = previous[is_accepted & (previous != no_pair)]
        next_pairs = np.append(proposals[~is_accepted], displaced) + 1
        proposals = next_pairs[~is_first_pair[next_pairs]]
    return np.concatenate([accepted[accepted != no_pair], *crowd_matches])
