"""Quantises a converted backbone to int8. That changes the features, so the result counts as a different model."""

import io
import logging
from contextlib import redirect_stdout
from math import prod
from pathlib import Path

import nncf
import numpy as np
import onnx

from wastebench import Images, WastebenchError

from ..graphs.folding import write_folded_graph
from .conversion import write_graph
from .storage import GRAPH_FILE, WEIGHTS_FILE, BackboneMetadata

# The first convolutions stay in fp32: on ResNet50, 8% slower, with 75% less squared error in the features.
FLOAT_CONVOLUTION_COUNT = 5

nncf.set_log_level(logging.ERROR)


def quantise_weights(source: Path, target: Path) -> None:
    """Writes a graph with int8 weights to `target` if dense layers hold most weights, and otherwise nothing.

    A static scale can't cover a transformer's activation outliers: SigLIP 2 lost ten points of accuracy.
    OpenVINO instead quantises the activations dynamically, per token.
    """
    network = _fold_constants(source, target / GRAPH_FILE)
    sizes = {tensor.name: prod(tensor.dims) for tensor in network.graph.initializer}
    weighted_nodes = [node for node in network.graph.node if node.op_type in ("MatMul", "Gemm", "Conv")]
    dense_nodes = [node for node in weighted_nodes if node.op_type != "Conv" and node.input[1] in sizes]
    if sum(sizes[node.input[1]] for node in dense_nodes) > sum(sizes.values()) / 2:
        ignored = nncf.Scope(list({node.name for node in weighted_nodes} - {node.name for node in dense_nodes}))
        with redirect_stdout(io.StringIO()):  # its progress bars are drawn even where there is no terminal
            quantised = nncf.compress_weights(network, mode=nncf.CompressWeightsMode.INT8_ASYM, ignored_scope=ignored)
        write_graph(quantised, target)
        BackboneMetadata.read(source).write(target)


def quantise_static(source: Path, target: Path, calibration: Images) -> None:
    """Writes a graph with int8 weights and activations to `target`."""
    if not len(calibration):
        raise WastebenchError("precision=int8 needs training images for calibration. Use precision=fp32.")
    network, metadata = _fold_constants(source, target / GRAPH_FILE), BackboneMetadata.read(source)
    assert metadata.size
    pixels = calibration.resized(metadata.resizing).arrays(metadata.size)
    examples = nncf.Dataset(pixels, lambda image: {"pixels": image[None].astype(np.float32)})
    convolutions = [node.name for node in network.graph.node if node.op_type == "Conv" and not _is_depthwise(node)]
    ignored = nncf.Scope(convolutions[:FLOAT_CONVOLUTION_COUNT])
    with redirect_stdout(io.StringIO()):
        quantised = nncf.quantize(network, examples, subset_size=len(pixels), ignored_scope=ignored)
    write_graph(quantised, target)
    metadata.write(target)


def _fold_constants(source: Path, temporary_file: Path) -> onnx.ModelProto:
    """Folds batch normalisation and constant expressions, since NNCF fails on a weight that is an expression."""
    if (source / WEIGHTS_FILE).exists():
        raise WastebenchError("precision=int8 supports backbones of up to 2 GB. Try --param precision=bf16.")
    write_folded_graph(source / GRAPH_FILE, temporary_file)
    network = onnx.load(temporary_file)
    temporary_file.unlink()
    standard_opsets = [opset for opset in network.opset_import if not opset.domain]
    del network.opset_import[:]
    network.opset_import.extend(standard_opsets)
    return network


def _is_depthwise(convolution: onnx.NodeProto) -> bool:
    return any(attribute.name == "group" and attribute.i > 1 for attribute in convolution.attribute)
