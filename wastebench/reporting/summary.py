"""Builds a paper's tables: entries by test sets, with differences from a baseline, and F1 by class."""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial

import numpy as np

from ..leaderboard.entry_results import EntryResults
from ..metrics.bootstrap import compute_interval, format_mean_and_std, mean_if_complete
from ..metrics.permutation_test import METRICS, MIN_GROUPS, PermutationTest, SeedPredictions, apply_holm_correction
from ..utils.console import format_bytes
from ..utils.errors import WastebenchError, format_truncated_list
from .contents import merge_warnings
from .document import (
    Block,
    Column,
    ColumnGroup,
    Figure,
    Table,
    Text,
    drop_empty_columns,
    make_text,
    quote_name,
    to_plain_text,
)
from .entry_grid import EntryColumn, EntryGrid, RowKey, TestSet
from .figures import MAX_CLASSES_IN_GRID, render_confusion_matrices
from .tables import (
    INTERVAL_METHOD,
    SCORE_COLUMNS,
    SCORE_SENTENCE,
    UNAFFECTED_COLUMN,
    UNAFFECTED_SENTENCE,
    cite_wastebench,
    explain_symbols,
    format_cost_cell,
    format_interval,
    format_unaffected_f1,
    get_unaffected_f1,
    select_table_hardware,
)

COLUMNS = (*SCORE_COLUMNS, "interval", "parameters", "size", "training", "latency")
DEFAULT_COLUMNS = ("f1_macro", "interval", "parameters")
TIME_FIELDS = {"training": "train_seconds", "latency": "latency_seconds"}
TEST_METHOD = "two-sided paired permutation test over groups of images"
MAX_CONFUSION_MATRICES = 4  # per test set


def parse_columns(columns: str | Sequence[str] | None, has_baseline: bool) -> list[str]:
    texts = columns.split(",") if isinstance(columns, str) else columns or DEFAULT_COLUMNS
    names = list(dict.fromkeys(text.strip().casefold() for text in texts))
    if unknown := [name for name in names if name not in COLUMNS]:
        raise WastebenchError(f"--columns takes {', '.join(COLUMNS)}, not {unknown[0]!r}.")
    required = METRICS if has_baseline else tuple(SCORE_COLUMNS)
    if not set(names) & set(required):
        reason = " for the test against --baseline" if has_baseline else ""
        raise WastebenchError(f"--columns needs one of {', '.join(required)}{reason}.")
    return names


def format_p_cell(p: float | None) -> str:
    return "too few groups" if p is None else "<0.001" if p < 0.001 else f"{p:.3f}"


def format_difference(fraction: float, sign: str = "+") -> str:
    return f"{100 * fraction:{sign}z.1f}".replace("-", "−")


def describe_correction(comparison_count: int) -> str:
    return f", Holm-corrected for the table's {comparison_count} comparisons" if comparison_count > 1 else ""


def _build_column(
    title: str, keys: Sequence[RowKey], cells: dict[RowKey, str], bold_keys: Collection[RowKey] = ()
) -> Column:
    texts = [make_text(cells.get(key, ""), is_bold=key in bold_keys) for key in keys]
    return Column(make_text(title), texts, is_secondary=title in ("95% CI", "p"))


def _find_best_rows(entries: EntryColumn, get_score: Callable[[EntryResults], float]) -> list[RowKey]:
    """An unverified submission is never the best, and neither is an entry without a competitor."""
    scores = {key: round(get_score(entry), 10) for key, entry in entries.items() if entry.is_trusted}
    return [key for key, score in scores.items() if score == max(scores.values())] if len(scores) > 1 else []


def _get_baseline(grid: EntryGrid, entries: EntryColumn) -> EntryResults | None:
    return next((entry for key, entry in entries.items() if key in grid.baseline_rows), None)


def _test_against_baseline(
    grid: EntryGrid, entry_columns: Sequence[EntryColumn], metrics: Collection[str]
) -> dict[tuple[int, str, RowKey], float]:
    """Returns Holm-corrected p-values by column index, metric and row. Test sets with too few groups have none."""
    p_values: dict[tuple[int, str, RowKey], float] = {}
    for index, entries in enumerate(entry_columns):
        baseline = _get_baseline(grid, entries)
        if baseline and (test := PermutationTest(baseline.manifest, baseline.test_set)).has_enough_groups:
            batches: dict[bool, dict[RowKey, SeedPredictions]] = {}  # each shares one pass over the permutations
            for key, entry in entries.items():
                if entry.name != baseline.name:
                    is_paired = bool(entry.shots) and entry.seeds == baseline.seeds
                    batches.setdefault(is_paired, {})[key] = entry.predicted_classes
            for is_paired, others in batches.items():
                results = test.compute_p_values(baseline.predicted_classes, [*others.values()], is_paired)
                for key, by_metric in zip(others, results, strict=True):
                    p_values |= {(index, metric, key): p for metric, p in by_metric.items() if metric in metrics}
    return dict(zip(p_values, apply_holm_correction([*p_values.values()]), strict=True))


def build_score_groups(
    grid: EntryGrid, keys: Sequence[RowKey], titled_columns: Sequence[tuple[Text, EntryColumn]], names: Sequence[str]
) -> tuple[list[ColumnGroup], Text]:
    """Returns a group of the score columns in `names` for each of `titled_columns`, and the text that explains them."""
    p_values = _test_against_baseline(grid, [entries for _, entries in titled_columns], names)
    groups, has_differences = [], False
    for index, (title, entries) in enumerate(titled_columns):
        columns, baseline = [], _get_baseline(grid, entries)
        for metric in (name for name in names if name in SCORE_COLUMNS):
            cells = {key: format_mean_and_std(entry.get_metric_values(metric)) for key, entry in entries.items()}
            best_rows = _find_best_rows(entries, partial(EntryResults.compute_mean, metric=metric))
            columns.append(_build_column(SCORE_COLUMNS[metric], keys, cells, best_rows))
            if "interval" in names and metric in METRICS:
                columns.append(_build_column("95% CI", keys, _format_intervals(grid, entries, metric)))
            if baseline and metric in METRICS:
                differences = {
                    key: format_difference(entry.compute_mean(metric) - baseline.compute_mean(metric))
                    for key, entry in entries.items()
                    if entry.name != baseline.name
                }
                p_cells = {key: format_p_cell(p_values.get((index, metric, key))) for key in differences}
                columns += [_build_column("Δ", keys, differences), _build_column("p", keys, p_cells)]
                has_differences |= bool(differences)
        cells = {key: format_unaffected_f1(entry) for key, entry in entries.items()}
        columns.append(_build_column(UNAFFECTED_COLUMN, keys, cells))
        groups.append(ColumnGroup(title, drop_empty_columns(columns)))
    all_entries = [entry for _, entries in titled_columns for entry in entries.values()]
    low, high = (bound(entry.seed_count for entry in all_entries) for bound in (min, max))
    caption = make_text(
        SCORE_SENTENCE.replace("seeds", f"{low if low == high else f'{low} to {high}'} seeds")
        if high > 1
        else "Scores are in percent, from one seed. ",
        "The best of each column is in bold. " if len(keys) > 1 else "",
        f"CI: the {INTERVAL_METHOD}. " if "interval" in names else "",
        UNAFFECTED_SENTENCE if any(map(get_unaffected_f1, all_entries)) else "",
    )
    if has_differences:
        baseline_name = grid.format_names([key for key in keys if key in grid.baseline_rows])[0]
        method = f", in the first row. p: {TEST_METHOD}{describe_correction(len(p_values))}. "
        caption = make_text(*caption, "Δ: the difference in points from ", quote_name(baseline_name), method)
    return groups, caption


def _format_intervals(grid: EntryGrid, entries: EntryColumn, metric: str) -> dict[RowKey, str]:
    bootstrap = grid.get_bootstrap(next(iter(entries.values())))
    return {
        key: format_interval(
            compute_interval(getattr(bootstrap.compute_replicates(entry.predicted_classes), metric))
            if bootstrap.group_count >= MIN_GROUPS
            else None
        )
        for key, entry in entries.items()
    }


def _format_count(count: float) -> str:
    return format_bytes(count).removesuffix("B").replace("G", "B").strip()


def _format_range(values: Sequence[float | None], format_value: Callable[[float], str]) -> str:
    """A model's size depends on each dataset's number of classes."""
    present = sorted(value for value in values if value is not None)
    return "–".join(dict.fromkeys(map(format_value, present[:1] + present[-1:])))


def _build_size_columns(
    keys: Sequence[RowKey], entry_columns: Sequence[EntryColumn], names: Sequence[str]
) -> list[Column]:
    by_row = {key: [entries[key] for entries in entry_columns if key in entries] for key in keys}
    columns = []
    for name, cost_field, format_value in (
        ("parameters", "parameter_count", _format_count),
        ("size", "model_size_bytes", format_bytes),
    ):
        if name in names:
            cells = {
                key: _format_range(
                    [mean_if_complete(getattr(costs, cost_field, None) for costs in entry.costs) for entry in entries],
                    format_value,
                )
                for key, entries in by_row.items()
            }
            cells |= {key: f"{cell} †" for key, cell in cells.items() if cell and by_row[key][0].self_reported}
            columns.append(_build_column(name.capitalize(), keys, cells))
    return drop_empty_columns(columns)


def collect_warnings(grid: EntryGrid, keys: Sequence[RowKey], entry_columns: Collection[EntryColumn]) -> list[str]:
    """Returns each distinct warning once, after the names of the rows that have it."""
    names_by_warning: dict[str, dict[str, None]] = {}
    for key, name in zip(keys, grid.format_names(keys), strict=True):
        for entries in entry_columns:
            for warning in merge_warnings(entries[key].runs) if key in entries else ():
                names_by_warning.setdefault(warning, {})[name] = None
    return [f"{format_truncated_list(names)}: {warning}" for warning, names in names_by_warning.items()]


def _build_summary_table(grid: EntryGrid, test_sets: Sequence[TestSet], names: Sequence[str]) -> Table:
    entry_columns = [test_set.by_shots[None] for test_set in test_sets]
    keys = grid.select_rows(entry_columns)
    titled_columns = [(test_set.uncited_title, test_set.by_shots[None]) for test_set in test_sets]
    groups, caption = build_score_groups(grid, keys, titled_columns, names)
    time_names = [name for name in names if name in TIME_FIELDS]
    hardware, hardware_sentence = select_table_hardware(
        [entry for entries in entry_columns for entry in entries.values() if time_names]
    )
    timed_runs: set[str] = set()
    for index, entries in enumerate(entry_columns):
        timed = {
            name: {key: entry for key, entry in entries.items() if entry.get_hardware(field) == hardware[field]}
            for name, field in TIME_FIELDS.items()
        }
        run_names = {f"{entry.dataset} {entry.name}" for name in time_names for entry in timed[name].values()}
        # A run with several test sets has one training time.
        if not timed_runs >= run_names:
            timed_runs |= run_names
            columns = [
                _build_column(
                    name.capitalize(),
                    keys,
                    {key: format_cost_cell(entry, TIME_FIELDS[name]) for key, entry in timed[name].items()},
                )
                for name in time_names
            ]
            groups[index] = groups[index]._replace(columns=[*groups[index].columns, *drop_empty_columns(columns)])
    if size_columns := _build_size_columns(keys, entry_columns, names):
        groups.insert(0, ColumnGroup((), size_columns))
    row_headers = grid.build_row_headers(keys)
    all_columns = [*row_headers, *(column for group in groups for column in group.columns)]
    caption = [
        *caption,
        *(span for test_set in test_sets for span in test_set.format_size()),
        *explain_symbols(cell for column in all_columns for cell in column.cells),
        *hardware_sentence,
        *cite_wastebench(),
    ]
    return Table(
        make_text("Summary"), caption, row_headers, groups, warnings=collect_warnings(grid, keys, entry_columns)
    )


def _build_class_table(grid: EntryGrid, test_set: TestSet) -> Table:
    entries, first = test_set.by_shots[None], test_set.first_entry
    keys, bootstrap = grid.select_rows([entries]), grid.get_bootstrap(first)
    replicates = {key: bootstrap.compute_replicates(entries[key].predicted_classes).f1_by_class for key in keys}
    groups = []
    for index, (class_name, metrics) in enumerate(first.scores[0].per_class.items()):
        if metrics["support"]:
            get_f1 = partial(EntryResults.compute_class_f1, class_name=class_name)
            cells = {key: f"{100 * get_f1(entries[key]):.1f}" for key in keys}
            columns = [_build_column("F1", keys, cells, _find_best_rows(entries, get_f1))]
            if bootstrap.group_counts_by_class[index] >= MIN_GROUPS:
                intervals = {key: format_interval(compute_interval(replicates[key][:, index])) for key in keys}
                columns.append(_build_column("95% CI", keys, intervals))
            groups.append(ColumnGroup(make_text(quote_name(class_name), f" ({metrics['support']:,.0f})"), columns))
    row_headers = grid.build_row_headers(keys)
    caption = make_text(
        "F1 is in percent, as the mean over seeds. Each class has its number of test images in parentheses. ",
        "The best of each column is in bold. " if len(keys) > 1 else "",
        f"CI: the {INTERVAL_METHOD}. ",
        f"A class in fewer than {MIN_GROUPS} groups has none. "
        if any(len(group.columns) == 1 for group in groups)
        else "",
        *explain_symbols(row_headers[0].cells),
        *cite_wastebench(),
    )
    return Table(make_text("F1 by class on ", *test_set.title), caption, row_headers, groups)


def _build_confusion_figures(grid: EntryGrid, test_set: TestSet) -> Iterator[Figure]:
    entries, class_names = test_set.by_shots[None], test_set.first_entry.manifest.class_names
    keys = sorted(entries, key=lambda key: (key not in grid.baseline_rows, -entries[key].f1_macro))
    keys = keys[:MAX_CONFUSION_MATRICES]
    matrices = [
        (name, np.mean([scores.confusion for scores in entries[key].scores], axis=0))
        for key, name in zip(keys, grid.format_names(keys), strict=True)
    ]
    selection = "the baseline and the best other entries" if grid.baseline_rows & {*keys} else "the best entries"
    caption = make_text(
        "Confusion matrices on ",
        *test_set.title,
        f", of {selection}" if len(keys) < len(entries) else "",
        ". Each row is a true class, in percent of its images and as the mean over seeds. ",
        *cite_wastebench(),
    )
    for batch in [matrices] if len(class_names) <= MAX_CLASSES_IN_GRID else [[matrix] for matrix in matrices]:
        name = f"confusion {to_plain_text(test_set.title)}"
        yield Figure(name, caption, partial(render_confusion_matrices, batch, class_names))


def build_summary(grid: EntryGrid, column_names: Sequence[str]) -> tuple[list[Block], list[Block]]:
    """Returns the summary table, and each test set's details. Few-shot runs are in neither."""
    test_sets = [test_set for test_set in grid.test_sets if None in test_set.by_shots]
    details: list[Block] = []
    for test_set in test_sets:
        details += [_build_class_table(grid, test_set), *_build_confusion_figures(grid, test_set)]
    return [_build_summary_table(grid, test_sets, column_names)] if test_sets else [], details
