"""The check of an exported file through its README's preprocessing."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

import wastebench
from tests.helpers import encode_image, make_noise_image, write_file
from tests.helpers.bare_environment import run_readme
from tests.helpers.exports import predict_classes, train_model
from wastebench import WastebenchError
from wastebench.datasets.dataset import Dataset
from wastebench.datasets.manifest import Manifest, Row
from wastebench.exports import client_code, conversion
from wastebench.exports.clients import classify
from wastebench.exports.writing import ExportOptions, export_run
from wastebench.inference.abstention import OUT_OF_FOLD, SplitPredictions
from wastebench.selection.query import find_run_by_id

OUT = Path("sorter")


@pytest.fixture(autouse=True)
def centroid_plugin(install_plugin, mlflow_store):
    install_plugin("nearest_centroid")


def encode_16_bit(image):
    return encode_image(Image.fromarray(np.uint16(image.convert("L")) * 257))


def encode_float(image):
    return encode_image(image.convert("F"), "TIFF")


@pytest.mark.parametrize(("convert", "suffix"), [(encode_16_bit, "png"), (encode_float, "tif")])
def test_readme_classifies_high_depth_images(convert, suffix, tmp_path):
    run_id = train_model(tmp_path / "images", ("black", "white"), convert=convert, suffix=suffix)
    wastebench.export(run_id, out=OUT)
    assert run_readme(OUT, sorted(tmp_path.glob("images/*/0.*")), tmp_path)[0] == ["black", "white"]


def test_check_rejects_wrong_readme_preprocessing(tmp_path, monkeypatch):
    run_id = train_model(tmp_path / "images", ("black", "white"), convert=encode_16_bit)
    monkeypatch.setattr(classify, "_to_srgb", lambda image: image.convert("RGB"))
    # The patch doesn't reach a worker process.
    monkeypatch.setattr(conversion.SavedModel, "call", lambda saved, _, function, *args: function(saved, *args))
    with pytest.raises(WastebenchError, match=r"matches the run's prediction on [1-7]\d\.\d%"):
        wastebench.export(run_id, out=OUT)
    assert not OUT.exists()


@pytest.mark.parametrize("box", ["", "100 200 1500 1100"])
def test_check_gets_the_same_pixels_as_the_run(box):
    data = encode_image(make_noise_image(0).resize((1600, 1200)), "JPEG")
    row = Row("image.jpg", "hash", "red", "val", "group", box)
    dataset = Dataset("images", "v1", Manifest((row,)), SimpleNamespace(read=lambda _: data))
    preprocess = client_code.bind_preprocessing("litert", [wastebench.ModelInput((32, 32))])
    feed = preprocess(conversion._read_image(dataset, 32, row))
    np.testing.assert_array_equal(feed["image"], dataset.get_images([row]).arrays(32))


@pytest.mark.parametrize("model", ["attributes", "distances"])
def test_plugin_attributes_are_not_mistaken_for_optional_methods(model, tmp_path):
    run_id = train_model(tmp_path / "images", model=model)
    files = sorted(tmp_path.glob("images/*/0.png"))
    assert predict_classes(run_id, files) == ["blue", "lime", "red"]
    assert set(predict_classes(run_id, tmp_path / "images/red", accuracy=0.5)) - {"unsure"} == {"red"}


def test_a_refit_is_checked_on_training_images_and_takes_thresholds_from_out_of_fold_predictions(tmp_path):
    run = find_run_by_id(train_model(tmp_path / "images"))
    confidence = np.linspace(0.4, 1, 400)
    out_of_fold = SplitPredictions(confidence, confidence > 0.6, np.linspace(0, 0.01, 400), np.arange(400))
    options = ExportOptions("onnx", 0.95, out_of_fold, scores_section=["Cross-validated."], checked_set="train")
    record = export_run(run, OUT, options)
    assert record.checked_images == f"{len(run.read_manifest().splits['train'])} training images"
    assert (record.files[0].agreement, record.files[0].counts) == (1, None)
    assert list(record.rule.counts) == [OUT_OF_FOLD]
    assert record.rule.min_confidence == pytest.approx(0.6, abs=0.03)
    assert "## Scores\n\nCross-validated." in (OUT / "README.md").read_text(encoding="utf-8")
    foreign = write_file(tmp_path / "yellow.png", Image.new("RGB", (9, 9), "yellow"))
    predictions = wastebench.predict(OUT, [tmp_path / "images/red/0.png", foreign], accuracy=0.9)
    assert [prediction["reason"] for prediction in predictions] == [None, "out of distribution"]
