"""Classification and calibration metrics, shared by `evaluate`, `score` and `leaderboard`.

The tests compare them with scikit-learn's. Importing scikit-learn would add a second to every command that scores.
"""

from collections.abc import Sequence

import numpy as np
from pydantic import BaseModel, Field, field_validator

from .predictions import Predictions

BIN_COUNT = 15
COVERAGES = np.arange(1, 21) / 20


def compute_calibration_error(confidence: np.ndarray, correct: np.ndarray) -> float:
    """Return the expected calibration error (ECE), with BIN_COUNT confidence bins of equal width."""
    bins = np.minimum((confidence * BIN_COUNT).astype(int), BIN_COUNT - 1)
    return float(np.abs(np.bincount(bins, confidence - correct)).sum() / len(confidence))


def compute_selective_accuracy(
    confidence: np.ndarray, correct: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each distinct `confidence` as a threshold, decreasing, with its count of accepted images and their
    selective accuracy.
    """
    thresholds, inverse, counts = np.unique(-confidence, return_inverse=True, return_counts=True)
    accepted_counts = counts.cumsum()
    return -thresholds, accepted_counts, np.bincount(inverse, correct).cumsum() / accepted_counts


def compute_accuracy_by_coverage(confidence: np.ndarray, correct: np.ndarray) -> list[tuple[float, float]]:
    """Return (coverage, selective accuracy) at steps of 5% coverage. Tied confidences are accepted together."""
    _, accepted_counts, accuracy = compute_selective_accuracy(confidence, correct)
    points = np.unique(np.searchsorted(accepted_counts, COVERAGES * len(confidence) - 1e-9))
    return [(round(accepted_counts[index] / len(confidence), 4), round(accuracy[index], 4)) for index in points]


class Scores(BaseModel):
    n: int
    metrics: dict[str, float]
    per_class: dict[str, dict[str, float]]
    confusion: list[list[int]]  # a row for each true class, a column for each predicted one
    accuracy_by_coverage: list[tuple[float, float]] = []
    # If a given split leaks: the scores of the images that don't depend on training images.
    unaffected: Scores | None = Field(default=None, exclude_if=lambda scores: scores is None)

    @field_validator("per_class")
    @classmethod
    def _drop_undefined_metrics(cls, per_class: dict[str, dict[str, float]]) -> dict[str, dict[str, float]]:
        """A class with no true image has only `support`. Formats 1 and 2 stored 0 for its metrics."""
        return {name: values if values["support"] else {"support": 0.0} for name, values in per_class.items()}


def compute_scores(
    labels: Sequence[int], predictions: Predictions, class_names: Sequence[str], is_dependent: Sequence[bool] = ()
) -> Scores:
    """Score `predictions` against `labels`.

    A class that is never predicted has precision 0. Macro averages cover only the classes that occur in `labels`.
    """
    class_count = len(class_names)
    confusion = np.bincount(np.asarray(labels) * class_count + predictions.classes, minlength=class_count**2).reshape(
        class_count, class_count
    )
    true_positives, support, predicted_counts = np.diag(confusion), confusion.sum(axis=1), confusion.sum(axis=0)
    class_metrics = {
        "precision": true_positives / np.maximum(predicted_counts, 1),
        "recall": true_positives / np.maximum(support, 1),
        "f1": 2 * true_positives / np.maximum(predicted_counts + support, 1),
    }
    is_present = support > 0
    accuracy, chance_agreement = true_positives.sum() / len(labels), predicted_counts @ support / len(labels) ** 2
    metrics = {
        "accuracy": accuracy,
        "kappa": (accuracy - chance_agreement) / (1 - chance_agreement) if chance_agreement < 1 else 0,
    }
    for name, values in class_metrics.items():
        metrics |= {f"{name}_macro": values[is_present].mean(), f"{name}_weighted": np.average(values, weights=support)}
    curve = []
    if predictions.probabilities is not None:
        normalised = predictions.probabilities / predictions.probabilities.sum(axis=1, keepdims=True)
        epsilon = np.finfo(normalised.dtype).eps
        metrics["cross_entropy"] = -np.log(normalised[np.arange(len(labels)), labels].clip(epsilon, 1 - epsilon)).mean()
        confidence, correct = normalised.max(axis=1), predictions.classes == labels
        metrics["calibration_error"] = compute_calibration_error(confidence, correct)
        curve = compute_accuracy_by_coverage(confidence, correct)
    unaffected = None
    if any(is_dependent) and not all(is_dependent):
        mask = np.logical_not(is_dependent)
        probabilities = None if predictions.probabilities is None else predictions.probabilities[mask]
        subset = Predictions(predictions.classes[mask], probabilities)
        unaffected = compute_scores(np.asarray(labels)[mask].tolist(), subset, class_names)
    return Scores(
        n=len(labels),
        metrics={name: float(value) for name, value in metrics.items()},
        per_class={
            label: {name: float(values[index]) for name, values in (class_metrics | {"support": support}).items()}
            for index, label in enumerate(class_names)
        },
        confusion=confusion.tolist(),
        accuracy_by_coverage=curve,
        unaffected=unaffected,
    )
