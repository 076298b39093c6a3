"""The 95% bootstrap confidence interval of a metric, resampling groups of images and seeds."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from ..datasets.manifest import Manifest

REPLICATES = 1000
ALPHA = 0.05


@dataclass(frozen=True)
class Replicates:
    """An entry's scores on each bootstrap resample of the test set."""

    accuracy: np.ndarray
    f1_macro: np.ndarray
    f1_by_class: np.ndarray  # a column per class


class Bootstrap:
    """A stratified cluster bootstrap over a test set's groups. Entries scored with one instance are paired.

    A group's stratum is its rarest class, and each stratum keeps its number of groups, so rare classes are in every
    resample. `RandomState`'s sequence is stable and the counts are integers, so results are identical on every machine.
    """

    def __init__(self, manifest: Manifest, split: str) -> None:
        rows = manifest.splits[split]
        self._labels = np.array(manifest.split_labels[split])
        self._class_count = len(manifest.class_names)
        self._groups = np.unique([row.group for row in rows], return_inverse=True)[1]
        self.group_count = int(self._groups.max()) + 1
        class_counts = self._count_by_group(self._labels)
        self.group_counts_by_class = (class_counts > 0).sum(axis=0)
        strata = np.where(class_counts > 0, self.group_counts_by_class, len(rows) + 1).argmin(axis=1)
        rng = np.random.RandomState(0)
        sampled = np.empty((REPLICATES, self.group_count), np.int32)
        for stratum in np.unique(strata):
            members = np.flatnonzero(strata == stratum)
            sampled[:, members] = members[rng.randint(len(members), size=(REPLICATES, len(members)), dtype=np.int32)]
        self._weights = np.empty(sampled.shape, np.float32)
        for weights, groups in zip(self._weights, sampled, strict=True):  # several times faster than np.add.at
            weights[:] = np.bincount(groups, minlength=self.group_count)
        self.support = (self._weights @ class_counts).astype(np.float64)

    def _count_by_group(self, classes: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
        cells = np.bincount(self._groups * self._class_count + classes, weights, self.group_count * self._class_count)
        return cells.reshape(self.group_count, self._class_count).astype(np.float32)

    def compute_replicates(self, seed_predictions: Sequence[np.ndarray]) -> Replicates:
        """Score each resample, averaging over a resample of `seed_predictions` (each seed's predicted classes)."""
        counts = [
            self._count_by_group(predicted, weights)
            for predicted in seed_predictions
            for weights in (predicted == self._labels, None)
        ]
        totals = (
            (self._weights @ np.hstack(counts)).astype(np.float64).reshape(REPLICATES, len(seed_predictions), 2, -1)
        )
        correct, f1_denominator = totals[:, :, 0], totals[:, :, 1] + self.support[:, None]
        accuracy = correct.sum(axis=2) / self.support.sum(axis=1, keepdims=True)
        f1 = 2 * correct / np.maximum(f1_denominator, 1)
        f1_macro = f1.sum(axis=2) / (self.support > 0).sum(axis=1, keepdims=True)
        sampled = np.random.RandomState(1).randint(
            len(seed_predictions), size=(REPLICATES, len(seed_predictions)), dtype=np.int32
        )
        indices = np.arange(REPLICATES)[:, None], sampled
        return Replicates(*(scores[indices].mean(axis=1) for scores in (accuracy, f1_macro, f1)))


def compute_interval(replicates: np.ndarray) -> tuple[float, float]:
    """Return the percentile bootstrap confidence interval of `replicates`, at the level 1 - ALPHA."""
    low, high = np.quantile(replicates, [ALPHA / 2, 1 - ALPHA / 2])
    return float(low), float(high)


def mean_if_complete(values: Iterable[float | None]) -> float | None:
    """Return the mean of `values`, or None if any is missing, so that a missing measurement never counts as 0."""
    all_values = list(values)
    present = [value for value in all_values if value is not None]
    return fmean(present) if len(present) == len(all_values) else None


def format_mean_and_std(fractions: Sequence[float]) -> str:
    """Format the mean of `fractions` in percent, with the sample standard deviation if it doesn't round to 0."""
    mean = f"{100 * np.mean(fractions):.1f}"
    std = f"{100 * np.std(fractions, ddof=1):.1f}" if len(fractions) > 1 else "0.0"
    return mean if std == "0.0" else f"{mean} ± {std}"
