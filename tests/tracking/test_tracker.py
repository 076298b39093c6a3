from functools import partialmethod

import wastebench
from tests.helpers import create_scored_run, list_mlflow_runs, write_class_directories
from wastebench.runs.storage import list_stored_runs
from wastebench.tracking.tracker import Tracker, get_experiment_name


def test_databricks_experiment_name_is_a_workspace_path(mlflow_store, monkeypatch):
    create_scored_run("tool")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "databricks")
    assert get_experiment_name(list_stored_runs()[0].fingerprint) == "/Shared/wastebench-demo-synthetic-v1"


def test_sync_reads_every_page_of_experiments(mlflow_store, tmp_path, monkeypatch):
    from mlflow import MlflowClient

    write_class_directories(tmp_path / "d", {"a": 4, "b": 4})
    for dataset in ("demo", tmp_path / "d"):
        create_scored_run("tool", dataset)
    monkeypatch.setattr(
        MlflowClient, "search_experiments", partialmethod(MlflowClient.search_experiments, max_results=1)
    )
    assert wastebench.sync_mlflow() == 0


def test_deleted_experiment_is_recreated_without_retraining(mlflow_store):
    (first,) = wastebench.evaluate("majority", "demo")
    Tracker().client.delete_experiment(list_mlflow_runs()[0].info.experiment_id)
    (second,) = wastebench.evaluate("majority", "demo")
    assert [run.info.run_id for run in list_mlflow_runs()] == [second.run_id] != [first.run_id]
    assert second.predictions == first.predictions
