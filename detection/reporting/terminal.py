"""Metrics as plain text for the terminal."""

import unicodedata
from collections.abc import Mapping
from typing import Any

from detection.metrics.rates import ERROR_RATE_KEYS
from detection.metrics.scoring import get_metric
from detection.reporting import slice_tables, tables
from detection.reporting.tables import MetricsMapping, Table, format_percent

MAX_PRINTED_CLASSES = 25
MAX_PRINTED_SLICES = 25
EPOCH_METRIC_TITLES = {"coco_ap": "mAP50-95", "voc_map": "mAP50", "det_precision": "precision", "det_recall": "recall"}


def format_epoch_line(title: str, record: Mapping[str, Any]) -> str:
    """Format an epoch's record, which includes its timings. Precision and recall are at its score threshold."""
    parts = [title, f"loss {record['loss']:.3f}"]
    parts += [f"{name} {format_percent(get_metric(record, key))}" for key, name in EPOCH_METRIC_TITLES.items()]
    parts += [format_error_rates(record), f"{record['images_per_second']:.1f} images/s", f"{record['seconds']:.0f} s"]
    return "  ".join(parts)


def format_error_rates(metrics: MetricsMapping) -> str:
    return "  ".join(f"{tables.GROUP_COLUMN_TITLES[key]} {format_percent(metrics[key])}" for key in ERROR_RATE_KEYS)


def format_metrics(metrics: MetricsMapping) -> str:
    """Format the settings, the summary table and the notes of one evaluation."""
    table = format_table(tables.build_summary_table(metrics))
    return "\n".join([tables.format_settings(metrics), table, *tables.build_notes(metrics)])


def format_evaluation(result: Mapping[str, Any]) -> str:
    """Format the result of `detection.evaluate`: with breakdowns for one source, or comparisons for several."""
    results = {metrics["source"]: metrics for metrics in result.get("results", [result])}
    sections = [
        f"{name} on partition {metrics['partition']}: {format_metrics(metrics)}" for name, metrics in results.items()
    ]
    if "comparisons" in result:
        sections.append(format_table(tables.build_sources_table(results)))
        sections += [format_table(tables.build_comparison_table(comparison)) for comparison in result["comparisons"]]
    else:
        sections.append(_format_breakdowns(result))
    for name, metrics in results.items():
        if "slices" in metrics:
            table = _format_slice_table(slice_tables.build_slice_table(metrics))
            sections.append("\n".join([f"{name} by slice:", table, *slice_tables.build_slice_notes(metrics)]))
    for comparison in result.get("comparisons", []):
        if "slices" in comparison:
            table = _format_slice_table(slice_tables.build_slice_comparison_table(comparison))
            sections.append(f"{slice_tables.describe_slice_comparison(comparison)}\n{table}")
    return "\n\n".join(sections)


def format_table(table: Table) -> str:
    """Align the first column to the left and the others to the right."""
    widths = [max(map(_measure_display_width, column)) for column in zip(*table, strict=True)]
    lines = []
    for row in table:
        cells = []
        for index, (cell, width) in enumerate(zip(row, widths, strict=True)):
            padding = " " * (width - _measure_display_width(cell))
            cells.append(cell + padding if index == 0 else padding + cell)
        lines.append("  " + "  ".join(cells).rstrip())
    return "\n".join(lines)


def _format_breakdowns(metrics: MetricsMapping) -> str:
    header, *class_rows = tables.build_class_table(metrics)
    breakdowns = [
        tables.build_coco_table(metrics),
        tables.build_errors_table(metrics),
        tables.build_size_table(metrics),
        [header, *class_rows[:MAX_PRINTED_CLASSES]],
    ]
    text = "\n\n".join(map(format_table, breakdowns))
    if len(class_rows) > MAX_PRINTED_CLASSES:
        text += f"\n  and {len(class_rows) - MAX_PRINTED_CLASSES} rarer classes. Pass --report or --json to list all."
    return "\n".join([text, *tables.describe_weakest_groups(metrics)])


def _format_slice_table(table: Table) -> str:
    header, *rows = table
    text = format_table([header, *rows[:MAX_PRINTED_SLICES]])
    if len(rows) > MAX_PRINTED_SLICES:
        text += f"\n  and {len(rows) - MAX_PRINTED_SLICES:,} more slices. Pass --report or --json to list all."
    return text


def _measure_display_width(text: str) -> int:
    """Return the number of terminal columns: two for a wide character, and none for a combining one."""
    width = 0
    for character in text:
        if unicodedata.east_asian_width(character) in ("W", "F"):
            width += 2
        elif not unicodedata.combining(character):
            width += 1
    return width
