"""Per-class NMS in standard ONNX operators, since torchvision's NMS can be exported only for a single image."""

import copy

import numpy as np
import onnx
from onnx import TensorProto, helper

from detection.exporting.onnx_graph import GraphBuilder
from detection.inference.onnx_metadata import OnnxMetadata
from detection.models.shapes import get_box_nms_iou

SORTED_BOXES = "sorted_boxes"  # the tensor of the output boxes in input pixels


def add_nms(model: onnx.ModelProto, metadata: OnnxMetadata) -> onnx.ModelProto:
    """Return a copy of `model` whose output `all_boxes` is replaced by `boxes`, `scores` and `labels` after NMS.

    The outputs have a fixed length and are sorted by descending score. Padding rows have the score 0.
    """
    model = copy.deepcopy(model)
    add_node = GraphBuilder(model.graph).add_node
    class_count = len(metadata.class_names)
    output_count = metadata.output_count
    nms_iou = get_box_nms_iou(metadata.task, metadata.nms_iou)

    # Select the best (box, class) pairs as candidates.
    all_xyxy = add_node("Slice", "all_boxes", [0], [4], [2])
    class_scores = add_node("Slice", "all_boxes", [4], [4 + class_count], [2])
    flat_scores = add_node("Flatten", class_scores)
    flat_indices = add_node("TopK", flat_scores, [metadata.max_candidates])
    box_indices = add_node("Unsqueeze", add_node("Div", flat_indices, class_count), [2])
    boxes = add_node("GatherND", all_xyxy, box_indices, batch_dims=1)
    scores = add_node("GatherElements", flat_scores, flat_indices, axis=1)
    labels = add_node("Mod", flat_indices, class_count)

    # NonMaxSuppression takes (batch, classes, candidates) scores, and returns (image, class, candidate) indices.
    is_above_threshold = add_node("GreaterOrEqual", scores, add_node("Gather", metadata.min_scores, labels))
    thresholded_scores = add_node("Where", is_above_threshold, scores, 0.0)
    is_of_class = add_node("Equal", add_node("Unsqueeze", labels, [1]), np.arange(class_count)[:, None])
    scores_by_class = add_node("Where", is_of_class, add_node("Unsqueeze", thresholded_scores, [1]), 0.0)
    nms_indices = add_node("NonMaxSuppression", boxes, scores_by_class, [output_count], nms_iou, 0.0)
    kept_indices = add_node("Gather", nms_indices, [0, 2], axis=1)

    # Set the scores of suppressed candidates to 0 and sort again, so that each image has `output_count` rows.
    zeros = add_node("Sub", scores, scores)
    kept_scores = add_node("ScatterND", zeros, kept_indices, add_node("GatherND", scores, kept_indices))
    order = add_node("Unsqueeze", add_node("TopK", kept_scores, [output_count]), [2])
    sorted_boxes = add_node("GatherND", boxes, order, batch_dims=1, output_name=SORTED_BOXES)
    add_node("GatherND", kept_scores, order, batch_dims=1, output_name="scores")
    add_node("GatherND", labels, order, batch_dims=1, output_name="labels")
    normalized_boxes = add_node("Div", sorted_boxes, np.array(metadata.input_size * 2, float))
    clip_bounds = (0.0, 1.0) if metadata.resize == "stretch" else ()  # a letterbox's edge need not be the image's
    add_node("Clip", normalized_boxes, *clip_bounds, output_name="boxes")

    del model.graph.output[:]
    model.graph.output.extend(
        [
            helper.make_tensor_value_info("boxes", TensorProto.FLOAT, ["batch", output_count, 4]),
            helper.make_tensor_value_info("scores", TensorProto.FLOAT, ["batch", output_count]),
            helper.make_tensor_value_info("labels", TensorProto.INT64, ["batch", output_count]),
        ]
    )
    return model
