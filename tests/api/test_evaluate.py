import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

import wastebench
from tests.helpers import COMMAND, list_mlflow_runs, make_noise_image, run_cli, write_class_directories, write_file
from wastebench.datasets.demo import create_demo_dataset

DEMO = ("--dataset", "demo", "--json")
GRID = ("evaluate", "--model", "random", "--model", "colour-rf", "--param", "trees=30", "--seeds", 2, *DEMO)


@pytest.fixture(scope="module")
def finished_grid(tmp_path_factory, empty_mlflow_store):
    """Runs GRID once. Returns its data directory, its working directory and its results."""
    source, working_directory = tmp_path_factory.mktemp("grid"), tmp_path_factory.mktemp("cwd")
    shutil.copy(empty_mlflow_store, source)
    environment = os.environ | {"WASTEBENCH_HOME": str(source), "MLFLOW_TRACKING_URI": ""}
    return source, working_directory, json.loads(run_cli(*GRID, env=environment, cwd=working_directory).stdout)


@pytest.fixture
def results(finished_grid, data_directory):
    """The results of GRID, whose runs are copied into this test's data directory."""
    shutil.copytree(finished_grid[0], data_directory)
    return finished_grid[2]


def test_grid_returns_a_result_per_model_and_seed(results):
    assert [(result["model"], result["seed"], result["n_test"]) for result in results] == [
        (model, seed, 80) for model in ("random", "colour-rf") for seed in (0, 1)
    ]
    assert results[0]["metrics"]["accuracy"] < 0.45 < 0.85 < results[2]["metrics"]["accuracy"]


def test_grid_writes_nothing_to_the_working_directory(finished_grid):
    assert not list(finished_grid[1].iterdir())


def test_run_is_logged_to_mlflow(results, data_directory):
    (run,) = [run for run in list_mlflow_runs() if run.info.run_id == results[2]["run_id"]]
    assert run.info.run_name == "colour-rf trees=30 seed 0"
    assert run.data.metrics["test_f1_macro"] == results[2]["metrics"]["f1_macro"]
    assert run.data.metrics.keys() >= {"val_accuracy", "test_cross_entropy", "train_seconds", "test_class_f1/can"}
    assert run.data.params["manifest_digest"] == create_demo_dataset().manifest.digest
    artifacts = {path.name for path in (data_directory / "mlartifacts" / run.info.run_id).rglob("*")}
    assert artifacts >= {"test.csv", "val.csv", "confusion-test.png", "f1-test.png", "mistakes-test.jpg"}


def test_stored_predictions_reproduce_the_metrics(results):
    assert wastebench.score(results[2]["predictions"], "demo")[0].metrics == results[2]["metrics"]


@pytest.mark.slow
def test_tsne_is_added_to_reused_runs(results, data_directory):
    completed = run_cli(*GRID, "--tsne")
    assert "has no method embed" in completed.stderr
    assert [(result["run_id"], result["reused"]) for result in json.loads(completed.stdout)] == [
        (result["run_id"], True) for result in results[2:]
    ]
    assert len(list(data_directory.glob("mlartifacts/*/artifacts/tsne.png"))) == 2


def test_force_retrains_a_reusable_run_with_the_same_predictions(results):
    (reused,) = wastebench.evaluate("colour-rf", "demo", params={"trees": 30})
    (forced,) = wastebench.evaluate("colour-rf", "demo", params={"trees": 30}, force=True)
    assert (reused.run_id, reused.reused) == (results[2]["run_id"], True)
    assert forced.run_id not in [result["run_id"] for result in results]
    assert forced.predictions.read_bytes() == reused.predictions.read_bytes()


def test_model_gets_no_test_labels_and_no_test_images_with_split_val(mlflow_store, tmp_path):
    call_log = tmp_path / "call_log.jsonl"

    class Spy:
        def __init__(self, seed: int): ...

        def fit(self, train, val, run):
            run.log_epoch(1, loss=0.5)

        def predict_proba(self, images):
            with call_log.open("a") as stream:
                print(json.dumps([images.keys, hasattr(images, "labels")]), file=stream)
            return np.tile([0.1, 0.7, 0.1, 0.1], (len(images), 1))

        def save(self, directory):
            (directory / "weights").write_bytes(bytes(1234))

        @classmethod
        def load(cls, directory):
            return cls(0)

    (val_result,) = wastebench.evaluate(Spy, "demo", split="val")
    (test_result,) = wastebench.evaluate(Spy, "demo")
    all_calls = [json.loads(line) for line in call_log.read_text().splitlines()]
    calls = [call for call in all_calls if len(call[0]) > 1]
    assert {key for keys, _ in all_calls if len(keys) == 1 for key in keys} <= set(calls[0][0])  # latency calls
    assert [(len(keys), labelled) for keys, labelled in calls] == [(40, False), (40, False), (80, False)]
    dataset = create_demo_dataset()
    labels_by_key = dict(
        zip(dataset.get_images(dataset.get_split("test")).keys, dataset.manifest.split_labels["test"], strict=True)
    )
    assert np.mean(np.diff([labels_by_key[key] for key in calls[2][0]]) != 0) > 0.5
    assert (val_result.test_set, test_result.model_size_bytes) == ("val", 1234)
    assert [run.data.metrics["epoch/loss"] for run in list_mlflow_runs()] == [0.5, 0.5]
    (prediction,) = wastebench.predict(test_result.run_id, [write_file(tmp_path / "new.png", make_noise_image(0))])
    assert prediction["prediction"] == "box"


@pytest.mark.slow
def test_concurrent_processes_share_an_empty_data_directory():
    commands = [
        [*COMMAND, "evaluate", "--model", name, *DEMO] for name in ("random", "random", "majority", "colour-rf")
    ]
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE) for command in commands]
    ids = [json.loads(process.communicate()[0])[0]["run_id"] for process in processes]
    assert [process.returncode for process in processes] == [0] * 4
    assert sorted(set(ids)) == sorted(run.info.run_id for run in list_mlflow_runs())
    assert len(set(ids)) == 3


def test_custom_dataset_with_special_characters_trains_and_predicts(mlflow_store, tmp_path):
    files = write_class_directories(tmp_path / "o'brien's bins", {"=SUM(1)": 6, "ガラス, 100%": 6})
    (result,) = wastebench.evaluate("colour-rf", tmp_path / "o'brien's bins", augment="flips")
    assert list(result.per_class) == ["=SUM(1)", "ガラス, 100%"]
    predictions = json.loads(run_cli("predict", "colour-rf", *files, "--json").stdout)
    assert (
        np.mean([result["prediction"] == file.parent.name for result, file in zip(predictions, files, strict=True)])
        >= 8 / 12
    )


LIST_FRAMEWORK_IMPORTS = """
import sys
from wastebench.execution.planning import plan_jobs
from wastebench.execution.run_job import execute_job
from wastebench.utils.paths import make_data_directory
(job,), _ = plan_jobs(["mobilenetv2-lr"], ["compostnet"], ["none"], {}, 1, "test", sample=400)
execute_job(job, make_data_directory("second-head"))
print(sorted({"tensorflow", "keras", "openvino"} & sys.modules.keys()))
"""


@pytest.mark.network
@pytest.mark.slow
def test_second_head_imports_no_framework_and_reports_the_uncached_time(mlflow_store, compostnet, data_directory):
    first, _ = wastebench.evaluate("mobilenetv2-svm", "compostnet", sample=400)
    assert first.metrics["accuracy"] > 0.6
    assert subprocess.check_output([sys.executable, "-c", LIST_FRAMEWORK_IMPORTS], text=True) == "[]\n"
    export_seconds = json.loads(next(data_directory.glob("cache/*/record.json")).read_text())["cost"][0]
    assert (
        json.loads((data_directory / "second-head/artifacts/result.json").read_text())["train_seconds"] > export_seconds
    )
    assert (data_directory / "second-head/model/backbone-1/backbone.onnx").stat().st_nlink == 3
    wastebench.prune()
    (prediction,) = wastebench.predict(first.run_id, [write_file(data_directory / "new.png", make_noise_image(0))])
    assert len(prediction["probabilities"]) == 7
