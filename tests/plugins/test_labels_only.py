"""A hosted model: it returns only labels, and runs on another machine."""

from types import SimpleNamespace

import numpy as np
import pytest

import wastebench
from wastebench.metrics.model_output import predict_probabilities


@pytest.mark.parametrize("labels", [["b", "a"], [1, 0], np.array([1, 0]), np.array(["b", "a"])])
def test_labels_are_class_names_or_indices(labels):
    model = SimpleNamespace(predict=lambda images: labels)
    assert predict_probabilities(model, range(2), ["a", "b"]).tolist() == [[0, 1], [1, 0]]


@pytest.mark.parametrize("labels", [["a", "c"], [0, 2], [0, -1], [0, 0.5], ["a", None], ["a"], [[1, 0], [0, 1]], None])
def test_invalid_labels_are_rejected(labels):
    with pytest.raises(wastebench.WastebenchError, match="predict returned"):
        predict_probabilities(SimpleNamespace(predict=lambda images: labels), range(2), ["a", "b"])


def test_a_hosted_model_gets_no_probability_metric_size_or_local_hardware(install_plugin, tinted_dataset):
    install_plugin("hosted_model")
    (result,) = wastebench.evaluate("hosted", tinted_dataset)
    assert result.metrics["accuracy"] == 1
    assert not result.metrics.keys() & {"cross_entropy", "calibration_error"}
    assert (result.model_size_bytes, result.hardware) == (None, "remote")
    assert result.predictions.read_text().startswith("id,prediction\n")
    image = tinted_dataset / "R/0.png"
    (prediction,) = wastebench.predict(result.run_id, image)
    assert (prediction["prediction"], prediction["probabilities"]) == ("R", None)
    with pytest.raises(wastebench.WastebenchError, match="returns only labels"):
        wastebench.predict(result.run_id, image, accuracy=0.9)
