"""Building a `Model` from a checkpoint or an ONNX export."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import msgspec
import numpy as np

from detection.config import Config, Precision, make_config
from detection.data.intensity import decode_scaling
from detection.inference import onnx_network
from detection.inference.model import Model
from detection.inference.onnx_constants import replace_nms_iou
from detection.inference.onnx_metadata import parse_metadata
from detection.inference.onnx_session import create_session, is_cuda_session
from detection.inference.predictor import Predictor
from detection.inference.scale_search import ImageSides, ScaleSearch
from detection.models.nms import NonMaxSuppression
from detection.models.shapes import get_box_nms_iou
from detection.structures.boxes import select_top_k
from detection.structures.instances import Instances
from detection.transforms.geometry import InputBatch
from detection.utils.errors import UserError
from detection.utils.files import read_bytes
from detection.utils.log import log

if TYPE_CHECKING:
    from detection.inference.checkpoint import Checkpoint
    from detection.models.detector import Detector

MIN_PLANNED_MAX_DETECTIONS = 100  # a lower max_detections was set on purpose, so reaching it causes no warning


def load(
    checkpoint: str | PathLike[str],
    device: str = "auto",
    precision: Precision = "auto",
    *,
    max_detections: int | None = None,
    nms_iou: float | None = None,
    tiles: Literal["auto", "off"] = "auto",
    workers: int | None = None,
    model: type[Detector] | Detector | None = None,
) -> Model:
    """Load a trained model for prediction. A checkpoint needs no download, and cannot cause any code to run.

    Args:
        checkpoint: A run directory (its best.pt is used), a checkpoint file, or an exported .onnx file, which does
            not need torch, and runs on the CPU unless onnxruntime-gpu is installed.
        device: auto, cpu, cuda, cuda:1 or mps.
        precision: auto means fp32, so that results do not depend on the hardware. bf16 or fp16 may be faster.
        max_detections: The maximum number of detections per image or tile. The default is the run's value.
        nms_iou: The IoU above which non-maximum suppression removes a box. The default is the run's value.
        tiles: auto tiles a large image if the run's plan does. off downscales it instead, which is faster, but misses
            small objects.
        workers: The number of threads that decode images when the model runs on a GPU.
        model: The custom `Detector` that the run was trained with, unless it is registered.

    Returns:
        A `Model`, with the methods `predict` and `stream`.

    Example:
        model = detection.load("runs/first")
        detections = model.predict("photo.jpg")
    """
    path = Path(checkpoint)
    if tiles not in ("auto", "off"):
        raise UserError(f"tiles must be auto or off, not {tiles!r}.")
    overrides: dict[str, Any] = {"max_detections": max_detections, "nms_iou": nms_iou}
    overrides = {name: value for name, value in overrides.items() if value is not None}
    config = make_config(None, {"device": str(device), "precision": precision, "workers": workers} | overrides)
    overrides = {name: getattr(config, name) for name in overrides}  # as parsed, if they were text
    if path.suffix == ".onnx":
        content = _read_onnx_file(path, config.precision)
        return load_onnx_model(content, path, config.device, config.workers, tiles, **overrides)

    from detection.inference.checkpoint import Checkpoint
    from detection.models.detector import resolve_arch

    stored = Checkpoint.load(path, arch=None if model is None else resolve_arch(model))
    return _build_torch_model(replace(stored, state=None), config, tiles, overrides, model)


def _build_torch_model(
    stored: Checkpoint, config: Config, tiles: str, overrides: dict[str, Any], model: type[Detector] | Detector | None
) -> Model:
    from detection.inference.torch_network import build_predictor
    from detection.models.detector import resolve_arch
    from detection.runtime.device import DeviceContext

    if model is not None:
        resolve_arch(model)  # registers it, in a process that unpickles the Model
    device_context = DeviceContext.from_config(config, for_training=False)
    detector = device_context.move_to_device(stored.build_model(**overrides)).requires_grad_(False)
    predictor = build_predictor(detector, device_context)
    predictor = _add_max_detections_warning(predictor, detector.config.max_detections, stored.threshold)
    if "nms_iou" in overrides and stored.config.arch == "hub":
        predictor = _add_nms(predictor, detector.config.max_detections)
    return Model(
        class_names=stored.class_names,
        class_ids=stored.class_ids,
        threshold=stored.prediction_threshold,
        predictor=_configure_tiles(predictor, tiles, stored.image_sides, stored.threshold),
        checkpoint=stored,
        hardware=str(device_context),
        rebuild=partial(_build_torch_model, stored, config, tiles, overrides, model),
        scaling=stored.scaling,
    )


def _read_onnx_file(path: Path, precision: Precision) -> bytes:
    if precision not in ("auto", "fp32"):
        raise UserError(
            f"The ONNX model {path} runs in its exported precision, not with precision={precision}. "
            "Remove --precision, or pass the run directory instead."
        )
    if not path.exists():
        raise UserError(f"The ONNX model {path} does not exist. Create it with `stratadet export`.")
    return read_bytes(path, onnx_network.MAX_MODEL_BYTES)


def load_onnx_model(
    content: bytes,
    path: Path,
    device: str = "cpu",
    workers: int | None = None,
    tiles: str = "auto",
    max_detections: int | None = None,
    nms_iou: float | None = None,
) -> Model:
    """Build a Model from a serialized ONNX export. `path` is used only in messages."""
    session = create_session(content, str(path), device)
    metadata, provenance = parse_metadata(session.get_modelmeta().custom_metadata_map, path)
    if nms_iou is not None:
        content = replace_nms_iou(content, get_box_nms_iou(metadata.task, nms_iou), path)
        session = create_session(content, str(path), device)
        metadata = msgspec.structs.replace(metadata, nms_iou=nms_iou)
    if max_detections:
        if max_detections > metadata.max_detections:
            raise UserError(
                f"--max-detections is {max_detections}, but {path} was exported to return at most "
                f"{metadata.max_detections} detections. Pass a lower value, or export the run with a higher one."
            )
        metadata = msgspec.structs.replace(metadata, max_detections=max_detections)
    if metadata.drops_below_threshold:
        log.info(
            f"{path} was exported with --score-threshold, so it returns no detection below that score. "
            "This also lowers its mAP."
        )
    predictor = onnx_network.build_onnx_predictor(session, metadata, workers)
    predictor = _add_max_detections_warning(predictor, metadata.max_detections, metadata.threshold)
    return Model(
        class_names=metadata.class_names,
        class_ids=metadata.class_ids,
        threshold=metadata.class_thresholds or metadata.threshold,
        predictor=_configure_tiles(predictor, tiles, metadata.image_sides, metadata.scale_search_threshold),
        checkpoint=provenance,
        hardware="cuda, onnxruntime" if is_cuda_session(session) else "cpu, onnxruntime",
        rebuild=partial(load_onnx_model, content, path, device, workers, tiles, max_detections, nms_iou),
        scaling=decode_scaling(metadata.intensity_scaling),
    )


def _add_nms(predictor: Predictor, max_detections: int) -> Predictor:
    """Return a predictor that applies per-class NMS, for a network that has none."""
    apply_nms = NonMaxSuppression(predictor.nms_iou, max_detections)

    def run_network(inputs: InputBatch, threshold: float) -> list[Instances]:
        return [apply_nms(output[select_top_k(output.scores)]) for output in predictor.network(inputs, threshold)]

    return replace(predictor, network=run_network)


def _configure_tiles(
    predictor: Predictor, tiles: str, image_sides: ImageSides | None, score_threshold: float
) -> Predictor:
    if tiles == "off":
        return replace(predictor, geometry=replace(predictor.geometry, min_scale=0.0))
    return replace(predictor, scale_search=ScaleSearch(image_sides, score_threshold)) if image_sides else predictor


def _add_max_detections_warning(predictor: Predictor, max_detections: int, score_threshold: float) -> Predictor:
    """Return a predictor that warns once if an input has `max_detections` detections at or above `score_threshold`."""
    if max_detections < MIN_PLANNED_MAX_DETECTIONS:
        return predictor
    has_warned = False

    def run_network(inputs: InputBatch, threshold: float) -> list[Instances]:
        nonlocal has_warned
        outputs = predictor.network(inputs, threshold)
        is_at_limit = any(np.count_nonzero(output.scores >= score_threshold) >= max_detections for output in outputs)
        if is_at_limit and not has_warned:
            has_warned = True
            log.warning(
                f"An image reached the limit of {max_detections:,} detections, so some of its objects may be missing. "
                "Predict with the run directory, or export it again, with a higher --max-detections."
            )
        return outputs

    return replace(predictor, network=run_network)
