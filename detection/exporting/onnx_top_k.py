"""Splitting a large TopK node into several that are within TensorRT's limit on K."""

import numpy as np
import onnx
from onnx import NodeProto, helper, numpy_helper

from detection.exporting.onnx_graph import GraphBuilder, remove_unused_constants

MAX_TOP_K = 3839  # onnx-tensorrt's operator table requires K to be less than 3840


def split_large_top_k(graph: onnx.GraphProto) -> None:
    """Replace each TopK whose constant K exceeds MAX_TOP_K, in place. For finite inputs, the outputs do not change."""
    constants = {constant.name: constant for constant in graph.initializer}
    ranks = {value.name: len(value.type.tensor_type.shape.dim) for value in graph.value_info}
    for node_index, node in reversed(list(enumerate(graph.node))):
        if node.op_type != "TopK" or node.input[1] not in constants:
            continue
        count = numpy_helper.to_array(constants[node.input[1]]).item()
        if count <= MAX_TOP_K:
            continue
        node_count = len(graph.node)
        _append_top_k_rounds(GraphBuilder(graph), node, count, ranks.get(node.input[0], 0))
        # The nodes must stay in topological order.
        for offset in range(len(graph.node) - node_count):
            graph.node.insert(node_index + offset, graph.node.pop(node_count + offset))
        remove_unused_constants(graph)


def _append_top_k_rounds(builder: GraphBuilder, node: NodeProto, count: int, rank: int) -> None:
    """Append TopK nodes that each select from what the earlier ones left, and turn `node` into their concatenation.

    `rank` is that of the node's input, or 0 if it is unknown.
    """
    attributes = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
    axis = attributes.get("axis", -1)
    if axis < 0:  # OpenCV 5 fails on a negative axis in these nodes
        axis += rank
    mask_value = -np.inf if attributes.get("largest", 1) else np.inf
    remaining = node.input[0]
    value_parts = []
    index_parts = []
    for start in range(0, count, MAX_TOP_K):
        index_parts.append(builder.add_node("TopK", remaining, [min(MAX_TOP_K, count - start)], **attributes))
        value_parts.append(builder.graph.node[-1].output[0])
        if start + MAX_TOP_K < count:
            mask = builder.add_node("Add", value_parts[-1], mask_value)
            remaining = builder.add_node("ScatterElements", remaining, index_parts[-1], mask, axis=axis)
    values_name, indices_name = node.output
    builder.add_node("Concat", *value_parts, output_name=values_name, axis=axis)
    node.CopyFrom(helper.make_node("Concat", index_parts, [indices_name], axis=axis))
