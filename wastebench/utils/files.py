"""File hashing and atomic writes."""

import hashlib
import json
import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

from .errors import WastebenchError

PARTIAL_PREFIX = ".partial-"
TIMESTAMP_RESOLUTION_SECONDS = 2


def hash_bytes(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def read_unchanged(file: Path, expected_hash: str) -> bytes:
    """Read `file` and verify its `expected_hash`, since cached results are keyed on that hash."""
    try:
        data = file.read_bytes()
    except FileNotFoundError:
        data = None
    if data is None or hash_bytes(data) != expected_hash:
        raise WastebenchError(f"{file} has changed or been deleted since the command started. Run the command again.")
    return data


def hash_json(*parts: object) -> str:
    """Return the SHA-256 digest of the JSON values `parts`."""
    return hash_bytes(json.dumps(parts, sort_keys=True).encode())


def list_files(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    files = (file for file in path.rglob("*") if file.is_file() and "__pycache__" not in file.parts)
    return sorted(files, key=Path.as_posix)


def path_digest(path: Path, ignoring: str = "") -> str:
    """Hash a file's content, or the names and content of a directory's files except those named `ignoring`."""
    return hash_json(
        [(file.relative_to(path).as_posix(), _hash_file(file)) for file in list_files(path) if file.name != ignoring]
    )


def _hash_file(file: Path) -> str:
    status = file.stat()
    # Two writes within the timestamp resolution can have the same signature, so recent files bypass the cache.
    is_signature_reliable = time.time() - max(status.st_ctime, status.st_mtime) > TIMESTAMP_RESOLUTION_SECONDS
    signature = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return (_hash_file_cached if is_signature_reliable else _hash_file_cached.__wrapped__)(file, signature)


@lru_cache(maxsize=100_000)
def _hash_file_cached(file: Path, signature: tuple[int, ...]) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def get_total_size(path: Path) -> int:
    return sum(file.stat().st_size for file in list_files(path))


def remove_path(path: Path) -> None:
    if path.is_dir(follow_symlinks=False):
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """Yield a temporary path for a file or directory, which replaces `target` only if the block succeeds."""
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f"{PARTIAL_PREFIX}{os.getpid()}-{target.name}")
    backup = target.with_name(f"{PARTIAL_PREFIX}{os.getpid()}-old-{target.name}")
    remove_path(partial)
    try:
        yield partial
        if target.is_dir():
            target.replace(backup)
        partial.replace(target)
    finally:
        if backup.exists() and not target.exists():
            backup.replace(target)
        remove_path(partial)
        remove_path(backup)


def remove_partial_files(directory: Path, name: str = "*") -> None:
    """Remove the temporary paths that `replacing` left in a killed process. Hold the writers' lock."""
    for partial in list(directory.rglob(f"{PARTIAL_PREFIX}*-{name}")):
        remove_path(partial)


def write_text(target: Path, text: str) -> None:
    with replacing(target) as partial:
        partial.write_bytes(text.encode())


def link_or_copy(source: Path, target: Path) -> None:
    """Hard-link `source` at `target`, or copy it if the file system doesn't support that."""
    try:
        target.hardlink_to(source)
    except OSError:
        shutil.copyfile(source, target)


def read_record[T](
    file: Path, max_format: int, parse: Callable[[dict[str, Any]], T], invalid_message: str = "is corrupt"
) -> T:
    """Parse a JSON record whose `format` is at most `max_format`. `invalid_message` follows its path in errors."""
    try:
        record = json.loads(file.read_bytes())
        if record["format"] > max_format:
            raise WastebenchError(f"{file} is from a newer wastebench. Upgrade to open it.")
        return parse(record)
    except KeyError, TypeError, ValueError:
        raise WastebenchError(f"{file} {invalid_message}.") from None
