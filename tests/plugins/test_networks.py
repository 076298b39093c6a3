"""The networks that are trained end to end."""

import numpy as np
import pytest
from PIL import Image

import wastebench
from tests.helpers import (
    create_cache,
    encode_image,
    make_noise_image,
)
from tests.helpers.builtin_models import create_job
from wastebench.execution.job import train_model
from wastebench.execution.run_context import RunContext
from wastebench_plugins.networks.scratch import AlexNet, SimpleCnn, SmallCnn


def test_alexnet_has_the_papers_parameter_counts():
    assert [layer.count_params() for layer in AlexNet(seed=0).build(7).layers if layer.weights] == [
        34_944, 460_992, 497_952, 746_784, 497_856, 38_539_264, 16_781_312, 28_679,
    ]  # fmt: skip


def test_simple_cnn_has_the_papers_parameter_count():
    assert SimpleCnn(seed=0).build(6).count_params() == pytest.approx(855_000, rel=0.005)


@pytest.mark.parametrize(("width", "height", "megabytes"), [(80, 45, 1.08), (225, 264, 2.35)])
def test_small_cnn_has_the_papers_file_size(width, height, megabytes, tmp_path):
    model = SmallCnn(seed=0, width=width, height=height)
    model.network = model.build(2)
    model.network.compile("adadelta")
    model.network.optimizer.build(model.network.trainable_variables)  # as after training
    model.save(tmp_path)
    assert (tmp_path / "network.keras").stat().st_size / 1e6 == pytest.approx(megabytes, rel=0.03)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("network", "params"),
    [
        (AlexNet, {"size": 64, "epochs": 6}),
        (SimpleCnn, {"size": 16, "epochs": 10}),
        (SmallCnn, {"width": 32, "height": 32, "epochs": 100}),
    ],
)
def test_a_network_from_scratch_learns_a_few_dozen_images(network, params, tmp_path):
    labels, tints = np.arange(32) % 4, [Image.new("RGB", (96, 72), tint) for tint in ("red", "green", "blue", "white")]
    files = [
        encode_image(Image.blend(make_noise_image(index), tints[label], 0.3)) for index, label in enumerate(labels)
    ]
    images = wastebench.TrainingImages(lambda key: files[int(key)], list(map(str, range(32))), labels, 0)
    run = RunContext("abcd", tmp_path, create_cache(tmp_path / "cache"))
    network(seed=0, batch_size=16, **params).fit(images, images, run)
    assert run.epochs[-1][1]["loss"] < np.log(4) / 2


@pytest.mark.slow
@pytest.mark.network
def test_the_tiny_model_is_under_the_papers_size(stub_backbones, tmp_path):
    model, _ = train_model(create_job("tiny-mobilenet"), tmp_path / "run", create_cache(tmp_path / "cache"))
    (tmp_path / "saved").mkdir()
    model.save(tmp_path / "saved")
    assert 0.5e6 < sum(file.stat().st_size for file in (tmp_path / "saved").iterdir()) < 1.08e6
