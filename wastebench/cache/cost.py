"""Measures uncached time: a model's elapsed time, plus the original compute time of each cached item it uses."""

import time
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

import psutil

from ..images.decode_cache import get_saved_decode_seconds
from ..utils.hardware import cores, get_available_cores, is_gpu_in_use

# Cores count as shared if other processes used this fraction of the machine's CPU time, and over a second.
SHARED_CPU_FRACTION = 0.15


class Cost(NamedTuple):
    seconds: float = 0.0
    shared_seconds: float = 0.0  # measured under CPU contention or a CPU quota
    gpu_seconds: float = 0.0  # measured in a process that used a GPU

    @property
    def shared_cores(self) -> bool:
        return self.shared_seconds > 0.1 * self.seconds

    def add(self, other: Cost, factor: float = 1) -> Cost:
        return Cost(*(value + factor * other_value for value, other_value in zip(self, other, strict=True)))


def _get_time() -> float:
    """Return `perf_counter` plus the decoding time that the decode cache saved this process."""
    return time.perf_counter() + get_saved_decode_seconds() / cores()


def _get_other_cpu_seconds() -> float:
    """Return the CPU time of all processes except this one and its children."""
    system, process = psutil.cpu_times(), psutil.Process().cpu_times()
    busy = system.user + system.system + getattr(system, "nice", 0)
    return busy - (process.user + process.system + process.children_user + process.children_system)


class Clock:
    """Times the work called `name`. `carried` is the time that an interrupted attempt already spent on it."""

    def __init__(self, name: str = "", carried: Cost | None = None) -> None:
        self.name, self.resumed_cost = name, carried or Cost()
        self._measured_cost = self._cached_cost = Cost()
        self._counted_items: dict[str, set[str]] = {}
        self._restart()

    def _restart(self) -> None:
        self._start_time, self._start_other_cpu_seconds = _get_time(), _get_other_cpu_seconds()

    def get_elapsed_cost(self) -> Cost:
        return self._measure_cost().add(self.resumed_cost)

    def is_contended(self, min_seconds: float = 1) -> bool:
        """Whether other processes used `SHARED_CPU_FRACTION` of the CPU time, and `min_seconds`, since the start."""
        cpu_seconds = (_get_time() - self._start_time) * max(cores(), psutil.cpu_count() or 1)
        other_cpu_seconds = _get_other_cpu_seconds() - self._start_other_cpu_seconds
        return other_cpu_seconds > max(min_seconds, SHARED_CPU_FRACTION * cpu_seconds)

    def _measure_cost(self) -> Cost:
        seconds = _get_time() - self._start_time
        is_shared = self.is_contended() or cores() < len(get_available_cores())
        return self._measured_cost.add(
            Cost(seconds, seconds if is_shared else 0.0, seconds if is_gpu_in_use() else 0.0)
        )

    def get_total_cost(self) -> Cost:
        return self.get_elapsed_cost().add(self._cached_cost)

    def add_cached_costs(self, entry_name: str, costs: Mapping[str, Cost]) -> None:
        """Add the `costs` of items in the cache entry `entry_name`. An item counts once, however often it is used."""
        counted_items = self._counted_items.setdefault(entry_name, set())
        for cost, count in Counter(cost for item, cost in costs.items() if item not in counted_items).items():
            self._cached_cost = self._cached_cost.add(cost, count)
        counted_items.update(costs)

    @contextmanager
    def pause(self) -> Iterator[None]:
        self._measured_cost = self._measure_cost()
        try:
            yield
        finally:
            self._restart()
