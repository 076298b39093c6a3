"""Sets `level_with_best` and `best_on_validation` on a grid's results, separately for each shot count."""

from collections.abc import Sequence
from statistics import fmean

from ..datasets.manifest import Manifest
from ..metrics.permutation_test import PermutationTest
from ..metrics.predictions import read_predictions
from ..runs.result import Result, group_by_entry
from ..selection.query import select_best_entry
from ..utils.console import print_notice
from .job import Job


def _compute_mean_f1(entry_results: Sequence[Result]) -> float:
    return fmean(result.metrics["f1_macro"] for result in entry_results)


def annotate_results(results: Sequence[Result], jobs: Sequence[Job]) -> None:
    manifests = {(job.dataset.name, job.dataset.version): job.dataset.manifest for job in jobs}
    tables: dict[tuple[str, str, str, int | None], list[list[Result]]] = {}
    for entry_results in group_by_entry(results):
        first = entry_results[0]
        tables.setdefault((first.dataset, first.dataset_version, first.test_set, first.shots), []).append(entry_results)
    for (dataset, version, test_set, _), entries in tables.items():
        if len(entries) > 1:
            _annotate_ties(sorted(entries, key=_compute_mean_f1, reverse=True), manifests[dataset, version], test_set)
            _annotate_best_on_validation(entries)


def _annotate_ties(ranked: list[list[Result]], manifest: Manifest, test_set: str) -> None:
    """Flags the entries that are not significantly different from `ranked[0]` (paired permutation test)."""
    classes = [
        [read_predictions(result.predictions, manifest, split=test_set)[test_set].classes for result in entry_results]
        for entry_results in ranked
    ]
    for entry_results, is_tied in zip(
        ranked, PermutationTest(manifest, test_set).find_ties_with_first(classes), strict=True
    ):
        for result in entry_results:
            result.level_with_best = is_tied


def _annotate_best_on_validation(entries: list[list[Result]]) -> None:
    """Flags each model's entry with the best validation macro F1, over parameters and augmentations together."""
    sweeps: dict[str, dict[str, list[Result]]] = {}
    for entry_results in entries:
        sweeps.setdefault(entry_results[0].model, {})[entry_results[0].entry] = entry_results
    for model, sweep in sweeps.items():
        if len(sweep) == 1:
            continue
        f1_by_entry = {
            entry: fmean(scores)
            for entry, entry_results in sweep.items()
            if (scores := [result.val_metrics["f1_macro"] for result in entry_results if result.val_metrics])
        }
        if f1_by_entry:
            for result in sweep[select_best_entry(f1_by_entry)]:
                result.best_on_validation = True
        else:
            print_notice(
                f"{entries[0][0].dataset} has no validation set, so no entry of {model} is selected as the best."
            )
