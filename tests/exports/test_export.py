"""`export`, and `predict` on what it writes."""

import ast
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from PIL import ExifTags, Image

import wastebench
from tests.helpers import REPOSITORY_ROOT, encode_image, make_noise_image, write_class_directories, write_file
from tests.helpers.bare_environment import run_readme
from tests.helpers.color_profiles import make_wide_gamut_profile
from tests.helpers.exports import assert_same_predictions, predict_top_class
from tests.helpers.weights import get_weights_or_skip
from wastebench import WastebenchError
from wastebench.cli.main import main
from wastebench_plugins.backbones.builtin import MOBILENET_V2

TINTS = {"`tin` | can": "red", 'a"); print("b': "lime", "<b>бумага": "blue"}


@pytest.fixture
def image_directory(tmp_path, install_plugin, mlflow_store):
    install_plugin("exporting_models")
    for file in write_class_directories(tmp_path / "images", dict.fromkeys(TINTS, 30)):
        with Image.open(file) as image:
            Image.blend(image, Image.new("RGB", image.size, TINTS[file.parent.name]), 0.4).save(file)
    return tmp_path / "images"


def write_format_variants(image_file, directory):
    """Copies of `image_file` with EXIF rotation, an ICC profile, transparency, one channel and a palette."""
    with Image.open(image_file) as opened:
        image = opened.convert("RGB")
    (tags := Image.Exif())[ExifTags.Base.Orientation] = 6
    rotated = image.resize((2400, 1800)).transpose(Image.Transpose.ROTATE_90)
    (transparent := image.copy()).putalpha(Image.linear_gradient("L").resize(image.size))
    return [
        write_file(directory / "sideways.jpg", encode_image(rotated, "JPEG", exif=tags)),
        write_file(directory / "wide-gamut.jpg", encode_image(image, "JPEG", icc_profile=make_wide_gamut_profile())),
        write_file(directory / "cut-out.png", transparent),
        write_file(directory / "grey.png", image.convert("L")),
        write_file(directory / "palette.gif", encode_image(image, "GIF")),
    ]


@pytest.mark.parametrize(
    ("model", "params"),
    [pytest.param("tiny-mobilenet", {"epochs": 1}, marks=pytest.mark.extended), ("mobilenetv2-lr", {"size": 96})],
)
@pytest.mark.network
@pytest.mark.slow
def test_readme_code_matches_predict_on_real_images(model, params, shared_data, mlflow_store, tmp_path):
    get_weights_or_skip(MOBILENET_V2)
    real_files = sorted((shared_data / "compostnet").rglob("*.jpg"))[::25]
    for index, file in enumerate(real_files):
        write_file(tmp_path / "images" / str(index * 3 // len(real_files)) / f"{index}.jpg", file.read_bytes())
    wastebench.evaluate(model, tmp_path / "images", params=params)
    files = [
        *sorted((shared_data / "compostnet").rglob("*.jpg"))[7::200],
        *write_format_variants(real_files[0], tmp_path),
    ]
    expected = predict_top_class(model, files)
    assert len(set(expected[0])) > 1
    for runtime in ("onnx", "litert"):
        record = wastebench.export(model, runtime, out := tmp_path / runtime)
        assert record.files[0].agreement == 1
        assert_same_predictions(run_readme(out, files, tmp_path), expected)
    assert record.files[1].size_bytes < min(record.files[0].size_bytes / 2.5, 1.08e6 if "tiny" in model else 3e6)
    int8_predictions = run_readme(out, files, tmp_path, ("--model", "model-int8.tflite"))
    assert np.mean(np.equal(int8_predictions[0], expected[0])) > 0.7


@pytest.mark.slow
def test_an_export_is_checked_described_and_needs_no_store(image_directory, data_directory, tmp_path, capsys):
    (result,) = wastebench.evaluate("tint", image_directory, group_by="none")
    files = [
        *sorted(image_directory.rglob("1.png")),
        *write_format_variants(next(image_directory.rglob("2.png")), tmp_path),
    ]
    expected = predict_top_class("tint", files)
    assert main(["export", "tint", "--format", "onnx", "--out", "deep/sorter"]) == 0
    assert capsys.readouterr().out.splitlines()[2].split()[::4] == ["model.onnx", "100.0%"]

    shutil.rmtree(data_directory)
    out = Path("deep/sorter")
    assert (out / "labels.txt").read_text(encoding="utf-8").splitlines() == sorted(TINTS)
    readme = (out / "README.md").read_text(encoding="utf-8")
    assert "| `` `tin` \\| can `` |" in readme
    assert f"| `test` | {result.n_test} | {result.metrics['accuracy']:.1%} |" in readme
    assert str(tmp_path) not in readme + (out / "export.json").read_text(encoding="utf-8")
    ast.parse(readme.split("```python")[1].split("```")[0], feature_version=(3, 10))
    session = onnxruntime.InferenceSession(out / "model.onnx")
    assert [(tensor.type, tensor.shape) for tensor in session.get_inputs()] == [
        ("tensor(uint8)", ["height", "width", 3])
    ]
    assert [tensor.name for tensor in session.get_outputs()] == ["probabilities"]
    assert_same_predictions(run_readme(out, files, tmp_path), expected, 0.002)
    assert_same_predictions(predict_top_class(out, files), expected, 0.002)
    with pytest.raises(wastebench.UnreadableFilesError) as caught:
        wastebench.predict(out, [write_file(tmp_path / "broken.jpg", b"no"), files[0]], accuracy=0.5)
    assert [prediction["run_id"] for prediction in caught.value.results] == [result.run_id]
    assert "uses confidence only" in capsys.readouterr().err


@pytest.mark.slow
def test_an_export_applies_both_abstention_thresholds(image_directory, tmp_path, capsys):
    wastebench.evaluate("tint", image_directory, folds=3, group_by="none")
    files = [
        *sorted(image_directory.rglob("1?.png")),
        write_file(tmp_path / "laser.png", Image.new("RGB", (9, 9), "red")),
    ]
    expected = predict_top_class("tint", files, accuracy=0.7)
    assert expected[0][-1] == "unsure"
    assert expected[1][-1] > max(expected[1][:-1])  # so only the distance threshold rejects it
    assert main(["export", "tint", "--accuracy", "0.7", "--out", "sorter"]) == 0
    stdout = capsys.readouterr().out
    assert "test: coverage" in stdout
    assert " of each model file" in stdout
    assert_same_predictions(run_readme(Path("sorter"), files, tmp_path), expected)
    assert_same_predictions(predict_top_class("sorter", files), expected)


@pytest.mark.slow
def test_concatenated_backbones_keep_their_resizing(image_directory, install_plugin, tmp_path):
    install_plugin("small_backbones")
    wastebench.evaluate("mean-colour+conv-svm", image_directory, group_by="none")
    files = [
        *sorted(image_directory.rglob("1?.png")),
        write_file(tmp_path / "strip.png", make_noise_image(0, (300, 40))),
    ]
    expected = predict_top_class("mean-colour+conv-svm", files, accuracy=0.7)
    for runtime in ("onnx", "litert"):
        record = wastebench.export("mean-colour+conv-svm", runtime, out := tmp_path / runtime, accuracy=0.7)
        assert [model_input.resizing.fit for model_input in record.inputs] == ["squash", "shorter"]
        assert_same_predictions(run_readme(out, files, tmp_path), expected)


@pytest.mark.slow
def test_a_run_without_validation_images_is_checked_on_its_test_set(install_plugin, mlflow_store, tmp_path):
    install_plugin("small_backbones")
    for color in ("red", "blue"):
        for index in range(3):
            tinted = Image.blend(make_noise_image(10 * len(color) + index), Image.new("RGB", (96, 72), color), 0.4)
            write_file(tmp_path / "few/test" / color / f"{index}.png", tinted)
    wastebench.evaluate("mean-colour-zeroshot", tmp_path / "few")
    record = wastebench.export("mean-colour-zeroshot", "litert", "sorter")
    assert record.checked_images == "6 test images"
    assert [(file.precision, file.agreement) for file in record.files] == [("fp32", 1), ("int8 weights", 1)]
    with pytest.raises(WastebenchError, match="no validation images to select a threshold on"):
        wastebench.predict("sorter", tmp_path / "few", accuracy=0.9)


@pytest.mark.slow
def test_a_rejected_export_leaves_no_files(image_directory):
    wastebench.evaluate(["mean", "backwards", "shifted"], image_directory, group_by="none")
    for model, options, cause in [
        ("mean", {}, "mean can't be exported, since it has no `export` method"),
        ("backwards", {}, r"matches the run's prediction on 0\.0% of the \d+ validation images, but 99% is required"),
        ("shifted", {"accuracy": 0.5}, "distances of model.onnx differ from those"),
        ("shifted", {"format": "coreml"}, "--format is onnx or litert"),
    ]:
        with pytest.raises(WastebenchError, match=cause):
            wastebench.export(model, out="new/sorter", **options)
    shutil.rmtree(image_directory)
    with pytest.raises(
        WastebenchError, match=r"checked on the run's validation images, and those of .* are not available"
    ):
        wastebench.export("shifted")
    assert not list(Path().iterdir())


def test_a_format_1_backbone_that_cant_be_rebuilt_is_rejected(tmp_path):
    from wastebench.plugin_api.plugin_manager import get_plugin_manager

    shutil.unpack_archive(REPOSITORY_ROOT / "tests/data/format-1-heads.tar.xz", tmp_path)
    model = get_plugin_manager().find_loader_spec("mobilenetv2-lr").cls.load(tmp_path / "lr")
    images = wastebench.Images(lambda name: (tmp_path / f"images/{name}.png").read_bytes(), "0123")
    with pytest.raises(WastebenchError, match="in a form that can't be exported"):
        model.export(wastebench.ExportRequest("onnx", tmp_path / "model.onnx", "fp32", images))
