"""Times a submission's entry on this processor, without training it in full."""

import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import psutil

from ..cache.feature_cache import MemoryCache
from ..execution.job import Job, train_model
from ..execution.planning import plan_jobs
from ..execution.worker import Worker
from ..inference.model_loading import SavedModel
from ..metrics.model_output import get_predict_method, is_remote
from ..plugin_api.parameters import get_parameters
from ..plugin_api.specs import DatasetSpec
from ..runs.entry import resolve_model_spec
from ..runs.storage import MODEL_DIRECTORY
from ..utils.errors import WastebenchError
from ..utils.locks import hold_cache_leases
from ..utils.paths import get_state_directory
from .reruns import restore_params
from .submission import Submission

# Changing any of these changes the method, so bump `measurements.FORMAT` and measure every entry again.
DATASET = "compostnet"
IMAGE_COUNT, WARM_UP_COUNT = 15, 2
MIN_SECONDS = 1.0  # long enough for the kernel's CPU accounting, which has a resolution of 10 ms
MAX_OTHER_CPU_FRACTION = 0.1  # of all cores
# Replacements for parameters that don't change the cost of a prediction.
QUICK_PARAMS = {"epochs": 1, "teacher": "majority"}


def plan_timing_job(submission: Submission, dataset: DatasetSpec) -> Job:
    """Returns a 1-shot job without augmentation, whose model has the same architecture as the entry's.

    Entries that differ only in their augmentation or in `QUICK_PARAMS` get equal fingerprints.
    """
    spec = resolve_model_spec(submission.model)
    settings = next(iter(submission.experiments.values())).settings
    params: dict[str, Any] = restore_params(submission, settings or {})
    params |= {name: value for name, value in QUICK_PARAMS.items() if settings is None or name in settings}
    if (settings or params).get("scheme") == "staged":  # it needs one epoch in each stage
        params |= {"epochs": 2, "frozen_epochs": 1}
    if params.get("precision") in ("bf16", "fp16"):  # most processors lack them, and run such a model in fp32
        params["precision"] = "fp32"
    params = {name: value for name, value in params.items() if name in get_parameters(spec)}
    shots = [1] if spec.needs_training else []
    jobs, failures = plan_jobs([submission.model], [dataset], ["none"], params, 1, "test", shots=shots)
    if failures:
        raise WastebenchError(failures[0])
    return jobs[0]


def measure_entry_latency(job: Job, worker: Worker) -> float:
    """Returns the median seconds per image. Features and converted networks come from the cache, and stay there."""
    with TemporaryDirectory() as directory:
        log_file = get_state_directory() / "saved-model.log"
        seconds, other_fraction = worker.call(job.entry, log_file, _fit_and_time, job, Path(directory))
    if other_fraction > MAX_OTHER_CPU_FRACTION:
        raise WastebenchError(
            f"other processes used {other_fraction:.0%} of the cores, and the limit is {MAX_OTHER_CPU_FRACTION:.0%}. "
            "Stop them and run this again."
        )
    return seconds


@hold_cache_leases()
def _fit_and_time(job: Job, directory: Path) -> tuple[float, float]:
    """Returns the median seconds, and the fraction of the cores that other processes used meanwhile.

    It times the model as `predict` loads it, so that no cached feature can stand in for its network.
    """
    model, _ = train_model(job, directory, job.create_cache())
    if is_remote(model):
        raise WastebenchError("it runs on a remote service, not on this processor.")
    (model_directory := directory / MODEL_DIRECTORY).mkdir()
    model.save(model_directory)
    del model
    saved_model = SavedModel(model_directory, job.dataset.manifest.class_names, job.entry.model, is_trusted=True)
    predict = get_predict_method(saved_model.load(MemoryCache()))
    rows = job.dataset.get_shuffled_rows("val")[: IMAGE_COUNT + WARM_UP_COUNT]

    def time_prediction(index: int) -> float:
        start_time = time.perf_counter()
        predict(job.dataset.get_images([rows[index]]))
        return time.perf_counter() - start_time

    for index in range(WARM_UP_COUNT):
        time_prediction(index)
    process, latencies = psutil.Process(), list[float]()
    psutil.cpu_percent()  # each call returns the usage since the previous one
    process.cpu_percent()
    deadline = time.perf_counter() + MIN_SECONDS
    while not latencies or time.perf_counter() < deadline:
        latencies += map(time_prediction, range(WARM_UP_COUNT, len(rows)))
    return median(latencies), (psutil.cpu_percent() - process.cpu_percent() / (psutil.cpu_count() or 1)) / 100
