"""`wastebench ui` as a real MLflow server on loopback."""

import os
import shutil
import signal
import subprocess
from contextlib import suppress

import pytest
import requests

import wastebench
from tests.helpers import COMMAND, create_scored_run, find_free_port, list_mlflow_runs, wait_until
from wastebench import WastebenchError

pytestmark = pytest.mark.slow


def is_reachable(url):
    try:
        return requests.get(url, timeout=5).ok
    except requests.RequestException:
        return False


@pytest.fixture(scope="module")
def server(tmp_path_factory, empty_mlflow_store):
    """Yields the server's URL, process id and database. The outage test kills it, so that test comes last."""
    directory, port = tmp_path_factory.mktemp("server"), find_free_port()
    database, url = shutil.copy(empty_mlflow_store, directory), f"http://127.0.0.1:{port}"
    environment = os.environ | {"WASTEBENCH_HOME": str(directory), "MLFLOW_TRACKING_URI": ""}
    command = [*COMMAND, "ui", "--port", str(port)]
    with subprocess.Popen(command, env=environment, stderr=subprocess.DEVNULL, start_new_session=True) as process:
        try:
            wait_until(lambda: is_reachable(url))
            yield url, process.pid, database
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@pytest.fixture
def url(server, data_directory, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", server[0])
    return server[0]


def test_ui_opens_on_the_runs_with_score_columns_and_no_assistant(url):
    create_scored_run("tool")
    page = requests.get(url, timeout=30).text
    assert '"start": "#/experiments/1/runs' in page
    assert "metrics.`test_f1_macro`" in page
    assert requests.get(f"{url}/ajax-api/3.0/mlflow/assistant/config", timeout=30).status_code == 404


def test_another_data_directory_reuses_a_run_from_the_server(url, data_directory, tmp_path, monkeypatch):
    (first,) = wastebench.evaluate("random", "demo")
    monkeypatch.setenv("WASTEBENCH_HOME", str(tmp_path / "second"))
    (second,) = wastebench.evaluate("random", "demo")
    assert (second.run_id, second.reused) == (first.run_id, True)
    assert second.predictions.read_bytes() == first.predictions.read_bytes()
    assert not (data_directory / "mlflow.db").exists()


def test_outage_loses_no_run_and_reveals_no_password(server, url, install_plugin, monkeypatch):
    install_plugin("server_killer")
    _, pid, database = server
    with pytest.raises(WastebenchError, match=r"can't be reached\. Finished work is kept"):
        wastebench.evaluate("outage", "demo", params={"server_pid": pid})
    monkeypatch.setenv("MLFLOW_TRACKING_URI", url.replace("://", "://me:secret@"))
    with pytest.raises(WastebenchError, match=f"MLflow at {url} failed: it can't be reached"):
        wastebench.evaluate("majority", "demo")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{database}")
    (result,) = wastebench.evaluate("outage", "demo", params={"server_pid": pid})
    assert result.reused
    assert result.run_id in [run.info.run_id for run in list_mlflow_runs()]
