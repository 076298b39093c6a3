"""Builds the learning curves of few-shot runs, and the table of corruption results."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from ..leaderboard.corrupted_predictions import CLEAN, CORRUPTION_NAMES
from ..leaderboard.entry_results import EntryResults
from ..leaderboard.ranking import Ranking
from ..metrics.bootstrap import format_mean_and_std
from ..metrics.permutation_test import PermutationTest, apply_holm_correction
from ..runs.result_table import DropRow
from ..runs.storage import format_result_label
from ..selection.entry_name import SUBMITTED_SUFFIX
from .contents import get_trained_on, is_zero_shot
from .document import Block, Column, ColumnGroup, Figure, Table, make_text, quote_name, to_plain_text
from .entry_grid import EntryColumn, EntryGrid, TestSet
from .figures import render_learning_curves
from .summary import (
    TEST_METHOD,
    build_score_groups,
    collect_warnings,
    describe_correction,
    format_difference,
    format_p_cell,
)
from .tables import SCORE_COLUMNS, build_ranking_table, cite_wastebench, quote_entry


def build_learning_curves(
    grid: EntryGrid, candidates: Sequence[EntryResults], column_names: Sequence[str]
) -> Iterator[Block]:
    """Yields a table and a figure for each test set with few-shot runs. `candidates` supplies the curves' ends."""
    for test_set in grid.test_sets:
        columns = {shots: test_set.by_shots[shots] for shots in sorted(filter(None, test_set.by_shots))}
        if not columns:
            continue
        keys, test_set_key = grid.select_rows(columns.values()), test_set.first_entry.test_set_key
        ends = [entry for entry in candidates if entry.test_set_key == test_set_key]
        zero_shot: EntryColumn = {}
        full: EntryColumn = {}
        for key in keys:
            first = next(entries[key] for entries in columns.values() if key in entries)
            if matches := [entry for entry in ends if entry.family == first.family and is_zero_shot(entry.model)]:
                zero_shot[key] = min(matches, key=lambda entry: len(entry.label))  # that with default parameters
            label = format_result_label(key[0].removesuffix(SUBMITTED_SUFFIX), None, get_trained_on(first))
            if match := next((entry for entry in ends if entry.label == label), None):
                full[key] = match
        points = {shots: entries for shots, entries in [(0, zero_shot), *columns.items(), (None, full)] if entries}
        titled_columns = [
            (make_text("Full training set" if shots is None else f"{shots}-shot"), entries)
            for shots, entries in points.items()
        ]
        score_names = [name for name in column_names if name in SCORE_COLUMNS or name == "interval"]
        groups, caption = build_score_groups(grid, keys, titled_columns, score_names)
        sources = dict.fromkeys(entry.qualified_label for entry in zero_shot.values())
        notes = make_text(
            *(("Zero-shot is ", quote_name(", ".join(sources)), ". ") if sources else ()),
            "Full training set: from the leaderboard where there is no local run. "
            if not all(entry.is_local for entry in full.values())
            else "",
            *cite_wastebench(),
        )
        yield Table(
            make_text("Few-shot scores on ", *test_set.uncited_title),
            make_text("Each seed draws its own training images. ", *caption, *test_set.format_size(), *notes),
            grid.build_row_headers(keys),
            groups,
            warnings=collect_warnings(grid, keys, columns.values()),
        )
        curves = {
            name: {
                shots: entries[key].get_metric_values("f1_macro") for shots, entries in points.items() if key in entries
            }
            for key, name in zip(keys, grid.format_names(keys), strict=True)
        }
        caption = make_text(
            "Learning curves on ", *test_set.title, ": the mean ± the standard deviation over draws. ", *notes
        )
        yield Figure(
            f"learning curve {to_plain_text(test_set.title)}", caption, partial(render_learning_curves, curves)
        )


def build_corruption_tables(grid: EntryGrid) -> Iterator[Table]:
    """Yields a table for each test set that was corrupted, with a row per corruption and a column group per entry."""
    for test_set in grid.test_sets:
        if table := _build_corruption_table(grid, test_set):
            yield table


def _summarize_drops(entry: EntryResults) -> Iterator[DropRow]:
    """Yields a row per corruption, and then their mean."""
    clean, corrupted = entry.corrupted[CLEAN], [entry.corrupted[name] for name in CORRUPTION_NAMES]
    test, clean_scores = PermutationTest(clean.manifest, clean.test_set), clean.get_metric_values("f1_macro")
    predictions = [results.predicted_classes for results in corrupted]
    p_values = test.compute_p_values(clean.predicted_classes, predictions, is_paired=True)
    for name, results, by_metric in zip(CORRUPTION_NAMES, corrupted, p_values, strict=True):
        p = by_metric["f1_macro"] if test.has_enough_groups else None
        yield DropRow(name, clean_scores, results.get_metric_values("f1_macro"), p)
    yield DropRow("mean", clean_scores, entry.stack_corruptions().get_metric_values("f1_macro"), None)


def build_robustness_table(robustness: Ranking) -> Table:
    """Returns the table of a `Ranking.robustness`."""
    table = build_ranking_table(robustness)
    sentence = f"Each score is the mean over the {len(CORRUPTION_NAMES)} corruptions of this sample. "
    return replace(table, caption=[*make_text(sentence), *table.caption])


def _build_corruption_table(grid: EntryGrid, test_set: TestSet) -> Table | None:
    entries = []
    for shots, column in sorted(test_set.by_shots.items(), key=lambda item: item[0] or 0):
        keys = grid.select_rows([column])
        for key, name in zip(keys, grid.format_names(keys), strict=True):
            entry = column[key]
            if entry.corrupted:
                title = make_text(quote_entry(name + (f" ({shots}-shot)" if shots else ""), entry))
                entries.append((title, {row.name: row for row in _summarize_drops(entry)}))
                image_count = len(entry.corrupted[CLEAN].manifest.rows)
    if not entries:
        return None
    names = sorted(dict.fromkeys(name for _, rows in entries for name in rows), key="mean".__eq__)
    raw_p_values = {
        (index, name): row.p
        for index, (_, rows) in enumerate(entries)
        for name, row in rows.items()
        if row.p is not None
    }
    p_values = dict(zip(raw_p_values, apply_holm_correction([*raw_p_values.values()]), strict=True))
    groups = []
    for index, (title, rows) in enumerate(entries):
        cells = [(format_mean_and_std(rows["mean"].clean), "", "")] + [
            (
                format_mean_and_std(rows[name].corrupted),
                format_difference(rows[name].drop, sign=""),
                "" if name == "mean" else format_p_cell(p_values.get((index, name))),
            )
            if name in rows
            else ("", "", "")
            for name in names
        ]
        columns = zip(("Macro F1", "Drop", "p"), zip(*cells, strict=True), strict=True)
        groups.append(
            ColumnGroup(title, [Column(make_text(name), [*map(make_text, texts)]) for name, texts in columns])
        )
    caption = make_text(
        f"Scores are in percent, on the same {image_count:,} images: the mean ± the standard deviation over seeds. "
        f"Drop: the clean score minus the corrupted one. p: {TEST_METHOD}{describe_correction(len(p_values))}. ",
        *cite_wastebench(),
    )
    labels = [make_text("clean"), *(make_text(quote_name(name)) for name in names[:-1]), make_text("mean")]
    title = make_text("Corruptions of ", *test_set.title)
    return Table(title, caption, [Column(make_text("Corruption"), labels)], groups, [1, len(names)])
