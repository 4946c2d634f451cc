"""Metrics as tables of strings and as sentences, shared by the terminal output and the HTML report."""

from collections.abc import Mapping, Sequence
from typing import Any

from detection.metrics.bootstrap import MIN_GROUPS_FOR_SIGNIFICANCE
from detection.metrics.coco_ap import STANDARD_MAX_DETECTIONS
from detection.metrics.schema import Comparison
from detection.metrics.scoring import get_metric
from detection.utils.errors import format_count

Table = list[list[str]]  # the first row is the header
MetricsMapping = Mapping[str, Any]  # an evaluation's metrics, or a summary.json of any release

MIN_CAP_EFFECT = 0.001  # a limit on detections that changes mAP50-95 by less gets no note
MIN_OBJECTS_FOR_RANKING = 10  # the metrics of a class or size with fewer objects are mostly noise
METRIC_TITLES = {
    "coco_ap": "mAP50-95 (COCO)",
    "loc_err": "localization error",
    "clf_err": "classification error",
    "det_err": "detection error",
    "voc_map": "mAP50 (VOC)",
}
# For a single class or size, so the APs are not means.
GROUP_COLUMN_TITLES = {
    "coco_ap": "AP50-95",
    "loc_err": "loc err",
    "clf_err": "clf err",
    "det_err": "det err",
    "det_precision": "precision",
    "det_recall": "recall",
    "voc_ap": "AP50",
}
ERROR_TYPE_TITLES = {
    "missed": "false negative (missed)",
    "wrong_class": "wrong class",
    "poorly_placed": "false positive (localization)",
    "duplicate": "false positive (duplicate)",
    "background": "false positive (background)",
}


def format_percent(fraction: float | None) -> str:
    return "n/a" if fraction is None else f"{fraction:.2%}"


def format_points(difference: float | None) -> str:
    """Format a difference of fractions in signed percentage points."""
    return "n/a" if difference is None else f"{100 * difference:+z.2f}"


def format_mean_and_std(mean: float | None, std: float | None) -> str:
    """Format fractions as percentages without the sign, such as "37.10 ± 0.25"."""
    if mean is None:
        return "n/a"
    if std is None:
        return f"{100 * mean:.2f}"
    return f"{100 * mean:.2f} ± {100 * std:.2f}"


def format_options(options: Mapping[str, Any]) -> str:
    """Format the options that distinguish a cross-validation candidate."""
    return " ".join(f"{name}={value}" for name, value in options.items()) or "the base configuration"


def format_interval(interval: Sequence[float] | None, sign: str = "") -> str:
    """Format two fractions as a range in percentage points. Pass sign="+" to always print the sign."""
    if not interval:
        return ""
    low, high = interval
    return f"{100 * low:{sign}.2f} to {100 * high:{sign}.2f}"


def format_threshold(metrics: MetricsMapping) -> str:
    origin = f"tuned on {metrics['threshold_tuned_on']}" if metrics["threshold_tuned_on"] else "not tuned"
    return f"{metrics['threshold']:.4g} ({origin})"


def format_settings(metrics: MetricsMapping) -> str:
    """Describe the images and the thresholds of an evaluation."""
    text = f"{metrics['images']:,} images, score threshold {format_threshold(metrics)}, IoU {metrics['iou_threshold']}"
    if "task" in metrics:
        text += f" (--task {metrics['task']})"
    if metrics["ignore_difficult"]:
        text += ", difficult objects ignored"
    return text


def build_notes(metrics: MetricsMapping) -> list[str]:
    """Return the sentences that follow the summary table: the counts, then any caveats and warnings."""
    counts_template = "{truths:,} objects, {predictions:,} predictions, {matched:,} matched, {correct:,} correct."
    notes = [counts_template.format_map(metrics["counts"])]
    best = metrics.get("best")
    if best and best["det_err"] != metrics["det_err"]:
        notes.append(
            f"The best score threshold for these images is {best['threshold']:.4g}, "
            f"with a detection error of {format_percent(best['det_err'])}."
        )
    group_count = metrics.get("resampled_groups", metrics["images"])
    if group_count < metrics["images"]:
        note = f"The confidence intervals resample {group_count:,} groups of related images."
        if group_count < MIN_GROUPS_FOR_SIGNIFICANCE:
            note += f" A significant difference between models needs at least {MIN_GROUPS_FOR_SIGNIFICANCE} groups."
        notes.append(note)
    if metrics.get("classes_left_out"):
        notes.append(
            f"{len(metrics['classes_left_out']):,} classes of the model are not in the dataset and are ignored."
        )
    if metrics.get("images_unreadable"):
        notes.append(f"WARNING: {metrics['images_unreadable']:,} images could not be read. Replace or remove them.")
    if metrics.get("images_trained_on"):
        notes.append(
            f"WARNING: {metrics['images_trained_on']:,} of these images were trained on, so the metrics are optimistic."
        )
    if "coco_cap" in metrics:
        notes += _describe_detection_limit(metrics["coco_cap"], get_metric(metrics, "coco_ap"))
    return notes


def _describe_detection_limit(coco_cap: Mapping[str, Any], ap: float | None) -> list[str]:
    """State the limit on predictions if it changes mAP50-95, or if it is not COCO's standard."""
    rule = f"The COCO metrics count the top {coco_cap['max_detections']:,} predictions per image and class"
    uncapped_ap = coco_cap.get("uncapped_ap")  # absent from the summaries of earlier releases
    if ap is not None and uncapped_ap is not None and abs(uncapped_ap - ap) >= MIN_CAP_EFFECT:
        return [
            f"{rule}, which dropped {coco_cap['predictions_left_out']:,}. With those, mAP50-95 would be "
            f"{format_percent(uncapped_ap)}: pass a higher --max-detections to evaluate."
        ]
    if coco_cap["max_detections"] != STANDARD_MAX_DETECTIONS:
        return [f"{rule}, instead of the standard {STANDARD_MAX_DETECTIONS}."]
    return []


def build_summary_table(metrics: MetricsMapping) -> Table:
    """Return a row for each main metric. The interval column is present only if `metrics` has intervals."""
    intervals = metrics.get("intervals", {})
    table = [["", "value", "95% confidence interval", "precision", "recall"]]
    for key, title in METRIC_TITLES.items():
        precision = recall = ""
        if key in ("loc_err", "det_err"):
            precision = format_percent(metrics[key.replace("err", "precision")])
            recall = format_percent(metrics[key.replace("err", "recall")])
        value = format_percent(get_metric(metrics, key))
        table.append([title, value, format_interval(intervals.get(key)), precision, recall])
    table.append(["mAP50 (VOC07)", format_percent(metrics["voc07_map"]), "", "", ""])
    if not intervals:
        return [[title, value, precision, recall] for title, value, _, precision, recall in table]
    return table


def build_coco_table(metrics: MetricsMapping) -> Table:
    return [["", *metrics["coco"]], ["COCO", *map(format_percent, metrics["coco"].values())]]


def build_errors_table(metrics: MetricsMapping) -> Table:
    """Return the count of each error type and the gain from fixing it, in descending order of gain."""
    table = [["error type", "count", "mAP50 gain if fixed"]]
    for error_type, gain in rank_error_gains(metrics):
        table.append([ERROR_TYPE_TITLES[error_type], f"{metrics['errors'][error_type]:,}", format_points(gain)])
    return table


def rank_error_gains(metrics: MetricsMapping) -> list[tuple[str, float | None]]:
    return sorted(metrics["error_gains"].items(), key=lambda item: -(item[1] or 0))


def describe_weakest_groups(metrics: MetricsMapping) -> list[str]:
    """Return a sentence on the object size with the lowest recall, and one on the class with the lowest AP50."""
    sentences = []
    size = _find_weakest_group(metrics["per_size"], "det_recall")
    if size is not None:
        counts = metrics["per_size"][size]["counts"]
        sentences.append(
            f"The worst object size is {size}: its recall is {counts['correct'] / counts['truths']:.1%} on "
            f"{format_count(counts['truths'], 'object')}, against {metrics['det_recall']:.1%} overall."
        )
    class_name = _find_weakest_group(metrics["per_class"], "voc_ap")
    if class_name is not None:
        class_metrics = metrics["per_class"][class_name]
        sentences.append(
            f"The worst class is {class_name}: its AP50 is {class_metrics['voc_ap']:.1%} on "
            f"{format_count(class_metrics['counts']['truths'], 'object')}, against {metrics['voc_map']:.1%} overall."
        )
    return sentences


def _find_weakest_group(groups: Mapping[str, MetricsMapping], key: str) -> str | None:
    """Return the group with the lowest `key`, or None if all are equal. Rare groups count only if few others exist."""
    values = {name: metrics[key] for name, metrics in groups.items() if metrics[key] is not None}
    frequent_names = [name for name in values if groups[name]["counts"]["truths"] >= MIN_OBJECTS_FOR_RANKING]
    if len(frequent_names) > 1:
        values = {name: values[name] for name in frequent_names}
    if len(set(values.values())) < 2:
        return None
    return min(values, key=values.__getitem__)


def build_size_table(metrics: MetricsMapping) -> Table:
    return _build_group_table("size", metrics["per_size"])


def build_class_table(metrics: MetricsMapping) -> Table:
    """Return a row for each class, in descending order of object count."""
    classes = sorted(metrics["per_class"].items(), key=lambda item: -item[1]["counts"]["truths"])
    return _build_group_table("class", dict(classes))


def build_sources_table(results: Mapping[str, MetricsMapping]) -> Table:
    """Return a row of main metrics for each checkpoint or predictions file."""
    table = [["", "threshold", *METRIC_TITLES.values()]]
    for name, metrics in results.items():
        table.append([name, format_threshold(metrics), *(format_percent(metrics[key]) for key in METRIC_TITLES)])
    return table


def build_candidates_table(search: Mapping[str, Any]) -> Table:
    """Return the mean and standard deviation over the folds for each candidate of a cross-validation summary."""
    table = [["candidate", *(f"{title}, %" for title in METRIC_TITLES.values())]]
    for candidate in search["candidates"]:
        name = format_options(candidate["options"])
        if not all(candidate["folds"]):
            name += " (diverged)"
        cells = [format_mean_and_std(candidate["mean"][key], candidate["std"][key]) for key in METRIC_TITLES]
        table.append([name, *cells])
    return table


def build_comparison_table(comparison: Comparison) -> Table:
    table = [[f"{comparison['b']} minus {comparison['a']}", "points", "paired 95% confidence interval", "better"]]
    for key, title in METRIC_TITLES.items():
        entry = comparison["differences"][key]
        points = format_points(entry["difference"])
        table.append([title, points, format_interval(entry["interval"], "+"), entry["better"] or "not significant"])
    return table


def _build_group_table(title: str, groups: Mapping[str, MetricsMapping]) -> Table:
    keys = [key for key in GROUP_COLUMN_TITLES if any(key in metrics for metrics in groups.values())]
    table = [[title, "objects", "predictions", *(GROUP_COLUMN_TITLES[key] for key in keys)]]
    for name, metrics in groups.items():
        counts = [f"{metrics['counts'][key]:,}" for key in ("truths", "predictions")]
        table.append([name, *counts, *(format_percent(metrics[key]) for key in keys)])
    return table
