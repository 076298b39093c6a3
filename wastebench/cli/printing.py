"""Prints tables and JSON on stdout."""

import dataclasses
import json
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from ..utils.console import METRIC_TITLES as METRIC_TITLES
from ..utils.console import format_p as format_p

if TYPE_CHECKING:
    from ..api.suite import SuiteReport
    from ..runs.result import Result


def print_table(rows: Iterable[Sequence[object]], header: Sequence[str] = ()) -> None:
    from tabulate import tabulate

    print(tabulate(rows, header, "simple" if header else "plain", disable_numparse=True))


def print_json(value: object) -> None:
    def to_json_value(item: Any) -> object:
        if dataclasses.is_dataclass(item):
            return vars(item)
        return item.model_dump(mode="json") if hasattr(item, "model_dump") else str(item)

    print(json.dumps(value, indent=1, default=to_json_value))


def print_list(title: str, lines: Sequence[str], max_count: int | None = None) -> None:
    """Prints `lines` indented under `title`, or nothing if there are none."""
    if lines:
        print("\n  ".join([f"\n{title}:", *lines[:max_count]]))
    if max_count and len(lines) > max_count:
        print(f"  and {len(lines) - max_count:,} more; --json lists all")


def format_verdict(names: Sequence[str], difference: float, is_significant: bool, has_interval: bool) -> str:
    """`difference` is the second name's score minus the first's."""
    if is_significant:
        return f"{names[difference > 0]} is better"
    return "not significant" if has_interval else "too few groups to tell"


def print_results(results: Sequence[Result], report: SuiteReport | None = None) -> None:
    from ..runs.result_table import format_results

    paper_cells = None
    if report:
        paper_cells = {
            key: {"paper's accuracy": str(figure.accuracy), "paper's F1": str(figure.f1_macro or "")}
            for key, figure in report.paper.items()
        }
    if results:
        print(format_results(results, paper_cells))
