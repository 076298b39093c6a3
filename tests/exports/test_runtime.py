"""`predict` on stored exports."""

import json
import shutil

import pytest

import wastebench
from tests.helpers import REPOSITORY_ROOT
from tests.helpers.exports import assert_same_predictions, predict_top_class
from wastebench import WastebenchError


@pytest.fixture
def stored_exports(tmp_path):
    """A format-1 export for each runtime, with its predictions. Never regenerate it."""
    shutil.unpack_archive(REPOSITORY_ROOT / "tests/data/export-format-1.tar.xz", tmp_path / "exports")
    return tmp_path / "exports"


@pytest.mark.parametrize("name", ["onnx", "litert", "litert/model-int8.tflite"])
def test_a_format_1_export_predicts_as_it_did(name, stored_exports):
    expected = json.loads((stored_exports / "expected.json").read_text())[name]
    assert "unsure" in expected[0]
    assert_same_predictions(
        predict_top_class(stored_exports / name, stored_exports / "images", accuracy=0.8 if name == "onnx" else None),
        expected,
    )


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("export.json", b'{"format": 3}', "newer wastebench"),
        ("export.json", b"[", "is corrupt"),
        ("export.json", None, "Copy the entire directory"),
        ("model.onnx", None, "is missing"),
        ("model.onnx", b"truncated", "Can't open model.onnx"),
        ("evidence.npz", None, "--accuracy needs"),
        ("evidence.npz", b"truncated", "is corrupt"),
    ],
)
def test_a_corrupt_export_names_the_cause(name, content, cause, stored_exports):
    (file := stored_exports / "onnx" / name).unlink()
    if content:
        file.write_bytes(content)
    with pytest.raises(WastebenchError, match=cause):
        wastebench.predict(stored_exports / "onnx", stored_exports / "images", accuracy=0.8)


def test_predict_redacts_a_credential_in_a_released_export(stored_exports, capsys):
    record = json.loads((file := stored_exports / "onnx/export.json").read_bytes())
    file.write_text(json.dumps(record | {"entry": "remote api_key=example-credential"}))
    wastebench.predict(stored_exports / "onnx", stored_exports / "images")
    stderr = capsys.readouterr().err
    assert "remote api_key=" in stderr
    assert "example-credential" not in stderr
