"""Appending the head of --task obb or mask to an exported graph, after its NMS."""

import numpy as np
import onnx
from onnx import TensorProto, helper

from detection.exporting.onnx_graph import GraphBuilder
from detection.exporting.onnx_nms import SORTED_BOXES
from detection.inference.onnx_metadata import MIN_SCORE_INPUT, OnnxMetadata

FEATURE_MAPS = ("pyramid_features", "detail_features")  # further outputs of the network, and the head's first inputs
OUTPUT_NAME_BY_TASK = {"obb": "polygons", "mask": "masks"}


def add_shape_head(model: onnx.ModelProto, head: onnx.ModelProto, metadata: OnnxMetadata) -> None:
    """Add the input `min_score` and a fourth output to the result of `add_nms`, in place.

    `head` maps FEATURE_MAPS, boxes and their batch indices to shapes. It runs only on the detections that score at
    least `min_score`, and the other rows of the output are 0.
    """
    graph = model.graph
    add_node = GraphBuilder(graph).add_node
    head_graph = onnx.compose.add_prefix_graph(head.graph, "head/")
    (head_output,) = head_graph.output
    shape = [dimension.dim_value for dimension in head_output.type.tensor_type.shape.dim[1:]]

    # The layers need at least one box, so each image's first row is always selected.
    is_first = np.arange(metadata.output_count) == 0
    is_selected = add_node("Or", add_node("GreaterOrEqual", "scores", MIN_SCORE_INPUT), is_first)
    indices = add_node("Transpose", add_node("NonZero", is_selected))
    inputs = (*FEATURE_MAPS, add_node("GatherND", SORTED_BOXES, indices), add_node("Gather", indices, 0, axis=1))
    for name, head_input in zip(inputs, head_graph.input, strict=True):
        add_node("Identity", name, output_name=head_input.name)
    graph.node.extend(head_graph.node)
    graph.initializer.extend(head_graph.initializer)

    shapes = head_output.name
    if metadata.task == "obb":  # normalized like the boxes
        shapes = add_node("Div", shapes, np.array(metadata.input_size, float))
    zeros = add_node("Mul", add_node("Unsqueeze", "scores", [2, 3]), np.zeros(shape))
    name = add_node("ScatterND", zeros, indices, shapes, output_name=OUTPUT_NAME_BY_TASK[metadata.task])
    graph.input.append(helper.make_tensor_value_info(MIN_SCORE_INPUT, TensorProto.FLOAT, [1]))
    graph.output.append(
        helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", metadata.output_count, *shape])
    )
