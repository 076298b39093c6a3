"""Every head's ONNX graph matches its scikit-learn or Keras reference."""

import json
import shutil

import numpy as np
import onnx
import pytest
from sklearn.datasets import make_classification
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import Normalizer, StandardScaler
from sklearn.svm import SVC

import wastebench
from tests.helpers import REPOSITORY_ROOT
from wastebench.plugin_api.plugin_manager import get_plugin_manager
from wastebench_plugins.graphs.head import Head
from wastebench_plugins.heads import classical, neural, text


@pytest.fixture(params=[2, 5], ids=["2 classes", "5 classes"])
def data(request):
    x, y = make_classification(500, 24, n_informative=12, n_classes=request.param, scale=None, random_state=0)
    x[:, 0] = 3  # a constant feature
    return x[:300].astype(np.float32), y[:300], x[300:].astype(np.float32), y[300:]


def make_scaled_pipeline(estimator):
    return make_pipeline(StandardScaler(), estimator)


HEADS = {
    "lr": (
        classical.Logistic,
        lambda x, y: classical.fit_logistic(x, y, 1),
        make_scaled_pipeline(LogisticRegression()),
    ),
    "nb": (classical.NaiveBayes, classical.fit_naive_bayes, GaussianNB()),
    "knn": (
        classical.Neighbours,
        lambda x, y: classical.fit_neighbours(x, y, 5),
        make_scaled_pipeline(KNeighborsClassifier()),
    ),
    "rf": (
        classical.Forest,
        lambda x, y: classical.fit_forest(x, y, 20, 7),
        RandomForestClassifier(20, random_state=7),
    ),
}


def build_head(cls, weights, shape=(None,)):
    head = Head.from_weights(cls.build_graph, weights, shape)
    onnx.checker.check_model(head.graph, full_check=True)
    return head


@pytest.mark.parametrize("name", HEADS)
def test_a_heads_graph_predicts_as_scikit_learn_does(name, data):
    x, y, x_test, _ = data
    x_test[::2, 0] = 3.5  # the feature that was constant in training now varies
    cls, fit, reference = HEADS[name]
    assert build_head(cls, fit(x.copy(), y))(x_test) == pytest.approx(
        reference.fit(x, y).predict_proba(x_test), abs=5e-3
    )


@pytest.mark.parametrize(
    ("cls", "fit"), [(classical.Logistic, classical.fit_logistic), (classical.Svm, classical.fit_svm)]
)
def test_class_balancing_raises_the_recall_of_a_rare_class(cls, fit):
    x, y = make_classification(2000, 8, weights=[0.93], class_sep=0.3, flip_y=0, random_state=0)
    x, rare = x.astype(np.float32), 1000 + np.flatnonzero(y[1000:])
    plain, balanced = (
        build_head(cls, fit(x[:1000].copy(), y[:1000], 0.3, flag) | {"sharpness": np.asarray(1.0)})(x[rare]).argmax(
            axis=1
        )
        for flag in (False, True)
    )
    assert balanced.mean() > plain.mean() + 0.1


def test_a_forest_splits_neighbouring_floats_as_scikit_learn_does():
    low = np.nextafter(np.float32(1000), np.float32(2000))
    x, y = np.array([[low], [np.nextafter(low, np.float32(2000))]] * 10), np.array([0, 1] * 10)
    assert build_head(classical.Forest, classical.fit_forest(x, y, 3, 0))(x).argmax(axis=1).tolist() == y.tolist()


@pytest.mark.parametrize("max_samples", [0, 1000], ids=["libsvm's kernel", "precomputed"])
def test_the_svm_agrees_with_the_vote_wherever_a_class_wins_all_its_pairs(max_samples, data, monkeypatch):
    monkeypatch.setattr(classical, "MAX_PRECOMPUTED_SAMPLES", max_samples)
    x, y, x_test, labels = data
    weights = classical.calibrate_svm(classical.fit_svm(x.copy(), y, 3), x_test, labels)
    has_winner = Head.from_weights(classical.compute_svm_scores, weights)(x_test).max(axis=1) > 0.01
    vote = make_scaled_pipeline(SVC(C=3)).fit(x, y).predict(x_test)
    assert has_winner.mean() > 0.85
    assert np.array_equal(build_head(classical.Svm, weights)(x_test).argmax(axis=1)[has_winner], vote[has_winner])


def test_a_dense_head_predicts_as_keras_does():
    from wastebench_plugins.training.perceptron import build_dense_head, get_dense_weights

    rng = np.random.default_rng(0)
    head = build_dense_head(10, (8, 6), batch_norm=True, classes=3)
    head.set_weights([rng.normal(size=w.shape) if w.ndim == 2 else rng.random(w.shape) for w in head.get_weights()])
    x = rng.normal(size=(20, 10)).astype(np.float32)
    assert build_head(neural.Neural, get_dense_weights(head))(x) == pytest.approx(np.asarray(head(x)), abs=1e-4)


def test_the_attention_head_predicts_as_keras_does():
    rng = np.random.default_rng(0)
    patches = rng.normal(2, 3, (40, 9, 6)).astype(np.float16)
    head = neural.build_attention_head(patches, hidden=5, queries=2, dropout=0.5, classes=3)
    head.set_weights([rng.normal(size=weight.shape) for weight in head.get_weights()])
    actual = build_head(neural.Attention, neural.get_attention_weights(head), (None, None))(patches)
    assert actual == pytest.approx(np.asarray(head(patches)), abs=1e-4)


def test_the_guided_head_interpolates_between_its_prior_and_logistic_regression(data):
    x, y, x_test, _ = data
    classes, normalise = y.max() + 1, Normalizer().transform
    prior_kernel = np.random.default_rng(0).normal(size=(x.shape[1], classes)).astype(np.float32)
    assert text.fit_guided(x, y, prior_kernel, 1e-6)["kernel0"] == pytest.approx(prior_kernel, abs=1e-3)
    # With two classes scikit-learn fits one row, not two, which halves the penalty.
    reference = (
        LogisticRegression(alpha=0.5 if classes == 2 else 1, tol=1e-7)
        .fit(normalise(x), y)
        .predict_proba(normalise(x_test))
    )
    assert build_head(text.Guided, text.fit_guided(x, y, 0 * prior_kernel, 1))(x_test) == pytest.approx(
        reference, abs=2e-3
    )


@pytest.mark.parametrize("head", ["svm", "lr", "nb", "knn", "rf", "nn", "attention"])
def test_a_model_saved_in_format_1_predicts_as_it_did(head, tmp_path):
    """The archive holds each kind of head over a small random backbone. Never regenerate it."""
    shutil.unpack_archive(REPOSITORY_ROOT / "tests/data/format-1-heads.tar.xz", tmp_path)
    images = wastebench.Images(lambda name: (tmp_path / f"images/{name}.png").read_bytes(), "0123")
    actual = get_plugin_manager().find_loader_spec(f"vgg19-{head}").cls.load(tmp_path / head).predict_proba(images)
    assert actual == pytest.approx(np.array(json.loads((tmp_path / "expected.json").read_text())[head]), abs=1e-4)


@pytest.mark.parametrize(
    ("cls", "fit"), [(classical.Logistic, classical.fit_logistic), (classical.Neighbours, classical.fit_neighbours)]
)
def test_a_nearly_constant_feature_does_not_dominate_a_few_shot_head(cls, fit):
    train, test = np.float32([[0, 0], [1, 0.001]]), np.float32([[0, 0.1], [1, -0.1]])
    for is_few_shot, expected in ((False, [1, 0]), (True, [0, 1])):
        head = build_head(cls, fit(train.copy(), np.arange(2), 1, is_few_shot=is_few_shot))
        assert head(test).argmax(axis=1).tolist() == expected
