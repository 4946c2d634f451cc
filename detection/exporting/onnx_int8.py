"""Post-training int8 quantization of an exported network.

All large weights are stored in 8 bits, and arithmetic is 8-bit from the first wide layer up to the heads. The result
is in the portable QDQ format, where a runtime fuses each layer with the adjacent QuantizeLinear and DequantizeLinear.

An activation tensor has one scale for all its channels, but a depthwise convolution may amplify a small channel, and
its rounding error, a hundredfold. So the inputs of such layers stay in fp32, except in MobileNetV3's blocks, where
the channels are equalized: each is divided by its own gain before quantization.
"""

import copy
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, helper, numpy_helper

from detection.exporting.onnx_graph import GraphBuilder, remove_unused_constants
from detection.inference.onnx_session import create_session

MIN_WEIGHTS_FOR_ARITHMETIC = 2**15  # in a smaller layer, 8-bit arithmetic saves no time
MIN_WEIGHTS_FOR_STORAGE = 2**12  # in a smaller layer, 8-bit storage saves little space
MAX_INT8 = 127
MAX_REDUCED_RANGE = 64  # without VNNI, x86 adds pairs of products in 16 bits, which larger weights would overflow
ACTIVATION_STEPS = 254  # an activation's range spans this many uint8 steps, leaving one for rounding the zero point
ZERO_OUTPUT_BELOW = {"Relu": 0, "HardSwish": -3}  # the input below which each activation function returns 0
DECODING_OPERATORS = {"Softmax", "TopK"}  # their input counts as a network output, even if a second stage follows
# These operators run in 8 bits if an input already has 8 bits.
PROPAGATING_OPERATORS = {
    *ZERO_OUTPUT_BELOW,
    "Conv",
    "LeakyRelu",
    "Sigmoid",
    "Add",
    "Mul",
    "Resize",
    "GlobalAveragePool",
}


class QuantizedTensor(NamedTuple):
    """The output of a QuantizeLinear node. The fields are the inputs of a DequantizeLinear node, in order."""

    name: str
    scale: float
    zero_point: np.uint8


def quantize_model(float_model: onnx.ModelProto, calibration_batches: Iterable[np.ndarray]) -> onnx.ModelProto:
    """Return an int8 copy of `float_model`, with activation ranges measured on `calibration_batches`."""
    model = copy.deepcopy(float_model)
    graph = model.graph
    nodes = copy.deepcopy(list(graph.node))
    quantizer = _Quantizer(graph, nodes)
    quantizer.select_layers(nodes)
    quantizer.calibrate_ranges(copy.deepcopy(float_model), calibration_batches)
    del graph.node[:]
    del graph.value_info[:]
    for node in nodes:
        graph.node.append(quantizer.quantize_node(node))
    remove_unused_constants(graph)
    return model


class _Quantizer:
    """Rewrites a graph's nodes. Tensors are identified by name, and layers by the name of their output."""

    def __init__(self, graph: onnx.GraphProto, nodes: list[NodeProto]) -> None:
        self.add_node = GraphBuilder(graph).add_node
        self.constants = {constant.name: numpy_helper.to_array(constant) for constant in graph.initializer}
        self.consumers: defaultdict[str, list[NodeProto]] = defaultdict(list)
        for node in nodes:
            for name in node.input:
                self.consumers[name].append(node)
        self.int8_layer_inputs: dict[str, list[str]] = {}  # the activation inputs of each layer that runs in 8 bits
        self.int8_outputs: set[str] = set()  # the outputs of those layers that have 8 bits too
        self.equalized_hardswishes: dict[str, str] = {}  # from the input of each such HardSwish to its output
        self.channel_gains: dict[str, np.ndarray] = {}
        self.ranges: dict[str, np.ndarray] = {}  # (images, 2, channels): the magnitudes of the minimum and maximum
        self.quantized_tensors: dict[str, QuantizedTensor] = {}

    def select_layers(self, nodes: list[NodeProto]) -> None:
        """Decide which of the topologically sorted `nodes` run in 8 bits."""
        hidden_tensors, depthwise_inputs = self._trace_convolution_inputs(nodes)
        for node in nodes:
            self._replace_mean_with_pooling(node)
            output = node.output[0]
            weights = self._get_weights(node)
            inputs = node.input[:2] if node.op_type in ("Add", "Mul") else node.input[:1]
            is_wide = weights.size >= MIN_WEIGHTS_FOR_ARITHMETIC and weights.shape[1] > 1 and node.op_type != "Gemm"
            follows_int8_layer = (
                node.op_type in PROPAGATING_OPERATORS
                and not self.int8_outputs.isdisjoint(inputs)
                and self.constants.keys().isdisjoint(inputs)
            )
            if output not in hidden_tensors or not (is_wide or follows_int8_layer):
                continue
            activation = self._get_only_consumer(node)
            if activation.op_type == "HardSwish":
                next_layer = self._get_only_consumer(activation)
                if self._get_weights(next_layer).shape[:2] == (len(weights), 1):  # a depthwise convolution
                    self.equalized_hardswishes[output] = activation.output[0]
                    depthwise_inputs -= {output, activation.output[0], next_layer.output[0]}
            if node.op_type == "MatMul":
                self.int8_layer_inputs[output] = inputs
            elif output not in depthwise_inputs:
                self.int8_layer_inputs[output] = inputs
                self.int8_outputs.add(output)

    def calibrate_ranges(self, float_model: onnx.ModelProto, batches: Iterable[np.ndarray]) -> None:
        """Measure the per-channel range of each 8-bit tensor. This changes the outputs of `float_model`."""
        graph = float_model.graph
        add_node = GraphBuilder(graph).add_node
        del graph.output[1:]
        names = sorted(self.int8_outputs.union(*self.int8_layer_inputs.values()))
        for name in names:
            for operator in ("ReduceMin", "ReduceMax"):
                graph.output.append(helper.make_empty_tensor_value_info(add_node(operator, name, [-2, -1])))
        session = create_session(float_model.SerializeToString(), "the exported model")
        outputs_by_batch = [session.run(None, {graph.input[0].name: batch})[1:] for batch in batches]
        outputs = list(zip(*outputs_by_batch, strict=True))
        for name, minima, maxima in zip(names, outputs[0::2], outputs[1::2], strict=True):
            # Values that every consumer maps to 0 need not be represented.
            lower_bound = min(ZERO_OUTPUT_BELOW.get(node.op_type, -np.inf) for node in self.consumers[name])
            magnitudes = np.stack([-np.maximum(minima, lower_bound), maxima], axis=1)
            self.ranges[name] = magnitudes.reshape(len(maxima), 2, -1).clip(0)
        for input_name, output_name in self.equalized_hardswishes.items():
            # Negative values count threefold, since a quarter of the steps are below 0.
            gains = (self.ranges[input_name].max(axis=0) * [[3], [1]]).max(axis=0) + 1e-6
            gains = np.ceil(ACTIVATION_STEPS * (gains / gains.max())) / ACTIVATION_STEPS
            self.channel_gains[input_name] = gains
            self.channel_gains[output_name] = gains

    def quantize_node(self, node: NodeProto) -> NodeProto:
        """Append the quantization nodes that `node` needs to the graph, and return the node to append after them."""
        float_input = node.input[0]
        weights = self._get_weights(node)
        int8_inputs = self.int8_layer_inputs.get(node.output[0], [])
        for index, name in enumerate(node.input):
            if name in self.int8_outputs or name in int8_inputs:
                node.input[index] = self.add_node("DequantizeLinear", *self._quantize_tensor(name))
        if int8_inputs and node.op_type == "MatMul":
            return self._quantize_matmul(node, float_input, weights)
        if int8_inputs and node.op_type == "Conv":
            self._quantize_convolution(node, float_input, weights)
        elif int8_inputs and node.op_type == "HardSwish":
            self._quantize_hardswish(node, float_input)
        elif weights.size >= MIN_WEIGHTS_FOR_STORAGE:
            self._compress_weights(node, weights)
        return node

    def _trace_convolution_inputs(self, nodes: list[NodeProto]) -> tuple[set[str], set[str]]:
        """Return the tensors that lead to any convolution, and those whose next weighted layer is depthwise."""
        hidden_tensors: set[str] = set()
        depthwise_inputs: set[str] = set()
        for node in reversed(nodes):
            output = node.output[0]
            if node.op_type == "Conv" or (output in hidden_tensors and node.op_type not in DECODING_OPERATORS):
                hidden_tensors.update(node.input)
            weights = self._get_weights(node)
            leads_to_depthwise = weights.shape[1] == 1 if weights.size else output in depthwise_inputs
            if leads_to_depthwise:
                depthwise_inputs.update(node.input)
        return hidden_tensors, depthwise_inputs

    def _replace_mean_with_pooling(self, node: NodeProto) -> None:
        """Turn a spatial ReduceMean into a GlobalAveragePool, which has an 8-bit kernel."""
        if node.op_type != "ReduceMean" or helper.make_attribute("keepdims", 0) in node.attribute:
            return
        if np.array_equal(self.constants.get(node.input[-1], 0), [2, 3]):
            node.CopyFrom(helper.make_node("GlobalAveragePool", node.input[:1], node.output))

    def _quantize_matmul(self, node: NodeProto, float_input: str, weights: np.ndarray) -> NodeProto:
        """Replace `node` with a MatMulInteger, since onnxruntime does not fuse a MatMul in the QDQ format."""
        activation = self._quantize_tensor(float_input)
        int8_weights, weight_scales = _quantize_weights(weights.T, MAX_REDUCED_RANGE)
        int32_products = self.add_node("MatMulInteger", activation.name, int8_weights.T, activation.zero_point)
        products = self.add_node("Cast", int32_products, to=TensorProto.FLOAT)
        rescaled_products = self.add_node("Mul", products, weight_scales * activation.scale)
        return helper.make_node("Identity", [rescaled_products], node.output)

    def _quantize_convolution(self, node: NodeProto, float_input: str, weights: np.ndarray) -> None:
        """Replace the weights with int8 and the bias with int32, folding the channel gains into their scales."""
        is_depthwise = weights.shape[1] == 1
        int8_weights, weight_scales = _quantize_weights(weights, MAX_INT8 if is_depthwise else MAX_REDUCED_RANGE)
        output_gains = self.channel_gains.get(node.output[0], 1)
        weight_scales = weight_scales * self.channel_gains.get(float_input, 1) / output_gains
        zero_points = np.zeros(len(int8_weights), np.int8)
        node.input[1] = self.add_node("DequantizeLinear", int8_weights, weight_scales, zero_points, axis=0)
        if len(node.input) > 2:
            bias_scales = weight_scales * self._quantize_tensor(float_input).scale
            bias = (self.constants[node.input[2]] / output_gains / bias_scales).round().clip(-(2**30), 2**30)
            node.input[2] = self.add_node("DequantizeLinear", bias.astype(np.int32), bias_scales, axis=0)

    def _quantize_hardswish(self, node: NodeProto, float_input: str) -> None:
        """Rewrite `node` as x * hard_sigmoid(x), since onnxruntime has no 8-bit HardSwish.

        Quantizing x over [-3, 3] and dequantizing the result over [0, 1] computes the hard sigmoid.
        """
        unit_range = (1 / ACTIVATION_STEPS, np.uint8(0))  # the scale and zero point of [0, 1]
        gains = self.channel_gains.get(float_input, np.ones(1))
        uint8_gains = np.round(ACTIVATION_STEPS * gains).astype(np.uint8).reshape(1, -1, 1, 1)
        unequalized = self.add_node("Mul", node.input[0], self.add_node("DequantizeLinear", uint8_gains, *unit_range))
        gate = self.add_node("QuantizeLinear", unequalized, 6 / ACTIVATION_STEPS, np.uint8(ACTIVATION_STEPS // 2))
        node.op_type = "Mul"
        node.input.append(self.add_node("DequantizeLinear", gate, *unit_range))

    def _compress_weights(self, node: NodeProto, weights: np.ndarray) -> None:
        """Store an fp32 layer's weights in 8 bits. Runtimes constant-fold Cast and Mul, but not DequantizeLinear."""
        int8_weights, weight_scales = _quantize_weights(weights, MAX_INT8)
        float_weights = self.add_node("Cast", int8_weights, to=TensorProto.FLOAT)
        node.input[1] = self.add_node("Mul", float_weights, weight_scales.reshape(-1, *[1] * (weights.ndim - 1)))

    def _quantize_tensor(self, name: str) -> QuantizedTensor:
        """Return the uint8 form of an activation tensor, adding its QuantizeLinear node on first use."""
        if name not in self.quantized_tensors:
            image_ranges = (self.ranges[name] / self.channel_gains.get(name, 1)).max(axis=2)
            # A range between the mean and the maximum over the images clips rare values, but has finer steps.
            negative_range, positive_range = (image_ranges.mean(axis=0) + image_ranges.max(axis=0)) / 2
            scale = max(negative_range + positive_range, 1e-6) / ACTIVATION_STEPS
            zero_point = np.uint8(np.ceil(negative_range / scale))
            quantized_name = self.add_node("QuantizeLinear", name, scale, zero_point)
            self.quantized_tensors[name] = QuantizedTensor(quantized_name, scale, zero_point)
        return self.quantized_tensors[name]

    def _get_weights(self, node: NodeProto) -> np.ndarray:
        """Return the constant weights of `node`, or an array of shape (0, 0) if it has none."""
        name = node.input[1] if node.op_type in ("Conv", "MatMul", "Gemm") else ""
        return self.constants.get(name, np.zeros((0, 0)))

    def _get_only_consumer(self, node: NodeProto) -> NodeProto:
        """Return the node that reads the output of `node`, or an empty node unless there is exactly one."""
        consumers = self.consumers[node.output[0]]
        return consumers[0] if len(consumers) == 1 else NodeProto()


def _quantize_weights(weights: np.ndarray, max_magnitude: int) -> tuple[np.ndarray, np.ndarray]:
    """Return symmetric int8 weights within ±`max_magnitude`, and one scale per index of the first axis."""
    rows = weights.reshape(len(weights), -1)
    scales = (abs(rows).max(axis=1) / max_magnitude).clip(1e-7)
    return (rows / scales[:, None]).round().astype(np.int8).reshape(weights.shape), scales
