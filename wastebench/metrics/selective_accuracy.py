"""Confidence bounds on selective accuracy, for images in dependent groups and a threshold selected on those images."""

import numpy as np

ALPHA = 0.1  # the probability that a selected threshold misses its target
COVERAGES = np.arange(1, 201) / 200  # of the candidate thresholds
START_COVERAGES = (0.125, 0.25, 0.5, 1.0)  # of the candidates that share ALPHA
MIN_START_COUNT = 30  # fewer accepted images support no useful target, so they get no part of ALPHA


def compute_lower_bound(accuracy: np.ndarray | float, sample_size: np.ndarray | float, alpha: float) -> np.ndarray:
    """Return the one-sided Clopper-Pearson bound. `sample_size` may be fractional."""
    from scipy.special import betaincinv

    correct_count = np.multiply(accuracy, sample_size)
    return np.where(correct_count > 0, betaincinv(correct_count, sample_size - correct_count + 1, alpha), 0)


def estimate_error_correlation(correct: np.ndarray, groups: np.ndarray) -> float:
    """Return the correlation of errors within a group.

    It counts one more group as entirely misclassified, because a few errors can't show that errors are independent.
    """
    sizes, error_counts = np.bincount(groups), np.bincount(groups, ~correct)
    typical_size = sizes @ sizes / sizes.sum()
    sizes, error_counts = np.append(sizes, typical_size), np.append(error_counts, typical_size)
    other_member_count = float(sizes @ sizes / sizes.sum()) - 1
    return min(1, (_estimate_design_effect(sizes, error_counts) - 1) / max(other_member_count, 1e-9))


def _estimate_design_effect(sizes: np.ndarray, error_counts: np.ndarray) -> float:
    """Return the ratio of the cluster-robust variance of the error rate to its binomial variance, at least 1."""
    error_rate = error_counts.sum() / sizes.sum()
    if not 0 < error_rate < 1:
        return 1
    return max(1, np.square(error_counts - error_rate * sizes).sum() / (error_counts.sum() * (1 - error_rate)))


def compute_effective_size(correct: np.ndarray, groups: np.ndarray, correlation: float) -> float:
    """Return the number of independent images that would be as informative. `correlation` is a lower limit."""
    sizes, error_counts = np.bincount(groups), np.bincount(groups, ~correct)
    expected_effect = 1 + correlation * (sizes @ sizes / len(groups) - 1)
    return len(groups) / max(expected_effect, _estimate_design_effect(sizes, error_counts))


class ThresholdSearch:
    """Selects a confidence threshold whose selective accuracy reaches a target with probability 1 - ALPHA.

    Candidates are tested by increasing coverage with the fallback procedure, which controls the family-wise error rate:
    each start gets an equal part of ALPHA, and a candidate that passes hands its level to the next.
    """

    def __init__(self, confidence: np.ndarray, correct: np.ndarray, groups: np.ndarray, weight: float = 1) -> None:
        """`weight` scales the effective sample sizes."""

        def get_quantiles(coverages: np.ndarray | list[float]) -> np.ndarray:
            return np.sort(confidence)[::-1][np.ceil(np.multiply(coverages, len(confidence))).astype(int) - 1]

        starts = [start for start in START_COVERAGES if start * len(confidence) >= MIN_START_COUNT or start == 1]
        self._thresholds = np.unique(get_quantiles(COVERAGES))[::-1]
        self._start_counts = (self._thresholds[:, None] == get_quantiles(starts)).sum(axis=1)
        correlation = estimate_error_correlation(correct, groups)
        accuracies, sample_sizes = [], []
        for threshold in self._thresholds:
            is_accepted = confidence >= threshold
            accuracies.append(correct[is_accepted].mean())
            sample_sizes.append(compute_effective_size(correct[is_accepted], groups[is_accepted], correlation))
        self._accuracies, self._sample_sizes = np.array(accuracies), weight * np.array(sample_sizes)
        levels = ALPHA * np.arange(len(starts) + 1) / len(starts)
        self._bounds = np.array([compute_lower_bound(self._accuracies, self._sample_sizes, level) for level in levels])
        self._is_eventual_start = np.isin(self._thresholds, get_quantiles(list(START_COVERAGES)))

    def select_threshold(self, target: float) -> float | None:
        """Return the lowest threshold that supports `target`, if any does."""
        selected, level_index = None, 0
        for index, threshold in enumerate(self._thresholds):
            level_index += self._start_counts[index]
            if self._bounds[level_index, index] >= target:
                selected = float(threshold)
            else:
                level_index = 0
        return selected

    def compute_max_target(self) -> float:
        """Return the highest target that `select_threshold` supports."""
        return float(self._bounds[self._start_counts, np.arange(len(self._thresholds))].max())

    def estimate_sample_factor(self, target: float) -> float | None:
        """Return how many times more images would support `target` at the observed accuracies, if any number would."""
        factors = 1.05 ** np.arange(1, 300)
        accuracies, sample_sizes = (
            values[self._is_eventual_start, None] for values in (self._accuracies, self._sample_sizes)
        )
        bounds = compute_lower_bound(accuracies, sample_sizes * factors, ALPHA / len(START_COVERAGES))
        return next((float(factor) for factor in factors[bounds.max(axis=0) >= target]), None)
