"""Stores a network's weights in about one byte each."""

from typing import Any

import numpy as np

MAX_LEVEL = 127


def quantize_weights(network: Any) -> dict[str, np.ndarray]:
    """Returns convolution kernels as int8 with a scale per output channel, and all other values as fp32.

    Each kind is one array, since an archive spends about 250 bytes per array.
    """
    levels, floats = [], []
    for weight in network.get_weights():
        if _is_quantized(weight.shape):
            scales = np.maximum(np.abs(weight).max(axis=(0, 1, 2)) / MAX_LEVEL, np.finfo(np.float32).tiny)
            levels.append(np.rint(weight / scales).astype(np.int8).ravel())
            floats.append(scales)
        else:
            floats.append(weight.ravel())
    return {"levels": np.concatenate(levels), "floats": np.concatenate(floats, dtype=np.float32)}


def restore_weights(network: Any, levels: np.ndarray, floats: np.ndarray) -> None:
    for weight in network.weights:
        shape = tuple(weight.shape)
        if _is_quantized(shape):
            values, levels = np.split(levels, [np.prod(shape)])
            scales, floats = np.split(floats, [shape[-1]])
            weight.assign(values.reshape(shape) * scales)
        else:
            values, floats = np.split(floats, [np.prod(shape)])
            weight.assign(values.reshape(shape))


def _is_quantized(shape: tuple[int, ...]) -> bool:
    return len(shape) == 4 and shape[-1] > 1  # depthwise kernels are small, and sensitive to rounding
