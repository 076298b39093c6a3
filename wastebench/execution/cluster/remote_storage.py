"""Shared storage for cluster nodes, backed by a Ray actor that serves the driver's data directory."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import batched
from pathlib import Path
from typing import Any

import ray
from filelock import BaseFileLock, FileLock, Timeout
from ray.exceptions import RayTaskError

from ...datasets.store import ImageStore
from ...utils.files import PARTIAL_PREFIX, link_or_copy, list_files, remove_path
from ...utils.locks import SharedStorage
from ...utils.paths import get_data_directory

CHUNK_BYTES = 32 * 2**20
FileSignature = tuple[int, int]  # size and mtime in nanoseconds, which a transfer preserves
IMAGES_PER_CALL = 64


def list_signatures(root: Path) -> dict[Path, FileSignature]:
    """Returns the signature of each file by its path relative to `root`, except locks and partial files."""
    signatures = {}
    for file in list_files(root):
        name = file.relative_to(root)
        if not (any(batch.startswith(PARTIAL_PREFIX) for batch in name.parts) or is_lock(name)):
            with suppress(FileNotFoundError):
                status = file.stat()
                signatures[name] = status.st_size, status.st_mtime_ns
    return signatures


def is_lock(name: Path) -> bool:
    return name.as_posix().partition("-")[0] == "lock"


def append_chunk(target: Path, task_id: str, data: bytes, signature: FileSignature | None) -> None:
    """Appends `data` to a partial file. The last chunk carries `signature`, and renames the file to `target`."""
    partial = target.with_name(f"{PARTIAL_PREFIX}{task_id}-{target.name}")
    partial.parent.mkdir(parents=True, exist_ok=True)
    with partial.open("ab") as stream:
        stream.write(data)
    if signature:
        os.utime(partial, ns=(signature[1], signature[1]))
        partial.replace(target)


class FileServer:
    """The actor on the driver. A `task_id` identifies one attempt at a run."""

    def __init__(self) -> None:
        self._locks: dict[tuple[str, Path], BaseFileLock] = {}

    def acquire(self, task_id: str, file: Path) -> bool:
        lock = FileLock(file, thread_local=False)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            return False
        self._locks[task_id, file] = lock
        return True

    def release(self, task_id: str, file: Path | None = None) -> None:
        """Releases the task's lock on `file`, or all of its locks if `file` is None, as when its node has died."""
        for key in [key for key in self._locks if key[0] == task_id and file in (None, key[1])]:
            self._locks.pop(key).release()

    def list_signatures(self, root: Path) -> dict[Path, FileSignature]:
        return list_signatures(root)

    def read_chunk(self, file: Path, offset: int) -> bytes:
        with file.open("rb") as stream:
            stream.seek(offset)
            return stream.read(CHUNK_BYTES)

    def append_chunk(self, target: Path, task_id: str, data: bytes, signature: FileSignature | None) -> None:
        append_chunk(target, task_id, data, signature)

    def link(self, source: Path, target: Path) -> None:
        if source.is_file():
            target.parent.mkdir(parents=True, exist_ok=True)
            remove_path(target)
            link_or_copy(source, target)

    def remove(self, path: Path) -> None:
        remove_path(path)

    def list_image_hashes(self, store: Path) -> list[str]:
        return ImageStore(store).list_hashes() if ImageStore(store).is_complete() else []

    def read_images(self, store: Path, hashes: Sequence[str]) -> list[bytes]:
        return list(map(ImageStore(store).read, hashes))


class RemoteStorage(SharedStorage):
    def __init__(self, file_server: Any, remote_data_directory: Path, task_id: str) -> None:
        self._file_server, self._remote_data_directory, self._task_id = file_server, remote_data_directory, task_id

    def call_server(self, method: str, *arguments: object) -> Any:
        try:
            return ray.get(getattr(self._file_server, method).remote(*arguments))
        except RayTaskError as error:
            raise error.cause from None  # Ray's wrapper drops errno

    def to_remote_path(self, path: Path) -> Path:
        return self._remote_data_directory / path.relative_to(get_data_directory())

    def to_local_path(self, path: Path) -> Path:
        return get_data_directory() / path.relative_to(self._remote_data_directory)

    @contextmanager
    def acquire_lock(self, lock: Path, blocking: bool = True) -> Iterator[None]:
        while not self.call_server("acquire", self._task_id, self.to_remote_path(lock)):
            if not blocking:
                raise Timeout(str(lock))
            time.sleep(0.25)
        try:
            yield
        finally:
            self.call_server("release", self._task_id, self.to_remote_path(lock))

    def pull(self, directory: Path) -> None:
        self.download(self.to_remote_path(directory), directory)

    def push(self, directory: Path) -> None:
        self.upload(directory, self.to_remote_path(directory))

    def pull_images(self, store: Path) -> None:
        def download_images(hashes: list[str]) -> Iterator[tuple[str, bytes]]:
            for batch in batched(hashes, IMAGES_PER_CALL, strict=False):
                yield from zip(batch, self.call_server("read_images", self.to_remote_path(store), batch), strict=True)

        if hashes := self.call_server("list_image_hashes", self.to_remote_path(store)):
            ImageStore(store).write(download_images(hashes))

    def download(self, source: Path, target: Path) -> None:
        """Copies the file or directory `source` from the driver, skipping files whose signatures match."""
        for name, signature in sorted(
            self.call_server("list_signatures", source).items() - list_signatures(target).items()
        ):
            offsets = range(0, signature[0] or 1, CHUNK_BYTES)
            for offset in offsets:
                data = self.call_server("read_chunk", source / name, offset)
                append_chunk(target / name, self._task_id, data, signature if offset == offsets[-1] else None)

    def upload(self, source: Path, target: Path, exclude: Path | None = None) -> None:
        """Copies the directory `source` to the driver, skipping `exclude` and files whose signatures match."""
        for name, signature in sorted(
            list_signatures(source).items() - self.call_server("list_signatures", target).items()
        ):
            if name == exclude:
                continue
            with (source / name).open("rb") as stream:
                while len(data := stream.read(CHUNK_BYTES)) == CHUNK_BYTES:
                    self.call_server("append_chunk", target / name, self._task_id, data, None)
                self.call_server("append_chunk", target / name, self._task_id, data, signature)
