"""Compares a maintainer's rerun with a submission."""

from collections.abc import Iterator, Sequence
from math import sqrt
from statistics import stdev
from typing import Any

from ..fingerprint.parameter_values import LOCAL_PREFIX, serialize_value
from ..metrics.bootstrap import mean_if_complete
from ..plugin_api.parameters import get_parameters
from ..runs.entry import resolve_augmentation_spec, resolve_model_spec
from ..runs.record import RunRecord
from ..runs.storage import StoredRun
from ..utils.credentials import redact_settings, redact_value
from ..utils.errors import WastebenchError
from .corrupted_predictions import CLEAN
from .entry_results import EntryResults
from .submission import Costs, Submission
from .verification import RerunRecord

MIN_SCORE_TOLERANCE = 0.01
RELATIVE_SIZE_TOLERANCE = 0.1
MIN_SIZE_TOLERANCE_BYTES = 100


def select_rerun_experiments(
    name: str, record: RerunRecord, previous: RerunRecord | None, requested: Sequence[str]
) -> list[str]:
    """Returns the names of the experiments on the `requested` datasets, or else of all.

    It copies the costs of the others from `previous` to `record`.
    """
    datasets = {experiment_name: experiment_name.partition("+")[0] for experiment_name in record.parts}
    if missing := set(requested) - {*datasets.values()}:
        available = ", ".join(dict.fromkeys(datasets.values()))
        raise WastebenchError(f"{name} has no results on {min(missing)}. It has {available}.")
    selected = [key for key, dataset in datasets.items() if not requested or dataset in requested]
    for key in sorted(datasets.keys() - selected):
        if not previous or previous.parts.get(key) != record.parts[key]:
            raise WastebenchError(f"{name}'s results on {key} are not verified yet. Add --dataset {datasets[key]}.")
        if key in previous.costs:
            record.costs[key] = previous.costs[key]
    return selected


def compute_score_tolerance(rerun_scores: Sequence[float], image_count: int) -> float:
    """Rounding on other hardware changes a few predictions, and affects a trained network as much as a new seed."""
    return max(MIN_SCORE_TOLERANCE, 0.3 / sqrt(image_count), 3 * stdev(rerun_scores) * sqrt(2 / len(rerun_scores)))


def compare_scores(claimed: EntryResults, runs: Sequence[StoredRun]) -> Iterator[tuple[str, bool]]:
    """Yields a line for each score of `claimed`, and whether `runs` agree with it. Corruptions count as their mean."""
    rerun = EntryResults.from_runs(runs, claimed.manifest, claimed.test_set)
    comparisons = [(claimed.test_set, claimed, rerun, claimed.scores[0].n)]
    if claimed.corrupted:
        stacks = claimed.stack_corruptions(), rerun.stack_corruptions()
        comparisons.append((f"{claimed.test_set}+corruptions", *stacks, claimed.corrupted[CLEAN].scores[0].n))
    for title, first, second, image_count in comparisons:
        for metric in ("f1_macro", "accuracy"):
            claimed_mean, rerun_mean = first.compute_mean(metric), second.compute_mean(metric)
            values = second.get_metric_values(metric)
            tolerance = compute_score_tolerance(values, image_count)
            if claimed.shots:  # both have the same draws, so the variation between draws explains no difference
                differences = [
                    value - other for value, other in zip(values, first.get_metric_values(metric), strict=True)
                ]
                tolerance = min(tolerance, compute_score_tolerance(differences, image_count))
            agrees = abs(claimed_mean - rerun_mean) <= tolerance
            yield f"{title} {metric}: submitted {claimed_mean:.1%}, rerun {rerun_mean:.1%}", agrees


def compare_sizes(claimed: Sequence[Costs], rerun: Costs) -> tuple[str, bool]:
    size, claimed_size = rerun.model_size_bytes, mean_if_complete(costs.model_size_bytes for costs in claimed)
    if size is None or claimed_size is None:
        return f"size: not submitted, rerun {size} bytes", True
    agrees = abs(size - claimed_size) <= max(RELATIVE_SIZE_TOLERANCE * size, MIN_SIZE_TOLERANCE_BYTES)
    return f"size: submitted {claimed_size:,.0f} bytes, rerun {size:,.0f}", agrees


def is_local_path(value: object) -> bool:
    return str(value).startswith(LOCAL_PREFIX)


def restore_params(submission: Submission, settings: dict[str, Any]) -> dict[str, Any]:
    """Returns the submission's params, and those of its `settings` whose defaults have changed since."""
    parameters = get_parameters(resolve_model_spec(submission.model)) | get_parameters(
        resolve_augmentation_spec(submission.augment)
    )
    changed = {
        name: value
        for name, value in redact_settings(settings).items()
        if name in parameters
        and not parameters[name].is_secret
        and not is_local_path(value)
        and value != redact_value(name, serialize_value(parameters[name].default))
    }
    return changed | submission.params


def average_costs(records: Sequence[RunRecord]) -> Costs:
    size = mean_if_complete(record.model_size_bytes for record in records)
    train_seconds = mean_if_complete(record.train_seconds for record in records)
    return Costs(
        model_size_bytes=None if size is None else round(size),
        train_seconds=train_seconds and round(train_seconds, 2),
        shared_cores=any(record.shared_cores for record in records),
        hardware="; ".join(sorted({record.hardware for record in records})),
    )
