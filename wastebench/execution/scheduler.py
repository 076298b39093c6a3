"""Runs a list of jobs: reuses finished runs, resumes interrupted ones, and continues after failures.

Each job is a generator that yields the future it waits for, so a single thread drives all jobs and calls MLflow.
"""

import math
import time
import uuid
from collections.abc import Generator, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack, closing, contextmanager, suppress
from itertools import chain, islice
from pathlib import Path

from filelock import AcquireReturnProxy, BaseFileLock, Timeout

from ..plugin_api.plugin_manager import get_plugin_manager
from ..plugin_api.specs import ModelSpec
from ..runs import storage
from ..runs.record import RunRecord
from ..runs.result import Result, build_results
from ..runs.storage import LOG_FILE, StoredRun, mark_run_as_local
from ..tracking.store import get_configured_uri, is_fatal_error
from ..tracking.tracker import KEY_TAG, Tracker
from ..utils.console import print_notice
from ..utils.errors import WastebenchError
from ..utils.hardware import gpus
from ..utils.paths import is_disk_full, translate_disk_full_error
from .deadline import DeadlineError
from .executor import ExecutorOptions
from .job import Job, copy_with
from .run_job import Runner, Steps, get_startup_lock
from .secret_masking import load_with_secrets
from .trial import TSNE_FILE, ModelLoader, draw_saved_model_tsne
from .worker import Worker

POLL_SECONDS = 2


def run_jobs(
    jobs: list[Job],
    force: bool,
    failures: list[str],
    options: ExecutorOptions,
    load_model: ModelLoader = load_with_secrets,
    deadline: float = math.inf,
) -> list[Result]:
    """Returns the results in the order of `jobs`, and appends a message to `failures` for each failed job.

    `load_model` loads the saved model of a reused run that lacks a requested t-SNE plot. At `deadline`, a value of
    `time.monotonic`, unfinished runs are stopped with their checkpoints kept, and `DeadlineError` is raised.
    """
    if not jobs:
        return []
    if force:
        generation = uuid.uuid4().hex
        jobs = [copy_with(job, forced_generation=generation) for job in jobs]
    results: list[list[Result]] = [[] for _ in jobs]
    idle_gpus = list(gpus()) if options.cluster is None else []  # cleared after the first notice

    def process_job(index: int, job: Job) -> Steps:
        prefix = f"[{index + 1}/{len(jobs)}] {job}"
        # Another process with the same job waits for this lock, then reuses the run.
        with (yield from _acquire_lock(storage.get_run_lock(job.fingerprint.key))):
            try:
                if not force and (run := _find_reusable_run(job, tracker)):
                    print_notice(f"{prefix}: already finished")
                    _print_warnings(prefix, job, run)
                    results[index] = build_results(_complete_reused_run(job, run, tracker, load_model), reused=True)
                    return
                print_notice(prefix)
                run_directory = storage.create_attempt_directory(
                    job.fingerprint.key, job.dataset.manifest, resume=not force
                )
                mark_run_as_local(run_directory)
                job.link_image_indexes(run_directory)
                run = yield from _run_and_log(job, run_directory, runner, tracker)
            except WastebenchError as error:
                if is_fatal_error(error):
                    raise
                failures.append(str(error))
                print_notice(f"{prefix}: failed")
                return
        results[index] = build_results(run)
        _print_warnings(prefix, job, run)
        if run.record.inputs_changed:
            print_notice(f"{prefix}: an input file changed during the run, so it can't be reused or submitted.")
        if idle_gpus and not run.record.used_gpu:
            print_notice(
                f"The GPU ({idle_gpus[0]}) was not used by that run. Install '.[torch]' to extract features on it, "
                "or '.[gpu]' to train Keras networks on it as well."
            )
            idle_gpus.clear()

    with translate_disk_full_error(), options.open_runner(jobs) as runner:
        tracker = Tracker()
        if get_configured_uri():
            _ = tracker.client  # rejects an invalid URI before training starts
        _interleave_tasks((process_job(index, job) for index, job in enumerate(jobs)), runner.concurrency, deadline)
    return [result for job_results in results for result in job_results]


def _print_warnings(prefix: str, job: Job, run: StoredRun) -> None:
    """Skips the dataset's warnings, which were printed when it was loaded."""
    for warning in run.record.warnings:
        if warning not in job.dataset.warnings:
            print_notice(f"{prefix}: warning: {warning}")


def _find_reusable_run(job: Job, tracker: Tracker) -> StoredRun | None:
    key = job.fingerprint.key
    if not (run := storage.find_finished_run(key)) and get_configured_uri():
        tracker.fetch_tagged(KEY_TAG, key)
        if run := storage.find_finished_run(key):
            storage.store_manifest(run.directory, job.dataset.manifest)
    return run if run and (run.has_model or not job.tsne or (run.directory / TSNE_FILE).exists()) else None


def _complete_reused_run(job: Job, run: StoredRun, tracker: Tracker, load_model: ModelLoader) -> StoredRun:
    """Logs `run` to MLflow and draws its t-SNE plot, where these are missing."""
    run = tracker.log_finished_run(run)
    if job.tsne and not (run.directory / TSNE_FILE).exists():
        with Worker() as worker, _add_job_to_error(job, run.directory):
            worker.call(job.entry, run.directory / LOG_FILE, draw_saved_model_tsne, job, run.directory, load_model)
        tracker.add_artifact(run, run.directory / TSNE_FILE)
    return run


def _acquire_lock(lock: BaseFileLock) -> Generator[Future, None, AcquireReturnProxy]:
    """Polls `lock` without blocking other jobs. The yielded future never completes, so the wait times out."""
    while True:
        with suppress(Timeout):
            return lock.acquire(blocking=False)
        yield Future()


def _interleave_tasks(tasks: Iterator[Steps], concurrency: int, deadline: float) -> None:
    """Advances up to `concurrency` of the `tasks` in turn, until all are exhausted."""
    active: list[Steps] = []
    try:
        while active := [*active, *islice(tasks, concurrency - len(active))]:
            awaited = {task: future for task in active if (future := next(task, None))}
            if awaited and time.monotonic() > deadline:
                raise DeadlineError
            if len(awaited) == len(active):
                wait(awaited.values(), POLL_SECONDS, FIRST_COMPLETED)
            active = list(awaited)
    finally:
        for task in active:
            task.close()


def _run_and_log(job: Job, run_directory: Path, runner: Runner, tracker: Tracker) -> Generator[Future, None, StoredRun]:
    with ExitStack() as stack:
        with get_startup_lock(run_directory):  # the worker loads its libraries while MLflow loads here
            steps = stack.enter_context(closing(runner.run(job, run_directory)))
            first_future = next(steps)
            logger = stack.enter_context(tracker.start_run(job.fingerprint, run_directory))
        with _add_job_to_error(job, run_directory):
            for future in chain([first_future], steps):
                while not future.done():
                    logger.log_new_epochs()
                    yield future
        record = RunRecord.read(run_directory)
        logger.finish(record)
    return StoredRun(run_directory, record)


@contextmanager
def _add_job_to_error(job: Job, run_directory: Path) -> Iterator[None]:
    """Adds the job, its plugin and its log file to the message of a `WastebenchError`."""
    try:
        yield
    except WastebenchError as error:
        if is_disk_full(error):
            raise
        plugin = get_plugin_manager().get_provider(ModelSpec, job.entry.model.name)
        plugin_suffix = f" in {plugin}" if plugin else ""
        raise WastebenchError(f"{job} failed{plugin_suffix}: {error} (log: {run_directory / LOG_FILE})") from None
