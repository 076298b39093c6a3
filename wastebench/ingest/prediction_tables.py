"""Reads the labels of a table that `predict` wrote and a person has since reviewed."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

from ..utils.errors import WastebenchError
from ..utils.tables import Table, is_missing_value, normalize_name
from .label_rules import is_unlabelled
from .listing import WARNING_PREFIX, format_count
from .table_columns import LABEL_COLUMNS, Columns, unescape_cell

PREDICTION = "prediction"


def list_model_classes(table: Table) -> set[str]:
    """Return the normalized names of the classes that `table` has predictions or probabilities of."""
    if PREDICTION not in table.columns:
        return set()
    headings = (table.headings.get(name, name) for name in table.columns if name.startswith("p_"))
    return set(map(normalize_name, {*(heading[2:] for heading in headings), *table.columns[PREDICTION]}))


def pop_reviewed_labels(columns: Columns) -> tuple[list[str], list[str]]:
    """Return each row's label, and notes for the summary.

    A label column and edited predictions are labels. Unchanged predictions are labels only if there is no such column.
    """
    probabilities = {
        normalize_name(columns.headings.get(name, name)[2:]): columns.unused.pop(name)
        for name in list(columns.unused)
        if name.startswith("p_")
    }
    abstention = "" if "unsure" in probabilities else "unsure"

    def clean_labels(cells: Sequence[str]) -> list[str]:
        return ["" if is_unlabelled(cell) or cell.casefold() == abstention else unescape_cell(cell) for cell in cells]

    predictions = clean_labels(columns.pop_column("label", PREDICTION))
    reasons = columns.unused.pop("reason", [""] * len(predictions))
    unchanged_rows = {
        row
        for row, label in enumerate(predictions)
        if label and not (reasons[row] or _is_edited(label, row, probabilities))
    }
    unchanged = format_count(len(unchanged_rows), "unchanged prediction")
    if not (name := _find_label_column(columns, {*probabilities, *map(normalize_name, predictions)})):
        columns.unused.pop("label", None)
        warning = (
            f"{WARNING_PREFIX}the labels include {unchanged}. Unless you checked them, a score on them measures "
            "agreement with that model, not accuracy. If you did, name the column 'label'"
        )
        return predictions, [warning] if unchanged_rows else []
    cells = columns.pop_column("label", name)
    labels = [
        label if cells[row] else "" if row in unchanged_rows else predictions[row]
        for row, label in enumerate(clean_labels(cells))
    ]
    unconfirmed = format_count(sum(not cells[row] for row in unchanged_rows), "prediction")
    note = f"left out {unconfirmed} with an empty {name!r} cell; copy a prediction there to confirm it"
    return labels, [] if all(cells[row] for row in unchanged_rows) else [note]


def _is_edited(label: str, row: int, probabilities: Mapping[str, Sequence[str]]) -> bool:
    """Return whether the probabilities in `row` show that the model did not predict `label`."""
    if probabilities and all(is_missing_value(cells[row]) for cells in probabilities.values()):
        return True  # a row that was added by hand
    with suppress(ValueError):
        values = {name: float(cells[row].rstrip("% ").replace(",", ".")) for name, cells in probabilities.items()}
        # A class whose column was deleted has the remaining probability.
        return len(values) > 1 and values.get(normalize_name(label), 1 - sum(values.values())) < max(values.values())
    return False


def _find_label_column(columns: Columns, class_names: set[str]) -> str | None:
    """Return the filled column that has the name of a label column or, whatever its name, mostly holds class names."""
    filled = {name: values for name, cells in columns.unused.items() if (values := list(filter(None, cells)))}
    if "label" in filled:
        return "label"
    names = [
        name
        for name, values in filled.items()
        if name in (*LABEL_COLUMNS[0], *LABEL_COLUMNS[1])
        or 2 * sum(normalize_name(value) in class_names for value in values) > len(values)
    ]
    if len(names) > 1:
        raise WastebenchError(
            f"{columns.source} has classes in the columns {' and '.join(names)}. Name the correct one 'label'."
        )
    return next(iter(names), None)
