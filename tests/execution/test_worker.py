import json
import sqlite3

import pytest

from tests.helpers import list_mlflow_runs, run_cli
from wastebench import WastebenchError
from wastebench.execution.worker import Worker
from wastebench.runs.entry import resolve_model_spec
from wastebench.utils.paths import is_disk_full


@pytest.mark.slow
def test_faulty_plugin_fails_only_its_run(mlflow_store, install_plugin):
    install_plugin("faulty_models")
    install_plugin("unimportable_plugin")
    names = (
        "unimportable_plugin",
        "raises",
        "exits",
        "wrongshape",
        "nan",
        "segfault",
        "outofmemory",
        "killed",
        "verbose",
    )
    completed = run_cli("evaluate", *(f"--model={name}" for name in names), "--dataset=demo", "--json")
    assert completed.returncode == 1
    assert [result["model"] for result in json.loads(completed.stdout)] == ["verbose"]
    for cause in (
        "missing_dependency",
        "failed in faulty_models (faulty_models): KeyError: 'oops'",
        "SystemExit",
        "(40, 3)",
        "NaN",
        "SIGSEGV",
        "MemoryError",
        "(SIGKILL), which usually means that memory ran out",
    ):
        assert cause in completed.stderr
    assert "Traceback" not in completed.stderr
    assert sorted(run.info.status for run in list_mlflow_runs()) == ["FAILED"] * 7 + ["FINISHED"]


@pytest.mark.parametrize(("error_code", "expected"), [(sqlite3.SQLITE_FULL, True), (sqlite3.SQLITE_BUSY, False)])
def test_disk_full_error_keeps_its_type_across_processes(error_code, expected, tmp_path):
    def raise_wrapped_error():
        cause = sqlite3.OperationalError()
        cause.sqlite_errorcode = error_code
        raise RuntimeError("saving failed") from cause

    with Worker() as worker, pytest.raises(WastebenchError, match="saving failed") as raised:
        worker.call(resolve_model_spec("random"), tmp_path / "log.txt", raise_wrapped_error)
    assert is_disk_full(raised.value) == expected
