"""TensorFlow implementations of ONNX operators.

Inputs are positional, attributes are keywords, and constants are NumPy arrays. `SPATIAL` operators use the NHWC layout.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from math import ceil, prod
from typing import Any

import numpy as np
import tensorflow as tf
from onnx import helper

# Abramowitz and Stegun's formula 7.1.26, whose maximum error is 1.5e-7.
ERF_RATE, ERF_TERMS = 0.3275911, (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)

Padding = list[tuple[int, int]]  # (before, after) for the height and for the width


def _approximate_erf(x: Any) -> Any:
    """LiteRT has no Erf operator."""
    t = 1 / (1 + ERF_RATE * tf.abs(x))
    return tf.sign(x) * (1 - reduce(lambda total, term: (total + term) * t, ERF_TERMS, 0.0) * tf.exp(-x * x))


def _clip(x: Any, low: Any = None, high: Any = None) -> Any:
    if (low, high) == (0, 6):
        return tf.nn.relu6(x)  # which fuses with a convolution
    x = x if low is None else tf.maximum(x, low)
    return x if high is None else tf.minimum(x, high)


def _quantize(x: Any, scale: np.ndarray, zero_point: np.ndarray | None = None, **_axis: Any) -> Any:
    """Return the quantized integers, with a float dtype."""
    zero_point = np.zeros((), np.uint8) if zero_point is None else zero_point
    limits = np.iinfo(zero_point.dtype)
    return _clip(tf.round(x / scale) + zero_point.astype(np.float32), float(limits.min), float(limits.max))


def _dequantize(x: Any, scale: np.ndarray, zero_point: np.ndarray | None = None, **_axis: Any) -> Any:
    return (x if zero_point is None else x - zero_point.astype(np.float32)) * scale


ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "Abs": tf.abs,
    "Add": tf.add,
    "Cast": lambda x, to, saturate=1: tf.cast(x, helper.tensor_dtype_to_np_dtype(to)),
    "Clip": _clip,
    "DequantizeLinear": _dequantize,
    "Div": lambda x, y: x * (1 / y) if isinstance(y, np.ndarray) and y.dtype.kind == "f" else tf.realdiv(x, y),
    "Elu": lambda x, alpha=1.0: tf.nn.relu(x) + alpha * (tf.exp(tf.minimum(x, 0.0)) - 1),
    "Equal": tf.equal,
    "Erf": _approximate_erf,
    "Exp": tf.exp,
    "Gelu": lambda x, approximate=b"none": tf.nn.gelu(x, approximate == b"tanh"),
    "Greater": tf.greater,
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: _clip(x * alpha + beta, 0.0, 1.0),
    "HardSwish": lambda x: x * tf.nn.relu6(x + 3.0) * (1 / 6),
    "Identity": lambda x: x,
    "LeakyRelu": lambda x, alpha=0.01: tf.nn.leaky_relu(x, alpha),
    "Less": tf.less,
    "Log": tf.math.log,
    "Max": lambda *values: reduce(tf.maximum, values),
    "Min": lambda *values: reduce(tf.minimum, values),
    "Mul": tf.multiply,
    "Neg": tf.negative,
    "Pow": lambda x, power: tf.pow(x, tf.cast(power, x.dtype)),
    "QuantizeLinear": _quantize,
    "Reciprocal": lambda x: 1 / x,
    "Relu": tf.nn.relu,
    "Sigmoid": tf.sigmoid,
    "Softplus": tf.nn.softplus,
    "Sqrt": tf.sqrt,
    "Sub": tf.subtract,
    "Tanh": tf.tanh,
    "Where": tf.where,
}


def _reduce_axes(function: Any, x: Any, axes: Any = None, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Any:
    if axes is None or not axes.size:
        return x if noop_with_empty_axes else function(x, keepdims=bool(keepdims))
    return function(x, axes.tolist(), keepdims=bool(keepdims))


def _reduce_sum_square(x: Any, axes: Any = None, keepdims: bool = True) -> Any:
    return tf.reduce_sum(x * x, axes, keepdims)


def _reduce_l2(x: Any, axes: Any = None, keepdims: bool = True) -> Any:
    return tf.sqrt(_reduce_sum_square(x, axes, keepdims))


def _apply_gemm(
    x: Any, y: Any, bias: Any = None, alpha: float = 1.0, beta: float = 1.0, transA: int = 0, transB: int = 0
) -> Any:
    product = tf.matmul(x, y, bool(transA), bool(transB))
    product = product if alpha == 1 else product * alpha
    return product if bias is None else product + bias * beta


def _gather(x: Any, indices: Any, axis: int = 0) -> Any:
    if isinstance(x, np.ndarray) and x.dtype == np.float32:
        # Bitcast to integers, or the converter would treat a forest's thresholds as weights and quantize them.
        return tf.bitcast(_gather(x.view(np.int32), indices, axis), tf.float32)
    # int32, since the runtime warns about int64 constants that the converter has not aligned.
    x = x.astype(np.int32) if isinstance(x, np.ndarray) and x.dtype == np.int64 else x
    return tf.gather(x, indices if tf.is_tensor(indices) else np.int32(indices % x.shape[axis]), axis=axis)


def _gather_elements(x: Any, indices: Any, axis: int = 0) -> Any:
    if axis % len(x.shape) != len(x.shape) - 1:
        raise NotImplementedError("only the last axis is supported")
    return tf.gather(x, indices, batch_dims=len(x.shape) - 1)


def _normalize_layer(
    x: Any, scale: Any, bias: Any = None, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Any:
    axes = list(range(len(x.shape)))[axis:]
    centred = x - tf.reduce_mean(x, axes, keepdims=True)
    x = centred * tf.math.rsqrt(tf.reduce_mean(centred * centred, axes, keepdims=True) + epsilon) * scale
    return x if bias is None else x + bias


def _normalize_instance(x: Any, scale: np.ndarray, bias: np.ndarray, epsilon: float = 1e-5) -> Any:
    channel_shape = (-1, *[1] * (len(x.shape) - 2))
    return _normalize_layer(x, scale.reshape(channel_shape), bias.reshape(channel_shape), 2, epsilon)


def _pad(x: Any, pads: np.ndarray, value: Any = None, axes: Any = None, mode: bytes = b"constant") -> Any:
    pairs = np.zeros((len(x.shape), 2), np.int32)
    pairs[slice(None) if axes is None else axes] = pads.reshape(2, -1).T
    return tf.pad(x, pairs, mode.decode(), 0 if value is None else value.item())


def _reshape(x: Any, shape: np.ndarray, allowzero: int = 0) -> Any:
    return tf.reshape(
        x, [length if length or allowzero else x.shape[index] for index, length in enumerate(shape.tolist())]
    )


def _slice(x: Any, starts: np.ndarray, ends: np.ndarray, axes: Any = None, steps: Any = None) -> Any:
    slices = [slice(None)] * len(x.shape)
    for index, axis in enumerate(range(len(starts)) if axes is None else axes):
        start, end, step = slice(starts[index], ends[index], None if steps is None else steps[index]).indices(
            x.shape[axis]
        )
        slices[axis] = slice(start, None if end < 0 else end, step)
    return x[tuple(slices)]


def _split(x: Any, sizes: Any = None, axis: int = 0, num_outputs: int = 1) -> list[Any]:
    if sizes is None:
        sizes = np.diff([*range(0, x.shape[axis], ceil(x.shape[axis] / num_outputs)), x.shape[axis]])
    return list(tf.split(x, sizes.tolist(), axis))


def _select_top_k(x: Any, count: np.ndarray, axis: int = -1, largest: int = 1, sorted: int = 1) -> list[Any]:
    if axis % len(x.shape) != len(x.shape) - 1:
        raise NotImplementedError("only the last axis is supported")
    values, indices = tf.math.top_k(x if largest else -x, count.item())
    return [values if largest else -values, tf.cast(indices, tf.int64)]


def _unsqueeze(x: Any, axes: np.ndarray) -> Any:
    return tf.reshape(x, np.expand_dims(np.broadcast_to(0, x.shape), tuple(axes.ravel())).shape)


OPERATORS: dict[str, Callable[..., Any]] = {
    "Concat": lambda *values, axis: tf.concat(values, axis),
    "Einsum": lambda *values, equation: tf.einsum(equation.decode(), *values),
    "Expand": lambda x, shape: tf.broadcast_to(x, np.broadcast_shapes(tuple(x.shape), tuple(shape))),
    "Flatten": lambda x, axis=1: tf.reshape(x, [prod(x.shape[:axis]), -1]),
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "Gemm": _apply_gemm,
    "InstanceNormalization": _normalize_instance,
    "LayerNormalization": _normalize_layer,
    "MatMul": tf.matmul,
    "Pad": _pad,
    "ReduceL2": partial(_reduce_axes, _reduce_l2),
    "ReduceMax": partial(_reduce_axes, tf.reduce_max),
    "ReduceMean": partial(_reduce_axes, tf.reduce_mean),
    "ReduceMin": partial(_reduce_axes, tf.reduce_min),
    "ReduceSum": partial(_reduce_axes, tf.reduce_sum),
    "ReduceSumSquare": partial(_reduce_axes, _reduce_sum_square),
    "Reshape": _reshape,
    "Slice": _slice,
    "Softmax": lambda x, axis=-1: tf.nn.softmax(x, axis),
    "Split": _split,
    "Squeeze": lambda x, axes=None: tf.squeeze(x, None if axes is None else axes.ravel().tolist()),
    "Tile": tf.tile,
    "TopK": _select_top_k,
    "Transpose": lambda x, perm=None: tf.transpose(x, perm),
    "Unsqueeze": _unsqueeze,
}


def _compute_same_padding(x: Any, kernel: Sequence[int], strides: Sequence[int]) -> Padding:
    """Return the padding of TensorFlow's SAME mode, which needs no separate Pad operation."""
    axes = zip(x.shape[1:3], kernel, strides, strict=True)
    totals = [
        max((ceil(length / stride) - 1) * stride + kernel_size - length, 0) for length, kernel_size, stride in axes
    ]
    return [(total // 2, total - total // 2) for total in totals]


def _compute_padding(
    x: Any, kernel: Sequence[int], strides: Sequence[int], pads: Sequence[int], auto_pad: bytes, ceil_mode: int = 0
) -> Padding:
    if auto_pad.startswith(b"SAME"):
        return [
            pair if auto_pad == b"SAME_UPPER" else (pair[1], pair[0])
            for pair in _compute_same_padding(x, kernel, strides)
        ]
    pairs = []
    for length, kernel_size, stride, before, after in zip(
        x.shape[1:3], kernel, strides, pads[:2], pads[2:], strict=True
    ):
        overhang = -(length + before + after - kernel_size) % stride if ceil_mode else 0
        starts_inside = after + overhang < kernel_size
        pairs.append((before, after + overhang if starts_inside else after))
    return pairs


def _apply_padding(
    x: Any, pairs: Padding, same_padding: Padding | None = None, mode: str = "CONSTANT"
) -> tuple[Any, str]:
    if pairs == same_padding:
        return x, "SAME"
    return tf.pad(x, [(0, 0), *pairs, (0, 0)], mode) if np.any(pairs) else x, "VALID"


def _convolve(
    x: Any,
    kernel: Any,
    bias: np.ndarray | None = None,
    *,
    strides: Sequence[int] = (1, 1),
    pads: Sequence[int] = (0, 0, 0, 0),
    dilations: Sequence[int] = (1, 1),
    group: int = 1,
    auto_pad: bytes = b"NOTSET",
    kernel_shape: Sequence[int] = (),
) -> Any:
    kernel_size = [(length - 1) * dilation + 1 for length, dilation in zip(kernel.shape[2:], dilations, strict=True)]
    x, padding = _apply_padding(
        x, _compute_padding(x, kernel_size, strides, pads, auto_pad), _compute_same_padding(x, kernel_size, strides)
    )
    weights = tf.transpose(kernel, (2, 3, 1, 0))
    if group == x.shape[-1] > 1:
        weights = tf.reshape(weights, [*weights.shape[:2], group, -1])
        x = tf.nn.depthwise_conv2d(x, weights, [1, *strides, 1], padding, dilations=dilations)
    else:
        x = tf.nn.conv2d(x, weights, strides, padding, dilations=dilations)
    return x if bias is None else tf.nn.bias_add(x, bias)


def _normalize_batch(
    x: Any, scale: Any, bias: Any, mean: Any, variance: Any, epsilon: float = 1e-5, **_training: Any
) -> Any:
    factor = scale / np.sqrt(variance + np.float32(epsilon))
    return x * factor + (bias - mean * factor)


def _pool(
    x: Any,
    *,
    is_max: bool,
    kernel_shape: Sequence[int],
    strides: Sequence[int] = (1, 1),
    pads: Sequence[int] = (0, 0, 0, 0),
    dilations: Sequence[int] = (1, 1),
    auto_pad: bytes = b"NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    storage_order: int = 0,
) -> Any:
    if max(dilations) > 1:
        raise NotImplementedError("dilated pooling is not supported")
    pairs, same_padding = (
        _compute_padding(x, kernel_shape, strides, pads, auto_pad, ceil_mode),
        _compute_same_padding(x, kernel_shape, strides),
    )
    if is_max:
        # Mirrored pixels are in the window anyway. A large negative constant would distort the int8 range.
        x, padding = _apply_padding(x, pairs, same_padding, "SYMMETRIC")
        return tf.nn.max_pool2d(x, kernel_shape, strides, padding)
    if not np.any(pairs) or (pairs == same_padding and not count_include_pad):
        return tf.nn.avg_pool2d(x, kernel_shape, strides, _apply_padding(x, pairs, same_padding)[1])
    counted = _compute_padding(x, kernel_shape, strides, pads, auto_pad) if count_include_pad else [(0, 0), (0, 0)]
    ones = np.pad(np.pad(np.ones(x.shape[1:3], np.float32), counted, constant_values=1), np.subtract(pairs, counted))
    counted_fractions = np.lib.stride_tricks.sliding_window_view(ones, kernel_shape)[:: strides[0], :: strides[1]].mean(
        axis=(2, 3)
    )
    return tf.nn.avg_pool2d(_apply_padding(x, pairs)[0], kernel_shape, strides, "VALID") * (
        1 / counted_fractions[None, :, :, None]
    )


SPATIAL: dict[str, Callable[..., Any]] = {
    "AveragePool": lambda x, **window: _pool(x, is_max=False, **window),
    "BatchNormalization": _normalize_batch,
    "Conv": _convolve,
    "GlobalAveragePool": lambda x: tf.reduce_mean(x, [1, 2], keepdims=True),
    "GlobalMaxPool": lambda x: tf.reduce_max(x, [1, 2], keepdims=True),
    "MaxPool": lambda x, **window: _pool(x, is_max=True, **window),
}
