"""Data-quality warnings are stored with a run, and shown wherever its scores are."""

import json
import shutil

import numpy as np
import pytest

import wastebench
from tests.helpers import create_scored_run, list_mlflow_runs, make_noise_image, write_class_directories, write_file
from wastebench.cli.main import main
from wastebench_plugins.baselines import Majority

LEAK = "4 of the 12 given test images (33%) depend on training images"
STALL = "The training loss ended at 0.69"


class Stalling(Majority):
    def fit(self, train, val, run):
        super().fit(train, val, run)
        class_prior = np.unique(train.labels, return_counts=True)[1] / len(train)
        run.log_epoch(1, loss=-class_prior @ np.log(class_prior))


@pytest.fixture
def leaky_directory(mlflow_store, tmp_path):
    """The frames of one video are in both train and test."""
    directory = tmp_path / "leaky"
    write_class_directories(directory, {"train/a": 4, "train/b": 8, "val/a": 2, "val/b": 2, "test/a": 4, "test/b": 4})
    for frame in range(8):
        write_file(
            directory / ("train" if frame < 4 else "test") / f"a/video_1_frame_{frame}.png",
            make_noise_image(1000 + frame),
        )
    return directory


@pytest.mark.slow
def test_warnings_are_stored_and_shown_again(leaky_directory, tmp_path, capfd):
    (result,) = wastebench.evaluate(Stalling, leaky_directory)
    leak, stall = result.warnings
    assert leak.startswith(LEAK)
    assert stall.startswith(STALL)
    assert json.loads((result.predictions.parents[1] / "result.json").read_text())["warnings"] == [leak, stall]
    assert list_mlflow_runs()[0].data.tags["warnings"] == f"{leak}\n{stall}"
    first_output = capfd.readouterr().err

    (reused,) = wastebench.evaluate(Stalling, leaky_directory)
    assert (reused.reused, reused.warnings) == (True, [leak, stall])
    for output in (first_output, capfd.readouterr().err):
        assert (output.count(LEAK), output.count(STALL)) == (1, 1)

    assert main(["runs"]) == 0
    outputs = [capfd.readouterr().out, *(wastebench.report(format=name) for name in ("md", "latex", "html"))]
    for output in outputs:
        assert (output.count("4 of the 12"), output.count(STALL)) == (1, 1)

    write_class_directories(tmp_path / "other", {"a": 2, "b": 2}, start=500)
    (tested,) = wastebench.test(result.run_id, tmp_path / "other")
    assert tested.warnings == [f"training on leaky: {leak}", f"training on leaky: {stall}"]
    shutil.rmtree(leaky_directory)
    assert wastebench.test(result.run_id, tmp_path / "other")[0].warnings == tested.warnings


def test_score_stores_the_warnings_of_a_cached_index(leaky_directory):
    for seed in range(2):
        (warning,) = create_scored_run("tool", leaky_directory, seed).warnings
        assert warning.startswith(LEAK)
    assert create_scored_run("tool", "demo").warnings == []
    assert f"**Warning:** `tool: {warning}`" in wastebench.report(datasets=[leaky_directory])
    assert "Warning" not in wastebench.report(datasets=["demo"])


def test_cross_validation_stores_the_warning_of_each_fold(mlflow_store):
    (result,) = wastebench.evaluate(Stalling, "demo", folds=3)
    assert [warning.partition(" ended")[0] for warning in result.warnings] == [
        f"fold{index}: The training loss" for index in range(3)
    ]
