"""Selective prediction: the thresholds at which a model abstains.

Low confidence detects misclassifications. The distance to the training embeddings detects out-of-distribution images
better, so each has a threshold.
"""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from math import ceil, floor, log10
from pathlib import Path
from typing import Self

import numpy as np
from pydantic import BaseModel

from ..metrics.selective_accuracy import (
    ALPHA,
    ThresholdSearch,
    compute_effective_size,
    compute_lower_bound,
    estimate_error_correlation,
)
from ..utils.errors import WastebenchError

UNSURE = "unsure"
LOW_CONFIDENCE, OUT_OF_DISTRIBUTION = "low confidence", "out of distribution"
OUT_OF_FOLD = "out-of-fold"  # the training images, each predicted by a model that was not trained on its group
# Folds share training images, so cross-validation understates its variance. Its images count as half as many.
OUT_OF_FOLD_WEIGHT = 0.5
DISTANCE_QUANTILE = 0.99  # of the held-out distances; it is the distance threshold
PROBABILITY_TOLERANCE = 1e-6  # probabilities are stored to six digits
CALIBRATION_FILE = "evidence.npz"
CALIBRATION_FORMAT = 2  # format 1 has no groups and no out-of-fold predictions, and its references are float16
MAX_REFERENCES = 2000  # training images whose embeddings are compressed
MAX_REFERENCE_BYTES = 100_000
REFERENCE_OVERHEAD_BYTES = 12  # per reference in an exported file: a scale and an index


def l2_normalize(features: np.ndarray) -> np.ndarray:
    flat = np.asarray(features, np.float32).reshape(len(features), -1)
    return flat / np.maximum(np.linalg.norm(flat, axis=1, keepdims=True), 1e-12)


def compress_references(features: np.ndarray) -> np.ndarray:
    """Return int8 vectors, `MAX_REFERENCE_BYTES` at most: the rows of `features` if they fit, or k-means centroids."""
    references = l2_normalize(features)
    max_count = max(1, MAX_REFERENCE_BYTES // (references.shape[1] + REFERENCE_OVERHEAD_BYTES))
    if len(references := np.unique(references, axis=0)) > max_count:
        from sklearn.cluster import KMeans

        references = KMeans(max_count, random_state=0).fit(references).cluster_centers_
    # A cosine distance ignores each row's scale, so none is stored.
    return np.rint(127 * references / np.abs(references).max(axis=1, keepdims=True).clip(1e-12)).astype(np.int8)


def compute_nearest_distances(features: np.ndarray, references: np.ndarray) -> np.ndarray:
    """Return each row's cosine distance to the nearest of `references`."""
    return 1 - (l2_normalize(features) @ l2_normalize(references).T).max(axis=1)


@dataclass(frozen=True)
class SplitPredictions:
    """A model's predictions on one split. The field names are stored in `CALIBRATION_FILE`."""

    confidence: np.ndarray
    correct: np.ndarray
    distance: np.ndarray | None = None
    groups: np.ndarray | None = None  # small integers that are unique across splits


class Outcome(BaseModel):
    """The result of an abstention rule on one split."""

    image_count: int
    accepted_count: int
    correct_count: int  # of the accepted images
    interval: tuple[float, float] | None  # 95%, of the selective accuracy

    @classmethod
    def from_counts(cls, image_count: int, accepted_count: int, correct_count: int, effective_size: float) -> Self:
        interval = None
        if accepted_count:
            accuracy = correct_count / accepted_count
            low, min_error_rate = compute_lower_bound(np.array([accuracy, 1 - accuracy]), effective_size, 0.025)
            interval = (low, 1 - min_error_rate)
        return cls(
            image_count=image_count, accepted_count=accepted_count, correct_count=correct_count, interval=interval
        )

    @property
    def fractions(self) -> tuple[float, float | None]:
        """The coverage, and the selective accuracy unless the coverage is 0."""
        accuracy = self.correct_count / self.accepted_count if self.accepted_count else None
        return self.accepted_count / self.image_count, accuracy


def format_outcome(outcome: Outcome) -> str:
    coverage, accuracy = outcome.fractions
    text = f"coverage {coverage:.1%} ({outcome.accepted_count:,} of {outcome.image_count:,})"
    if outcome.interval is None:
        return text
    low, high = outcome.interval
    counts = f"{outcome.correct_count:,} of {outcome.accepted_count:,}"
    return f"{text}, selective accuracy {accuracy:.1%} ({counts}; 95% CI {low:.1%} to {high:.1%})"


class AbstentionRule(BaseModel):
    accuracy: float  # the target selective accuracy
    min_confidence: float
    max_distance: float | None
    confidence_level: float | None = None  # at which the target holds; None if it was a point estimate
    outcomes: dict[str, tuple[float, float | None]] = {}  # the `fractions` of `counts`
    counts: dict[str, Outcome] = {}  # by split

    def list_reasons(self, confidence: np.ndarray, distance: np.ndarray | None) -> list[str | None]:
        """Return why each image is rejected, or None. Distance comes first: out of distribution, confidence is moot."""
        reasons = np.full(len(confidence), None)
        reasons[confidence < self.min_confidence] = LOW_CONFIDENCE
        if self.max_distance is not None and distance is not None:
            reasons[distance > self.max_distance] = OUT_OF_DISTRIBUTION
        return list(reasons)

    def accepts(self, predictions: SplitPredictions) -> np.ndarray:
        return np.array([not reason for reason in self.list_reasons(predictions.confidence, predictions.distance)])

    def measure_outcome(self, predictions: SplitPredictions, weight: float = 1) -> Outcome:
        is_accepted, groups = self.accepts(predictions), predictions.groups
        assert groups is not None
        correct, correlation = predictions.correct[is_accepted], estimate_error_correlation(predictions.correct, groups)
        size = compute_effective_size(correct, groups[is_accepted], correlation) if is_accepted.any() else 0
        return Outcome.from_counts(len(groups), len(correct), int(correct.sum()), weight * size)

    def with_counts(self, counts: dict[str, Outcome]) -> Self:
        outcomes = {name: outcome.fractions for name, outcome in counts.items()}
        return self.model_copy(update={"counts": counts, "outcomes": outcomes})

    def describe_target(self) -> str:
        target = f"{100 * self.accuracy:g}% selective accuracy"
        if self.confidence_level is None:
            return f"{target} on the validation images, without a confidence bound"
        return f"{target}, with {self.confidence_level:.0%} confidence"

    def describe_thresholds(self) -> str:
        distance_clause = (
            f", or at a distance over {self.max_distance:.3f} from the training images" if self.max_distance else ""
        )
        return f"below a probability of {self.min_confidence:.6g}{distance_clause}"

    def __str__(self) -> str:
        lines = [f"  {name}: {format_outcome(outcome)}" for name, outcome in self.counts.items()]
        return "\n".join([f"For {self.describe_target()}: {UNSURE} {self.describe_thresholds()}.", *lines])


def check_accuracy(accuracy: float | None) -> None:
    if accuracy is not None and not 0 < accuracy < 1:
        raise WastebenchError(f"--accuracy must be a fraction in (0, 1), such as 0.95, not {accuracy:g}.")


@dataclass(frozen=True)
class CalibrationData:
    """The predictions on which abstention thresholds are selected and evaluated."""

    sets: Mapping[str, SplitPredictions]
    references: np.ndarray | None = None  # from `compress_references`

    def without_distances(self) -> CalibrationData:
        return CalibrationData({name: replace(predictions, distance=None) for name, predictions in self.sets.items()})

    def fit_rule(self, accuracy: float) -> AbstentionRule:
        """Select thresholds for `accuracy` on validation and out-of-fold predictions, and evaluate them on each set."""
        check_accuracy(accuracy)
        held_out = [self.sets[name] for name in ("val", OUT_OF_FOLD) if name in self.sets]
        rule = AbstentionRule(accuracy=accuracy, min_confidence=0, max_distance=None, confidence_level=1 - ALPHA)
        if distances := [predictions.distance for predictions in held_out if predictions.distance is not None]:
            quantile = np.quantile(np.concatenate(distances), DISTANCE_QUANTILE, method="higher")
            rule.max_distance = float(quantile) + PROBABILITY_TOLERANCE
        is_in_distribution = np.concatenate([rule.accepts(predictions) for predictions in held_out])
        confidence, correct, groups = (
            np.concatenate([getattr(predictions, field) for predictions in held_out])
            for field in ("confidence", "correct", "groups")
        )
        weight = OUT_OF_FOLD_WEIGHT if OUT_OF_FOLD in self.sets else 1
        search = ThresholdSearch(
            confidence[is_in_distribution], correct[is_in_distribution], groups[is_in_distribution], weight
        )
        if (threshold := search.select_threshold(accuracy)) is None:
            raise self._make_unsupported_error(accuracy, search, groups)
        rule.min_confidence = threshold - PROBABILITY_TOLERANCE
        return rule.with_counts(
            {
                name: rule.measure_outcome(predictions, weight if name == OUT_OF_FOLD else 1)
                for name, predictions in self.sets.items()
            }
        )

    def _make_unsupported_error(self, accuracy: float, search: ThresholdSearch, groups: np.ndarray) -> WastebenchError:
        kind = "validation and out-of-fold" if OUT_OF_FOLD in self.sets else "validation"
        max_target = floor(100 * search.compute_max_target()) / 100
        if (factor := search.estimate_sample_factor(accuracy)) is None:
            remedy = "At the observed accuracy no number of images would support it, so it needs a more accurate model."
        else:
            count = ceil(factor * len(groups))
            step = 10 ** max(0, floor(log10(count)) - 1)  # two significant digits
            remedy = f"At the same accuracy and group size, it needs about {ceil(count / step) * step:,} such images."
            remedy += "" if OUT_OF_FOLD in self.sets else " `evaluate --folds 5` lets the training images count."
        return WastebenchError(
            f"--accuracy {accuracy:g} can't be reached with {1 - ALPHA:.0%} confidence: the {len(groups):,} {kind} "
            f"images, in {len(np.unique(groups)):,} groups, support "
            f"{f'at most --accuracy {max_target:g}' if max_target else 'no target'}. {remedy}"
        )

    def save(self, file: Path) -> None:
        arrays = {
            f"{field}/{name}": array
            for name, predictions in self.sets.items()
            for field, array in vars(predictions).items()
        }
        arrays |= {"references": self.references, "format": np.array(CALIBRATION_FORMAT)}
        with file.open("wb") as stream:
            np.savez(stream, allow_pickle=False, **{name: array for name, array in arrays.items() if array is not None})

    @classmethod
    def load(cls, file: Path) -> Self:
        with np.load(file) as stored:
            if stored["format"] > CALIBRATION_FORMAT:
                raise WastebenchError(f"{file} is from a newer wastebench. Upgrade to open it.")
            names = [key.partition("/")[2] for key in stored if key.startswith("correct/")]
            sets = {
                name: SplitPredictions(*(stored.get(f"{field.name}/{name}") for field in fields(SplitPredictions)))
                for name in names
            }
            return cls(sets, stored.get("references"))
