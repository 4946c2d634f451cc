"""Ranked tables of finished runs, as Markdown or CSV."""

import csv
import io
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import fields
from typing import Any, NamedTuple

from detection.config import DETECTORS, MAY_CHANGE_ON_RESUME, Config, list_recipes, read_recipe
from detection.config.recipes import format_flag
from detection.metrics.scoring import compute_mean_and_std, get_metric
from detection.reporting.tables import Table, format_mean_and_std

IGNORED_OPTIONS = ("seed", *MAY_CHANGE_ON_RESUME)  # runs that differ only in these share a row
METRIC_COLUMNS = {"coco_ap": "AP", "loc_err": "Loc@.5", "clf_err": "Clf@.5", "det_err": "Det@.5", "voc_map": "mAP50"}
# Users' scripts read the CSV file by these names, so only the Markdown table renames columns.
CSV_COLUMNS = [
    "Size",
    "Epochs",
    "Arguments",
    *METRIC_COLUMNS.values(),
    "Threshold",
    "Runs",
    "Parameters",
    "MACs",
    "Interpolation",
    "Folders",
]
MARKDOWN_COLUMNS = [{"AP": "mAP50-95", "Folders": "Directories"}.get(name, name) for name in CSV_COLUMNS]


class FinishedRun(NamedTuple):
    name: str  # of its directory
    options: dict[str, Any]
    summary: dict[str, Any]


def build_leaderboard(runs: Sequence[FinishedRun]) -> dict[str, Table]:
    """Return, by title, the rows for each validation set, sorted by descending mAP50-95 and without a header."""
    run_groups = defaultdict(list)
    for run in runs:
        run_groups[run.summary["data"], run.summary["data_digest"], _format_arguments(run)].append(run)
    keyed_rows = defaultdict(list)
    for (dataset_name, _, arguments), group in run_groups.items():
        # Runs with different seeds may have different validation partitions.
        checksums = " and ".join(sorted({run.summary["scored_on"] for run in group}))
        keyed_rows[f"{dataset_name}, validation images {checksums}"].append(_build_row(arguments, group))
    return {title: [row for _, row in sorted(rows)] for title, rows in keyed_rows.items()}


def format_markdown(leaderboard: dict[str, Table]) -> str:
    def escape_text(text: str) -> str:
        return re.sub(r"([\\`*_$|<\[&])", r"\\\1", " ".join(text.split()))

    def format_row(cells: list[str]) -> str:
        return f"| {' | '.join(map(escape_text, cells))} |"

    header = [format_row(MARKDOWN_COLUMNS), "|---" * len(MARKDOWN_COLUMNS) + "|"]
    return "\n\n".join(
        "\n".join([f"**{escape_text(title)}**", "", *header, *map(format_row, rows)])
        for title, rows in leaderboard.items()
    )


def format_csv(leaderboard: dict[str, Table]) -> str:
    output = io.StringIO()
    writer = csv.writer(output)
    writer.writerow(["Data", *CSV_COLUMNS])
    for title, rows in leaderboard.items():
        # The apostrophe prevents a spreadsheet from evaluating the cell as a formula.
        writer.writerows([re.sub(r"^(?=\s*[-=+@])", "'", cell) for cell in (title, *row)] for row in rows)
    return output.getvalue()


def _format_arguments(run: FinishedRun) -> str:
    """Return the shortest command line that reproduces the run's options, without those that its plan chose."""
    arch = run.options["arch"]
    spec = DETECTORS.get(arch)
    defaults = {field.name: field.default for field in fields(spec.options if spec else Config)}
    ignored = (*IGNORED_OPTIONS, *run.summary.get("chosen", ()))
    options = {
        name: value for name, value in run.options.items() if name not in ignored and (name in defaults or not spec)
    }

    def list_flags(recipe: dict[str, Any]) -> list[str]:
        implied = defaults | recipe | {"arch": arch}
        return [format_flag(name, value) for name, value in options.items() if value != implied.get(name)]

    command_lines = []
    for recipe_name in list_recipes():
        recipe = read_recipe(recipe_name)
        if recipe.get("arch", Config.arch) == arch:
            command_lines.append([f"--config {recipe_name}", *list_flags(recipe)])
    command_lines.append([f"--arch {arch}", *list_flags({})])
    # No flag can reset a recipe's option to None.
    valid_lines = [flags for flags in command_lines if not any(flag.endswith(" None") for flag in flags)]
    shortest_line = min(valid_lines, key=len)
    return " ".join(shortest_line)


def _build_row(arguments: str, runs: list[FinishedRun]) -> tuple[float, list[str]]:
    """Return the sort key (the negated mean mAP50-95) and the cells of one row."""
    summaries = [run.summary | run.summary.get("at_fixed_threshold", {}) for run in runs]
    statistics = {
        key: compute_mean_and_std([get_metric(summary, key) for summary in summaries]) for key in METRIC_COLUMNS
    }
    epochs = sorted({run.summary["epochs"] for run in runs})
    first = summaries[0]
    cells = [
        str(runs[0].options["img_size"]),
        f"{epochs[0]} to {epochs[-1]}" if len(epochs) > 1 else str(epochs[0]),
        arguments,
        *(format_mean_and_std(mean, std) for mean, std in statistics.values()),
        "tuned on val" if first["threshold_tuned_on"] else f"{first['threshold']:g}",
        str(len(runs)),
        f"{first['parameters'] / 1e6:.2f}M",
        f"{first['macs'] / 1e9:.2f}G",
        "bilinear",
        ", ".join(run.name for run in runs),
    ]
    mean_ap, _ = statistics["coco_ap"]
    return -(mean_ap or 0), cells
