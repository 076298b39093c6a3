"""Reads CSV, `.xlsx` and JSON Lines tables. Tolerates any delimiter or letter case, title rows and empty rows."""

import csv
import gzip
import io
import json
import unicodedata
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from .console import format_bytes
from .encodings import detect_encoding
from .errors import WastebenchError, format_truncated_list
from .spreadsheets import read_sheets

MAX_BYTES = 256_000_000
MAX_HEADER_ROW = 50  # rows
MAX_KEYS = 1100
# What spreadsheets, pandas, R and SQL write for a missing value, and what people type.
MISSING_VALUES = frozenset(("", "n/a", "#n/a", "n.a.", "na", "<na>", "nan", "null", "\\n", "-", "--", "–", "—", "?"))


def normalize_name(text: str) -> str:
    """Normalize the Unicode form, whitespace and case of `text`, for comparing names."""
    return unicodedata.normalize("NFKC", " ".join(text.split())).casefold()


def is_missing_value(cell: str) -> bool:
    return normalize_name(cell) in MISSING_VALUES


@dataclass(frozen=True)
class Table:
    file: Path
    lines: list[int]
    columns: dict[str, list[str]]
    headings: dict[str, str]  # each column's name before normalization

    def make_error(self, row: int, cause: str) -> WastebenchError:
        return WastebenchError(f"{self.file}, line {self.lines[row]}: {cause}")


def normalize_column_name(text: str) -> str:
    return normalize_name(text).replace(" ", "_")


def read_table(
    file: Path, required: Sequence[str | Sequence[str]], max_bytes: int = MAX_BYTES, required_description: str = ""
) -> Table:
    """Read a CSV or `.xlsx` file whose header has the `required` columns, each a name or a sequence of aliases.

    Columns are keyed by `normalize_column_name`. `required_description` replaces their names in the error.
    """
    column_aliases = [[names] if isinstance(names, str) else names for names in required]

    def find_table(lines: Iterator[tuple[int, list[str]]]) -> Table | None:
        for _, cells in islice(lines, MAX_HEADER_ROW):
            header = [normalize_column_name(cell) for cell in cells]
            if sum(map(bool, header)) > 1 and all(set(names) & set(header) for names in column_aliases):
                rows = [(line, row) for line, row in lines if "".join(row).strip() and row != cells]
                return _build_table(file, _disambiguate_columns(header, cells), cells, rows)
        return None

    if file.suffix.casefold() == ".xlsx":
        sheets = read_sheets(file, max_bytes)
        tables = {name: table for name, rows in sheets.items() if (table := find_table(enumerate(rows, 1)))}
        if len(tables) > 1:
            raise WastebenchError(
                f"{file} has a table in each of the sheets {format_truncated_list(tables)}. "
                "Combine them, or hide all but one."
            )
        if tables:
            return tables.popitem()[1]
    else:
        text = read_text(file, max_bytes)
        try:
            for delimiter in ",;\t|":
                reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
                if table := find_table((reader.line_num, row) for row in reader):
                    return table
        except csv.Error as error:
            raise WastebenchError(f"{file} is not a CSV file: {error}.") from None
    description = required_description or " and ".join(names[0] for names in column_aliases)
    raise WastebenchError(f"{file} has no header row with the columns {description}. Add one.")


def read_json_lines(file: Path) -> Table:
    """Read one JSON object per line, as a table of strings."""
    objects = {}
    for line_number, line in enumerate(io.StringIO(read_text(file), newline=None), 1):
        if line.strip():
            try:
                objects[line_number] = {normalize_column_name(key): value for key, value in json.loads(line).items()}
            except ValueError, AttributeError, RecursionError:
                raise WastebenchError(f"{file}, line {line_number}: this is not a JSON object.") from None
    names = dict.fromkeys(name for row in objects.values() for name in row)
    if len(names) > MAX_KEYS:
        raise WastebenchError(f"{file} has more than the limit of {MAX_KEYS:,} different keys.")
    columns = {name: [format_cell(row.get(name)) for row in objects.values()] for name in names}
    return Table(file, list(objects), columns, {})


def format_cell(value: object) -> str:
    """Convert a JSON value to a string, joining a list with semicolons."""
    if isinstance(value, list):
        return "; ".join(map(str, value))
    return "" if value is None else str(value).strip()


def _disambiguate_columns(header: list[str], cells: list[str]) -> list[str]:
    """Keep the original spelling of probability columns that differ only in case, such as `p_PET` and `p_pet`."""
    counts = Counter(header)
    return [
        cell.strip() if counts[name] > 1 and name.startswith("p_") else name
        for name, cell in zip(header, cells, strict=True)
    ]


def _build_table(file: Path, header: list[str], cells: list[str], rows: list[tuple[int, list[str]]]) -> Table:
    if duplicates := [name for name, count in Counter(header).items() if name and count > 1]:
        raise WastebenchError(f"{file} has two columns that mean {duplicates[0]!r}. Remove one.")
    if not rows:
        raise WastebenchError(f"{file} has a header and no rows.")
    for line, row in rows:
        if len(row) != len(header):
            if "".join(row[len(header) :]).strip():
                raise WastebenchError(
                    f"{file}, line {line}: {len(row)} cells under {len(header)} column names. "
                    "Put quotes around a value that contains the delimiter."
                )
            row.extend([""] * (len(header) - len(row)))
    columns = {name: [row[index].strip() for _, row in rows] for index, name in enumerate(header) if name}
    return Table(file, [line for line, _ in rows], columns, dict(zip(header, map(str.strip, cells), strict=True)))


def _check_size(file: Path, byte_count: int, max_bytes: int) -> None:
    if byte_count > max_bytes:
        raise WastebenchError(f"{file} has more than the limit of {format_bytes(max_bytes)}.")


def read_text(file: Path, max_bytes: int = MAX_BYTES) -> str:
    try:
        _check_size(file, file.stat().st_size, max_bytes)
        with gzip.open(file) if file.suffix.casefold() == ".gz" else file.open("rb") as stream:
            data = stream.read(max_bytes + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise WastebenchError(f"Can't read {file}: {getattr(error, 'strerror', None) or error}.") from None
    _check_size(file, len(data), max_bytes)
    with suppress(UnicodeError):
        if "\0" not in (text := data.decode(detect_encoding(data, str(file)))):
            return text
    raise WastebenchError(f"{file} is not a text file in a supported encoding. Save it as plain text, in UTF-8.")
