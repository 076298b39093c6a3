"""Builds the table of a ranking, and the cells and captions that all tables share."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib import metadata

from ..datasets.reference import DatasetReference
from ..leaderboard.entry_results import EntryResults
from ..leaderboard.ranking import Ranking, RankingRow, compute_ranks
from ..metrics.bootstrap import REPLICATES, format_mean_and_std
from ..utils.console import format_bytes, format_latency, format_seconds
from .document import Column, ColumnGroup, Span, Table, Text, drop_empty_columns, make_text, quote_name, to_plain_text

SCORE_COLUMNS = {"f1_macro": "Macro F1", "accuracy": "Accuracy", "f1_weighted": "Weighted F1", "kappa": "Kappa"}
COST_COLUMNS: dict[str, tuple[str, Callable[[float], str]]] = {
    "model_size_bytes": ("Size", format_bytes),
    "train_seconds": ("Training", format_seconds),
    "latency_seconds": ("Latency", format_latency),
}
EXPORT_COLUMN = "Exported"
TIME_FIELDS = ("train_seconds", "latency_seconds")
INTERVAL_COLUMN = "95% interval"
UNAFFECTED_COLUMN = "Unaffected F1"
UNAFFECTED_SENTENCE = f"{UNAFFECTED_COLUMN}: on the test images with no detected dependence on a training image. "
OMITTED_COLUMNS = ("Weighted F1", "Kappa")  # from markdown and LaTeX reports
LEGEND = {
    "≈": "Not significantly different from the table's best entry (paired permutation test, Holm-corrected, 5% level).",
    "✓": "Verified by a maintainer's rerun, which also measured the size and the training time.",
    "?": "As submitted, and not verified by a rerun. Such entries are ranked in a separate table.",
    "†": "Self-reported by another tool.",
    "‡": "Timed on cores shared with other work.",
}
FRONTIER_CAPTION = "The line is the Pareto frontier: the entries that no cheaper entry outscores."
INTERVAL_METHOD = f"percentile bootstrap confidence interval, from {REPLICATES:,} resamples of test groups and seeds"
SCORE_SENTENCE = "Scores are in percent: the mean ± the standard deviation over seeds. "


def annotate_text(text: str, symbols: Mapping[str, bool]) -> str:
    """Appends to `text` each of the `symbols` whose value is true."""
    return " ".join([text, *(symbol for symbol, applies in symbols.items() if applies)]).strip()


def format_cells(row: RankingRow) -> dict[str, str]:
    """Returns the score and cost cells of `row`, by column. Scores are in percent."""
    entry, export = row.entry, row.entry.export
    interval = format_interval(row.f1_interval)
    cells = {SCORE_COLUMNS["f1_macro"]: "", INTERVAL_COLUMN: interval}  # in this order
    cells |= {column: format_mean_and_std(entry.get_metric_values(metric)) for metric, column in SCORE_COLUMNS.items()}
    cells[UNAFFECTED_COLUMN] = format_unaffected_f1(entry)
    for cost_field, (column, _) in COST_COLUMNS.items():
        cells[column] = format_cost_cell(entry, cost_field)
        cells.setdefault(EXPORT_COLUMN, f"{format_bytes(export.size_bytes)} {export.precision}" if export else "")
    return cells


def get_unaffected_f1(entry: EntryResults) -> list[float]:
    """Returns each seed's macro F1 on the images that a leak in a given split doesn't affect, if there is a leak."""
    seed_scores = (run.record.scores[entry.test_set].unaffected for run in entry.runs)
    return [scores.metrics["f1_macro"] for scores in seed_scores if scores]


def format_unaffected_f1(entry: EntryResults) -> str:
    return format_mean_and_std(scores) if (scores := get_unaffected_f1(entry)) else ""


def format_interval(interval: tuple[float, float] | None) -> str:
    return "–".join(f"{100 * bound:.1f}" for bound in interval) if interval else "too few groups"


def format_cost_cell(entry: EntryResults, cost_field: str) -> str:
    cost = entry.compute_mean_cost(cost_field)
    # The maintainers measure a submission's latency apart from its runs.
    is_run_time = cost_field == "train_seconds" or (cost_field == "latency_seconds" and entry.is_local)
    symbols = {"†": entry.self_reported, "?": not entry.is_trusted, "‡": entry.shared_cores and is_run_time}
    return "" if cost is None else annotate_text(COST_COLUMNS[cost_field][1](cost), symbols)


def select_hardware(entries: Iterable[EntryResults], cost_field: str = "train_seconds") -> tuple[str | None, Text]:
    """Returns the one hardware whose times `cost_field` a table or plot shows, and a sentence that names it.

    It is the most frequent among local entries, or else among all. An entry timed on several has none.
    """
    timed = [entry for entry in entries if entry.compute_mean_cost(cost_field) is not None]
    counts = Counter(entry.get_hardware(cost_field) for entry in timed if "; " not in entry.get_hardware(cost_field))
    local_counts = Counter(entry.hardware for entry in timed if entry.is_local)
    hardware = max(counts, key=lambda name: (local_counts[name], counts[name]), default=None)
    parts: list[str | Span] = ["Timed on ", quote_name(hardware), ". "] if hardware else []
    if any(entry.get_hardware(cost_field) != hardware for entry in timed):
        parts.append("Times from other hardware are omitted. ")
    return hardware, make_text(*parts)


def select_table_hardware(entries: Sequence[EntryResults]) -> tuple[dict[str, str | None], Text]:
    """Returns the hardware of each of `TIME_FIELDS`, and the sentences that name them."""
    (training, training_sentence), (latency, latency_sentence) = (
        select_hardware(entries, field) for field in TIME_FIELDS
    )
    sentences = max(training_sentence, latency_sentence, key=len)
    if latency and training and latency != training:
        sentences = make_text("Training: ", *training_sentence, "Latency: ", *latency_sentence)
    return dict(zip(TIME_FIELDS, (training, latency), strict=True)), sentences


def quote_entry(name: str, entry: EntryResults) -> Span:
    return quote_name(name, [entry.model, f"+{entry.augment}"])


def quote_dataset(name: str, entry: EntryResults) -> Span:
    return quote_name(name, [DatasetReference.parse(entry.dataset).base_name] if entry.version.startswith("v") else [])


def explain_symbols(cells: Iterable[Text]) -> Text:
    """Explains only the symbols that `cells` use."""
    used = to_plain_text([span for cell in cells for span in cell if not span.is_user_text])
    return make_text(*(f"{symbol} {meaning} " for symbol, meaning in LEGEND.items() if symbol in used))


def cite_wastebench() -> Text:
    return make_text(
        "Computed with ", Span(f"wastebench {metadata.version('wastebench')}", subjects=["wastebench"]), "."
    )


def build_ranking_table(ranking: Ranking) -> Table:
    hardware, hardware_sentence = select_table_hardware(ranking.entries)
    ranks = compute_ranks(ranking.trusted) + compute_ranks(ranking.unverified)
    rows: list[dict[str, Text]] = []
    for row, rank in zip(ranking.rows, ranks, strict=True):
        entry, cells = row.entry, format_cells(row)
        is_best = rank == 1 and entry.is_trusted and len(ranking.trusted) > 1
        cells |= {COST_COLUMNS[field][0]: "" for field in TIME_FIELDS if entry.get_hardware(field) != hardware[field]}
        symbol = " ✓" if entry.is_reproduced else "" if entry.is_local else " ?"
        rows.append(
            {
                "#": make_text(annotate_text(str(rank), {"≈": row.is_tied_with_best})),
                "Entry": make_text(quote_entry(entry.label, entry), symbol, is_bold=is_best),
                **{name: make_text(cell, is_bold=is_best and name == "Macro F1") for name, cell in cells.items()},
            }
        )
    columns = drop_empty_columns(
        Column(make_text(name), [row[name] for row in rows]) for name in rows[0] if name not in OMITTED_COLUMNS
    )
    caption = [
        *make_text(f"{ranking.format_size()} {SCORE_SENTENCE}The interval is macro F1's {INTERVAL_METHOD}. "),
        *make_text("The best macro F1 is in bold. " if len(ranking.trusted) > 1 else ""),
        *make_text(UNAFFECTED_SENTENCE if any(map(get_unaffected_f1, ranking.entries)) else ""),
        *explain_symbols(cell for column in columns for cell in column.cells),
        *hardware_sentence,
        *cite_wastebench(),
    ]
    title = make_text(quote_dataset(ranking.title, ranking.entries[0]))
    groups = [ColumnGroup((), columns[2:])]
    return Table(
        title,
        caption,
        columns[:2],
        groups,
        [len(ranking.trusted)],
        ranking.format_warnings(),
        has_independent_sections=True,
    )
