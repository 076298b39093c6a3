import os
import subprocess

import pytest

import wastebench
from tests.helpers import COMMAND, read_event_log, wait_until, write_class_directories, write_file


def test_run_with_a_corrupt_record_is_retrained(mlflow_store):
    (first,) = wastebench.evaluate("random", "demo")
    (first.predictions.parents[1] / "result.json").write_text("")
    (second,) = wastebench.evaluate("random", "demo")
    assert (second.reused, second.metrics) == (False, first.metrics)


@pytest.mark.slow
def test_prune_keeps_a_running_attempt_and_removes_unused_files(
    mlflow_store, install_plugin, event_log, data_directory, tmp_path
):
    install_plugin("staged_model")
    write_class_directories(tmp_path / "d", {"a": 6, "b": 6})
    command = [*COMMAND, "evaluate", "--model=staged", "--dataset", tmp_path / "d"]

    def check_patterns_exist():
        patterns = ("cache/*/*.npz", "runs/*/*/checkpoints/state", "datasets/own/*/manifest.csv", "**/.partial-*")
        return [bool(list(data_directory.glob(pattern))) for pattern in patterns]

    with subprocess.Popen(command, env=os.environ | {"HALT_AT": "training"}, stderr=subprocess.DEVNULL) as process:
        wait_until(lambda: read_event_log("halted"))
        write_file(data_directory / f"datasets/.partial-{process.pid}-sekar-0123456789ab.arrow", b"half")
        wastebench.prune()
        assert check_patterns_exist() == [True] * 4
        process.terminate()
    wastebench.prune(unused_days=1)
    assert check_patterns_exist() == [True, True, True, False]
    wastebench.prune()
    assert check_patterns_exist() == [False, True, True, False]
    wastebench.prune(checkpoints=True)
    assert check_patterns_exist() == [False] * 4
    wastebench.evaluate("random", tmp_path / "d")
    wastebench.prune()
    assert (check_patterns_exist()[2], len(wastebench.list_runs())) == (True, 1)
