"""Decides which candidate to fit next, within the time limit, and which one to export."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from ..execution.deadline import DeadlineError
from ..exports.record import ExportRecord
from ..tracking.store import is_fatal_error
from ..utils.console import format_bytes, format_latency, format_seconds, print_notice
from ..utils.errors import WastebenchError
from .budgets import Budgets
from .candidate import Candidate, FitResult, Trainer
from .comparison import Comparison, Estimate

CHEAP_FRACTION = 0.1  # of the time limit. Folds that take longer wait until every candidate has had its first
DEFAULT_EXPORT_SECONDS = 40  # until one is measured
EXPORT_MARGIN = 1.5  # the final export also selects thresholds, and is never interrupted
RUN_OVERHEAD_SECONDS = 1
MIN_WIN_RATE = 0.05  # a candidate that wins fewer bootstrap resamples gets no further expensive fold
RESUME_ADVICE = "Run the command again to refit; finished work is reused"


class Selection(NamedTuple):
    candidate: Candidate
    accuracy: Estimate
    export: ExportRecord
    refit_obstacle: str  # why the first fold's model was exported instead of a refit, or ""


@dataclass
class Search:
    candidates: list[Candidate]
    trainer: Trainer
    budgets: Budgets
    groups: np.ndarray  # of the held-out images
    fold_count: int
    time_limit: float
    start_time: float
    get_time: Callable[[], float] = time.monotonic
    test_count: int = 0  # the images of given test sets, on which the exported file is scored
    _cached_names: set[str] = field(default_factory=set)

    def run(self) -> Selection | None:
        """Return the exported candidate, or None if every candidate has a `rejection`."""
        pending = []
        for candidate in self.candidates:
            if not self.budgets.list_precisions(candidate.spec.size_bytes):
                self._reject(candidate, f"skipped: about {format_bytes(candidate.spec.size_bytes)} exceeds --max-size")
            elif not candidate.rejection:
                pending.append(candidate)
        while pending:
            candidate = self._choose_next(pending)
            pending.remove(candidate)
            self._try_candidate(candidate, pending)
        self._add_expensive_folds()
        for candidate in self._contenders:
            with self._attribute_to(candidate, "rejected"):
                self.trainer.check_target(candidate)
        while leader := self._find_leader():
            with self._attribute_to(leader):
                return self._refit_and_export(leader)
        return None

    @property
    def _contenders(self) -> list[Candidate]:
        return [candidate for candidate in self.candidates if candidate.folds and not candidate.rejection]

    def _compare(self, candidates: Sequence[Candidate]) -> Comparison:
        return Comparison([candidate.correct for candidate in candidates], self.groups)

    def _choose_next(self, pending: list[Candidate]) -> Candidate:
        """Return the cheapest candidate that is not a fallback for a pending one."""
        models = {candidate.spec.model for candidate in pending}
        ready = [item for item in pending if models.isdisjoint(set(item.spec.fallback_for) - {item.spec.model})]
        return min(ready or pending, key=lambda candidate: self._estimate_seconds(candidate, [0]))

    def _try_candidate(self, candidate: Candidate, pending: list[Candidate]) -> None:
        preferred_models = set(candidate.spec.fallback_for) - {candidate.spec.model}
        if preferred := [other.spec.model for other in self._contenders if other.spec.model in preferred_models]:
            self._reject(candidate, f"skipped: a fallback for {preferred[0]}")
            return
        deadline = self._get_deadline() - self._estimate_export_seconds(candidate)
        available, required = deadline - self.get_time(), self._estimate_seconds(candidate, [0])
        if required and required > available:
            candidate.missing_seconds = required - available
            self._reject(candidate, f"skipped: one fit takes about {format_seconds(required)}, past --time-limit")
            return
        variant = next((other for other in pending if other.is_variant_of(candidate)), None)
        if variant and self._prefers_extra_data() is variant.uses_extra_data:
            variant_seconds = self._estimate_seconds(variant, [0])
            if variant_seconds <= available < required + variant_seconds + variant.spec.fit_seconds:
                effect = "helped" if variant.uses_extra_data else "did not help"
                self._reject(candidate, f"skipped: time for one variant, and the extra data {effect} other models")
                return
        self._print_progress(f"{candidate.label}: validating")
        with self._attribute_to(candidate):
            self._fit_folds(candidate, [0], deadline)
            folds = range(1, self.fold_count)
            if self._estimate_seconds(candidate, folds) <= min(
                CHEAP_FRACTION * self.time_limit, deadline - self.get_time()
            ):
                with suppress(DeadlineError):
                    self._fit_folds(candidate, folds, deadline)
        self._find_leader()

    def _prefers_extra_data(self) -> bool | None:
        """Whether --extra-train has raised accuracy so far, or None before any candidate was fitted both ways."""
        differences = [
            difference.value * difference.image_count
            for candidate in self.candidates
            if (difference := self.estimate_extra_data_effect(candidate))
        ]
        return sum(differences) > 0 if differences else None

    def estimate_extra_data_effect(self, candidate: Candidate) -> Estimate | None:
        """Return the accuracy that `candidate` gains from --extra-train, if it was also fitted without."""
        for other in self.candidates:
            if candidate.uses_extra_data and other.is_variant_of(candidate) and candidate.folds and other.folds:
                # The runs' predictions, since only one of the two may have been exported.
                correct = [np.concatenate([fold.correct for fold in item.folds]) for item in (candidate, other)]
                return Comparison(correct, self.groups).estimate_difference(0, 1)
        return None

    def _add_expensive_folds(self) -> None:
        """Spend the remaining time on the candidates that may still win, starting with those with the fewest folds."""
        while self._find_leader():
            contenders, deadline = self._contenders, self._get_deadline()
            comparison = self._compare(contenders)
            win_rates = dict(zip(contenders, comparison.compute_win_rates(), strict=True))
            win_rates[contenders[comparison.best_index]] = 1
            affordable = [
                candidate
                for candidate in contenders
                if len(candidate.folds) < self.fold_count
                and win_rates[candidate] >= MIN_WIN_RATE
                and self._estimate_seconds(candidate, [len(candidate.folds)]) <= max(0, deadline - self.get_time())
            ]
            if not affordable:
                return
            candidate = min(affordable, key=lambda item: (len(item.folds), -win_rates[item]))
            self._print_progress(f"{candidate.label}: fold {len(candidate.folds) + 1} of {self.fold_count}")
            with self._attribute_to(candidate):
                try:
                    self._fit_folds(candidate, [len(candidate.folds)], deadline)
                except DeadlineError:
                    return

    def _fit_folds(self, candidate: Candidate, folds: Sequence[int], deadline: float) -> None:
        candidate.folds += self.trainer.fit(candidate, folds, deadline)
        self._cached_names.update(candidate.spec.cached_seconds)

    def _find_leader(self) -> Candidate | None:
        """Return the most accurate candidate that meets the budgets. Only a candidate that leads is ever exported."""
        while contenders := self._contenders:
            best = contenders[self._compare(contenders).best_index]
            if best.file:
                return best
            with self._attribute_to(best):
                self._measure_candidate(best)
        return None

    def _measure_candidate(self, candidate: Candidate) -> None:
        """Find the most exact precision that meets the budgets, or reject `candidate`."""
        deadline = self.start_time + self.time_limit - EXPORT_MARGIN * self._estimate_export_seconds(candidate)
        for precision in self.budgets.list_precisions(candidate.spec.size_bytes):
            start_time = self.get_time()
            candidate.file = file = self.trainer.measure(candidate, precision, deadline)
            candidate.export_seconds = self.get_time() - start_time + self.test_count * file.latency_seconds
            self._print_progress(
                f"{candidate.label}: {candidate.correct.mean():.1%} on {len(candidate.correct):,} held-out images; "
                f"{format_bytes(file.size_bytes)} and {format_latency(file.latency_seconds)} in {file.precision}"
            )
            if not (violation := self.budgets.describe_violation(file.size_bytes, file.latency_seconds)):
                return
        self._reject(candidate, f"rejected: {violation}")

    def _refit_and_export(self, leader: Candidate) -> Selection:
        accuracy = _deduct_quantization_loss(self._compare(self._contenders).estimate_accuracy(), leader)
        deadline = self.start_time + self.time_limit - EXPORT_MARGIN * self._estimate_export_seconds(leader)
        required = self._estimate_seconds(leader, [None])
        obstacle = f"a refit takes about {format_seconds(required)}, past --time-limit. {RESUME_ADVICE}"
        if required <= max(0, deadline - self.get_time()):
            self._print_progress(f"{leader.label}: refitting on all labeled images")
            try:
                self.trainer.fit(leader, [None], deadline)
                return Selection(leader, accuracy, self.trainer.export(leader, None, accuracy), "")
            except DeadlineError:
                obstacle = f"the refit was stopped at --time-limit. {RESUME_ADVICE}"
            except WastebenchError as error:
                if is_fatal_error(error):
                    raise
                obstacle = f"the refit was rejected: {str(error).removesuffix('.')}"
        self._print_progress(f"{leader.label}: exporting the first fold's model")
        return Selection(leader, accuracy, self.trainer.export(leader, 0, accuracy), obstacle)

    def _get_deadline(self) -> float:
        """Return when validation must end, so that the leader can be exported and, if time allows at all, refitted."""
        leader, deadline = self._find_leader(), self.start_time + self.time_limit
        deadline -= EXPORT_MARGIN * self._estimate_export_seconds(leader)
        refit_seconds = self._estimate_seconds(leader, [None]) if leader else 0
        return deadline - refit_seconds if self.get_time() + refit_seconds <= deadline else deadline

    def _estimate_seconds(self, candidate: Candidate, folds: Sequence[int | None]) -> float:
        """Return the expected time of the `folds` that aren't stored. A finished fold corrects the plugin's figures."""
        spec = candidate.spec
        if not (fit_count := sum(not self.trainer.is_finished(candidate, fold) for fold in folds)):
            return 0
        fit_seconds = _estimate_fit_seconds(candidate, candidate.folds[-1]) if candidate.folds else spec.fit_seconds
        uncached_seconds = sum(value for name, value in spec.cached_seconds.items() if name not in self._cached_names)
        return fit_count * (fit_seconds + RUN_OVERHEAD_SECONDS) + uncached_seconds

    def _estimate_export_seconds(self, candidate: Candidate | None) -> float:
        if candidate and candidate.export_seconds is not None:
            return candidate.export_seconds
        measured = [other.export_seconds for other in self.candidates if other.export_seconds is not None]
        return max([min(DEFAULT_EXPORT_SECONDS, self.time_limit / 10), *measured])

    @contextmanager
    def _attribute_to(self, candidate: Candidate, error_prefix: str = "failed") -> Iterator[None]:
        """Add the block's time to `candidate`, and reject `candidate` if the block fails."""
        start_time = self.get_time()
        try:
            yield
        except DeadlineError:
            candidate.missing_seconds = self.time_limit  # unknown, so the advice is to double the limit
            self._reject(candidate, "stopped at --time-limit; it resumes if the command is run again")
        except WastebenchError as error:
            if is_fatal_error(error):
                raise
            candidate.has_error = True
            self._reject(candidate, f"{error_prefix}: {error}")
        finally:
            candidate.elapsed_seconds += self.get_time() - start_time

    def _reject(self, candidate: Candidate, reason: str) -> None:
        candidate.rejection = reason
        self._print_progress(f"{candidate.label}: {reason}")

    def _print_progress(self, message: str) -> None:
        elapsed, limit = (divmod(round(value), 60) for value in (self.get_time() - self.start_time, self.time_limit))
        print_notice(f"[{elapsed[0]}:{elapsed[1]:02} of {limit[0]}:{limit[1]:02}] {message}")


def _deduct_quantization_loss(accuracy: Estimate, candidate: Candidate) -> Estimate:
    """Apply the exported file's loss on the first fold to the other folds, which only their runs have predicted."""
    assert candidate.file
    first_fold_loss = max(0, float(candidate.folds[0].correct.mean() - candidate.file.correct.mean()))
    loss = first_fold_loss * (1 - len(candidate.file.correct) / accuracy.image_count)
    low, high = accuracy.interval
    return replace(accuracy, value=max(0, accuracy.value - loss), interval=(max(0, low - loss), high))


def _estimate_fit_seconds(candidate: Candidate, fold: FitResult) -> float:
    """Return the part of `fold`'s uncached time that another fit would repeat."""
    fit_seconds, cached_seconds = candidate.spec.fit_seconds, sum(candidate.spec.cached_seconds.values())
    return fold.uncached_seconds * (fit_seconds / (fit_seconds + cached_seconds) if cached_seconds else 1)
