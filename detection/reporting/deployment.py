"""The results of the threshold and export commands, as text."""

from collections.abc import Mapping
from typing import Any

from detection.reporting.tables import format_interval, format_percent
from detection.reporting.terminal import format_table

OPERATING_POINT_METRICS = ("recall", "precision")


def format_operating_points(result: Mapping[str, Any]) -> str:
    """Format the result of `detection.choose_threshold`, with the metrics on test, or on val if there is no test."""
    criterion = result["wanted"]
    metric = criterion["measure"]
    target = f"{metric} of {format_percent(criterion['least'])}"
    partition = "test" if "test" in result["points"][0] else "val"
    header = ["", "threshold", f"val {metric}", f"{partition} objects"]
    for name in OPERATING_POINT_METRICS:
        header += [f"{partition} {name}", "95% CI"]
    table = [header]
    notes = []
    if partition == "val":
        notes.append("There is no test partition. The threshold was tuned on val, so these metrics are optimistic.")

    for point in result["points"]:
        metrics = point[partition]
        row = [point["name"], f"{point['threshold']:.4f}", format_percent(point["val"][metric])]
        row.append(f"{metrics['objects']:,}")
        for name in OPERATING_POINT_METRICS:
            row += [format_percent(metrics[name]), format_interval(metrics[f"{name}_interval"])]
        table.append(row)
        interval = metrics[f"{metric}_interval"]
        if point["best_possible"] is None:
            notes.append(f"{point['name']}: no threshold was chosen, since val has no objects of this class.")
        elif not point["reached"]:
            maximum = format_percent(point["best_possible"])
            notes.append(f"{point['name']}: no threshold reaches a {target} on val. The maximum is {maximum}.")
        elif interval and interval[1] < criterion["least"]:
            notes.append(
                f"{point['name']}: the confidence interval on test is below the target {target}. "
                "The validation set may be too small, or differ from the test set."
            )
    title = f"Thresholds chosen on val for a minimum {target}, at IoU {criterion['iou_threshold']}:"
    return "\n".join([title, format_table(table), *notes])


def format_quantization_results(results: Mapping[str, Mapping[str, Any]]) -> str:
    """Format the accuracy, latency and size of the "fp32" and "int8" exports."""
    table = [["", f"mAP50-95 on {results['int8']['partition']}", "latency (ms)", "size (MB)"]]
    for name, result in results.items():
        latency = f"{1000 * result['seconds']:.1f}"
        table.append([name, format_percent(result["coco_ap"]), latency, f"{result['bytes'] / 1e6:.2f}"])
    return format_table(table)
