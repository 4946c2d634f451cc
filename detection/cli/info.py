"""The info command."""

import argparse
import json
from collections import defaultdict
from pathlib import Path
from typing import Any


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("checkpoint", type=Path, metavar="MODEL", help="a run directory, a checkpoint, an .onnx file or hf:OWNER/NAME")
    add("--as-json", action="store_true", help="print JSON instead of text")


def run_command(options: argparse.Namespace) -> None:
    from detection.api.info import describe_model

    description = describe_model(options.checkpoint)
    if options.as_json:
        print(json.dumps(description, indent=2))
        return
    print(f"Task: {description['task']}")
    print(f"Classes ({len(description['class_names'])}): {', '.join(description['class_names'])}")
    print(f"Input: {_format_input(description)}")
    print(f"Score threshold: {_format_threshold(description)}")
    print(f"Validation metrics: {_format_metrics(description['metrics'])}")
    print(f"Origin: {_format_origin(description)}")


def _format_input(description: dict[str, Any]) -> str:
    width, height = description["input_size"]
    text = f"{width} × {height} px, RGB, {description['resize']}"
    if description["min_scale"]:
        text += f"; an image that does not fit at the scale {description['min_scale']:.3g} is tiled"
    return text


def _format_threshold(description: dict[str, Any]) -> str:
    threshold = description["threshold"]
    if isinstance(threshold, dict):
        names_by_value = defaultdict(list)
        for name, value in threshold.items():
            names_by_value[value].append(name)
        return "; ".join(f"{value:.4g} for {', '.join(names)}" for value, names in names_by_value.items())
    return f"{threshold:.4g}, tuned on validation" if description["threshold_is_tuned"] else f"{threshold:.4g}"


def _format_metrics(metrics: dict[str, float]) -> str:
    from detection.reporting.tables import METRIC_TITLES, format_percent

    titles = METRIC_TITLES | {"det_precision": "precision", "det_recall": "recall"}
    parts = [f"{title} {format_percent(metrics[name])}" for name, title in titles.items() if name in metrics]
    return ", ".join(parts) or "not stored in this file. Measure them with `stratadet evaluate`."


def _format_origin(description: dict[str, Any]) -> str:
    parts = [description["detector"] or "an export of an earlier release"]
    if description["partition_sizes"]:
        sizes = ", ".join(f"{name} {count:,}" for name, count in description["partition_sizes"].items())
        parts.append(f"images: {sizes}")
    if description["saw_coco"]:
        parts.append("pretrained on COCO")
    return "; ".join(parts)
