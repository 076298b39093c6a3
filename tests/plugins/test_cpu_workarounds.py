"""Padding a batch of size 1 avoids oneDNN's slow path and changes no result."""

import os
import subprocess
import sys

import numpy as np
import pytest

from tests.helpers import REPOSITORY_ROOT
from tests.helpers.known_outputs import TEST_IMAGES
from wastebench_plugins.heads.transfer import ONEDNN_ENVIRONMENT
from wastebench_plugins.networks.scratch import SmallCnn
from wastebench_plugins.training import cpu_workarounds


def train_on_single_images():
    import keras
    from keras import layers

    keras.utils.set_random_seed(0)
    body = [layers.Conv2D(4, 3), layers.BatchNormalization(momentum=0.5), layers.Flatten()]
    network = keras.Sequential([keras.Input((6, 6, 3)), *body, layers.Dropout(0.5), layers.Dense(3, "softmax")])
    network.compile(keras.optimizers.SGD(0.01), "sparse_categorical_crossentropy")
    batches = [(image, np.array([2])) for image in np.random.default_rng(0).normal(size=(3, 1, 6, 6, 3))]
    steps = map(cpu_workarounds.pad_step, (network.train_on_batch, network.test_on_batch))
    losses = [step(*batch) for step in steps for batch in batches]
    prediction = cpu_workarounds.pad_prediction(network.predict_on_batch)(batches[0][0])
    return np.concatenate([np.ravel(values) for values in (losses, prediction, *network.get_weights())])


def test_padding_changes_no_loss_prediction_or_weight(monkeypatch):
    monkeypatch.setattr(cpu_workarounds, "NEEDS_PADDING", False)
    single = train_on_single_images()
    monkeypatch.setattr(cpu_workarounds, "NEEDS_PADDING", True)
    assert train_on_single_images() == pytest.approx(single, abs=1e-4)


def test_a_single_image_gets_the_same_prediction_as_in_a_batch(monkeypatch):
    monkeypatch.setattr(cpu_workarounds, "NEEDS_PADDING", True)
    model = SmallCnn(seed=0)
    model.network = model.build(3)
    single, batched = model.predict_proba(TEST_IMAGES.take([1])), model.predict_proba(TEST_IMAGES)
    np.testing.assert_allclose(single, batched[1:2], atol=1e-5, strict=True)


@pytest.mark.slow
def test_training_validation_and_prediction_avoid_onednns_reference_code(tmp_path):
    script = """
import pathlib, sys
from tests.helpers.known_outputs import fit_and_predict
fit_and_predict(pathlib.Path(sys.argv[1]), "small-cnn", epochs=1, batch_size=1)
"""
    environment = os.environ | ONEDNN_ENVIRONMENT | {"ONEDNN_VERBOSE": "1", "CUDA_VISIBLE_DEVICES": ""}
    log = subprocess.check_output(
        [sys.executable, "-c", script, tmp_path], cwd=REPOSITORY_ROOT, env=environment, text=True
    )
    if ",convolution," not in log:
        pytest.skip("this TensorFlow doesn't use oneDNN")
    assert log.count(",convolution,ref") == 0
