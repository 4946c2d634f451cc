"""The metrics by slice as tables of strings and as sentences, shared by the terminal output and the HTML report."""

from detection.metrics.schema import Comparison, SliceMetrics
from detection.metrics.slices import SIGNIFICANCE_LEVEL
from detection.reporting.tables import GROUP_COLUMN_TITLES, MetricsMapping, Table, format_points

MAX_PLOTTED_SLICES = 25
MAX_LISTED_SLICES = 10
COLUMN_TITLES = {
    "coco_ap": "mAP50-95",
    "voc_map": "mAP50",
    **{key: GROUP_COLUMN_TITLES[key] for key in ("loc_err", "clf_err", "det_err")},
}


def rank_slices(metrics: MetricsMapping) -> list[tuple[str, SliceMetrics]]:
    """Return the slices that are marked as worse and then the others, each in descending order of detection error."""
    return sorted(metrics["slices"].items(), key=lambda item: (not item[1]["worse"], -(item[1]["det_err"] or 0)))


def build_slice_table(metrics: MetricsMapping) -> Table:
    """Return a row for each slice, with each metric in percent and its confidence interval in parentheses."""
    table = [["slice", "images", "objects", *COLUMN_TITLES.values(), "recall", ""]]
    for name, slice_metrics in rank_slices(metrics):
        counts = [f"{slice_metrics['images']:,}", f"{slice_metrics['counts']['truths']:,}"]
        cells = [_format_estimate(slice_metrics, key) for key in (*COLUMN_TITLES, "det_recall")]
        table.append([name, *counts, *cells, "worse" if slice_metrics["worse"] else ""])
    return table


def build_slice_notes(metrics: MetricsMapping) -> list[str]:
    """Return the sentences that name the worse slices and explain the table."""
    slices = metrics["slices"]
    worse_names = [name for name, slice_metrics in rank_slices(metrics) if slice_metrics["worse"]]
    verdict = "No slice is significantly worse than the rest."
    if worse_names:
        names = ", ".join(worse_names[:MAX_LISTED_SLICES])
        if len(worse_names) > MAX_LISTED_SLICES:
            names += f" and {len(worse_names) - MAX_LISTED_SLICES:,} more"
        verdict = f"WARNING: significantly worse than the rest: {names}."
    notes = [
        verdict,
        "Values are percentages, with 95% confidence intervals. "
        f"Chance alone marks any slice in at most {SIGNIFICANCE_LEVEL:.1%} of evaluations.",
        "Fewer images tend to give a higher mAP, so compare it between slices of similar size.",
    ]
    single_group_count = sum(entry["resampled_groups"] == 1 for entry in slices.values())
    if single_group_count:
        notes.append(
            f"Slices of one image or one group of images have no confidence interval ({single_group_count:,})."
        )
    is_resampled_by_image = all(entry["resampled_groups"] == entry["images"] for entry in slices.values())
    if is_resampled_by_image and metrics["resampled_groups"] < metrics["images"]:
        notes.append("Within a slice, the images are treated as independent, since --group-by does not subdivide it.")
    return notes


def describe_slice_comparison(comparison: Comparison) -> str:
    return (
        f"B ({comparison['b']}) minus A ({comparison['a']}) by slice, in points. A letter names the better model if "
        "the difference is significant, allowing for the number of slices."
    )


def build_slice_comparison_table(comparison: Comparison) -> Table:
    """Return a row for each slice, starting with those that have a significant difference."""
    suffixes = {comparison["a"]: " A", comparison["b"]: " B", None: "  "}
    slices = sorted(
        comparison["slices"].items(), key=lambda item: not any(entry["better"] for entry in item[1].values())
    )
    table = [["slice", *COLUMN_TITLES.values()]]
    for name, differences in slices:
        cells = [
            format_points(differences[key]["difference"]) + suffixes[differences[key]["better"]]
            for key in COLUMN_TITLES
        ]
        table.append([name, *cells])
    return table


def _format_estimate(metrics: MetricsMapping, key: str) -> str:
    if metrics[key] is None:
        return "n/a"
    text = f"{100 * metrics[key]:.1f}"
    interval = metrics["intervals"].get(key)
    if interval:
        text += f" ({100 * interval[0]:.1f}–{100 * interval[1]:.1f})"
    return text
