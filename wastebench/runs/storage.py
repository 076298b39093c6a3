"""Run directories, `runs/KEY/ATTEMPT`. They are the source of truth, which MLflow and the reports mirror."""

import json
import re
import sqlite3
import time
from collections.abc import Iterable
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from filelock import FileLock, Timeout

from ..cache.pruning import is_unused
from ..datasets.manifest import Manifest
from ..fingerprint.identity import FORMAT_1_CODE, Fingerprint
from ..plugin_api.plugin_manager import get_plugin_manager
from ..plugin_api.specs import DatasetSpec
from ..utils.console import SHORT_ID_LENGTH, print_notice
from ..utils.errors import WastebenchError
from ..utils.files import hash_json, link_or_copy, list_files, remove_partial_files, remove_path, replacing, write_text
from ..utils.paths import RUN_ATTEMPTS, find_owned_paths, get_data_directory, make_data_directory
from .record import ARTIFACTS, RECORD_FILE, RunRecord

IDS_FILE = "ids.json"
DIRECTORY_TAG = "wastebench.folder"
RUN_PATH_PATTERN = re.compile(r"[0-9a-f]+/\d+")
MANIFEST_FILE = "manifest.csv"
MODEL_DIRECTORY = "model"
CLASS_FILE = "class.pickle"
LOG_FILE = "log.txt"
RESUME_DIRECTORIES = ("checkpoints", "folds")


def get_relative_run_path(directory: Path) -> str:
    return f"{directory.parent.name}/{directory.name}"


def read_run_ids(directory: Path) -> list[str]:
    """Returns the run's ids. The last is current; the others remain valid aliases."""
    try:
        return [str(run_id) for run_id in json.loads((directory / IDS_FILE).read_bytes())["ids"]]
    except FileNotFoundError, KeyError, TypeError, ValueError:
        return [hash_json(get_relative_run_path(directory))[:32]]


def add_run_id(directory: Path, run_id: str) -> None:
    """Makes `run_id` the current id of the run in `directory`."""
    if (ids := read_run_ids(directory))[-1] != run_id or not (directory / IDS_FILE).exists():
        ids = [*(other_id for other_id in ids if other_id != run_id), run_id]
        write_text(directory / IDS_FILE, json.dumps({"format": 1, "ids": ids}))


def import_mlflow_run_ids() -> None:
    """Copies the ids of format 1 runs, which only MLflow's database holds, into their directories.

    It uses SQL because MLflow's client takes seconds to import, and migrates an older database when it opens it.
    """
    query = (
        "SELECT value, run_uuid FROM runs JOIN tags USING (run_uuid) "
        "WHERE key = ? AND status = 'FINISHED' ORDER BY start_time"
    )
    uri = f"{(get_data_directory() / 'mlflow.db').as_uri()}?mode=ro"
    with suppress(sqlite3.Error, OSError), closing(sqlite3.connect(uri, uri=True)) as database:
        rows = [
            (get_data_directory() / "runs" / relative_path, run)
            for relative_path, run in database.execute(query, [DIRECTORY_TAG])
            if RUN_PATH_PATTERN.fullmatch(relative_path)
        ]
        for directory, run_id in [row for row in rows if row[0].is_dir() and not (row[0] / IDS_FILE).exists()]:
            add_run_id(directory, run_id)


def get_predictions_file(directory: Path, split: str) -> Path:
    return directory / ARTIFACTS / "predictions" / f"{split}.csv"


def _get_shared_manifest_file(digest: str) -> Path:
    return get_data_directory() / "runs" / "manifests" / f"{digest}.csv"


def format_result_label(entry: str, shots: int | None, trained_on: str | None) -> str:
    return entry + (f" ({shots}-shot)" if shots else "") + (f" (trained on {trained_on})" if trained_on else "")


@dataclass(frozen=True)
class StoredRun:
    directory: Path
    record: RunRecord

    @property
    def fingerprint(self) -> Fingerprint:
        return self.record.fingerprint

    @cached_property
    def ids(self) -> list[str]:
        return read_run_ids(self.directory)

    @property
    def id(self) -> str:
        return self.ids[-1]

    @property
    def short_id(self) -> str:
        return self.id[:SHORT_ID_LENGTH]

    @property
    def start_time(self) -> float:
        return int(self.directory.name) / 1e9

    @property
    def has_model(self) -> bool:
        return (self.directory / MODEL_DIRECTORY).is_dir()

    @property
    def label(self) -> str:
        fingerprint = self.fingerprint
        trained_on = fingerprint.trained.data if fingerprint.trained else None
        return format_result_label(fingerprint.entry, fingerprint.shots, trained_on)

    def __str__(self) -> str:
        return f"run {self.short_id} ({self.label} on {self.fingerprint.dataset_label}, seed {self.fingerprint.seed})"

    def read_manifest(self) -> Manifest:
        for file in (self.directory / MANIFEST_FILE, _get_shared_manifest_file(self.fingerprint.manifest_digest)):
            if file.exists():
                return Manifest.read(file).with_classes(self.record.class_names)
        if self.record.registered_dataset:
            for release in get_plugin_manager().find_spec(DatasetSpec, self.fingerprint.dataset).releases():
                if (manifest := Manifest.read(release.manifest)).digest == self.fingerprint.manifest_digest:
                    return manifest
        raise WastebenchError(f"The manifest of {self} is not on this machine.")


def get_run_lock(key: str) -> FileLock:
    """Returns the lock that guards writes to the attempts of `key`."""
    return FileLock(make_data_directory("runs", key) / "lock")


def _list_attempts(key: str = "*") -> list[Path]:
    """Returns the attempt directories of `key`, newest first."""
    directories = (
        directory for directory in get_data_directory().glob(f"runs/{key}/[0-9]*") if directory.name.isdecimal()
    )
    return sorted(directories, key=lambda directory: -int(directory.name))


def _read_runs(directories: Iterable[Path]) -> list[StoredRun]:
    runs = []
    for directory in directories:
        try:
            runs.append(StoredRun(directory, RunRecord.read(directory)))
        except FileNotFoundError, NotADirectoryError:
            continue  # unfinished
        except (WastebenchError, OSError) as error:
            # A directory that doesn't match belongs to another tool.
            if re.fullmatch(RUN_ATTEMPTS.regex, directory.relative_to(get_data_directory()).as_posix()):
                print_notice(f"Skipped a run: {error}")
    return runs


def list_stored_runs() -> list[StoredRun]:
    """Returns the finished runs, newest first."""
    runs = _read_runs(_list_attempts())
    if not all((run.directory / IDS_FILE).exists() for run in runs):
        import_mlflow_run_ids()
    return runs


def find_finished_run(key: str) -> StoredRun | None:
    return next((run for run in _read_runs(_list_attempts(key)) if not run.record.inputs_changed), None)


def store_manifest(directory: Path, manifest: Manifest) -> None:
    """Hard-links a copy of `manifest` into `directory`, since a custom dataset may change or be deleted."""
    if not (shared_file := _get_shared_manifest_file(manifest.digest)).exists():
        write_text(shared_file, manifest.text)
    if not (directory / MANIFEST_FILE).exists():
        link_or_copy(shared_file, directory / MANIFEST_FILE)


def create_attempt_directory(key: str, manifest: Manifest, resume: bool = False) -> Path:
    """Creates an attempt directory for `key`. With `resume`, returns the latest one if it is unfinished."""
    latest = next(iter(_list_attempts(key)), None)
    if resume and latest and not (latest / RECORD_FILE).exists():
        remove_partial_files(directory := latest)
    else:
        directory = make_data_directory("runs", key, str(time.time_ns()))
        add_run_id(directory, read_run_ids(directory)[-1])  # stored, so that moving the directory keeps the id
    store_manifest(directory, manifest)
    return directory


def remove_failed_attempts(unused_days: float, checkpoints: bool) -> list[Path]:
    """Removes unfinished attempts. Returns the resumable ones, which are kept unless `checkpoints` is set."""
    resumable = []
    for directory in find_owned_paths(RUN_ATTEMPTS):
        if not (directory / RECORD_FILE).exists():
            with suppress(Timeout), get_run_lock(directory.parent.name).acquire(blocking=False):
                if not checkpoints and _is_resumable(directory):
                    resumable.append(directory)
                elif not (directory / RECORD_FILE).exists() and is_unused(directory, unused_days):
                    remove_path(directory)
    return resumable


def _is_resumable(attempt: Path) -> bool:
    """Only a key's newest attempt is ever resumed."""
    has_state = any(list_files(attempt / name) for name in RESUME_DIRECTORIES)
    return has_state and attempt == _list_attempts(attempt.parent.name)[0]


def _ensure_local_run_index() -> Path:
    """Returns the directory with a marker file per locally written run, creating it on first use."""
    index_directory = get_data_directory() / "runs" / "written-here"
    if not index_directory.exists():
        # Format 1 had no index and could not import runs, so all of its runs are local.
        with FileLock(get_data_directory() / "ledger.lock"):
            if not index_directory.exists():
                with replacing(index_directory) as partial:
                    partial.mkdir()
                    for run in list_stored_runs():
                        if FORMAT_1_CODE in run.fingerprint.model.code and run.has_model:
                            (partial / _get_marker_name(run.directory)).touch()
    return index_directory


def _get_marker_name(directory: Path) -> str:
    return f"{directory.parent.name}-{directory.name}"


def mark_run_as_local(directory: Path) -> None:
    (_ensure_local_run_index() / _get_marker_name(directory)).touch()


def is_local_run(run: StoredRun) -> bool:
    """Whether this data directory wrote `run`, so that its pickles can be trusted."""
    return (
        run.directory.parent.parent == get_data_directory() / "runs"
        and (_ensure_local_run_index() / _get_marker_name(run.directory)).exists()
    )
