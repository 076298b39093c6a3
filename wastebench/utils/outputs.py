"""Writes the files that `--out` names: atomically, and never over a file that wastebench didn't write."""

import os
import platform
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import BaseFileLock, FileLock

from .errors import WastebenchError
from .files import PARTIAL_PREFIX, hash_json, path_digest, remove_path
from .paths import get_state_directory

MAX_LEDGER_ENTRIES = 10_000  # an evicted output needs --overwrite
# A process id is meaningful only on its host, and the directory may be on a shared file system.
STAGING_PREFIX = f"{PARTIAL_PREFIX}wastebench-{hash_json(platform.node())[:8]}-"


def check_output(path: Path, *, overwrite: bool = False, inputs: Iterable[str | Path] = ()) -> None:
    """Raise unless `path` may be written. Call it before long work. A file in `inputs` is never replaced."""
    target = path.resolve()
    if path.is_dir():
        raise WastebenchError(f"{path} is a directory. Name a file.")
    if _is_stream(path):
        return
    if not (ancestor := _find_existing_ancestor(target)).is_dir():
        raise WastebenchError(f"Can't write {path}: {ancestor} is not a directory. Name another path.")
    if not os.access(ancestor, os.W_OK) or (target.exists() and not os.access(target, os.W_OK)):
        raise WastebenchError(f"Can't write {path}: permission denied. Name another path.")
    if not target.exists():
        return
    if any(source.exists() and source.samefile(target) for source in (Path(name).expanduser() for name in inputs)):
        raise WastebenchError(f"{path} is an input of this command. Name another output path.")
    if not (overwrite or is_unchanged_output(target)):
        raise WastebenchError(
            f"{path} exists, and wastebench didn't write it or it was edited since. "
            "Name another path, or pass --overwrite to replace it."
        )


@contextmanager
def write_output(path: Path, *, overwrite: bool = False) -> Iterator[Path]:
    """Yield a temporary path with the same name, which replaces `path` only if the block succeeds."""
    with write_outputs([path], overwrite=overwrite) as (temporary_path,):
        yield temporary_path


@contextmanager
def write_outputs(paths: Sequence[Path], *, overwrite: bool = False) -> Iterator[list[Path]]:
    """`write_output` for files that belong together: if one is rejected, none is written.

    A temporary path that the block doesn't create leaves its target as it is. Symbolic links are followed.
    """
    for path in paths:
        check_output(path, overwrite=overwrite)
    with ExitStack() as stack:
        staged = {}
        for path in paths:
            parent = Path(tempfile.gettempdir()) if _is_stream(path) else _find_existing_ancestor(path.resolve())
            staged[path] = stack.enter_context(create_staging_directory(parent)) / path.name
        yield [staged[path] for path in paths]
        written = {path: file for path, file in staged.items() if file.exists()}
        streams = [path for path in written if _is_stream(path)]
        _commit_files({path: file for path, file in written.items() if path not in streams}, overwrite)
        for path in streams:
            with written[path].open("rb") as source, path.open("wb") as stream:
                shutil.copyfileobj(source, stream)


@contextmanager
def create_staging_directory(parent: Path) -> Iterator[Path]:
    """Yield a unique temporary directory in `parent`, after removing those that killed processes left there."""
    import psutil

    for directory in list(parent.glob(f"{STAGING_PREFIX}*")):
        match = re.fullmatch(rf"{re.escape(STAGING_PREFIX)}(\d{{1,9}})-\w+", directory.name)
        if match and not psutil.pid_exists(int(match[1])):
            shutil.rmtree(directory, ignore_errors=True)  # it may be another user's
    with tempfile.TemporaryDirectory(prefix=f"{STAGING_PREFIX}{os.getpid()}-", dir=parent) as name:
        yield Path(name)


def is_unchanged_output(path: Path) -> bool:
    """Whether `write_outputs` wrote this content at this path, with this data directory."""
    with _get_ledger_lock():
        return path.is_file() and _get_ledger_entry(path.resolve(), path).exists()


def _get_ledger_lock() -> BaseFileLock:
    return FileLock(get_state_directory() / "outputs.lock", is_singleton=True)  # reentrant


def _commit_files(staged: dict[Path, Path], overwrite: bool) -> None:
    ledger = get_state_directory("outputs")
    with _get_ledger_lock():
        for path in staged:
            check_output(path, overwrite=overwrite)  # the file may have appeared or changed during the work
        for path, file in staged.items():
            target = path.resolve()
            with file.open("r+b") as stream:
                os.fsync(stream.fileno())
            # Recorded first, so that a kill leaves either version of the file replaceable.
            (entry := _get_ledger_entry(target, file)).touch()
            if target.exists():
                shutil.copymode(target, file)
            target.parent.mkdir(parents=True, exist_ok=True)
            file.replace(target)
            for superseded in set(ledger.glob(f"{entry.stem}.*")) - {entry}:
                remove_path(superseded)
        if len(entries := list(ledger.iterdir())) > MAX_LEDGER_ENTRIES:
            for entry in sorted(entries, key=lambda entry: entry.stat().st_mtime_ns)[:-MAX_LEDGER_ENTRIES]:
                remove_path(entry)


def _get_ledger_entry(target: Path, content_file: Path) -> Path:
    """Return the path of an empty file named PATH_DIGEST.CONTENT_DIGEST."""
    return get_state_directory("outputs") / f"{hash_json(str(target))[:32]}.{path_digest(content_file)[:32]}"


def _is_stream(path: Path) -> bool:
    """Whether `path` is a pipe or a device, such as /dev/stdout, which must be written and not replaced."""
    return path.exists() and not (path.is_file() or path.is_dir())


def _find_existing_ancestor(path: Path) -> Path:
    return next(parent for parent in path.parents if parent.exists())
