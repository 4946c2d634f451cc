"""A plot of each partition's class distribution."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import cycle
from typing import TYPE_CHECKING

import numpy as np

from splits.inputs import SplitError
from splits.measures import Balance

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MAX_NAMED_CLASSES = 100
MAX_NAME_LENGTH = 24


def balance_figure(
    balance: Balance, class_names: Sequence[str], partition_names: Sequence[str], baseline: Balance | None = None
) -> Figure:
    """Plot each partition's class distribution, and below it the relative deviation from the whole dataset's.

    `baseline`, the balance of a random split of the same data, is drawn in gray for comparison.
    """
    from matplotlib.figure import Figure

    counts = balance.class_counts
    partition_count, class_count = counts.shape
    if counts.shape != (len(partition_names), len(class_names)):
        raise SplitError(
            f"partition_names has {len(partition_names)} entries and class_names {len(class_names)}: "
            f"pass {partition_count} partition names and {class_count} class names"
        )
    totals = counts.sum(axis=0)
    order = np.argsort(-totals, kind="stable")[: np.count_nonzero(totals)]
    dataset_percentages = _to_percentages(totals[order])
    ranks = np.arange(1, len(order) + 1)
    shows_names = len(order) <= MAX_NAMED_CLASSES
    marker_size = 4 if shows_names else 1.5
    if len(order) * partition_count <= 60:
        marker_size = 6

    width = np.clip(2 + 0.15 * len(order), 8, 17 if shows_names else 12)
    figure = Figure(figsize=(width, 6.5), layout="constrained")
    distribution_axes, deviation_axes = figure.subplots(2, sharex=True)
    if shows_names:
        distribution_axes.bar(ranks, dataset_percentages, color="0.88", label="whole dataset")
    else:
        distribution_axes.fill_between(ranks, dataset_percentages, step="mid", color="0.88", label="whole dataset")
    offsets = np.linspace(-0.4, 0.4, partition_count + 2)[1:-1]
    for index, (name, offset, marker) in enumerate(zip(partition_names, offsets, cycle("os^Dv"))):
        style = {"linestyle": "", "marker": marker, "markersize": marker_size, "color": f"C{index}"}
        percentages = _to_percentages(counts[index, order])
        kl_text = "no objects" if balance.kl[index] is None else f"KL {balance.kl[index]:.2g}"
        distribution_axes.plot(ranks + offset, percentages, label=f"{name} ({kl_text})", **style)
        deviation_axes.plot(ranks + offset, 100 * (percentages / dataset_percentages - 1), **style)
    if baseline is not None:
        deviations = 100 * (_to_percentages(baseline.class_counts[:, order]) / dataset_percentages - 1)
        style = {"linestyle": "", "marker": "x", "markersize": marker_size, "color": "0.65", "zorder": 1}
        deviation_axes.plot(np.add.outer(offsets, ranks).ravel(), deviations.ravel(), label="random split", **style)

    if len(order) and dataset_percentages[0] > 30 * dataset_percentages[-1]:
        distribution_axes.set_yscale("log")
    distribution_axes.set_ylabel("fraction of objects (%)")
    deviation_axes.set_ylabel("relative deviation from\nthe whole dataset (%)")
    deviation_axes.axhline(0, color="0.3", linewidth=0.8, zorder=0)
    deviation_axes.set_xlim(0.4, len(order) + 0.6)
    if shows_names:
        _set_class_ticks(deviation_axes, [str(class_names[index]) for index in order])
    else:
        deviation_axes.set_xlabel("classes, from the most to the least frequent")
    legend = figure.legend(loc="outside upper center", ncols=4, frameon=False, markerscale=6 / marker_size)
    for text in legend.get_texts():
        text.set_parse_math(False)
    return figure


def _to_percentages(counts: np.ndarray) -> np.ndarray:
    return 100 * counts / np.maximum(counts.sum(axis=-1, keepdims=True), 1)


def _set_class_ticks(axes: Axes, class_names: list[str]) -> None:
    labels = [name if len(name) <= MAX_NAME_LENGTH else name[: MAX_NAME_LENGTH - 1] + "…" for name in class_names]
    fits_horizontally = len(labels) * max(map(len, labels), default=0) <= 70
    rotation = 0 if fits_horizontally else 90
    axes.set_xticks(range(1, len(labels) + 1), labels, rotation=rotation, fontsize=9, parse_math=False)
