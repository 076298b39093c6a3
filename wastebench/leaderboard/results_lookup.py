"""Finds the results that a query names, among local runs and submissions."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ..datasets.manifest import Manifest
from ..datasets.reference import DatasetReference
from ..runs.storage import StoredRun
from ..selection.dataset_lookup import format_dataset_flags
from ..selection.entry_name import SUBMITTED_SUFFIX
from ..selection.query import (
    NoRunsError,
    RunQuery,
    find_runs_by_ids,
    format_choices,
    group_runs,
    select_entry_runs,
    select_seed_group,
)
from ..utils.console import print_notice
from ..utils.errors import WastebenchError
from .checkout import Checkout
from .entry_results import EntryResults
from .submission import DIRECTORY_NAME_PATTERN, METADATA_FILE
from .verification import read_submission, verify_submission


def find_results(query: RunQuery, repo: str | Path | None) -> list[EntryResults]:
    """`query.text` is a submission's path, a run id or an entry.

    For an entry, returns its local results, and its submitted results on the test sets that those lack.
    """
    if "/" in query.text and Path(query.text, METADATA_FILE).is_file():
        directory = Path(query.text).resolve()
        return _load_submitted_results(query, Checkout.find_or_installed(repo or directory.parents[2]), directory)
    if runs := find_runs_by_ids(query.text):
        return load_local_results(query.filter_runs(runs), query.split)
    checkout = Checkout.find_or_installed(repo)
    submitted = find_submitted_results(query, checkout)
    if query.text.strip().endswith(SUBMITTED_SUFFIX):
        if not submitted:
            flags = format_dataset_flags(query.datasets, split=query.split or "test")
            scope = f" for {flags}" if flags else ""
            raise WastebenchError(
                f"{checkout.submissions} has no submission of {query.name.label}{scope}. "
                f"Omit{SUBMITTED_SUFFIX} to use local runs, or pass --repo PATH."
            )
        return submitted
    try:
        runs = select_entry_runs(query, {results.manifest.digest for results in submitted})
    except NoRunsError:
        if not submitted:
            raise
        return submitted
    local = load_local_results(runs, query.split)
    local_keys = {(results.test_set_key, results.shots) for results in local}
    return local + [results for results in submitted if (results.test_set_key, results.shots) not in local_keys]


def load_local_results(runs: Sequence[StoredRun], split: str | None = "test") -> list[EntryResults]:
    """Returns the results of one seed group for each entry, shot count and dataset in `runs`."""
    if split == "val":  # each draw has other validation images, unless they are the reported set
        runs = [run for run in runs if not run.fingerprint.shots or run.fingerprint.split == "val"]
    groups = group_runs(runs, lambda run: (run.label, run.fingerprint.manifest_digest)).values()
    manifests: dict[tuple[str, ...], Manifest] = {}
    results = []
    for seed_runs in map(select_seed_group, groups):
        if (key := (seed_runs[0].fingerprint.manifest_digest, *seed_runs[0].record.class_names)) not in manifests:
            manifests[key] = seed_runs[0].read_manifest()
        results += _load_seed_group(seed_runs, manifests[key], split)
    return results


def _load_seed_group(runs: Sequence[StoredRun], manifest: Manifest, split: str | None) -> list[EntryResults]:
    return [
        EntryResults.from_runs([run for run in runs if test_set in run.record.scores], manifest, test_set)
        for test_set in dict.fromkeys(name for run in runs for name in run.record.scores)
        if (test_set == "val") == (split == "val")
    ]


def find_submitted_results(query: RunQuery, checkout: Checkout) -> list[EntryResults]:
    """`query.text` is the name of a submission's directory, or its entry."""
    if DIRECTORY_NAME_PATTERN.fullmatch(query.text) and (directory := checkout.submissions / query.text).is_dir():
        return _load_submitted_results(query, checkout, directory)
    name, matches = query.name, []
    if name.trained_on:
        return []
    for directory in sorted(checkout.submissions.glob("*/")):
        with suppress(WastebenchError):
            submission = read_submission(directory)
            augment, params = submission.augment, submission.params
            if name.matches(submission.model, augment, params) and name.matches_exactly(augment, params):
                matches.append(directory)
    if others := [directory.name for directory in matches[1:]]:
        print_notice(f"Using the submission {matches[0].name}. These also match {name.label}:{format_choices(others)}")
    return _load_submitted_results(query, checkout, matches[0], name.shots) if matches else []


def _load_submitted_results(
    query: RunQuery, checkout: Checkout, directory: Path, shots: int | None = None
) -> list[EntryResults]:
    if query.split == "val":
        return []
    references = [DatasetReference.parse(str(name)) for name in query.datasets]
    return [
        results
        for results in verify_submission(checkout, directory).all_results
        if results.shots == shots or (query.any_shots and not shots)
        if not references
        or any(
            reference.name == results.dataset and reference.matches_version(results.version) for reference in references
        )
    ]
