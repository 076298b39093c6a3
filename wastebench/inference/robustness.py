"""Scores saved models on corrupted copies of a fixed sample of their test images."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from ..cache.feature_cache import MemoryCache
from ..datasets.dataset import Dataset
from ..execution.job import Job
from ..execution.worker import Worker
from ..images.corruptions import CORRUPTIONS, corrupt_images
from ..images.sequences import Images
from ..metrics.model_output import is_labels_only, predict_probabilities
from ..metrics.predictions import Predictions
from ..runs.corruption_results import (
    SAMPLE_FILE,
    compute_mean_drop,
    draw_corruption_sample,
    get_corrupted_predictions_file,
    has_corruption_results,
    read_corruption_results,
)
from ..runs.record import RunRecord
from ..runs.result import Result, group_by_entry
from ..runs.storage import LOG_FILE, MODEL_DIRECTORY, StoredRun, get_run_lock, is_local_run
from ..tracking.store import is_fatal_error
from ..tracking.tracker import Tracker
from ..utils.console import create_progress_bar, print_notice
from ..utils.errors import WastebenchError
from ..utils.files import write_text
from ..utils.locks import hold_cache_leases
from .model_loading import SavedModel


def store_corrupted_predictions(
    run_directory: Path, dataset: Dataset, split: str, predict: Callable[[Images], Predictions], title: str
) -> None:
    """Call `predict` on each corruption of a sample of `split`. After an interruption, it continues."""
    manifest = dataset.manifest
    sample = draw_corruption_sample(manifest, split)
    print_notice(
        f"{title}: {len(CORRUPTIONS)} corruptions of {len(sample.rows):,} of the {len(manifest.splits[split]):,} "
        f"images of {split}{', from the first fold' if manifest.fold_count else ''}"
    )
    rows = replace(dataset, manifest=sample).get_shuffled_rows("test")
    id_order = sorted(range(len(rows)), key=lambda index: rows[index].id)
    with create_progress_bar("Corruptions", len(CORRUPTIONS), "set") as bar:
        for corruption, images in corrupt_images(dataset.store.read, [row.image_key for row in rows]).items():
            if not (file := get_corrupted_predictions_file(run_directory, corruption)).exists():
                output = predict(images)
                probabilities = None if output.probabilities is None else output.probabilities[id_order]
                write_text(file, Predictions(output.classes[id_order], probabilities).to_csv(sample, "test"))
            bar.update()
    write_text(run_directory / SAMPLE_FILE, sample.text)


def corrupt_finished_runs(results: Sequence[Result], jobs: Sequence[Job], failures: list[str]) -> None:
    """Store the corrupted predictions that the runs of `results` lack. A failed run appends to `failures`."""
    jobs_by_key, tracker = {job.fingerprint.key: job for job in jobs}, Tracker()
    with Worker() as worker:
        for run in {result.run_id: _read_run(result) for result in results}.values():
            job = jobs_by_key[run.directory.parent.name]
            try:
                with get_run_lock(job.fingerprint.key):
                    if has_corruption_results(run):
                        continue
                    if not run.has_model:
                        raise WastebenchError("its saved model is not on this machine. Train it here with --force.")
                    worker.call(job.entry, run.directory / LOG_FILE, _corrupt_run, run, job, is_local_run(run))
                    tracker.update_run(run)
            except WastebenchError as error:
                if is_fatal_error(error):
                    raise
                failures.append(f"--corruptions failed for {job}: {error}")


@hold_cache_leases()
def _corrupt_run(run: StoredRun, job: Job, is_local: bool) -> None:
    """Unlike `SavedModel.from_run`, it uses the job's class and credentials, which a run doesn't store."""
    class_names, cache = tuple(run.record.class_names), job.create_cache()
    cache.load_generations(run.directory)
    saved_model = SavedModel(run.directory / MODEL_DIRECTORY, class_names, job.entry.model, is_trusted=is_local)
    model = saved_model.load(cache if is_local else MemoryCache())

    def predict(images: Images) -> Predictions:
        probabilities = predict_probabilities(model, images, class_names)
        return Predictions(probabilities.argmax(axis=1), None if is_labels_only(model) else probabilities)

    store_corrupted_predictions(run.directory, job.dataset, run.record.reported_sets[0], predict, str(job))


def _read_run(result: Result) -> StoredRun:
    directory = result.predictions.parents[2]
    return StoredRun(directory, RunRecord.read(directory))


def append_corrupted_results(results: Sequence[Result]) -> list[Result]:
    """Return `results` and their runs' corrupted results, and set `mean_drop` on the former."""
    corrupted: list[Result] = []
    for seed_results in group_by_entry(results):
        runs = [_read_run(result) for result in seed_results]
        if seed_results[0].test_set == runs[0].record.reported_sets[0]:
            corrupted += (entry_results := read_corruption_results(runs))
            for clean in seed_results:
                if run_results := [result for result in entry_results if result.run_id == clean.run_id]:
                    clean.mean_drop = compute_mean_drop(run_results)
                for result in run_results:
                    result.reused = clean.reused
    return [*results, *corrupted]
