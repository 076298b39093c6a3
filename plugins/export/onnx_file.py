"""Writes `model.onnx`, which maps one image of any size to probabilities."""

from collections.abc import Sequence

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from wastebench import Exported, ExportRequest, ModelInput, Resizing, WastebenchError

from ..graphs.builder import Graph, Value, is_large, save_graph
from .onnx_quantization import WEIGHTS_SUFFIX, quantize_network
from .parts import BackboneNetwork, Head, build_outputs, list_inputs

# With these settings, Resize has Pillow's filters, and also rounds to 8 bits after each axis.
MODES = {"bilinear": "linear", "bicubic": "cubic"}
ANTIALIASED = {"antialias": 1, "cubic_coeff_a": -0.5, "exclude_outside": 1}
HEIGHT, WIDTH = 2, 3  # axes


def build_resize(image: Value, model_input: ModelInput) -> Value:
    """Add nodes that resize a uint8 `image` of (height, width, 3) to float32 (1, *model_input.size, 3)."""
    graph, resizing = image.graph, model_input.resizing
    target_size = tuple(map(resizing.scaled, model_input.size))
    shape = graph.Shape(image, end=2)
    scaled = _compute_scaled_shape(shape, target_size, resizing.fit)
    x = graph.Unsqueeze(graph.Transpose(image, perm=[2, 0, 1]), [0])
    if mode := MODES.get(resizing.interpolation):
        x = _to_float(graph.Resize(x, None, None, graph.Concat([1, 3], scaled, axis=0), mode=mode, **ANTIALIASED))
    else:
        x = _to_float(x)
        for axis in (WIDTH, HEIGHT):
            x = _resize_axis(
                x, axis, graph.Gather(shape, axis - 2), graph.Gather(scaled, axis - 2), resizing.interpolation
            )
    if resizing.fit != "squash" or target_size != model_input.size:
        x = _crop_or_pad(x, scaled, model_input.size, resizing)
    # A static shape lets the runtime optimize all later nodes.
    return graph.Reshape(graph.Transpose(x, perm=[0, 2, 3, 1]), [1, *model_input.size, 3])


def _to_float(x: Value) -> Value:
    return x.graph.Cast(x, to=TensorProto.FLOAT)


def _to_int64(x: Value) -> Value:
    """Truncate towards zero."""
    return x.graph.Cast(x, to=TensorProto.INT64)


def _compute_scaled_shape(shape: Value, target_size: tuple[int, ...], fit: str) -> Value:
    graph = shape.graph
    if fit == "squash":
        return graph.constant(target_size)
    # Compare the ratios target / shape by cross-multiplying, which is exact.
    products = graph.Gather(shape, [1, 0]) * target_size
    is_width = (graph.Less if fit == "shorter" else graph.Greater)(graph.Gather(products, 0), graph.Gather(products, 1))
    axis = _to_int64(is_width)
    stretched, input_length = shape * graph.Gather(target_size, axis), graph.Gather(shape, axis)
    quotient = stretched / input_length
    if fit == "shorter":
        return quotient
    # Round half to even: up if twice the remainder, plus 1 for an odd quotient, exceeds the divisor.
    rounds_up = graph.Greater((stretched - quotient * input_length) * 2 + (quotient - quotient / 2 * 2), input_length)
    rounded = quotient + _to_int64(rounds_up)
    return rounded + _to_int64(graph.Less(rounded, 1))


def _crop_or_pad(x: Value, shape: Value, size: tuple[int, int], resizing: Resizing) -> Value:
    """Centre `x` in an image of `size`. Negative padding crops."""
    graph, excess = x.graph, shape - size
    margin = _to_int64(half := _to_float(excess) / 2.0)
    if resizing.centring == "round":
        margin = graph.Where(graph.Greater(excess, 0), _to_int64(graph.Round(half)), margin)
    border = np.reshape(resizing.border, (1, 3, 1, 1)).astype(np.float32)
    return graph.Pad(x - border, graph.Concat([0, 0], graph.Neg(margin), [0, 0], margin - excess, axis=0)) + border


def _resize_axis(x: Value, axis: int, input_length: Value, output_length: Value, interpolation: str) -> Value:
    """Resize with a filter that Resize lacks. Coordinates are integers, since a filter's edge may fall on a pixel."""
    graph = x.graph
    centres = (graph.Range(0, output_length, 1) * 2 + 1) * input_length  # in input pixels, times 2 * output_length
    if interpolation == "nearest":
        return graph.Gather(x, centres / (output_length * 2), axis=axis)
    # Each input pixel's offset from each centre, in units of the filter's scale, is numerators / denominator.
    numerators = _to_float((graph.Range(0, input_length, 1) * 2 + 1) * output_length - graph.Unsqueeze(centres, [1]))
    denominator = graph.Max(_to_float(input_length), _to_float(output_length)) * 2.0
    offsets = numerators / denominator
    if interpolation == "box":
        weights = _to_float(graph.Greater(offsets, -0.5)) - _to_float(graph.Greater(offsets, 0.5))
    else:
        weights = _compute_windowed_sinc(graph.Abs(offsets), interpolation)
    weights /= graph.ReduceSum(weights, [1])
    x = graph.MatMul(weights, x) if axis == HEIGHT else x @ graph.Transpose(weights)
    return graph.Clip(graph.Floor(x + 0.5), 0.0, 255.0)


def _compute_windowed_sinc(offsets: Value, interpolation: str) -> Value:
    graph = offsets.graph
    angles = graph.Max(offsets, 1e-6) * np.pi
    if interpolation == "hamming":
        support, window = 1.0, graph.Cos(angles) * 0.46 + 0.54
    else:
        support, window = 3.0, graph.Sin(angles / 3.0) / (angles / 3.0)
    return graph.Where(graph.Less(offsets, support), graph.Sin(angles) / angles * window, 0.0)


def write_onnx(request: ExportRequest, backbones: Sequence[BackboneNetwork], head: Head) -> Exported:
    graph, inputs = Graph(), list_inputs(backbones)
    image = graph.input("image", ("height", "width", 3), np.uint8)
    pixels = {model_input: build_resize(image, model_input) for model_input in inputs}
    networks = [_to_onnx(backbone) for backbone in backbones]
    if request.precision != "fp32":
        networks = [
            _quantize(network, backbone, request) for network, backbone in zip(networks, backbones, strict=True)
        ]
    outputs = [
        output
        for network, backbone in zip(networks, backbones, strict=True)
        for output in graph.inline(network, pixels[backbone.input])
    ]
    shapes = {"probabilities": ("classes",), "distance": ()}
    head_outputs = build_outputs(head, outputs, request)
    model = graph.finish({name: (graph.Squeeze(value, [0]), shapes[name]) for name, value in head_outputs.items()})
    _replace_float64(model.graph)
    save_graph(model, request.file)
    if any(node.op_type == "DequantizeLinear" for node in model.graph.node):
        return Exported(inputs, "int8")
    has_8_bit_weights = any(tensor.name.endswith(WEIGHTS_SUFFIX) for tensor in model.graph.initializer)
    return Exported(inputs, "int8 weights" if has_8_bit_weights else "fp32")


def _replace_float64(graph: onnx.GraphProto) -> None:
    """Use float32 wherever a converted network or estimator has float64, which ONNX Runtime's WebGPU build lacks."""
    attributes = [attribute for node in graph.node for attribute in node.attribute]
    for attribute in attributes:
        if attribute.name in ("to", "dtype") and attribute.i == TensorProto.DOUBLE:
            attribute.i = TensorProto.FLOAT
        elif attribute.HasField("g"):
            _replace_float64(attribute.g)
    for value in (*graph.input, *graph.output, *graph.value_info):
        if value.type.tensor_type.elem_type == TensorProto.DOUBLE:
            value.type.tensor_type.elem_type = TensorProto.FLOAT
    for tensor in (*graph.initializer, *(attribute.t for attribute in attributes if attribute.name == "value")):
        if tensor.data_type == TensorProto.DOUBLE:
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float32), tensor.name))


def _quantize(network: onnx.ModelProto, backbone: BackboneNetwork, request: ExportRequest) -> onnx.ModelProto:
    if is_large(network):
        raise WastebenchError("Quantization supports networks of up to 2 GB.")
    if request.precision == "int8 weights" or backbone.is_transformer:
        return quantize_network(network, None)
    return quantize_network(network, request.calibration.resized(backbone.resizing).arrays(backbone.input.size))


def _to_onnx(backbone: BackboneNetwork) -> onnx.ModelProto:
    if backbone.is_onnx:
        return backbone.network
    from ..graphs.keras_conversion import from_keras

    return from_keras(backbone.network, ["probabilities", "features"][: len(backbone.network.outputs)])
