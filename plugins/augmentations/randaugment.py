"""RandAugment from keras-cv. That library is discontinued, so no other module imports it."""

import threading

import keras_cv
import numpy as np
import tensorflow as tf


class RandAugmenter:
    def __init__(self, operations: int, magnitude: float) -> None:
        self._layer = keras_cv.layers.RandAugment((0, 255), operations, magnitude)
        self._lock = threading.Lock()

    def __call__(self, image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        seed = int(rng.integers(2**31))
        # keras-cv uses TensorFlow's two global random generators, so both are seeded per image, under a lock.
        with self._lock:
            tf.random.set_seed(seed)
            tf.random.get_global_generator().reset_from_seed(seed)
            augmented = self._layer(image.astype(np.float32), training=True)
        return np.asarray(augmented).round().clip(0, 255).astype(np.uint8)
