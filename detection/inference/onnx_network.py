"""Building a Predictor around an ONNX export. It needs onnxruntime, and does not import torch."""

import os
from typing import TYPE_CHECKING

import numpy as np

from detection.inference.onnx_metadata import MIN_SCORE_INPUT, OnnxMetadata
from detection.inference.onnx_session import get_thread_count, is_cuda_session
from detection.inference.predictor import Predictor
from detection.models.nms import NonMaxSuppression, select_candidates
from detection.models.shapes import attach_shapes
from detection.structures.instances import Instances
from detection.transforms.geometry import InputBatch

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

MAX_MODEL_BYTES = 2**31  # protobuf's limit


def build_onnx_predictor(session: InferenceSession, metadata: OnnxMetadata, workers: int | None = None) -> Predictor:
    """Return a Predictor that runs `session`. `workers` is the number of decoding threads if it is on a GPU."""
    model_input = session.get_inputs()[0]
    apply_nms = NonMaxSuppression(metadata.nms_iou, metadata.max_detections)
    min_scores = metadata.min_scores
    is_cuda = is_cuda_session(session)
    # On a CPU, one image at a time is as fast as a batch, and takes less memory.
    runs_batches = is_cuda and model_input.shape[0] != 1

    def decode_outputs(outputs: tuple[np.ndarray, ...], threshold: float) -> Instances:
        """Convert one image's outputs to its detections."""
        if metadata.has_nms:
            normalized_boxes, scores, labels, *shapes = (output[: metadata.max_detections] for output in outputs)
            detections = Instances.from_image(normalized_boxes * (metadata.input_size * 2), labels, scores)
            if shapes:
                rows = np.flatnonzero((scores >= min_scores[labels].clip(threshold)) & (detections.area > 0))
                scale = metadata.input_size if metadata.task == "obb" else 1
                return attach_shapes(detections[rows], shapes[0][rows] * scale, metadata.task, metadata.nms_iou)
        else:
            (all_boxes,) = outputs
            candidates = select_candidates(all_boxes[:, :4], all_boxes[:, 4:], metadata.max_candidates)
            detections = apply_nms(candidates, max(threshold, min_scores.min()))
        return detections[detections.scores >= min_scores[detections.labels]]

    def run_network(inputs: InputBatch, threshold: float) -> list[Instances]:
        batches = [inputs] if runs_batches else [image[None] for image in inputs]
        score_input = {MIN_SCORE_INPUT: min_scores.min(keepdims=True).clip(threshold)}
        other_inputs = {} if metadata.task == "box" else score_input
        return [
            decode_outputs(outputs, threshold)
            for batch in batches
            for outputs in zip(*session.run(None, {model_input.name: batch} | other_inputs), strict=True)
        ]

    thread_count = get_thread_count() or os.cpu_count() or 1
    if is_cuda and workers is not None:
        thread_count = max(1, workers)
    return Predictor(run_network, metadata.resize_policy, metadata.nms_iou, thread_count, prefetch=is_cuda)
