"""Quantizes a backbone network for ONNX Runtime, after training."""

import logging
from collections.abc import Iterable
from math import prod
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from onnxruntime import quantization

from ..graphs.builder import convert_opset
from ..graphs.folding import write_folded_graph
from .parts import FP32_WEIGHT_FRACTION

MIN_WEIGHT_COUNT = 1024  # a smaller tensor stays in fp32
BLOCK_SIZE = 128  # consecutive inputs of a dense layer that share a scale
RUNTIME_DOMAIN = "com.microsoft"
WEIGHTS_SUFFIX = "/8-bit-weights"  # of the name of each tensor that `_quantize_weights` adds
ACTIVATIONS = ("Relu", "Clip")


def quantize_network(network: onnx.ModelProto, pixels: np.ndarray | None) -> onnx.ModelProto:
    """Return `network` with 8-bit weights. Given calibration `pixels`, its convolutions get 8-bit activations too."""
    with TemporaryDirectory() as directory:
        file = Path(directory) / "network.onnx"
        _fold_constants(convert_opset(network), file)
        network = onnx.load(file)
        if pixels is not None and (node_names := _list_convolutional_nodes(network)):
            _quantize_activations(file, node_names, network.graph.input[0].name, pixels)
            network = onnx.load(file)
    _quantize_weights(network)
    return network


def _fold_constants(network: onnx.ModelProto, file: Path) -> None:
    """Write `network` to `file` with batch normalization folded into the convolutions."""
    for index, node in enumerate(network.graph.node):
        node.name = f"node_{index}"  # names are optional, and the quantizer selects nodes by them
    write_folded_graph(network.SerializeToString(), file)


def _list_convolutional_nodes(network: onnx.ModelProto) -> list[str]:
    """Return the nodes from after the first layers to the last convolution's activation."""
    sizes, nodes = {tensor.name: prod(tensor.dims) for tensor in network.graph.initializer}, list(network.graph.node)
    weight_counts = np.cumsum([sizes.get(node.input[1], 0) if node.op_type == "Conv" else 0 for node in nodes])
    if not weight_counts[-1]:
        return []
    first, last = np.searchsorted(weight_counts, [FP32_WEIGHT_FRACTION * weight_counts[-1], weight_counts[-1]])
    activations = [node for node in nodes if node.op_type in ACTIVATIONS and node.input[0] in nodes[last].output]
    return [node.name for node in (*nodes[first : last + 1], *activations)]


class _CalibrationReader(quantization.CalibrationDataReader):
    def __init__(self, feeds: Iterable[dict[str, np.ndarray]]) -> None:
        self._feeds = iter(feeds)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self._feeds, None)


def _quantize_activations(file: Path, node_names: list[str], input_name: str, pixels: np.ndarray) -> None:
    logging.disable(logging.WARNING)  # the quantizer logs advice through the root logger
    try:
        quantization.quantize_static(
            file,
            file,
            _CalibrationReader({input_name: image[None].astype(np.float32)} for image in pixels),
            per_channel=True,
            reduce_range=True,  # 7-bit weights: with 8, sums of products saturate on x86 CPUs without VNNI
            activation_type=quantization.QuantType.QUInt8,
            nodes_to_quantize=node_names,
        )
    finally:
        logging.disable(logging.NOTSET)


def _quantize_weights(network: onnx.ModelProto) -> None:
    """Replace the remaining float32 weights of convolutions and dense layers, in place."""
    graph, nodes = network.graph, []
    tensors = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        tensor = tensors.get(node.input[1]) if node.op_type in ("Conv", "Gemm", "MatMul") else None
        if tensor is None or tensor.data_type != TensorProto.FLOAT or prod(tensor.dims) < MIN_WEIGHT_COUNT:
            nodes.append(node)
            continue
        replace_node = _quantize_dense_layer if node.op_type == "MatMul" and len(tensor.dims) == 2 else _quantize_kernel
        names = node.output[0] + WEIGHTS_SUFFIX, f"{node.output[0]}/scales"
        new_nodes, arrays = replace_node(node, numpy_helper.to_array(tensor), *names)
        nodes += new_nodes
        graph.initializer.extend(map(numpy_helper.from_array, arrays, names, strict=True))
    del graph.node[:]
    graph.node.extend(nodes)
    domains = {"", *(node.domain for node in nodes)}
    opsets = {RUNTIME_DOMAIN: 1} | {opset.domain: opset.version for opset in network.opset_import}
    del network.opset_import[:]
    network.opset_import.extend(helper.make_opsetid(domain, opsets[domain]) for domain in sorted(domains))


type _Replacement = tuple[list[onnx.NodeProto], tuple[np.ndarray, np.ndarray]]  # nodes, and their weights and scales


def _round_to_int8(weights: np.ndarray, axes: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    scales = np.abs(weights).max(axis=axes, keepdims=True).clip(1e-12) / np.float32(127)
    return np.rint(weights / scales).astype(np.int8), scales


def _quantize_kernel(node: onnx.NodeProto, kernel: np.ndarray, weights_name: str, scales_name: str) -> _Replacement:
    """The runtime folds Cast and Mul on loading, so the node runs as fast as in fp32. It keeps DequantizeLinear."""
    cast = helper.make_node("Cast", [weights_name], [f"{weights_name}/float"], to=TensorProto.FLOAT)
    multiply = helper.make_node("Mul", [cast.output[0], scales_name], [f"{weights_name}/scaled"])
    node.input[1] = multiply.output[0]
    return [cast, multiply, node], _round_to_int8(kernel, tuple(range(1, kernel.ndim)))


def _quantize_dense_layer(
    node: onnx.NodeProto, kernel: np.ndarray, weights_name: str, scales_name: str
) -> _Replacement:
    """MatMulNBits quantizes each block of activations at run time, so a transformer's outliers affect only theirs."""
    input_count, output_count = kernel.shape
    blocks = np.pad(kernel.T, [(0, 0), (0, -input_count % BLOCK_SIZE)]).reshape(output_count, -1, BLOCK_SIZE)
    weights, scales = _round_to_int8(blocks, (2,))
    attributes = {"K": input_count, "N": output_count, "bits": 8, "block_size": BLOCK_SIZE, "accuracy_level": 4}
    inputs = [node.input[0], weights_name, scales_name]
    replacement = helper.make_node("MatMulNBits", inputs, node.output, node.name, domain=RUNTIME_DOMAIN, **attributes)
    return [replacement], (weights.view(np.uint8) ^ 128, scales[..., 0])  # its default zero point is 128
