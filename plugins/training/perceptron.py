"""Builds the papers' multilayer perceptrons, and trains any Keras head on cached features."""

from collections.abc import Iterator, Sequence

import keras
import numpy as np
from keras import layers

from wastebench import Run, gpus

from ..graphs.head import HeadWeights
from .loop import Batch, Schedule, train_network

MAX_VALIDATION_BATCH_VALUES = 2**23


def build_dense_head(feature_count: int, units: Sequence[int], batch_norm: bool, classes: int) -> keras.Sequential:
    head = keras.Sequential([keras.Input((feature_count,))])
    for unit_count in units:
        head.add(layers.Dense(unit_count))
        if batch_norm:
            head.add(layers.BatchNormalization())
        head.add(layers.ReLU())
    head.add(layers.Dense(classes, activation="softmax"))
    return head


def train_on_features(head: keras.Model, train: Batch, val: Batch, schedule: Schedule, seed: int, run: Run) -> None:
    """Trains `head` on one random augmented copy of every image per epoch.

    `train` holds the features of all augmentation passes, concatenated, and the labels of one pass.
    """
    (features, labels), (val_features, val_labels) = train, val
    features = features.reshape(-1, len(labels), *features.shape[1:])

    def get_batches(epoch: int) -> Iterator[Batch]:
        rng = np.random.default_rng([seed, epoch])
        order = rng.permutation(len(labels))
        for start in range(0, len(order), schedule.batch_size):
            indices = order[start : start + schedule.batch_size]
            yield features[rng.integers(len(features), size=len(indices)), indices], labels[indices]

    def get_validation_batches() -> Iterator[Batch]:
        batch_size = max(1, MAX_VALIDATION_BATCH_VALUES // val_features[0].size)
        for start in range(0, len(val_labels), batch_size):
            yield val_features[start : start + batch_size], val_labels[start : start + batch_size]

    # XLA fuses the optimiser's step, which is most of a head's work. It slows convolutions on a CPU.
    train_network(head, get_batches, len(labels), get_validation_batches, schedule, run, jit_compile=not gpus())


def get_dense_weights(head: keras.Sequential) -> HeadWeights:
    """Returns the kernels and biases of `head`, with batch normalisation folded into the preceding layer."""
    dense: list[tuple[np.ndarray, np.ndarray]] = []
    for layer in head.layers:
        if isinstance(layer, layers.Dense):
            dense.append(tuple(layer.get_weights()))
        elif isinstance(layer, layers.BatchNormalization):
            gamma, beta, mean, variance = layer.get_weights()
            factor = gamma / np.sqrt(variance + layer.epsilon)
            dense[-1] = (dense[-1][0] * factor, (dense[-1][1] - mean) * factor + beta)
    weights: HeadWeights = {}
    for index, (kernel, bias) in enumerate(dense):
        weights |= {f"kernel{index}": kernel, f"bias{index}": bias}
    return weights
