"""The data directory, the paths in it that wastebench owns, and disk-full errors."""

import errno
import os
import re
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import platformdirs

from .errors import WastebenchError
from .files import PARTIAL_PREFIX

DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT)
HEX = "[0-9a-f]"
UUID4 = f"{HEX}{{12}}4{HEX}{{3}}[89ab]{HEX}{{15}}"
# The writer is a process id, or the id of a cluster task.
PARTIAL_PATTERN = rf"{re.escape(PARTIAL_PREFIX)}(?P<writer>\d{{1,9}}|{HEX}{{32}})-"


class DiskFullError(WastebenchError):
    pass


def get_data_directory() -> Path:
    override = os.environ.get("WASTEBENCH_HOME")
    return Path(override or platformdirs.user_data_dir("wastebench", appauthor=False)).expanduser().resolve()


def make_data_directory(*parts: str) -> Path:
    directory = get_data_directory().joinpath(*parts)
    directory.mkdir(parents=True, exist_ok=True)
    return directory


def get_state_directory(*parts: str) -> Path:
    """Return the directory for generically named files, which could collide with a project's files."""
    return make_data_directory(".wastebench", *parts)


def is_disk_full(error: BaseException) -> bool:
    """Whether `error`, or an exception in its cause chain, reports a full disk or an exceeded quota."""
    chain = [error]
    while (cause := chain[-1].__cause__ or chain[-1].__context__) and cause not in chain:
        chain.append(cause)
    return any(map(_has_disk_full_code, chain))


def _has_disk_full_code(error: BaseException) -> bool:
    if isinstance(error, sqlite3.Error):
        return getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL
    if isinstance(error, OSError) and error.errno:
        return error.errno in DISK_FULL_ERRNOS
    # Native libraries, such as TensorFlow, drop the errno and keep only the C library's message for it.
    return isinstance(error, DiskFullError) or any(os.strerror(code) in str(error) for code in DISK_FULL_ERRNOS)


@contextmanager
def translate_disk_full_error() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not is_disk_full(error):
            raise
        raise DiskFullError(
            f"A disk is full; wastebench writes to {get_data_directory()}. Free some space "
            "(`wastebench cache --prune` may help) and run the command again. "
            "Finished runs and checkpoints are kept."
        ) from error


class PathPattern(NamedTuple):
    regex: str  # one per path segment, joined by slashes, relative to the data directory
    marker_files: tuple[str, ...] = ()  # one of them must exist in the directory


RUN_ATTEMPTS = PathPattern(rf"runs/{HEX}{{24}}/\d{{19}}")
DATASET_INDEXES = PathPattern(f"datasets/own/{HEX}{{24}}", ("lock", "images.arrow"))
CACHE_ENTRIES = (
    PathPattern(f"cache/{HEX}{{24}}", ("key.json",)),
    PathPattern(f"cache/(scored-{HEX}{{24}}|given-{HEX}{{16}})"),
    PathPattern(f"cache/(run|photos|unpacking)-{UUID4}"),
)
LEASES = PathPattern(rf"leases/{UUID4}\.txt")
# Earlier releases used 12 digits, which must not be confused with a timestamp.
CONTACT_SHEETS = PathPattern(rf"pictures/((audit|labels|show-.+)-{HEX}{{24}}|(audit|labels)-(?!\d+\.){HEX}{{12}})\.jpg")
ALL_PATTERNS = (
    RUN_ATTEMPTS,
    DATASET_INDEXES,
    *CACHE_ENTRIES,
    CONTACT_SHEETS,
    PathPattern(rf"datasets/(.+-{HEX}{{12}}\.(arrow|borrowed)|demo-v\d+)"),
    PathPattern(f"downloads/.+-{HEX}{{12}}"),
    PathPattern(rf"runs/(manifests|imports)/{HEX}{{24,}}\.(csv|json)"),
    PathPattern("runs/written-here"),
    PathPattern(f"mlartifacts/{HEX}{{32}}", ("artifacts",)),
    PathPattern(r"mlflow(-backup-\d{8}-\d{6})?\.db"),
)


def find_owned_paths(*patterns: PathPattern) -> list[Path]:
    """Return the existing paths in the data directory that match one of `patterns`."""
    return [
        path
        for regex, marker_files in patterns
        for path in _find_matches(get_data_directory(), regex.split("/"))
        if not path.name.startswith(PARTIAL_PREFIX)
        and (not marker_files or any((path / name).exists() for name in marker_files))
    ]


def find_owned_partials() -> list[Path]:
    """Return the temporary paths of `files.replacing` whose target is an owned path, or is inside one."""
    partials = [partial for path in find_owned_paths(*ALL_PATTERNS) for partial in path.rglob(f"{PARTIAL_PREFIX}*")]
    for pattern in ALL_PATTERNS:
        *parents, name = pattern.regex.split("/")
        partials += _find_matches(get_data_directory(), [*parents, f"{PARTIAL_PATTERN}(old-)?{name}"])
    return partials


def _find_matches(directory: Path, segments: list[str]) -> Iterator[Path]:
    for path in directory.glob("*"):
        if re.fullmatch(segments[0], path.name):
            yield from _find_matches(path, segments[1:]) if segments[1:] else [path]
