"""Runs a Keras backbone on TensorFlow's GPU."""

from collections.abc import Callable

import keras
import numpy as np
import tensorflow as tf

from ..gpu_runtime import Network


def load_network(build_network: Callable[[], keras.Model], is_fp16: bool) -> Network:
    previous_policy = keras.config.dtype_policy()
    keras.config.set_dtype_policy("mixed_float16" if is_fp16 else "float32")
    try:
        network = build_network()
    finally:
        keras.config.set_dtype_policy(previous_policy)

    def compute_features(pixels: tf.Tensor) -> tf.Tensor:
        return tf.cast(network(tf.cast(pixels, tf.float32), training=False), tf.float32)

    compiled = tf.function(compute_features, jit_compile=True, autograph=False)

    def extract_features(pixels: np.ndarray) -> np.ndarray:
        try:
            return compiled(pixels).numpy()
        except tf.errors.ResourceExhaustedError as error:
            raise MemoryError from error

    return extract_features
