"""Runs a converted backbone with JAX."""

from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .gpu_runtime import Network
from .graph_interpreter import GraphInterpreter, Primitives
from .storage import GRAPH_FILE


def _convolve(x: Any, kernel: Any, bias: Any, strides: Any, padding: Any, dilations: Any, group_count: int) -> Any:
    pairs = [(length, length) for length in padding]
    maps = lax.conv_general_dilated(x, kernel, strides, pairs, rhs_dilation=dilations, feature_group_count=group_count)
    return maps if bias is None else maps + bias[:, None, None]


def _max_pool(x: Any, kernel_shape: Any, strides: Any) -> Any:
    return lax.reduce_window(x, -np.inf, lax.max, (1, 1, *kernel_shape), (1, 1, *strides), "VALID")


def _average_pool(x: Any, kernel_shape: Any, strides: Any) -> Any:
    sums = lax.reduce_window(x.astype(np.float32), 0.0, lax.add, (1, 1, *kernel_shape), (1, 1, *strides), "VALID")
    return (sums / np.prod(kernel_shape)).astype(x.dtype)


def _normalize_layer(x: Any, scale: Any, bias: Any, epsilon: float) -> Any:
    full_precision = x.astype(np.float32)  # squares overflow in fp16
    centered = full_precision - full_precision.mean(-1, keepdims=True)
    return (centered * lax.rsqrt(full_precision.var(-1, keepdims=True) + epsilon) * scale + bias).astype(x.dtype)


PRIMITIVES = Primitives(
    numpy=jnp,
    convolve=_convolve,
    max_pool=_max_pool,
    average_pool=_average_pool,
    pad=lambda x, padding, value: jnp.pad(x, padding, constant_values=value),
    transpose=jnp.transpose,
    normalize_layer=_normalize_layer,
    gelu=jax.nn.gelu,
    softmax=jax.nn.softmax,
    relu=jax.nn.relu,
    sigmoid=jax.nn.sigmoid,
    erf=lax.erf,
)


def load_graph(directory: Path, is_fp16: bool) -> Network:
    interpreter, dtype = GraphInterpreter(directory / GRAPH_FILE, PRIMITIVES), np.float16 if is_fp16 else np.float32
    weights = interpreter.move_weights(lambda array: jax.device_put(array.astype(dtype, copy=False)))

    def compute_features(weights: Any, pixels: Any) -> Any:
        with jax.default_matmul_precision("default" if is_fp16 else "highest"):  # "default" is TF32 for fp32 inputs
            return jax.vmap(interpreter, (None, 0))(weights, pixels.astype(dtype)).astype(np.float32)

    compiled = jax.jit(compute_features)

    def extract_features(pixels: np.ndarray) -> np.ndarray:
        try:
            return np.asarray(compiled(weights, pixels))
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            if "RESOURCE_EXHAUSTED" in str(error):
                raise MemoryError from error
            raise

    return extract_features
