"""Stores cached rows in shard files. Concurrent processes divide the missing rows, so none is computed twice."""

import zipfile
from collections import deque
from collections.abc import Generator
from contextlib import ExitStack
from functools import lru_cache
from itertools import batched
from pathlib import Path

import numpy as np
import psutil
from filelock import Timeout

from ..images.sequences import Images
from ..utils import locks
from ..utils.console import format_bytes
from ..utils.errors import WastebenchError
from ..utils.files import hash_json, replacing
from .cost import Cost

MAX_SHARD_SIZE = 256  # images; also the default chunk size, which bounds the work lost when a process is killed
BUCKET_COUNT = 64  # keys are hashed to buckets, which are the unit of locking
MAX_MEMOIZED_SHARD_BYTES = 2_500_000


class Shards:
    """Fills `rows` and `costs` for `images`. `missing_keys` maps each key without a row to its image indices."""

    def __init__(self, directory: Path, title: str, images: Images) -> None:
        self.directory, self.title = directory, title
        self.rows = np.empty(0)
        self.costs: dict[str, Cost] = {}
        self.missing_keys: dict[str, list[int]] = {}
        for index, key in enumerate(images.keys):
            self.missing_keys.setdefault(key, []).append(index)
        self._images = images
        self._loaded_files: set[Path] = set()

    def get_images(self, keys: list[str]) -> Images:
        return self._images.take([self.missing_keys[key][0] for key in keys])

    def load_new_shards(self) -> None:
        """Fill missing rows from the shards written since the last call. Delete corrupt shards."""
        locks.shared_storage.pull(self.directory)
        for file in sorted(set(self.directory.glob("[!.]*.npz")) - self._loaded_files):
            self._loaded_files.add(file)
            try:
                status = file.stat()
                signature = status.st_size, status.st_mtime_ns
                if not self.missing_keys.keys().isdisjoint(keys := _read_keys(file, signature)):
                    read_rows = _read_rows_cached if status.st_size <= MAX_MEMOIZED_SHARD_BYTES else _read_rows
                    self._fill_rows(keys, *read_rows(file, signature))
            except zipfile.BadZipFile, EOFError, KeyError, ValueError, FileNotFoundError:
                file.unlink(missing_ok=True)

    def acquire_missing_keys(self, chunk_size: int = MAX_SHARD_SIZE) -> Generator[list[str]]:
        """Yield up to `chunk_size` missing keys at a time while holding their locks. Pass their rows to `add`."""
        buckets: dict[int, list[str]] = {}
        for key in self.missing_keys:
            buckets.setdefault(int(key[:4], 16) % BUCKET_COUNT, []).append(key)
        queue = deque(sorted(buckets))
        while queue and self.missing_keys:
            with ExitStack() as lock_stack:
                acquired_keys = self._acquire_buckets(queue, buckets, lock_stack, chunk_size)
                self.load_new_shards()
                missing = [key for key in acquired_keys if key in self.missing_keys]
                yield from map(list, batched(missing, chunk_size, strict=False))

    def _acquire_buckets(
        self, queue: deque[int], buckets: dict[int, list[str]], lock_stack: ExitStack, chunk_size: int
    ) -> list[str]:
        """Lock free buckets totalling about `chunk_size` keys, and return those. If none is free, wait for one."""
        keys: list[str] = []
        for _ in range(len(queue)):
            if keys and len(keys) + len(buckets[queue[0]]) > chunk_size:
                break
            try:
                lock_stack.enter_context(
                    locks.shared_storage.acquire_lock(self.directory / f"lock-{queue[0]}", blocking=False)
                )
                keys += buckets[queue.popleft()]
            except Timeout:
                queue.rotate(-1)
        if not keys:
            lock_stack.enter_context(locks.shared_storage.acquire_lock(self.directory / f"lock-{queue[0]}"))
        return keys or buckets[queue.popleft()]

    def add(self, keys: list[str], rows: np.ndarray, cost: Cost, should_store: bool) -> None:
        if len(rows) != len(keys):
            raise WastebenchError(f"{self.title}: got {len(rows)} rows for {len(keys)} images.")
        for start in range(0, len(keys) if should_store else 0, MAX_SHARD_SIZE):
            self._write_shard(keys[start : start + MAX_SHARD_SIZE], rows[start : start + MAX_SHARD_SIZE], cost)
        self._fill_rows(keys, rows, cost)

    def _write_shard(self, keys: list[str], rows: np.ndarray, cost: Cost) -> None:
        if (is_finite := _find_finite_rows(rows)).any():
            file = self.directory / f"{hash_json(keys)[:24]}.npz"
            with replacing(file) as partial:
                np.savez(partial, keys=np.array(keys, "S")[is_finite], rows=rows[is_finite], cost=cost)
            self._loaded_files.add(file)
            locks.shared_storage.push(self.directory)

    def _fill_rows(self, keys: list[str], rows: np.ndarray, cost: Cost) -> None:
        if not self.rows.size:
            if (size := len(self._images) * rows[0].nbytes) > psutil.virtual_memory().total:
                raise WastebenchError(f"{self.title} would take {format_bytes(size)}, more than this machine's memory.")
            self.rows = np.empty((len(self._images), *rows.shape[1:]), rows.dtype)
        for key, row in zip(keys, rows, strict=True):
            for index in self.missing_keys.pop(key, ()):
                self.rows[index] = row
                self.costs[key] = cost


@lru_cache(maxsize=4096)
def _read_keys(file: Path, signature: tuple[int, int]) -> list[str]:
    with np.load(file) as shard:
        return shard["keys"].astype(str).tolist()


def _read_rows(file: Path, signature: tuple[int, int]) -> tuple[np.ndarray, Cost]:
    with np.load(file) as shard:
        rows, cost = shard["rows"], Cost(*shard["cost"].tolist())
    if not _find_finite_rows(rows).all():  # the computation was faulty, so the entire shard is discarded
        raise ValueError(f"{file} has a non-finite row")
    return rows, cost


def _find_finite_rows(rows: np.ndarray) -> np.ndarray:
    """Return a boolean mask of the rows without NaN or infinity."""
    if not np.issubdtype(rows.dtype, np.inexact):
        return np.ones(len(rows), bool)
    return np.isfinite(rows).reshape(len(rows), -1).all(axis=1)


# A worker's next head or seed reads the same shards, which takes a fifth of the per-run overhead.
_read_rows_cached = lru_cache(maxsize=160)(_read_rows)
