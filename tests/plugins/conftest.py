"""Small backbones in place of the pretrained ones, and a dataset for them."""

from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from tests.helpers import write_class_directories
from wastebench.plugin_api.plugin_manager import get_plugin_manager
from wastebench_plugins.backbones.builtin import BACKBONES


@pytest.fixture
def stub_backbones(monkeypatch):
    """Replaces every built-in backbone with one convolution, since a real one takes up to 30 s to convert."""
    import keras

    def build_network(weights, size):
        return keras.Sequential([keras.layers.Conv2D(24, 4, 16, kernel_initializer=keras.initializers.HeNormal(0))])

    def embed_prompts(weights, prompts):
        return [np.random.default_rng(list(prompt.encode())).normal(size=24) for prompt in prompts]

    for name, backbone in BACKBONES.items():
        tiny = replace(backbone, checkpoint=None, onnx=None, keras=build_network, text=backbone.text and embed_prompts)
        monkeypatch.setitem(BACKBONES, name, replace(tiny, pooling=tiny.pooling.replace("own", "mean")))
    get_plugin_manager.cache_clear()
    yield
    get_plugin_manager.cache_clear()


@pytest.fixture
def tinted_dataset(tmp_path, install_plugin, mlflow_store):
    """Installs `small_backbones`, and returns three classes: O is red, R is green and blue_ish is blue."""

    install_plugin("small_backbones")
    tints = {"O": "red", "R": "lime", "blue_ish": "blue"}
    for file in write_class_directories(tmp_path / "tinted", dict.fromkeys(tints, 12)):
        with Image.open(file) as image:
            Image.blend(image, Image.new("RGB", image.size, tints[file.parent.name]), 0.4).save(file)
    return tmp_path / "tinted"
