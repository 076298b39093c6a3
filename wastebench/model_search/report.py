"""The result of `train`, and its description."""

import math
from pathlib import Path
from textwrap import shorten

from pydantic import BaseModel

from ..exports.record import ExportRecord
from ..plugin_api.protocols import Precision
from ..utils.console import format_bytes, format_latency, format_seconds
from ..utils.errors import WastebenchError
from .candidate import Candidate
from .comparison import Estimate
from .search import Search

MAX_OUTCOME_WIDTH = 70  # the progress messages and the JSON have the whole text


class CandidateResult(BaseModel):
    entry: str
    outcome: str  # "selected", "less accurate", or why it was skipped or rejected
    run_ids: list[str]  # one per completed fold
    held_out_count: int
    accuracy: float | None  # on its held-out images, without a correction for the selection
    first_fold_accuracy: float | None  # on the images that every fitted candidate has predicted
    extra_data_effect: Estimate | None  # its accuracy minus that of the same entry without --extra-train
    precision: Precision | None  # this and the next two are None unless it was exported
    size_bytes: int | None
    latency_seconds: float | None
    seconds: float


class TrainResult(BaseModel):
    entry: str
    run_id: str  # of the exported run
    file: Path
    accuracy: Estimate  # on held-out images, corrected for the selection
    test_accuracy: dict[str, float]  # the exported file's, by given test set
    is_refit: bool  # False if the first fold's model was exported, and then `warnings` says why
    training_count: int  # of the labeled images, without --extra-train
    warnings: list[str]
    seconds: float
    candidates: list[CandidateResult]
    export: ExportRecord


class SelectionError(WastebenchError):
    """No candidate could be exported. `candidates` says what happened to each."""

    def __init__(self, message: str, candidates: list[CandidateResult]) -> None:
        super().__init__(message)
        self.candidates = candidates


def list_candidate_results(search: Search, selected: Candidate | None) -> list[CandidateResult]:
    return [
        CandidateResult(
            entry=candidate.label,
            outcome="selected" if candidate is selected else candidate.rejection or "less accurate",
            run_ids=[fold.run_id for fold in candidate.folds],
            held_out_count=len(candidate.correct) if candidate.folds else 0,
            accuracy=candidate.correct.mean() if candidate.folds else None,
            first_fold_accuracy=(candidate.file or candidate.folds[0]).correct.mean() if candidate.folds else None,
            extra_data_effect=search.estimate_extra_data_effect(candidate),
            precision=candidate.file and candidate.file.precision,
            size_bytes=candidate.file and candidate.file.size_bytes,
            latency_seconds=candidate.file and candidate.file.latency_seconds,
            seconds=candidate.elapsed_seconds,
        )
        for candidate in sorted(search.candidates, key=lambda candidate: not candidate.folds)
    ]


def describe_failure(search: Search) -> str:
    """Say why no candidate was selected, with the smallest change of a budget that would admit one."""
    remedies, over_budget = [], []
    for candidate in search.candidates:
        file = candidate.file
        size, latency = (file.size_bytes, file.latency_seconds) if file else (candidate.spec.size_bytes, 0)
        is_skipped = not search.budgets.list_precisions(candidate.spec.size_bytes)
        if is_skipped or (file and search.budgets.describe_violation(size, latency)):
            excess = max(size / search.budgets.max_size_bytes, latency / search.budgets.max_latency_seconds)
            over_budget.append((excess, candidate.label, size, latency))
    if over_budget:
        _, label, size, latency = min(over_budget)
        cost = f"{format_bytes(size)} and {format_latency(latency)}" if latency else f"about {format_bytes(size)}"
        remedies.append(
            f"The nearest to the budgets is {label}, at {cost}: "
            f"pass {search.budgets.format_sufficient_flags(size, latency)}."
        )
    if late := [candidate for candidate in search.candidates if candidate.missing_seconds]:
        candidate = min(late, key=lambda candidate: candidate.missing_seconds)
        minutes = math.ceil(1.5 * (search.time_limit + candidate.missing_seconds) / 60)
        remedies.append(f"{candidate.label} needs more time: pass --time-limit {minutes}m.")
    if failed := [candidate for candidate in search.candidates if candidate.has_error]:
        candidate = max(failed, key=lambda candidate: candidate.correct.mean() if candidate.folds else 0)
        remedies = [f"{candidate.label} {candidate.rejection}", *([] if candidate.folds else remedies)]
    return " ".join(["No model was exported.", *remedies])


def format_accuracy(accuracy: Estimate) -> str:
    low, high = accuracy.interval
    return (
        f"{accuracy.value:.1%} (95% CI {low:.1%} to {high:.1%}), from {accuracy.image_count:,} held-out images in "
        f"{accuracy.group_count:,} groups, corrected for model selection"
    )


def format_candidate_table(candidates: list[CandidateResult]) -> tuple[list[list[str]], list[str]]:
    """Return the rows and the header, without the columns that are empty."""
    has_unequal_folds = len({item.held_out_count for item in candidates} - {0}) > 1
    rows = [
        {
            "candidate": item.entry,
            "images": f"{item.held_out_count:,}" if item.held_out_count else "",
            "accuracy": "" if item.accuracy is None else f"{item.accuracy:.1%}",
            "fold 1": f"{item.first_fold_accuracy:.1%}" if item.run_ids and has_unequal_folds else "",
            "extra data": _format_difference(item.extra_data_effect) if item.extra_data_effect else "",
            "precision": item.precision or "",
            "size": format_bytes(item.size_bytes) if item.size_bytes else "",
            "latency": format_latency(item.latency_seconds) if item.latency_seconds else "",
            "time": format_seconds(item.seconds) if item.seconds else "",
            "outcome": shorten(item.outcome, MAX_OUTCOME_WIDTH, placeholder=" …"),
        }
        for item in candidates
    ]
    header = [name for name in rows[0] if any(row[name] for row in rows)]
    return [[row[name] for name in header] for row in rows], header


def _format_difference(difference: Estimate) -> str:
    low, high = difference.interval
    return f"{100 * difference.value:+.1f} ({100 * low:+.1f} to {100 * high:+.1f})"
