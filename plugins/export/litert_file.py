"""Writes `model.tflite`, which maps one resized uint8 image to probabilities."""

import gc
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import tensorflow as tf
from ai_edge_litert.schema_py_generated import BuiltinOperator, Model

from wastebench import Exported, ExportRequest, WastebenchError

from ..graphs.builder import Graph, is_large
from .parts import FP32_WEIGHT_FRACTION, BackboneNetwork, Head, build_outputs, list_inputs
from .translation import translate

HEAD_SCOPE = "exact_head"

warnings.filterwarnings("ignore", module="tensorflow.lite")  # users can't act on the converter's warnings


def write_litert(request: ExportRequest, backbones: Sequence[BackboneNetwork], head: Head) -> Exported:
    if any(backbone.is_onnx and is_large(backbone.network) for backbone in backbones):
        raise WastebenchError("A LiteRT file holds up to 2 GB, and this model is larger. Use --format onnx.")
    if request.precision == "int8" and any(backbone.is_transformer for backbone in backbones):
        request = replace(request, precision="int8 weights")
    try:
        with TemporaryDirectory(dir=request.file.parent) as directory:
            _write_saved_model(request, backbones, head, directory)
            gc.collect()  # TensorFlow's graphs have reference cycles that keep a copy of the weights alive
            converter = tf.lite.TFLiteConverter.from_saved_model(directory)
            converter.optimizations = [] if request.precision == "fp32" else [tf.lite.Optimize.DEFAULT]
            is_calibrated = request.precision == "int8"
            content = (
                _convert_calibrated(converter, _make_representative_dataset(request, backbones))
                if is_calibrated
                else converter.convert()
            )
    except Exception as error:  # the converter's error class is private, and has no field for the operator
        if missing_operators := sorted(set(re.findall(r"'tf\.(\w+)' op is neither", str(error)))):
            raise WastebenchError(
                f"LiteRT has no {' or '.join(missing_operators)}, which this model uses. Try --format onnx."
            ) from error
        raise
    request.file.write_bytes(content)
    return Exported(list_inputs(backbones), request.precision)


def _write_saved_model(
    request: ExportRequest, backbones: Sequence[BackboneNetwork], head: Head, directory: str
) -> None:
    """Write a TensorFlow SavedModel, whose signature gives the converter the input and output names."""
    inputs = list_inputs(backbones)
    weights = [
        variable.value for backbone in backbones if not backbone.is_onnx for variable in backbone.network.variables
    ]

    def forward(*images: Any) -> dict[str, Any]:
        pixels = {model_input: tf.cast(image, tf.float32) for model_input, image in zip(inputs, images, strict=True)}
        outputs = [
            output for backbone in backbones for output in _apply_backbone(backbone, pixels[backbone.input], weights)
        ]
        graph = Graph()
        head_inputs = [graph.input(f"input_{index}", output.shape.as_list()) for index, output in enumerate(outputs)]
        head_outputs = build_outputs(head, head_inputs, request)
        with tf.name_scope(HEAD_SCOPE):
            results = translate(
                graph.finish({name: (value, ()) for name, value in head_outputs.items()}), outputs, weights
            )
        return dict(zip(head_outputs, results, strict=True))

    names = request.input_names(len(inputs))
    signature = [
        tf.TensorSpec((1, *model_input.size, 3), tf.uint8, name)
        for name, model_input in zip(names, inputs, strict=True)
    ]
    traced, module = tf.function(forward, signature, autograph=False).get_concrete_function(), tf.Module()
    module.weights = weights
    tf.saved_model.save(module, directory, traced)


def _apply_backbone(backbone: BackboneNetwork, pixels: Any, weights: list[Any]) -> list[Any]:
    if backbone.is_onnx:
        return translate(backbone.network, [pixels], weights)
    return tf.nest.flatten(backbone.network(pixels, training=False))


def _make_representative_dataset(
    request: ExportRequest, backbones: Sequence[BackboneNetwork]
) -> Callable[[], Iterator[dict[str, np.ndarray]]]:
    arrays = [
        request.calibration.resized(model_input.resizing).arrays(model_input.size)[:, None]
        for model_input in list_inputs(backbones)
    ]
    names = request.input_names(len(arrays))
    return lambda: (dict(zip(names, images, strict=True)) for images in zip(*arrays, strict=True))


def _convert_calibrated(converter: Any, examples: Callable[[], Iterator[dict[str, np.ndarray]]]) -> bytes:
    """Quantize through the debugger, the only API that can keep selected operations in fp32."""
    converter.representative_dataset = examples
    debugger = tf.lite.experimental.QuantizationDebugger(converter=converter, debug_dataset=examples)
    fp32_tensors = _list_fp32_tensors(Model.GetRootAs(debugger.calibrated_model))
    debugger.options = tf.lite.experimental.QuantizationDebugOptions(
        denylisted_nodes=fp32_tensors, denylisted_ops=["SOFTMAX"]
    )
    return debugger.get_nondebug_quantized_model()


def _list_fp32_tensors(model: Any) -> list[str]:
    """Return the names of the first layers' outputs, the head's tensors and the model's outputs."""
    graph = model.Subgraphs(0)
    names = [graph.Tensors(index).Name().decode() for index in range(graph.TensorsLength())]
    operators = [graph.Operators(index) for index in range(graph.OperatorsLength())]
    cumulative_weights = np.cumsum(
        [
            graph.Tensors(operator.Inputs(1)).ShapeAsNumpy().prod()
            if model.OperatorCodes(operator.OpcodeIndex()).BuiltinCode() == BuiltinOperator.CONV_2D
            else 0
            for operator in operators
        ]
    )
    early_outputs = [
        operator.Outputs(0)
        for operator in operators[: np.searchsorted(cumulative_weights, FP32_WEIGHT_FRACTION * cumulative_weights[-1])]
    ]
    return [names[index] for index in (*early_outputs, *graph.OutputsAsNumpy())] + [
        name for name in names if HEAD_SCOPE in name
    ]
