"""Helpers for editing an ONNX graph."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import GraphProto, helper, numpy_helper


@dataclass
class GraphBuilder:
    graph: GraphProto

    def add_node(self, operator: str, *inputs: Any, output_name: str = "", **attributes: Any) -> str:
        """Append a node, and return the name of its output (for TopK, of the indices).

        An input is a tensor name, or a value that is added as a constant. Float constants are stored as float32.
        """
        prefix = f"added/{len(self.graph.node)}"
        input_names = [
            value if isinstance(value, str) else self._add_constant(value, f"{prefix}/{index}")
            for index, value in enumerate(inputs)
        ]
        output_name = output_name or prefix
        output_names = [f"{prefix}/values", output_name] if operator == "TopK" else [output_name]
        self.graph.node.append(helper.make_node(operator, input_names, output_names, **attributes))
        return output_name

    def _add_constant(self, value: Any, name: str) -> str:
        array = np.asarray(value)
        if array.dtype == np.float64:
            array = array.astype(np.float32)
        self.graph.initializer.append(numpy_helper.from_array(array, name))
        return name


def remove_unused_constants(graph: GraphProto) -> None:
    """Remove the initializers that no node reads, since onnxruntime warns about each."""
    used_names = {name for node in graph.node for name in node.input}
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name not in used_names:
            del graph.initializer[index]
