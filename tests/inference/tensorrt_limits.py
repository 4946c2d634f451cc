"""TensorRT's limits on an ONNX graph, from docs/operators.md and the parser of onnx-tensorrt for TensorRT 11.5."""

import onnx
from onnx import TensorProto, helper, numpy_helper

FLOAT = {TensorProto.FLOAT}
NUMERIC = FLOAT | {TensorProto.INT32, TensorProto.INT64}
NUMERIC_OR_BOOL = NUMERIC | {TensorProto.BOOL}
# The supported operators that an export may need, and the types of their data input. Look up any other in the table.
OPERATOR_GROUPS = [
    ("AveragePool Conv Erf Exp Floor Gemm GlobalAveragePool HardSigmoid HardSwish LayerNormalization", FLOAT),
    ("BatchNormalization LeakyRelu MatMul MaxPool NonMaxSuppression Reciprocal Resize Sigmoid Softmax Sqrt", FLOAT),
    ("ConvTranspose", FLOAT),
    ("Abs Add Div Equal Greater GreaterOrEqual Less Max Min Mod Mul Neg Pad Pow Range Relu Sub TopK", NUMERIC),
    ("ReduceMax ReduceMean ReduceSum ScatterElements ScatterND SpaceToDepth", NUMERIC),
    ("Clip", NUMERIC),  # the table lists only floats, but the parser also imports integers
    ("Concat Expand Flatten Gather GatherElements GatherND Identity Reshape Shape Slice Split", NUMERIC_OR_BOOL),
    ("Squeeze Tile Transpose Unsqueeze Where", NUMERIC_OR_BOOL),
    ("Cast", NUMERIC_OR_BOOL | {TensorProto.UINT8}),
]
TYPES_BY_OPERATOR = {operator: types for operators, types in OPERATOR_GROUPS for operator in operators.split()}
# The supported values of each restricted attribute. Their defaults are supported too.
ATTRIBUTE_VALUES = {
    ("TopK", "sorted"): [1],
    ("ScatterND", "reduction"): [b"none"],
    ("ScatterElements", "reduction"): [b"none"],
    ("MaxPool", "dilations"): [[1, 1]],
    ("AveragePool", "dilations"): [[1, 1]],
    ("Resize", "mode"): [b"nearest", b"linear"],
    ("Resize", "antialias"): [0],
    ("Resize", "keep_aspect_ratio_policy"): [b"stretch"],
    ("Resize", "coordinate_transformation_mode"): [b"half_pixel", b"pytorch_half_pixel", b"asymmetric"],
}
SINGLE_OUTPUT_OPERATORS = ("LayerNormalization", "MaxPool")
CONSTANT_ARGUMENT_OPERATORS = ("ReduceMax", "ReduceMean", "ReduceSum", "Squeeze", "Unsqueeze", "TopK")  # axes, or K
TOP_K_BOUND = 3840  # exclusive
OPSET_VERSIONS = range(9, 26)


def list_tensorrt_violations(content):
    """Return a description of each violation of the limits in a serialized model."""
    model = onnx.shape_inference.infer_shapes(onnx.load_from_string(content), strict_mode=True)
    graph = model.graph
    constants = {constant.name: constant for constant in graph.initializer}
    types = {value.name: value.type.tensor_type.elem_type for value in (*graph.input, *graph.value_info, *graph.output)}
    types |= {name: constant.data_type for name, constant in constants.items()}
    violations = [
        f"opset {opset.domain} {opset.version}"
        for opset in model.opset_import
        if opset.domain or opset.version not in OPSET_VERSIONS
    ]
    for node in graph.node:
        violations += [f"{node.op_type}: {reason}" for reason in iter_node_violations(node, types, constants)]
    return violations


def iter_node_violations(node, types, constants):
    if node.op_type not in TYPES_BY_OPERATOR:
        yield "unlisted operator"
        return
    input_type = types[node.input[0]]
    if input_type not in TYPES_BY_OPERATOR[node.op_type]:
        yield f"input of type {TensorProto.DataType.Name(input_type)}"
    for name in node.output:
        if types[name] not in NUMERIC_OR_BOOL:
            yield f"output of type {TensorProto.DataType.Name(types[name])}"
    if node.op_type in SINGLE_OUTPUT_OPERATORS and len(node.output) > 1:
        yield "several outputs"
    for attribute in node.attribute:
        value = helper.get_attribute_value(attribute)
        if value not in ATTRIBUTE_VALUES.get((node.op_type, attribute.name), [value]):
            yield f"{attribute.name}={value}"
    if node.op_type in CONSTANT_ARGUMENT_OPERATORS and not constants.keys() >= set(node.input[1:]):
        yield "argument that is not an initializer"
    elif node.op_type == "TopK":
        count = numpy_helper.to_array(constants[node.input[1]]).item()
        if count >= TOP_K_BOUND:
            yield f"K={count}"
