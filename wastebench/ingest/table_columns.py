"""Detects which columns of a table contain the labels, splits and groups."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

from ..auditing.split_names import parse_split_name
from ..utils.errors import WastebenchError, format_truncated_list
from ..utils.tables import is_missing_value, normalize_column_name, normalize_name

PATH_COLUMNS = (
    "path", "file_path", "filepath", "image_path", "img_path", "file_name", "filename", "file", "image_file",
    "image_filename", "image_name", "img_name", "fname", "image", "img", "photo", "picture", "image_id", "img_id",
    "imageid", "id", "name",
)  # fmt: skip
# Label column names, in tiers of decreasing precedence.
LABEL_COLUMNS = (
    ("label", "labels"),
    ("class", "category", "class_name", "classname", "label_name", "category_name"),
    ("material", "target", "type", "class_id", "category_id", "label_id"),
    ("choice",),  # from Label Studio
)
SPLIT_COLUMNS = ("split", "set", "subset", "partition", "data_split", "split_name")
FOLD_COLUMNS = ("fold", "kfold")
SPLIT_FLAG_COLUMNS = {
    "is_test": "test",
    "is_val": "val",
    "is_valid": "val",
    "is_validation": "val",
    "is_train": "train",
}
GROUP_COLUMN_PATTERN = re.compile(
    r"(source_)?(group|video|vid|clip|scene|session|sequence|seq|burst|dive|recording|track)(_?(id|name|no|number))?"
    r"|(object|item|specimen)_?id"
)
BOOLEAN_WORDS = {"true": True, "yes": True, "false": False, "no": False, "": False}
SAMPLE_SIZE = 1000  # cells examined to detect a column's role
LABEL_STUDIO_COLUMNS = ("annotation_id", "annotator", "created_at", "id", "lead_time", "updated_at")
MISSING_GROUPS = ("none", "unknown")  # besides `MISSING_VALUES`; these can be real class names


class CellError(Exception):
    def __init__(self, row: int, cause: str) -> None:
        super().__init__(cause)
        self.row = row


@dataclass
class Columns:
    """Each `pop_` method removes the columns that it uses from `unused`, so those that remain are ignored."""

    source: str
    unused: dict[str, list[str]]
    headings: Mapping[str, str] = field(default_factory=dict)
    roles: dict[str, str] = field(default_factory=dict)  # for each role, a description of its columns

    def pop_column(self, role: str, name: str) -> list[str]:
        self.roles[role] = f"the column {name!r}"
        return self.unused.pop(name)

    def pop_splits(self) -> list[str] | None:
        non_empty = {name: cells for name, cells in self.unused.items() if any(cells)}
        candidates = {
            name: _parse_split_cells(name, cells)
            for name, cells in non_empty.items()
            if name in SPLIT_FLAG_COLUMNS
            or (name not in (*LABEL_COLUMNS[0], *LABEL_COLUMNS[1]) and _is_mostly(parse_split_name, cells))
        }
        if not candidates and (named := [name for name in (*SPLIT_COLUMNS, *FOLD_COLUMNS) if name in non_empty]):
            candidates = {named[0]: _parse_split_cells(named[0], non_empty[named[0]])}
        if "split" in non_empty:
            candidates = {"split": _parse_split_cells("split", non_empty["split"])}
        if len(candidates) > 1 and candidates.keys() <= SPLIT_FLAG_COLUMNS.keys():
            return self._pop_split_flags(list(candidates))
        if len({tuple(cells) for cells in candidates.values()}) > 1:
            raise WastebenchError(
                f"{self.source} has different splits in the columns {' and '.join(candidates)}. "
                "Name the correct one 'split'."
            )
        for name, cells in candidates.items():
            self.pop_column("split", name)
            return cells
        return None

    def _pop_split_flags(self, names: list[str]) -> list[str]:
        rows = zip(*(self.unused.pop(name) for name in names), strict=True)
        self.roles["split"] = f"the columns {format_truncated_list(names)}"
        flagged = (
            {SPLIT_FLAG_COLUMNS[name] for name, cell in zip(names, row, strict=True) if _parse_boolean(cell)}
            for row in rows
        )
        default_split = next(
            (split for split in ("train", "test") if split not in map(SPLIT_FLAG_COLUMNS.get, names)), "val"
        )
        return [next((split for split in ("test", "val", "train") if split in row), default_split) for row in flagged]

    def pop_groups(self, group_by: str | None) -> list[str] | None:
        """Return each row's group, from the column `group_by` or else from the coarsest group column."""
        for name, cells in self.unused.items():
            if GROUP_COLUMN_PATTERN.fullmatch(name) or name == normalize_column_name(group_by or ""):
                missing = {cell for cell in set(cells) if is_missing_value(cell) or cell.casefold() in MISSING_GROUPS}
                self.unused[name] = ["" if cell in missing else cell for cell in cells]
        if group_by not in (None, "auto"):
            names = [name for name in self.unused if name == normalize_column_name(group_by or "")]
        elif not (names := [name for name in self.unused if name == "group" and any(self.unused[name])]):
            names = [name for name, cells in self.unused.items() if GROUP_COLUMN_PATTERN.fullmatch(name) and any(cells)]
            names = [name for name in names if name not in self._find_one_hot_columns()]  # a class may be called `clip`
        if not names:
            return None
        coarsest = min(names, key=lambda name: len(set(self.unused[name])))
        return [normalize_name(cell) for cell in self.pop_column("group", coarsest)]

    def pop_labels(self) -> list[str] | None:
        """Return each row's label. Call this last: if one column remains, it may be the labels whatever its name."""
        if {"annotation_id", "annotator"} <= self.unused.keys():
            self.unused = {name: cells for name, cells in self.unused.items() if name not in LABEL_STUDIO_COLUMNS}
        probability_columns = [name for name in self.unused if name.startswith("p_")]
        if len(probability_columns) < 2:
            return self._pop_label_cells()
        for name in probability_columns:
            del self.unused[name]
        abstention = "" if "p_unsure" in map(str.casefold, probability_columns) else "unsure"
        labels = self._pop_label_cells()
        return labels and ["" if label.casefold() == abstention else unescape_cell(label) for label in labels]

    def _pop_label_cells(self) -> list[str] | None:
        flags = self._find_one_hot_columns()
        for names in LABEL_COLUMNS:
            if present := [
                name for name in names if name in self.unused and (name not in flags or names is LABEL_COLUMNS[0])
            ]:
                return _parse_label_cells(self.pop_column("label", self._select_label_column(present)))
        if flags:
            return self._pop_one_hot_labels(flags)
        if len(self.unused) == 1 and len(set(cells := next(iter(self.unused.values())))) <= len(cells) / 2:
            return _parse_label_cells(self.pop_column("label", next(iter(self.unused))))
        return None

    def _select_label_column(self, names: list[str]) -> str:
        """Return one of the equivalent label columns `names`, preferring class names to indices."""
        rows = set(zip(*(self.unused[name] for name in names), strict=True))
        if any(len(set(self.unused[name])) != len(rows) for name in names):
            raise WastebenchError(
                f"{self.source} has different labels in the columns {' and '.join(names)}. "
                "Name the correct one 'label'."
            )
        return min(names, key=lambda name: self.unused[name][0].isdecimal())

    def _find_one_hot_columns(self) -> list[str]:
        flags = [name for name, cells in self.unused.items() if _is_mostly(_is_boolean, cells)]
        rows = zip(*(self.unused[name][:SAMPLE_SIZE] for name in flags), strict=True)
        return flags if len(flags) > 1 and any(any(map(_parse_boolean, row)) for row in rows) else []

    def _pop_one_hot_labels(self, names: list[str]) -> list[str]:
        self.roles["label"] = "one-hot columns"
        labels = []
        for row, cells in enumerate(zip(*(self.unused.pop(name) for name in names), strict=True)):
            values = list(map(_parse_boolean, cells))
            if None in values:
                raise CellError(row, f"{names[values.index(None)]} is {cells[values.index(None)]!r}. Use 0 or 1.")
            active_columns = [name for name, value in zip(names, values, strict=True) if value]
            if len(active_columns) > 1:
                raise CellError(row, _format_multi_label_error(active_columns))
            labels.append(self.headings.get(active_columns[0], active_columns[0]) if active_columns else "")
        return labels


@lru_cache(maxsize=1024)
def _parse_boolean(cell: str) -> bool | None:
    try:
        return {0.0: False, 1.0: True}.get(float(normalize_name(cell).replace(",", ".")))
    except ValueError:
        return BOOLEAN_WORDS.get(normalize_name(cell))


def _is_boolean(cell: str) -> bool:
    return _parse_boolean(cell) is not None


def _is_mostly(predicate: Callable[[str], object], cells: Sequence[str]) -> bool:
    """Return whether over 75% of `cells` satisfy `predicate`, so that an invalid cell doesn't hide a column's role."""
    sample = list(filter(None, cells))
    sample = sample[:: 1 + len(sample) // SAMPLE_SIZE]
    return sum(bool(predicate(cell)) for cell in sample) > 0.75 * len(sample)


def _parse_split_cells(name: str, cells: Sequence[str]) -> list[str]:
    split_by_cell: Mapping[str, str | None]
    if name in SPLIT_FLAG_COLUMNS:
        expected = "0 or 1"
        default_split = "test" if SPLIT_FLAG_COLUMNS[name] == "train" else "train"
        split_by_cell = {
            cell: {True: SPLIT_FLAG_COLUMNS[name], False: default_split, None: None}[_parse_boolean(cell)]
            for cell in set(cells)
        }
    else:
        expected = "numbers" if name in FOLD_COLUMNS else "train, val or test"
        split_by_cell = {
            cell: parse_split_name(cell) or (parse_split_name(f"fold{cell}") if name in FOLD_COLUMNS else None)
            for cell in set(cells)
        }
    for row, cell in enumerate(cells):
        if not split_by_cell[cell]:
            raise CellError(row, f"the {name} is {cell!r}. Use {expected}, or leave the entire column empty.")
    return [split_by_cell[cell] or "" for cell in cells]


def unescape_cell(cell: str) -> str:
    """Remove the apostrophe that keeps a spreadsheet from running a cell of `predict`'s CSV as a formula."""
    return cell[1:] if cell.startswith(("'=", "'+", "'-", "'@", "''")) else cell


def _parse_label_cells(cells: list[str]) -> list[str]:
    """Return `cells`, with the JSON values that Label Studio writes replaced by their one choice."""
    labels = list(cells)
    for row, cell in enumerate(cells):
        if cell.startswith(('{"', '["', "[{", "[]")):
            try:
                value = json.loads(cell)
            except ValueError, RecursionError:
                continue
            choices = value.get("choices") if isinstance(value, dict) else value
            if not isinstance(choices, list) or not all(isinstance(choice, str) for choice in choices):
                raise CellError(row, "the label is a JSON annotation, not a class name. Export regions as COCO.")
            if len(choices) > 1:
                raise CellError(row, _format_multi_label_error(choices))
            labels[row] = "".join(choices)
    return labels


def _format_multi_label_error(labels: Sequence[str]) -> str:
    return (
        f"this image has several labels ({format_truncated_list(labels)}). "
        "Multi-label data is not supported: keep one label, or remove the row."
    )
