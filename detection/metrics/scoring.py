"""The evaluation of one set of predictions, and the comparison of several."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import combinations
from typing import Any, Protocol

import numpy as np

from detection.data import Dataset, Instances
from detection.metrics.bootstrap import (
    MIN_GROUPS_FOR_SIGNIFICANCE,
    bootstrap_metrics,
    compute_confidence_interval,
    compute_paired_interval,
    is_significant_among,
    remap_group_ids,
)
from detection.metrics.coco_ap import CocoMatching, CocoResult, compute_default_max_detections
from detection.metrics.coco_backends import EXTERNAL_BACKENDS, evaluate_with_backend
from detection.metrics.error_gains import compute_error_gains
from detection.metrics.matching import match_predictions
from detection.metrics.outcomes import Outcomes
from detection.metrics.rates import ERROR_RATE_KEYS, compute_error_curve, compute_rate_metrics
from detection.metrics.schema import (
    Comparison,
    ConfusionMatrix,
    DetailedMetrics,
    Difference,
    GroupMetrics,
    Interval,
    Metrics,
)
from detection.metrics.voc_ap import (
    INCLUSIVE_FORMATS,
    VocMatching,
    compute_class_curves,
    extend_by_last_pixel,
    match_for_voc,
)
from detection.structures.boxes import compute_box_area
from detection.structures.overlaps import Similarity, compute_box_iou, get_similarity
from detection.utils.errors import UserError

MetricsDict = dict[str, Any]  # `Metrics` with further keys, as in a run's summary.json
BUILTIN_BACKEND = "builtin"
MAX_DENSE_CONFUSION_CLASSES = 1500  # the dense confusion matrix is quadratic in the number of classes


class ResampledMetrics(Protocol):
    """An evaluation or one of its slices."""

    @property
    def summary(self) -> Mapping[str, Any]: ...

    @property
    def bootstrap_samples(self) -> Mapping[str, np.ndarray]: ...

    @property
    def group_count(self) -> int: ...


class Evaluation:
    """All metrics of `predictions` on `dataset`.

    Args:
        threshold: The score threshold of the error rates. None selects the best one. AP uses all predictions.
        tuned_on: The name of the partition that the threshold was tuned on, which is only recorded.
        iou_threshold: The minimum similarity of a match in the error rates.
        ignore_difficult: Exclude VOC's difficult objects from the error rates.
        with_coco: Also compute the COCO metrics.
        coco_backend: The implementation of the COCO metrics.
        max_detections: COCO's limit on predictions per image and class. None derives it from the ground truth.
        seed: The seed of the bootstrap.
        groups: A group id for each image. The bootstrap resamples whole groups.
        similarity: The overlap function of every metric. The default is the IoU of the dataset's boxes or shapes.
    """

    def __init__(
        self,
        dataset: Dataset,
        predictions: Instances,
        threshold: float | None,
        *,
        tuned_on: str | None = None,
        iou_threshold: float = 0.5,
        ignore_difficult: bool = False,
        with_coco: bool = True,
        coco_backend: str = BUILTIN_BACKEND,
        max_detections: int | None = None,
        seed: int = 0,
        groups: np.ndarray | None = None,
        similarity: Similarity | None = None,
    ) -> None:
        similarity = similarity or get_similarity(dataset.boxes)
        dataset = replace(dataset, boxes=dataset.encode_masks(dataset.boxes))
        predictions = dataset.encode_masks(predictions)
        validate_settings(iou_threshold, max_detections, coco_backend, similarity)
        self.tuned_on = tuned_on
        self.iou_threshold = iou_threshold
        self.ignore_difficult = ignore_difficult
        self.max_detections = max_detections or compute_default_max_detections(dataset.boxes)
        self.seed = seed
        self.similarity = similarity
        self.class_count = len(dataset.class_names)

        # AP breaks ties in score by image id, as pycocotools does.
        image_order = _sort_image_ids(dataset.image_ids)
        self.image_order = image_order  # the index in `dataset` of each image of `self.dataset`
        self.dataset = dataset.select_images(image_order)
        self.predictions = predictions.select_images(image_order)
        self.group_ids = np.arange(len(dataset)) if groups is None else remap_group_ids(groups[image_order])
        self.group_count = int(self.group_ids.max(initial=-1)) + 1
        # Some annotation tools write an area of 0 for every box.
        objects = self.dataset.boxes
        self.ground_truth = replace(
            objects, area=np.where(objects.area > 0, objects.area, compute_box_area(objects.xyxy))
        )

        self.matching = match_predictions(self.ground_truth, self.predictions, iou_threshold, similarity=similarity)
        self.curve = compute_error_curve(self.ground_truth, self.predictions, self.matching, ignore_difficult)
        self.threshold = self.curve.find_best_threshold() if threshold is None else threshold
        self.voc_matching = self._match_for_voc()
        self.rankings = {"voc_map": self.voc_matching.ranking}
        self.class_curves = compute_class_curves(self.rankings["voc_map"])
        self.coco: CocoResult | None = None
        if with_coco:
            coco_matching = self._match_for_coco(self.max_detections)
            self.rankings["coco_ap"] = coco_matching.ranking
            self.dropped_count = coco_matching.dropped_count
            if coco_backend == BUILTIN_BACKEND:
                self.coco = coco_matching.compute_result()
            else:
                self.coco = evaluate_with_backend(
                    coco_backend, coco_matching.ground_truth, self.predictions, self.class_count, self.max_detections
                )

    @cached_property
    def outcomes(self) -> Outcomes:
        return Outcomes.from_matching(
            self.matching, self.ground_truth, self.predictions, self.threshold, self.ignore_difficult
        )

    @cached_property
    def bootstrap_samples(self) -> dict[str, np.ndarray]:
        return bootstrap_metrics(self.outcomes.count_per_image(), self.rankings, self.group_ids, self.seed)

    @cached_property
    def summary(self) -> Metrics:
        counts = self.curve.get_counts(self.threshold)
        curves = self.class_curves.values()
        summary: Metrics = {
            "images": len(self.dataset),
            **compute_rate_metrics(counts),
            "voc_map": compute_mean([curve.compute_all_point_ap() for curve in curves]),
            "voc07_map": compute_mean([curve.compute_11_point_ap() for curve in curves]),
            "threshold": self.threshold,
            "threshold_tuned_on": self.tuned_on,
            "iou_threshold": self.iou_threshold,
            "ignore_difficult": self.ignore_difficult,
            "counts": counts.to_dict(),
        }
        if self.ground_truth.task != "box":
            summary["task"] = self.ground_truth.task
        if self.coco:
            summary["coco_ap"] = self.coco.metrics["AP"]
            summary["coco"] = self.coco.metrics
            summary["coco_cap"] = {
                "max_detections": self.max_detections,
                "predictions_left_out": self.dropped_count,
                "uncapped_ap": self._compute_uncapped_ap() if self.dropped_count else summary["coco_ap"],
            }
        return summary

    @cached_property
    def metrics(self) -> DetailedMetrics:
        """The summary with its confidence intervals and breakdowns."""
        best_threshold = self.curve.find_best_threshold()
        return {
            **self.summary,
            "intervals": compute_intervals(self.bootstrap_samples, self.summary),
            "resampled_groups": self.group_count,
            "best": {"threshold": best_threshold, **compute_rate_metrics(self.curve.get_counts(best_threshold))},
            "errors": self.outcomes.count_error_types(self.iou_threshold, self.similarity),
            "error_gains": compute_error_gains(self.voc_matching, self.similarity),
            "per_size": self.outcomes.compute_size_metrics(),
            "per_class": self._compute_class_metrics(),
            "confusion": self._build_confusion_matrix(),
        }

    def _match_for_voc(self) -> VocMatching:
        ground_truth = self.ground_truth
        predictions = self.predictions
        # A box that was read from 1-based coordinates already includes its last pixel.
        is_inclusive = self.dataset.format in INCLUSIVE_FORMATS and not self.dataset.pixel_origin
        if is_inclusive and self.similarity is compute_box_iou:
            ground_truth = extend_by_last_pixel(ground_truth)
            predictions = extend_by_last_pixel(predictions)
        return match_for_voc(ground_truth, predictions, self.matching.levels, self.class_count, self.similarity)

    def _match_for_coco(self, max_detections: int) -> CocoMatching:
        return CocoMatching(
            self.ground_truth, self.predictions, self.matching.levels, self.class_count, max_detections, self.similarity
        )

    def _compute_uncapped_ap(self) -> float | None:
        return self._match_for_coco(len(self.predictions)).compute_result(by_size=False).metrics["AP"]

    def _compute_class_metrics(self) -> dict[str, GroupMetrics]:
        class_metrics = self.outcomes.compute_class_metrics(self.class_count)
        for label, metrics in enumerate(class_metrics):
            curve = self.class_curves.get(label)
            metrics["voc_ap"] = curve.compute_all_point_ap() if curve else None
            metrics["voc07_ap"] = curve.compute_11_point_ap() if curve else None
            if self.coco:
                metrics["coco_ap"] = self.coco.class_aps[label]
        return dict(zip(self.dataset.class_names, class_metrics, strict=True))

    def _build_confusion_matrix(self) -> ConfusionMatrix:
        cells = self.outcomes.count_confusions(self.class_count)
        confusion: ConfusionMatrix = {
            "classes": list(self.dataset.class_names),
            "cells": cells.tolist(),
            "matrix": None,
        }
        if self.class_count <= MAX_DENSE_CONFUSION_CLASSES:
            gt_labels, predicted_labels, counts = cells.T
            matrix = np.zeros((self.class_count + 1, self.class_count + 1), np.int64)
            matrix[gt_labels, predicted_labels] = counts
            confusion["matrix"] = matrix.tolist()
        return confusion


def compute_metrics(dataset: Dataset, predictions: Instances, threshold: float | None, **settings: Any) -> Metrics:
    """Return only the summary of an `Evaluation`, which needs no bootstrap and is fast enough for every epoch."""
    return Evaluation(dataset, predictions, threshold, **settings).summary


def compare_evaluations(evaluations: Mapping[str, Evaluation]) -> list[Comparison]:
    """Return the differences b − a for each two evaluations, which must share their images and their seed."""
    return [
        {"a": name_a, "b": name_b, "differences": compute_differences(name_a, a, name_b, b)}
        for (name_a, a), (name_b, b) in combinations(evaluations.items(), 2)
    ]


def compute_differences(
    name_a: str, a: ResampledMetrics, name_b: str, b: ResampledMetrics, test_count: int = 1
) -> dict[str, Difference]:
    """Return b − a for each resampled metric. `test_count` is the number of such comparisons to adjust for."""
    differences: dict[str, Difference] = {}
    for key in a.bootstrap_samples:
        value_a = get_metric(a.summary, key)
        value_b = get_metric(b.summary, key)
        difference = None if value_a is None or value_b is None else value_b - value_a
        samples = b.bootstrap_samples[key] - a.bootstrap_samples[key]
        interval = compute_paired_interval(samples, difference)
        better = None
        if difference is not None and interval and a.group_count >= MIN_GROUPS_FOR_SIGNIFICANCE:
            is_significant = not interval[0] <= 0 <= interval[1]
            if is_significant and test_count > 1:
                is_significant = is_significant_among(samples, difference, a.group_count, test_count)
            if is_significant:
                is_b_lower = interval[0] < 0
                is_lower_better = key in ERROR_RATE_KEYS
                better = name_b if is_b_lower == is_lower_better else name_a
        differences[key] = {"difference": difference, "interval": interval, "better": better}
    return differences


def compute_intervals(samples: Mapping[str, np.ndarray], metrics: Mapping[str, Any]) -> dict[str, Interval | None]:
    """Return the confidence interval of each metric that has bootstrap `samples`."""
    return {key: compute_confidence_interval(values, get_metric(metrics, key)) for key, values in samples.items()}


def get_metric(metrics: Mapping[str, Any], key: str) -> float | None:
    """Return the metric `key`, or None if it is undefined or was not computed."""
    if key == "coco_ap" and key not in metrics:  # version 0.2 stored it under "coco" only
        return metrics.get("coco", {}).get("AP")
    return metrics.get(key)


def get_selection_metric(metrics: Mapping[str, Any], key: str) -> float:
    """Return the metric `key` such that higher is better, or -1 if it is missing, as "last" always is."""
    value = get_metric(metrics, key)
    if value is None:
        return -1
    return 1 - value if key in ERROR_RATE_KEYS else value


def compute_mean_and_std(values: Sequence[Any]) -> tuple[float | None, float | None]:
    """Return the mean and the sample standard deviation. Both are None if any value is None."""
    if None in values:
        return None, None
    std = float(np.std(values, ddof=1)) if len(values) > 1 else None
    return float(np.mean(values)), std


def validate_settings(
    iou_threshold: float, max_detections: int | None, coco_backend: str, similarity: Similarity = compute_box_iou
) -> None:
    """Raise UserError if a setting of `Evaluation` is invalid."""
    backends = (BUILTIN_BACKEND, *EXTERNAL_BACKENDS)
    if coco_backend not in backends:
        raise UserError(f"Unknown --coco-backend {coco_backend!r}. Pass one of: {', '.join(backends)}.")
    if coco_backend != BUILTIN_BACKEND and similarity is not compute_box_iou:
        raise UserError(f"--coco-backend {coco_backend} supports only box IoU. Pass --coco-backend {BUILTIN_BACKEND}.")
    if not 0 < iou_threshold <= 1:
        raise UserError(f"--iou-threshold must be above 0 and at most 1, not {iou_threshold}.")
    if max_detections is not None and max_detections <= 10:
        raise UserError(f"--max-detections must be above 10 (the limit of COCO's AR10), not {max_detections}.")


def _sort_image_ids(image_ids: np.ndarray) -> np.ndarray:
    """Return the indices that sort the ids, with integers before strings."""
    keys = [(isinstance(image_id, str), image_id) for image_id in image_ids.tolist()]
    return np.array(sorted(range(len(keys)), key=keys.__getitem__), int)


def compute_mean(values: list[float]) -> float | None:
    return float(np.mean(values)) if values else None
