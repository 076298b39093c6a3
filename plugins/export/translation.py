"""Translates an ONNX graph with static shapes to TensorFlow operations, the input of LiteRT's converter."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import tensorflow as tf
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from tensorflow.python.ops.resource_variable_ops import ResourceVariable

from wastebench import WastebenchError

from ..graphs.builder import OPSET, convert_opset
from .operators import ELEMENTWISE, OPERATORS, SPATIAL

NCHW_TO_NHWC, NHWC_TO_NCHW = (0, 2, 3, 1), (0, 3, 1, 2)
WEIGHTED_OPERATORS = {"Conv", "Gemm", "MatMul"}
QUANTIZATION_OPERATORS = {"QuantizeLinear", "DequantizeLinear"}


def translate(model: onnx.ModelProto, inputs: Sequence[Any], weights: list[Any]) -> list[Any]:
    """Apply `model` to the tensors `inputs` and return its outputs. New variables are appended to `weights`."""
    graph = convert_opset(model).graph
    values = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    translator = _Translator(
        values | {graph_input.name: tensor for graph_input, tensor in zip(graph.input, inputs, strict=False)}, weights
    )
    for node in graph.node:
        try:
            translator.translate_node(node)
        except (NotImplementedError, TypeError, ValueError) as error:
            cause = f" ({str(error).splitlines()[0][:150]})" if str(error) else ""
            raise WastebenchError(
                f"Can't write this model's {node.op_type} for LiteRT{cause}. Use --format onnx."
            ) from error
    return [translator.values[output.name] for output in graph.output]


class _Translator:
    """Keeps feature maps in both layouts, ONNX's NCHW and LiteRT's NHWC. The converter prunes the unused one."""

    def __init__(self, values: dict[str, Any], weights: list[Any]) -> None:
        self.values = values  # NumPy arrays for constants, and otherwise tensors
        self._weights = weights
        self._channels_last: dict[str, Any] = {}

    def translate_node(self, node: onnx.NodeProto) -> None:
        op_type = node.op_type
        results: Any
        inputs: list[Any] = [self.values[name] if name else None for name in node.input]
        attributes = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
        if op_type in WEIGHTED_OPERATORS and tf.is_tensor(inputs[0]) and not tf.is_tensor(inputs[1]):
            inputs[1] = self._create_variable(inputs[1])
        if op_type in QUANTIZATION_OPERATORS and tf.is_tensor(inputs[0]) and inputs[1].ndim:  # per-axis scales
            later_axes = len(inputs[0].shape[attributes.get("axis", 1) :]) - 1
            inputs[1:] = [value if value is None else value.reshape(-1, *[1] * later_axes) for value in inputs[1:]]
        if op_type == "Shape":
            results = np.array(inputs[0].shape[attributes.get("start", 0) : attributes.get("end")], np.int64)
        elif not any(map(tf.is_tensor, inputs)):
            results = _fold_constants(node, inputs)
        elif (nhwc_result := self._translate_channels_last(node, inputs, attributes)) is not None:
            self._channels_last[node.output[0]] = nhwc_result
            results = tf.transpose(nhwc_result, NHWC_TO_NCHW)
        elif operator := OPERATORS.get(op_type) or ELEMENTWISE.get(op_type):
            results = operator(*inputs, **attributes)
        else:
            raise NotImplementedError
        self.values.update(zip(node.output, results if isinstance(results, list) else [results], strict=False))

    def _create_variable(self, kernel: np.ndarray) -> Any:
        """Wrap `kernel` in a variable, since the converter copies a constant about twenty times."""
        with tf.init_scope():
            self._weights.append(ResourceVariable(kernel, trainable=False))  # a traced function rejects tf.Variable
        return self._weights[-1]

    def _translate_channels_last(self, node: onnx.NodeProto, inputs: list[Any], attributes: dict[str, Any]) -> Any:
        """Return the node's output in NHWC if the operator requires that layout or an input has it, else None."""
        op_type, has_nhwc_input = node.op_type, any(name in self._channels_last for name in node.input)
        if op_type in SPATIAL:
            if len(inputs[0].shape) != 4:
                raise NotImplementedError("only 2D feature maps are supported")
            return SPATIAL[op_type](self._to_channels_last(node.input[0], inputs[0]), *inputs[1:], **attributes)
        if op_type == "Transpose" and tuple(attributes.get("perm", ())) == NHWC_TO_NCHW:
            return inputs[0]
        if not has_nhwc_input or any(len(value.shape) > 4 for value in inputs if value is not None):
            return None
        if op_type in ELEMENTWISE:
            return ELEMENTWISE[op_type](*map(self._to_channels_last, node.input, inputs, strict=True), **attributes)
        if op_type == "Concat":
            return tf.concat(
                list(map(self._to_channels_last, node.input, inputs, strict=True)), NHWC_TO_NCHW[attributes["axis"]]
            )
        if op_type == "Pad" and len(inputs) < 4:
            pads = np.reshape(inputs[1], (2, 4))[:, NCHW_TO_NHWC].ravel()
            return OPERATORS[op_type](self._to_channels_last(node.input[0], inputs[0]), pads, *inputs[2:], **attributes)
        if op_type == "ReduceMean" and attributes.get("keepdims", 1) and len(inputs) == 2:
            return tf.reduce_mean(
                self._to_channels_last(node.input[0], inputs[0]),
                [NHWC_TO_NCHW[axis] for axis in inputs[1]],
                keepdims=True,
            )
        return None

    def _to_channels_last(self, name: str, value: Any) -> Any:
        if name in self._channels_last:
            return self._channels_last[name]
        if value is None or not len(value.shape):
            return value
        library, shape = tf if tf.is_tensor(value) else np, (1, 1, 1, *value.shape)[-4:]
        return library.transpose(library.reshape(value, shape), NCHW_TO_NHWC)


def _fold_constants(node: onnx.NodeProto, inputs: list[Any]) -> list[np.ndarray]:
    feeds = {name: value for name, value in zip(node.input, inputs, strict=True) if name}
    return [np.asarray(result) for result in ReferenceEvaluator(node, opsets={"": OPSET}).run(None, feeds)]
