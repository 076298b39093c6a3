"""`to_dataframe`: what the other API functions return, as a pandas table."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict
from typing import Any

import pandas as pd

from ..runs.result import Result
from ..utils.errors import WastebenchError
from .compare import Comparison
from .suite import SuiteReport

ARRAY_FIELDS = {"per_class", "confusion", "accuracy_by_coverage"}  # they have no single cell
OPTIONAL_MAPPINGS = {"val_metrics", "unaffected", "corruption", "mean_drop", "p", "entry_p"}
LEADING_COLUMNS = ("run_id", "entry", "model", "augment", "dataset", "dataset_version", "test_set", "seed", "shots")


def to_dataframe(results: Any) -> pd.DataFrame:
    """Returns a row per run and test set, with a column per metric and a `param_NAME` column per parameter.

    `results` is what `evaluate`, `score`, `test`, `suite`, `list_runs` or `compare` returned, one of its items, or a
    list of these. A comparison has a row per test set and metric.
    """
    rows = list(_iterate_rows(results))
    frame = pd.DataFrame(rows, columns=None if rows else LEADING_COLUMNS)
    leading = [column for column in LEADING_COLUMNS if column in frame]
    frame = frame[[*leading, *frame.columns.drop(leading)]]
    return frame.astype({"shots": "Int64"}) if "shots" in frame else frame


def _iterate_rows(value: Any) -> Iterator[dict[str, Any]]:
    if isinstance(value, Result):
        yield _flatten_fields(value.model_dump())
    elif isinstance(value, Mapping) and {"run_id", "split", "metrics"} <= value.keys():  # from `list_runs`
        by_test_set = value["metrics"]
        for test_set, metrics in by_test_set.items():
            if test_set != "val" or value["split"] == "val":
                scores = {"test_set": test_set, "metrics": metrics, "val_metrics": by_test_set.get("val")}
                yield _flatten_fields({**value, **scores})
    elif isinstance(value, Iterable) and not isinstance(value, str | Mapping):
        for item in value:
            yield from _iterate_rows(item)
    elif isinstance(value, SuiteReport):
        yield from _iterate_rows(value.results)
    elif isinstance(value, Comparison):
        yield from _iterate_comparison_rows(value)
    else:
        raise WastebenchError(
            "to_dataframe takes what evaluate, score, test, suite, list_runs or compare returns, "
            f"not a {type(value).__name__}."
        )


def _iterate_comparison_rows(comparison: Comparison) -> Iterator[dict[str, Any]]:
    fields = {name: getattr(comparison, name) for name in ("dataset", "dataset_version", "second_dataset")}
    fields |= {"first_entry": comparison.entries[0], "second_entry": comparison.entries[1]}
    corrupted = {f"{comparison.test_set}+{name}": metrics for name, metrics in comparison.corruptions.items()}
    for test_set, metrics in {comparison.test_set: comparison.metrics, **corrupted}.items():
        for metric, difference in metrics.items():
            row: dict[str, Any] = {**fields, "test_set": test_set, "metric": metric, **asdict(difference)}
            low, high = row.pop("interval") or (None, None)
            yield row | {"interval_low": low, "interval_high": high}


def _flatten_fields(fields: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    row: dict[str, Any] = {}
    for name, value in fields.items():
        if name == "params":
            row |= {f"param_{key}": item for key, item in value.items()}
        elif name in ARRAY_FIELDS or (value is None and name in OPTIONAL_MAPPINGS):
            continue
        elif isinstance(value, Mapping):
            row |= _flatten_fields(value, prefix + f"{name}_".removesuffix("metrics_"))
        else:
            row[prefix + name] = value
    return row
