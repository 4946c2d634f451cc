"""Report files: a self-contained HTML page for an evaluation or a training run, and tables as CSV."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from numpy.typing import ArrayLike

from detection.data import Dataset, Instances
from detection.metrics.rates import COUNT_KEYS, ERROR_RATE_KEYS, ErrorCurve, compute_error_rates
from detection.metrics.schema import Comparison, ConfusionMatrix
from detection.metrics.scoring import Evaluation
from detection.reporting import charts, slice_tables, tables, worst_images
from detection.reporting.advice import generate_advice
from detection.reporting.balance import BalanceReport
from detection.utils.files import open_atomic

MAX_CONFUSION_CLASSES = 100
# A cell that a spreadsheet would run. A name such as -1.jpg can call nothing, so it stays usable as a key.
FORMULA_PATTERN = re.compile(r"\s*(=|[-+@].*[(|!])", re.DOTALL)


def write_report(
    path: Path,
    title: str,
    evaluations: Mapping[str, Evaluation],
    results: Mapping[str, Mapping[str, Any]],
    comparisons: Sequence[Comparison] = (),
    run: Mapping[str, Any] | None = None,
    search: Mapping[str, Any] | None = None,
) -> None:
    """Write the HTML report of one or more evaluations.

    `results` holds the `metrics` of each evaluation, with optional extra keys such as `images_trained_on`. `run` adds
    the sections of a training run, and `search` those of a cross-validation summary.
    """
    render_page(
        path,
        "report.html",
        title=title,
        evaluations=evaluations,
        results=results,
        confusions={name: _build_confusion_plot(metrics["confusion"]) for name, metrics in results.items()},
        comparisons=comparisons,
        run=run,
        search=search,
    )


@cache
def _get_template_environment() -> jinja2.Environment:
    """Return the Jinja environment, which is shared so that each template is compiled once."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("detection.reporting"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    modules = {"tables": tables, "slice_tables": slice_tables, "charts": charts, "worst_images": worst_images}
    environment.globals |= modules  # ty: ignore[unsupported-operator]
    return environment


def render_page(path: Path, template_name: str, **context: Any) -> None:
    """Render a template from the `templates` directory to `path`."""
    template = _get_template_environment().get_template(template_name)
    with open_atomic(path) as file:
        file.write(template.render(context).encode(errors="replace"))


def write_run_report(
    path: Path,
    *,
    title: str,
    model: str,
    validation: Dataset,
    predictions: Instances,
    summary: Mapping[str, Any],
    history: Sequence[Mapping[str, Any]],
    training: Dataset,
    plan: Sequence[str] = (),
    input_scale: ArrayLike | None = None,
    groups: np.ndarray | None = None,
) -> None:
    """Write the HTML report of a training run.

    Args:
        model: A one-line description of the model.
        predictions: The best epoch's predictions on `validation`.
        summary: The content of summary.json, which includes the metrics of `predictions`.
        history: The records of metrics.jsonl.
        plan: A sentence for each option that the run chose automatically.
        input_scale: See `generate_advice`.
        groups: A group id for each validation image, for the bootstrap.
    """
    max_detections = summary["coco_cap"]["max_detections"]
    evaluation = Evaluation(validation, predictions, summary["threshold"], max_detections=max_detections, groups=groups)
    class_counts = {"train": training.build_count_matrix(), "val": validation.build_count_matrix()}
    run = {
        "model": model,
        "plan": plan,
        "advice": generate_advice(evaluation.metrics, history, training, input_scale),
        "charts": charts.build_training_charts(history, summary["best_epoch"]),
        "balance": BalanceReport(training.class_names, class_counts),
    }
    write_report(path, title, {"validation": evaluation}, {"validation": {**evaluation.metrics, **summary}}, run=run)


def write_curve(path: Path, curve: ErrorCurve) -> None:
    """Write a CSV row for each distinct score, in descending order. An undefined rate is an empty cell."""
    counts = curve.stack_counts()
    rows = zip(curve.thresholds.tolist(), *counts.tolist(), *compute_error_rates(counts).tolist(), strict=True)
    header = ("threshold", *COUNT_KEYS, *ERROR_RATE_KEYS)
    text = "".join(",".join(map(str, row)) + "\n" for row in (header, *rows))
    with open_atomic(path) as file:
        file.write(text.replace("nan", "").encode())


def write_per_image_counts(path: Path, evaluations: Mapping[str, Evaluation], slice_names: Sequence[str] = ()) -> None:
    """Write a CSV row for each source and image. A wrong class is both a false positive and a false negative."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    for source, evaluation in evaluations.items():
        dataset = evaluation.dataset
        gt_counts, prediction_counts, matched_counts, correct_counts = evaluation.outcomes.count_per_image()
        columns = {
            "source": [source] * len(dataset),
            "file_name": dataset.files.tolist(),
            "image_id": dataset.image_ids.tolist(),
            **({"slice": slice_names} if slice_names else {}),
            "objects": gt_counts.tolist(),
            "predictions": prediction_counts.tolist(),
            "true_positives": correct_counts.tolist(),
            "false_positives": (prediction_counts - correct_counts).tolist(),
            "false_negatives": (gt_counts - correct_counts).tolist(),
            "wrong_class": (matched_counts - correct_counts).tolist(),
        }
        if not text.tell():
            writer.writerow(columns)
        writer.writerows(map(_escape_formula, row) for row in zip(*columns.values(), strict=True))
    with open_atomic(path) as file:
        file.write(text.getvalue().encode(errors="replace"))


def _escape_formula(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and FORMULA_PATTERN.match(cell) else cell


def _build_confusion_plot(confusion: ConfusionMatrix) -> dict[str, Any]:
    """Limit the matrix to the most frequent classes. A cell is (row, column, count, fraction of its row)."""
    names = [*confusion["classes"], "(background)"]
    gt_labels, predicted_labels, counts = np.array(confusion["cells"], int).reshape(-1, 3).T
    row_totals = np.bincount(gt_labels, counts, len(names))
    column_totals = np.bincount(predicted_labels, counts, len(names))
    used_labels = np.flatnonzero((row_totals + column_totals)[:-1])
    shown_labels = used_labels[np.argsort(-row_totals[used_labels], kind="stable")[:MAX_CONFUSION_CLASSES]]
    indices = {label: index for index, label in enumerate([*np.sort(shown_labels).tolist(), len(names) - 1])}
    cells = [
        (indices[row], indices[column], count, count / row_totals[row])
        for row, column, count in confusion["cells"]
        if row in indices and column in indices
    ]
    return {
        "names": [names[label] for label in indices],
        "cells": cells,
        "omitted_count": len(used_labels) - len(shown_labels),
    }
