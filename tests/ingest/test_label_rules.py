import json
from collections import Counter

import pytest

import wastebench
from tests.helpers import write_class_directories, write_file
from wastebench import WastebenchError
from wastebench.cli.main import main
from wastebench.datasets.options import DatasetOptions
from wastebench.ingest.resolver import resolve_dataset
from wastebench.runs.storage import list_stored_runs
from wastebench.selection.dataset_lookup import find_run_dataset, has_dataset_changed, lookup_dataset

LABELS = ["glass", "metal"] * 4


def write_labels(root, labels, header="path,label", row="p/{index}.png,{label}"):
    write_class_directories(root, {"p": len(labels)})
    lines = [header, *(row.format(index=index, label=label) for index, label in enumerate(labels))]
    return write_file(root / "l.csv", "\n".join(lines).encode())


def count_labels(source, **options):
    return Counter(row.label for row in resolve_dataset(source, DatasetOptions(**options)).manifest.rows)


def test_unlabelled_images_are_left_out_and_counted(tmp_path, capsys):
    write_class_directories(tmp_path / "d", {"glass": 4, "metal": 4, "no_label": 4})
    table = write_labels(tmp_path / "t", [*LABELS, "", "N/A", "Unlabeled", "(abstained)"])
    for source in (tmp_path / "d", table):
        assert count_labels(source) == Counter(LABELS)
        assert "left out 4 images with no label" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("second_class", "abstention"), [("metal", "unsure"), ("unsure", "(abstained)"), ("-5", "Unsure")]
)
def test_a_table_from_predict_is_a_dataset(second_class, abstention, tmp_path):
    labels = ["glass", second_class.replace("-", "'-"), abstention] * 4
    table = write_labels(
        tmp_path, labels, f"image,prediction,p_glass,p_{second_class},reason", "p/{index}.png,{label},1,0,"
    )
    assert count_labels(table) == {"glass": 4, second_class: 4}


@pytest.mark.parametrize(
    "url",
    [
        "/data/upload/1/0a1b2c3d-{index}.png",
        "/data/upload/1/{index}.png",
        "/data/local-files/?d=my%20files/p/{index}.png",
    ],
)
def test_a_label_studio_table(url, tmp_path):
    header = "annotation_id,annotator,created_at,id,image,lead_time,sentiment"
    table = write_labels(tmp_path / "d", [*LABELS, ""], header, "{index},1,2026-01-01,{index}," + url + ",0.5,{label}")
    assert count_labels(table) == count_labels(table.parent) == Counter(LABELS)


def test_a_missing_group_is_not_a_group(tmp_path):
    table = write_labels(tmp_path, LABELS, "path,label,video", "p/{index}.png,{label},n/a")
    assert count_labels(table) == Counter(LABELS)


@pytest.mark.parametrize(
    "label", ["metal glass", "glass;metal", "Glass_Metal", '"{""choices"": [""glass"", ""metal""]}"']
)
def test_a_label_made_of_class_names_is_a_multi_label_row(label, tmp_path):
    with pytest.raises(WastebenchError, match=r"(p/8.png|line 10).* has several labels \(glass, metal\)"):
        resolve_dataset(write_labels(tmp_path, [*LABELS, label]))


def test_a_compound_class_name_can_be_declared(tmp_path):
    table = write_labels(tmp_path, ["paper", "bag", "paper bag", "paper cup"] * 4)
    assert len(count_labels(table, mapping="paper bag=paper bag")) == 4


def test_a_small_class_is_left_out_unless_it_is_merged(tmp_path):
    table = write_labels(tmp_path, [*LABELS, "battery", "battery"])
    assert count_labels(table) == Counter(LABELS)
    assert any("battery (2 images)" in warning for warning in resolve_dataset(table).warnings)
    assert count_labels(table, mapping={"Battery": "metal"}) == {"glass": 4, "metal": 6}


@pytest.mark.parametrize(
    ("mapping", "expected"),
    [
        ({"Food Organics": "compost"}, {"compost", "a_b", "a-b"}),
        ({"food-organics": "compost", "food organics": "compost"}, {"compost", "a_b", "a-b"}),
        ({"food organics": "other", "food_organics": "compost"}, {"compost", "a_b", "a-b"}),
        ({"A_B": "glass"}, {"food_organics", "glass", "a-b"}),
    ],
)
def test_a_mapping_names_the_closest_class_with_any_separator(mapping, expected, tmp_path):
    table = write_labels(tmp_path, ["food_organics", "a_b", "a-b"] * 4)
    assert set(count_labels(table, mapping=mapping)) == expected


def test_every_form_of_a_mapping_gives_the_same_options(tmp_path):
    categories = [{"name": "can", "supercategory": "metal"}, {"name": "jar", "supercategory": "glass"}]
    forms = [
        ["jar = glass", "can=metal"],
        write_file(tmp_path / "map.csv", b"From;To\ncan;metal\njar;glass\n"),
        str(write_file(tmp_path / "coco.json", json.dumps({"categories": categories}).encode())),
    ]
    assert {DatasetOptions(mapping=form) for form in forms} == {
        DatasetOptions(mapping={"can": "metal", "jar": "glass"})
    }


@pytest.mark.parametrize(
    ("mapping", "message"),
    [
        (["glas=jar"], "no class 'glas'. Did you mean"),
        (["a=b", "A=c"], "both"),
        (["glass"], "FROM=TO"),
        (["glass="], "1 class"),
    ],
)
def test_an_invalid_mapping(mapping, message, tmp_path):
    with pytest.raises(WastebenchError, match=message):
        count_labels(write_labels(tmp_path, LABELS), mapping=mapping)


def test_a_mapped_registered_dataset_is_another_dataset():
    original = resolve_dataset("demo").manifest
    first, second, third, *others = original.class_names
    assert (
        main(["evaluate", "--model", "random", "--dataset", "demo", "--map", f"{first}={second}", "--map", f"{third}="])
        == 0
    )
    (run,) = list_stored_runs()
    assert (run.fingerprint.dataset, run.record.class_names) == ("demo-mapped", [second, *others])
    assert (run.record.registered_dataset, has_dataset_changed(run)) == (False, False)
    assert not wastebench.list_runs(datasets="demo")
    assert len(wastebench.list_runs(datasets="demo", mapping={first: second, third: None})) == 1
    manifest = lookup_dataset("demo-mapped").manifest
    assert manifest == find_run_dataset(run).manifest
    assert [(row.id, row.split) for row in manifest.rows] == [
        (row.id, row.split) for row in original.rows if row.label != third
    ]
