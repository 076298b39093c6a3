"""Mirrors run directories in MLflow. Nothing is stored only in MLflow, so an outage or a lost store loses no run."""

import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import batched
from pathlib import Path
from typing import Any

from filelock import FileLock

from ..fingerprint.identity import Fingerprint
from ..runs.record import ARTIFACTS, RECORD_FILE
from ..runs.storage import (
    DIRECTORY_TAG,
    RUN_PATH_PATTERN,
    StoredRun,
    add_run_id,
    format_result_label,
    get_relative_run_path,
    list_stored_runs,
    read_run_ids,
)
from ..utils.console import create_progress_bar
from ..utils.errors import format_error
from ..utils.files import hash_json, replacing
from ..utils.paths import get_data_directory, make_data_directory
from . import store
from .run_logger import NOTE_TAG, RunLogger
from .store import (
    TrackingError,
    get_configured_uri,
    get_tracking_uri,
    is_server,
    translate_mlflow_errors,
)

KEY_TAG, MODEL_TAG = "wastebench.key", "wastebench.model"
EXPERIMENTS_PER_QUERY = 100  # each is an SQL parameter, and databases limit their number


def get_experiment_name(fingerprint: Fingerprint) -> str:
    name = f"{fingerprint.dataset}-{fingerprint.dataset_version}"
    is_databricks = get_tracking_uri().startswith("databricks")  # where an experiment's name is a workspace path
    return f"/Shared/wastebench-{name}" if is_databricks else name


def _iterate_pages(search: Callable[..., Any], *arguments: object) -> Iterator[Any]:
    page = search(*arguments)
    yield from page
    while page.token:
        page = search(*arguments, page_token=page.token)
        yield from page


class Tracker:
    def __init__(self) -> None:
        # Processes that start together would race to create the schema and experiments.
        self._lock = FileLock(make_data_directory() / "mlflow.lock")

    @cached_property
    def client(self) -> Any:
        with translate_mlflow_errors(), self._lock:
            client = store.create_client()
            client.search_experiments(max_results=1)  # fails now if the store is unreachable
        return client

    def get_experiment_id(self, fingerprint: Fingerprint) -> str:
        """Returns the id of the experiment for the fingerprint's dataset version, creating it if needed."""
        name, client = get_experiment_name(fingerprint), self.client
        with self._lock:
            experiment = client.get_experiment_by_name(name)
            if experiment and experiment.lifecycle_stage == "active":
                return experiment.experiment_id
            if experiment:  # a deleted experiment still reserves its name
                client.restore_experiment(experiment.experiment_id)
                client.rename_experiment(experiment.experiment_id, f"{name} (deleted {time.time_ns()})")
                client.delete_experiment(experiment.experiment_id)
            # Without a location, MLflow would write artifacts into the working directory.
            location = None if is_server(get_tracking_uri()) else store.get_artifacts_uri()
            tags = {"mlflow.experimentKind": "custom_model_development", "manifest_digest": fingerprint.manifest_digest}
            return client.create_experiment(name, location, tags)

    def _find_run(self, run_id: str) -> Any:
        from mlflow.exceptions import MlflowException

        try:
            return self.client.get_run(run_id)
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise

    def _find_active_run(self, directory: Path) -> Any:
        """Returns the MLflow run of `directory`, or None if it has none or the user deleted it."""
        for run_id in reversed(read_run_ids(directory)):
            if (mlflow_run := self._find_run(run_id)) and mlflow_run.info.lifecycle_stage == "active":
                add_run_id(directory, run_id)
                return mlflow_run
        return None

    def _create_run(self, fingerprint: Fingerprint, directory: Path) -> str:
        tags = {
            KEY_TAG: directory.parent.name,
            DIRECTORY_TAG: get_relative_run_path(directory),
            MODEL_TAG: hash_json(fingerprint.model.name),
        }
        trained_on = fingerprint.trained.data if fingerprint.trained else None
        label = format_result_label(fingerprint.entry[:200], fingerprint.shots, trained_on)
        name = f"{label} seed {fingerprint.seed}{' (val)' if fingerprint.split == 'val' else ''}"
        start_time, stable_id = int(directory.name) // 10**6, read_run_ids(directory)[-1]
        run_id = self.client.create_run(self.get_experiment_id(fingerprint), start_time, tags, name).info.run_id
        if not get_configured_uri() and not self._find_run(stable_id):
            store.rename_new_run(run_id, stable_id)
            run_id = stable_id
        add_run_id(directory, run_id)
        return run_id

    @contextmanager
    def start_run(self, fingerprint: Fingerprint, directory: Path) -> Iterator[RunLogger]:
        """Yields a logger for the attempt in `directory`. A resumed attempt continues its MLflow run."""
        with translate_mlflow_errors():
            existing_run = self._find_active_run(directory)
            logger = RunLogger(
                self.client,
                existing_run.info.run_id if existing_run else self._create_run(fingerprint, directory),
                directory,
            )
            if existing_run:
                logger.resume(existing_run)
            logger.log_params(fingerprint)
        try:
            yield logger
        except BaseException as error:
            with suppress(TrackingError), translate_mlflow_errors():
                if isinstance(error, Exception):
                    self.client.set_tag(logger.run_id, NOTE_TAG, "    " + format_error(error))
                self.client.set_terminated(logger.run_id, "FAILED" if isinstance(error, Exception) else "KILLED")
            raise

    def log_finished_run(self, run: StoredRun) -> StoredRun:
        """Logs `run` unless MLflow already has it. Returns the run with its id in this store."""
        if not get_configured_uri() and store.is_logged_as_finished(run.id):
            return run
        with translate_mlflow_errors():
            mlflow_run = self._find_active_run(run.directory)
        if not mlflow_run or mlflow_run.info.status != "FINISHED":
            self.update_run(run)
        return StoredRun(run.directory, run.record)

    def update_run(self, run: StoredRun) -> None:
        """Logs the metrics that MLflow lacks, and the artifacts."""
        with self.start_run(run.fingerprint, run.directory) as logger:
            logger.finish(run.record)

    def add_artifact(self, run: StoredRun, file: Path) -> None:
        with translate_mlflow_errors():
            self.client.log_artifact(run.id, str(file))

    def sync(self) -> int:
        """Logs the finished runs that are missing or incomplete in the store. Returns their count."""
        with translate_mlflow_errors():
            from mlflow.entities import ViewType

            logged_paths = {
                run.data.tags.get(DIRECTORY_TAG)
                for run in self._search_runs("", ViewType.ALL)
                if run.info.status == "FINISHED" or run.info.lifecycle_stage != "active"
            }
        missing = [
            run for run in reversed(list_stored_runs()) if get_relative_run_path(run.directory) not in logged_paths
        ]
        with create_progress_bar("Logging runs", len(missing), "run") as bar:
            for run in missing:
                self.log_finished_run(run)
                bar.update()
        return len(missing)

    def _search_runs(self, query: str, view_type: int) -> Iterator[Any]:
        experiment_ids = (
            experiment.experiment_id for experiment in _iterate_pages(self.client.search_experiments, view_type)
        )
        for batch in batched(experiment_ids, EXPERIMENTS_PER_QUERY, strict=False):
            yield from _iterate_pages(self.client.search_runs, list(batch), query, view_type)

    def fetch_tagged(self, tag: str, value: str) -> None:
        """Downloads the finished runs with this tag from MLFLOW_TRACKING_URI, if it is set.

        `value` is not escaped, so it must be a digest and never user input.
        """
        if get_configured_uri():
            with translate_mlflow_errors():
                from mlflow.entities import ViewType

                query = f"tags.`{tag}` = '{value}' and attributes.status = 'FINISHED'"
                for run in self._search_runs(query, ViewType.ACTIVE_ONLY):
                    self._download_run(run)

    def fetch_by_id(self, run_id: str) -> None:
        if get_configured_uri() and re.fullmatch("[0-9a-f]{32}", run_id):
            with translate_mlflow_errors():
                if (run := self._find_run(run_id)) and run.info.status == "FINISHED":
                    self._download_run(run)

    def _download_run(self, run: Any) -> None:
        if RUN_PATH_PATTERN.fullmatch(relative_path := run.data.tags.get(DIRECTORY_TAG, "")):
            directory = get_data_directory() / "runs" / relative_path
            if not (directory / RECORD_FILE).exists():
                with replacing(directory / ARTIFACTS) as partial:
                    partial.mkdir()
                    self.client.download_artifacts(run.info.run_id, "", str(partial))
            add_run_id(directory, run.info.run_id)
