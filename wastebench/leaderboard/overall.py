"""Ranks the verified entries by their mean macro F1 over several test sets."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, NamedTuple

from .checkout import Checkout
from .entry_results import EntryResults
from .ranking import Ranking


class OverallRow(NamedTuple):
    entry: EntryResults  # on the first test set
    mean: float
    scores: list[float]  # macro F1 on each test set


@dataclass(frozen=True)
class OverallRanking:
    title: str
    about: str
    rankings: list[Ranking]  # one per test set; empty if any of them has no submission
    headings: list[str]
    rows: list[OverallRow]  # the entries that are on all test sets, best first


def rank_overall(checkout: Checkout, rankings: Sequence[Ranking]) -> list[OverallRanking]:
    """Returns the ranking over the default datasets, and then those that page.toml lists under `overall`."""
    current = {(ranking.dataset, ranking.test_set): ranking for ranking in rankings if ranking.is_current}
    default_section: dict[str, Any] = {
        "title": "Overall",
        "about": "Macro F1 on `test` of the default datasets",
        "sets": [[name, "test"] for name, (spec, _) in checkout.datasets.items() if spec.default],
    }
    overall = []
    for section in (default_section, *checkout.settings.get("overall", ())):
        keys = [(dataset, test_set) for dataset, test_set in section["sets"]]
        headings = [dataset if test_set == "test" else test_set for dataset, test_set in keys]
        selected = [current[key] for key in keys] if current.keys() >= set(keys) else []
        overall.append(OverallRanking(section["title"], section["about"], selected, headings, _build_rows(selected)))
    return overall


def _build_rows(rankings: Sequence[Ranking]) -> list[OverallRow]:
    tables = [{row.entry.name: row.entry for row in ranking.trusted} for ranking in rankings]
    names = set.intersection(*map(set, tables)) if tables else set()
    scores = {name: [table[name].f1_macro for table in tables] for name in names}
    rows = [OverallRow(tables[0][name], fmean(scores[name]), scores[name]) for name in names]
    return sorted(rows, key=lambda row: (-row.mean, row.entry.name))
