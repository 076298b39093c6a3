"""`suite`: runs the grids in a TOML file, and pairs the results with a paper's."""

import tomllib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations, product
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, Field, ValidationError, model_validator

from ..datasets.reference import DatasetReference
from ..execution.executor import ExecutorOptions
from ..execution.job import Job
from ..execution.planning import MAX_SEEDS, plan_jobs
from ..execution.result_annotations import annotate_results
from ..execution.scheduler import run_jobs
from ..fingerprint.identity import format_entry_label
from ..fingerprint.parameter_values import format_value
from ..ingest.resolver import get_default_dataset_names, is_custom_dataset
from ..leaderboard.paper_results import PaperFigure, find_paper_figure
from ..leaderboard.results_lookup import load_local_results
from ..plugin_api.parameters import get_parameters
from ..plugin_api.plugin_manager import get_plugin_manager
from ..plugin_api.specs import SuiteSpec
from ..runs.entry import SweepValues, resolve_augmentation_spec, resolve_model_spec
from ..runs.result import Result
from ..runs.storage import list_stored_runs
from ..utils.console import print_notice
from ..utils.credentials import redact_settings
from ..utils.errors import WastebenchError, convert_validation_error
from ..utils.locks import hold_cache_leases
from ..utils.tables import read_text
from .compare import compute_differences
from .evaluate import to_list


class Grid(BaseModel, extra="forbid"):
    models: list[str] = Field(min_length=1)
    datasets: list[str] = []
    augments: list[str] = ["none"]
    params: dict[str, Any] = {}  # a list is one more axis of the grid
    seeds: int = Field(1, ge=1, le=MAX_SEEDS)
    sample: int | None = None


class InPaper(BaseModel, extra="forbid"):
    """The paper's setup, if the claim is tested with a different one."""

    model: str | None = None
    test_set: str | None = None
    params: dict[str, Any] = {}


class Claim(BaseModel, extra="forbid"):
    """Asserts that `entry` beats all of `against`, or its score on `against_set`, or else reaches the paper's score."""

    says: str
    entry: str
    against: list[str] = []
    against_set: str | None = None
    lower: bool = False  # asserts a lower value instead of a higher one
    measure: Literal["accuracy", "f1_macro", "megabytes", "hours"] = "accuracy"
    dataset: str | None = None  # default: the suite's first dataset
    test_set: str = "test"
    in_paper: InPaper = InPaper()
    untestable: str = ""  # the reason, if the claim can't be tested

    @property
    def is_about_cost(self) -> bool:
        return self.measure in ("megabytes", "hours")

    @model_validator(mode="after")
    def _validate_competitors(self) -> Self:
        if self.against and self.against_set:
            raise ValueError("give `against` or `against_set`, not both")
        if self.is_about_cost and not self.against:
            raise ValueError(f"a claim about {self.measure} needs `against`")
        return self


class SuiteFile(BaseModel, extra="forbid"):
    format: Literal[1, 2] = 1
    title: str = ""
    datasets: list[str] = []
    differences: list[str] = []
    t_test: bool = False
    paper: list[PaperFigure] = []
    grid: list[Grid] = Field(min_length=1)
    quick: list[Grid] = []
    claim: list[Claim] = []


def read_suite(name: str | Path) -> tuple[SuiteFile, Path]:
    is_file = isinstance(name, Path) or name.casefold().endswith(".toml")
    file = Path(name).expanduser() if is_file else get_plugin_manager().find_spec(SuiteSpec, str(name)).file
    try:
        return SuiteFile.model_validate(tomllib.loads(read_text(file))), file.parent
    except tomllib.TOMLDecodeError as error:
        raise WastebenchError(f"Can't read {file} as TOML: {error}") from None
    except ValidationError as error:
        raise convert_validation_error(file, error) from None


def resolve_suite_path(dataset: str, directory: Path) -> str:
    """Resolves a custom dataset's relative path against the suite file's `directory`."""
    return str(directory / dataset) if is_custom_dataset(dataset) and "://" not in dataset else dataset


@dataclass(frozen=True)
class SuiteReport:
    title: str
    results: list[Result]
    paper: dict[tuple[str, str, str], PaperFigure]  # by entry, dataset and test set
    t_tests: list[dict[str, Any]]
    differences: list[str]
    reduced: list[str]  # the settings of a quick run
    failures: list[str]


@hold_cache_leases()
def suite(
    name: str | Path,
    *,
    quick: bool = False,
    models: str | Sequence[str] = (),
    datasets: str | Sequence[str] = (),
    params: Mapping[str, Any] | None = None,
    seeds: int | None = None,
    split: Literal["test", "val"] = "test",
    force: bool = False,
    jobs: int | None = None,
    cluster: str | None = None,
    gpus: float = 0,
) -> SuiteReport:
    """Runs a suite. `models` filters its models; `datasets`, `params` and `seeds` override its values."""
    executor_options = ExecutorOptions(jobs, cluster, gpus)
    models, datasets = to_list(models), to_list(datasets)
    definition, directory = read_suite(name)
    grids = definition.quick if quick else definition.grid
    if not grids:
        raise WastebenchError(f"{name} has no [[quick]] grid.")
    if unknown_models := set(models) - {model for grid in grids for model in grid.models}:
        raise WastebenchError(f"{name} has no model {min(unknown_models)!r}.")
    grids = [
        grid.model_copy(update={"models": [model for model in grid.models if not models or model in models]})
        for grid in grids
    ]
    grids = [grid for grid in grids if grid.models]
    if unused := set(params or {}).difference(*map(_get_parameter_names, grids)):
        raise WastebenchError(f"No model of {name} takes --param {min(unused)}.")
    jobs_by_key: dict[str, Job] = {}
    failures: list[str] = []
    unfetched: set[str] = set()
    for grid in grids:
        grid_datasets = [resolve_suite_path(dataset, directory) for dataset in grid.datasets or definition.datasets]
        overrides = {key: value for key, value in (params or {}).items() if key in _get_parameter_names(grid)}
        sweep = {
            key: SweepValues(value) if isinstance(value, list) else value
            for key, value in (grid.params | overrides).items()
        }
        grid_jobs, grid_failures = plan_jobs(
            grid.models, [*datasets] or grid_datasets or get_default_dataset_names(), grid.augments, sweep,
            grid.seeds if seeds is None else seeds, split, sample=grid.sample, unfetched=unfetched,
        )  # fmt: skip
        jobs_by_key |= {job.fingerprint.key: job for job in grid_jobs}
        failures += grid_failures
    reduced = [describe_grid(grid) for grid in grids] if quick else []
    for line in reduced:
        print_notice(f"Quick: {line}")
    results = run_jobs(list(jobs_by_key.values()), force, failures, executor_options)
    annotate_results(results, list(jobs_by_key.values()))
    t_tests = list(compare_augmentations(results, split, bool(definition.paper))) if definition.t_test else []
    paper = dict(_match_paper_figures(definition, list(jobs_by_key.values())))
    return SuiteReport(definition.title, results, paper, t_tests, definition.differences, reduced, failures)


def _get_parameter_names(grid: Grid) -> set[str]:
    specs = [*map(resolve_model_spec, grid.models), *map(resolve_augmentation_spec, grid.augments)]
    return {name for spec in specs for name in get_parameters(spec)}


def describe_grid(grid: Grid) -> str:
    params = redact_settings(grid.params)
    settings = [f"{name}={format_value(value)}" for name, value in params.items() if not isinstance(value, list)]
    images = f"about {grid.sample:,} images" if grid.sample else "all images"
    return f"{', '.join(grid.models)}: {', '.join([images, f'seeds={grid.seeds}', *settings])}"


def _match_paper_figures(
    definition: SuiteFile, jobs: Sequence[Job]
) -> Iterator[tuple[tuple[str, str, str], PaperFigure]]:
    for run, test_set in product((job.fingerprint for job in jobs), {figure.test_set for figure in definition.paper}):
        unsampled_name = replace(DatasetReference.parse(run.dataset), sample_size=None).name
        figure = find_paper_figure(
            definition.paper, run.model.name, run.augmentation.name, test_set, run.params, run.settings
        )
        if figure and (not definition.datasets or unsampled_name in definition.datasets):
            yield (run.entry, run.dataset, test_set), figure


def compare_augmentations(results: Sequence[Result], split: str, has_paper: bool) -> Iterator[dict[str, Any]]:
    """`p`, from the paired permutation test, decides `significant`. `student_p` only reproduces a paper's method."""
    run_ids = {result.run_id for result in results}
    runs = {run_id: run for run in list_stored_runs() for run_id in run_ids.intersection(run.ids)}
    entries = load_local_results([runs[result.run_id] for result in results if result.run_id], split)
    for first, second in combinations(entries, 2):
        first_run, second_run = first.runs[0].fingerprint, second.runs[0].fingerprint
        if (first_run.model.name, first_run.params, first.test_set_key) == (
            second_run.model.name,
            second_run.params,
            second.test_set_key,
        ):
            accuracy = compute_differences(first, second)["accuracy"]
            accuracies = first.get_metric_values("accuracy"), second.get_metric_values("accuracy")
            yield {
                "model": format_entry_label(first_run.model.name, "none", first_run.params),
                "dataset": first.dataset,
                "test_set": first.test_set,
                "first": first_run.augmentation.name,
                "second": second_run.augmentation.name,
                "difference": accuracy.difference,
                "interval": accuracy.interval,
                "p": accuracy.p,
                "significant": accuracy.significant,
                "student_p": compute_student_p(*accuracies) if has_paper else None,
            }


def compute_student_p(first: Sequence[float], second: Sequence[float]) -> float | None:
    """None unless both samples vary: at zero variance, Student's t-test gives 0 for any gap and NaN for a tie."""
    from scipy.stats import ttest_ind

    return float(ttest_ind(first, second).pvalue) if len(set(first)) > 1 and len(set(second)) > 1 else None
