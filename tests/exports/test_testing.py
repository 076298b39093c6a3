"""`test` on an export, and with `accuracy`."""

import json
import shutil

import pytest
from PIL import Image

import wastebench
from tests.helpers import REPOSITORY_ROOT, encode_image, make_noise_image, write_file
from tests.helpers.exports import train_model
from wastebench.auditing.training_overlap import IndexedImages
from wastebench.cli.main import main
from wastebench.datasets.image_index import SourceFields
from wastebench.datasets.manifest import Row
from wastebench.exports.training_digests import TrainingDigests

COLORS = ("blue", "lime", "red")


def write_new_images(directory, training_directory):
    """Per class, 4 new images; also a foreign image, a copy of a training image and a resized copy."""
    for class_index, color in enumerate(COLORS):
        for index in range(4):
            image = make_noise_image(5000 + 10 * class_index + index)
            write_file(
                directory / color / f"new{index}.png", Image.blend(image, Image.new("RGB", image.size, color), 0.6)
            )
    write_file(directory / "red/foreign.png", Image.new("RGB", (32, 32), "red"))
    write_file(directory / "red/copy.png", (training_directory / "red/0.png").read_bytes())
    with Image.open(training_directory / "lime/0.png") as image:
        write_file(directory / "lime/resized.jpg", encode_image(image.resize((192, 144)), "JPEG", quality=90))
    return directory


@pytest.mark.slow
def test_an_export_scores_as_its_run_does(install_plugin, mlflow_store, tmp_path, capsys):
    install_plugin("nearest_centroid")
    run_id = train_model(tmp_path / "images", model="convolutional")
    new_images = write_new_images(tmp_path / "new", tmp_path / "images")
    record = wastebench.export(run_id, out="sorter", accuracy=0.5)
    assert [file.precision for file in record.files] == ["fp32", "int8"]
    assert record.files[1].size_bytes < record.files[0].size_bytes / 2
    (expected,) = wastebench.test(run_id, new_images, accuracy=0.5, group_by="none")
    predictions = wastebench.predict("sorter", sorted(new_images.glob("*/[nf]*.png")))
    assert expected.n_test == len(predictions) == 13
    assert expected.abstention.accepted_count == sum(not prediction["unsure"] for prediction in predictions)
    assert expected.abstention.out_of_distribution_count >= 1

    (result,) = wastebench.test(record, new_images, group_by="none")
    assert (result.confusion, result.abstention) == (expected.confusion, expected.abstention)
    assert "hashes" not in capsys.readouterr().err

    record.model_copy(update={"run_id": "0" * 32}).write(record.directory)  # as on another machine
    assert main(["test", "sorter/model-int8.onnx", "--dataset", str(new_images), "--group-by", "none", "--json"]) == 0
    stdout, stderr = capsys.readouterr()
    (result,) = json.loads(stdout)
    assert "by the hashes in training-hashes.npz" in stderr
    assert (result["n_test"], result["confusion"]) == (13, expected.confusion)
    assert result["entry"] == "export file=model-int8.onnx run=00000000"
    assert result["model_size_bytes"] == record.files[1].size_bytes


@pytest.mark.slow
def test_a_format_1_export_is_scored_with_a_warning_about_overlap(mlflow_store, tmp_path):
    shutil.unpack_archive(REPOSITORY_ROOT / "tests/data/export-format-1.tar.xz", tmp_path)
    class_names = (tmp_path / "litert/labels.txt").read_text(encoding="utf-8").splitlines()
    for index in range(6):
        write_file(tmp_path / "new" / class_names[index % 2] / f"{index}.png", make_noise_image(index))
    (result,) = wastebench.test(tmp_path / "litert/model-int8.tflite", tmp_path / "new", group_by="none")
    predictions = wastebench.predict(tmp_path / "litert/model-int8.tflite", tmp_path / "new")
    assert result.abstention.accepted_count == sum(not prediction["unsure"] for prediction in predictions)
    assert any("no training images were excluded" in warning for warning in result.warnings)


@pytest.mark.parametrize(
    ("source", "use_groups", "expected"),
    [("same", True, {"vid_1", "7"}), ("other", True, {"vid_1"}), ("same", False, set())],
)
def test_digests_match_given_groups(source, use_groups, expected):
    def index_images(prefix, groups):
        rows = [Row(f"{prefix}{group}", f"{prefix}{group}", "a", "train", "") for group in groups]
        fields = {row.id: SourceFields(group=group) for row, group in zip(rows, groups, strict=True)}
        return IndexedImages(rows, {}, fields, is_custom=True)

    digests = TrainingDigests.compute([(index_images("old/", ["vid_1", "7"]), "same")])
    overlaps = digests.find_overlaps(index_images("new/", ["vid_1", "vid_2", "7"]), source, use_groups)
    assert {name.removeprefix("new/") for name in overlaps} == expected
