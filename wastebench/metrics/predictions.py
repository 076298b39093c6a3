"""Reads and writes predictions files: `id`, then `prediction`, or `p_CLASS` for each class, or both."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path, PurePosixPath

import numpy as np

from ..datasets.image_files import PathIndex
from ..datasets.imagefolder_export import get_exported_stems, make_directory_names
from ..datasets.manifest import Manifest, Row
from ..utils.errors import WastebenchError, format_suggestion, format_truncated_list
from ..utils.tables import MAX_BYTES, Table, normalize_column_name, read_table

SUM_TOLERANCE = 0.02
TIE_TOLERANCE = 1e-6
# Column names, in order of precedence.
ID_COLUMNS = ("id", "path", "file_path", "filepath", "image_path", "file_name", "filename", "file", "image")
CLASS_COLUMNS = ("prediction", "predicted", "pred", "predicted_label", "predicted_class", "y_pred", "label", "class")
AMBIGUOUS_COLUMNS = ("label", "class")
PROBABILITY_PREFIXES = ("p_", "prob_", "probability_", "")
DECIMAL_NUMBER = re.compile(r"-?\d*[.,]?\d+(e[+-]?\d+)? ?%?", re.IGNORECASE)
CLASS_INDEX_HINT = "Class indices are not accepted, because tools order classes differently. Use class names"


@dataclass(frozen=True)
class Predictions:
    """Class indices for one split, in the order of the manifest's rows."""

    classes: np.ndarray
    probabilities: np.ndarray | None = None
    source_columns: tuple[str, ...] = ()  # the file's columns that `classes` was read from

    def to_csv(self, manifest: Manifest, split: str) -> str:
        names = manifest.class_names
        rows = [
            [row.id, names[index]] for row, index in zip(manifest.splits[split], self.classes.tolist(), strict=True)
        ]
        header = ["id", "prediction"]
        if self.probabilities is not None:
            header += [f"p_{name}" for name in names]
            for row, values in zip(rows, self.probabilities.tolist(), strict=True):
                row += [f"{value:.6g}" for value in values]
        stream = io.StringIO()
        csv.writer(stream, lineterminator="\n").writerows(
            [header, *([escape_csv_cell(row[0]), escape_csv_cell(row[1]), *row[2:]] for row in rows)]
        )
        return stream.getvalue()


def escape_csv_cell(text: str) -> str:
    """Prefix `text` with an apostrophe if a spreadsheet would otherwise evaluate it as a formula."""
    return "'" + text if text.startswith(("=", "+", "-", "@", "'")) else text


def validate_probabilities(output: object, image_count: int, class_count: int) -> np.ndarray:
    """Return the `output` of `predict_proba` as an array, or raise if it isn't one distribution per image."""
    try:
        probabilities = np.asarray(output, dtype=np.float64)
    except TypeError, ValueError:
        raise WastebenchError(f"predict_proba returned {type(output).__name__}, not an array of numbers.") from None
    if probabilities.shape != (image_count, class_count):
        raise WastebenchError(
            f"predict_proba returned the shape {probabilities.shape}, "
            f"not ({image_count}, {class_count}): images by classes."
        )
    if not np.isfinite(probabilities).all():
        raise WastebenchError("predict_proba returned NaN or infinity.")
    if _find_invalid_rows(probabilities).any():
        raise WastebenchError("predict_proba returned rows that are negative or don't sum to 1. Apply a softmax.")
    return probabilities


def _find_invalid_rows(probabilities: np.ndarray) -> np.ndarray:
    return ~((probabilities >= 0).all(axis=1) & (np.abs(probabilities.sum(axis=1) - 1) <= SUM_TOLERANCE))


def read_predictions(
    file: Path, manifest: Manifest, max_bytes: int = MAX_BYTES, split: str = "test"
) -> dict[str, Predictions]:
    """Return the predictions in `file` by held-out split. A split that occurs must be covered exactly.

    With folds, every image is in both the pooled val and test sets, and `split` selects which one `file` contains.
    """
    table = read_table(file, [ID_COLUMNS], max_bytes, "id and prediction")
    split_names = (split,) if manifest.fold_count else tuple(name for name in manifest.splits if name != "train")
    held_out = {name: manifest.splits[name] for name in split_names}
    ids = list(_index_held_out_ids(manifest, split_names))
    class_column = next((name for name in CLASS_COLUMNS if name in table.columns), None)
    probability_columns = _find_probability_columns(table, manifest.class_names) or []
    probabilities = _read_probabilities(table, probability_columns) if probability_columns else None
    classes = _read_classes(table, class_column, manifest.class_names, probabilities)
    positions = _match_rows(table, manifest, split_names)
    scored_columns = [class_column] if class_column else probability_columns
    # Ground truth is also stored under these names: as `label`, or one-hot with a column for each class.
    truth_columns = {*AMBIGUOUS_COLUMNS, *manifest.class_names, *map(normalize_column_name, manifest.class_names)}
    if truth_columns.issuperset(scored_columns):
        pooled_rows = [row for rows in held_out.values() for row in rows]
        file_rows = [pooled_rows[position] for position in positions]
        _check_unambiguous(table, scored_columns, probability_columns, classes, file_rows, manifest)
    headings = tuple(table.headings[name] for name in scored_columns)
    id_counts = np.bincount(positions, minlength=len(ids))
    if id_counts.max() > 1:
        repeated_row = int(np.flatnonzero(positions == id_counts.argmax())[1])
        raise table.make_error(repeated_row, f"the id {ids[positions[repeated_row]]!r} is repeated.")
    predictions, start = {}, 0
    for split, rows in held_out.items():
        present = id_counts[start : start + len(rows)]
        if present.any():
            if missing := [rows[row].id for row in np.flatnonzero(present == 0)]:
                raise WastebenchError(
                    f"{file} is missing {len(missing):,} of the ids of {split}: {format_truncated_list(missing, 3)}."
                )
            row_indices = np.flatnonzero((positions >= start) & (positions < start + len(rows)))
            order = row_indices[np.argsort(positions[row_indices])]
            predictions[split] = Predictions(
                classes[order], None if probabilities is None else probabilities[order], headings
            )
        start += len(rows)
    return predictions


@lru_cache(maxsize=16)
def _index_held_out_ids(manifest: Manifest, splits: tuple[str, ...]) -> dict[str, int]:
    return {row.id: position for position, row in enumerate(row for split in splits for row in manifest.splits[split])}


@lru_cache(maxsize=16)
def _index_id_spellings(manifest: Manifest, splits: tuple[str, ...]) -> dict[str, int]:
    ids = _index_held_out_ids(manifest, splits)
    return {spelling: position for name, position in ids.items() for spelling in (name, escape_csv_cell(name))}


def _match_rows(table: Table, manifest: Manifest, splits: tuple[str, ...]) -> np.ndarray:
    """Return each table row's index among the rows of `splits`.

    A cell is an id, or a path that matches exactly one image of the custom dataset or of an export.
    """
    ids = _index_held_out_ids(manifest, splits)
    cells = table.columns[next(name for name in ID_COLUMNS if name in table.columns)]
    exact = _index_id_spellings(manifest, splits)
    with suppress(KeyError):
        return np.array([exact[cell] for cell in cells])
    # Index training images too, so that their paths never match a test image of the same name.
    index = PathIndex((path, name) for name, stem in get_exported_stems(manifest).items() for path in (name, stem))
    positions = []
    for row, cell in enumerate(cells):
        matches = [] if cell in exact else index.find_matches(cell)
        held_out = list(dict.fromkeys(name for name in matches if name in ids))
        if len(held_out) > 1:
            raise table.make_error(row, f"{cell!r} could be {format_truncated_list(held_out, 3)}. Use its full path.")
        if cell not in exact and not held_out:
            hint = "It is a training image." if matches else f"Ids look like {next(reversed(ids), '')!r}."
            raise table.make_error(row, f"the id {cell!r} is not a test or validation image of this dataset. {hint}")
        positions.append(exact[cell] if cell in exact else ids[held_out[0]])
    return np.array(positions)


def _index_class_names(names: Sequence[str]) -> dict[str, int]:
    """Map class names to indices: as written, as exported, and normalized where that is unambiguous."""
    normalized: dict[str, int] = {}
    for position, name in enumerate(names):
        key = normalize_column_name(name)
        normalized[key] = -1 if key in normalized else position
    exported = {directory: position for position, directory in enumerate(make_directory_names(names).values())}
    exact = {spelling: position for position, name in enumerate(names) for spelling in (name, escape_csv_cell(name))}
    return {name: position for name, position in normalized.items() if position >= 0} | exported | exact


def _look_up_classes(cells: Sequence[str], index: Mapping[str, int]) -> np.ndarray:
    """Return the class index of each of `cells`, or -1 if it names no class."""
    class_by_cell = {
        cell: index[cell] if cell in index else index.get(normalize_column_name(cell), -1) for cell in set(cells)
    }
    return np.array([class_by_cell[cell] for cell in cells])


def _read_classes(
    table: Table, column: str | None, class_names: Sequence[str], probabilities: np.ndarray | None
) -> np.ndarray:
    if column is None:
        if probabilities is None:
            raise WastebenchError(
                f"{table.file} has no header row with the columns id and prediction, or id and p_CLASS for each class."
            )
        return probabilities.argmax(axis=1)
    cells, index = table.columns[column], _index_class_names(class_names)
    classes = _look_up_classes(cells, index)
    if (unknown := np.flatnonzero(classes < 0)).size:
        first = cells[unknown[0]]
        hint = (
            f" {CLASS_INDEX_HINT}: {format_truncated_list(class_names, 8)}."
            if _is_number(first)
            else format_suggestion(first, class_names)
        )
        count = f" ({unknown.size:,} such rows)" if unknown.size > 1 else ""
        raise table.make_error(int(unknown[0]), f"the {column} {first!r} is not a class{count}.{hint}")
    if probabilities is not None:
        predicted_probabilities = probabilities[np.arange(len(classes)), classes]
        if (
            contradicting_rows := np.flatnonzero(predicted_probabilities < probabilities.max(axis=1) - TIE_TOLERANCE)
        ).size:
            row = int(contradicting_rows[0])
            raise table.make_error(
                row,
                f"the {column} {cells[row]!r} contradicts the probabilities, which favour "
                f"{class_names[probabilities[row].argmax()]!r}. Check their order, or remove one of the two.",
            )
    return classes


def _check_unambiguous(
    table: Table,
    scored_columns: Sequence[str],
    probability_columns: Sequence[str],
    classes: np.ndarray,
    rows: Sequence[Row],
    manifest: Manifest,
) -> None:
    """Reject a file whose predictions could be in a column other than `scored_columns`.

    Predictions have too many formats to list, so a column is a candidate unless its values rule that out.
    """
    index, truth = _index_class_names(manifest.class_names), np.array(manifest.get_labels(rows))
    class_count, stems = len(manifest.class_names), [PurePosixPath(row.path).stem for row in rows]
    # If so, even a constant column is a candidate: it could be a model that predicts one class.
    equals_truth = np.array_equal(classes, truth)
    used_columns = {*scored_columns, *probability_columns, next(name for name in ID_COLUMNS if name in table.columns)}

    def is_candidate(cells: list[str]) -> bool:
        values, named_classes = set(cells), _look_up_classes(cells, index)
        if (named_classes >= 0).all():  # class names, unless they repeat the scored column or the ground truth
            return not (np.array_equal(named_classes, classes) or np.array_equal(named_classes, truth))
        is_row_number = len(values) == len(cells) > class_count and all(map(_is_number, values))
        is_path = all(stem in cell for stem, cell in zip(stems, cells, strict=True))
        if is_row_number or is_path or not any(values):
            return False
        is_encoded_truth = len(set(zip(cells, truth, strict=True))) == len(values) == len(set(truth))
        return equals_truth or not (is_encoded_truth or len(values) == 1)

    candidates = [name for name, cells in table.columns.items() if name not in used_columns and is_candidate(cells)]
    if len(candidates) == 1 and class_count > 2 and not equals_truth:
        values = set(table.columns[candidates[0]])
        if all(map(DECIMAL_NUMBER.fullmatch, values)) and not all(map(_is_number, values)):
            return  # a confidence: one real number can select a class only if there are two
    if candidates:
        raise WastebenchError(
            f"{table.file} is ambiguous: {format_truncated_list(scored_columns)} could be the ground truth, "
            f"with the predictions in {format_truncated_list(candidates)}. "
            "Name the column of predicted class names 'prediction', or the probabilities p_CLASS."
        )


def _is_number(text: str) -> bool:
    return text.removeprefix("-").removesuffix(".0").isdecimal()


def _find_probability_columns(table: Table, class_names: Sequence[str]) -> list[str] | None:
    for prefix in PROBABILITY_PREFIXES:
        # Prefer exact names: `paper cup` and `paper_cup` may be two classes.
        exact = (prefix + name for name in class_names)
        columns = [name if name in table.columns else normalize_column_name(name) for name in exact]
        if len(set(columns)) == len(columns) and all(name in table.columns for name in columns):
            return columns
    if present := [name for name in table.columns if name.startswith("p_")]:
        hint = f" {CLASS_INDEX_HINT}." if all(_is_number(name[2:]) for name in present) else ""
        expected = (normalize_column_name(f"p_{name}") for name in class_names)
        raise WastebenchError(
            f"{table.file} needs all of the columns {format_truncated_list(expected, 10)}, or none; "
            f"it has {format_truncated_list(present, 10)}.{hint}"
        )
    if table.columns.keys().isdisjoint(CLASS_COLUMNS) and any(
        _is_number(name.rpartition("_")[2]) for name in table.columns
    ):
        raise WastebenchError(f"{table.file} has numbered columns. {CLASS_INDEX_HINT}, as in p_{class_names[0]}.")
    return None


def _read_probabilities(table: Table, columns: Sequence[str]) -> np.ndarray:
    values = np.empty((len(table.lines), len(columns)))
    for column, name in enumerate(columns):
        for row, cell in enumerate(table.columns[name]):
            try:
                # No probability has a thousands separator, so a comma is a decimal separator.
                values[row, column] = float(cell.replace(",", ".").removesuffix("%")) / (100 if "%" in cell else 1)
            except ValueError:
                raise table.make_error(row, f"{name} is {cell!r}, which is not a number.") from None
    if (invalid_rows := np.flatnonzero(_find_invalid_rows(values))).size:
        raise table.make_error(int(invalid_rows[0]), "the probabilities must be 0 or more and sum to 1.")
    return values
