"""`test`: scores saved models and exports on a dataset, with no training."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from ..cache.feature_cache import MemoryCache
from ..datasets.class_mapping import map_classes, merge_classes
from ..datasets.dataset import Dataset
from ..datasets.fetching import ensure_fetched
from ..datasets.image_index import read_source_fields
from ..datasets.manifest import Manifest, is_fold
from ..datasets.merge_table import read_merge_table
from ..datasets.options import DatasetOptions
from ..execution.figures import draw_misclassifications
from ..execution.run_job import store_and_score
from ..execution.worker import Worker
from ..exports.runtime import ExportedModel, StoredExport
from ..exports.testing import describe_as_run, find_export_overlap
from ..fingerprint.identity import KEY_LENGTH, TrainingRun
from ..images.sequences import Images
from ..inference.abstention import (
    OUT_OF_DISTRIBUTION,
    AbstentionRule,
    SplitPredictions,
    check_accuracy,
    compute_nearest_distances,
)
from ..inference.calibration_data import load_calibration_data
from ..inference.features import stream_embeddings
from ..inference.leak_check import find_training_overlap
from ..inference.model_loading import SavedModel, get_run_cache
from ..inference.robustness import append_corrupted_results, store_corrupted_predictions
from ..ingest.resolver import DatasetName, is_custom_dataset, resolve_as_test_set, resolve_dataset
from ..metrics.model_output import is_labels_only, predict_probabilities
from ..metrics.predictions import Predictions
from ..metrics.scoring import Scores
from ..plugin_api.protocols import Cache
from ..runs import storage
from ..runs.record import ARTIFACTS, RunRecord
from ..runs.result import AbstentionScores, Result, build_results
from ..runs.result_table import ResultList
from ..runs.storage import StoredRun, mark_run_as_local
from ..selection.dataset_lookup import lookup_dataset
from ..selection.query import RunQuery, select_runs_with_models, to_run_reference
from ..tracking.tracker import Tracker
from ..utils.console import print_notice
from ..utils.files import hash_json, write_text
from ..utils.locks import hold_cache_leases
from ..utils.paths import translate_disk_full_error

POOLED_SET = "all"
DETAILS_FILE = f"{ARTIFACTS}/transfer.json"


@dataclass(frozen=True)
class _TestPlan:
    """What is the same for every seed."""

    dataset: Dataset  # its only split is `test_set`
    test_set: str
    merged_classes: Sequence[str]  # the class that each of the model's classes becomes
    corruptions: bool


@dataclass(frozen=True)
class _TestedModel:
    """A run's saved model, or an exported file."""

    saved_model: SavedModel
    run_id: str  # of the run that trained it
    record: RunRecord
    cache: Cache
    rule: AbstentionRule | None
    references: np.ndarray | None = None  # an export contains its own

    @classmethod
    def from_run(cls, run: StoredRun, accuracy: float | None, trust: bool, worker: Worker) -> _TestedModel:
        saved_model = SavedModel.from_run(run, trust)
        if accuracy is None:
            return cls(saved_model, run.id, run.record, get_run_cache(run), None)
        calibration_data = load_calibration_data(run, saved_model, worker)
        rule = calibration_data.fit_rule(accuracy)
        return cls(saved_model, run.id, run.record, get_run_cache(run), rule, calibration_data.references)

    @classmethod
    def from_export(cls, export: StoredExport, accuracy: float | None) -> _TestedModel:
        print_notice(f"Using {export}")
        rule = export.get_rule(accuracy)
        return cls(export.saved_model, export.record.run_id, describe_as_run(export), MemoryCache(), rule)


@hold_cache_leases()
def test(
    run: object,
    dataset: DatasetName,
    *,
    split: str | None = None,
    accuracy: float | None = None,
    mapping: Mapping[str, str] | None = None,
    merge: Mapping[str, str] | str | Path | None = None,
    corruptions: bool = False,
    skip_unmatched: bool = False,
    trust: bool = False,
    skip_unreadable: bool = False,
    group_by: str | None = None,
) -> list[Result]:
    """Score saved models on `split` of `dataset`, or on all of it, without what overlaps their training data.

    `run` is an entry (all of its seeds), a run id or directory, results, or an export or its model file. With
    `accuracy`, or for an export that abstains, each result's `abstention` has the coverage and selective accuracy.

    `merge` maps model classes to merged classes, or names a table that merges the dataset's classes too. `mapping` maps
    dataset classes to those. `skip_unmatched` drops the classes that the model lacks.
    """
    check_accuracy(accuracy)
    export = StoredExport.find(reference := to_run_reference(run))
    training_runs = [] if export else select_runs_with_models(RunQuery(reference))
    model_classes = (export or training_runs[0]).record.class_names
    options = DatasetOptions(skip_unreadable=skip_unreadable, group_by=group_by)
    source = lookup_dataset(dataset, options, _resolve_without_splitting if split is None else resolve_dataset)
    test_set = _name_test_set(source, split)
    if isinstance(merge, str | Path):
        merge = read_merge_table(merge, source)
        mapping = {name: merge[name] for name in source.manifest.class_names if name in merge} | dict(mapping or {})
    merged_classes = merge_classes(
        model_classes, merge or {}, [*source.manifest.class_names, *(mapping or {}).values()]
    )
    class_names = sorted(set(merged_classes)) if merge or export else model_classes
    rows = source.manifest.rows if split is None else source.get_split(split)
    rows = tuple(map_classes(rows, class_names, mapping or {}, skip_unmatched))
    ensure_fetched(source)
    if export:
        overlaps, warnings = find_export_overlap(source, rows, export, use_groups=group_by != "none")
    else:
        overlaps, warnings = find_training_overlap(source, rows, training_runs[0], use_groups=group_by != "none")
    manifest = Manifest.from_rows(row._replace(split=test_set) for row in rows if row.id not in overlaps)
    test_dataset = replace(source, manifest=manifest.with_classes(class_names))
    plan = _TestPlan(test_dataset, test_set, merged_classes, corruptions)
    details = {
        "split": split,
        "map": dict(mapping or {}),
        "merge": dict(merge or {}),
        "excluded": {name: overlap._asdict() for name, overlap in sorted(overlaps.items())},
    }
    results: list[Result] = []
    with translate_disk_full_error(), Worker() as worker:
        models = [_TestedModel.from_run(training_run, accuracy, trust, worker) for training_run in training_runs]
        for model in [_TestedModel.from_export(export, accuracy)] if export else models:
            results += _test_model(worker, model, plan, warnings, details)
    if overlaps:
        print_notice(f"{results[0].predictions.parents[2] / DETAILS_FILE} lists the excluded images.")
    return ResultList(append_corrupted_results(results) if corruptions else results)


test.__test__ = False  # type: ignore[attr-defined]  # or pytest would collect it wherever it is imported


def _resolve_without_splitting(name: DatasetName, options: DatasetOptions) -> Dataset:
    return (resolve_as_test_set if is_custom_dataset(name) else resolve_dataset)(name, options)


def _name_test_set(dataset: Dataset, split: str | None) -> str:
    """All images are named `test` only if the dataset gives them no other split."""
    if split is not None:
        return f"test-{split}" if is_fold(split) else split  # a manifest can't have a single fold
    given_splits = {fields.split for fields in read_source_fields(dataset.store.file.parent).values()}
    return "test" if {*given_splits, *dataset.manifest.sizes} <= {"", "test"} else POOLED_SET


def _test_model(
    worker: Worker, model: _TestedModel, plan: _TestPlan, warnings: list[str], details: dict[str, Any]
) -> list[Result]:
    saved_model, training = model.saved_model, model.record.fingerprint
    dataset, series = plan.dataset, training.seed_group
    if tuple(plan.merged_classes) != saved_model.class_names:  # other merges can give the same manifest
        series = hash_json(series, plan.merged_classes)[:KEY_LENGTH]
    fingerprint = training.model_copy(
        update={
            "dataset": dataset.name,
            "dataset_version": dataset.version,
            "manifest_digest": dataset.manifest.digest,
            "split": "val" if plan.test_set == "val" else "test",
            "trained": TrainingRun(run_id=model.run_id, series=series, data=training.dataset_label),
        }
    )
    training_warnings = [f"training on {training.dataset}: {warning}" for warning in model.record.warnings]
    for warning in training_warnings:
        print_notice(f"warning: {warning}")
    with storage.get_run_lock(fingerprint.key):
        directory = storage.create_attempt_directory(fingerprint.key, dataset.manifest)
        mark_run_as_local(directory)
        label = storage.format_result_label(training.entry, training.shots, None)
        title = f"{label} from {training.dataset} on {dataset.name}, seed {fingerprint.seed}"
        scores, predictions = saved_model.call(worker, _score_model, model, plan, directory, title)
        abstention = _score_abstention(model.rule, predictions, plan.test_set) if model.rule else None
        details = details | ({"abstention": abstention.model_dump()} if abstention else {})
        write_text(directory / DETAILS_FILE, json.dumps(details, indent=1))
        record = model.record.model_copy(
            update={
                "fingerprint": fingerprint,
                "registered_dataset": False,
                "origin": dataset.origin,
                "class_names": list(dataset.manifest.class_names),
                "scores": {plan.test_set: scores},
                "images_per_second": {},
                "warnings": [*dataset.warnings, *training_warnings, *warnings],
            }
        )
        record.write(directory)
        results = build_results(Tracker().log_finished_run(StoredRun(directory, record)))
    return [result.model_copy(update={"abstention": abstention}) for result in results]


def _score_abstention(rule: AbstentionRule, predictions: SplitPredictions, test_set: str) -> AbstentionScores:
    outcome = rule.measure_outcome(predictions)
    rejected_count = rule.list_reasons(predictions.confidence, predictions.distance).count(OUT_OF_DISTRIBUTION)
    print_notice(f"{rule.with_counts({test_set: outcome})}; {rejected_count:,} {OUT_OF_DISTRIBUTION}")
    return AbstentionScores(
        target_accuracy=rule.accuracy,
        min_confidence=rule.min_confidence,
        max_distance=rule.max_distance,
        accepted_count=outcome.accepted_count,
        out_of_distribution_count=rejected_count,
        coverage=outcome.fractions[0],
        selective_accuracy=outcome.fractions[1],
        interval=outcome.interval,
    )


@hold_cache_leases()
def _score_model(
    saved_model: SavedModel, tested: _TestedModel, plan: _TestPlan, directory: Path, title: str
) -> tuple[Scores, SplitPredictions]:
    model, dataset, test_set = saved_model.load(tested.cache), plan.dataset, plan.test_set
    merge_matrix = np.array(
        [[merged == name for name in dataset.manifest.class_names] for merged in plan.merged_classes]
    )

    def merge_probabilities(probabilities: np.ndarray) -> Predictions:
        merged = (probabilities @ merge_matrix).clip(max=1)
        return Predictions(merged.argmax(axis=1), None if is_labels_only(model) else merged)

    def predict(images: Images) -> Predictions:
        return merge_probabilities(predict_probabilities(model, images, saved_model.class_names))

    rows = dataset.get_shuffled_rows(test_set)
    images, id_order = dataset.get_images(rows), sorted(range(len(rows)), key=lambda index: rows[index].id)
    probabilities = predict_probabilities(model, images, saved_model.class_names)[id_order]
    distances = None
    if isinstance(model, ExportedModel):
        distances = model.compute_distances(images)
    elif (references := tested.references) is not None:
        batches = stream_embeddings(model, dataset, rows)
        distances = np.concatenate([compute_nearest_distances(features, references) for features in batches])
    predictions = merge_probabilities(probabilities)
    scores = store_and_score(dataset, test_set, predictions, directory, title)
    file = directory / ARTIFACTS / f"mistakes-{test_set}.jpg"
    draw_misclassifications(dataset, test_set, predictions, f"{title}: most confident misclassifications", file)
    if plan.corruptions:
        store_corrupted_predictions(directory, dataset, test_set, predict, title)
    return scores, SplitPredictions(
        confidence=probabilities.max(axis=1),  # before merging, as the thresholds were selected
        correct=predictions.classes == dataset.manifest.split_labels[test_set],
        distance=None if distances is None else distances[id_order],
        groups=np.unique([row.group for row in dataset.get_split(test_set)], return_inverse=True)[1],
    )
