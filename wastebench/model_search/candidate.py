"""A candidate's state during a search, and the operations that the search needs."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np

from ..exports.record import ExportRecord
from ..plugin_api.candidates import CandidateSpec
from ..plugin_api.protocols import Precision
from .comparison import Estimate


class FitResult(NamedTuple):
    run_id: str
    uncached_seconds: float
    correct: np.ndarray  # for each held-out image of the fold; empty for the refit


class FileMeasurement(NamedTuple):
    requested_precision: Precision
    precision: Precision  # that the model's `export` wrote
    size_bytes: int
    latency_seconds: float
    correct: np.ndarray  # the file's own predictions on the first fold


@dataclass(eq=False)
class Candidate:
    spec: CandidateSpec
    entry: str  # the label of `spec`'s entry
    uses_extra_data: bool = False
    folds: list[FitResult] = field(default_factory=list)  # the first folds, in order
    file: FileMeasurement | None = None  # the last one exported from the first fold's model
    export_seconds: float | None = None
    elapsed_seconds: float = 0
    rejection: str = ""  # why it can't be selected
    has_error: bool = False  # whether `rejection` is the message of an error
    missing_seconds: float = 0  # how much more time it needed, if that is why it was rejected

    @property
    def label(self) -> str:
        return f"{self.entry} (extra data)" if self.uses_extra_data else self.entry

    @property
    def correct(self) -> np.ndarray:
        """Which held-out predictions are correct. The exported file's replace those of the run that it came from."""
        first_fold = self.file or self.folds[0]
        return np.concatenate([first_fold.correct, *(fold.correct for fold in self.folds[1:])])

    def is_variant_of(self, other: Candidate) -> bool:
        """Whether the two differ only in the use of --extra-train."""
        return self.entry == other.entry and self.uses_extra_data != other.uses_extra_data


class Trainer(Protocol):
    """A `fold` of None is the refit. A method with a `deadline` raises `DeadlineError` when it passes."""

    def is_finished(self, candidate: Candidate, fold: int | None) -> bool:
        """Whether the run is stored, so that it takes no time."""

    def fit(self, candidate: Candidate, folds: Sequence[int | None], deadline: float) -> list[FitResult]: ...

    def measure(self, candidate: Candidate, precision: Precision, deadline: float) -> FileMeasurement:
        """Export the first fold's model to a temporary file."""

    def check_target(self, candidate: Candidate) -> None:
        """Raise `WastebenchError` unless the held-out predictions support --accuracy."""

    def export(self, candidate: Candidate, fold: int | None, accuracy: Estimate) -> ExportRecord:
        """Write the output directory, or raise `WastebenchError` if the file exceeds a budget."""
