"""A paired permutation test over groups of images, with the Holm correction for multiple comparisons.

Under the null hypothesis, two entries' predictions are exchangeable within each group. The p-value is the fraction of
permutations with a difference at least as large as the observed one. Unlike a bootstrap test, this keeps the type I
error rate at 5% with few groups.
"""

from collections.abc import Sequence

import numpy as np

from ..datasets.manifest import Manifest
from .bootstrap import ALPHA

PERMUTATION_COUNT = 9999
MIN_GROUPS = 6  # with fewer, even the most extreme permutation has p > 0.05
MAX_BLOCK_ELEMENTS = 4_000_000
METRICS = ("f1_macro", "accuracy")
SeedPredictions = Sequence[np.ndarray]  # each seed's predicted classes


class PermutationTest:
    """The permutations are seeded and the counts are integers, so results are identical on every machine."""

    def __init__(self, manifest: Manifest, split: str) -> None:
        self._labels, self._class_count = np.array(manifest.split_labels[split]), len(manifest.class_names)
        self._groups = np.unique([row.group for row in manifest.splits[split]], return_inverse=True)[1]
        self._group_count = int(self._groups.max()) + 1
        self._support = np.bincount(self._labels, minlength=self._class_count)
        self.has_enough_groups = self._group_count >= MIN_GROUPS

    def _count_by_group(self, predicted: np.ndarray) -> np.ndarray:
        """Return a row per group: the true positives of each class, then the predictions of each class."""
        cells, size = self._groups * self._class_count + predicted, self._group_count * self._class_count
        return np.hstack(
            [
                np.bincount(cells, weights, size).reshape(-1, self._class_count)
                for weights in (predicted == self._labels, None)
            ]
        )

    def _compute_metrics(self, totals: np.ndarray) -> np.ndarray:
        """Return the values of METRICS along the last axis."""
        true_positives, predicted_counts = totals[..., : self._class_count], totals[..., self._class_count :]
        is_present = self._support > 0
        f1 = 2 * true_positives[..., is_present] / (predicted_counts[..., is_present] + self._support[is_present])
        return np.stack([f1.mean(axis=-1), true_positives.sum(axis=-1) / len(self._labels)], axis=-1)

    def compute_p_values(
        self, first: SeedPredictions, others: Sequence[SeedPredictions], is_paired: bool = False
    ) -> list[dict[str, float]]:
        """Return the two-sided p-value of each metric, for `first` against each of `others`.

        If `is_paired`, equal indices are the same few-shot draw, so only the variance of their differences counts.
        """
        entry_counts = [
            np.array([self._count_by_group(predicted) for predicted in seeds]) for seeds in (first, *others)
        ]
        seed_scores = [self._compute_metrics(counts.sum(axis=1)) for counts in entry_counts]
        pooled = [counts.sum(axis=0) for counts in entry_counts]
        differences = [
            pooled[0] * len(seeds) - counts * len(first) for counts, seeds in zip(pooled[1:], others, strict=True)
        ]
        exchanged_sums = (
            np.split(self._sum_exchanged_groups(np.hstack(differences)), len(others), axis=1) if others else []
        )
        p_values = []
        for seeds, counts, scores, exchanged in zip(others, pooled[1:], seed_scores[1:], exchanged_sums, strict=True):
            shift = exchanged / (len(first) * len(seeds))
            first_totals, other_totals = pooled[0].sum(axis=0) / len(first), counts.sum(axis=0) / len(seeds)
            observed = np.abs(self._compute_metrics(first_totals) - self._compute_metrics(other_totals))
            permuted = self._compute_metrics(first_totals - shift) - self._compute_metrics(other_totals + shift)
            permutation_p = (1 + (np.abs(permuted) >= observed - 1e-12).sum(axis=0)) / (1 + PERMUTATION_COUNT)
            samples = [scores - seed_scores[0]] if is_paired else [seed_scores[0], scores]
            welch_p = _compute_welch_p_values(observed, permuted.var(axis=0), samples)
            p_values.append(dict(zip(METRICS, np.maximum(permutation_p, welch_p).round(10).tolist(), strict=True)))
        return p_values

    def _sum_exchanged_groups(self, differences: np.ndarray) -> np.ndarray:
        """Return, for each permutation, the sum of the rows of `differences` whose groups it exchanges."""
        rng, byte_count = np.random.RandomState(0), -(-self._group_count // 32) * 4
        block_size = max(1, MAX_BLOCK_ELEMENTS // self._group_count)
        blocks = []
        for start in range(0, PERMUTATION_COUNT, block_size):
            random_bytes = np.frombuffer(
                rng.bytes(min(block_size, PERMUTATION_COUNT - start) * byte_count), np.uint8
            ).reshape(-1, byte_count)
            blocks.append(np.unpackbits(random_bytes, axis=1, count=self._group_count).astype(np.float64) @ differences)
        return np.concatenate(blocks)

    def find_ties_with_first(self, entries: Sequence[SeedPredictions], is_paired: bool = False) -> list[bool]:
        """Return whether each of `entries` is not significantly different from the first in macro F1.

        The Holm correction is applied over the comparisons. The first entry gets False.
        """
        p_values = [by_metric["f1_macro"] for by_metric in self.compute_p_values(entries[0], entries[1:], is_paired)]
        return [False, *(p >= ALPHA for p in apply_holm_correction(p_values))]


def apply_holm_correction(p_values: Sequence[float]) -> list[float]:
    """Return the adjusted `p_values`, in the same order."""
    order = np.argsort(p_values, kind="stable")
    adjusted = np.maximum.accumulate(np.array(p_values)[order] * np.arange(len(p_values), 0, -1))
    return adjusted.clip(max=1).round(10)[np.argsort(order)].tolist()


def _compute_welch_p_values(
    difference: np.ndarray, group_variance: np.ndarray, scores: Sequence[np.ndarray]
) -> np.ndarray:
    """Return the p-values of Welch's t-test over seeds, with `group_variance` added.

    Variation between seeds affects all groups at once, so the permutations don't account for it.
    """
    variances = [(values.var(axis=0, ddof=1) / len(values), len(values) - 1) for values in scores if len(values) > 1]
    seed_variance = sum(variance for variance, _ in variances)
    if not np.any(np.greater(seed_variance, 1e-20)):
        return np.zeros_like(difference)
    from scipy.special import stdtr

    total = np.maximum(group_variance + seed_variance, 1e-20)
    degrees_of_freedom = total**2 / np.maximum(sum(variance**2 / count for variance, count in variances), 1e-30)
    return 2 * stdtr(np.maximum(degrees_of_freedom, 1), -difference / np.sqrt(total))
