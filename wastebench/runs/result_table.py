"""Formats results as a table, for the command line, a REPL and a notebook."""

import html
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

from tabulate import tabulate

from ..metrics.bootstrap import format_mean_and_std, mean_if_complete
from ..utils.console import METRIC_TITLES, SHORT_ID_LENGTH, format_bytes, format_latency, format_p, format_seconds
from .result import Result, group_by_entry

COST_COLUMNS = {
    "size": ("model_size_bytes", format_bytes),
    "training": ("train_seconds", format_seconds),
    "latency": ("latency_seconds", format_latency),
}
LEGEND = {
    "level_with_best": "≈ not significantly different from the best entry on that set (paired permutation test)",
    "best_on_validation": "★ best of its sweep on the validation set, and therefore the entry to select",
    "unaffected": "unaffected: on the test images with no detected dependence on a training image",
    "shared_cores": "‡ timed on cores that other work shared",
}
DROP_LEGEND = "drop: macro F1 on the same images without corruption, minus that with it (paired permutation test)"

type Cells = dict[str, str]  # by column
type PaperCells = Mapping[tuple[str, str, str], Cells]  # by entry, dataset and test set


class DropRow(NamedTuple):
    """An entry's macro F1 on one corrupted test set, or its mean over all of them. Lists have a value per seed."""

    name: str
    clean: list[float]
    corrupted: list[float]
    p: float | None

    @property
    def drop(self) -> float:
        return fmean(self.clean) - fmean(self.corrupted)


class ResultList(list[Result]):
    """A list that displays as the command's table."""

    def __repr__(self) -> str:
        return format_results(self) or "[]"

    def _repr_html_(self) -> str | None:
        return format_results(self, as_html=True) or None


def format_results(results: Sequence[Result], paper_cells: PaperCells | None = None, *, as_html: bool = False) -> str:
    """Returns a row per entry and test set: best first, or in the order of `results` if `paper_cells` is given."""
    entries = group_by_entry(result for result in results if not result.corruption)
    if paper_cells is None:
        test_sets = list(dict.fromkeys(map(_get_test_set_key, entries)))
        entries.sort(
            key=lambda seeds: (
                test_sets.index(_get_test_set_key(seeds)),
                seeds[0].shots or float("inf"),
                -fmean(result.metrics["f1_macro"] for result in seeds),
            )
        )
    has_sweep = any(result.best_on_validation for result in results)
    rows = [_format_result_row(seeds, has_sweep, paper_cells or {}) for seeds in entries]
    legend = [text for attribute, text in LEGEND.items() if any(getattr(result, attribute) for result in results)]
    tables = [_format_table(rows, legend, as_html), _format_table(_format_drop_rows(results), [DROP_LEGEND], as_html)]
    return "\n\n".join(filter(None, tables))


def _format_table(rows: Sequence[Cells], legend: Sequence[str], as_html: bool) -> str:
    """Drops empty columns."""
    if not rows:
        return ""
    header = list(dict.fromkeys(column for row in rows for column in row))
    header = [column for column in header if any(row.get(column) for row in rows)]
    cells = [[row.get(column, "") for column in header] for row in rows]
    table = tabulate(cells, header, "html" if as_html else "simple", disable_numparse=True)
    return "\n".join([table, *(f"<p>{html.escape(line)}</p>" if as_html else line for line in legend)])


def _get_test_set_key(seeds: Sequence[Result]) -> tuple[str, str, str]:
    return seeds[0].dataset, seeds[0].dataset_version, seeds[0].test_set


def _format_result_row(seeds: Sequence[Result], has_sweep: bool, paper_cells: PaperCells) -> Cells:
    first = seeds[0]
    row = {
        "entry": first.label,
        "dataset": first.dataset + (" (synthetic)" if first.dataset_version.startswith("synthetic") else ""),
        "set": first.test_set,
        "seeds": str(len(seeds)),
        "run": (first.run_id or "")[:SHORT_ID_LENGTH],
    }
    for metric, title in METRIC_TITLES.items():
        row[title] = format_mean_and_std([result.metrics[metric] for result in seeds])
    if first.level_with_best:
        row["macro F1"] += " ≈"
    if unaffected := [result.unaffected for result in seeds if result.unaffected]:
        for metric in ("accuracy", "f1_macro"):
            values = [scores.metrics[metric] for scores in unaffected]
            row[f"unaffected {METRIC_TITLES[metric]}"] = format_mean_and_std(values)
        row["unaffected n"] = f"{unaffected[0].n:,} of {first.n_test:,}"
    if abstentions := [result.abstention for result in seeds if result.abstention]:
        row["coverage"] = format_mean_and_std([scores.coverage for scores in abstentions])
        accuracies = [scores.selective_accuracy for scores in abstentions if scores.selective_accuracy is not None]
        row["selective accuracy"] = format_mean_and_std(accuracies) if accuracies else ""
    if has_sweep:
        scores = [result.val_metrics["f1_macro"] for result in seeds if result.val_metrics]
        row["val F1"] = (format_mean_and_std(scores) if scores else "") + (" ★" if first.best_on_validation else "")
    for column, (attribute, format_cost) in COST_COLUMNS.items():
        mean = mean_if_complete(getattr(result, attribute) for result in seeds)
        row[column] = "" if mean is None else format_cost(mean)
    if any(result.shared_cores for result in seeds):
        row["training"] += "‡"
    return row | paper_cells.get((first.entry, first.dataset, first.test_set), {})


def summarize_drops(results: Sequence[Result]) -> list[DropRow]:
    """Returns a row per corrupted set in `results`, which are one entry's on one test set, and then their mean."""
    rows: dict[str, DropRow] = {}
    for result in results:
        if corruption := result.corruption:
            name = f"{corruption.kind}-{corruption.severity}"
            p = corruption.entry_p["f1_macro"] if corruption.entry_p else None
            row = rows.setdefault(name, DropRow(name, [], [], p))
            row.clean.append(corruption.clean_metrics["f1_macro"])
            row.corrupted.append(result.metrics["f1_macro"])
    clean = [fmean(scores) for scores in zip(*(row.clean for row in rows.values()), strict=False)]
    corrupted = [fmean(scores) for scores in zip(*(row.corrupted for row in rows.values()), strict=False)]
    return [*rows.values(), DropRow("mean", clean, corrupted, None)]


def _format_drop_rows(results: Sequence[Result]) -> list[Cells]:
    groups: dict[tuple[str, ...], list[Result]] = {}
    for result in results:
        if result.corruption:
            key = result.label, result.dataset, result.dataset_version, result.test_set.rpartition("+")[0]
            groups.setdefault(key, []).append(result)
    return [
        {
            "entry": "" if index else label,
            "dataset": "" if index else dataset,
            "set": "" if index else f"{test_set} ({group[0].n_test:,} images)",
            "corruption": row.name,
            "clean F1": format_mean_and_std(row.clean),
            "macro F1": format_mean_and_std(row.corrupted),
            "drop": f"{100 * row.drop:z.1f}",
            "paired test": "" if row.p is None else format_p(row.p),
        }
        for (label, dataset, _, test_set), group in groups.items()
        for index, row in enumerate(summarize_drops(group))
    ]
