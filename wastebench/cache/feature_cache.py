"""Implements the `Cache` protocol. Each item stores its compute time, which counts for every run that uses it."""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Protocol

import numpy as np

from ..images.sequences import Images
from ..plugin_api.specs import CodeVersion
from ..utils import locks
from ..utils.console import create_progress_bar, format_seconds, print_notice
from ..utils.errors import WastebenchError
from ..utils.files import list_files, remove_path, write_text
from ..utils.hardware import cores
from ..utils.paths import get_data_directory
from .cost import Clock, Cost
from .shards import MAX_SHARD_SIZE, Shards

GENERATION_FILE = "generation.txt"
RUN_GENERATIONS_FILE = "cache-generations.json"
MIN_LATENCY_CONTENTION_SECONDS = 0.02  # the kernel accounts CPU time in steps of 10 ms
CONTENDED_LATENCY_LIFETIME_SECONDS = 600  # so that a sweep shares the measurement, and later commands repeat it


class CacheScope(Protocol):
    """What a run's fingerprint adds to its cache keys."""

    def cache_key(self, key: list[object], code: CodeVersion | None) -> str: ...

    def is_current(self) -> bool:
        """False once a file that the keys depend on has changed. New results are then not stored."""


def _read_latency(file: Path) -> Cost | None:
    """Return None if `file` is missing or has expired."""
    if not file.exists():
        return None
    stored = json.loads(file.read_bytes())
    return None if stored["expiry_time"] and stored["expiry_time"] < time.time() else Cost(*stored["cost"])


class DiskCache:
    """The cache that runs share. `--force` rebuilds trained directories in a new generation, which later runs use.

    Later items may derive from such a directory, so their keys include its generation. Nothing is replaced
    in place, so concurrent runs and saved models keep consistent weights and features.
    """

    def __init__(self, scope: CacheScope, root: Path | None = None, forced_generation: str = "") -> None:
        self.generations: list[str] = []  # of the trained directories served so far; part of every later key
        self._forced_generation = forced_generation
        self.clock = Clock()
        self.interrupted_costs: dict[str, Cost] = {}  # the time of an interrupted attempt, by clock name
        self.measures_latency = False  # if set, a row's cost is its warm latency at batch size 1
        self._warmed_up_entries: set[Path] = set()
        self._scope = scope
        self._root = root or get_data_directory() / "cache"

    def save_generations(self, run_directory: Path) -> None:
        """Store the generations, which the saved model needs to find the features of its weights."""
        if self.generations:
            write_text(run_directory / RUN_GENERATIONS_FILE, json.dumps(self.generations))
        else:
            remove_path(run_directory / RUN_GENERATIONS_FILE)

    def load_generations(self, run_directory: Path) -> None:
        if (file := run_directory / RUN_GENERATIONS_FILE).exists():
            self.generations = json.loads(file.read_bytes())

    def _open_entry(self, key: list[object], code: CodeVersion | None) -> Path:
        entry_directory = self._root / self._scope.cache_key(key, code)
        locks.lease_path(entry_directory)
        write_text(entry_directory / "key.json", json.dumps(key)[:4000])  # updates the mtime that `prune` reads
        return entry_directory

    def rows(
        self,
        key: list[object],
        images: Images,
        compute: Callable[[Images], np.ndarray],
        code: CodeVersion | None = None,
        *,
        chunk_size: int = MAX_SHARD_SIZE,
    ) -> np.ndarray:
        with self.clock.pause():
            shards = Shards(self._open_entry([*key, *self.generations], code), str(key[0]), images)
            shards.load_new_shards()
            with (
                create_progress_bar(shards.title, len(shards.missing_keys)) as progress_bar,
                closing(shards.acquire_missing_keys(chunk_size)) as key_batches,
            ):
                for index, image_keys in enumerate(key_batches):
                    with self._use_new_clock() as clock:
                        rows = np.asarray(compute(shards.get_images(image_keys)))
                        cost = Cost().add(clock.get_total_cost(), 1 / len(image_keys))
                    missing_count = len(shards.missing_keys)
                    if index == 0 and (seconds := cost.seconds * missing_count) > 60:
                        print_notice(f"{shards.title}: about {format_seconds(seconds)} for {missing_count:,} images")
                    shards.add(image_keys, rows, cost, self._scope.is_current())
                    progress_bar.update(progress_bar.total - len(shards.missing_keys) - progress_bar.n)
            costs = (
                self._measure_latencies(shards.directory, images, compute) if self.measures_latency else shards.costs
            )
            self.clock.add_cached_costs(shards.directory.name, costs)
            return shards.rows

    def _measure_latencies(
        self, entry_directory: Path, images: Images, compute: Callable[[Images], np.ndarray]
    ) -> dict[str, Cost]:
        """Return each image's latency at batch size 1. It is cached, so other heads and seeds load no backbone."""
        costs = {}
        for index, image_key in enumerate(images.keys):
            file, image = entry_directory / f"latency-{cores()}-{image_key}.json", images.take([index])
            if (cost := _read_latency(file)) is None:
                if entry_directory not in self._warmed_up_entries:
                    with self._use_new_clock():
                        compute(image)
                    self._warmed_up_entries.add(entry_directory)
                with self._use_new_clock() as clock:
                    compute(image)
                    cost, is_contended = clock.get_total_cost(), clock.is_contended(MIN_LATENCY_CONTENTION_SECONDS)
                expiry_time = time.time() + CONTENDED_LATENCY_LIFETIME_SECONDS if is_contended else None
                write_text(file, json.dumps({"cost": cost, "expiry_time": expiry_time}))
            costs[image_key] = cost
        return costs

    def _resolve_generation(self, key: list[object], code: CodeVersion | None) -> str:
        """Return the generation in which `key` was last forced, or "" if it never was."""
        directory = self._open_entry([*key, GENERATION_FILE], code)
        file = directory / GENERATION_FILE
        with locks.shared_storage.acquire_lock(directory / "lock"):
            locks.shared_storage.pull(directory)
            if self._forced_generation:  # recorded before the build, so that an interrupted one can be resumed
                write_text(file, self._forced_generation)
                locks.shared_storage.push(directory)
            return file.read_text() if file.exists() else ""

    def folder(
        self, key: list[object], build: Callable[[Path], None], code: CodeVersion | None = None, *, trained: bool = True
    ) -> Path:
        with self.clock.pause():
            generation = self._resolve_generation(key, code) if trained else ""
            new_generations = [generation] if generation and generation not in self.generations else []
            entry_directory = self._open_entry([*key, *self.generations, *new_generations], code)
            files_directory, record_file = entry_directory / "files", entry_directory / "record.json"
            with locks.shared_storage.acquire_lock(entry_directory / "lock"):
                locks.shared_storage.pull(entry_directory)
                cost = _read_recorded_cost(record_file, files_directory)
                if cost is None:
                    remove_path(record_file)
                    remove_path(files_directory)
                    files_directory.mkdir()
                    with self._use_new_clock(entry_directory.name) as clock:
                        build(files_directory)
                        cost = clock.get_total_cost()
                    if self._scope.is_current():
                        write_text(record_file, json.dumps({"cost": cost, "sizes": _get_file_sizes(files_directory)}))
                        locks.shared_storage.push(entry_directory)
            self.clock.add_cached_costs(entry_directory.name, {"": cost})
            self.generations = list(dict.fromkeys([*self.generations, *new_generations]))
            return files_directory

    @contextmanager
    def _use_new_clock(self, name: str = "") -> Iterator[Clock]:
        outer_clock, self.clock = self.clock, Clock(name, self.interrupted_costs.get(name))
        try:
            yield self.clock
        finally:
            self.clock = outer_clock


def _get_file_sizes(directory: Path) -> dict[str, int]:
    return {file.relative_to(directory).as_posix(): file.stat().st_size for file in list_files(directory)}


def _read_recorded_cost(record_file: Path, directory: Path) -> Cost | None:
    """Return the build cost of `directory`, or None if it is unfinished or its file sizes have changed."""
    try:
        record = json.loads(record_file.read_text())
    except FileNotFoundError, ValueError:
        return None
    return Cost(*record["cost"]) if record["sizes"] == _get_file_sizes(directory) else None


class MemoryCache:
    """Keeps only the latest rows of each key, for a loaded model."""

    def __init__(self) -> None:
        self._last_results: dict[str, tuple[list[str], np.ndarray]] = {}

    def rows(
        self,
        key: list[object],
        images: Images,
        compute: Callable[[Images], np.ndarray],
        code: CodeVersion | None = None,
        *,
        chunk_size: int = MAX_SHARD_SIZE,
    ) -> np.ndarray:
        if self._last_results.get(repr(key), [None])[0] != (keys := images.keys):
            self._last_results[repr(key)] = keys, np.asarray(compute(images))
        return self._last_results[repr(key)][1].copy()

    def folder(
        self, key: list[object], build: Callable[[Path], None], code: CodeVersion | None = None, *, trained: bool = True
    ) -> Path:
        raise WastebenchError("a loaded model can't build a cached directory. Save it with the model.")
