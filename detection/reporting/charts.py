"""The data of the report's line charts, which the templates draw as SVG."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from detection.metrics.rates import ERROR_RATE_KEYS, compute_error_rates
from detection.metrics.scoring import Evaluation, get_metric
from detection.reporting.tables import METRIC_TITLES

THRESHOLD_POINT_COUNT = 250  # about one per two pixels
RECALL_STEP_COUNT = 100
LINE_COLOR_COUNT = 4  # defined in report.css


class Axis(NamedTuple):
    low: float
    high: float
    step: float
    tick_format: str = "g"

    def normalize_values(self, values: ArrayLike) -> np.ndarray:
        """Map values to positions along the axis, with `low` at 0 and `high` at 1."""
        return (np.asarray(values, float) - self.low) / (self.high - self.low)

    def compute_ticks(self) -> list[tuple[float, str]]:
        """Return the position and the label of each tick."""
        values = np.arange(self.low, self.high + self.step / 2, self.step).round(12)
        return [(float(self.normalize_values(value).round(4)), f"{value:{self.tick_format}}") for value in values]


PERCENT_AXIS = Axis(0, 1, 0.2, ".0%")


class Chart(NamedTuple):
    title: str
    x_label: str
    x_axis: Axis
    y_axis: Axis
    lines: Mapping[str, str]  # legend entry → SVG points in the unit square
    background_lines: Mapping[str, str] = {}  # drawn in gray
    marker: float | None = None  # the x position of a dashed vertical line, from 0 to 1


def fit_axis(values: ArrayLike, min_step: float = 0) -> Axis:
    """Return an axis with round limits that covers 0 and all finite `values`."""
    numbers = np.asarray(values, float)
    numbers = numbers[np.isfinite(numbers)]
    low = numbers.min(initial=0)
    high = numbers.max(initial=0)
    target_step = max((high - low) / 5, min_step) or 0.2
    magnitude = 10.0 ** math.floor(math.log10(target_step))
    step = magnitude * next(factor for factor in (1, 2, 5, 10) if factor * magnitude >= target_step)
    return Axis(math.floor(low / step) * step, max(math.ceil(high / step), 1) * step, step)


def format_svg_points(x_values: np.ndarray, y_values: np.ndarray) -> str:
    """Return the `points` attribute of a polyline through the finite points."""
    coordinates = zip(x_values.tolist(), y_values.tolist(), strict=True)
    points = [f"{x:.3f},{y:.3f}" for x, y in coordinates if math.isfinite(x + y)]
    if len(points) == 1:  # a line of zero length is drawn as a dot, but a single point is not drawn
        points.append(points[0])
    return " ".join(points)


def build_threshold_chart(evaluation: Evaluation) -> Chart:
    """Plot the error rates against the score threshold."""
    curve = evaluation.curve
    x_axis = fit_axis(curve.thresholds)
    # Subsample the curve without interpolating, and always include its best point.
    thresholds = [*np.linspace(x_axis.low, x_axis.high, THRESHOLD_POINT_COUNT), curve.find_best_threshold()]
    levels = np.setdiff1d(np.searchsorted(-curve.thresholds, np.negative(thresholds), "right") - 1, -1)
    x_values = x_axis.normalize_values(curve.thresholds[levels])
    rates = compute_error_rates(curve.stack_counts()[:, levels])
    return Chart(
        title="Error rates against the score threshold",
        x_label="score threshold (dashed: the one in use)",
        x_axis=x_axis,
        y_axis=PERCENT_AXIS,
        lines={
            METRIC_TITLES[key]: format_svg_points(x_values, y_values)
            for key, y_values in zip(ERROR_RATE_KEYS, rates, strict=True)
        },
        marker=float(x_axis.normalize_values(evaluation.threshold).clip(0, 1)),
    )


def build_precision_recall_chart(evaluation: Evaluation) -> Chart:
    """Plot the precision-recall curve of each class, and their mean."""
    recall = np.linspace(0, 1, RECALL_STEP_COUNT + 1)
    precisions = {
        evaluation.dataset.class_names[label]: curve.interpolate_precision(RECALL_STEP_COUNT)
        for label, curve in evaluation.class_curves.items()
    }
    class_lines = {name: format_svg_points(recall, precision) for name, precision in precisions.items()}
    lines = {}
    if precisions:
        lines["mean over classes"] = format_svg_points(recall, np.mean(list(precisions.values()), 0))
    if len(class_lines) < LINE_COLOR_COUNT:
        lines |= class_lines
    return Chart("Precision-recall curves at IoU 0.5", "recall", PERCENT_AXIS, PERCENT_AXIS, lines, class_lines)


def fit_fold_axis(search: Mapping[str, Any], key: str) -> Axis:
    """Return an axis that covers the metric `key` in every fold of a cross-validation summary."""
    values = [fold[key] for candidate in search["candidates"] for fold in candidate["folds"] if fold]
    return fit_axis(values, min_step=0.01)._replace(tick_format=".0%")


def build_training_charts(history: Sequence[Mapping[str, Any]], best_epoch: int) -> list[Chart]:
    """Plot the training loss, the validation mAP and the validation error rates against the epoch."""

    def get_series(key: str) -> np.ndarray:
        return np.array([get_metric(record, key) for record in history], float)

    x_axis = fit_axis([best_epoch, *get_series("epoch")], min_step=1)
    x_values = x_axis.normalize_values(get_series("epoch"))
    marker = float(x_axis.normalize_values(best_epoch))

    def build_chart(title: str, y_axis: Axis, keys: Sequence[str]) -> Chart:
        lines = {}
        for key in keys:
            series = get_series(key)
            if not np.isnan(series).all():
                lines[METRIC_TITLES.get(key, key)] = format_svg_points(x_values, y_axis.normalize_values(series))
        return Chart(title, "epoch (dashed: best.pt)", x_axis, y_axis, lines, marker=marker)

    return [
        build_chart("Training loss", fit_axis(get_series("loss")), ["loss"]),
        build_chart("Validation mAP", PERCENT_AXIS, ["coco_ap", "voc_map"]),
        build_chart("Validation error rates, at each epoch's best threshold", PERCENT_AXIS, ERROR_RATE_KEYS),
    ]
