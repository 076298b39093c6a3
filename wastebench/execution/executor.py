"""Executes jobs in local worker processes or on a Ray cluster."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from ..runs.storage import LOG_FILE
from ..utils import hardware
from ..utils.console import print_notice
from ..utils.errors import WastebenchError
from .job import Job
from .run_job import Runner, Steps, execute_job
from .worker import Worker


@dataclass(frozen=True)
class ExecutorOptions:
    jobs: int | None = None  # concurrent runs per machine
    cluster: str | None = None
    gpus: float = 0

    def __post_init__(self) -> None:
        if self.jobs is not None and self.jobs < 1:
            raise WastebenchError(f"--jobs must be at least 1, not {self.jobs}.")
        if not 0 <= self.gpus < math.inf or (self.gpus > 1 and self.gpus % 1):
            raise WastebenchError(
                f"--gpus must be a non-negative integer or a fraction between 0 and 1, not {self.gpus}."
            )
        if self.gpus and self.cluster is None:
            raise WastebenchError(
                "--gpus needs --cluster. On one machine, a run uses the GPUs in CUDA_VISIBLE_DEVICES."
            )
        if self.cluster is not None and not find_spec("ray"):
            raise WastebenchError("--cluster needs Ray. Install wastebench with its extra: pip install '.[cluster]'")

    def open_runner(self, jobs: list[Job]) -> AbstractContextManager[Runner]:
        if self.cluster is None:
            return _open_local_runner(min(self.jobs or 1, len(jobs)))
        from .cluster.driver import open_cluster_runner

        return open_cluster_runner(self.cluster, self.jobs, self.gpus)


@contextmanager
def _open_local_runner(concurrency: int) -> Iterator[Runner]:
    """Yields a runner with `concurrency` workers, each pinned to a disjoint set of cores."""
    if concurrency > hardware.cores():
        concurrency = hardware.cores()
        print_notice(f"Reducing --jobs to {concurrency}, the number of available cores.")
    core_sets = (
        [core_set.tolist() for core_set in np.array_split(hardware.get_available_cores(), concurrency)]
        if concurrency > 1
        else [[]]
    )
    with ExitStack() as stack:
        idle_workers = [stack.enter_context(Worker(core_set)) for core_set in core_sets]

        def run_job(job: Job, run_directory: Path) -> Steps:
            worker = idle_workers.pop()
            try:
                future = worker.start(job.entry, run_directory / LOG_FILE, execute_job, job, run_directory)
                yield future
                if worker.get_result(future):  # the process holds a GPU
                    worker.stop()
            except GeneratorExit:
                worker.stop()  # before the run's lock is released
                raise
            finally:
                idle_workers.append(worker)

        yield Runner(concurrency, run_job)
