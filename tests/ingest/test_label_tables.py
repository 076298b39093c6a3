import pytest

from tests.helpers import write_class_directories, write_file
from tests.helpers.dataset_layouts import assert_labels_and_split, get_splits, write_layout
from wastebench import WastebenchError
from wastebench.ingest.resolver import resolve_dataset

TABLES = {
    "set": ("p/{n}", {"l.csv": ("path,label,set", "p/{n}.png,{c},{s}")}),
    "any name": ("p/{n}", {"l.csv": ("Image Name;Material;Usage", "{n};{c};{s}")}),
    "flag": ("p/{n}", {"l.csv": ("id,file,class,is_test", "7{n},{n}.png,{c},{t}")}),
    "called type": ("p/{n}", {"l.csv": ("id,label,type", "{n}.0,{c},{s}")}),
    "one-hot": ("p/{n}", {"l.csv": ("id,clip,metal,glass,set", "{n},0,{k}.0e+00,{g},{s}")}),
    "in paths": ("{s}/{n}", {"l.csv": ("id,label", "{n},{c}")}),
    "another machine": ("p/{n}", {"l.csv": ("path,label,subset", "C:\\work\\p\\{n}.png,{c},{s}")}),
    "a table a split": ("p/{n}", {"{s}.csv": ("id,label", "{n},{c}")}),
    "roboflow": ("{s}/{n}", {"{s}/_classes.csv": ("filename, glass, metal", "{n}.png, {hot}")}),
    "jsonl": ("{s}/{n}", {"{s}/metadata.jsonl": ("", '{{"file_name": "{n}.png", "label": "{c}"}}')}),
    "overrides directories": (
        "batch{third}/{n}",
        {"metadata.csv": ("file_name,label,split", "batch{third}/{n}.png,{c},{s}")},
    ),
    "with class directories": ("{c}/{n}", {"l.csv": ("file,label,split", "{n}.png,{k},{s}")}),
    "only a split": ("{c}/{n}", {"l.csv": ("file,split", "{c}/{n}.png,{s}")}),
    "lists": ("{c}/{n}", {"lists/{s}.txt": ("", "{n}.png {k}")}),
}


@pytest.mark.parametrize("case", TABLES)
def test_tables(case, tmp_path):
    root = write_layout(tmp_path / "d", TABLES[case][0], tables=TABLES[case][1])
    assert_labels_and_split(resolve_dataset(root))
    if (root / "l.csv").exists() and "{c}" not in TABLES[case][0]:
        assert_labels_and_split(resolve_dataset(root / "l.csv"))


def test_the_summary_names_the_detected_columns(tmp_path, capsys):
    tables = {"l.csv": ("path,label,set,video,weight", "{n}.png,{c},{s},{n},0.5")}
    for _ in range(2):
        resolve_dataset(write_layout(tmp_path / "d", "{n}", tables=tables) / "l.csv")
        summary = capsys.readouterr().err
        for expected in (
            "read as l.csv",
            "glass 6, metal 6",
            "split given by the column 'set'",
            "groups given by the column 'video'",
            "ignored the column weight",
        ):
            assert expected in summary


def test_a_table_may_fix_the_folds(tmp_path):
    root = write_layout(tmp_path / "d", "{n}", tables={"l.csv": ("id,label,fold", "{n},{c},{third}")})
    assert {row.id for row in resolve_dataset(root).get_fold(1).get_split("test")} == {
        f"{index}.png" for index in (1, 4, 7, 10)
    }


def test_a_csv_gives_groups_and_splits(tmp_path):
    files = write_class_directories(tmp_path, {"photos": 40})
    lines = [f"photos\\{file.name};{'AB'[index % 2]};day {index // 4}" for index, file in enumerate(files)]
    dataset = resolve_dataset(
        write_file(tmp_path / "list.csv", "\r\n".join(["Survey 2024", "", "Filename;Class;Group", *lines]).encode())
    )
    split_by_id = get_splits(dataset)
    assert set(split_by_id.values()) == {"train", "val", "test"}
    assert all(split_by_id[f"photos/{index}.png"] == split_by_id[f"photos/{index // 4 * 4}.png"] for index in range(40))
    lines = [f"{file},{'ab'[index % 2]},{'Test' if index < 4 else 'train'}" for index, file in enumerate(files)]
    given = resolve_dataset(write_file(tmp_path / "given.csv", "\n".join(["path,label,split", *lines]).encode()))
    assert [row.id for row in given.get_split("test")] == [str(file) for file in files[:4]]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("p/9.png,a,train", "line 3: no such file: p/9.png"),
        (",a,train", "line 3: the path is empty"),
        ("p/1.png,a,tarin", "line 3: the split is 'tarin'"),
        ("p/0.png,b,train", "line 3: p/0.png is listed twice"),
    ],
)
def test_an_invalid_csv_error_names_the_line(row, message, tmp_path):
    write_class_directories(tmp_path, {"p": 2})
    with pytest.raises(WastebenchError, match=message):
        resolve_dataset(write_file(tmp_path / "list.csv", f"path,label,split\np/0.png,a,train\n{row}\n".encode()))
