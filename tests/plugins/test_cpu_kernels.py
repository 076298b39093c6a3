"""The fused kernels give the same training results as Keras's operations."""

from contextlib import nullcontext

import numpy as np
import pytest

import wastebench
from tests.helpers.known_outputs import fit_and_predict
from wastebench_plugins.backbones.runtime import has_bf16
from wastebench_plugins.networks import scratch


def train_and_get_weights(optimizer, context):
    import keras
    from keras import layers

    keras.utils.set_random_seed(0)
    inner = keras.Sequential([layers.Conv2D(4, 3, use_bias=False), layers.BatchNormalization(momentum=0.5)])
    unfusable = [layers.ReLU(), layers.BatchNormalization(scale=False), layers.Flatten(), layers.BatchNormalization()]
    network = keras.Sequential([keras.Input((4, 4, 3)), inner, *unfusable, layers.Dense(3, "softmax")])
    network.compile(optimizer(0.01, epsilon=1e-3), "sparse_categorical_crossentropy")
    rng = np.random.default_rng(0)
    with context(network):
        for batch_size in (4, 4, 3, 4, 2):  # few values per channel, so that the variance's correction matters
            network.train_on_batch(rng.normal(1, 2, (batch_size, 4, 4, 3)), rng.integers(3, size=batch_size))
    assert not any("call" in vars(layer) for layer in inner.layers)
    return np.concatenate([weight.ravel() for weight in network.get_weights()])


def test_weights_and_moving_statistics_match_keras():
    import keras

    from wastebench_plugins.training.cpu_kernels import FusedAdam, fuse_batch_norm

    expected = train_and_get_weights(keras.optimizers.Adam, nullcontext)
    assert train_and_get_weights(FusedAdam, fuse_batch_norm) == pytest.approx(expected, abs=1e-4)


@pytest.mark.slow
def test_bf16_slightly_changes_its_run_and_does_not_affect_the_next(tmp_path):
    if not has_bf16():
        pytest.skip("needs a CPU with bf16")
    before, reduced, after = (
        fit_and_predict(tmp_path, "small-cnn", epochs=1, width=32, height=32, **params)["small-cnn"]
        for params in ({}, {"precision": "bf16"}, {"precision": "fp32"})
    )
    assert 0 < np.abs(reduced - before).max() < 0.02
    assert np.array_equal(after, before)


def test_bf16_is_rejected_where_it_would_be_emulated(monkeypatch):
    monkeypatch.setattr(scratch, "has_bf16", lambda: False)
    with pytest.raises(wastebench.WastebenchError, match="precision=fp32"):
        scratch.AlexNet(seed=0, precision="bf16")
