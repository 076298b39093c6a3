"""Converts rankings to the JSON data of the HTML page."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..leaderboard.checkout import Checkout
from ..leaderboard.entry_results import EntryResults
from ..leaderboard.paper_results import list_published_results
from ..leaderboard.ranking import Ranking, RankingRow, compute_ranks
from ..leaderboard.submission import METADATA_FILE
from ..leaderboard.verification import read_submission
from .contents import redact_paths, shorten_path
from .page_charts import serialize_charts, serialize_filter_fields
from .pareto import Panel, build_panels, find_dominators
from .tables import COST_COLUMNS, EXPORT_COLUMN, OMITTED_COLUMNS, TIME_FIELDS, format_cells

type JsonObject = dict[str, Any]


def get_view_key(ranking: Ranking) -> str:
    """Returns the name of `ranking` in the page's URLs, such as `wild/street`."""
    return ranking.title.replace(": ", "/")


def serialize_rankings(
    rankings: Sequence[Ranking], checkout: Checkout, thumbnails: Mapping[str, str], root_url: str | None
) -> list[JsonObject]:
    """`root_url` is the prefix of links to the repository's files. With None, there are no such links."""
    serialized, key_counts = [], Counter[str]()
    for ranking in rankings:
        key_counts[key := get_view_key(ranking)] += 1
        unique_key = key if key_counts[key] == 1 else f"{key}/{key_counts[key]}"
        serialized.append({"key": unique_key} | _serialize_ranking(ranking, checkout, thumbnails, root_url))
    return serialized


def _serialize_ranking(
    ranking: Ranking, checkout: Checkout, thumbnails: Mapping[str, str], root_url: str | None
) -> JsonObject:
    images, labels = ranking.manifest.splits[ranking.test_set], ranking.manifest.split_labels[ranking.test_set]
    ranks = compute_ranks(ranking.trusted) + compute_ranks(ranking.unverified)
    entries = [_serialize_row(row, rank, root_url) for row, rank in zip(ranking.rows, ranks, strict=True)]
    misclassified = sorted({index for entry in entries for index, _ in entry["misclassifications"] or ()})
    published = list_published_results(checkout, ranking.dataset, ranking.test_set) if root_url else []
    return {
        "title": ranking.title,
        "description": checkout.describe_test_set(ranking.dataset, ranking.test_set) if ranking.is_current else "",
        "size": ranking.format_size(),
        "cardUrl": root_url and f"{root_url}datasets/{ranking.dataset}/README.md",
        "warnings": ranking.format_warnings(),
        "classes": ranking.manifest.class_names,
        "columns": [
            column
            for column in entries[0]["cells"]
            if column not in OMITTED_COLUMNS and any(entry["cells"].get(column) for entry in entries)
        ],
        "costColumns": [EXPORT_COLUMN, *(column for column, _ in COST_COLUMNS.values())],
        "entries": entries,
        "images": {
            index: [shorten_path(images[index].id), int(labels[index]), thumbnails.get(images[index].image_key)]
            for index in misclassified
        },
        "panels": [_serialize_panel(panel) for panel in build_panels(ranking, checkout.baselines)],
        "charts": [chart | {"baselines": checkout.baselines} for chart in serialize_charts(ranking)],
        "publishedResults": [
            (caption.paper, caption.system, accuracy, caption.difference) for caption, accuracy in published
        ],
    }


def _serialize_panel(panel: Panel) -> JsonObject:
    column, format_cost = COST_COLUMNS[panel.cost_field]
    points = [
        {
            "entryIndex": point.row_index,
            "cost": point.cost,
            "costText": format_cost(point.cost),
            "score": round(point.score, 3),
            "dominators": [other.row_index for other in find_dominators(point, panel.points)],
        }
        for point in panel.points
    ]
    return {"column": column, "title": panel.title, "points": points, "baselines": panel.baselines}


def _serialize_row(row: RankingRow, rank: int, root_url: str | None) -> JsonObject:
    entry, cells = row.entry, format_cells(row)
    confusion = np.mean([scores.confusion for scores in entry.scores], axis=0).round(1)
    return {
        **serialize_filter_fields(entry),
        **_serialize_origin(entry, root_url),
        "rank": rank,
        "isTiedWithBest": row.is_tied_with_best,
        "cells": cells,
        "hardware": {
            column: entry.get_hardware(cost_field)
            for cost_field, (column, _) in COST_COLUMNS.items()
            if cost_field in TIME_FIELDS and cells[column] and entry.get_hardware(cost_field)
        },
        "command": entry.command,
        "classF1": [
            f"{100 * entry.compute_class_f1(name):.1f}" if "f1" in metrics else ""
            for name, metrics in entry.scores[0].per_class.items()
        ],
        "confusion": [{int(index): float(counts[index]) for index in np.flatnonzero(counts)} for counts in confusion],
        "misclassifications": _list_misclassifications(entry) if entry.is_local else None,
    }


def _serialize_origin(entry: EntryResults, root_url: str | None) -> JsonObject:
    facts, links = {"Seeds": str(entry.seed_count), "Training hardware": entry.hardware}, {}
    if entry.submission_directory:
        submission = read_submission(entry.submission_directory)
        facts |= {"Author": submission.author, "Pretraining data": submission.pretraining}
        facts["Plugins"] = ", ".join(entry.plugins)
        if submission.code_url:
            links["Code"] = submission.code_url
        if root_url:
            links[METADATA_FILE] = f"{root_url}leaderboard/submissions/{entry.name}/{METADATA_FILE}"
    return {"facts": {term: redact_paths(text) for term, text in facts.items()}, "links": links}


def _list_misclassifications(entry: EntryResults) -> list[tuple[int, list[int]]]:
    """Returns the index of each image that any seed misclassified, with every seed's prediction."""
    labels = np.array(entry.manifest.split_labels[entry.test_set])
    predictions = np.transpose(entry.predicted_classes)  # images by seeds
    is_wrong = (predictions != labels[:, None]).any(axis=1)
    return [(index, predictions[index].tolist()) for index in np.flatnonzero(is_wrong).tolist()]
