"""The files and tables that `wastebench predict` writes."""

import csv
import io
from pathlib import Path

import pytest
from PIL import Image

import wastebench
from tests.helpers import (
    write_file,
)
from wastebench.cli.main import main


@pytest.fixture
def stub_predictions(monkeypatch):
    """Makes `predict` yield a prediction of the first class and an abstention, and then raise `error`."""

    def install_stub(class_names, error=None):
        def stream_predictions(**options):
            result = {"unsure": False, "reason": None, "probabilities": dict.fromkeys(class_names, 0.5)}
            yield result | {"image": "1.jpg", "prediction": class_names[0]}
            yield result | {"image": "2.jpg", "prediction": "unsure", "unsure": True, "reason": "low confidence"}
            if error:
                raise error

        monkeypatch.setattr(wastebench, "stream_predictions", stream_predictions)

    return install_stub


def test_predict_writes_its_file_only_after_the_last_image(stub_predictions):
    command = ["predict", "run", "images", "--out", "out.csv"]
    stub_predictions(["a", "b"], wastebench.UnreadableFilesError({"3.jpg": "truncated"}))
    assert main(command) == 1
    expected = {Path("out.csv"): b"image,prediction,p_a,p_b\n1.jpg,a,0.5,0.5\n2.jpg,unsure,0.5,0.5\n"}
    assert {file: file.read_bytes() for file in Path().iterdir() if file.is_file()} == expected
    for error, status in ((KeyboardInterrupt(), 130), (wastebench.WastebenchError("The worker died."), 1)):
        stub_predictions(["c", "d"], error)
        assert main(command) == status
        assert {file: file.read_bytes() for file in Path().iterdir() if file.is_file()} == expected


def test_with_accuracy_the_output_has_a_reason_column(stub_predictions, capsys):
    stub_predictions(["a", "b"])
    assert main(["predict", "run", "images", "--accuracy", "0.9", "--csv"]) == 0
    assert capsys.readouterr().out.splitlines() == [
        "image,prediction,p_a,p_b,reason",
        "1.jpg,a,0.5,0.5,",
        "2.jpg,unsure,0.5,0.5,low confidence",
    ]
    assert main(["predict", "run", "images", "--accuracy", "0.9"]) == 0
    assert capsys.readouterr().out.splitlines()[2].split() == ["unsure", "50.0%", "low", "confidence", "2.jpg"]


def test_predict_overwrites_a_foreign_file_but_never_its_dataset(stub_predictions, capsys):
    stub_predictions(["a", "b"])
    file = write_file(Path("labels.csv"), b"path,label\n")
    command = ["predict", "run", "images", "--out", "labels.csv", "--overwrite"]
    assert main([*command, "--dataset", "labels.csv"]) == 1
    assert "is an input" in capsys.readouterr().err
    assert main(command) == 0
    assert file.read_text().startswith("image,prediction")


@pytest.mark.parametrize(
    ("class_names", "expected"),
    [
        (["glass", "paper"], ["glass", "unsure"]),
        (["unsure", "paper"], ["unsure", "(abstained)"]),
        (["Unsure", "(abstained)"], ["Unsure", "((abstained))"]),
    ],
)
def test_an_abstention_differs_from_every_class_name(class_names, expected, stub_predictions, capsys):
    stub_predictions(class_names)
    assert main(["predict", "run", "images", "--csv"]) == 0
    assert [row["prediction"] for row in csv.DictReader(io.StringIO(capsys.readouterr().out))] == expected
    assert main(["predict", "run", "images"]) == 0
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()[1:]] == expected


def test_class_names_label_a_directory_with_the_least_certain_images_first(install_plugin, data_directory, capsys):
    install_plugin("color_names")
    for name, color in {"a": (250, 0, 0), "b": (135, 0, 120), "may/c": (60, 0, 200)}.items():
        write_file(Path(f"inbox/{name}.png"), Image.new("RGB", (8, 8), color))
    write_file(Path("inbox/may/clip.mov"), b"")
    options = ["--classes", "red, blue", "--least-certain-first", "--out", "out.csv"]
    assert main(["predict", "color-names", "inbox", *options]) == 0
    assert "skipped 1 file that is not an image: 1 .mov" in capsys.readouterr().err
    header, *rows = csv.reader(io.StringIO(Path("out.csv").read_text()))
    assert header == ["image", "prediction", "label", "p_red", "p_blue"]
    assert [(Path(row[0]).stem, *row[1:3]) for row in rows] == [("b", "red", ""), ("c", "blue", ""), ("a", "red", "")]
    assert not list(data_directory.glob("cache/run-*"))
    for model, options, message in [
        ("color-names", {"classes": "red,Red"}, "different names"),
        ("color-names", {"classes": "red,blue", "accuracy": 0.9}, "omit --accuracy"),
        ("color-names", {}, "name its classes"),
        ("majority", {"classes": "red,blue"}, "learns its classes from training images"),
    ]:
        with pytest.raises(wastebench.WastebenchError, match=message):
            wastebench.predict(model, "inbox", **options)
