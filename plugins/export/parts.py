"""The components of an exported model: backbone networks, and a head that maps their outputs to probabilities."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from wastebench import ExportRequest, ModelInput, Resizing, WastebenchError

from ..graphs.builder import Value

# The first layers, up to this fraction of the convolution weights, stay in fp32. That halves MobileNetV2's error.
FP32_WEIGHT_FRACTION = 0.01
# Their activations have outliers that a static int8 scale can't represent.
TRANSFORMER_OPERATORS = {"LayerNormalization", "Softmax", "Attention"}

# Maps all backbones' outputs to probabilities and, optionally, the embeddings that `embed` returns.
Head = Callable[[Sequence[Value]], Sequence[Value]]


@dataclass(frozen=True)
class BackboneNetwork:
    network: Any  # an ONNX or a Keras model, whose input is float32 (1, height, width, 3) in [0, 255]
    resizing: Resizing

    @property
    def is_onnx(self) -> bool:
        return isinstance(self.network, onnx.ModelProto)

    @property
    def is_transformer(self) -> bool:
        # One match may be a classifier's final softmax.
        return self.is_onnx and sum(node.op_type in TRANSFORMER_OPERATORS for node in self.network.graph.node) > 1

    @property
    def input(self) -> ModelInput:
        if self.is_onnx:
            shape = [dimension.dim_value for dimension in self.network.graph.input[0].type.tensor_type.shape.dim]
        else:
            shape = list(self.network.input_shape)
        if len(shape) != 4 or shape[3] != 3 or not all(shape[1:]):
            raise WastebenchError(
                f"An exported network must have the input shape (1, height, width, 3), not {tuple(shape)}."
            )
        return ModelInput((shape[1], shape[2]), self.resizing)


def list_inputs(backbones: Sequence[BackboneNetwork]) -> list[ModelInput]:
    """Return the distinct inputs of `backbones`. Those with the same size and resizing share one."""
    return list(dict.fromkeys(backbone.input for backbone in backbones))


def build_outputs(head: Head, outputs: Sequence[Value], request: ExportRequest) -> dict[str, Value]:
    """Build `probabilities` of shape (1, classes) and, given references and embeddings, `distance` of shape (1,)."""
    probabilities, *features = head(outputs)
    graph, references = probabilities.graph, request.references
    if request.class_order is not None:
        probabilities = graph.Gather(probabilities, np.array(request.class_order, np.int64), axis=1)
    if references is None or not features:
        return {"probabilities": probabilities}
    flat = graph.Flatten(features[0])
    normalized = flat / graph.Max(graph.Sqrt(graph.ReduceSum(flat * flat, [1])), 1e-12)
    scales = np.abs(references).max(axis=1).clip(1e-12) / 127
    quantized = graph.constant(np.rint(references / scales[:, None]).astype(np.int8))
    if request.format == "litert":
        # The converter folds a constant's Cast to float32. It can't fold indices that depend on the image, here by 0.
        zero = graph.Cast(graph.Greater(graph.ReduceMax(normalized, keepdims=0), 2.0), to=onnx.TensorProto.INT64)
        quantized = graph.Gather(quantized, zero + np.arange(len(references)))
    similarities = graph.Gemm(normalized, graph.Cast(quantized, to=onnx.TensorProto.FLOAT), transB=1) * scales
    return {"probabilities": probabilities, "distance": graph.Sub(1.0, graph.ReduceMax(similarities, [1], keepdims=0))}
