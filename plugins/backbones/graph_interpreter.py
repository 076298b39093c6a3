"""Runs a backbone's ONNX graph with torch or JAX arrays, so that a GPU needs no second implementation of it."""

import inspect
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

# The inputs after the first of these operators are shapes, axes or bounds, and are passed as Python values.
STATIC_INPUT_OPERATORS = {"Clip", "Gather", "Pad", "ReduceMean", "Reshape", "Slice", "Squeeze", "Unsqueeze"}
# Attributes that are implemented only for their default value.
DEFAULT_ATTRIBUTES = {"auto_pad": b"NOTSET", "ceil_mode": 0, "mode": b"constant"}

Padding = list[tuple[int, int]]  # before and after, for each axis


class UnsupportedGraphError(Exception):
    pass


@dataclass(frozen=True)
class Primitives:
    """The operations whose names or arguments differ between frameworks. Feature maps are NCHW."""

    numpy: Any  # the module with NumPy's functions
    convolve: Callable[..., Any]  # (x, kernel, bias, strides, symmetric padding, dilations, group count)
    max_pool: Callable[..., Any]  # (x, kernel_shape, strides)
    average_pool: Callable[..., Any]  # (x, kernel_shape, strides)
    pad: Callable[[Any, Padding, float], Any]
    transpose: Callable[..., Any]
    normalize_layer: Callable[..., Any]  # (x, scale, bias, epsilon), over the last axis
    gelu: Callable[[Any, bool], Any]  # (x, whether to use the tanh approximation)
    softmax: Callable[..., Any]
    relu: Callable[..., Any]
    sigmoid: Callable[..., Any]
    erf: Callable[..., Any]


class _Operators:
    """One method per ONNX operator. Its keyword parameters are the supported attributes."""

    def __init__(self, primitives: Primitives) -> None:
        self._primitives, self._numpy = primitives, primitives.numpy
        self.Add, self.Sub, self.Mul, self.Div = operator.add, operator.sub, operator.mul, operator.truediv
        self.MatMul, self.Neg, self.Sqrt, self.Tanh = operator.matmul, operator.neg, self._numpy.sqrt, self._numpy.tanh
        self.Relu, self.Sigmoid, self.Erf = primitives.relu, primitives.sigmoid, primitives.erf

    def _pad_maps(self, x: Any, pads: Sequence[int], value: float = 0.0) -> Any:
        return self.Pad(x, [0, 0, *pads[:2], 0, 0, *pads[2:]], value) if any(pads) else x

    def AveragePool(
        self, x: Any, *, kernel_shape: Any, strides: Any = (1, 1), pads: Any = (), count_include_pad: int = 0
    ) -> Any:
        def pool(maps: Any) -> Any:
            return self._primitives.average_pool(self._pad_maps(maps, pads), kernel_shape, strides)

        return pool(x) if count_include_pad or not any(pads) else pool(x) / pool(self._numpy.ones_like(x[:, :1]))

    def Clip(self, x: Any, low: float | None = None, high: float | None = None) -> Any:
        return self._numpy.clip(x, low, high)

    def Concat(self, *values: Any, axis: int) -> Any:
        return self._numpy.concatenate(values, axis=axis)

    def Conv(
        self,
        x: Any,
        kernel: Any,
        bias: Any = None,
        *,
        strides: Any = (1, 1),
        pads: Any = (0, 0, 0, 0),
        dilations: Any = (1, 1),
        group: int = 1,
        kernel_shape: Any = None,
    ) -> Any:
        if pads[:2] != pads[2:]:
            x, pads = self._pad_maps(x, pads), (0, 0)
        return self._primitives.convolve(x, kernel, bias, strides, pads[:2], dilations, group)

    def Expand(self, x: Any, shape: np.ndarray) -> Any:
        numpy = np if isinstance(x, np.ndarray) else self._numpy
        return numpy.broadcast_to(x, np.broadcast_shapes(tuple(x.shape), tuple(shape)))

    def Gather(self, x: Any, indices: Any, *, axis: int = 0) -> Any:
        return x[(*[slice(None)] * (axis % x.ndim), indices if isinstance(indices, int | slice) else np.array(indices))]

    def Gelu(self, x: Any, *, approximate: bytes = b"none") -> Any:
        return self._primitives.gelu(x, approximate == b"tanh")

    def GlobalAveragePool(self, x: Any) -> Any:
        return self.ReduceMean(x, range(2, x.ndim))

    def Identity(self, x: Any) -> Any:
        return x

    def LayerNormalization(self, x: Any, scale: Any, bias: Any, *, epsilon: float = 1e-5) -> Any:
        return self._primitives.normalize_layer(x, scale, bias, epsilon)

    def MaxPool(self, x: Any, *, kernel_shape: Any, strides: Any = (1, 1), pads: Any = ()) -> Any:
        return self._primitives.max_pool(self._pad_maps(x, pads, -np.inf), kernel_shape, strides)

    def Pad(self, x: Any, pads: Sequence[int], value: float | None = None) -> Any:
        return self._primitives.pad(x, list(zip(pads[: x.ndim], pads[x.ndim :], strict=True)), value or 0.0)

    def ReduceMean(self, x: Any, axes: Sequence[int], *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Any:
        if not axes and noop_with_empty_axes:
            return x
        return self._numpy.mean(x, axis=tuple(axes or range(x.ndim)), keepdims=bool(keepdims))

    def Reshape(self, x: Any, shape: Sequence[int], *, allowzero: int = 0) -> Any:
        return x.reshape([length or x.shape[axis] for axis, length in enumerate(shape)])

    def ReverseSequence(self, x: Any, lengths: np.ndarray, *, batch_axis: int = 1, time_axis: int = 0) -> Any:
        """tf2onnx writes a flip, as from RGB to BGR, with this operator."""
        if (lengths != x.shape[time_axis]).any():
            raise UnsupportedGraphError("its graph reverses part of an axis")
        return self._numpy.flip(x, (time_axis,))

    def Shape(self, x: Any) -> np.ndarray:
        return np.array(x.shape)

    def Slice(self, x: Any, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Any:
        for start, end, axis, step in zip(starts, ends, axes or range(x.ndim), steps or [1] * x.ndim, strict=False):
            indices = range(x.shape[axis])[start:end:step]  # torch's slices have no negative step
            x = self.Gather(x, slice(indices.start, indices.stop, step) if step > 0 else indices, axis=axis)
        return x

    def Softmax(self, x: Any, *, axis: int = -1) -> Any:
        return self._primitives.softmax(x, axis)

    def Squeeze(self, x: Any, axes: Sequence[int]) -> Any:
        return self._numpy.squeeze(x, tuple(axes))

    def Transpose(self, x: Any, *, perm: Sequence[int]) -> Any:
        return self._primitives.transpose(x, perm)

    def Unsqueeze(self, x: Any, axes: Sequence[int]) -> Any:
        return x.reshape(np.expand_dims(np.broadcast_to(0, x.shape), tuple(axes)).shape)


class _Step(NamedTuple):
    function: Callable[..., Any]
    inputs: list[str]
    static_inputs: list[Any]
    attributes: dict[str, Any]
    output: str


class GraphInterpreter:
    """Computes the features of one image. The framework's `vmap` makes that a batch."""

    def __init__(self, file: Path, primitives: Primitives) -> None:
        graph = onnx.load(file).graph
        self._operators = _Operators(primitives)
        self._constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
        self._input, self._output = graph.input[0].name, graph.output[0].name
        self._steps = [step for node in graph.node for step in self._translate_node(node)]
        self._last_uses = {name: step for step in self._steps for name in step.inputs}
        self._weights = {name: self._constants[name] for name in self._last_uses if name in self._constants}
        self._constants.clear()
        if any(array.dtype != np.float32 for array in self._weights.values()):
            raise UnsupportedGraphError("its graph computes with integers")

    def move_weights(self, to_device: Callable[[np.ndarray], Any]) -> dict[str, Any]:
        """Returns the `weights` argument of a call, and frees the host's copy."""
        return {name: to_device(self._weights.pop(name)) for name in list(self._weights)}

    def _translate_node(self, node: onnx.NodeProto) -> list[_Step]:
        attributes = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
        attributes = {name: value for name, value in attributes.items() if DEFAULT_ATTRIBUTES.get(name) != value}
        inputs, output = list(node.input), node.output[0]
        try:
            if node.op_type == "BatchNormalization":
                return self._fold_batch_norm(inputs, output, attributes.get("epsilon", 1e-5))
            function, static_inputs = getattr(self._operators, node.op_type), []
            if node.op_type in STATIC_INPUT_OPERATORS:
                static_inputs = [self._constants[name].tolist() if name else None for name in inputs[1:]]
                inputs = inputs[:1]
            if inspect.ismethod(function):
                inspect.signature(function).bind(*inputs, *static_inputs, **attributes)
        except AttributeError, KeyError, TypeError:
            raise UnsupportedGraphError(f"its ONNX operator {node.op_type} is not implemented in this form") from None
        return [_Step(function, [name for name in inputs if name], static_inputs, attributes, output)]

    def _fold_batch_norm(self, inputs: list[str], output: str, epsilon: float) -> list[_Step]:
        """Computes one scale and shift per channel in fp32, since a variance can underflow in fp16."""
        gamma, beta, mean, variance = (self._constants[name].reshape(-1, 1, 1) for name in inputs[1:])
        scale_name, shift_name, scaled_name = (f"{output}/{part}" for part in ("scale", "shift", "scaled"))
        scale = gamma / np.sqrt(variance + epsilon)
        self._constants |= {scale_name: scale, shift_name: beta - mean * scale}
        return [
            _Step(operator.mul, [inputs[0], scale_name], [], {}, scaled_name),
            _Step(operator.add, [scaled_name, shift_name], [], {}, output),
        ]

    def __call__(self, weights: Mapping[str, Any], pixels: Any) -> Any:
        values = {**weights, self._input: pixels[None]}
        for step in self._steps:
            values[step.output] = step.function(*map(values.get, step.inputs), *step.static_inputs, **step.attributes)
            for name in step.inputs:
                if self._last_uses[name] is step and name != self._output:
                    values.pop(name, None)  # frees the activation
        return values[self._output][0]
