import json
import os
import subprocess
import sys

import numpy as np
import pytest

import wastebench
from tests.helpers import (
    COMMAND,
    make_noise_image,
    read_event_log,
    run_cli,
    wait_until,
    write_class_directories,
    write_file,
)
from wastebench.execution.planning import plan_jobs
from wastebench.execution.run_job import cross_validate
from wastebench.ingest.resolver import resolve_dataset


@pytest.mark.slow
def test_interrupted_cross_validation_resumes_at_the_unfinished_fold(mlflow_store, install_plugin, event_log, tmp_path):
    install_plugin("fold_checker")
    write_class_directories(directory := tmp_path / "bins", {"a": 15, "b": 15})
    arguments = ["evaluate", "--model=folded", "--dataset", str(directory), "--folds=3", "--json"]
    with subprocess.Popen([*COMMAND, *arguments], env=os.environ | {"HALT_AT": "second fold"}) as process:
        wait_until(lambda: read_event_log("halted"))
        process.terminate()
    (result,) = json.loads(run_cli(*arguments).stdout)
    assert (result["n_test"], result["dataset"], read_event_log("sizes")) == (30, "bins-folds3", ["20"] * 4)
    assert wastebench.score(result["predictions"], directory, folds=3)[0].metrics == result["metrics"]
    assert wastebench.evaluate("folded", "bins-folds3")[0].reused
    wastebench.evaluate("majority", "bins-folds3")
    for split in ("test", "val"):
        assert wastebench.compare("folded", "majority", datasets=[directory], folds=3, split=split)[0].test_set == split
    assert wastebench.predict("folded", write_file(tmp_path / "new.png", make_noise_image(99)))[0]["prediction"] in "ab"


@pytest.mark.slow
def test_pooled_predictions_are_aligned_with_their_images(mlflow_store):
    (result,) = wastebench.evaluate("colour-rf", "demo", folds=4, params={"trees": 20}, tsne=True)
    assert result.n_test == len(resolve_dataset("demo").manifest.rows)
    assert [result.metrics["accuracy"], result.val_metrics["accuracy"]] == pytest.approx([0.93, 0.93], abs=0.07)
    assert np.sum(result.confusion, axis=1).tolist() == [70] * 4
    assert (result.predictions.parents[1] / "tsne.png").exists()


def test_only_a_fold_with_a_pickle_checkpoint_is_retrained(tmp_path):
    (job,), _ = plan_jobs(["majority"], ["demo-folds3"], ["none"], {}, 1, "test")
    expected = cross_validate(job, tmp_path, lambda: None)
    (tmp_path / "folds/1/trial.npz").rename(tmp_path / "folds/1/trial.pickle")
    fit_calls = []
    trial = cross_validate(job, tmp_path, lambda: fit_calls.append(None))
    assert len(fit_calls) == 1
    np.testing.assert_equal(trial.probabilities, expected.probabilities)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="stubs the Linux CUDA driver")
def test_gpu_is_recorded_only_for_the_run_that_used_it(mlflow_store, install_plugin, tmp_path):
    install_plugin("gpu_model")
    write_file(tmp_path / "bin/nvidia-smi", b"#!/bin/sh\necho Fast 9000\n").chmod(0o755)
    environment = os.environ | {"PATH": f"{tmp_path / 'bin'}:{os.environ['PATH']}", "CUDA_VISIBLE_DEVICES": "0"}
    completed = run_cli(
        "evaluate", "--model=gpu", "--model=mean", "--model=random", "--dataset=demo", "--json", env=environment
    )
    assert ["Fast 9000" in result["hardware"] for result in json.loads(completed.stdout)] == [True, False, False]
    assert completed.stderr.count("(Fast 9000) was not used") == 1
