"""The `export` command: writing a checkpoint as an ONNX model, optionally quantized to int8."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from os import PathLike
from pathlib import Path
from timeit import timeit
from typing import TYPE_CHECKING, Any

import numpy as np

from detection.api import prediction_sources
from detection.api.data import DataPaths, list_data_paths
from detection.config import validate_options
from detection.data import Dataset
from detection.inference.checkpoint_paths import resolve_checkpoint_path
from detection.inference.loading import load_onnx_model
from detection.inference.model import Model
from detection.inference.thresholds import ThresholdInput, resolve_threshold
from detection.metrics.scoring import compute_metrics
from detection.partitions.partitions import EvaluationSplit, select_evaluation_split
from detection.transforms.geometry import ResizePolicy, extract_crops
from detection.utils.errors import UserError
from detection.utils.files import open_atomic
from detection.utils.log import log
from detection.utils.outputs import check_outputs

if TYPE_CHECKING:
    from detection.inference.checkpoint import Checkpoint

REQUIRED_PACKAGES = ("onnx", "onnxruntime", "onnxscript")
CALIBRATION_IMAGE_COUNT = 32
LATENCY_IMAGE_COUNT = 4
LATENCY_ROUND_COUNT = 3
MAX_EXPECTED_AP_DROP = 0.015  # int8 causes a warning if it lowers mAP50-95 by more than this


def export(
    checkpoint: str | PathLike[str],
    out: str | PathLike[str],
    *,
    nms: bool = True,
    score_threshold: ThresholdInput | None = None,
    img_size: int | None = None,
    max_detections: int | None = None,
    int8: DataPaths | None = None,
    format: str | None = None,
) -> dict[str, dict[str, Any]]:
    """Export a checkpoint as an ONNX model, which `load` can run without torch.

    Args:
        checkpoint: A run directory (its best.pt is used) or a checkpoint file.
        out: The .onnx file to write.
        nms: Whether to include NMS in the model. Pass False for runtimes that lack the operator.
        score_threshold: A threshold as for `Model.predict`. The export returns no detection that scores below it.
        img_size: The longer side of the input. The default is the run's value. Smaller is faster and less accurate.
        max_detections: The maximum number of detections per image or tile. The default is the run's value.
        int8: The run's dataset, to quantize the model to int8. It is calibrated on the training partition and
            evaluated on the validation partition.
        format: "voc", "coco" or "yolo", if the `int8` dataset has annotations in several formats.

    Returns:
        With `int8`, a dict for each of "fp32" and "int8", with `coco_ap` (mAP50-95) on `partition`, `seconds` (the
        latency per image) and `bytes` (the file size). Otherwise an empty dict.

    Example:
        >>> detection.export("runs/my-export-1", "model.onnx", int8="my-export")["int8"]["coco_ap"]
    """
    if Path(out).suffix != ".onnx":
        raise UserError(f"--out {out} must end in .onnx.")
    if not all(find_spec(package) for package in REQUIRED_PACKAGES):
        raise UserError(f"Exporting needs the onnx extra. Install it with: pip install {' '.join(REQUIRED_PACKAGES)}")
    check_outputs([resolve_checkpoint_path(checkpoint), *list_data_paths(int8 or [])], onnx=out)

    from detection.exporting.onnx_export import export_graph, export_shape_head, serialize_model
    from detection.exporting.onnx_int8 import quantize_model

    stored = _load_checkpoint(Path(checkpoint), img_size, max_detections)
    threshold = None if score_threshold is None else resolve_threshold(score_threshold, stored.class_names)
    if int8:  # read the dataset first, so that an error in it is reported before the slow export
        class_mapping = prediction_sources.ClassMapping.from_data(int8, stored, format)
        split_arguments = prediction_sources.get_split_arguments(stored)
        training = select_evaluation_split(class_mapping.dataset, "train", **split_arguments)
        partition = "val" if "val" in training.partitions else None
        validation = select_evaluation_split(class_mapping.dataset, partition, **split_arguments)

    log.info(f"Exporting {checkpoint}, which can take a minute.")
    onnx_model, metadata = export_graph(stored, nms)
    head = export_shape_head(stored)
    results = {}
    if int8:
        calibration_dataset = replace(training.dataset, scaling=stored.scaling)
        int8_model = quantize_model(onnx_model, _iter_calibration_batches(calibration_dataset, metadata.resize_policy))
        contents = {
            "fp32": serialize_model(onnx_model, metadata, head),
            "int8": serialize_model(int8_model, metadata, head),
        }
        results = _compare_precisions(contents, class_mapping, validation)
        onnx_model = int8_model
    if threshold is not None:
        metadata = metadata.replace_threshold(threshold)
    content = serialize_model(onnx_model, metadata, head)
    with open_atomic(Path(out)) as file:
        file.write(content)
    return results


def _load_checkpoint(path: Path, img_size: int | None, max_detections: int | None) -> Checkpoint:
    """Load a checkpoint, and override the options that are not None."""
    from detection.inference.checkpoint import Checkpoint
    from detection.models.backbones import requires_fixed_input_size

    checkpoint = Checkpoint.load(path)
    config = checkpoint.config
    if img_size is not None:
        if requires_fixed_input_size(config):
            raise UserError(
                f"The backbone of {path} supports only the size that it was trained at, img_size={config.img_size}. "
                "Remove --img-size."
            )
        new_size = validate_options({"img_size": img_size}, "export")["img_size"]
        # Scaling min_scale with the input keeps the same tile layout.
        config = replace(config, img_size=new_size, min_scale=config.min_scale * new_size / config.img_size)
    if max_detections is not None:
        config = replace(config, **validate_options({"max_detections": max_detections}, "export"))
    return replace(checkpoint, config=config)


def _iter_calibration_batches(dataset: Dataset, policy: ResizePolicy) -> Iterator[np.ndarray]:
    """Yield one network input from each of some random images: for a tiled image, a random one of its inputs."""
    rng = np.random.default_rng(0)
    for image_index in rng.permutation(len(dataset))[:CALIBRATION_IMAGE_COUNT].tolist():
        size = tuple(dataset.sizes[image_index].tolist())
        image = dataset.load_image(image_index, policy.get_min_decode_side(size))
        crops = extract_crops(image, size, policy.list_transforms(size))
        yield policy.stack_crops([crops[rng.integers(len(crops))]])


def _compare_precisions(
    contents: dict[str, bytes], class_mapping: prediction_sources.ClassMapping, validation: EvaluationSplit
) -> dict[str, dict[str, Any]]:
    """Return the mAP50-95, latency and size of the serialized "fp32" and "int8" models in `contents`."""
    models = {precision: load_onnx_model(content, Path(precision)) for precision, content in contents.items()}
    sources = {
        precision: prediction_sources.predict_with_model(Path(precision), model, class_mapping, validation)
        for precision, model in models.items()
    }
    dataset, predictions = prediction_sources.align_classes(validation.dataset, sources)
    latencies = _measure_latencies(list(models.values()), validation.dataset)
    results = {
        precision: {
            "partition": validation.name,
            "coco_ap": compute_metrics(dataset, predictions[precision], None)["coco_ap"],
            "seconds": seconds,
            "bytes": len(contents[precision]),
        }
        for precision, seconds in zip(models, latencies, strict=True)
    }
    _warn_about_ap_drop(results)
    return results


def _warn_about_ap_drop(results: dict[str, dict[str, Any]]) -> None:
    ap_drop = (results["fp32"]["coco_ap"] or 0) - (results["int8"]["coco_ap"] or 0)
    if ap_drop > MAX_EXPECTED_AP_DROP:
        log.warning(
            f"int8 quantization lowers mAP50-95 by {100 * ap_drop:.1f} points on the partition "
            f"{results['int8']['partition']}. Consider exporting without --int8."
        )


def _measure_latencies(models: list[Model], dataset: Dataset) -> list[float]:
    """Return each model's mean seconds per image, using each image's fastest round."""
    images = [dataset.load_image(index) for index in range(min(LATENCY_IMAGE_COUNT, len(dataset)))]
    calls = [partial(model.predict, image) for model in models for image in images]
    # The models alternate, so that other load on the machine affects them equally.
    rounds = [[timeit(call, number=1) for call in calls] for _ in range(LATENCY_ROUND_COUNT)]
    return np.min(rounds, axis=0).reshape(len(models), -1).mean(axis=1).tolist()
