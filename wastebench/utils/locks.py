"""Leases, which protect paths in use from `cache --prune`, and locks on cache entries."""

import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from .files import remove_path
from .paths import LEASES, find_owned_paths, get_data_directory, make_data_directory

_active_leases: dict[Path, set[Path]] = {}  # the leased paths, by lease file


def _get_lease_lock() -> FileLock:
    return FileLock(make_data_directory("leases") / "gate")


@contextmanager
def hold_cache_leases() -> Iterator[None]:
    """Keep the leases that `lease_path` takes until the block or the process ends."""
    lease_file = make_data_directory("leases") / f"{uuid.uuid4().hex}.txt"
    lock_file = lease_file.with_suffix(".lock")
    try:
        with FileLock(lock_file):
            _active_leases[lease_file] = set()
            try:
                yield
            finally:
                del _active_leases[lease_file]
    finally:
        remove_path(lease_file)
        remove_path(lock_file)


def lease_path(path: Path) -> None:
    """Protect `path` from pruning. Call it before reading `path`."""
    for lease_file, leased_paths in list(_active_leases.items()):
        if path not in leased_paths and path.is_relative_to(get_data_directory()):
            with _get_lease_lock(), lease_file.open("a", encoding="utf-8") as stream:
                print(path.relative_to(get_data_directory()), file=stream)
            leased_paths.add(path)


@contextmanager
def lock_leased_paths() -> Iterator[set[Path]]:
    """Yield the paths that running processes have leased, and block new leases until the block ends."""
    with _get_lease_lock():
        leased_paths = set()
        for file in find_owned_paths(LEASES):
            try:
                with FileLock(file.with_suffix(".lock"), blocking=False):
                    remove_path(file)  # its process has exited
                remove_path(file.with_suffix(".lock"))
            except Timeout:
                with suppress(FileNotFoundError):
                    leased_paths |= {
                        get_data_directory() / line for line in file.read_text(encoding="utf-8").splitlines()
                    }
        yield leased_paths


class SharedStorage:
    """Synchronizes cache entries. Local processes share a disk, so only a cluster overrides the transfers."""

    def acquire_lock(self, lock_file: Path, blocking: bool = True) -> AbstractContextManager[object]:
        """Return an exclusive lock. If it is held, entering it waits, or raises `Timeout` unless `blocking`."""
        return FileLock(lock_file, blocking=blocking)

    def pull(self, directory: Path) -> None:
        """Download the files that other nodes added to `directory`."""

    def push(self, directory: Path) -> None:
        """Upload the files that this process added to `directory`."""

    def pull_images(self, store_file: Path) -> None:
        """Download a dataset's `store_file`, if another node has it."""


shared_storage = SharedStorage()
