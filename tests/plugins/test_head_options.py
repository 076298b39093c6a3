"""Test-time augmentation, logit adjustment, and `guided` with class weights or two backbones."""

import json

import numpy as np
import pytest
from sklearn.datasets import make_classification
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import normalize

from tests.helpers import create_cache
from tests.helpers.builtin_models import create_job
from wastebench import WastebenchError
from wastebench.datasets.manifest import Manifest
from wastebench.execution.job import Job, train_model
from wastebench.images.decoding import encode_png
from wastebench.images.sequences import Images
from wastebench.runs.entry import make_entries
from wastebench_plugins.graphs.head import Head
from wastebench_plugins.heads import text

PIXELS = np.random.default_rng(0).integers(256, size=(3, 2, 2, 3), dtype=np.uint8).repeat(8, axis=1).repeat(8, axis=2)


def to_images(arrays):
    files = {str(hash(array.tobytes())): encode_png(np.ascontiguousarray(array)) for array in arrays}
    return Images(files.__getitem__, list(files))


@pytest.fixture
def train(install_plugin, tmp_path):
    """Returns a function that trains a model on imbalanced classes, and returns it with their sizes."""
    install_plugin("small_backbones")

    def train(name, **params):
        job = create_job(name, size=16, **params)
        omitted = [row for row in job.dataset.get_split("train") if row.label == job.dataset.manifest.class_names[0]][
            1:
        ]
        dataset = job.dataset.derive("imbalanced", Manifest.from_rows(set(job.dataset.manifest.rows) - set(omitted)))
        model, _ = train_model(Job(job.entry, dataset, 0), tmp_path, create_cache(tmp_path / "cache"))
        return model, np.bincount(dataset.manifest.split_labels["train"])

    return train


def test_tta_averages_the_copies_and_is_saved_but_not_exported(train, tmp_path):
    (plain, _), (model, _) = train("corner-lr", C=0.001), train("corner-lr", C=0.001, tta="dihedral")
    copies = [np.rot90(pixels, turns, (1, 2)) for pixels in (PIXELS, PIXELS[:, :, ::-1]) for turns in range(4)]
    expected = np.mean([plain.predict_proba(to_images(copy)) for copy in copies], axis=0)
    assert plain.predict_proba(to_images(PIXELS)) != pytest.approx(expected, abs=1e-4)
    assert model.predict_proba(to_images(PIXELS)) == pytest.approx(expected, abs=1e-6)

    (directory := tmp_path / "saved").mkdir()
    model.save(directory)
    loaded = type(model).load(directory)
    assert loaded.predict_proba(to_images(PIXELS)) == pytest.approx(expected, abs=1e-6)
    assert json.loads((directory / "model.json").read_text())["format"] == 3
    with pytest.raises(WastebenchError, match="tta=dihedral can't be exported"):
        loaded.export(None)


def test_logit_adjustment_divides_by_the_class_priors(train):
    plain, class_sizes = train("mean-colour-guided")
    adjusted, _ = train("mean-colour-guided", logit_adjustment=0.5)
    assert class_sizes.min() < class_sizes.max()
    expected = normalize(plain.predict_proba(to_images(PIXELS)) / np.sqrt(class_sizes), "l1")
    assert adjusted.predict_proba(to_images(PIXELS)) == pytest.approx(expected, abs=1e-6)
    with pytest.raises(WastebenchError, match="logit_adjustment must be in"):
        train("mean-colour-lr", logit_adjustment=-1)


def test_guided_takes_its_prior_from_the_backbone_with_a_text_encoder(train):
    (single, _), (pair, _) = (train(name, C=1e-9) for name in ("mean-colour-guided", "corner+mean-colour-guided"))
    assert pair.predict_proba(to_images(PIXELS)) == pytest.approx(single.predict_proba(to_images(PIXELS)), abs=1e-3)


def test_balanced_guided_on_two_backbones_matches_scikit_learn():
    x, y = make_classification(200, 12, n_informative=8, n_classes=3, weights=[0.7, 0.2], random_state=0)
    x = (x * np.repeat([100, 1], [4, 8])).astype(np.float32)
    weights = text.fit_guided(x, y, np.zeros((12, 3)), 1, balanced=True, dimensions=[4, 8])
    normalized = np.hstack([normalize(x[:, :4]), normalize(x[:, 4:])])
    expected = LogisticRegression(class_weight="balanced", tol=1e-7).fit(normalized, y).predict_proba(normalized)
    assert Head.from_weights(text.Guided.build_graph, weights)(x) == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize(("name", "value"), [("tta", "mirror"), ("logit_adjustment", 1), ("balanced", True)])
def test_an_option_enters_the_fingerprint_only_when_it_is_on(name, value):
    (off,), (on,) = (make_entries(["siglip2-guided"], ["none"], params)[0] for params in ({}, {name: value}))
    assert name not in off.components[0].fingerprint.settings
    assert on.components[0].fingerprint.settings == off.components[0].fingerprint.settings | {name: value}
