import numpy as np
import pytest
from PIL import Image

import wastebench
from tests.helpers import encode_image, make_noise_image, run_cli, write_class_directories, write_file
from wastebench import WastebenchError
from wastebench.datasets.imagefolder_export import write_imagefolder
from wastebench.datasets.manifest import Manifest
from wastebench.ingest.resolver import resolve_dataset
from wastebench.metrics.predictions import read_predictions


def write_predictions(file, files, format_path):
    return write_file(
        file, "\n".join(["path,label", *(f"{format_path(path)},{path.parent.name}" for path in files)]).encode()
    )


@pytest.fixture
def exported_demo(tmp_path):
    wastebench.export_dataset("demo", tmp_path / "out")
    return resolve_dataset("demo").manifest


def test_an_export_is_read_back_with_the_same_images_labels_and_splits(tmp_path):
    assert run_cli("datasets", "export", "demo", tmp_path / "out").stdout.endswith("160 train, 40 val, 80 test\n")
    exported, original = (resolve_dataset(name).manifest.rows for name in (tmp_path / "out", "demo"))
    assert {row[1:4] for row in exported} == {row[1:4] for row in original}


def test_exported_paths_identify_images_when_absolute_or_relative(exported_demo, tmp_path):
    files = sorted(tmp_path.glob("out/test/*/*"))[::-1]
    for format_path in (str, lambda file: file.relative_to(tmp_path / "out")):
        parsed = read_predictions(write_predictions(tmp_path / "p.csv", files, format_path), exported_demo)
        assert parsed["test"].classes.tolist() == exported_demo.split_labels["test"]


@pytest.mark.parametrize(
    ("pattern", "format_path", "message"),
    [("out/test/*/*", lambda file: file.name, "could be"), ("out/train/*/0*", str, "training image")],
)
def test_ambiguous_names_and_training_images_are_rejected(pattern, format_path, message, exported_demo, tmp_path):
    with pytest.raises(WastebenchError, match=message):
        read_predictions(write_predictions(tmp_path / "p.csv", tmp_path.glob(pattern), format_path), exported_demo)


def test_a_non_empty_target_is_rejected(exported_demo, tmp_path):
    with pytest.raises(WastebenchError, match="not an empty directory"):
        wastebench.export_dataset("demo", tmp_path / "out")


def test_unsafe_names_and_other_formats_become_plain_files_that_score(tmp_path):
    rows = ["path,label"]
    for index in range(20):
        name = f"{index}/{('same', 'SAME', 'con')[index % 3]}.{('heic', 'jpg')[index % 2]}"
        write_file(tmp_path / "d" / name, encode_image(make_noise_image(index), ("HEIF", "PNG")[index % 2]))
        rows.append(f"{name},{('../up', 'a/b')[index < 10]}")
    table = write_file(tmp_path / "d/l.csv", "\n".join(rows).encode())
    wastebench.export_dataset(table, tmp_path / "out")
    files = list(tmp_path.glob("out/*/*/*"))
    assert {(file.parent.name, file.suffix, Image.open(file).format) for file in files} == {
        (name, ".png", "PNG") for name in ("_._up", "a_b")
    }
    assert len({str(file).casefold() for file in files}) == 20
    manifest = resolve_dataset(table).manifest
    parsed = read_predictions(write_predictions(tmp_path / "p.csv", tmp_path.glob("out/test/*/*"), str), manifest)
    assert parsed["test"].classes.tolist() == manifest.split_labels["test"]


def test_crops_are_written_and_score_by_their_bare_names(tmp_path):
    demo = resolve_dataset("demo")
    row = demo.get_split("test")[0]
    crops = [
        row._replace(id=f"{row.id}#{index}", label=label, box=f"{index} 0 20 30") for index, label in enumerate("ab")
    ]
    write_imagefolder(demo.derive("crops", manifest := Manifest.from_rows(crops)), tmp_path / "out")
    files = sorted(tmp_path.glob("out/test/*/*"))
    assert np.array_equal(Image.open(files[1]), next(iter(demo.get_images([row])))[:30, 1:20])
    parsed = read_predictions(write_predictions(tmp_path / "p.csv", files, lambda file: file.name), manifest)
    assert parsed["test"].classes.tolist() == [0, 1]


def test_an_export_inside_its_source_is_rejected(tmp_path):
    write_class_directories(tmp_path / "d", {"a": 3, "b": 3})
    with pytest.raises(WastebenchError, match="is inside"):
        wastebench.export_dataset(tmp_path / "d", tmp_path / "d/out")
