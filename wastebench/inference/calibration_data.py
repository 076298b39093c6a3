"""Collects a run's calibration data for abstention: held-out predictions and embedding distances."""

from dataclasses import replace

import numpy as np

from ..datasets.dataset import Dataset
from ..datasets.manifest import Row
from ..execution.worker import Worker
from ..metrics.predictions import read_predictions
from ..plugin_api.protocols import Cache
from ..runs.storage import StoredRun, get_predictions_file, is_local_run
from ..selection.dataset_lookup import find_training_dataset, get_saved_model_manifest
from ..utils.console import print_notice
from ..utils.errors import WastebenchError
from ..utils.files import replacing
from ..utils.locks import hold_cache_leases
from .abstention import (
    CALIBRATION_FILE,
    OUT_OF_FOLD,
    CalibrationData,
    SplitPredictions,
    compute_nearest_distances,
)
from .features import stream_embeddings
from .model_loading import SavedModel, get_run_cache
from .out_of_fold import cross_validate, embed_references


def load_calibration_data(run: StoredRun, saved_model: SavedModel, worker: Worker) -> CalibrationData:
    """Return `run`'s calibration data. It is computed once and stored in the run's directory, to move with it."""
    calibration_data = read_confidences(run)
    if "val" not in calibration_data.sets:
        raise WastebenchError(f"{run.fingerprint.dataset_label} has no validation images to select a threshold on.")
    if (file := run.directory / CALIBRATION_FILE).exists():
        stored = CalibrationData.load(file)
        if stored.sets["val"].groups is not None and _is_compressed(stored.references):
            return stored
        # Format 1 keeps its uncompressed references and their distances only if the images are gone.
        sets = {
            name: replace(calibration_data.sets[name], distance=old.distance)
            for name, old in stored.sets.items()
            if name != OUT_OF_FOLD
        }
        calibration_data = CalibrationData({**calibration_data.sets, **sets}, stored.references)
    elif not saved_model.call(worker, _can_embed):
        print_notice("This model has no `embed`, so abstention uses confidence only.")
        return calibration_data
    if (dataset := find_training_dataset(run)) is None:
        if calibration_data.references is None:
            print_notice(
                f"The images of {run.fingerprint.dataset_label} are not available, so abstention uses confidence only."
            )
        return calibration_data
    if calibration_data.references is None or not _is_compressed(calibration_data.references):
        calibration_data = saved_model.call(worker, _add_distances, calibration_data, dataset, get_run_cache(run))
    if OUT_OF_FOLD not in calibration_data.sets and (predictions := cross_validate(run, dataset, worker)):
        predictions = replace(predictions, groups=_get_group_indices(dataset.manifest.rows, "train"))
        calibration_data = replace(calibration_data, sets={OUT_OF_FOLD: predictions, **calibration_data.sets})
    if is_local_run(run):
        with replacing(file) as temporary_path:
            calibration_data.save(temporary_path)
    return calibration_data


def _is_compressed(references: np.ndarray | None) -> bool:
    return references is None or references.dtype == np.int8


def read_stored_predictions(run: StoredRun, name: str, split: str | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Return the probabilities in the prediction file `name`, and which predictions are correct.

    They are those of the images in the saved model's `split`, which defaults to `name`.
    """
    pooled_manifest = run.fingerprint.get_scored_manifest(run.read_manifest(), name)
    stored = read_predictions(get_predictions_file(run.directory, name), pooled_manifest, split=name)[name]
    if stored.probabilities is None:
        raise WastebenchError(
            f"{run.fingerprint.model.name} returns only labels, and --accuracy and export need probabilities. "
            "Give the model a predict_proba method."
        )
    ids = {row.id for row in get_saved_model_manifest(run).splits[split or name]}
    mask = [row.id in ids for row in pooled_manifest.splits[name]]
    return stored.probabilities[mask], (stored.classes == pooled_manifest.split_labels[name])[mask]


def read_confidences(run: StoredRun) -> CalibrationData:
    """Return the calibration data that `run`'s prediction files hold."""
    manifest = get_saved_model_manifest(run)

    def read_set(name: str, split: str) -> SplitPredictions:
        probabilities, correct = read_stored_predictions(run, name, split)
        return SplitPredictions(probabilities.max(axis=1), correct, groups=_get_group_indices(manifest.rows, split))

    # With folds, other folds validated the saved model's training images. Its test fold stays out of the selection.
    has_folds = run.read_manifest().fold_count and not run.fingerprint.shots
    sets = {OUT_OF_FOLD: read_set("val", "train")} if has_folds else {}
    return CalibrationData(sets | {name: read_set(name, name) for name in run.record.scores if name in manifest.splits})


def _get_group_indices(rows: tuple[Row, ...], split: str) -> np.ndarray:
    indices: dict[str, int] = {}
    all_indices = np.array([indices.setdefault(row.group, len(indices)) for row in rows])
    return all_indices[[row.split == split for row in rows]]


def _can_embed(saved_model: SavedModel) -> bool:
    return callable(getattr(saved_model.load(), "embed", None))


@hold_cache_leases()
def compute_references(saved_model: SavedModel, dataset: Dataset, cache: Cache) -> np.ndarray:
    """Return the compressed embeddings of `dataset`'s training split. For worker processes only."""
    return embed_references(saved_model.load(cache), dataset)


@hold_cache_leases()
def _add_distances(
    saved_model: SavedModel, calibration_data: CalibrationData, dataset: Dataset, cache: Cache
) -> CalibrationData:
    model, sets = saved_model.load(cache), dict(calibration_data.sets)
    if "train" not in dataset.manifest.splits:
        return calibration_data
    references = compute_references(saved_model, dataset, cache)
    for name in sets.keys() - {OUT_OF_FOLD}:
        distances = [
            compute_nearest_distances(features, references)
            for features in stream_embeddings(model, dataset, dataset.get_split(name))
        ]
        sets[name] = replace(sets[name], distance=np.concatenate(distances))
    return CalibrationData(sets, references)
