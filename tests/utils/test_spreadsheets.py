import zipfile

import openpyxl
import pytest

from wastebench import WastebenchError
from wastebench.utils import spreadsheets
from wastebench.utils.tables import read_table

ROWS = [("Survey",), (), ("Path", "Label", "Video"), (1, "glass", "a"), (2.0, "metal ", None), (), (3, None, "b")]


def write_workbook(file, sheets):
    workbook = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(row)
        sheet.merge_cells("C4:C5")
    workbook.save(file)
    return file


def test_a_workbook_with_a_title_notes_and_merged_cells(tmp_path):
    table = read_table(write_workbook(tmp_path / "l.XLSX", {"notes": [("a", "b")], "labels": ROWS}), ["path"])
    assert table.columns == {"path": ["1", "2", "3"], "label": ["glass", "metal", ""], "video": ["a", "a", "b"]}
    assert table.lines == [4, 5, 7]


def test_two_sheets_with_tables_are_ambiguous(tmp_path):
    with pytest.raises(WastebenchError, match="each of the sheets train, test"):
        read_table(write_workbook(tmp_path / "l.xlsx", {"train": ROWS, "test": ROWS}), ["path"])


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda xml: xml + b" " * 20_000_000, "unpacks to more than its limit"),
        (lambda xml: xml.replace(b'<row r="7"', b'<row r="2000000000"'), "limit of 1,000 cells"),
        (lambda xml: b'<!DOCTYPE a [<!ENTITY a "aa">]>' + xml, "EntitiesForbidden"),
        (lambda xml: xml[:-40], "Can't read"),
    ],
)
def test_an_oversized_or_corrupt_workbook_is_rejected(edit, message, tmp_path, monkeypatch):
    monkeypatch.setattr(spreadsheets, "MAX_CELLS", 1000)
    with (
        zipfile.ZipFile(write_workbook(tmp_path / "l.xlsx", {"labels": ROWS})) as source,
        zipfile.ZipFile(tmp_path / "edited.xlsx", "w", zipfile.ZIP_DEFLATED) as target,
    ):
        for name in source.namelist():
            target.writestr(name, edit(source.read(name)) if name.endswith("sheet2.xml") else source.read(name))
    with pytest.raises(WastebenchError, match=message):
        read_table(tmp_path / "edited.xlsx", ["path"])
