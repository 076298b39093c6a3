"""Expands a command's models, datasets and seeds into fingerprinted jobs."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from ..datasets.dataset import Dataset
from ..datasets.fetching import FetchError, ensure_fetched
from ..datasets.few_shot import list_shortfalls
from ..datasets.options import DEFAULT_OPTIONS, DatasetOptions
from ..datasets.pool import EXTRA, POOL_FLAGS, UNLABELED
from ..ingest.resolver import DatasetName
from ..runs.entry import AugmentationName, Entry, EntryRequest, ModelName, expand_requests
from ..selection.dataset_lookup import lookup_dataset
from ..selection.entry_name import EntryName
from ..selection.query import find_run_by_id
from ..utils.console import print_notice
from ..utils.errors import WastebenchError, format_truncated_list
from .job import Job, reads_pool
from .pools import PoolSources

MAX_SEEDS = 1000
MAX_SHOT_COUNTS = 100


def plan_jobs(
    models: Sequence[ModelName],
    datasets: Sequence[DatasetName],
    augments: Sequence[AugmentationName],
    params: Mapping[str, Any],
    seeds: int,
    split: Literal["test", "val"],
    *,
    tsne: bool = False,
    sample: int | None = None,
    shots: Sequence[object] = (),
    dataset_options: DatasetOptions = DEFAULT_OPTIONS,
    unfetched: set[str] | None = None,
    unlabeled: str | Path | None = None,
    extra_train: Sequence[DatasetName] = (),
) -> tuple[list[Job], list[str]]:
    """Returns the jobs, and an error message per plugin or dataset that is unavailable.

    All names are validated before any download. `unfetched` collects the manifest digests of datasets whose download
    failed, so that later calls don't retry them.
    """
    if not 1 <= seeds <= MAX_SEEDS:
        raise WastebenchError(f"--seeds must be from 1 to {MAX_SEEDS:,}, not {seeds}.")
    if split not in ("test", "val"):
        raise WastebenchError(f"--split must be test or val, not {split!r}.")
    shot_counts = _parse_shots(shots) or _get_named_shots(models)
    entries, failures = resolve_entries(models, augments, params)
    _check_named_pools(models, {EXTRA: extra_train, UNLABELED: unlabeled})
    sources = PoolSources(
        dataset_options,
        unlabeled if unlabeled is not None and _is_pool_used(entries, UNLABELED) else None,
        extra_train if extra_train and _is_pool_used(entries, EXTRA) else (),
    )
    resolved = [lookup_dataset(name, sources.get_dataset_options(name)) for name in datasets] if entries else []
    needs_training = split == "val" or any(entry.model.needs_training for entry in entries)
    distinct = list({(dataset.name, dataset.version): dataset for dataset in resolved}.values())
    for dataset in distinct:
        _validate_dataset(dataset, sample, needs_training)
    fetched = _fetch_datasets(distinct, failures, set() if unfetched is None else unfetched)
    ready = [dataset.sample(sample) if sample else dataset for dataset in fetched]
    for name in dict.fromkeys(entry.model.name for entry in entries if shot_counts and not entry.model.needs_training):
        print_notice(f"{name} uses no training images, so it runs without --shots.")
    jobs = []
    for dataset in ready:
        variants = {count: _add_shortfall_warnings(dataset, count) for count in shot_counts}
        scored_split, pools = _select_scored_split(dataset, split), sources.link_pools(dataset)
        jobs += [
            Job(entry, variant, seed, scored_split, tsne, count, pools=pools)
            for entry in entries
            for count, variant in (variants.items() if variants and entry.model.needs_training else [(None, dataset)])
            for seed in range(seeds)
        ]
    return jobs, failures


def _select_scored_split(dataset: Dataset, split: Literal["test", "val"]) -> Literal["test", "val"]:
    if split == "val" or dataset.manifest.test_sets:
        return split
    print_notice(
        f"{dataset.name} has no test set, so its validation set is scored. Those scores are optimistically biased for "
        "a model that is selected or stopped early on it. --test-share 0.2 holds out a test set from train."
    )
    return "val"


def _is_pool_used(entries: Sequence[Entry], kind: str) -> bool:
    """Returns whether any of `entries` reads a pool of `kind`, and names those that don't."""
    if names := dict.fromkeys(entry.model.name for entry in entries if not reads_pool(entry.model, kind)):
        print_notice(
            f"{POOL_FLAGS[kind]} has no effect on {format_truncated_list(names)}, which can't use such images."
        )
    return any(reads_pool(entry.model, kind) for entry in entries)


def _check_named_pools(models: Sequence[ModelName], arguments: Mapping[str, object]) -> None:
    """Raises if a run id or an entry label in `models` names a kind of pool that `arguments` lacks."""
    for name in (_parse_model_name(model) for model in models if isinstance(model, str)):
        for kind, flag in POOL_FLAGS.items():
            if kind in name.params and not arguments[kind]:
                raise WastebenchError(f"{name.label} was trained with {flag}. Pass {flag} with the same images.")


def _parse_shots(shots: Sequence[object]) -> list[int]:
    """Returns the distinct integers in `shots` in ascending order. A string may list several, with commas."""
    counts = set()
    for text in (part.strip() for value in shots for part in str(value).split(",")):
        if not re.fullmatch("[1-9][0-9]{0,8}", text):
            raise WastebenchError(f"--shots takes integers from 1 to 999999999, such as 1,5,16, not {text!r:.80}.")
        counts.add(int(text))
    if len(counts) > MAX_SHOT_COUNTS:
        raise WastebenchError(f"--shots has {len(counts):,} values; the limit is {MAX_SHOT_COUNTS}.")
    return sorted(counts)


def _get_named_shots(models: Sequence[ModelName]) -> list[int]:
    """Returns the shot count that the run ids or entry labels in `models` carry, if any."""
    counts = {_parse_model_name(model).shots if isinstance(model, str) else None for model in models}
    if len(counts) > 1:
        raise WastebenchError("The entries have different shot counts. Pass --shots, or evaluate them separately.")
    return [count for count in counts if count]


def _parse_model_name(model: str) -> EntryName:
    run = find_run_by_id(model)
    return EntryName.from_fingerprint(run.fingerprint) if run else EntryName.parse(model)


def _add_shortfall_warnings(dataset: Dataset, shots: int) -> Dataset:
    warnings = list_shortfalls(dataset.manifest, shots)
    for warning in warnings:
        print_notice(f"{dataset.name}: warning: {warning}")
    return replace(dataset, warnings=(*dataset.warnings, *warnings))


def _validate_dataset(dataset: Dataset, sample: int | None, needs_training: bool) -> None:
    manifest = dataset.manifest
    is_test_only = list(manifest.splits) == ["test"]
    if is_test_only and needs_training:
        raise WastebenchError(f"{dataset.name} has no training images. `wastebench test` scores a finished run on it.")
    if not (is_test_only or manifest.fold_count or {"train", "val"} <= manifest.splits.keys()):
        raise WastebenchError(f"{dataset.name} can't be evaluated: it needs train and val splits.")
    if sample is not None and sample < 1:
        raise WastebenchError(f"--sample must be at least 1, not {sample}.")


def _fetch_datasets(datasets: Sequence[Dataset], failures: list[str], unfetched: set[str]) -> list[Dataset]:
    for dataset in datasets:
        try:
            if dataset.manifest.digest not in unfetched:
                ensure_fetched(dataset)
        except FetchError as error:
            unfetched.add(dataset.manifest.digest)
            failures.append(str(error))
            if len(datasets) > 1:
                print_notice(f"Skipping {dataset.name}, which can't be fetched. The error is printed at the end.")
    return [dataset for dataset in datasets if dataset.manifest.digest not in unfetched]


def resolve_entries(
    models: Sequence[ModelName], augments: Sequence[AugmentationName], params: Mapping[str, Any]
) -> tuple[list[Entry], list[str]]:
    """Like `make_entries`, but a model may also be a run id or an entry label, whose settings take precedence."""
    requests = []
    for model in models:
        if isinstance(model, str):
            name = _parse_model_name(model)
            model_augments = [name.augment] if name.augment else augments
            named_params = {key: value for key, value in name.params.items() if key not in POOL_FLAGS}
            requests.append(EntryRequest(name.model, model_augments, {**params, **named_params}))
        else:
            requests.append(EntryRequest(model, augments, params))
    return expand_requests(requests)
