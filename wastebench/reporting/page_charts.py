"""Converts a ranking's few-shot and corruption results to the data of the HTML page's line charts."""

from collections.abc import Mapping
from math import log2
from statistics import fmean, stdev
from typing import Any

from ..images.corruptions import CORRUPTIONS, KINDS
from ..leaderboard.corrupted_predictions import CLEAN
from ..leaderboard.entry_results import EntryResults
from ..leaderboard.ranking import Ranking
from ..metrics.bootstrap import format_mean_and_std
from ..utils.console import format_bytes, format_latency
from .figures import END_GAP
from .tables import annotate_text

FULL_COLUMN, MEAN_COLUMN = "All images", "Mean"


def serialize_filter_fields(entry: EntryResults) -> dict[str, Any]:
    """Returns what the page's filters read. Costs are text, so that a budget is compared with the displayed value."""
    size, latency = entry.deployed_size_bytes, entry.compute_mean_cost("latency_seconds")
    return {
        "key": entry.name,
        "label": entry.label_without_shots,
        "isLocal": entry.is_local,
        "isTrusted": entry.is_trusted,
        "budgetCosts": {
            "size": "" if size is None else format_bytes(size),
            "latency": "" if latency is None else format_latency(latency),
        },
    }


def serialize_charts(ranking: Ranking) -> list[dict[str, Any]]:
    charts = [_serialize_learning_curves(ranking)] if ranking.few_shot else []
    return charts + ([_serialize_robustness(ranking.robustness)] if ranking.robustness else [])


def _serialize_score(entry: EntryResults, is_tied_with_best: bool = False) -> dict[str, Any]:
    scores = entry.get_metric_values("f1_macro")
    return {
        "mean": round(100 * fmean(scores), 2),
        "std": round(100 * stdev(scores), 2) if len(scores) > 1 else 0,
        "text": annotate_text(format_mean_and_std(scores), {"≈": is_tied_with_best}),
    }


def _serialize_tick(value: float, text: str, column: str, is_to_scale: bool = True) -> Mapping[str, Any]:
    return {"value": value, "text": text, "column": column, "isToScale": is_to_scale}


def _serialize_learning_curves(ranking: Ranking) -> dict[str, Any]:
    ticks = [_serialize_tick(log2(shots), str(shots), f"{shots}-shot") for shots in sorted(ranking.few_shot)]
    ticks.append(_serialize_tick(ticks[-1]["value"] + END_GAP, "all", FULL_COLUMN, is_to_scale=False))
    series: dict[str, dict[str, Any]] = {}
    for shots, few_shot in sorted(ranking.few_shot.items(), reverse=True):
        for row in few_shot.rows:
            scores = series.setdefault(row.entry.name, serialize_filter_fields(row.entry) | {"scores": {}})["scores"]
            scores[f"{shots}-shot"] = _serialize_score(row.entry, row.is_tied_with_best)
    for row in ranking.rows:
        if curve := series.get(row.entry.name):
            curve |= serialize_filter_fields(row.entry)
            curve["scores"][FULL_COLUMN] = _serialize_score(row.entry, row.is_tied_with_best)
    return {
        "title": "Learning curves",
        "caption": "Each seed draws its own training images. Bars are ± the standard deviation over draws. "
        "Dotted segments are not to scale.",
        "columns": [tick["column"] for tick in ticks],
        "panels": [{"title": "training images per class", "ticks": ticks}],
        "series": list(series.values()),
    }


def _serialize_robustness(robustness: Ranking) -> dict[str, Any]:
    ticks = {kind: [_serialize_tick(0, CLEAN, CLEAN)] for kind in KINDS}
    for corruption in CORRUPTIONS:
        ticks[corruption.kind].append(_serialize_tick(corruption.severity, str(corruption.severity), str(corruption)))
    series = [
        serialize_filter_fields(row.entry)
        | {
            "scores": {name: _serialize_score(results) for name, results in row.entry.corrupted.items()}
            | {MEAN_COLUMN: _serialize_score(row.entry, row.is_tied_with_best)}
        }
        for row in robustness.rows
    ]
    return {
        "title": "Robustness to corruptions",
        "caption": f"Macro F1 by severity, on a sample of {robustness.format_size()} "
        "Bars are ± the standard deviation over seeds.",
        "columns": [CLEAN, MEAN_COLUMN, *map(str, CORRUPTIONS)],
        "panels": [{"title": kind, "ticks": kind_ticks} for kind, kind_ticks in ticks.items()],
        "series": series,
    }
