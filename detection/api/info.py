"""The `info` command: describing a checkpoint or an ONNX export."""

from pathlib import Path
from typing import Any

from detection.inference.checkpoint_paths import resolve_checkpoint_path
from detection.inference.loading import load
from detection.inference.model import Model
from detection.inference.provenance import STORED_METRIC_NAMES
from detection.utils.files import read_json


def describe_model(checkpoint: Path) -> dict[str, Any]:
    """Return a model's task, classes, input, threshold, validation metrics and origin, as JSON-serializable values."""
    model = load(checkpoint, "cpu")
    provenance = model.checkpoint
    geometry = model.predictor.geometry
    return {
        "task": provenance.config.task,
        "class_names": list(model.class_names),
        "class_ids": list(model.class_ids),
        "input_size": list(geometry.size),
        "resize": "letterbox" if geometry.letterbox else "stretch",
        "min_scale": geometry.min_scale,
        "nms_iou": model.predictor.nms_iou,
        "threshold": model.threshold,
        "threshold_is_tuned": provenance.is_tuned,
        "metrics": _read_metrics(model, resolve_checkpoint_path(checkpoint)),
        "detector": provenance.detector_description,
        "partition_sizes": {name: len(keys) for name, keys in provenance.split.partitions.items()},
        "split_method": provenance.split.method,
        "saw_coco": provenance.saw_coco,
    }


def _read_metrics(model: Model, path: Path) -> dict[str, float]:
    """Return the stored metrics, or for an older best.pt, those in its run's summary.json."""
    summary_path = path.with_name("summary.json")
    if model.checkpoint.metrics or path.name != "best.pt" or not summary_path.is_file():
        return model.checkpoint.metrics
    summary = read_json(summary_path, dict[str, Any], "a run's summary")
    return {name: summary[name] for name in STORED_METRIC_NAMES if summary.get(name) is not None}
