import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

from tests.helpers import make_manifest
from wastebench.metrics.bootstrap import Bootstrap
from wastebench.metrics.predictions import Predictions
from wastebench.metrics.scoring import compute_scores


def test_hand_computed_metrics_with_a_class_never_predicted():
    scores = compute_scores([0, 0, 0, 1, 1, 2], Predictions(np.array([0, 0, 1, 1, 0, 1])), "abc")
    assert scores.confusion == [[2, 1, 0], [1, 1, 0], [0, 1, 0]]
    assert scores.per_class["c"] == {"precision": 0, "recall": 0, "f1": 0, "support": 1}
    assert scores.metrics == pytest.approx(
        {
            "accuracy": 1 / 2,
            "precision_macro": (2 / 3 + 1 / 3) / 3,
            "precision_weighted": (2 + 2 / 3) / 6,
            "recall_macro": (2 / 3 + 1 / 2) / 3,
            "recall_weighted": 1 / 2,
            "f1_macro": (2 / 3 + 2 / 5) / 3,
            "f1_weighted": (2 + 4 / 5) / 6,
            "kappa": (1 / 2 - 15 / 36) / (1 - 15 / 36),
        }
    )


def test_hand_computed_cross_entropy():
    predictions = Predictions(np.array([0, 0]), np.array([[0.5, 0.5], [0.75, 0.25]]))
    assert compute_scores([0, 1], predictions, "ab").metrics["cross_entropy"] == pytest.approx(1.5 * math.log(2))


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3)), min_size=1, max_size=60))
@pytest.mark.filterwarnings("ignore")
def test_equals_scikit_learn_on_the_raw_labels(pairs):
    truth, predicted = map(np.array, zip(*pairs, strict=True))
    actual = compute_scores(truth, Predictions(predicted), "abcd").metrics
    assert actual["kappa"] == pytest.approx(np.nan_to_num(metrics.cohen_kappa_score(truth, predicted)))
    for average in ("macro", "weighted"):
        expected = metrics.precision_recall_fscore_support(
            truth, predicted, labels=np.unique(truth), average=average, zero_division=0
        )[:3]
        assert [actual[f"{name}_{average}"] for name in ("precision", "recall", "f1")] == pytest.approx(expected)


def test_hand_computed_calibration_error_and_selective_accuracy():
    confidence = np.array([0.9, 0.9, 0.7, 0.55])
    scores = compute_scores([0, 0, 1, 0], Predictions(np.zeros(4, int), np.c_[confidence, 1 - confidence]), "ab")
    assert scores.metrics["calibration_error"] == pytest.approx((0.2 + 0.7 + 0.45) / 4)
    assert scores.accuracy_by_coverage == [(0.5, 1), (0.75, 0.6667), (1, 0.75)]


def test_a_class_that_the_set_lacks_is_not_averaged():
    manifest, predicted = make_manifest("aaaabbbb").with_classes("abc"), np.array([0, 0, 0, 2, 1, 1, 1, 1])
    assert compute_scores(manifest.split_labels["test"], Predictions(predicted), "abc").metrics[
        "f1_macro"
    ] == pytest.approx(13 / 14)
    assert np.median(Bootstrap(manifest, "test").compute_replicates([predicted]).f1_macro) == pytest.approx(13 / 14)
