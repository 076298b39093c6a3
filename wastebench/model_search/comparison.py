"""Selects among candidates by their held-out predictions, and estimates the accuracy of that selection.

A candidate is an array that says which of its predictions are correct. An expensive one has completed fewer folds, so
its array covers only a prefix of the held-out images.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..metrics.bootstrap import ALPHA, compute_interval
from ..metrics.selective_accuracy import compute_effective_size, compute_lower_bound, estimate_error_correlation

REPLICATES = 500


@dataclass(frozen=True)
class Estimate:
    value: float
    interval: tuple[float, float]  # 95%
    image_count: int
    group_count: int


class Comparison:
    def __init__(self, correct: Sequence[np.ndarray], groups: np.ndarray) -> None:
        """`groups` numbers the held-out images' groups in order of first appearance. No group crosses folds."""
        self._correct = correct
        self._groups = groups[: max(map(len, correct))]
        self._sizes = np.bincount(self._groups)
        self._group_counts = np.array([groups[: len(array)].max() + 1 for array in correct])
        self._counts = np.array([np.bincount(groups[: len(array)], array, len(self._sizes)) for array in correct])

    def _select(self, weights: np.ndarray) -> np.ndarray:
        """Return the best candidate under each row of group `weights`.

        The best of the candidates with the most images meets those with fewer on their images only, so that every
        comparison is paired. A tie goes to the candidate with more images, and then to the earlier one.
        """
        best = np.empty((len(weights), 0), int)
        for group_count in sorted(set(self._group_counts), reverse=True):
            challengers = np.flatnonzero(self._group_counts == group_count)
            indices = np.hstack([best, np.tile(challengers, (len(weights), 1))])
            totals = weights[:, :group_count] @ self._counts[:, :group_count].T
            best = np.take_along_axis(indices, np.take_along_axis(totals, indices, 1).argmax(1, keepdims=True), 1)
        return best[:, 0]

    @cached_property
    def best_index(self) -> int:
        return int(self._select(np.ones((1, len(self._sizes))))[0])

    @cached_property
    def _bootstrap_weights(self) -> np.ndarray:
        group_count = len(self._sizes)
        return np.random.RandomState(0).multinomial(group_count, np.full(group_count, 1 / group_count), REPLICATES)

    def compute_win_rates(self) -> np.ndarray:
        """Return the fraction of bootstrap resamples in which each candidate is selected."""
        return np.bincount(self._select(self._bootstrap_weights), minlength=len(self._correct)) / REPLICATES

    def estimate_accuracy(self) -> Estimate:
        """Return the best candidate's accuracy, with bootstrap bias correction for its selection.

        The selection is repeated on resamples of the groups. Each group is then scored by the candidates that were
        selected without it.
        """
        correct, group_count = self._correct[self.best_index], int(self._group_counts[self.best_index])
        selected = self._select(self._bootstrap_weights)
        is_scored = (self._bootstrap_weights == 0) & (np.arange(len(self._sizes)) < self._group_counts[selected, None])
        score_counts = is_scored.sum(axis=0)
        out_of_bag = (self._counts[selected] * is_scored).sum(axis=0) / np.maximum(score_counts, 1)
        expected_counts = np.where(score_counts > 0, out_of_bag, self._counts[self.best_index])
        accuracy = float(min(correct.mean(), expected_counts[:group_count].sum() / len(correct)))
        groups = self._groups[: len(correct)]
        size = compute_effective_size(correct, groups, estimate_error_correlation(correct, groups))
        low, min_error_rate = compute_lower_bound(np.array([accuracy, 1 - accuracy]), size, ALPHA / 2)
        return Estimate(accuracy, (float(low), float(1 - min_error_rate)), len(correct), group_count)

    def estimate_difference(self, index: int, baseline_index: int) -> Estimate:
        """Return one candidate's accuracy minus another's, on the images that both have predicted."""
        group_count = int(self._group_counts[[index, baseline_index]].min())
        differences = (self._counts[index] - self._counts[baseline_index])[:group_count]
        sizes, weights = self._sizes[:group_count], self._bootstrap_weights[:, :group_count]
        interval = compute_interval(weights @ differences / np.maximum(weights @ sizes, 1))
        return Estimate(float(differences.sum() / sizes.sum()), interval, int(sizes.sum()), group_count)
