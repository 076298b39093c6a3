"""Converts a backbone to the ONNX graph that is saved: from one image's pixels in [0, 255] to its features."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from wastebench import BackboneSpec

from ..graphs.builder import Graph, Value, count_parameters, save_graph
from .checkpoints import resolve_spec
from .storage import GRAPH_FILE, BackboneMetadata
from .stream_check import write_reference
from .tensor_operations import pool_outputs


def convert_backbone(
    backbone: BackboneSpec, weights: Path | None, size: int | None, pooled: bool, directory: Path
) -> None:
    """Writes `backbone` to `directory`, from the first of its ONNX, Keras and torch implementations."""
    backbone = resolve_spec(backbone, weights, size)
    if backbone.onnx:
        onnx_network = backbone.onnx(weights, backbone.size)
        model = _add_preprocessing_and_pooling(backbone, onnx_network, pooled)
        _save_backbone(backbone, model, count_parameters(onnx_network), directory)
    elif backbone.keras:
        from .keras.adapter import build_network

        save_keras_backbone(backbone, build_network(backbone, weights, backbone.size, pooled), directory)
    else:
        from .torch.adapter import TorchBackbone

        network = TorchBackbone(backbone, weights, pooled)
        _save_backbone(backbone, network.to_onnx(), network.parameter_count, directory)
        network.verify_conversion(directory)


def save_keras_backbone(backbone: BackboneSpec, network: Any, directory: Path) -> None:
    import keras

    if keras.backend.backend() == "tensorflow":
        model = _convert_keras_network(network)
    else:  # tf2onnx traces TensorFlow operations, and a process can't change its backend
        import loky

        with loky.ProcessPoolExecutor(1, env={"KERAS_BACKEND": "tensorflow", "CUDA_VISIBLE_DEVICES": "-1"}) as pool:
            model = pool.submit(_convert_keras_network, network).result()
    _save_backbone(replace(backbone, size=network.input_shape[1]), model, network.count_params(), directory)


def _convert_keras_network(network: Any) -> onnx.ModelProto:
    from ..graphs.keras_conversion import from_keras

    return from_keras(network)


def _save_backbone(backbone: BackboneSpec, model: onnx.ModelProto, parameter_count: int, directory: Path) -> None:
    write_graph(model, directory)
    BackboneMetadata(backbone.size, backbone.resizing, parameter_count).write(directory)


def write_graph(model: onnx.ModelProto, directory: Path) -> None:
    save_graph(model, directory / GRAPH_FILE)
    write_reference(directory)


def _add_preprocessing_and_pooling(backbone: BackboneSpec, network: onnx.ModelProto, pooled: bool) -> onnx.ModelProto:
    graph, normalisation = Graph(), backbone.normalisation
    x = graph.input("pixels", (1, backbone.size, backbone.size, 3))
    if normalisation.blue_first:
        x = graph.Gather(x, [2, 1, 0], axis=3)
    # Normalised before the transpose to NCHW: otherwise OpenVINO transposes the data there and back.
    x = (x - np.multiply(normalisation.mean, 255.0)) * (1 / np.multiply(normalisation.std, 255.0))
    outputs = graph.inline(network, graph.Transpose(x, perm=[0, 3, 1, 2]))

    def flatten(maps: Value) -> Value:
        return graph.Transpose(graph.Reshape(maps, [0, 0, -1]), perm=[0, 2, 1])

    ranks = [len(output.type.tensor_type.shape.dim) for output in network.graph.output]
    features = pool_outputs(backbone, list(zip(outputs, ranks, strict=True)), pooled, flatten, graph)
    return graph.finish({"features": (features, (1, None) if pooled else (1, None, None))})
