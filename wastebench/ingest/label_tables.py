"""Reads label tables: CSV, `.xlsx` or JSON Lines files of paths and labels, and optional splits, groups and boxes."""

import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from math import isfinite
from pathlib import Path
from urllib.parse import unquote

from ..auditing.split_names import detect_directory_splits, detect_splits, get_parent_directory, parse_split_name
from ..datasets.image_files import PathIndex, index_files, is_image, iterate_tails
from ..datasets.image_record import BoundingBox, ImageRecord
from ..datasets.manifest import is_box
from ..utils.errors import WastebenchError, format_truncated_list
from ..utils.tables import MAX_BYTES, Table, normalize_name, read_json_lines, read_table
from .listing import Listing, assign_box_ids, describe_ignored_columns
from .prediction_tables import PREDICTION, list_model_classes, pop_reviewed_labels
from .table_columns import PATH_COLUMNS, CellError, Columns, unescape_cell

TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".csv.gz", ".xlsx")
# Standard names of label tables. A table with any other name is used only if its paths match the images.
CONVENTIONAL_NAMES = ("metadata.csv", "metadata.jsonl", "_classes.csv", "_annotations.csv")
MAX_OTHER_TABLES = 50
CORNER_COLUMNS = ("xmin", "ymin", "xmax", "ymax")
HIDDEN_LABEL = "-1"
# Label Studio's URLs. It prefixes an uploaded file's name with eight hexadecimal digits.
LABEL_STUDIO_PATTERN = re.compile(r"(?:https?://[^/]+)?/data/(?:local-files/\?d=|upload/\d+/)(.+)")

Finder = Callable[[str], list[tuple[str, Path]]]


@dataclass
class LabelTable:
    name: str
    images: list[ImageRecord]
    columns: Columns
    missing_files_error: (
        WastebenchError | None
    )  # for rows whose file does not exist; raised if the table is the only source of labels
    notes: Sequence[str] = ()
    model_classes: Collection[str] = ()  # normalized; only in a table that `predict` wrote

    @property
    def is_conventional(self) -> bool:
        return self.name.rpartition("/")[2].casefold() in CONVENTIONAL_NAMES


def is_table(name: str) -> bool:
    return name.casefold().endswith(TABLE_SUFFIXES) and not name.rpartition("/")[2].startswith(
        "~$"
    )  # Excel's lock file


def list_table(file: Path, group_by: str | None) -> Listing:
    """Read the label table `file`. Its directory is indexed only if a path does not resolve relative to it."""
    table = _read_table_file(file)
    # `predict` writes paths as it was given them, wherever --out is.
    roots = [file.parent, *([Path.cwd()] if PREDICTION in table.columns else [])]
    get_index = cache(
        lambda: _create_lazy_index({name: path for name, path in index_files(file.parent).items() if is_image(name)})()
    )

    def find_images(path: str) -> list[tuple[str, Path]]:
        # Not `Path.is_file`, which raises on an over-long name.
        matches = [(path, root / path) for root in roots if os.path.isfile(root / path)]  # noqa: PTH113
        return matches[:1] or get_index().find_matches(path)

    return merge_tables([_parse_label_table(file.name, table, find_images, "", group_by)])


def find_tables(
    files: Mapping[str, Path], images: Mapping[str, Path], group_by: str | None
) -> tuple[list[LabelTable], list[str]]:
    """Return the tables among `files` that list `images`, and the reason that each other table is ignored."""
    names = [name for name in files if is_table(name) and "submission" not in name.casefold()]
    conventional = {name for name in names if name.rpartition("/")[2].casefold() in CONVENTIONAL_NAMES}
    if len(names) > len(conventional) + MAX_OTHER_TABLES:
        names = sorted(conventional)
    splits, get_index = detect_splits(Path(name).stem for name in names), _create_lazy_index(images)
    tables, ignored = [], []
    for name in names:
        try:
            table = _read_table_file(files[name])
        except WastebenchError as error:
            if name in conventional:
                raise
            ignored.append(str(error).replace(str(files[name]), name).rstrip("."))
            continue
        find_images = _create_finder(get_parent_directory(name), images, get_index, PREDICTION in table.columns)
        sample = table.columns[_get_path_column(table)][:: 1 + len(table.lines) // 20]
        is_unreviewed = PREDICTION in table.columns and not any(table.columns.get("label", ()))
        is_label_table = not is_unreviewed and any(_match_cell(cell, find_images) for cell in sample)
        if is_label_table or name in conventional:
            tables.append(_parse_label_table(name, table, find_images, splits.get(Path(name).stem, ""), group_by))
        elif is_unreviewed:
            ignored.append(f"{name} holds predictions, which are labels only if you pass the table to --dataset")
        else:
            ignored.append(f"{name} holds no labels of these images")
    return tables, ignored


def merge_tables(tables: Sequence[LabelTable], strict: bool = True) -> Listing:
    """Merge `tables` into one listing. Unless `strict`, they may lack labels or list files that don't exist."""
    images: dict[tuple[str, BoundingBox | None], tuple[ImageRecord, str]] = {}
    for table in tables:
        if strict and table.missing_files_error:
            raise table.missing_files_error
        for image in table.images:
            earlier, name = images.setdefault((image.id, image.box), (image, table.name))
            if earlier is not image:
                images[image.id, image.box] = _merge_records(earlier, image, f"{name} and {table.name}"), name
    records = list(assign_box_ids(image for image, _ in images.values()))
    ignored = dict.fromkeys(name for table in tables for name in table.columns.unused)
    if strict and not any("label" in table.columns.roles for table in tables):
        others = format_truncated_list(ignored, 8) or "no others"
        raise WastebenchError(f"{tables[0].name} has no clear label column; it has {others}. Name one 'label'.")
    roles = {role: description for table in tables for role, description in table.columns.roles.items()}
    names = format_truncated_list([table.name for table in tables], 3)
    if "split" not in roles and not any(image.split for image in records):
        splits = _detect_path_splits(
            [image.path for image in records], {normalize_name(image.label) for image in records}
        )
        records = [image._replace(split=split) for image, split in zip(records, splits, strict=True)]
        roles["split"] = "the directories"
    notes = [*describe_ignored_columns(ignored), *(note for table in tables for note in table.notes)]
    if repeat_count := sum(
        len(table.images) - len({(image.id, image.box) for image in table.images}) for table in tables
    ):
        notes.append(f"{repeat_count:,} rows are repeated; each image counts once")
    layout = f"{names}, with " + " and ".join(
        f"{role}s in {roles[role]}" for role in ("path", "label") if role in roles
    )
    if any(image.box for image in records):
        layout += "; each box is an image"
    return Listing(records, layout, roles.get("split", "the tables' names"), roles.get("group", ""), notes)


def _merge_records(first: ImageRecord, second: ImageRecord, table_names: str) -> ImageRecord:
    fields = ("label", "split", "group")
    for name in fields:
        first_value, second_value = getattr(first, name), getattr(second, name)
        if first_value and second_value and normalize_name(first_value) != normalize_name(second_value):
            raise WastebenchError(
                f"{table_names} give {first.id} the {name}s {first_value!r} and {second_value!r}. "
                "Pass the correct table to --dataset."
            )
    return first._replace(**{name: getattr(first, name) or getattr(second, name) for name in fields})


def _detect_path_splits(paths: Sequence[str], classes: set[str]) -> list[str]:
    """Return the split named in each of `paths`, ignoring class names and the common prefix of absolute paths."""
    directories = {get_parent_directory(path) for path in paths}
    prefix_length = len(get_parent_directory(os.path.commonprefix([f"{directory}/" for directory in directories])))  # noqa: RUF071
    start = prefix_length if any(Path(directory).is_absolute() for directory in directories) else 0
    stripped_paths = {
        directory: "/".join(name for name in directory[start:].split("/") if normalize_name(name) not in classes)
        for directory in directories
    }
    splits = detect_directory_splits(stripped_paths.values())
    return [splits[stripped_paths[get_parent_directory(path)]] for path in paths]


def _read_table_file(file: Path) -> Table:
    if file.suffix.casefold() != ".jsonl":
        return read_table(file, [PATH_COLUMNS], MAX_BYTES, "path and label")
    table = read_json_lines(file)
    if table.columns.keys().isdisjoint(PATH_COLUMNS):
        raise WastebenchError(f"{file} has no key for the image path. Name it 'file_name'.")
    return table


def _get_path_column(table: Table) -> str:
    return next(name for name in PATH_COLUMNS if name in table.columns)


def _normalize_path(cell: str) -> str:
    path = cell.replace("\\", "/")
    if path.endswith(".0") and path[:-2].isdecimal():
        return path[:-2]  # an integer id that a spreadsheet saved as a float
    return Path(path).as_posix() if "./" in path or "//" in path else path


def _match_cell(cell: str, find_images: Finder) -> list[tuple[str, Path]]:
    matches = find_images(_normalize_path(unescape_cell(cell)))
    if not matches and (url := LABEL_STUDIO_PATTERN.fullmatch(cell)):
        path = _normalize_path(unquote(url[1]))
        return find_images(path) or find_images(re.sub("^[0-9a-f]{8}-", "", path))
    return matches


def _create_lazy_index(images: Mapping[str, Path]) -> Callable[[], PathIndex[tuple[str, Path]]]:
    """Return a lazy index of `images`. Most tables have full paths and never need it."""
    return cache(lambda: PathIndex((name, (name, file)) for name, file in images.items()))


def _create_finder(
    directory: str,
    images: Mapping[str, Path],
    get_index: Callable[[], PathIndex[tuple[str, Path]]],
    may_have_moved: bool,
) -> Finder:
    """Return a function that resolves the paths of a table in `directory`.

    If the images `may_have_moved` there with the table, the leading directories of a path can be stale.
    """

    def find_images(path: str) -> list[tuple[str, Path]]:
        relative_path = f"{directory}/{path}" if directory else path
        moved_paths = [f"{directory}/{tail}" for tail in iterate_tails(path)] if may_have_moved else []
        if exact := [(name, images[name]) for name in (relative_path, path, *moved_paths) if name in images]:
            return exact[:1]
        # A table inside a split directory never refers to a file of another split.
        return get_index().find_matches(relative_path) or (
            [] if parse_split_name(directory.rpartition("/")[2]) else get_index().find_matches(path)
        )

    return find_images


def _parse_label_table(name: str, table: Table, find_images: Finder, split: str, group_by: str | None) -> LabelTable:
    columns = Columns(str(table.file), dict(table.columns), table.headings)
    paths = columns.pop_column("path", _get_path_column(table))
    blank = [""] * len(paths)
    try:
        boxes = _pop_boxes(columns)
        splits, groups = columns.pop_splits() or [split] * len(paths), columns.pop_groups(group_by) or blank
        labels, notes = (
            pop_reviewed_labels(columns) if PREDICTION in columns.unused else (columns.pop_labels() or blank, [])
        )
    except CellError as error:
        raise table.make_error(error.row, str(error)) from None
    images: list[ImageRecord] = []
    first_records: dict[tuple[str, BoundingBox | None], ImageRecord] = {}
    missing_rows = []
    for row, (path, label) in enumerate(zip(paths, labels, strict=True)):
        is_hidden = splits[row] == "test" and label == HIDDEN_LABEL
        if not path:
            raise table.make_error(row, "the path is empty.")
        matches = _match_cell(
            path.rpartition("#")[0] if boxes and "#" in path and not is_image(path) else path, find_images
        )
        if len(matches) > 1:
            matches = _select_split_match(matches, splits[row], table, row, path)
        if not matches:
            if label or PREDICTION not in table.columns:  # a reviewer may delete an image instead of labelling it
                missing_rows.append(row)
            continue
        image = ImageRecord(
            *matches[0], "" if is_hidden else label, splits[row], groups[row], boxes[row] if boxes else None
        )
        earlier = first_records.setdefault((image.id, image.box), image)
        is_same_label = normalize_name(earlier.label) == normalize_name(image.label)
        if not is_same_label or (earlier.split, earlier.group) != (image.split, image.group):
            raise table.make_error(row, f"{path} is listed twice with different values. Keep one row.")
        images.append(image)
    missing_paths = format_truncated_list(paths[row] for row in missing_rows)
    message = f"no such file: {missing_paths}. Paths are relative to the table's directory."
    return LabelTable(
        name,
        images,
        columns,
        table.make_error(missing_rows[0], message) if missing_rows else None,
        notes,
        list_model_classes(table),
    )


def _select_split_match(
    matches: list[tuple[str, Path]], split: str, table: Table, row: int, path: str
) -> list[tuple[str, Path]]:
    """Select the one of `matches` in `split`. Competition datasets often reuse file names in `train/` and `test/`."""
    splits = detect_directory_splits(get_parent_directory(name) for name, _ in matches)
    split_matches = [match for match in matches if split and splits[get_parent_directory(match[0])] == split]
    if len(split_matches) != 1:
        raise table.make_error(
            row, f"{path} could be {format_truncated_list((name for name, _ in matches), 3)}. Use its full path."
        )
    return split_matches


def _pop_boxes(columns: Columns) -> list[BoundingBox | None] | None:
    """Return each row's box, from a manifest's `box` column (no margin added) or Roboflow-style corner columns."""
    if "box" in columns.unused and any(cells := columns.unused["box"]) and all(map(is_box, filter(None, cells))):
        edges = [[int(edge) for edge in cell.split()] for cell in columns.pop_column("box", "box")]
        return [BoundingBox(box[0], box[1], box[2], box[3], margin=0) if box else None for box in edges]
    if not set(CORNER_COLUMNS) <= columns.unused.keys():
        return None
    names = [*CORNER_COLUMNS, *(("width", "height") if {"width", "height"} <= columns.unused.keys() else ())]
    boxes: list[BoundingBox | None] = []
    for row, corners in enumerate(zip(*(columns.pop_column("box", name) for name in names), strict=True)):
        try:
            left, top, right, bottom, *image_size = numbers = [float(cell.replace(",", ".")) for cell in corners]
            if not all(map(isfinite, numbers)):
                raise ValueError
        except ValueError:
            raise CellError(row, f"{format_truncated_list(names, 6)} must be numbers.") from None
        boxes.append(
            BoundingBox(
                left, top, right, bottom, (image_size[0], image_size[1]) if image_size and min(image_size) > 0 else None
            )
        )
    return boxes
