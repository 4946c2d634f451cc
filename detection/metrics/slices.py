"""Metrics for each slice of the images, such as a camera or a site, from the matches of the whole evaluation."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from detection.metrics.bootstrap import RESAMPLE_COUNT, bootstrap_metrics, remap_group_ids
from detection.metrics.coco_ap import compute_mean_ap
from detection.metrics.ranking import Ranking, compute_precision_envelope, split_indices
from detection.metrics.rates import Counts, compute_rate_metrics
from detection.metrics.schema import Difference, SliceMetrics
from detection.metrics.scoring import Evaluation, compute_differences, compute_intervals, compute_mean
from detection.metrics.slice_significance import compute_slice_p_values
from detection.metrics.voc_ap import compute_class_curves
from detection.utils.sorting import build_natural_sort_key

SIGNIFICANCE_LEVEL = 0.025  # one tail of a 95% interval; the probability that chance marks any slice as worse
# The bootstrap of each slice has RESAMPLE_COUNT resamples, or fewer if all slices together would exceed the total.
MAX_TOTAL_RESAMPLES = 20_000
MIN_RESAMPLE_COUNT = 200
RESAMPLES_PER_CHUNK = 100


@dataclass(frozen=True)
class SliceResult:
    summary: SliceMetrics
    bootstrap_samples: dict[str, np.ndarray]
    group_count: int


def evaluate_slices(evaluation: Evaluation, slice_names: Sequence[str]) -> dict[str, SliceResult]:
    """Return the result of each slice, in natural order. `slice_names` follows the images of `evaluation.dataset`."""
    names = sorted(dict.fromkeys(slice_names), key=build_natural_sort_key)
    index_by_name = {name: index for index, name in enumerate(names)}
    slice_ids = np.array([index_by_name[name] for name in slice_names])
    unit_ids = _assign_units(evaluation.group_ids, slice_ids, len(names))
    image_counts = evaluation.outcomes.count_per_image()
    det_err_p_values, ap_p_values = _compute_p_values(evaluation, image_counts, slice_ids, unit_ids).T.tolist()
    resample_count = min(max(MAX_TOTAL_RESAMPLES // len(names), MIN_RESAMPLE_COUNT), RESAMPLE_COUNT)
    ranking_iterators = {key: ranking.iter_slices(slice_ids) for key, ranking in evaluation.rankings.items()}

    results = {}
    for index, image_indices in enumerate(split_indices(slice_ids, len(names))):
        rankings = {key: next(iterator) for key, iterator in ranking_iterators.items()}
        slice_counts = image_counts[:, image_indices]
        group_ids = remap_group_ids(unit_ids[image_indices])
        group_count = int(group_ids.max()) + 1
        samples = bootstrap_metrics(
            slice_counts, rankings, group_ids, evaluation.seed, resample_count, RESAMPLES_PER_CHUNK
        )
        counts = Counts(*slice_counts.sum(1).tolist())
        curves = compute_class_curves(rankings["voc_map"]).values()
        summary: SliceMetrics = {
            "images": len(image_indices),
            **compute_rate_metrics(counts),
            "voc_map": compute_mean([curve.compute_all_point_ap() for curve in curves]),
            "counts": counts.to_dict(),
            "intervals": {},
            "resampled_groups": group_count,
            "p_value": det_err_p_values[index],
            "worse": False,
        }
        if "coco_ap" in rankings:
            summary["coco_ap"] = compute_mean_ap(rankings["coco_ap"])
        summary["intervals"] = compute_intervals(samples, summary)
        results[names[index]] = SliceResult(summary, samples, group_count)
    _mark_worse_slices([result.summary for result in results.values()], ap_p_values)
    return results


def compare_slices(
    slices_by_source: Mapping[str, Mapping[str, SliceResult]], name_a: str, name_b: str
) -> dict[str, dict[str, Difference]]:
    """Return the differences b − a in each slice. Their significance is adjusted for the number of slices."""
    slices_a = slices_by_source[name_a]
    slices_b = slices_by_source[name_b]
    return {
        name: compute_differences(name_a, slices_a[name], name_b, slices_b[name], test_count=len(slices_a))
        for name in slices_a
    }


def _mark_worse_slices(summaries: Sequence[SliceMetrics], ap_p_values: Sequence[float]) -> None:
    """Lower each `p_value` to that of the AP test if the slice's own mAP is below average, and set `worse`.

    The average is that of the slices. The overall mAP is often lower, since fewer images give a higher mAP.
    """
    slice_aps = [summary.get("coco_ap", summary["voc_map"]) for summary in summaries]
    mean_ap = compute_mean([ap for ap in slice_aps if ap is not None]) or 0
    for summary, ap, ap_p_value in zip(summaries, slice_aps, ap_p_values, strict=True):
        if ap is not None and ap < mean_ap:
            summary["p_value"] = min(summary["p_value"], ap_p_value)
        summary["worse"] = summary["p_value"] <= SIGNIFICANCE_LEVEL


def _assign_units(group_ids: np.ndarray, slice_ids: np.ndarray, slice_count: int) -> np.ndarray:
    """Return each image's unit of resampling: the images that share its group and its slice.

    If every slice is one group, as with the same rule for --group-by and --slice-by, each image is its own unit.
    """
    unit_ids = remap_group_ids(group_ids * slice_count + slice_ids)
    if unit_ids.max() + 1 == slice_count:
        return np.arange(len(slice_ids))
    return unit_ids


def _compute_p_values(
    evaluation: Evaluation, image_counts: np.ndarray, slice_ids: np.ndarray, unit_ids: np.ndarray
) -> np.ndarray:
    """Test the detection error and the AP of each slice against the other images. Return slices × 2 p-values."""
    gt_counts, prediction_counts, _, correct_counts = image_counts
    box_counts = gt_counts + prediction_counts
    ranking = evaluation.rankings.get("coco_ap", evaluation.rankings["voc_map"])
    object_counts = ranking.ground_truth.counts_per_image

    def sum_per_unit(*columns: np.ndarray) -> np.ndarray:
        return np.column_stack([np.bincount(unit_ids, column) for column in columns])

    errors = sum_per_unit(box_counts - 2 * correct_counts, object_counts - _sum_precision_per_image(ranking))
    unit_slice_ids = np.zeros(len(errors), int)
    unit_slice_ids[unit_ids] = slice_ids
    return compute_slice_p_values(errors, sum_per_unit(box_counts, object_counts), unit_slice_ids, evaluation.seed)


def _sum_precision_per_image(ranking: Ranking) -> np.ndarray:
    """Return the sum of the interpolated precisions of each image's true positives, averaged over IoU thresholds.

    A class's AP is that sum over all images divided by its object count, so this is the image's share of the AP.
    """
    sums = np.zeros(ranking.ground_truth.image_count)
    for iou_index in range(len(ranking.is_true_positive)):
        true_positives = ranking.find_true_positives(iou_index)
        # Shifting each class below the previous one restarts the envelope at each class.
        shift = 2 * ranking.labels[true_positives.rows]
        envelope = compute_precision_envelope(true_positives.precision - shift) + shift
        sums += np.bincount(ranking.image_indices[true_positives.rows], envelope, len(sums))
    return sums / len(ranking.is_true_positive)
