"""Exporting a checkpoint's network to ONNX, and verifying the result against PyTorch."""

import warnings
from typing import Any

import numpy as np
import onnx
import torch
from onnxscript import opset18
from scipy.spatial import KDTree
from torch import Tensor, nn

from detection.data.images import Size
from detection.data.intensity import encode_scaling
from detection.exporting.onnx_nms import add_nms
from detection.exporting.onnx_shapes import FEATURE_MAPS, add_shape_head
from detection.exporting.onnx_top_k import split_large_top_k
from detection.inference.checkpoint import Checkpoint
from detection.inference.onnx_metadata import OnnxMetadata
from detection.inference.onnx_session import create_session
from detection.models.dense import DenseDetector
from detection.models.strata import Strata
from detection.transforms.geometry import ResizePolicy, resize_image
from detection.utils.errors import UserError
from detection.utils.log import suppress_logger

OPSET = 18
MAX_ERROR = 2e-3  # relative to PyTorch, in scores and in coordinates normalized by the input size
ERROR_QUANTILE = 0.95  # MAX_ERROR applies to this fraction of the rows, since rounding can change a top-k selection
# The names differ so that a client that stretches images fails on a letterbox model, instead of getting wrong boxes.
INPUT_NAME_BY_RESIZE = {"stretch": "images", "letterbox": "letterboxed"}


class ExportedNetwork(nn.Module):
    """Maps (N, height, width, 3) uint8 images to all boxes and their class scores, before NMS.

    If the detector has a shape head, the feature maps that it reads are further outputs.
    """

    def __init__(self, detector: DenseDetector) -> None:
        super().__init__()
        self.detector = detector

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        # The cast comes first, since TensorRT supports uint8 only for a network's inputs and outputs.
        images = images.float().permute(0, 3, 1, 2)
        if isinstance(self.detector, Strata) and self.detector.shape_head is not None:
            all_boxes, feature_maps = self.detector.predict_boxes_and_features(images)
            return all_boxes, *feature_maps
        return (self.detector.predict_all_boxes(images),)


def export_graph(checkpoint: Checkpoint, nms: bool) -> tuple[onnx.ModelProto, OnnxMetadata]:
    """Return the network up to NMS, which `serialize_model` adds, and its metadata.

    With `nms`, the batch size is dynamic. Without, it is fixed at 1, since that variant is for minimal runtimes.
    """
    config = checkpoint.config
    detector = checkpoint.build_model().requires_grad_(False)
    if not isinstance(detector, DenseDetector):
        raise UserError(f"Only strata and yolov2 can be exported, but this checkpoint has arch={config.arch}.")
    if config.task != "box" and not nms:
        raise UserError(f"The head of --task {config.task} runs on the boxes that NMS keeps. Remove --no-nms.")
    test_images = _make_test_images(config.input_size)
    model = _convert_module(
        ExportedNetwork(detector),
        (test_images if nms else test_images[:1],),
        input_names=[INPUT_NAME_BY_RESIZE[config.resize]],
        output_names=["all_boxes", *(() if config.task == "box" else FEATURE_MAPS)],
        dynamic_shapes=({0: "batch"},) if nms else None,
    )
    _route_input_through_cast(model.graph)
    expected = detector.predict_all_boxes(test_images.permute(0, 3, 1, 2))
    error = _measure_error(model, test_images.numpy(), expected.numpy(), config.input_size)
    _require_small_error(error, f"{config.arch} model")
    return model, _build_metadata(checkpoint, detector, nms)


def export_shape_head(checkpoint: Checkpoint) -> onnx.ModelProto | None:
    """Return the head of --task obb or mask, which `serialize_model` adds after NMS, or None if there is none."""
    if checkpoint.config.task == "box":
        return None
    detector: Any = checkpoint.build_model().requires_grad_(False).eval()
    all_boxes, *feature_maps = ExportedNetwork(detector)(_make_test_images(checkpoint.config.input_size))
    boxes = all_boxes[..., :4].flatten(0, 1)
    batch_indices = torch.arange(len(all_boxes)).repeat_interleave(all_boxes.shape[1])
    head = _convert_module(
        detector.shape_head,
        (feature_maps, boxes, batch_indices),
        input_names=[*FEATURE_MAPS, "boxes", "batch_indices"],
        dynamic_shapes=([{0: torch.export.Dim.DYNAMIC}] * 2, *[{0: torch.export.Dim.DYNAMIC}] * 2),
    )
    tensors = zip(head.graph.input, (*feature_maps, boxes, batch_indices), strict=True)
    session = create_session(head.SerializeToString(), "the exported head")
    (actual,) = session.run(None, {value.name: tensor.numpy() for value, tensor in tensors})
    expected = detector.shape_head(feature_maps, boxes, batch_indices).numpy()
    _require_small_error(float(np.quantile(abs(actual - expected) / (1 + abs(expected)), ERROR_QUANTILE)), "head")
    return head


def serialize_model(model: onnx.ModelProto, metadata: OnnxMetadata, head: onnx.ModelProto | None = None) -> bytes:
    """Return the content of the .onnx file: `model` with `metadata`, NMS if `metadata.has_nms`, and any `head`."""
    if metadata.has_nms:
        model = add_nms(model, metadata)
    if head is not None:
        add_shape_head(model, head, metadata)
    graph = model.graph
    split_large_top_k(graph)
    for element in (graph, *graph.node, *graph.value_info, *graph.initializer, *graph.input, *graph.output):
        del element.metadata_props[:]  # stack traces, which contain local paths
    model.producer_name = "stratadet"
    onnx.helper.set_model_props(model, metadata.to_properties())
    return model.SerializeToString()


def _make_test_images(size: Size) -> Tensor:
    noise_images = np.random.default_rng(0).integers(256, size=(2, 7, 7, 3), dtype=np.uint8)
    return torch.from_numpy(np.stack([resize_image(image, size) for image in noise_images]))


def _convert_module(module: nn.Module, inputs: tuple[Any, ...], **options: Any) -> onnx.ModelProto:
    with warnings.catch_warnings(action="ignore"), suppress_logger("torch.onnx"):
        program = torch.onnx.export(
            module.eval(),
            inputs,
            opset_version=OPSET,
            custom_translation_table={torch.ops.aten.hardsigmoid.default: _translate_hard_sigmoid},
            verbose=False,
            **options,
        )
    assert program is not None
    return program.model_proto


def _require_small_error(error: float, description: str) -> None:
    if not error <= MAX_ERROR:
        raise UserError(
            f"The output of the exported {description} differs from PyTorch by {error:.2g}, more than the "
            f"tolerance of {MAX_ERROR}. No file was written."
        )


def _build_metadata(checkpoint: Checkpoint, detector: DenseDetector, nms: bool) -> OnnxMetadata:
    config = checkpoint.config
    threshold = checkpoint.prediction_threshold
    return OnnxMetadata(
        class_names=checkpoint.class_names,
        class_ids=checkpoint.class_ids,
        threshold=checkpoint.threshold,
        class_thresholds=threshold if isinstance(threshold, dict) else None,
        input_size=config.input_size,
        resize=config.resize,
        min_scale=config.min_scale,
        tile_overlap=ResizePolicy.from_config(config).tile_overlap,
        image_sides=checkpoint.image_sides,
        scale_search_threshold=checkpoint.threshold,
        intensity_scaling=encode_scaling(checkpoint.scaling),
        has_nms=nms,
        nms_iou=config.nms_iou,
        max_candidates=detector.predict_candidates(detector.probe(config.input_size)).shape[1],
        max_detections=config.max_detections,
        task=config.task,
        provenance=checkpoint.pack(),
    )


def _route_input_through_cast(graph: onnx.GraphProto) -> None:
    """Make the Cast the only consumer of the uint8 input. The exporter reads a dynamic batch size from the input."""
    input_name = graph.input[0].name
    cast_index = next(
        index for index, node in enumerate(graph.node) if node.op_type == "Cast" and node.input[0] == input_name
    )
    cast = graph.node.pop(cast_index)
    for node in graph.node:
        if node.op_type == "Shape" and node.input[0] == input_name:
            node.input[0] = cast.output[0]
    graph.node.insert(0, cast)


def _translate_hard_sigmoid(self: Any) -> Any:
    """Express HardSigmoid with Clip. OpenCV fuses it with any following Mul into a HardSwish, breaking MobileNetV3.

    The parameter has the name that it has in the ATen operator's schema.
    """
    operators: Any = opset18
    return operators.Clip(operators.Add(operators.Div(self, 6.0), 0.5), 0.0, 1.0)


def _measure_error(model: onnx.ModelProto, images: np.ndarray, expected: np.ndarray, input_size: Size) -> float:
    """Return the ERROR_QUANTILE of the distances from each `expected` output row to the nearest row of `model`.

    Rows are matched by distance because those with nearly equal scores may be ordered differently.
    """
    session = create_session(model.SerializeToString(), "the exported model")
    actual = np.vstack([session.run(None, {model.graph.input[0].name: image[None]})[0] for image in images])
    outputs = np.stack([actual, expected], axis=1)
    if not np.isfinite(outputs).all():
        return np.inf
    # arcsinh makes the tolerance relative for coordinates far outside the input.
    outputs[..., :4] = np.arcsinh(outputs[..., :4] / (input_size * 2))
    distances = [KDTree(actual_rows).query(expected_rows, p=np.inf)[0] for actual_rows, expected_rows in outputs]
    return float(np.quantile(distances, ERROR_QUANTILE))
