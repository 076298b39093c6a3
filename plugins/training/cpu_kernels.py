"""Fused TensorFlow kernels for training on a CPU, where XLA slows convolutions and Keras's operations are unfused."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras.layers import BatchNormalization, Conv2D, DepthwiseConv2D

from .cpu_workarounds import list_leaf_layers

BF16_OPTION = "auto_mixed_precision_onednn_bfloat16"


class FusedAdam(keras.optimizers.Adam):
    """Keras's Adam update, in one pass over a layer's weights instead of ten."""

    def update_step(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
        if not isinstance(gradient, tf.Tensor) or variable.dtype != tf.float32:
            return super().update_step(gradient, variable, learning_rate)
        index, step = self._get_variable_index(variable), tf.cast(self.iterations + 1, tf.float32)
        tf.raw_ops.ResourceApplyAdam(
            var=variable.handle,
            m=self._momentums[index].value.handle,
            v=self._velocities[index].value.handle,
            beta1_power=self.beta_1**step,
            beta2_power=self.beta_2**step,
            lr=learning_rate,
            beta1=self.beta_1,
            beta2=self.beta_2,
            epsilon=self.epsilon,
            grad=gradient,
        )
        return None


@contextmanager
def fuse_batch_norm(network: keras.Model) -> Iterator[None]:
    """Uses the fused kernel within the context only, so that the saved or exported `network` is plain Keras."""
    fusable = {id(layer): layer for layer in list_leaf_layers(network) if _is_fusable(layer)}.values()
    for layer in fusable:
        layer.call = partial(_call_fused, layer)
    try:
        yield
    finally:
        for layer in fusable:
            del layer.call


@contextmanager
def fold_frozen_batch_norm(network: keras.Model) -> Iterator[None]:
    """Within the context, scales each frozen convolution's kernel so that the next normalisation only adds a bias.

    That halves the time of MobileNetV2's frozen blocks. A normalised convolution must have no bias or other consumer.
    """
    frozen = [layer for layer in list_leaf_layers(network) if not layer.trainable]
    convolutions = {id(layer.output): layer for layer in frozen if isinstance(layer, Conv2D | DepthwiseConv2D)}
    originals = []
    for norm in frozen:
        if isinstance(norm, BatchNormalization) and (convolution := convolutions.get(id(norm.input))):
            (kernel,), (gamma, beta, mean, variance) = convolution.get_weights(), norm.get_weights()
            scale = gamma / np.sqrt(variance + norm.epsilon)
            convolution.set_weights([kernel * scale.reshape(-1, kernel.shape[-1])])
            norm.call = partial(_add_bias, beta - mean * scale)
            originals.append((convolution, kernel, norm))
    try:
        yield
    finally:
        for convolution, kernel, norm in originals:
            convolution.set_weights([kernel])
            del norm.call


def _add_bias(bias: np.ndarray, inputs: Any, **_: Any) -> Any:
    return tf.nn.bias_add(inputs, bias)


def _is_fusable(layer: keras.Layer) -> bool:
    return (
        type(layer) is BatchNormalization
        and layer.trainable
        and layer.scale
        and layer.center
        and not layer.renorm
        and layer.axis in (-1, 3)
        and layer.compute_dtype == "float32"
    )


def _call_fused(layer: BatchNormalization, inputs: Any, training: bool | None = None, mask: Any = None) -> Any:
    if not training or mask is not None or len(inputs.shape) != 4:
        return BatchNormalization.call(layer, inputs, training, mask)
    outputs, mean, unbiased_variance = tf.compat.v1.nn.fused_batch_norm(
        inputs, layer.gamma.value, layer.beta.value, epsilon=layer.epsilon
    )
    count = tf.cast(tf.reduce_prod(tf.shape(inputs)[:3]), tf.float32)
    variance = unbiased_variance * (count - 1) / count
    for moving, batch_statistic in ((layer.moving_mean, mean), (layer.moving_variance, variance)):
        moving.assign(moving * layer.momentum + batch_statistic * (1 - layer.momentum))
    return outputs


@contextmanager
def enable_mixed_precision() -> Iterator[None]:
    """Runs matrix multiplications and convolutions in bf16. Weights and their updates stay in fp32."""
    tf.config.optimizer.set_experimental_options({BF16_OPTION: True})
    try:
        yield
    finally:
        tf.config.optimizer.set_experimental_options({BF16_OPTION: False})
