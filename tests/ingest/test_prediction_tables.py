from pathlib import Path

import pytest

from tests.helpers import write_class_directories, write_file
from wastebench.ingest.resolver import resolve_as_test_set

# Image 0 is unchanged, 1 is corrected, 2 is an abstention, 3 is a labelled abstention, 4 is blank, and 5 has no row.
CORRECTED = """image,prediction,p_glass,p_metal,reason
inbox/0.png,glass,0.9,0.1,
inbox/1.png,Metal,0.8,0.2,
inbox/2.png,unsure,0.5,0.5,low confidence
inbox/3.png,glass,0.6,0.4,low confidence
inbox/4.png,,0.1,0.9,
inbox/removed.png,,0.1,0.9,
"""
REVIEWED = """image,prediction,{column},p_glass,p_metal
{directory}/0.png,glass,glass,0.9,0.1
{directory}/1.png,glass,metal,0.8,0.2
{directory}/2.png,metal,,0.7,0.3
{directory}/3.png,glass,,0.6,0.4
{directory}/4.png,metal,n/a,0.1,0.9
"""


def read_labels(source):
    dataset = resolve_as_test_set(Path(source))
    return {Path(row.id).stem: row.label.lower() for row in dataset.manifest.rows}, dataset.warnings


@pytest.fixture(autouse=True)
def inbox():
    write_class_directories(Path(), {"inbox": 6})


@pytest.mark.parametrize("location", ["june.csv", "inbox/june.csv", "../downloads/june.csv"])
@pytest.mark.parametrize("has_decimal_commas", [False, True])
def test_unchanged_predictions_are_labels_with_a_warning(location, has_decimal_commas):
    text = CORRECTED.replace(",", ";").replace(";0.", ";0,") if has_decimal_commas else CORRECTED
    labels, (warning,) = read_labels(write_file(Path(location), text.encode()))
    assert labels == {"0": "glass", "1": "metal", "3": "glass"}
    assert "include 1 unchanged prediction." in warning


@pytest.mark.parametrize("column", ["label", "Correct answer"])
def test_a_label_column_excludes_unconfirmed_predictions(column, capsys):
    file = write_file(Path("june.csv"), REVIEWED.format(column=column, directory="inbox").encode())
    assert read_labels(file) == ({"0": "glass", "1": "metal", "2": "metal"}, ())
    assert "left out 1 prediction with an empty" in capsys.readouterr().err


def test_a_reviewed_directory_beside_class_directories_is_not_a_class():
    write_class_directories(Path("photos"), {"glass": 3, "metal": 3}, start=100)
    Path("inbox").rename("photos/june")
    write_file(Path("photos/june/review.csv"), REVIEWED.format(column="label", directory="inbox").encode())
    rows = resolve_as_test_set("./photos").manifest.rows
    new_labels = {row.id: row.label for row in rows if row.id.startswith("june")}
    assert new_labels == {"june/0.png": "glass", "june/1.png": "metal", "june/2.png": "metal"}
    assert len(rows) == 9
