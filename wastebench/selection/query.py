"""Selects stored runs by directory, id or entry name, and prints which runs it selected."""

import os
import re
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from ..datasets.options import DEFAULT_OPTIONS, DatasetOptions
from ..fingerprint.staleness import StalenessChecker, describe_staleness
from ..plugin_api.parameters import get_parameters
from ..plugin_api.plugin_manager import get_plugin_manager
from ..plugin_api.specs import AugmentationSpec, ModelSpec
from ..runs.record import RECORD_FILE, RunRecord
from ..runs.storage import StoredRun, list_stored_runs
from ..tracking.store import TrackingError, get_configured_uri
from ..tracking.tracker import MODEL_TAG, Tracker
from ..utils.console import print_notice
from ..utils.errors import WastebenchError, format_suggestion, format_truncated_list
from ..utils.files import hash_json
from .dataset_lookup import exclude_sample_runs, filter_by_datasets, format_evaluate_command
from .entry_name import EntryName

RUN_ID_PATTERN = re.compile("[0-9a-f]{6,32}")
MAX_LISTED_CHOICES = 8


class NoRunsError(WastebenchError):
    pass


class AmbiguousEntryError(NoRunsError):
    """No entry matches a name exactly, and validation scores can't select among the partial matches."""


@dataclass(frozen=True)
class RunQuery:
    """The arguments of a command that select runs."""

    text: str
    augment: str | None = None
    params: Mapping[str, Any] | None = None
    datasets: Sequence[str | Path] = ()
    options: DatasetOptions = DEFAULT_OPTIONS
    split: str | None = None  # None matches any split
    any_shots: bool = False  # whether a name without shots also matches few-shot runs

    @property
    def name(self) -> EntryName:
        return EntryName.parse(self.text).with_overrides(self.augment, self.params or {})

    def format_command(self, name: EntryName | None = None) -> str:
        flags = (name or self.name).flags
        return format_evaluate_command(flags, self.datasets, self.options, split=self.split or "test", seeds=3)

    def filter_runs(self, runs: Sequence[StoredRun]) -> list[StoredRun]:
        """Returns the runs that were scored on this query's datasets and split."""
        scored = [
            run
            for run in runs
            if self.split is None or any((name == "val") == (self.split == "val") for name in run.record.scores)
        ]
        return filter_by_datasets(scored, self.datasets, self.options) if scored else []


def to_run_reference(value: object) -> str:
    """Returns the text that selects `value`: a path, a `Result`, a `list_runs` row, an export, or a list of results."""
    if isinstance(value, str | Path):
        return str(value)
    if isinstance(directory := getattr(value, "directory", None), Path):
        return str(directory)
    items = value if isinstance(value, list | tuple) else [value]
    rows = [item if isinstance(item, Mapping) else getattr(item, "__dict__", {}) for item in items]
    if not rows or not all("run_id" in row and "entry" in row for row in rows):
        raise WastebenchError(
            f"Expected an entry, a run id, a path, a Result or a non-empty list of Results, not {type(value).__name__}."
        )
    if len(entries := dict.fromkeys(row["entry"] for row in rows)) > 1:
        raise WastebenchError(f"Expected the results of one entry, not of {format_truncated_list(entries)}.")
    if not all(row["run_id"] for row in rows):
        raise WastebenchError(f"A result of {rows[0]['entry']} was not stored as a run, so it can't be selected.")
    return ",".join(dict.fromkeys(row["run_id"] for row in rows))


def group_runs[K: Hashable](runs: Iterable[StoredRun], key: Callable[[StoredRun], K]) -> dict[K, list[StoredRun]]:
    groups: dict[K, list[StoredRun]] = {}
    for run in runs:
        groups.setdefault(key(run), []).append(run)
    return groups


def _group_by_entry(runs: Iterable[StoredRun]) -> dict[str, list[StoredRun]]:
    return group_runs(runs, lambda run: run.fingerprint.entry)


def format_choices(choices: Sequence[object]) -> str:
    overflow = ["and more; `wastebench runs` lists all"] if len(choices) > MAX_LISTED_CHOICES else []
    return "".join(f"\n  {choice}" for choice in [*choices[:MAX_LISTED_CHOICES], *overflow])


def find_runs_by_ids(text: str, runs: Sequence[StoredRun] | None = None) -> list[StoredRun]:
    """Returns the runs of the comma-separated ids in `text`, or nothing if it is not a list of ids."""
    ids = text.lower().replace(" ", "").split(",")
    if not all(map(RUN_ID_PATTERN.fullmatch, ids)):
        return []
    runs = list_stored_runs() if runs is None else runs
    matches = {run_id: _find_run_by_prefix(run_id, runs) for run_id in ids}
    if len(ids) > 1 and (missing_ids := [run_id for run_id, run in matches.items() if not run]):
        raise WastebenchError(f"No finished run has the id {missing_ids[0]}. `wastebench runs` lists them.")
    return list({run.id: run for run in matches.values() if run}.values())


def find_run_by_id(text: str, runs: Sequence[StoredRun] | None = None) -> StoredRun | None:
    return next(iter(find_runs_by_ids(text, runs)), None)


def _find_run_by_prefix(text: str, runs: Sequence[StoredRun]) -> StoredRun | None:
    """Returns the run whose id starts with `text`, or None. A model of that name takes precedence."""
    if get_plugin_manager().get_provider(ModelSpec, text):
        return None
    matches = [run for run in runs if any(run_id.startswith(text) for run_id in run.ids)]
    if not matches and get_configured_uri() and len(text) == 32:
        Tracker().fetch_by_id(text)
        matches = [run for run in list_stored_runs() if text in run.ids]
    if len(matches) > 1:
        raise WastebenchError(
            f"Several run ids start with {text}. Use a longer prefix:{format_choices([run.id for run in matches])}"
        )
    return next(iter(matches), None)


def _find_run_in_directory(text: str) -> StoredRun | None:
    directory = Path(text).expanduser()
    if not directory.is_dir():
        return None
    record_files = [*directory.glob(RECORD_FILE)] or [*directory.glob(f"*/{RECORD_FILE}")]
    run_directories = [file.parents[1] for file in record_files]
    if len(run_directories) == 1:
        return StoredRun(run_directories[0].resolve(), RunRecord.read(run_directories[0]))
    if run_directories:
        raise WastebenchError(f"{directory} holds several runs. Choose one:{format_choices(run_directories)}")
    if text.startswith((".", "/", "~")) or text.endswith(("/", os.sep)):
        raise WastebenchError(f"{directory} is neither a run directory, which has {RECORD_FILE}, nor an export.")
    return None  # a plugin's project directory may have the name of its model


def filter_by_entry(name: EntryName, runs: Iterable[StoredRun]) -> list[StoredRun]:
    ignorable: set[str] = set()
    if name.params and (model := get_plugin_manager().find_loader_spec(name.model)):
        ignorable |= get_parameters(model).keys()
    if name.params and get_plugin_manager().get_provider(AugmentationSpec, augment := name.augment or "none"):
        ignorable |= get_parameters(get_plugin_manager().find_spec(AugmentationSpec, augment)).keys()
    return [
        run
        for run in runs
        if name.matches(
            run.fingerprint.model.name, run.fingerprint.augmentation.name, run.fingerprint.settings, ignorable
        )
        and name.shots in (None, run.fingerprint.shots)
        and (name.trained_on is None or name.trained_on in _list_training_names(run))
    ]


def _list_training_names(run: StoredRun) -> tuple[str, ...]:
    trained = run.fingerprint.trained
    return (trained.data, trained.data.rpartition("@")[0]) if trained else ()


def _find_matching_entries(query: RunQuery) -> tuple[dict[str, list[StoredRun]], str | None]:
    """Returns the runs of every entry that matches `query`, and the label of the exact match, if there is one."""
    name = query.name
    try:
        Tracker().fetch_tagged(MODEL_TAG, hash_json(name.model))
    except TrackingError as error:
        print_notice(f"Using local runs only. {error}")
    all_runs = list_stored_runs()
    runs = filter_by_entry(name, (run for run in all_runs if not run.record.inputs_changed))
    scored_runs = query.filter_runs(runs)
    entries = _group_by_entry(run for run in scored_runs if query.any_shots or run.fingerprint.shots == name.shots)
    if not entries and scored_runs:
        labels = sorted({run.label for run in scored_runs})
        raise NoRunsError(
            f"{name.label} has only few-shot runs. Run `{query.format_command()}`, or name one:{format_choices(labels)}"
        )
    if not entries:
        raise _make_no_runs_error(query, runs, all_runs)
    parameter_counts = {
        entry: len(run.fingerprint.params)
        for entry, (run, *_) in entries.items()
        if name.matches_exactly(run.fingerprint.augmentation.name, run.fingerprint.params)
    }
    return entries, max(parameter_counts, key=parameter_counts.__getitem__, default=None)


def _make_no_runs_error(query: RunQuery, entry_runs: Sequence[StoredRun], all_runs: Sequence[StoredRun]) -> NoRunsError:
    name = query.name
    models = {run.fingerprint.model.name for run in all_runs}
    if name.model not in models and not get_plugin_manager().get_provider(ModelSpec, name.model):
        hint = format_suggestion(
            name.model, [*models, *(spec.name for spec in get_plugin_manager().list_specs(ModelSpec))]
        )
        return NoRunsError(f"No finished run has the id or model {name.model!r}.{hint} `wastebench runs` lists them.")
    other_datasets = dict.fromkeys(
        f"{run.fingerprint.dataset_label} ({', '.join(run.record.reported_sets)})" for run in entry_runs
    )
    detail = f" there, only on {', '.join(list(other_datasets)[:MAX_LISTED_CHOICES])}" if other_datasets else ""
    is_val_only = query.split == "test" and any(run.record.scores.keys() == {"val"} for run in entry_runs)
    hint = " For the scores of a dataset without a test set, pass --split val." if is_val_only else ""
    return NoRunsError(f"There is no finished run of {name.label}{detail}. Run `{query.format_command()}`.{hint}")


def select_best_entry(f1_by_entry: Mapping[str, float]) -> str:
    """Returns the entry with the highest score. Ties go to the shortest label, so to the default parameters."""
    return min(f1_by_entry, key=lambda entry: (-round(f1_by_entry[entry], 10), len(entry), entry))


def compute_validation_f1(runs: Sequence[StoredRun]) -> dict[str, float]:
    """Returns each entry's mean macro F1 over seeds and over the validation sets that all entries share, if any.

    `runs` is newest first. An entry counts with its newest seed group on each dataset. Entries with stale code count
    only if no entry has current code.
    """
    seed_groups: dict[str, dict[Hashable, dict[int, StoredRun]]] = {}
    newest_runs: dict[tuple[str, Hashable], StoredRun] = {}
    for run in [run for run in runs if not run.fingerprint.shots] or runs:
        entry, dataset = run.fingerprint.entry, (run.fingerprint.manifest_digest, run.fingerprint.shots)
        if "val" in run.record.scores:
            newest = newest_runs.setdefault((entry, dataset), run)
            if run.fingerprint.seed_group == newest.fingerprint.seed_group:
                seed_groups.setdefault(entry, {}).setdefault(dataset, {}).setdefault(run.fingerprint.seed, run)
    checker = StalenessChecker()
    current_entries = {entry for (entry, _), run in newest_runs.items() if not checker.describe_staleness(run.record)}
    candidates = {entry: seed_groups[entry] for entry in current_entries} or seed_groups
    shared_datasets = set.intersection(*map(set, candidates.values())) if candidates else set()
    return {
        entry: fmean(
            fmean(run.record.scores["val"].metrics["f1_macro"] for run in by_dataset[dataset].values())
            for dataset in shared_datasets
        )
        for entry, by_dataset in candidates.items()
        if shared_datasets
    }


def _select_on_validation(runs: Sequence[StoredRun], default_entry: str | None = None) -> str:
    """Returns the best entry on validation. Without validation scores, returns `default_entry` or raises."""
    entries = _group_by_entry(runs)
    if len(entries) == 1:
        return next(iter(entries))
    f1_by_entry = compute_validation_f1(runs)
    if not f1_by_entry:
        if default_entry in entries:
            return default_entry
        choices = sorted(runs[0].fingerprint.flags for runs in entries.values())
        raise AmbiguousEntryError(
            f"Several entries match, and they share no validation set. Choose one:{format_choices(choices)}"
        )
    best = select_best_entry(f1_by_entry)
    message = f"Selected {best}, of {len(entries)} entries, by validation macro F1 ({100 * f1_by_entry[best]:.1f})."
    if excluded := sorted(entries.keys() - f1_by_entry.keys()):
        message += f" Excluded, with stale code or no validation scores: {format_truncated_list(excluded)}."
    if default_entry in entries and default_entry != best:
        message += f' For the default parameters, write "{default_entry} +none".'
    print_notice(message)
    return best


def _is_bare_name(name: EntryName) -> bool:
    return not name.params and name.augment is None


def select_entry_runs(query: RunQuery, submitted_digests: Collection[str] = ()) -> list[StoredRun]:
    """Returns the runs, newest first, of the exact match of `query`, or else of the best match on validation.

    On the manifests in `submitted_digests`, a submission matches the name exactly, so no partial match replaces it.
    """
    entries, exact = _find_matching_entries(query)
    if exact is not None:
        if _is_bare_name(query.name) and len(entries) > 1:
            f1_by_entry = compute_validation_f1(exclude_sample_runs([run for runs in entries.values() for run in runs]))
            if f1_by_entry and (best := select_best_entry(f1_by_entry)) != exact:
                print_notice(f'Using {exact} with its default parameters. For the best on validation, write "{best}".')
        return entries[exact]
    runs = [
        run for runs in entries.values() for run in runs if run.fingerprint.manifest_digest not in submitted_digests
    ]
    entries = _group_by_entry(runs)
    if not entries:
        raise NoRunsError(f"There is no finished run of {query.name.label}. Run `{query.format_command()}`.")
    candidates = exclude_sample_runs(runs) or runs
    if len({run.fingerprint.entry for run in candidates}) == 1:
        print_notice(
            f"Using {candidates[0].fingerprint.entry}, the only entry with runs that matches {query.name.label}."
        )
    return entries[_select_on_validation(candidates)]


def select_seed_group(
    runs: Sequence[StoredRun], is_enough: Callable[[list[StoredRun]], bool] = bool
) -> list[StoredRun]:
    """Returns one run per seed, from one seed group of `runs`: an entry's runs on one dataset, newest first.

    It prefers a group for which `is_enough` is true, then one with current code, then the newest.
    """
    seed_groups = [
        [seed_runs[0] for _, seed_runs in sorted(group_runs(group, lambda run: run.fingerprint.seed).items())]
        for group in group_runs(runs, lambda run: run.fingerprint.seed_group).values()
    ]
    selected = min(seed_groups, key=lambda group: (not is_enough(group), bool(describe_staleness(group[0].record))))
    report_staleness(selected[0])
    if excluded := [
        group[0]
        for group in seed_groups
        if group is not selected and group[0].fingerprint.split == selected[0].fingerprint.split
    ]:
        print_notice(
            f"Using {selected[0]} and its other seeds. Excluded, with other code or settings:{format_choices(excluded)}"
        )
    return selected


def report_staleness(run: StoredRun) -> None:
    if changes := describe_staleness(run.record):
        print_notice(f"The {run} was made with stale code: {changes}.")


def select_run_with_model(query: RunQuery) -> StoredRun:
    """Returns the run with that directory or id, or an entry's newest run. Sample runs are the last resort.

    A bare model name or a partial name selects the best entry on validation, on the dataset of the newest run.
    """
    return select_runs_with_models(query, all_seeds=False)[0]


def select_runs_with_models(query: RunQuery, all_seeds: bool = True) -> list[StoredRun]:
    """Returns the run of `select_run_with_model` and then, for an entry's name or a list of ids, the other seeds."""
    run = _find_run_in_directory(query.text)
    runs, alternatives = [run] if run else find_runs_by_ids(query.text), []
    if len(seed_groups := group_runs(runs, lambda run: run.fingerprint.seed_group)) > 1:
        choices = format_choices([group[0] for group in seed_groups.values()])
        raise WastebenchError(f"These runs differ in more than their seeds. Choose one:{choices}")
    if not runs:
        entries, exact = _find_matching_entries(query)
        matches = sorted((run for runs in entries.values() for run in runs), key=lambda run: -run.start_time)
        usable = [run for run in matches if run.has_model] or matches
        preferred = exclude_sample_runs(usable) or usable
        is_bare_name = _is_bare_name(query.name)
        candidates = [] if is_bare_name else [run for run in usable if run.fingerprint.entry == exact]
        candidates = exclude_sample_runs(candidates) or candidates or preferred
        dataset_digest = candidates[0].fingerprint.manifest_digest
        candidates = [run for run in candidates if run.fingerprint.manifest_digest == dataset_digest]
        entry = _select_on_validation(candidates, exact if is_bare_name else None)
        run = next(run for run in candidates if run.fingerprint.entry == entry)
        seed_group = [other for other in candidates if other.fingerprint.seed_group == run.fingerprint.seed_group]
        runs = [seed_runs[0] for seed_runs in group_runs(seed_group, lambda run: run.fingerprint.seed).values()]
        by_entry_and_dataset = group_runs(
            [run, *usable], lambda run: (run.fingerprint.entry, run.fingerprint.dataset_label)
        )
        alternatives = [runs[0] for runs in by_entry_and_dataset.values()][1:]
    runs = runs if all_seeds else runs[:1]
    if missing := [run for run in runs if not run.has_model]:
        raise WastebenchError(f"There is no saved model of {missing[0]} on this machine.")
    other_seeds = sorted(run.fingerprint.seed for run in runs[1:])
    seeds = f" and those of seed {format_truncated_list(other_seeds)}" if other_seeds else ""
    hint = f". For another run, pass its id or --dataset:{format_choices(alternatives)}" if alternatives else ""
    print_notice(f"Using {runs[0]}{seeds}{hint}")
    report_staleness(runs[0])
    return runs
