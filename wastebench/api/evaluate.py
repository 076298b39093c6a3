"""`evaluate`: trains and scores a grid of models, datasets, augmentations, parameters and seeds."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Unpack

from ..datasets.options import DatasetKeywords, DatasetOptions
from ..execution.executor import ExecutorOptions
from ..execution.planning import plan_jobs
from ..execution.result_annotations import annotate_results
from ..execution.scheduler import run_jobs
from ..images.decode_cache import enable_decode_cache
from ..inference.model_loading import load_saved_model
from ..inference.robustness import append_corrupted_results, corrupt_finished_runs
from ..ingest.resolver import DatasetName, get_default_dataset_names
from ..runs.entry import AugmentationName, ModelName
from ..runs.result import Result
from ..runs.result_table import ResultList
from ..utils.errors import WastebenchError
from ..utils.locks import hold_cache_leases
from ..utils.paths import translate_disk_full_error


class EvaluationError(WastebenchError):
    """Some runs failed. `failures` holds their messages, and `results` the results of the successful runs."""

    def __init__(self, failures: list[str], results: list[Result]) -> None:
        super().__init__("\n".join(failures))
        self.failures = failures
        self.results = results


def to_list[T](value: T | Sequence[T]) -> list[T]:
    return list(value) if isinstance(value, list | tuple | range) else [value]  # type: ignore[arg-type, list-item]


def evaluate(
    model: ModelName | Sequence[ModelName],
    dataset: DatasetName | Sequence[DatasetName] = (),
    *,
    augment: AugmentationName | Sequence[AugmentationName] = "none",
    seeds: int = 1,
    shots: int | str | Sequence[int | str] | None = None,
    params: Mapping[str, Any] | None = None,
    unlabeled: str | Path | None = None,
    extra_train: DatasetName | Sequence[DatasetName] = (),
    split: Literal["test", "val"] = "test",
    force: bool = False,
    tsne: bool = False,
    corruptions: bool = False,
    sample: int | None = None,
    jobs: int | None = None,
    cluster: str | None = None,
    gpus: float = 0,
    **dataset_options: Unpack[DatasetKeywords],
) -> list[Result]:
    """Trains, tests and logs every combination. A model is a name or a class; see docs/commands.md."""
    executor_options = ExecutorOptions(jobs, cluster, gpus)
    with translate_disk_full_error(), hold_cache_leases(), enable_decode_cache():
        planned_jobs, failures = plan_jobs(
            to_list(model),
            to_list(dataset) or get_default_dataset_names(),
            to_list(augment) or ["none"],
            params or {},
            seeds,
            split,
            tsne=tsne,
            sample=sample,
            shots=[] if shots is None else to_list(shots),  # type: ignore[arg-type]
            unlabeled=unlabeled,
            extra_train=to_list(extra_train),
            dataset_options=DatasetOptions(**dataset_options),
        )
        results = run_jobs(planned_jobs, force, failures, executor_options, load_saved_model)
        annotate_results(results, planned_jobs)
        if corruptions:
            corrupt_finished_runs(results, planned_jobs, failures)
            results = append_corrupted_results(results)
    if failures:
        raise EvaluationError(failures, ResultList(results))
    return ResultList(results)
