"""Reads the cells of `.xlsx` workbooks as text."""

import re
import warnings
import zipfile
from pathlib import Path
from typing import Any

from .console import format_bytes
from .errors import WastebenchError, format_error

MAX_CELLS = 10_000_000  # per sheet, including the empty cells to the left of or above a value
MAX_COMPRESSION_RATIO, MIN_UNPACK_LIMIT = 100, 10_000_000
MERGED_RANGE_PATTERN = re.compile(rb'mergeCell ref="([A-Z]+\d+:[A-Z]+\d+)"')


def read_sheets(file: Path, max_bytes: int) -> dict[str, list[list[str]]]:
    """Return the rows of each visible sheet. `max_bytes` limits the unpacked size. A formula gives its saved value."""
    import openpyxl

    try:
        with file.open("rb") as stream, warnings.catch_warnings(action="ignore"):  # about unsupported formatting
            limit = min(max_bytes, max(MIN_UNPACK_LIMIT, MAX_COMPRESSION_RATIO * file.stat().st_size))
            if sum(member.file_size for member in zipfile.ZipFile(stream).infolist()) > limit:
                raise WastebenchError(
                    f"{file} unpacks to more than its limit of {format_bytes(limit)}. Save it as CSV."
                )
            workbook = openpyxl.load_workbook(stream, read_only=True, data_only=True, keep_links=False)
            sheets = [sheet for sheet in workbook.worksheets if sheet.sheet_state == "visible"]
            return {sheet.title: _read_rows(file, sheet) for sheet in sheets}
    except WastebenchError:
        raise
    except Exception as error:  # openpyxl has no exception type for a corrupt workbook
        cause = format_error(error.__cause__ or error).rstrip(".")
        raise WastebenchError(f"Can't read {file} ({cause}). Save it as CSV, or as .xlsx without a password.") from None


def _read_rows(file: Path, sheet: Any) -> list[list[str]]:
    from openpyxl.utils import range_boundaries

    rows, cell_count = [], 0

    def count_cells(count: int) -> None:
        nonlocal cell_count
        if (cell_count := cell_count + count) > MAX_CELLS:
            raise WastebenchError(f"{file} has more than the limit of {MAX_CELLS:,} cells in a sheet. Save it as CSV.")

    sheet.reset_dimensions()  # some writers declare wrong ones
    for values in sheet.iter_rows(values_only=True):
        count_cells(max(len(values), 5))
        rows.append(["" if value is None else str(value) for value in values])
    # A cell merged over several rows applies to each. openpyxl's read-only mode does not expose the ranges.
    with sheet._get_source() as source:
        for reference in MERGED_RANGE_PATTERN.findall(source.read()):
            column, first_row, _, last_row = range_boundaries(reference.decode())
            merged_rows = rows[first_row - 1 : last_row]
            count_cells(column * len(merged_rows))
            for row in merged_rows:
                row.extend([""] * (column - len(row)))
                row[column - 1] = merged_rows[0][column - 1]
    return rows
