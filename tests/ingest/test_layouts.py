"""Format detection, including property tests over arbitrary directory trees and annotations."""

import json
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.helpers import make_noise_image, write_class_directories, write_file
from tests.helpers.dataset_layouts import (
    CLASSES,
    TEST_HASHES,
    write_layout,
)
from wastebench import WastebenchError
from wastebench.ingest.layouts import list_directory
from wastebench.ingest.resolver import resolve_dataset
from wastebench.utils.files import hash_bytes

AMBIGUOUS_LAYOUTS = {
    "unknown split": ("{s}/{c}/{n}", ("train", "other"), {}, "ambiguous: other as another split"),
    "either level": (
        "{s}/{c}/{n}",
        ("lab", "street"),
        {},
        "classes lab, street, pass --group-by auto. For the classes glass, metal",
    ),
    "dataset among classes": ("{s}/{c}/{n}", (".", "more"), {}, "ambiguous: 'more' as one class"),
    "no classes": ("{s}/{n}", ("train", "test"), {}, "no class directories in them"),
    "other labels": (
        "{c}/{n}",
        "ab",
        {"l.csv": ("id,label", "{n},glass")},
        "directories and l.csv give different labels",
    ),
    "two splits": ("{n}", ("train", "test"), {"l.csv": ("id,label,a,b", "{n},{c},{s},train")}, "columns a and b"),
    "two labels": ("{n}", "ab", {"l.csv": ("id,class,category", "{n},{c},{s}")}, "columns class and category"),
    "several labels": (
        "{n}",
        "ab",
        {"l.csv": ("id,glass,metal", "{n},1,{k}")},
        "line 3: this image has several labels",
    ),
    "ambiguous id": ("p{n}/1", "ab", {"l.csv": ("id,label", "1,{c}")}, "line 2: 1 could be p0/1.png, p1/1.png"),
    "invalid cell": ("{n}", ("train", "?"), {"l.csv": ("id,label,set", "{n},{c},{s}")}, r"line 10: the set is '\?'"),
    "no header": ("{n}", "ab", {"l.csv": ("", "{n},{c}")}, "no class directories, and l.csv has no header row"),
    "no label": ("{n}", "ab", {"metadata.csv": ("file_name,a,b", "{n}.png,x,y")}, "no clear label column; it has a, b"),
}


@pytest.mark.parametrize("case", AMBIGUOUS_LAYOUTS)
def test_rejects_an_ambiguous_layout(case, tmp_path):
    *layout, message = AMBIGUOUS_LAYOUTS[case]
    with pytest.raises(WastebenchError, match=message):
        resolve_dataset(write_layout(tmp_path / "d", *layout))


def write_coco(root, split, numbers, size=(96, 72)):
    scale = size[0] / 96
    document = {
        "categories": [{"id": index, "name": name} for index, name in enumerate(("waste", *CLASSES))],
        "images": [
            {"id": index, "file_name": f"{index}.png", "width": size[0], "height": size[1]} for index in numbers
        ],
        "annotations": [
            {"image_id": index, "category_id": kind, "bbox": [scale * edge for edge in box]}
            for index in numbers
            for kind, box in ((1, (10, 20, 30, 20)), (2, (56, 32, 40, 40)), (2, (5, 5, 1, 1)))
        ],
    }
    write_file(root / f"annotations/instances_{split}2017.json", json.dumps(document).encode())


def write_yolo(root, split, numbers):
    write_file(root / "data.yaml", b"names:\n  0: glass\n  1: metal\n")
    polygon = f"1 {56 / 96} {32 / 72} 1 {32 / 72} 1 1"
    for index in numbers:
        write_file(
            root / f"labels/{split}/{index}.txt", f"0 {25 / 96} {30 / 72} {30 / 96} {20 / 72}\r\n{polygon}\r\n".encode()
        )


def write_corner_csv(root, split, numbers):
    rows = [f"{index}.png,96,72,{box}" for index in numbers for box in ("glass,10,20,40,40", "metal,56,32,96,72")]
    write_file(
        root / f"images/{split}/_annotations.csv",
        "\n".join(["filename,width,height,class,xmin,ymin,xmax,ymax", *rows]).encode(),
    )


@pytest.mark.parametrize(
    "annotate", [write_coco, write_yolo, write_corner_csv, lambda *arguments: write_coco(*arguments, size=(960, 720))]
)
def test_boxes_are_cropped_with_a_margin_and_grouped_by_source_image(annotate, tmp_path):
    root = write_layout(tmp_path / "d", "images/{s}/{n}")
    annotate(root, "train", range(8))
    annotate(root, "test", range(8, 12))
    dataset = resolve_dataset(root)
    rows = dataset.manifest.rows
    assert {(row.label, row.box) for row in rows} == {("glass", "7 18 43 42"), ("metal", "52 28 96 72")}
    assert (len(rows), len({row.group for row in rows})) == (24, 12)
    assert {row.sha256 for row in dataset.get_split("test")} == TEST_HASHES
    first = dataset.get_split("test")[0]
    assert first.id == "images/test/10.png#1"
    assert np.array_equal(next(iter(dataset.get_images([first]))), np.asarray(make_noise_image(10))[18:42, 7:43])


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        ("labels/0.txt", "0 10 20 30 40", "0.txt, line 1: .* in fractions"),
        ("labels/0.txt", "\n2 .5 .5 .1 .1", "line 2: data.yaml has no class 2"),
        ("coco.json", "{", "can't be read as JSON"),
        ("coco.json", '{"images": [], "categories": [], "annotations": [{}]}', "not valid COCO"),
    ],
)
def test_an_invalid_annotation_error_names_the_file(file, text, message, tmp_path):
    write_class_directories(tmp_path / "d", {"images": 1})
    write_file(tmp_path / "d/data.yaml", b"names: [glass, metal]")
    write_file(tmp_path / "d" / file, text.encode())
    with pytest.raises(WastebenchError, match=message):
        resolve_dataset(tmp_path / "d")


DIRECTORY_NAMES = st.sampled_from(
    ["train", "Test", "val2017", "glass", "metal", "images", "data", "video1", "site2", " "]
)


@settings(max_examples=300)
@given(
    st.lists(st.lists(DIRECTORY_NAMES, max_size=4), min_size=1, max_size=6),
    st.sampled_from([None, "auto", "top-folder"]),
)
def test_any_tree_is_rejected_or_read_without_training_on_a_test_directory(directories, group_by):
    files = {"/".join([*names, "1.png"]): Path() for names in directories}
    with suppress(WastebenchError):
        images = list_directory("d", files, group_by).images
        assert sorted(image.id for image in images) == sorted(files)
        for image in images:
            if image.label and {"train", "Test", "val2017"} & set(image.id.split("/")) == {"Test"}:
                assert image.split == "test"


CELLS = st.sampled_from(
    ["", "0", "1", ".5", "-1", "nan", "1e999", "0.png", "test", "glass", "0 0 9 9", '"', "{}", "[]"]
)
HEADINGS = st.sampled_from(["label", "split", "fold", "is_test", "video", "box", "glass", "metal", "type"])


@settings(max_examples=150)
@given(
    st.sampled_from(["l.csv", "metadata.jsonl", "labels/0.txt", "coco.json"]),
    st.lists(HEADINGS, max_size=4),
    st.lists(st.lists(CELLS, max_size=7), max_size=3),
)
def test_any_annotations_are_rejected_or_list_every_image(name, headings, rows):
    objects = [dict(zip(["id", *headings], row, strict=False)) for row in rows]
    boxes = [{"image_id": 0, "category_id": 0, "bbox": row} for row in rows]
    document = {
        "images": [{"id": 0, "file_name": "0.png"}],
        "categories": [{"id": 0, "name": "a"}],
        "annotations": boxes,
    }
    text = {
        "l.csv": "\n".join(map(",".join, [["id", *headings], *(["0", *row] for row in rows)])),
        "metadata.jsonl": "\n".join(map(json.dumps, objects)),
        "labels/0.txt": "\n".join(map(" ".join, rows)),
        "coco.json": json.dumps(document),
    }[name]
    with tempfile.TemporaryDirectory() as directory, suppress(WastebenchError):
        images = list_directory(
            "d", {"images/0.png": Path(), name: write_file(Path(directory, name), text.encode())}, None
        ).images
        assert {image.path for image in images} == {"images/0.png"}


@pytest.mark.slow
def test_layouts_from_public_bug_reports(shared_data, tmp_path):
    if not (script := shared_data.parent / "layouts.py").exists():
        pytest.skip("needs ../shared/layouts.py")
    subprocess.run([sys.executable, script, shared_data / "compostnet/ds_clean_7", tmp_path / "all"], check=True)
    true_labels = {hash_bytes(file.read_bytes()): file.parent.name for file in tmp_path.glob("all/clean/*/*")}
    test_hashes = {hash_bytes(file.read_bytes()) for file in tmp_path.glob("all/coco/test/*.jpg")}
    numbers = {"1": "glass", "2": "metal", "10": "paper"}
    for root in set(tmp_path.glob("all/*")) - {tmp_path / "all/pool"}:
        dataset = resolve_dataset(root)
        rows = dataset.manifest.rows
        assert len({row.group for row in rows}) >= 0.8 * len(rows)
        assert len(rows) == (56 if root.name == "class-absent-from-test" else 60)
        assert all(true_labels.get(row.sha256, "glass") == numbers.get(row.label, row.label) for row in rows)
        if root.name in ("coco", "yolo", "roboflow-csv", "training_set", "split-inside-class"):
            assert {row.sha256 for row in dataset.get_split("test")} == test_hashes
