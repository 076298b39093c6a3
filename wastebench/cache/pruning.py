"""Removes cache entries and temporary files that no running command uses."""

import re
import time
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
from filelock import FileLock, Timeout

from ..utils.files import remove_path
from ..utils.locks import lock_leased_paths
from ..utils.paths import PARTIAL_PATTERN, find_owned_partials

ABANDONED_AFTER_DAYS = 1  # for a partial file written on another cluster node


def is_unused(path: Path, days: float) -> bool:
    return time.time() - path.stat().st_mtime >= days * 86400


def remove_unless_leased(directories: Iterable[Path]) -> None:
    for directory in directories:
        with lock_leased_paths() as leased_paths, suppress(Timeout, FileNotFoundError), ExitStack() as locks:
            if not any(path.is_relative_to(directory) for path in leased_paths):
                # Cluster nodes take these locks instead of leases.
                for lock in directory.glob("lock*"):
                    locks.enter_context(FileLock(lock, blocking=False))
                locks.close()
                remove_path(directory)


def remove_abandoned_partials() -> None:
    for partial in find_owned_partials():
        if match := re.match(PARTIAL_PATTERN, partial.name):
            writer = match["writer"]
            with suppress(FileNotFoundError):
                is_local = len(writer) < 10
                is_abandoned = (
                    not psutil.pid_exists(int(writer)) if is_local else is_unused(partial, ABANDONED_AFTER_DAYS)
                )
                if is_abandoned:
                    remove_path(partial)
