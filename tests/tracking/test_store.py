import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

import wastebench
from tests.helpers import create_scored_run, list_mlflow_runs, run_cli
from wastebench import WastebenchError
from wastebench.runs.storage import list_stored_runs
from wastebench.tracking.tracker import Tracker


def list_finished_ids():
    return sorted(run.info.run_id for run in list_mlflow_runs() if run.info.status == "FINISHED")


def test_deleted_database_or_corrupt_record_hides_no_valid_run(mlflow_store, data_directory, capsys):
    ids = [create_scored_run("tool", seed=seed).run_id for seed in range(3)]
    (data_directory / "mlflow.db").unlink()
    (list_stored_runs()[0].directory / "artifacts/result.json").write_text("")
    assert [run["run_id"] for run in wastebench.list_runs()] == [ids[1], ids[0]]
    assert "result.json is" in capsys.readouterr().err
    assert wastebench.compare(ids[1][:8], ids[0][:8])[0].run_ids == ([ids[1]], [ids[0]])
    assert (wastebench.sync_mlflow(), wastebench.sync_mlflow()) == (2, 0)
    assert list_finished_ids() == sorted(ids[:2])


def test_copied_data_directory_writes_only_to_itself(mlflow_store, data_directory, tmp_path, monkeypatch):
    create_scored_run("tool")
    copy = shutil.copytree(data_directory, tmp_path / "a copy")
    original = sorted(data_directory.rglob("*"))
    monkeypatch.setenv("WASTEBENCH_HOME", str(copy))
    create_scored_run("tool", seed=1)
    client = Tracker().client
    for run in list_mlflow_runs():
        assert run.info.artifact_uri.startswith(copy.as_uri())
        assert "result.json" in [file.path for file in client.list_artifacts(run.info.run_id)]
    assert sorted(data_directory.rglob("*")) == original


def test_creating_the_database_prints_nothing():
    environment = {name: value for name, value in os.environ.items() if name != "MLFLOW_LOGGING_LEVEL"}
    assert (
        run_cli("evaluate", "--model=random", "--dataset=demo", env=environment).stderr
        == "[1/1] random on demo, seed 0\n"
    )


EXIT_DURING_MIGRATION_SCRIPT = """
import os, wastebench, sqlalchemy
@sqlalchemy.event.listens_for(sqlalchemy.Engine, "after_cursor_execute")
def exit_during_migration(connection, cursor, statement, *_):
    if "CREATE TABLE scorers" in statement:
        os._exit(9)
wastebench.sync_mlflow()
"""


def test_kill_during_creation_leaves_no_database(data_directory):
    assert subprocess.run([sys.executable, "-c", EXIT_DURING_MIGRATION_SCRIPT], check=False).returncode == 9
    assert not (data_directory / "mlflow.db").exists()
    assert [create_scored_run("tool").run_id] == list_finished_ids()


def downgrade_schema(file):
    """Reverts MLflow's latest migration."""
    import sqlalchemy
    from alembic import command
    from mlflow.store.db import utils

    with sqlalchemy.create_engine(f"sqlite:///{file}", poolclass=sqlalchemy.NullPool).begin() as connection:
        config = utils._get_alembic_config(f"sqlite:///{file}")
        config.attributes["connection"] = connection
        command.downgrade(config, "-1")


def set_wrong_revision(file):
    with closing(sqlite3.connect(file)) as database, database:
        database.execute("UPDATE alembic_version SET version_num = '451aebb31d03'")


@pytest.mark.parametrize(
    ("damage", "keeps_runs"),
    [(downgrade_schema, True), (set_wrong_revision, False), (lambda file: file.write_bytes(b"garbage" * 1000), False)],
    ids=["older", "half migrated", "garbage"],
)
def test_local_database_is_backed_up_then_upgraded_or_replaced(damage, keeps_runs, mlflow_store, data_directory):
    first = create_scored_run("tool").run_id
    damage(data_directory / "mlflow.db")
    damaged_content = (data_directory / "mlflow.db").read_bytes()
    second = create_scored_run("tool", seed=1).run_id
    assert [file.read_bytes() for file in data_directory.glob("mlflow-backup-*.db")] == [damaged_content]
    assert wastebench.sync_mlflow() == (not keeps_runs)
    assert list_finished_ids() == sorted([first, second])


def test_configured_database_is_never_migrated(empty_mlflow_store, tmp_path, monkeypatch):
    downgrade_schema(file := Path(shutil.copy(empty_mlflow_store, tmp_path / "configured.db")))
    original = file.read_bytes()
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{file}")
    with pytest.raises(WastebenchError, match="mlflow db upgrade"):
        wastebench.evaluate("random", "demo")
    assert file.read_bytes() == original


@pytest.mark.parametrize(
    ("uri", "cause"),
    [
        ("./mlruns", "file store is not supported"),
        ("file:mlruns", "file store is not supported"),
        ("postgresql+pg8000://me:secret@127.0.0.1/runs", "its driver, pg8000, is not installed"),
        ("nonsense://127.0.0.1", "nonsense"),
    ],
)
def test_invalid_tracking_uri_gets_a_one_line_error(uri, cause, monkeypatch, tmp_path):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    with pytest.raises(WastebenchError, match=cause) as raised:
        wastebench.evaluate("random", "demo")
    assert not {"\n", "secret"} & {*str(raised.value), *str(raised.value).split(":")}
    assert not list((tmp_path / "cwd").iterdir())


def test_reusing_a_run_imports_neither_mlflow_nor_scikit_learn(mlflow_store):
    wastebench.evaluate("random", "demo")
    script = "import sys, wastebench; assert wastebench.evaluate('random', 'demo')[0].reused; print(*sys.modules)"
    completed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert {"mlflow", "sklearn"}.isdisjoint(completed.stdout.split())
