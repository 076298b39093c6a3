"""Fits candidates as ordinary runs, and exports them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from ..datasets.dataset import Dataset
from ..datasets.manifest import HOLDOUT, Manifest
from ..datasets.options import DEFAULT_OPTIONS, DatasetOrigin
from ..datasets.pool import EXTRA, ImagePool
from ..datasets.reference import DatasetReference
from ..execution.deadline import DeadlineWorker
from ..execution.executor import ExecutorOptions
from ..execution.job import Job
from ..execution.scheduler import run_jobs
from ..exports.record import ExportRecord
from ..exports.runtime import StoredExport
from ..exports.writing import ExportOptions, export_run, measure_export
from ..inference.abstention import MAX_REFERENCE_BYTES, OUT_OF_FOLD, CalibrationData, SplitPredictions
from ..inference.calibration_data import read_stored_predictions
from ..inference.model_loading import SavedModel, get_run_cache
from ..inference.out_of_fold import compute_held_out_distances
from ..plugin_api.candidates import CandidateSpec
from ..plugin_api.protocols import Cache, ExportFormat, Precision
from ..runs.entry import Entry, make_entries
from ..runs.storage import StoredRun, find_finished_run
from ..utils.errors import WastebenchError
from ..utils.locks import hold_cache_leases
from .budgets import Budgets
from .candidate import Candidate, FileMeasurement, FitResult
from .comparison import Estimate
from .folds import Folds
from .report import format_accuracy

MIN_REFIT_AGREEMENT = 0.9  # on training images, since no held-out image measures the loss of its quantization


@dataclass
class RunTrainer:
    """Implements `Trainer`."""

    dataset: Dataset
    pools: tuple[ImagePool, ...]
    folds: Folds
    budgets: Budgets
    runtime: ExportFormat
    target_accuracy: float | None
    out: Path
    overwrite: bool
    worker: DeadlineWorker  # for exports
    _entries: dict[Candidate, Entry] = field(default_factory=dict)
    _jobs: dict[tuple[Candidate, int | None], Job] = field(default_factory=dict)

    def create_candidate(self, spec: CandidateSpec, uses_extra_data: bool) -> Candidate:
        """Return the candidate of `spec`, with a `rejection` if it names no entry that can be exported."""
        try:
            entries, failures = make_entries([spec.model], [spec.augment], spec.params)
            if len(entries) != 1:
                raise WastebenchError(failures[0] if failures else "a candidate's params must have one value each.")
            if not callable(getattr(entries[0].model.cls, "export", None)):
                raise WastebenchError("it has no `export` method.")
        except WastebenchError as error:
            return Candidate(spec, spec.model, uses_extra_data, rejection=f"skipped: {error}")
        candidate = Candidate(spec, entries[0].label, uses_extra_data)
        self._entries[candidate] = entries[0]
        return candidate

    def _get_job(self, candidate: Candidate, fold: int | None) -> Job:
        if (candidate, fold) not in self._jobs:
            if fold is None:
                dataset = self._derive_dataset("refit", self.folds.refit_manifest)
            else:
                dataset = self._derive_dataset(f"holdout{fold + 1}", self.folds.manifests[fold])
            pools = tuple(pool for pool in self.pools if candidate.uses_extra_data or pool.kind != EXTRA)
            self._jobs[candidate, fold] = Job(self._entries[candidate], dataset, 0, pools=pools)
        return self._jobs[candidate, fold]

    def _derive_dataset(self, suffix: str, manifest: Manifest) -> Dataset:
        """Name each split apart, so that no table mixes its runs with those on the dataset's own split."""
        dataset = self.dataset
        source = str(DatasetReference(DatasetReference.parse(dataset.name).base_name, version=dataset.version))
        origin = dataset.origin or DatasetOrigin(source, DEFAULT_OPTIONS, stamp="")
        return replace(dataset.derive(f"{dataset.name}-{suffix}", manifest), version=manifest.digest[:8], origin=origin)

    def get_run(self, candidate: Candidate, fold: int | None) -> StoredRun:
        if (run := find_finished_run(self._get_job(candidate, fold).fingerprint.key)) is None:
            raise WastebenchError("one of its input files changed during the run. Run the command again.")
        return run

    def is_finished(self, candidate: Candidate, fold: int | None) -> bool:
        return find_finished_run(self._get_job(candidate, fold).fingerprint.key) is not None

    def fit(self, candidate: Candidate, folds: Sequence[int | None], deadline: float) -> list[FitResult]:
        failures: list[str] = []
        self.worker.stop()  # an export's converter holds gigabytes
        run_jobs(
            [self._get_job(candidate, fold) for fold in folds], False, failures, ExecutorOptions(), deadline=deadline
        )
        if failures:
            raise WastebenchError(failures[0])
        results = []
        for fold in folds:
            run = self.get_run(candidate, fold)
            correct = np.empty(0, bool) if fold is None else read_stored_predictions(run, HOLDOUT)[1]
            results.append(FitResult(run.id, run.record.train_seconds or 0, correct))
        return results

    def measure(self, candidate: Candidate, precision: Precision, deadline: float) -> FileMeasurement:
        self.worker.deadline = deadline
        options = ExportOptions(self.runtime, precision=precision, checked_set=HOLDOUT)
        (file,) = measure_export(self.get_run(candidate, 0), options, worker=self.worker).files
        size_bytes = file.size_bytes + (MAX_REFERENCE_BYTES if self.target_accuracy else 0)
        return FileMeasurement(precision, file.precision, size_bytes, file.latency_seconds, np.array(file.correct))

    def check_target(self, candidate: Candidate) -> None:
        if self.target_accuracy:
            CalibrationData({OUT_OF_FOLD: self._read_out_of_fold(candidate)}).fit_rule(self.target_accuracy)

    def _read_out_of_fold(self, candidate: Candidate) -> SplitPredictions:
        runs = [self.get_run(candidate, fold) for fold in range(len(candidate.folds))]
        confidence = np.concatenate([read_stored_predictions(run, HOLDOUT)[0].max(axis=1) for run in runs])
        return SplitPredictions(confidence, candidate.correct, groups=self.folds.groups[: len(confidence)])

    def export(self, candidate: Candidate, fold: int | None, accuracy: Estimate) -> ExportRecord:
        def check_file(record: ExportRecord) -> str:
            (file,) = record.files
            if violation := self.budgets.describe_violation(file.size_bytes, file.latency_seconds):
                raise WastebenchError(violation)
            if fold is None and file.agreement < MIN_REFIT_AGREEMENT:
                raise WastebenchError(f"{file.name} matches only {file.agreement:.0%} of its predictions")
            return file.name

        assert candidate.file
        self.worker.deadline = math.inf
        out_of_fold = self._read_out_of_fold(candidate)
        if self.target_accuracy and callable(getattr(self._entries[candidate].model.cls, "embed", None)):
            distances = [self._compute_distances(candidate, index) for index in range(len(candidate.folds))]
            out_of_fold = replace(out_of_fold, distance=np.concatenate(distances))
        options = ExportOptions(
            self.runtime,
            self.target_accuracy,
            out_of_fold,
            check_file,
            [f"`wastebench train` selected this model. Its estimated accuracy is {format_accuracy(accuracy)}."],
            precision=candidate.file.requested_precision,
            checked_set="train" if fold is None else HOLDOUT,
        )
        return export_run(
            self.get_run(candidate, fold), self.out, options, overwrite=self.overwrite, worker=self.worker
        )

    def score_test_sets(self) -> dict[str, float]:
        """Return the exported file's accuracy on each given test set."""
        dataset, export = replace(self.dataset, manifest=self.folds.refit_manifest), StoredExport.find(str(self.out))
        assert export
        return {
            name: export.saved_model.call(self.worker, _compute_accuracy, dataset, name)
            for name in dataset.manifest.test_sets
        }

    def _compute_distances(self, candidate: Candidate, fold: int) -> np.ndarray:
        run, dataset = self.get_run(candidate, fold), self._get_job(candidate, fold).dataset
        return SavedModel.from_run(run).call(self.worker, _compute_saved_model_distances, dataset, get_run_cache(run))


def _compute_accuracy(saved_model: SavedModel, dataset: Dataset, split: str) -> float:
    """Compares class names, since an export's class order may differ from the dataset's."""
    rows = dataset.get_split(split)
    indices = saved_model.load().predict_proba(dataset.get_images(rows)).argmax(axis=1)
    return float(
        np.mean([saved_model.class_names[index] == row.label for index, row in zip(indices, rows, strict=True)])
    )


@hold_cache_leases()
def _compute_saved_model_distances(saved_model: SavedModel, dataset: Dataset, cache: Cache) -> np.ndarray:
    return compute_held_out_distances(saved_model.load(cache), dataset, HOLDOUT)
