"""Maps dataset names, as `evaluate` accepts them or as tables print them, to datasets and stored runs."""

import shlex
from collections.abc import Callable, Collection, Sequence
from contextlib import redirect_stderr, suppress
from dataclasses import replace
from io import StringIO
from pathlib import Path

from ..datasets.dataset import Dataset
from ..datasets.few_shot import draw_shots
from ..datasets.manifest import Manifest
from ..datasets.options import DEFAULT_OPTIONS, DatasetOptions, DatasetOrigin
from ..datasets.reference import DatasetReference, is_registered
from ..ingest.resolver import (
    DatasetName,
    is_custom_dataset,
    is_existing_source,
    list_class_names,
    resolve_as_test_set,
    resolve_dataset,
    resolve_given_splits,
)
from ..runs.storage import StoredRun, is_local_run, list_stored_runs
from ..utils.console import print_notice
from ..utils.errors import WastebenchError, format_truncated_list


def lookup_dataset(
    name: DatasetName,
    options: DatasetOptions = DEFAULT_OPTIONS,
    resolve: Callable[[DatasetName, DatasetOptions], Dataset] = resolve_dataset,
) -> Dataset:
    """Extends `resolve` to `NAME-sampleN`, `NAME@DIGEST` and the names of custom datasets that have stored runs."""
    if not isinstance(name, str) or _is_custom_source(name):
        return resolve(name, options)
    reference = DatasetReference.parse(name)
    if reference.sample_size is not None:
        return lookup_dataset(str(replace(reference, sample_size=None)), options, resolve).sample(reference.sample_size)
    if not is_registered(reference.name) and (origin := _find_origin(reference)):
        print_notice(f"{name} is {origin.source}")
        dataset = resolve(origin.source, origin.reading if options == DEFAULT_OPTIONS else options)
    else:
        dataset = resolve(str(reference) if is_registered(reference.base_name) else reference.name, options)
    reference.check_version(dataset.version)
    return dataset


def lookup_class_names(name: DatasetName, options: DatasetOptions) -> Collection[str]:
    """Extends `list_class_names` to the names that `lookup_dataset` accepts."""
    if isinstance(name, str) and not _is_custom_source(name):
        reference = replace(DatasetReference.parse(name), sample_size=None)
        origin = None if is_registered(reference.base_name) else _find_origin(reference)
        name = origin.source if origin else str(replace(reference, fold_count=None))
    return list_class_names(name, options)


def _is_custom_source(name: DatasetName) -> bool:
    return is_custom_dataset(name) and is_existing_source(str(name))


def _find_origin(reference: DatasetReference) -> DatasetOrigin | None:
    """Returns the origin of the newest run on `reference`, or on a sample or folds of it."""
    origins = []
    for run in list_stored_runs():
        if (origin := run.record.origin) and reference.matches_version(run.fingerprint.dataset_version):
            recorded = DatasetReference.parse(run.fingerprint.dataset)
            if reference.name in (run.fingerprint.dataset, replace(recorded, sample_size=None).name):
                origins.append(origin)
            elif reference.name == recorded.base_name:
                origins.append(replace(origin, reading=replace(origin.reading, folds=None)))
    if len(sources := dict.fromkeys(origin.source for origin in origins)) > 1:
        raise WastebenchError(f"{reference.name} is ambiguous: {format_truncated_list(sources)}. Pass the path.")
    return next(iter(origins), None)


def has_dataset_changed(run: StoredRun) -> bool:
    from ..ingest.custom_dataset import has_source_changed

    return (origin := run.record.origin) is not None and bool(origin.stamp) and has_source_changed(origin)


def to_dataset_names(datasets: DatasetName | Sequence[DatasetName]) -> list[str | Path]:
    """Returns what selects the runs on one dataset or several. A dataset object becomes `NAME@VERSION`."""
    names: list[str | Path] = []
    for name in datasets if isinstance(datasets, Sequence) and not isinstance(datasets, str) else [datasets]:
        if isinstance(name, str | Path):
            names.append(name)
        else:
            with redirect_stderr(StringIO()):  # omit the dataset summary
                dataset = resolve_dataset(name)
            names.append(str(DatasetReference(dataset.name, version=dataset.version)))
    return names


def filter_by_datasets(
    runs: Sequence[StoredRun], names: Sequence[str | Path], options: DatasetOptions
) -> list[StoredRun]:
    """Returns the runs on any dataset in `names`, or all if it is empty. A path selects its current version."""
    directories = {run.directory for name in to_dataset_names(names) for run in _filter_by_dataset(runs, name, options)}
    return [run for run in runs if run.directory in directories or not names]


def _filter_by_dataset(runs: Sequence[StoredRun], name: str | Path, options: DatasetOptions) -> list[StoredRun]:
    has_options = options != DEFAULT_OPTIONS
    if not _is_custom_source(name):
        reference = DatasetReference.parse(str(name))
        if not (has_options and is_registered(reference.name)):
            return [
                run
                for run in runs
                if run.fingerprint.dataset == reference.name
                and reference.matches_version(run.fingerprint.dataset_version)
                and (not has_options or _has_options(run, options))
            ]
    elif not has_options and (path_runs := _filter_by_path(runs, Path(name))):
        # A path without options falls back to the runs that had some.
        return [run for run in path_runs if _has_options(run, options)] or path_runs
    digest = resolve_dataset(name, options).manifest.digest
    return [run for run in runs if run.fingerprint.manifest_digest == digest]


def _has_options(run: StoredRun, options: DatasetOptions) -> bool:
    return run.record.origin is not None and run.record.origin.reading == options


def _filter_by_path(runs: Sequence[StoredRun], path: Path) -> list[StoredRun]:
    """Returns the runs on the current contents of `path`, except sample runs. Each origin is checked once."""
    path, runs = path.expanduser().resolve(), exclude_sample_runs(runs)
    unchanged_origins = {
        origin
        for origin, run in {run.record.origin: run for run in runs}.items()
        if origin and Path(origin.source).resolve() == path and not has_dataset_changed(run)
    }
    return [run for run in runs if run.record.origin in unchanged_origins]


def exclude_sample_runs(runs: Sequence[StoredRun]) -> list[StoredRun]:
    """Returns the runs that were made without `--sample`."""
    return [
        run
        for run in runs
        if run.record.registered_dataset or DatasetReference.parse(run.fingerprint.dataset).sample_size is None
    ]


def format_dataset_flags(
    names: Sequence[str | Path], options: DatasetOptions = DEFAULT_OPTIONS, split: str = "test"
) -> str:
    arguments = [argument for name in to_dataset_names(names) for argument in ("--dataset", str(name))]
    return shlex.join([*arguments, *options.flags, *(["--split", "val"] if split == "val" else [])])


def format_evaluate_command(
    entry_flags: str,
    datasets: Sequence[str | Path],
    options: DatasetOptions = DEFAULT_OPTIONS,
    *,
    split: str = "test",
    seeds: int | None = None,
    sample: int | None = None,
) -> str:
    """Returns a `wastebench evaluate` command line. `entry_flags` is already quoted. Submissions store this text."""
    parts = [
        "wastebench evaluate",
        entry_flags,
        format_dataset_flags(datasets, options),
        "" if sample is None else f"--sample {sample}",
        "--split val" if split == "val" else "",
        "" if seeds is None else f"--seeds {seeds}",
    ]
    return " ".join(filter(None, parts))


def get_saved_model_manifest(run: StoredRun) -> Manifest:
    """Returns the splits of the run's saved model: those of fold 0 if it has folds, and its few-shot draw."""
    manifest, fingerprint = run.read_manifest(), run.fingerprint
    return draw_shots(manifest.get_fold(0) if manifest.fold_count else manifest, fingerprint.shots, fingerprint.seed)


def get_published_dataset(run: StoredRun) -> Dataset:
    """Returns the release that a run without an origin used. Its images may not be fetched."""
    base_name = DatasetReference.parse(run.fingerprint.dataset).base_name
    return resolve_dataset(str(DatasetReference(base_name, version=run.fingerprint.dataset_version)))


def find_training_dataset(run: StoredRun) -> Dataset | None:
    """Like `find_run_dataset`, with the splits of the saved model."""
    return (dataset := find_run_dataset(run)) and replace(dataset, manifest=get_saved_model_manifest(run))


def find_run_dataset(run: StoredRun) -> Dataset | None:
    """Returns the run's dataset, or None unless all of its images are available locally. It downloads nothing."""
    from ..ingest.custom_dataset import find_indexed_store

    origin, manifest = run.record.origin, run.read_manifest()
    if origin and origin.stamp and not is_local_run(run):
        return None  # the path belongs to another machine
    required_hashes = {row.sha256 for row in manifest.rows}
    with suppress(WastebenchError), redirect_stderr(StringIO()):  # the run has already printed the dataset summary
        if origin is None:
            dataset = get_published_dataset(run)
        elif run.fingerprint.trained or has_dataset_changed(run):
            dataset = resolve_as_test_set(origin.source, origin.reading)
        else:
            resolve = resolve_dataset if "val" in manifest.splits else resolve_given_splits
            dataset = resolve(origin.source, origin.reading)
        if dataset.store.is_complete() and required_hashes <= set(dataset.store.list_hashes()):
            return replace(dataset, name=run.fingerprint.dataset, manifest=manifest)
    # The current readers may reject the source, or leave out images that an earlier release used.
    if origin and origin.stamp and (store := find_indexed_store(required_hashes)):
        return Dataset(run.fingerprint.dataset, run.fingerprint.dataset_version, manifest, store, origin=origin)
    return None
