"""Executes one attempt at a job in a worker: trains, predicts, scores and writes the run directory."""

import shutil
import sys
from collections.abc import Callable, Generator
from concurrent.futures import Future
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from statistics import fmean, harmonic_mean
from typing import NamedTuple

import cloudpickle
import numpy as np
from filelock import FileLock

from ..cache.cost import Cost
from ..datasets.dataset import Dataset
from ..datasets.manifest import get_fold_names
from ..metrics.predictions import Predictions, read_predictions
from ..metrics.scoring import Scores, compute_scores
from ..runs.record import ARTIFACTS, RunRecord, read_epochs
from ..runs.storage import CLASS_FILE, MODEL_DIRECTORY, get_predictions_file
from ..utils.console import create_progress_bar
from ..utils.files import link_or_copy, remove_path, write_text
from ..utils.hardware import describe_hardware, get_gpu_names, is_gpu_in_use
from ..utils.locks import hold_cache_leases
from . import figures
from .job import Job, copy_with
from .run_context import STARTED_FILE
from .secret_masking import mask_secrets
from .trial import Trial, train_and_predict

FOLDS_DIRECTORY = "folds"
TRIAL_FILE = "trial.npz"
FORMAT_2_TRIAL_FILE = "trial.pickle"
RESUME_FILES = ("checkpoints", STARTED_FILE, FOLDS_DIRECTORY)  # needed only to resume

Steps = Generator[Future]


class Runner(NamedTuple):
    concurrency: int
    run: Callable[[Job, Path], Steps]  # yields the futures that it waits for


def cross_validate(job: Job, directory: Path, before_fit: Callable[[], None]) -> Trial:
    """Trains one model per fold. Returns the pooled predictions and the mean measurements."""
    manifest = job.dataset.manifest
    pooled: dict[str, dict[str, np.ndarray]] = {}  # by split and image id
    trials = []
    with create_progress_bar("Folds", manifest.fold_count, "fold") as bar:
        for fold_index in range(manifest.fold_count):
            fold_job = copy_with(job, dataset=job.dataset.get_fold(fold_index), tsne=job.tsne and fold_index == 0)
            trials.append(
                _run_fold(
                    fold_job, directory / FOLDS_DIRECTORY / str(fold_index), before_fit, keep_model=fold_index == 0
                )
            )
            for split, probabilities in trials[-1].probabilities.items():
                ids = [row.id for row in fold_job.get_scored_dataset(split).get_split(split)]
                pooled.setdefault(split, {}).update(zip(ids, probabilities, strict=True))
            bar.update()
    _link_first_fold(directory / FOLDS_DIRECTORY / "0", directory)
    return replace(
        trials[0],
        probabilities={
            split: np.array([by_id[row.id] for row in manifest.rows if row.id in by_id])
            for split, by_id in pooled.items()
        },
        cost=Cost(*np.mean([trial.cost for trial in trials], axis=0).tolist()),
        model_size_bytes=round(fmean(trial.model_size_bytes for trial in trials)),
        latency_seconds=fmean(trial.latency_seconds for trial in trials),
        images_per_second={
            split: harmonic_mean([trial.images_per_second[split] for trial in trials]) for split in pooled
        },
        warnings=[
            f"{fold_name}: {warning}"
            for fold_name, trial in zip(get_fold_names(manifest.fold_count), trials, strict=True)
            for warning in trial.warnings
        ],
    )


def _run_fold(job: Job, directory: Path, before_fit: Callable[[], None], keep_model: bool) -> Trial:
    """Returns the fold's trial, from its checkpoint if it finished before an interruption."""
    if (directory / FORMAT_2_TRIAL_FILE).exists():  # it names modules that have moved, so the fold is retrained
        remove_path(directory)
    if not (directory / TRIAL_FILE).exists():
        train_and_predict(job, directory, before_fit).write(directory / TRIAL_FILE)
    for name in RESUME_FILES if keep_model else (*RESUME_FILES, MODEL_DIRECTORY):
        remove_path(directory / name)
    return Trial.read(directory / TRIAL_FILE)


def _link_first_fold(fold_directory: Path, directory: Path) -> None:
    """Makes the first fold's model and epochs the run's. Linking, unlike moving, is safe to interrupt."""
    remove_path(directory / MODEL_DIRECTORY)

    def link_file(source: str, target: str) -> None:
        remove_path(Path(target))
        link_or_copy(Path(source), Path(target))

    shutil.copytree(
        fold_directory,
        directory,
        ignore=shutil.ignore_patterns(TRIAL_FILE),
        copy_function=link_file,
        dirs_exist_ok=True,
    )


def get_startup_lock(directory: Path) -> FileLock:
    """Returns the lock that the scheduler holds while it imports MLflow, which would inflate the training time."""
    return FileLock(directory / "lock-start")


def execute_job(job: Job, directory: Path) -> bool:
    """Runs `job`. Returns whether this process holds a GPU, in which case it must not be reused."""
    job.check()
    initial_modules = set(sys.modules)
    try:
        with hold_cache_leases():
            _train_and_score(job, directory).write(directory)
    finally:
        for component in job.entry.components:
            component.code.record_dynamic_imports([name for name in list(sys.modules) if name not in initial_modules])
    for name in RESUME_FILES:
        remove_path(directory / name)
    return is_gpu_in_use()


def _train_and_score(job: Job, directory: Path) -> RunRecord:
    def wait_for_startup_lock() -> None:
        with get_startup_lock(directory):
            pass

    dataset, was_current = job.dataset, job.is_current()
    if dataset.manifest.fold_count:
        trial = cross_validate(job, directory, wait_for_startup_lock)
    else:
        trial = train_and_predict(job, directory, wait_for_startup_lock)
    scores = {}
    for split, probabilities in trial.probabilities.items():
        predictions = Predictions(probabilities.argmax(axis=1), None if trial.labels_only else probabilities)
        scores[split] = store_and_score(job.get_scored_dataset(split), split, predictions, directory, str(job))
        if split != "val" or job.split == "val":
            file = directory / ARTIFACTS / f"mistakes-{split}.jpg"
            figures.draw_misclassifications(
                dataset, split, predictions, f"{job}: most confident errors on {split}", file
            )
    if epochs := [epoch for epoch in read_epochs(directory) if epoch["metrics"]]:
        figures.draw_curves(epochs, str(job), directory / ARTIFACTS / "curves.png")
    spec = job.entry.model
    (directory / CLASS_FILE).write_bytes(cloudpickle.dumps(spec.cls))
    mask_secrets(directory / CLASS_FILE, job.entry.model_component)
    used_gpu = not trial.is_remote and (trial.cost.gpu_seconds > 0 or is_gpu_in_use())
    return RunRecord(
        fingerprint=job.fingerprint,
        inputs_changed=not (was_current and job.is_current()),
        registered_dataset=dataset.spec is not None,
        origin=dataset.origin,
        family=spec.family,
        pretraining=job.entry.pretraining,
        code_url=spec.code_url,
        checkpoint=trial.checkpoint,
        wastebench=metadata.version("wastebench"),
        hardware="remote" if trial.is_remote else describe_hardware(get_gpu_names() if used_gpu else ()),
        used_gpu=used_gpu,
        class_names=list(dataset.manifest.class_names),
        scores=scores,
        model_size_bytes=None if trial.is_remote else trial.model_size_bytes,
        train_seconds=trial.cost.seconds,
        shared_cores=trial.cost.shared_cores,
        images_per_second=trial.images_per_second,
        latency_seconds=trial.latency_seconds,
        parameter_count=trial.parameter_count,
        warnings=[*dataset.warnings, *trial.warnings],
    )


def store_and_score(dataset: Dataset, split: str, predictions: Predictions, directory: Path, title: str) -> Scores:
    """Writes `predictions` and their figures. Scores are computed from the written file, so they are reproducible."""
    manifest, file = dataset.manifest, get_predictions_file(directory, split)
    write_text(file, predictions.to_csv(manifest, split))
    stored = read_predictions(file, manifest, file.stat().st_size, split)[split]
    is_dependent = [row.id in dataset.dependent_ids for row in manifest.splits[split]]
    scores = compute_scores(manifest.split_labels[split], stored, manifest.class_names, is_dependent)
    figures.draw_confusion(scores, f"{title}: {split}", directory / ARTIFACTS / f"confusion-{split}.png")
    figures.draw_f1(scores, f"{title}: F1 on {split}", directory / ARTIFACTS / f"f1-{split}.png")
    if scores.accuracy_by_coverage:
        figures.draw_coverage(scores, f"{title}: {split}", directory / ARTIFACTS / f"coverage-{split}.png")
    return scores
