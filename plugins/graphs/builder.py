"""Writes an ONNX graph as ordinary expressions: `graph.Relu(x @ kernel + bias)`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import compose, helper, numpy_helper, version_converter

OPSET = 20  # the first with Gelu
IR_VERSION = 10
MAX_FILE_BYTES = 2**31 - 2**26  # bytes of weights: protobuf's limit, minus room for the nodes

Shape = Sequence[int | str | None]


def convert_opset(model: onnx.ModelProto) -> onnx.ModelProto:
    version = next(opset.version for opset in model.opset_import if opset.domain in ("", "ai.onnx"))
    return model if version == OPSET else version_converter.convert_version(model, OPSET)


@dataclass(frozen=True)
class Value:
    graph: Graph
    name: str

    __array_ufunc__ = None  # so that an array on the left of an operator raises TypeError instead of broadcasting

    def __add__(self, other: Any) -> Value:
        return self.graph.Add(self, other)

    def __sub__(self, other: Any) -> Value:
        return self.graph.Sub(self, other)

    def __mul__(self, other: Any) -> Value:
        return self.graph.Mul(self, other)

    def __truediv__(self, other: Any) -> Value:
        return self.graph.Div(self, other)

    def __matmul__(self, other: Any) -> Value:
        return self.graph.MatMul(self, other)

    def __getitem__(self, index: tuple[slice, int | slice]) -> Value:
        """Supports only `x[:, n]` and `x[:, n:]`."""
        _, tokens = index
        if isinstance(tokens, slice):
            return self.graph.Slice(self, [tokens.start], [np.iinfo(np.int64).max], [1])
        return self.graph.Gather(self, tokens, axis=1)


class Graph:
    """Every ONNX operator is a method. An input that is not a `Value` becomes a float32 or int64 constant."""

    def __init__(self) -> None:
        self._model = onnx.ModelProto(ir_version=IR_VERSION, opset_import=[helper.make_opsetid("", OPSET)])
        self._graph = self._model.graph
        self._graph.name = "wastebench"
        self._name_counter = count()

    def __getattr__(self, operator: str) -> Callable[..., Any]:
        if not operator[0].isupper():
            raise AttributeError(operator)

        def add_node(*inputs: Any, outputs: int = 1, **attributes: Any) -> Any:
            names = ["" if value is None else self.constant(value).name for value in inputs]
            results = [Value(self, f"{operator}_{next(self._name_counter)}") for _ in range(outputs)]
            node = helper.make_node(operator, names, [value.name for value in results], results[0].name, **attributes)
            self._graph.node.append(node)
            return results[0] if outputs == 1 else results

        return add_node

    def input(self, name: str, shape: Shape, dtype: Any = np.float32) -> Value:
        element_type = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        self._graph.input.append(helper.make_tensor_value_info(name, element_type, shape))
        return Value(self, name)

    def constant(self, value: Any) -> Value:
        if isinstance(value, Value):
            return value
        array = np.asarray(value)
        if array.dtype.kind == "f":
            array = array.astype(np.float32, copy=False)
        name = f"constant_{next(self._name_counter)}"
        self._graph.initializer.append(numpy_helper.from_array(array, name))
        return Value(self, name)

    def mean(self, x: Value, axis: int) -> Value:
        return self.ReduceMean(x, [axis], keepdims=0)

    def concatenate(self, values: Sequence[Value], axis: int) -> Value:
        return self.Concat(*values, axis=axis)

    def inline(self, model: onnx.ModelProto, *inputs: Value) -> list[Value]:
        """Applies `model` to `inputs` and returns its outputs. Modifies `model` by prefixing its names."""
        subgraph = compose.add_prefix_graph(
            convert_opset(model).graph, f"part_{next(self._name_counter)}/", inplace=True
        )
        for formal, actual in zip(subgraph.input, inputs, strict=False):
            self._graph.node.append(helper.make_node("Identity", [actual.name], [formal.name], formal.name))
        self._graph.node.extend(subgraph.node)
        domains = {node.domain for node in subgraph.node} - {opset.domain for opset in self._model.opset_import}
        self._model.opset_import.extend(opset for opset in model.opset_import if opset.domain in domains)
        self._graph.initializer.extend(subgraph.initializer)
        return [Value(self, output.name) for output in subgraph.output]

    def finish(self, outputs: Mapping[str, tuple[Value, Shape]]) -> onnx.ModelProto:
        """Returns the model with these float32 `outputs`, without unused nodes and constants."""
        for name, (value, shape) in outputs.items():
            self._graph.node.append(helper.make_node("Identity", [value.name], [name], name))
            self._graph.output.append(helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape))
        if not any(attribute.HasField("g") for node in self._graph.node for attribute in node.attribute):
            self._prune(set(outputs))  # only without subgraphs, which can use any value implicitly
        return self._model

    def _prune(self, needed: set[str]) -> None:
        nodes, constants = self._graph.node, self._graph.initializer
        for index in reversed(range(len(nodes))):
            if needed.isdisjoint(nodes[index].output):
                del nodes[index]
            else:
                needed.update(nodes[index].input)
        for index in reversed(range(len(constants))):
            if constants[index].name not in needed:
                del constants[index]


def count_parameters(model: onnx.ModelProto) -> int:
    tensors = model.graph.initializer
    return sum(prod(tensor.dims) for tensor in tensors if tensor.dims and tensor.data_type != onnx.TensorProto.INT64)


def is_large(model: onnx.ModelProto) -> bool:
    return 4 * count_parameters(model) > MAX_FILE_BYTES


def save_graph(model: onnx.ModelProto, file: Path) -> None:
    onnx.save_model(model, file, save_as_external_data=is_large(model), location=f"{file.name}.data")
