"""Executes a job on a cluster node. Progress is uploaded periodically, so that another node can resume the run."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import cloudpickle
from filelock import FileLock

from ...datasets.dataset import Dataset
from ...datasets.fetching import ensure_fetched
from ...datasets.store import ImageStore
from ...fingerprint.component import Component
from ...fingerprint.import_graph import pin_sources
from ...fingerprint.parameter_values import LOCAL_PREFIX
from ...plugin_api.plugin_manager import get_plugin_manager
from ...runs.record import RECORD_FILE
from ...runs.storage import IDS_FILE, LOG_FILE, MODEL_DIRECTORY
from ...utils import locks
from ...utils.errors import WastebenchError, format_error
from ...utils.files import list_files, remove_path
from ...utils.paths import get_data_directory, make_data_directory
from ..job import copy_with
from ..run_job import RESUME_FILES, execute_job
from ..worker import call_with_log, to_picklable_error
from .remote_storage import RemoteStorage

UPLOAD_INTERVAL_SECONDS = 5


def run_on_node(
    pickled_job: bytes,
    sources: dict[str, bytes],
    remote_directory: Path,
    file_server: Any,
    remote_data_directory: Path,
    task_id: str,
) -> WastebenchError | None:
    """Runs the job into the driver's `remote_directory`. A failure is returned, since the driver retries exceptions."""
    pin_sources(sources)
    locks.shared_storage = storage = RemoteStorage(file_server, remote_data_directory, task_id)
    cache_directory = make_data_directory(
        "cache", f"run-{task_id}"
    )  # where `prune` finds it, if this process is killed
    local_directory = cache_directory / "files"
    try:
        with FileLock(cache_directory / "lock"):
            local_directory.mkdir()
            storage.download(remote_directory, local_directory)
            remove_path(local_directory / IDS_FILE)  # the scheduler may be changing it
            with _upload_periodically(storage, local_directory, remote_directory):
                call_with_log(
                    local_directory / LOG_FILE,
                    cloudpickle.dumps((_execute_pickled_job, (pickled_job, local_directory))),
                )
            for name in RESUME_FILES:
                storage.call_server("remove", remote_directory / name)
            storage.upload(local_directory, remote_directory)  # the record is last: it marks the run as finished
    except (WastebenchError, OSError) as error:
        return to_picklable_error(error)
    finally:
        remove_path(cache_directory)
    return None


@contextmanager
def _upload_periodically(storage: RemoteStorage, local_directory: Path, remote_directory: Path) -> Iterator[None]:
    stopped = threading.Event()

    def upload_progress() -> None:
        while not stopped.wait(UPLOAD_INTERVAL_SECONDS) and not (local_directory / MODEL_DIRECTORY).exists():
            with suppress(FileNotFoundError):  # the model may delete an old checkpoint concurrently
                storage.upload(local_directory, remote_directory, exclude=Path(RECORD_FILE))

    remove_path(local_directory / MODEL_DIRECTORY)
    thread = threading.Thread(target=upload_progress)
    thread.start()
    try:
        yield
    finally:
        stopped.set()
        thread.join()
        storage.call_server("remove", remote_directory / MODEL_DIRECTORY)
        _link_cached_files(storage, local_directory, remote_directory)
        storage.upload(local_directory, remote_directory, exclude=Path(RECORD_FILE))


def _link_cached_files(storage: RemoteStorage, local_directory: Path, remote_directory: Path) -> None:
    """Recreates the saved model's hard links into the cache on the driver, so that runs share backbone weights."""
    files_by_inode = {
        file.stat().st_ino: file for file in list_files(local_directory / MODEL_DIRECTORY) if file.stat().st_nlink > 1
    }
    for cached in get_data_directory().glob("cache/*/files/*") if files_by_inode else ():
        with suppress(FileNotFoundError):
            if file := files_by_inode.get(cached.stat().st_ino):
                storage.call_server(
                    "link", storage.to_remote_path(cached), remote_directory / file.relative_to(local_directory)
                )


def _execute_pickled_job(pickled_job: bytes, local_directory: Path) -> None:
    try:
        job = cloudpickle.loads(pickled_job)
    except (ImportError, AttributeError) as error:
        raise WastebenchError(f"a node can't load it ({format_error(error)}). Install it on every node.") from None
    storage = locks.shared_storage
    assert isinstance(storage, RemoteStorage)
    with locks.hold_cache_leases():
        entry = job.entry.map_components(lambda component: _localize_component(component, storage))
        dataset = _localize_dataset(job.dataset, storage)
        pools = tuple(replace(pool, dataset=_localize_dataset(pool.dataset, storage)) for pool in job.pools)
        execute_job(copy_with(job, entry=entry, dataset=dataset, pools=pools), local_directory)


def _localize_dataset(dataset: Dataset, storage: RemoteStorage) -> Dataset:
    dataset = replace(dataset, store=ImageStore(storage.to_local_path(dataset.store.file)))
    locks.lease_path(dataset.store.file)
    ensure_fetched(dataset)
    return dataset


def _localize_component(component: Component, storage: RemoteStorage) -> Component:
    """Returns `component` with local copies of its `Path` parameters, and with this node's code version."""
    values, spec = dict(component.explicit_values), component.spec
    for name, value in component.explicit_values.items():
        if isinstance(value, Path):
            cache_directory = (
                get_data_directory() / "cache" / component.fingerprint.settings[name].replace(LOCAL_PREFIX, "given-")
            )
            locks.lease_path(cache_directory)
            values[name] = cache_directory / value.name
            storage.download(value, values[name])
    spec_type: Any = type(spec)
    if spec.code and get_plugin_manager().get_provider(spec_type, spec.name):
        spec = replace(spec, code=get_plugin_manager().find_spec(spec_type, spec.name).code)
    return copy_with(component, spec=spec, explicit_values=values)
