"""`compare`: the difference between two entries, with a bootstrap confidence interval and a permutation test."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from math import inf
from pathlib import Path
from typing import Unpack

from ..datasets.options import DatasetKeywords, DatasetOptions
from ..ingest.resolver import DatasetName
from ..leaderboard.corrupted_predictions import CLEAN, CORRUPTION_NAMES
from ..leaderboard.entry_results import EntryResults, align_draws, align_test_sets, find_common_rows
from ..leaderboard.results_lookup import find_results
from ..metrics.bootstrap import ALPHA, Bootstrap, compute_interval
from ..metrics.permutation_test import PermutationTest
from ..selection.dataset_lookup import format_dataset_flags, has_dataset_changed, to_dataset_names
from ..selection.query import RunQuery, to_run_reference
from ..utils.console import print_notice
from ..utils.errors import WastebenchError, format_truncated_list

type ResultsPair = tuple[EntryResults, EntryResults]


@dataclass(frozen=True)
class Difference:
    first: float
    second: float
    difference: float  # second minus first
    interval: tuple[float, float] | None  # None if the test set has too few groups
    p: float
    significant: bool


@dataclass(frozen=True)
class Comparison:
    dataset: str
    dataset_version: str
    test_set: str
    entries: tuple[str, str]
    run_ids: tuple[list[str], list[str]]  # empty for a submission
    seeds: tuple[int, int]
    metrics: dict[str, Difference]
    f1_by_class: dict[str, tuple[float, float]]
    n_test: int
    shots: tuple[int | None, int | None]
    paired_draws: bool  # each seed of the first was trained on the same draw as that of the second
    second_dataset: str | None  # `NAME@VERSION`, if the second was evaluated on another version
    corruptions: dict[str, dict[str, Difference]] = field(default_factory=dict)  # by corruption and metric


def compare(
    first: object,
    second: object,
    *,
    datasets: DatasetName | Sequence[DatasetName] = (),
    split: str = "test",
    repo: str | Path | None = None,
    **dataset_options: Unpack[DatasetKeywords],
) -> list[Comparison]:
    """Compares on each common test set. `first` and `second` are entries, run ids, results or submissions."""
    options = DatasetOptions(**dataset_options)
    dataset_names = to_dataset_names(datasets)
    texts = [to_run_reference(first), to_run_reference(second)]
    first, second = texts
    # Beside "X (5-shot)", a plain name is the full training set. Two plain names pair every shot count.
    any_shots = not any("-shot)" in text or "--shots" in text for text in texts)
    query = RunQuery("", datasets=dataset_names, options=options, split=split, any_shots=any_shots)
    operands = [find_results(replace(query, text=text), repo) for text in texts]
    pairs = [pair for pair in product(operands[0], operands[1]) if _can_compare(*pair)]
    pairs = [pair for pair in pairs if pair[0].shots == pair[1].shots] or pairs
    if not pairs:
        first_datasets, second_datasets = (
            format_truncated_list(dict.fromkeys(results.dataset_label for results in operand)) or "no such set"
            for operand in operands
        )
        raise WastebenchError(
            f"{first} ({first_datasets}) and {second} ({second_datasets}) have no test set in common. "
            f"Evaluate both with {format_dataset_flags(dataset_names or ['NAME'], options, split)}."
        )
    distinct_pairs = [pair for pair in pairs if not _find_shared_source(*pair)]
    if not distinct_pairs:
        raise WastebenchError(
            f"{first} and {second} both select {_find_shared_source(*pairs[0])}, which can't be compared with itself. "
            "Name two different entries or runs, or evaluate one on a dataset that the other has."
        )
    selected = sorted(_select_pairs(distinct_pairs), key=lambda pair: [results.shots or inf for results in pair])
    return [_build_comparison(*align_draws(*pair)) for pair in selected]


def _can_compare(first: EntryResults, second: EntryResults) -> bool:
    """Whether both are on one test set, or on overlapping test sets of one dataset."""
    is_same_role = first.test_set == second.test_set or _is_transfer(first) or _is_transfer(second)
    return first.test_set_key == second.test_set_key or (
        first.dataset == second.dataset and is_same_role and bool(find_common_rows(first, second))
    )


def _is_transfer(results: EntryResults) -> bool:
    return bool(results.runs and results.runs[0].fingerprint.trained)


def _select_pairs(pairs: list[ResultsPair]) -> list[ResultsPair]:
    """Prefers, for each dataset, one version to two, and one test set to two."""

    def get_distance(pair: ResultsPair) -> tuple[bool, bool]:
        return pair[0].version != pair[1].version, pair[0].test_set != pair[1].test_set

    def get_versions(pair: ResultsPair) -> tuple[str, str]:
        return pair[0].version, pair[1].version

    selected: list[ResultsPair] = []
    for dataset in dict.fromkeys(first.dataset for first, _ in pairs):
        candidates = [pair for pair in pairs if pair[0].dataset == dataset]
        distance = min(map(get_distance, candidates))
        candidates = [pair for pair in candidates if get_distance(pair) == distance]
        if distance[0]:
            newest = max(candidates, key=lambda pair: (_get_start_time(pair[1]), _get_start_time(pair[0])))
            selected += [pair for pair in candidates if get_versions(pair) == get_versions(newest)]
        else:
            selected += _select_latest_versions(candidates)
    return selected


def _get_start_time(*operands: EntryResults) -> float:
    return max((run.start_time for results in operands for run in results.runs), default=0)


def _find_shared_source(first: EntryResults, second: EntryResults) -> str | None:
    """Describes a run or submission that is in both operands."""
    if first.submission_directory and first.submission_directory == second.submission_directory:
        return f"the submission {first.submission_directory.name}"
    second_ids = {run.id for run in second.runs}
    return next((str(run) for run in first.runs if run.id in second_ids), None)


def _select_latest_versions(pairs: list[ResultsPair]) -> list[ResultsPair]:
    """Keeps one version of each dataset: the one that matches its files, or else the most recently evaluated."""
    versions: dict[tuple[str, str], dict[str, EntryResults]] = {}
    for results, _ in sorted(pairs, key=lambda pair: _get_start_time(*pair), reverse=True):
        origin = results.runs[0].record.origin if results.runs else None
        by_label = versions.setdefault((results.dataset, origin.source if origin else ""), {})
        by_label.setdefault(results.dataset_label, results)
    selected_labels = set()
    for by_label in versions.values():
        outdated = {
            label for label, results in by_label.items() if results.runs and has_dataset_changed(results.runs[0])
        }
        selected_labels.add(label := min(by_label, key=outdated.__contains__))
        if label in outdated:
            print_notice(f"{label} is an old version: its files have changed since. Evaluate both again to update.")
        if others := [other for other in by_label if other != label]:
            print_notice(
                f"Comparing on {label}. Both also ran on {format_truncated_list(others)}; name one with --dataset."
            )
    return [pair for pair in pairs if pair[0].dataset_label in selected_labels]


def compute_differences(first: EntryResults, second: EntryResults) -> dict[str, Difference]:
    """Returns `second` minus `first`, by metric. Both must be on the same test set."""
    bootstrap, test = Bootstrap(first.manifest, first.test_set), PermutationTest(first.manifest, first.test_set)
    first_replicates = bootstrap.compute_replicates(first.predicted_classes)
    second_replicates = bootstrap.compute_replicates(second.predicted_classes)
    differences = {}
    (p_values,) = test.compute_p_values(first.predicted_classes, [second.predicted_classes], _are_paired(first, second))
    for metric, p in p_values.items():
        replicates = getattr(second_replicates, metric) - getattr(first_replicates, metric)
        interval = compute_interval(replicates) if test.has_enough_groups else None
        first_mean, second_mean = first.compute_mean(metric), second.compute_mean(metric)
        differences[metric] = Difference(first_mean, second_mean, second_mean - first_mean, interval, p, p < ALPHA)
    return differences


def _are_paired(first: EntryResults, second: EntryResults) -> bool:
    """Whether both trained on the same few-shot draws, or on nested ones."""
    sources = [(results, results.runs[0].fingerprint.trained if results.runs else None) for results in (first, second)]
    trained_on = {trained.data if trained else results.dataset_label for results, trained in sources}
    return bool(first.shots and second.shots) and first.seeds == second.seeds and len(trained_on) == 1


def _compare_corruptions(first: EntryResults, second: EntryResults) -> dict[str, dict[str, Difference]]:
    """Compares the corrupted test sets that every run has, with the Bonferroni correction over them."""
    clean = [results.corrupted[CLEAN] for results in (first, second) if results.corrupted]
    if not clean:
        return {}
    if [results.seeds for results in clean] != [first.seeds, second.seeds] or clean[0].manifest != clean[1].manifest:
        print_notice("Corruptions are not compared: every seed of both needs --corruptions on the same test set.")
        return {}
    return {
        name: {
            metric: replace(result, p=(p := min(1.0, result.p * len(CORRUPTION_NAMES))), significant=p < ALPHA)
            for metric, result in compute_differences(first.corrupted[name], second.corrupted[name]).items()
        }
        for name in CORRUPTION_NAMES
    }


def _build_comparison(first: EntryResults, second: EntryResults) -> Comparison:
    corruptions = _compare_corruptions(first, second)
    first, second = align_test_sets(first, second)
    manifest = first.manifest
    class_names = [manifest.class_names[label] for label in sorted(set(manifest.split_labels[first.test_set]))]
    return Comparison(
        first.dataset,
        first.version,
        first.test_set,
        (first.qualified_label, second.qualified_label),
        ([run.id for run in first.runs], [run.id for run in second.runs]),
        (first.seed_count, second.seed_count),
        compute_differences(first, second),
        {name: (first.compute_class_f1(name), second.compute_class_f1(name)) for name in class_names},
        len(manifest.splits[first.test_set]),
        (first.shots, second.shots),
        _are_paired(first, second),
        None if first.dataset_label == second.dataset_label else second.dataset_label,
        corruptions,
    )
