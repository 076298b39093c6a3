"""Any scikit-learn classifier as a head, through `make_probe` and the `wastebench_heads` hook."""

import json
import shutil
import sys

import numpy as np
import pytest
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.datasets import make_classification
from sklearn.ensemble import ExtraTreesClassifier
from sklearn.linear_model import LogisticRegression, Ridge, RidgeClassifier, SGDClassifier
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC, LinearSVC

import wastebench
from wastebench import WastebenchError, make_probe
from wastebench.execution.job import Job, train_model
from wastebench.ingest.resolver import resolve_dataset
from wastebench.plugin_api.plugin_manager import get_plugin_manager
from wastebench.runs.entry import make_entries
from wastebench_plugins.heads.estimator_export import convert_estimator
from wastebench_plugins.heads.estimator_head import EstimatorHead


def make_entry(model, **params):
    (entry,), _ = make_entries([model], ["none"], params)
    return entry


def get_fingerprint(model, **params):
    return make_entry(model, **params).model_component.fingerprint


def define_classifier(power):
    class Power(ClassifierMixin, BaseEstimator):
        def fit(self, features, labels):
            self.means_ = np.array([features[labels == label].mean(axis=0) for label in np.unique(labels)])
            return self

        def predict_proba(self, features):
            scores = 1 / (1e-6 + (np.abs(features[:, None] - self.means_) ** power).sum(axis=2))
            return scores / scores.sum(axis=1, keepdims=True)

    return Power


def fit_head(estimator, class_count, labels_offset=0):
    features, labels = make_classification(300, 12, n_informative=8, n_classes=class_count, random_state=0)
    features, labels = features.astype(np.float32), labels + labels_offset
    head = EstimatorHead(estimator.fit(features[:150], labels[:150]), np.unique(labels), class_count + labels_offset)
    head.calibrate(features[150:], labels[150:])
    return head, features


@pytest.mark.parametrize("class_count", [2, 5])
@pytest.mark.parametrize(
    "estimator",
    [
        RidgeClassifier(),
        LinearSVC(),
        SGDClassifier(random_state=0),
        make_pipeline(StandardScaler(), SVC()),
        make_pipeline(StandardScaler(), LogisticRegression()),
        ExtraTreesClassifier(5, random_state=0),
        KNeighborsClassifier(),
    ],
    ids=str,
)
def test_the_head_and_its_graph_match_the_estimator(estimator, class_count):
    head, features = fit_head(estimator, class_count, labels_offset=1)  # class 0 has no training image
    assert np.array_equal(head(features).argmax(axis=1), estimator.predict(features))
    differences = np.abs(convert_estimator(head, features)(features) - head(features)).max(axis=1)
    assert np.quantile(differences, 0.9) < 1e-3


def test_an_estimator_that_skl2onnx_lacks_is_named():
    with pytest.raises(WastebenchError, match=r"^skl2onnx can't convert this Power \(.*can still use this run\.$"):
        convert_estimator(*fit_head(define_classifier(2)(), 3))


def test_labels_tell_estimators_apart():
    estimators = {
        "dinov2-RidgeClassifier": RidgeClassifier,
        "dinov2-RidgeClassifier alpha=10": RidgeClassifier(alpha=10),
        "dinov2-StandardScaler_SVC svc__gamma=0.1": make_pipeline(StandardScaler(), SVC(gamma=0.1)),
        "dinov2-KNeighborsClassifier head__weights=distance": KNeighborsClassifier(weights="distance"),
    }
    assert [make_entry(make_probe("dinov2", estimator)).label for estimator in estimators.values()] == list(estimators)
    assert make_entry(make_probe(["dinov2", "siglip2"], SVC(C=2), name="mine")).label == "dinov2+siglip2-mine"
    assert len({make_probe("dinov2", GaussianNB(priors=priors)).name for priors in (None, [1, 0], [0, 1])}) == 3


def test_the_fingerprint_follows_parameters_and_code():
    ridge = make_probe("dinov2", RidgeClassifier())
    assert get_fingerprint(ridge, alpha="10") == get_fingerprint(make_probe("dinov2", RidgeClassifier(alpha=10)))
    assert get_fingerprint(ridge, alpha="10") != get_fingerprint(ridge)
    assert "scikit-learn" in get_fingerprint(ridge).libraries
    first, second, edited = (get_fingerprint(make_probe("dinov2", define_classifier(power)())) for power in (2, 2, 1))
    assert first == second != edited


def test_a_registered_head_is_fingerprinted_by_its_source(install_plugin):
    file = install_plugin("ridge_head")
    original = [get_fingerprint(name) for name in ("dinov2-ridge", "dinov2-mine")]
    file.write_text(file.read_text().replace("POWER = 2", "POWER = 1"))
    del sys.modules["ridge_head"]
    get_plugin_manager.cache_clear()
    assert not [name for name in ("dinov2-ridge", "dinov2-mine") if get_fingerprint(name) in original]


def test_parameters_are_parsed_and_swept():
    params = {"gamma": "auto,0.5", "C": [2, 3], "shrinking": "false"}
    entries, _ = make_entries([make_probe("dinov2", SVC())], ["none"], params)
    assert [entry.params for entry in entries] == [
        {"C": c, "gamma": gamma, "shrinking": False} for gamma in ("auto", 0.5) for c in (2, 3)
    ]


@pytest.mark.parametrize(
    ("backbone", "estimator", "name", "cause"),
    [
        ("dinov2", Ridge(), "", "must be a scikit-learn classifier.*not Ridge"),
        ("dinov2", "svm", "", "must be a scikit-learn classifier.*not str"),
        ("dinov", SVC(), "", "Did you mean 'dinov2'"),
        (SVC(), "dinov2", "", "backbone must be a name"),
        ("dinov2", SVC(), "svm", "already has a head called 'svm'"),
        ("dinov2", SVC(), "my-svm", "is not a name"),
    ],
)
def test_invalid_arguments_report_the_cause(backbone, estimator, name, cause):
    with pytest.raises(WastebenchError, match=cause):
        make_probe(backbone, estimator, name=name)


def test_the_seed_is_the_random_state_and_features_are_shared(tinted_dataset, tmp_path, data_directory):
    dataset = resolve_dataset(tinted_dataset)

    def train(model):
        job = Job(make_entry(model), dataset, seed=7)
        return train_model(job, tmp_path / "run", job.create_cache())[0]

    train("mean-colour-svm")
    shards = set(data_directory.rglob("*.npz"))
    model = train(make_probe("mean-colour", make_pipeline(StandardScaler(), SGDClassifier(random_state=1))))
    assert model.estimator[-1].random_state == 7
    assert shards
    assert set(data_directory.rglob("*.npz")) == shards


@pytest.mark.slow
def test_heads_are_saved_and_only_scikit_learn_classes_load_untrusted(
    install_plugin, tinted_dataset, tmp_path, monkeypatch
):
    install_plugin("ridge_head")
    models = ["mean-colour-ridge", "mean-colour-mine", make_probe("mean-colour", define_classifier(2)())]
    results = wastebench.evaluate(models, tinted_dataset, jobs=1)
    assert [result.metrics["accuracy"] for result in results] == [1, 1, 1]
    assert ["cross_entropy" in result.metrics for result in results] == [True, False, True]
    assert all(result.reused for result in wastebench.evaluate(models, tinted_dataset))
    assert wastebench.export(results[0].run_id).files[0].agreement == 1
    ridge, *own_classes = (
        shutil.copytree(result.predictions.parents[2], tmp_path / result.model) for result in results
    )
    monkeypatch.setenv("WASTEBENCH_HOME", str(tmp_path / "other"))
    image = tinted_dataset / "R/0.png"
    assert wastebench.predict(ridge, image)[0]["prediction"] == "R"
    for directory in own_classes:
        with pytest.raises(WastebenchError, match="Pass --trust"):
            wastebench.predict(directory, image)
        assert wastebench.predict(directory, image, trust=True)[0]["prediction"] == "R"


@pytest.mark.slow
def test_a_submission_names_the_plugins(install_plugin, synthetic_compostnet, checkout, mlflow_store):
    install_plugin("small_backbones")
    install_plugin("ridge_head")
    wastebench.evaluate("mean-colour-ridge", synthetic_compostnet, seeds=3, params={"alpha": 5}, jobs=1)
    submission = json.loads((wastebench.submit("mean-colour-ridge", repo=checkout) / "submission.json").read_text())
    assert submission["plugins"] == ["ridge_head 1", "small_backbones 1"]
    assert (submission["params"], submission["code_url"]) == ({"alpha": 5}, "https://example.org/ridge")
