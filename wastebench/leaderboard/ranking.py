"""Ranks the entries on one test set, for the leaderboard's pages and for reports."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from ..datasets.manifest import Manifest
from ..metrics.bootstrap import Bootstrap, compute_interval
from ..metrics.permutation_test import PermutationTest
from ..selection.dataset_lookup import format_evaluate_command
from ..utils.errors import WastebenchError, format_truncated_list
from .checkout import Checkout
from .corrupted_predictions import CLEAN
from .entry_results import EntryResults
from .submission import BASELINE, MIN_SEEDS, SHOT_COUNTS
from .verification import VerifiedSubmission


@dataclass(frozen=True)
class RankingRow:
    entry: EntryResults
    f1_interval: tuple[float, float] | None  # None if the test set has too few groups
    is_tied_with_best: bool  # not significantly different from the first row


@dataclass(frozen=True)
class Ranking:
    dataset: str
    version: str
    is_current: bool
    test_set: str
    manifest: Manifest
    group_count: int
    trusted: list[RankingRow]  # local runs, and submissions that a maintainer reproduced
    unverified: list[RankingRow]  # ranked separately, since the source of their predictions is unchecked
    title: str
    shots: int | None = None
    few_shot: dict[int, Ranking] = field(default_factory=dict)  # the same test set's rankings, by shot count

    @cached_property
    def robustness(self) -> Ranking | None:
        """Ranks the entries that have corruptions by their mean macro F1 over them. Its `manifest` is their sample."""
        if not (entries := [entry for entry in self.entries if entry.corrupted]):
            return None
        ranking = rank_entries([entry.stack_corruptions() for entry in entries], self.is_current)
        return replace(ranking, manifest=entries[0].corrupted[CLEAN].manifest, title=f"{self.title}, corrupted")

    @property
    def rows(self) -> list[RankingRow]:
        return self.trusted + self.unverified

    @property
    def entries(self) -> list[EntryResults]:
        return [row.entry for row in self.rows]

    def format_size(self) -> str:
        return f"{len(self.manifest.splits[self.test_set]):,} images in {self.group_count:,} groups."

    def format_warnings(self) -> list[str]:
        """Returns each distinct warning once, after the labels of the entries that have it."""
        labels_by_warning: dict[str, list[str]] = {}
        for entry in self.entries:
            for warning in entry.warnings:
                labels_by_warning.setdefault(warning, []).append(entry.label)
        return [f"{format_truncated_list(labels)}: {warning}" for warning, labels in labels_by_warning.items()]


def compute_ranks(rows: Sequence[RankingRow]) -> list[int]:
    """Returns the dense rank of each of the sorted `rows`: equal scores share a rank."""
    scores = list(dict.fromkeys(row.entry.f1_macro for row in rows))
    return [scores.index(row.entry.f1_macro) + 1 for row in rows]


def select_best_of_families(entries: Sequence[EntryResults]) -> set[str]:
    """Returns the names of the baseline and of each family's first entry in the sorted `entries`."""
    first_by_family = {entry.family: entry.name for entry in reversed(entries)}
    return {*first_by_family.values(), *(entry.name for entry in entries if entry.label == BASELINE)}


def rank_entries(entries: Sequence[EntryResults], is_current: bool) -> Ranking:
    """Sorts `entries` of one test set and shot count by macro F1. `is_current` is whether its release is the newest."""
    first = entries[0]
    bootstrap, test = Bootstrap(first.manifest, first.test_set), PermutationTest(first.manifest, first.test_set)

    def build_rows(unsorted: Iterable[EntryResults]) -> list[RankingRow]:
        tier = sorted(unsorted, key=lambda entry: (-entry.f1_macro, not entry.is_local, entry.name))
        is_paired = bool(first.shots) and all(entry.seeds == tier[0].seeds for entry in tier)
        ties = test.find_ties_with_first([entry.predicted_classes for entry in tier], is_paired) if tier else []
        intervals = [compute_interval(bootstrap.compute_replicates(entry.predicted_classes).f1_macro) for entry in tier]
        return [
            RankingRow(entry, interval if test.has_enough_groups else None, is_tied)
            for entry, interval, is_tied in zip(tier, intervals, ties, strict=True)
        ]

    return Ranking(
        first.dataset,
        first.version,
        is_current,
        first.test_set,
        first.manifest,
        bootstrap.group_count,
        trusted=build_rows(entry for entry in entries if entry.is_trusted),
        unverified=build_rows(entry for entry in entries if not entry.is_trusted),
        title=f"{first.dataset if is_current else first.dataset_label}: {first.test_set}"
        + (f", {first.shots}-shot" if first.shots else ""),
        shots=first.shots,
    )


def select_submitted_results(
    submissions: Sequence[VerifiedSubmission], dataset: str, manifest: Manifest, test_set: str, shots: int | None = None
) -> list[EntryResults]:
    return [
        results
        for submission in submissions
        for results in submission.all_results
        if (results.dataset, results.manifest.digest, results.test_set, results.shots)
        == (dataset, manifest.digest, test_set, shots)
    ]


def rank_submissions(checkout: Checkout, submissions: Sequence[VerifiedSubmission]) -> list[Ranking]:
    """Returns a ranking for each test set that has submissions, with the current releases first."""
    rankings = []
    for dataset, releases in checkout.releases.items():
        for index, (_, manifest) in enumerate(releases):
            for test_set in manifest.test_sets:
                entries = select_submitted_results(submissions, dataset, manifest, test_set)
                few_shot = {
                    shots: rank_entries(few_shot_entries, is_current=index == 0)
                    for shots in SHOT_COUNTS
                    if (few_shot_entries := select_submitted_results(submissions, dataset, manifest, test_set, shots))
                }
                if index == 0 and (entries or few_shot) and not any(entry.label == BASELINE for entry in entries):
                    command = format_evaluate_command(f"--model {BASELINE}", [dataset], seeds=MIN_SEEDS)
                    raise WastebenchError(
                        f"The table of {dataset} needs its baseline. "
                        f"Run `{command}`, then `wastebench submit --model {BASELINE}`."
                    )
                if entries:
                    rankings.append(replace(rank_entries(entries, is_current=index == 0), few_shot=few_shot))
    return sorted(rankings, key=lambda ranking: not ranking.is_current)
