"""Cross-validates a run's entry on its training images, since a small validation set supports almost no target."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from ..datasets.dataset import Dataset
from ..datasets.manifest import Manifest, get_fold_names
from ..datasets.splits import split_groups
from ..execution.job import Job, train_model
from ..execution.planning import resolve_entries
from ..execution.trial import predict_split
from ..execution.worker import Worker
from ..fingerprint.staleness import describe_staleness
from ..plugin_api.plugin_manager import get_plugin_manager
from ..plugin_api.specs import ModelSpec
from ..runs.storage import StoredRun, is_local_run
from ..utils.console import print_notice
from ..utils.errors import WastebenchError
from ..utils.locks import hold_cache_leases
from ..utils.paths import get_state_directory
from .abstention import MAX_REFERENCES, SplitPredictions, compress_references, compute_nearest_distances
from .features import embed_rows

FOLD_COUNT = 5
MAX_TRAINING_IMAGES = 10_000  # above it, refitting is slow and the validation set is large


def cross_validate(run: StoredRun, dataset: Dataset, worker: Worker) -> SplitPredictions | None:
    """Return out-of-fold predictions for `dataset`'s training split, or None unless they are cheap and reproducible."""
    if run.fingerprint.pools:  # the folds would lack its extra and unlabeled images
        return None
    name, plugin_manager = run.fingerprint.model.name, get_plugin_manager()
    spec = plugin_manager.find_loader_spec(name) if plugin_manager.get_provider(ModelSpec, name) else None
    if not (spec and hasattr(spec.cls, "is_cheap_to_refit") and (folds := _split_training_set(dataset))):
        return None
    if not is_local_run(run) or describe_staleness(run.record):
        print_notice("No out-of-fold predictions: the run's code is stale, or it is from another data directory.")
        return None
    try:
        entries, failures = resolve_entries([run.id], ["none"], {})
        if failures:
            raise WastebenchError(failures[0])
        jobs = [Job(entries[0], fold, run.fingerprint.seed) for fold in folds]
        return worker.call(entries[0], get_state_directory() / "saved-model.log", _predict_folds, jobs)
    except WastebenchError as error:
        print_notice(f"No out-of-fold predictions: {error}")
        return None


def _split_training_set(dataset: Dataset) -> list[Dataset]:
    """Return a dataset per fold, whose test split is that fold. Return none if a fold would lack a training class."""
    rows, labels = dataset.manifest.splits.get("train", ()), dict[str, list[str]]()
    for row in rows:
        labels.setdefault(row.group, []).append(row.label)
    if len(labels) < FOLD_COUNT or len(rows) > MAX_TRAINING_IMAGES:
        return []
    assignment = split_groups(labels, dict.fromkeys(get_fold_names(FOLD_COUNT), 1 / FOLD_COUNT))
    folds = []
    for name in sorted(set(assignment.values())):
        if {row.label for row in rows if assignment[row.group] != name} != set(dataset.manifest.class_names):
            return []
        fold_rows = [row._replace(split="test") if assignment[row.group] == name else row for row in rows]
        folds.append(dataset.derive(dataset.name, Manifest(tuple(sorted([*fold_rows, *dataset.get_split("val")])))))
    return folds


def embed_references(model: Any, dataset: Dataset) -> np.ndarray:
    """Return the compressed embeddings of `dataset`'s training split."""
    return compress_references(embed_rows(model, dataset, dataset.get_shuffled_rows("train")[:MAX_REFERENCES]))


def compute_held_out_distances(model: Any, dataset: Dataset, split: str) -> np.ndarray:
    """Return the distance of each image in `split` to the references of the training split."""
    references = embed_references(model, dataset)
    return compute_nearest_distances(embed_rows(model, dataset, dataset.get_split(split)), references)


@hold_cache_leases()
def _predict_folds(jobs: list[Job]) -> SplitPredictions | None:
    jobs[0].check()
    if not getattr(jobs[0].entry.build(jobs[0].seed), "is_cheap_to_refit", False):
        return None
    print_notice(f"Cross-validating {jobs[0].entry.label} in {len(jobs)} folds of its training images")
    ids, columns = [], []
    for job in jobs:
        dataset, rows = job.dataset, job.dataset.get_split("test")
        with TemporaryDirectory() as directory:
            model = train_model(job, Path(directory), job.create_cache())[0]
            probabilities = predict_split(model, dataset, "test")
            distances = compute_held_out_distances(model, dataset, "test")
        correct = probabilities.argmax(axis=1) == dataset.manifest.get_labels(rows)
        columns.append((probabilities.max(axis=1), correct, distances))
        ids += [row.id for row in rows]
    order = sorted(range(len(ids)), key=ids.__getitem__)
    return SplitPredictions(*(np.concatenate(column)[order] for column in zip(*columns, strict=True)))
