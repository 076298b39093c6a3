"""What users stored must open in every later release. Never regenerate these files: add more for a new format.

data/format-1-home.tar.xz is a data directory that version 0.1.0 wrote, without images, with that version's outputs.
data/format-2-home.tar.xz is one that commit fb88395 wrote, without figures, caches and images, with that commit's
outputs in expected.json. Its compostnet is synthetic, and has the manifest synthetic-manifest.csv.
"""

import csv
import gzip
import json
import random
import shutil
import sys

import joblib
import numpy as np
import pytest

import wastebench
from tests.helpers import REPOSITORY_ROOT, list_mlflow_runs, write_file
from wastebench.datasets.demo import create_demo_dataset, draw_demo_image
from wastebench.inference.unpickling import resolve_stored_names
from wastebench.leaderboard.submission import Submission
from wastebench.runs.record import RunRecord
from wastebench.runs.result import build_results
from wastebench.runs.storage import StoredRun
from wastebench.selection.query import find_run_by_id
from wastebench.utils.files import hash_bytes
from wastebench_plugins.baselines import ColourForest

RUN = REPOSITORY_ROOT / "tests/data/format-1"


def test_a_format_1_run_opens_and_its_model_predicts_as_it_did():
    (result,) = build_results(StoredRun(RUN, RunRecord.read(RUN)))
    assert (result.entry, result.test_set, result.n_test) == ("colour-rf trees=3", "val", 40)
    rows = list(csv.reader(result.predictions.read_text().splitlines()))[1:]
    dataset = create_demo_dataset()
    probabilities = ColourForest.load(RUN / "model").predict_proba(dataset.get_images(dataset.get_split("val")))
    assert probabilities.ravel() == pytest.approx([float(cell) for row in rows for cell in row[2:]], abs=1e-5)


@pytest.fixture
def expected(data_directory):
    shutil.unpack_archive(REPOSITORY_ROOT / "tests/data/format-1-home.tar.xz", data_directory)
    return json.loads((data_directory / "expected.json").read_text())


def test_a_format_1_home_lists_compares_and_submits_as_before(expected, data_directory, checkout, capsys):
    assert sorted(run["run_id"] for run in wastebench.list_runs()) == expected["run_ids"]
    (compared,) = wastebench.compare("Notebook", "colour-rf")
    for name, difference in compared.metrics.items():
        assert [difference.first, difference.second, *difference.interval] == pytest.approx(expected["compared"][name])
    directory = wastebench.submit("majority", repo=checkout, author="A")
    expected_submission = Submission.model_validate(expected["submission"] | {"format": 3})
    expected_submission.datasets["compostnet"].settings = {}
    assert Submission.model_validate_json((directory / "submission.json").read_text()) == expected_submission
    assert "earlier wastebench" in capsys.readouterr().err

    (data_directory / "mlflow.db").unlink()
    shutil.rmtree(data_directory / "mlartifacts")
    assert wastebench.sync_mlflow() == 8
    assert sorted(run.info.run_id for run in list_mlflow_runs()) == expected["run_ids"]


class Notebook:
    """The part of the stored class that loads and predicts."""

    @classmethod
    def load(cls, directory):
        model = cls()
        model.centres = np.load(directory / "centres.npy")
        return model

    def predict_proba(self, images):
        similarity = 1 / (1 + ((images.arrays(8).mean(axis=(1, 2))[:, None] - self.centres) ** 2).sum(axis=2))
        return similarity / similarity.sum(axis=1, keepdims=True)


@pytest.mark.parametrize("model", ["colour-rf", "ColourForest", "Notebook"])
def test_a_format_1_home_predicts_as_before(model, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(sys.modules["__main__"], "Notebook", Notebook, raising=False)
    expected_prediction = expected["predicted"][model]
    (prediction,) = wastebench.predict(
        expected_prediction["run_id"], [write_file(tmp_path / "can.png", draw_demo_image("can", random.Random(0)))]
    )
    assert prediction["probabilities"] == pytest.approx(expected_prediction["probabilities"], abs=1e-5)
    assert prediction["run_id"] == expected_prediction["run_id"]


def test_another_pythons_bytecode_is_never_run(expected, tmp_path):
    image_file = write_file(tmp_path / "can.png", draw_demo_image("can", random.Random(0)))
    with pytest.raises(wastebench.WastebenchError, match=r"stored by Python 3\.11\.7.*Define Notebook again"):
        wastebench.predict(expected["predicted"]["Notebook"]["run_id"], [image_file])


def test_a_format_1_saved_model_exports(expected, install_plugin, tmp_path):
    """Format 1 had no `export` method, so the class comes from a plugin that registers the stored name."""
    install_plugin("format_1_notebook")
    expected_prediction = expected["predicted"]["Notebook"]
    # The fixture has no images. Today's PNG encoder gives the same pixels other hashes, so the run's are used.
    demo = create_demo_dataset()
    contents = {row.id: demo.store.read(row.sha256) for row in demo.manifest.rows}
    stored_rows = find_run_by_id(expected_prediction["run_id"]).read_manifest().rows
    demo.store.write((row.sha256, contents[row.id]) for row in stored_rows)
    wastebench.export(expected_prediction["run_id"], out=tmp_path / "export")
    image_file = write_file(tmp_path / "can.png", draw_demo_image("can", random.Random(0)))
    (prediction,) = wastebench.predict(tmp_path / "export", [image_file])
    assert prediction["probabilities"] == pytest.approx(expected_prediction["probabilities"], abs=0.01)


needs_python_3_14 = pytest.mark.skipif(sys.version_info[:2] != (3, 14), reason="the pickles hold Python 3.14 bytecode")


@pytest.fixture
def format_2_expected(data_directory, install_plugin):
    install_plugin("object_pickler")
    shutil.unpack_archive(REPOSITORY_ROOT / "tests/data/format-2-home.tar.xz", data_directory)
    return json.loads((data_directory / "expected.json").read_text())


def test_a_format_2_home_lists_compares_and_reports_as_before(format_2_expected, data_directory):
    runs = wastebench.list_runs()
    listed = {run["run_id"]: {key: run[key] for key in ("entry", "dataset", "seed", "metrics")} for run in runs}
    assert listed == format_2_expected["runs"]
    assert [run["warnings"] for run in runs] == [[]] * 9
    (compared,) = wastebench.compare("NotebookSklearn", "majority")
    for name, expected_values in format_2_expected["compared"].items():
        difference = compared.metrics[name]
        assert [difference.first, difference.second, difference.p] == pytest.approx(expected_values)
    report = wastebench.report(leaderboard=False)
    assert [run["entry"] for run in runs if f"`{run['entry']}" not in report] == []

    (data_directory / "mlflow.db").unlink()
    shutil.rmtree(data_directory / "mlartifacts")
    assert wastebench.sync_mlflow() == 9
    metrics = {run.info.run_id: run.data.metrics for run in list_mlflow_runs()}
    assert metrics.keys() == listed.keys()
    assert metrics[format_2_expected["predicted"]["object-pickler"]["run_id"]]["epoch/loss"] == 0.25


def test_a_format_2_home_submits_as_before(format_2_expected, data_directory, checkout):
    shutil.copy(data_directory / "synthetic-manifest.csv", checkout / "datasets/compostnet/manifest.csv")
    (checkout / "datasets/compostnet/descriptions.csv").unlink()
    directory = wastebench.submit("colour-rf", params={"trees": 3}, repo=checkout, author="A")
    digests = {
        file.relative_to(directory).as_posix(): hash_bytes(gzip.decompress(file.read_bytes()))
        for file in directory.rglob("*.csv.gz")
    }
    assert digests == format_2_expected["submitted_files"] != {}
    submission = Submission.model_validate_json((directory / "submission.json").read_text())
    assert submission == Submission.model_validate(format_2_expected["submission"] | {"format": 3})


@pytest.mark.parametrize(
    "model",
    [
        "colour-rf",
        "object-pickler",
        pytest.param("NotebookSklearn", marks=needs_python_3_14),
        pytest.param("NotebookKeras", marks=needs_python_3_14),
    ],
)
def test_a_format_2_home_predicts_as_before(model, format_2_expected, data_directory):
    expected_prediction = format_2_expected["predicted"][model]
    (prediction,) = wastebench.predict(expected_prediction["run_id"], [data_directory / "can.png"])
    assert prediction["probabilities"] == pytest.approx(expected_prediction["probabilities"], abs=1e-5)


def test_a_format_2_saved_model_exports(format_2_expected, data_directory, tmp_path):
    expected_prediction = format_2_expected["predicted"]["object-pickler"]
    wastebench.export(expected_prediction["run_id"], out=tmp_path / "export")
    (prediction,) = wastebench.predict(tmp_path / "export", [data_directory / "can.png"])
    assert prediction["probabilities"] == pytest.approx(expected_prediction["probabilities"], abs=0.01)


@needs_python_3_14
def test_every_pickle_in_a_format_2_home_loads(format_2_expected, data_directory):
    files = [*data_directory.glob("runs/**/*.pickle"), *data_directory.glob("runs/**/*.joblib")]
    with resolve_stored_names():
        objects = {file.name: joblib.load(file) for file in files}
    assert objects.keys() == {"class.pickle", "images.pickle", "model.joblib", "model.pickle", "trial.pickle"}
    images_class, train, val, run = objects["images.pickle"]
    assert images_class is wastebench.Images
    assert (type(train), type(val)) == (wastebench.TrainingImages, wastebench.LabelledImages)
    assert {type(value).__name__ for value in objects["model.pickle"].public_objects} <= set(wastebench.__all__)

    # The fixture has no images, so the unpickled store is pointed to a new file.
    content = (data_directory / "can.png").read_bytes()
    (store := val._pixels.read.__self__).__init__(data_directory / "images.arrow")
    store.write([(val._items[0].content, content)])
    expected_pixels = wastebench.Images(lambda _: content, ["can"]).arrays(7)
    for cache in (run.cache, objects["model.pickle"].cache):
        np.testing.assert_array_equal(cache.rows(["pixels"], val, lambda batch: batch.arrays(7)), expected_pixels)
