"""Selects a report's entries, and removes absolute paths, which reveal user names and directory layouts."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path, PureWindowsPath
from typing import Any

from ..datasets.options import DEFAULT_OPTIONS
from ..datasets.reference import DatasetReference
from ..leaderboard.checkout import Checkout
from ..leaderboard.entry_results import EntryResults
from ..leaderboard.ranking import Ranking, rank_entries, select_submitted_results
from ..leaderboard.results_lookup import find_results, load_local_results
from ..leaderboard.verification import verify_submissions
from ..plugin_api.plugin_manager import get_plugin_manager
from ..runs.result import Result
from ..runs.storage import StoredRun, list_stored_runs
from ..selection.dataset_lookup import exclude_sample_runs, format_dataset_flags, format_evaluate_command
from ..selection.query import RunQuery, to_run_reference
from ..utils.console import SHORT_ID_LENGTH
from ..utils.errors import WastebenchError, format_truncated_list

type EntryReference = str | Path | Result | Mapping[str, Any] | Sequence[EntryReference]

ELLIPSIS = ".../"
_ROOT = r"(?:file:/+|[A-Za-z]:[\\/]+|\\\\+|/(?!/))"
# A directory's name may contain spaces, but no `=`, `, ` or ` --`, which separate parameters and list items.
_DIRECTORY = r"""(?![\s'"])(?:(?!, | --)[^\\/=\n])+(?<![\s'"(\[,:])[\\/]+"""
_PARENT_DIRECTORIES = re.compile(rf"""(?<![^\s'"=,:;(\[]){_ROOT}(?:{_DIRECTORY})+""")


def redact_paths(text: str) -> str:
    """Replaces the parent directories of each POSIX, Windows or `file:` path within `text` by `ELLIPSIS`."""
    return _PARENT_DIRECTORIES.sub(ELLIPSIS, text)


def shorten_path(path: str, prefix: str = ELLIPSIS) -> str:
    """Returns `prefix` and the last component if `path` is absolute. Unlike `redact_paths`, allows any character."""
    parsed_path = PureWindowsPath(path)  # which accepts either separator
    return prefix + parsed_path.name if parsed_path.root else path


def select_entries(references: EntryReference, query: RunQuery, repo: str | Path | None) -> list[EntryResults]:
    """Without `references`, returns every local entry. Runs on a sample then count only if there are no others."""
    if items := _flatten_references(references):
        texts = [to_run_reference(item) for item in items if not isinstance(item, Result | Mapping)]
        # As one list of ids, so that an entry's seeds stay together.
        run_ids = dict.fromkeys(to_run_reference(item) for item in items if isinstance(item, Result | Mapping))
        texts += [",".join(run_ids)] if run_ids else []
        entries = [entry for text in texts for entry in find_results(replace(query, text=text, any_shots=True), repo)]
    else:
        runs = query.filter_runs([run for run in list_stored_runs() if not run.record.inputs_changed])
        entries = load_local_results(exclude_sample_runs(runs) or runs, query.split)
    if not entries:
        hint = " For runs without a test set, pass --split val." if query.split == "test" else ""
        raise WastebenchError(f"There is no finished run to report on. `wastebench runs` lists all runs.{hint}")
    return entries


def _flatten_references(references: EntryReference) -> list[object]:
    if isinstance(references, list | tuple):
        return [item for reference in references for item in _flatten_references(reference)]
    return [references]


def restrict_to_local_test_sets(entries: Sequence[EntryResults]) -> list[EntryResults]:
    """An entry's name also selects its submission, whose other datasets would add columns to a summary."""
    local_keys = {entry.test_set_key for entry in entries if entry.is_local}
    submissions_on_local_sets = {entry.name for entry in entries if entry.test_set_key in local_keys}
    local_labels = {entry.label for entry in entries if entry.is_local}
    return [
        entry
        for entry in entries
        if entry.test_set_key in local_keys
        or not (entry.name in submissions_on_local_sets or entry.label in local_labels)
    ]


def select_baseline(
    reference: EntryReference, entries: Sequence[EntryResults], query: RunQuery, repo: str | Path | None
) -> list[EntryResults]:
    """Returns the baseline's results on the test sets of `entries`."""
    test_set_keys = {entry.test_set_key for entry in entries}
    results = [entry for entry in select_entries(reference, query, repo) if entry.test_set_key in test_set_keys]
    if not results:
        datasets = format_truncated_list(dict.fromkeys(entry.dataset_label for entry in entries))
        raise WastebenchError(f"--baseline has no result on the report's test sets. Evaluate it on {datasets}.")
    return results


def get_trained_on(entry: EntryResults) -> str | None:
    trained = entry.runs[0].fingerprint.trained if entry.runs else None
    return trained.data if trained else None


def get_short_name(entry: EntryResults) -> str:
    return entry.name[:SHORT_ID_LENGTH] if entry.is_local else entry.name


def is_zero_shot(model: str) -> bool:
    spec = get_plugin_manager().find_loader_spec(model)
    return spec is not None and not getattr(spec.cls, "needs_training", spec.needs_training)


def find_curve_ends(
    entries: Sequence[EntryResults], checkout: Checkout, include_leaderboard: bool
) -> list[EntryResults]:
    """Returns the results that may end the learning curves of the few-shot `entries`, in order of preference."""
    if not (few_shot_runs := [entry.runs[0] for entry in entries if entry.shots and entry.runs]):
        return []
    labels = {(run.fingerprint.manifest_digest, run.fingerprint.entry) for run in few_shot_runs}
    families = {(run.fingerprint.manifest_digest, run.record.family) for run in few_shot_runs}
    selected_runs = {
        (run.fingerprint.manifest_digest, run.fingerprint.entry)
        for entry in entries
        for run in entry.runs
        if not entry.shots
    }

    def is_end(run: StoredRun) -> bool:
        fingerprint = run.fingerprint
        key = fingerprint.manifest_digest, fingerprint.entry
        if fingerprint.shots or run.record.inputs_changed or key in selected_runs:
            return False
        return key in labels or ((key[0], run.record.family) in families and is_zero_shot(fingerprint.model.name))

    ends = [entry for entry in entries if entry.is_local and not entry.shots]
    ends += load_local_results([run for run in list_stored_runs() if is_end(run)])
    if include_leaderboard:
        submissions = verify_submissions(checkout, {run.fingerprint.dataset for run in few_shot_runs})
        ends += [entry for submission in submissions for entry in submission.results.values() if entry.is_trusted]
    return ends


def build_rankings(
    entries: Sequence[EntryResults], checkout: Checkout, include_leaderboard: bool, shots: int | None = None
) -> list[Ranking]:
    """Returns a ranking for each test set of those `entries` whose shot count is `shots`."""
    entries = [entry for entry in entries if entry.shots == shots]
    by_test_set: dict[tuple[object, ...], list[EntryResults]] = {}
    for entry in sorted(entries, key=lambda entry: entry.dataset):
        by_test_set.setdefault((entry.test_set_key, get_trained_on(entry)), []).append(entry)
    submissions = verify_submissions(checkout, {entry.dataset for entry in entries}) if include_leaderboard else []
    rankings = []
    for group in by_test_set.values():
        first = group[0]
        submitted = select_submitted_results(submissions, first.dataset, first.manifest, first.test_set, shots)
        unique_entries = {entry.name: entry for entry in [*group, *submitted]}.values()
        is_current = first.dataset in checkout.datasets and checkout.datasets[first.dataset][1] == first.manifest
        ranking = rank_entries(_prepare_for_display(unique_entries), is_current)
        if trained_on := get_trained_on(first):
            ranking = replace(ranking, title=f"{ranking.title}, trained on {trained_on}")
        rankings.append(ranking)
    return rankings


def _prepare_for_display(entries: Collection[EntryResults]) -> list[EntryResults]:
    """Adds commands and warnings, without absolute paths. Labels that differed only in a path get their run's id."""
    label_counts = Counter(map(redact_paths, {entry.label for entry in entries}))
    prepared = []
    for entry in entries:
        label = redact_paths(entry.label)
        if label_counts[label] > 1:
            label += f" ({get_short_name(entry)})"
        command = _format_command(entry.runs) if entry.is_local else redact_paths(entry.command)
        warnings = merge_warnings(entry.runs)
        prepared.append(replace(entry, label=label, command=command, warnings=warnings))
    return prepared


def merge_warnings(runs: Sequence[StoredRun]) -> list[str]:
    """Returns each distinct warning once, with its seeds unless every run has it."""
    seeds_by_warning: dict[str, list[int]] = {}
    for run in runs:
        for warning in run.record.warnings:
            seeds_by_warning.setdefault(redact_paths(warning), []).append(run.fingerprint.seed)
    return [
        warning if len(seeds) >= len(runs) else f"seed {format_truncated_list(sorted(seeds))}: {warning}"
        for warning, seeds in seeds_by_warning.items()
    ]


def _format_command(runs: Sequence[StoredRun]) -> str:
    """Returns the command line that reproduces `runs`."""
    fingerprint, origin = runs[0].fingerprint, runs[0].record.origin
    entry_flags = redact_paths(fingerprint.flags)  # not the full command: a --group-by pattern may look like a path
    datasets = [shorten_path(origin.source, prefix="./") if origin else fingerprint.dataset]
    options = origin.reading if origin else DEFAULT_OPTIONS
    sample = DatasetReference.parse(fingerprint.dataset).sample_size if origin else None
    dataset_flags = format_dataset_flags(datasets, options) + (f" --sample {sample}" if sample else "")
    if fingerprint.trained:
        is_export = fingerprint.model.name == "export" and "file" in fingerprint.params
        model = f"DIR/{fingerprint.params['file']}" if is_export else fingerprint.trained.run_id[:SHORT_ID_LENGTH]
        return f"wastebench test {model} {dataset_flags}  # with the same --split, --map and --merge"
    if runs[0].record.self_reported:
        return f"wastebench score FILE {entry_flags} {dataset_flags} --seed N"
    seeds = 1 + max(run.fingerprint.seed for run in runs)
    return format_evaluate_command(entry_flags, datasets, options, split=fingerprint.split, seeds=seeds, sample=sample)
