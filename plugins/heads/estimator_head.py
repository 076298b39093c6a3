"""A fitted scikit-learn classifier as a head: its probabilities, and its saved file."""

import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from .classical import fit_inverse_temperature

ESTIMATOR_FILE = "estimator.pickle"


@dataclass
class EstimatorHead:
    """A fitted estimator, as a function from features to one probability per class of the dataset."""

    estimator: Any
    classes: np.ndarray  # the class index of each of the estimator's columns
    class_count: int
    inverse_temperature: float | None = None  # set if the probabilities come from `decision_function`

    @property
    def has_probabilities(self) -> bool:
        return hasattr(self.estimator, "predict_proba") or self.inverse_temperature is not None

    def calibrate(self, features: np.ndarray, labels: np.ndarray) -> None:
        """Temperature scaling, for an estimator that has a score per class and no `predict_proba`."""
        is_known = np.isin(labels, self.classes)
        if self.has_probabilities or not hasattr(self.estimator, "decision_function") or not is_known.any():
            return
        if (scores := self._compute_scores(features[is_known])) is not None:
            scale, columns = float(scores.std()) or 1, np.searchsorted(self.classes, labels[is_known])
            self.inverse_temperature = float(fit_inverse_temperature(scores / scale, columns)) / scale

    def _compute_scores(self, features: np.ndarray) -> np.ndarray | None:
        scores = np.array(self.estimator.decision_function(features), np.float64)
        if scores.ndim == 1:  # with two classes, the second's margin
            scores = np.column_stack([-scores, scores])
        if scores.shape[1] != len(self.classes):  # such as one-vs-one margins
            return None
        # SVC breaks tied votes differently in `predict`, which decides the class.
        predicted = np.searchsorted(self.classes, self.estimator.predict(features))
        scores[np.arange(len(scores)), predicted] = scores.max(axis=1) + 1e-4 * (scores.argmax(axis=1) != predicted)
        return scores

    def __call__(self, features: np.ndarray) -> np.ndarray:
        from scipy.special import softmax

        probabilities = np.zeros((len(features), self.class_count))
        if self.inverse_temperature is None:
            probabilities[:, self.classes] = self.estimator.predict_proba(features)
        else:
            scores = np.asarray(self._compute_scores(features))
            probabilities[:, self.classes] = softmax(scores * self.inverse_temperature, axis=1)
        return probabilities

    def save(self, directory: Path) -> None:
        import cloudpickle  # stores a notebook's class by value

        # A dict, so that a restricted unpickler meets no class but the estimator's.
        (directory / ESTIMATOR_FILE).write_bytes(cloudpickle.dumps(vars(self)))

    @classmethod
    def load(cls, directory: Path) -> Self:
        return cls(**pickle.loads((directory / ESTIMATOR_FILE).read_bytes()))
