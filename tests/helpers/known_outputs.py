"""Fixed images, a small backbone and a stub run, on which built-in models give repeatable outputs."""

from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
from PIL import Image, ImageColor

import wastebench
from tests.helpers import create_cache, encode_image, make_noise_image
from wastebench import CodeVersion, Images, LabelledImages, TrainingImages
from wastebench.plugin_api.plugin_manager import get_plugin_manager
from wastebench_plugins.heads import settings


def read_image(name):
    index = int(name, 16)
    noise, tint = (
        np.float32(make_noise_image(index)),
        np.float32(ImageColor.getrgb(("red", "green", "blue")[index % 3])),
    )
    # Not `Image.blend`, whose rounding differs between releases.
    return encode_image(Image.fromarray((noise + 0.06 * (tint - noise)).astype(np.uint8)))


def make_image_ids(start, stop):
    return [f"{index:064x}" for index in range(start, stop)]


TEST_IMAGES = Images(read_image, make_image_ids(60, 64))


def predict_by_colour(images):
    weights = np.exp(images.arrays(8).mean(axis=(1, 2)) / 8)
    return weights / weights.sum(axis=1, keepdims=True)


@dataclass
class StubRun:
    cache: object
    checkpoints: Path
    predict_teacher: object = predict_by_colour
    unlabeled = Images(read_image, make_image_ids(46, 58))
    class_names = ("a", "b_b", "c")
    class_descriptions = {"a": ["one", "two"]}  # noqa: RUF012
    epochs = ()
    shots = None

    def log_epoch(self, epoch, **metrics): ...

    def note(self, message): ...

    def train_entry(self, parameter_name):
        return SimpleNamespace(predict_proba=self.predict_teacher, checkpoint=None)


def build_small_network(weights, size):
    import keras

    return keras.layers.Conv2D(6, 8, 8, "valid", activation="relu", kernel_initializer=keras.initializers.HeNormal(0))


def embed_prompts(weights, prompts):
    return np.array([np.random.default_rng(list(prompt.encode())).normal(0, 3, 6) for prompt in prompts])


SMALL_BACKBONE = wastebench.BackboneSpec(
    name="small", size=16, keras=build_small_network, text=embed_prompts, code=CodeVersion({})
)


def fit_and_predict(directory, *models, **params):
    """Returns the centred probabilities of `models` on TEST_IMAGES, by name. A head uses SMALL_BACKBONE."""
    outputs = {}
    for name in models:
        is_head = bool(get_plugin_manager().get_provider(wastebench.HeadSpec, name))
        spec = get_plugin_manager().find_spec(wastebench.HeadSpec if is_head else wastebench.ModelSpec, name)
        with mock.patch.object(settings, "find_backbone", return_value=SMALL_BACKBONE):
            model = spec.cls(seed=1, **({"backbone": "small"} if is_head else spec.preset) | params)
        (checkpoints := directory / f"{name} {params}").mkdir()
        train = TrainingImages(read_image, make_image_ids(0, 32), np.arange(32) % 3, seed=1)
        model.fit(
            train,
            LabelledImages(read_image, make_image_ids(33, 45), np.arange(12) % 3),
            StubRun(create_cache(directory), checkpoints),
        )
        # Centred, so that the relative tolerance stays strict for a nearly uniform prediction.
        outputs[name] = model.predict_proba(TEST_IMAGES) - 1 / 3
    return outputs
