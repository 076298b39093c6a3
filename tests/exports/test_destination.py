"""`export` into a directory that has a previous export or other files."""

import random
import shutil
from pathlib import Path

import onnxruntime
import pytest

import wastebench
from tests.helpers import REPOSITORY_ROOT, write_file
from tests.helpers.bare_environment import run_readme
from tests.helpers.exports import predict_classes, train_model
from wastebench import WastebenchError
from wastebench.cli.main import main
from wastebench.exports.destination import preserve_class_indices
from wastebench.exports.record import ExportRecord

OUT = Path("sorter")


@pytest.fixture(autouse=True)
def centroid_plugin(install_plugin, mlflow_store):
    install_plugin("nearest_centroid")


def read_files(directory):
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in directory.rglob("*")}


def get_output_names():
    return [output.name for output in onnxruntime.InferenceSession(OUT / "model.onnx").get_outputs()]


@pytest.mark.slow
def test_reexport_keeps_accuracy_and_class_indices_until_reset(tmp_path, capsys):
    wastebench.export(train_model(tmp_path / "old", ("lime", "red")), out=OUT, accuracy=0.5)
    run_id = train_model(tmp_path / "new")
    files = sorted(tmp_path.glob("new/*/0.png"))
    expected = predict_classes(run_id, files, accuracy=0.5)
    assert len(set(expected)) == 3
    assert main(["export", run_id, "--out", str(OUT)]) == 0
    assert "classes added: blue (index 2)" in capsys.readouterr().err
    assert (OUT / "labels.txt").read_text().split() == ["lime", "red", "blue"]
    assert get_output_names() == ["probabilities", "distance"]
    assert predict_classes(OUT, files) == run_readme(OUT, files, tmp_path)[0] == expected

    assert main(["export", run_id, "--out", str(OUT), "--reset", "accuracy", "--reset", "class-order"]) == 0
    stderr = capsys.readouterr().err
    assert "outputs: probabilities, distance -> probabilities" in stderr
    assert "blue (index 2 -> 0)" in stderr
    assert get_output_names() == ["probabilities"]
    assert (OUT / "labels.txt").read_text().split() == predict_classes(OUT, files) == ["blue", "lime", "red"]
    with pytest.raises(WastebenchError, match="--reset is accuracy or class-order, not 'classes'"):
        wastebench.export(run_id, out=OUT, reset="classes")


def test_class_indices_are_preserved_wherever_possible():
    rng = random.Random(0)
    for _ in range(200):
        previous_names, class_names = (rng.sample("abcdefgh", rng.randint(1, 8)) for _ in range(2))
        ordered = preserve_class_indices(class_names, previous_names)
        assert sorted(ordered) == sorted(class_names)
        assert all(old == new for old, new in zip(previous_names, ordered, strict=False) if old in class_names)


@pytest.mark.slow
def test_litert_reexport_reports_each_files_own_metrics(tmp_path, capsys):
    shutil.unpack_archive(REPOSITORY_ROOT / "tests/data/export-format-1.tar.xz", tmp_path / "released")
    shutil.move(tmp_path / "released/litert", OUT)
    wastebench.predict(OUT / "model-int8.tflite", tmp_path / "released/images", accuracy=0.5)
    stderr = capsys.readouterr().err
    assert "are unknown" in stderr
    assert "val:" not in stderr

    run_id = train_model(tmp_path / "images", model="lossy")
    ExportRecord.read(OUT).model_copy(update={"class_names": ["lime", "red"]}).write(OUT)
    record = wastebench.export(run_id, out=OUT, accuracy=0.05, overwrite=True)
    assert (record.runtime, record.class_names) == ("litert", ["lime", "red", "blue"])
    assert record.files[0].sure == (1, 1)
    assert record.files[1].accuracy < 0.5
    image = tmp_path / "images/red/0.png"
    for file in record.files:
        # The export's thresholds are the run's, so rounding can move an image of the int8 file across one.
        for accuracy, (coverage, selective_accuracy) in ((None, file.sure), (0.05, (1, file.accuracy))):
            capsys.readouterr()
            wastebench.predict(OUT / file.name, image, accuracy=accuracy)
            (line,) = (line for line in capsys.readouterr().err.splitlines() if line.startswith("  "))
            counts = f"{round(coverage * record.n_checked)} of {record.n_checked}"
            assert line.startswith(
                f"  val: coverage {coverage:.1%} ({counts}), selective accuracy {selective_accuracy:.1%} ("
            )

    wastebench.export(run_id, "onnx", OUT)
    assert [path.name for path in OUT.glob("*.tflite*")] == []


@pytest.mark.slow
def test_export_replaces_only_its_own_unchanged_files(tmp_path):
    run_id = train_model(tmp_path / "images")
    notes, readme = write_file(OUT / "notes.txt", b"user data"), write_file(OUT / "README.md", b"user data")

    def assert_rejected(message, *arguments):
        before = read_files(OUT)
        with pytest.raises(WastebenchError, match=message):
            wastebench.export(run_id, *arguments)
        assert read_files(OUT) == before

    assert_rejected(r"README\.md exists.*--overwrite", None, OUT)
    assert_rejected("is a file", None, notes)
    assert_rejected("Can't write", None, notes / "export")
    readme.unlink()
    wastebench.export(run_id, out=OUT)
    wastebench.export(run_id, out=OUT, accuracy=0.5)
    for name, runtime in [("README.md", None), ("export.json", None), ("model.onnx", "litert")]:
        original = (OUT / name).read_bytes()
        (OUT / name).write_bytes(original + b"edited")
        assert_rejected(f"{name} exists.*--overwrite", runtime, OUT)
        (OUT / name).write_bytes(original)
    readme.write_text("edited")
    assert main(["export", run_id, "--out", str(OUT), "--overwrite"]) == 0
    assert readme.read_text(encoding="utf-8").startswith("# `centroid`")
    assert notes.read_bytes() == b"user data"
    assert get_output_names() == ["probabilities", "distance"]
