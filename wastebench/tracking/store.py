"""Selects, creates and upgrades the MLflow store, and translates its errors.

All use of MLflow's private modules is here. Each use, and each SQL statement, says why the public client won't do.
"""

import os
import re
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from ..runs.storage import import_mlflow_run_ids
from ..utils.console import print_notice
from ..utils.errors import WastebenchError, format_error
from ..utils.files import remove_path, replacing
from ..utils.paths import get_data_directory, is_disk_full, make_data_directory

BUSY_TIMEOUT_SECONDS = 60
DATABASE_SCHEMES = ("sqlite", "postgresql", "mysql", "mssql")
MLFLOW_DEFAULTS = {
    "MLFLOW_LOGGING_LEVEL": "CRITICAL",  # MLflow logs a traceback for errors that it also raises
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2",  # the default retries for minutes
}


class TrackingError(WastebenchError):
    """The MLflow store is unusable or unreachable."""


def is_fatal_error(error: WastebenchError) -> bool:
    """Whether every other run of the command would fail too."""
    return isinstance(error, TrackingError) or is_disk_full(error)


def get_database_file() -> Path:
    return make_data_directory() / "mlflow.db"


def get_artifacts_uri() -> str:
    return make_data_directory("mlartifacts").as_uri()


def get_configured_uri() -> str | None:
    return os.environ.get("MLFLOW_TRACKING_URI") or None


def get_tracking_uri() -> str:
    from sqlalchemy import URL

    return get_configured_uri() or URL.create("sqlite", database=get_database_file().as_posix()).render_as_string()


def is_server(uri: str) -> bool:
    return uri.startswith(("http://", "https://", "databricks"))


def strip_userinfo(text: str) -> str:
    """Removes the user name and password from every URL in `text`."""
    return re.sub(r"://[^/\s]*@", "://", text)


@contextmanager
def translate_mlflow_errors() -> Iterator[None]:
    """Raises errors from MLflow and its database as a one-line `TrackingError`."""
    for name, value in MLFLOW_DEFAULTS.items():  # before MLflow's first import
        os.environ.setdefault(name, value)
    from mlflow.exceptions import MlflowException
    from requests import exceptions as http_errors
    from sqlalchemy.exc import SQLAlchemyError

    try:
        yield
    except (MlflowException, SQLAlchemyError, sqlite3.Error) as error:
        connection_errors = (http_errors.ConnectionError, http_errors.RetryError, http_errors.Timeout)
        cause = "it can't be reached" if isinstance(error.__context__, connection_errors) else format_error(error)
        message = f"MLflow at {get_tracking_uri()} failed: {cause}. Finished work is kept; run the command again."
        raise TrackingError(strip_userinfo(message)) from error


def create_client() -> Any:
    """Returns an `MlflowClient` for the configured store, or else for the local database."""
    from mlflow import MlflowClient

    if uri := get_configured_uri():
        _check_configured_uri(uri)
        return MlflowClient(uri)
    _prepare_database()
    client = MlflowClient(get_tracking_uri())
    # Private API: MLflow caches one connection pool per URI, which may point to a file that has since been replaced.
    client._tracking_client.store.engine.dispose()
    return client


def _connect_database() -> closing[sqlite3.Connection]:
    return closing(sqlite3.connect(get_database_file(), timeout=BUSY_TIMEOUT_SECONDS))


def _prepare_database() -> None:
    """Creates the local database, or backs it up and then upgrades or replaces it. Updates its artifact paths."""
    file = get_database_file()
    if not file.exists():
        _write_database(None)
    elif _read_local_revision() != _get_supported_revision():
        import_mlflow_run_ids()
        backup = get_data_directory() / f"mlflow-backup-{time.strftime('%Y%m%d-%H%M%S')}.db"
        with replacing(backup) as partial:
            partial.write_bytes(file.read_bytes())
        try:
            _write_database(backup)
            print_notice(f"Upgraded {file} for the installed MLflow version. Its backup is {backup.name}.")
        except Exception as error:
            if is_disk_full(error):
                raise
            _write_database(None)
            print_notice(
                f"{file} was unusable, and was renamed to {backup.name}. `wastebench runs --sync` logs your runs again."
            )
    _relocate_artifacts()


def _get_supported_revision() -> str:
    """Private API: the public client has no schema check, and migrates an older database in place, with no backup."""
    from mlflow.store.db.utils import _get_latest_schema_revision

    return _get_latest_schema_revision()


def _read_local_revision() -> str | None:
    """Returns the local database's schema revision, or None if it has none or is corrupt."""
    try:
        with _connect_database() as database:
            return next(database.execute("SELECT version_num FROM alembic_version"), [None])[0]
    except sqlite3.DatabaseError as error:
        if error.sqlite_errorcode in (sqlite3.SQLITE_ERROR, sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
            return None
        raise


def _write_database(source_file: Path | None) -> None:
    """Atomically replaces the local database with a migrated copy of `source_file`, or with an empty one.

    Private API: the public client migrates on disk, where a kill corrupts the schema and each step waits for an fsync.
    """
    import sqlalchemy
    from mlflow.store.db import utils

    file = get_database_file()
    with closing(sqlite3.connect(":memory:")) as memory:
        engine = sqlalchemy.create_engine("sqlite://", creator=lambda: memory, poolclass=sqlalchemy.StaticPool)
        if source_file:
            with closing(sqlite3.connect(source_file)) as source:
                source.backup(memory)
        utils._initialize_tables(engine)
        for journal_file in (file.with_name(f"{file.name}-{suffix}") for suffix in ("journal", "wal", "shm")):
            remove_path(journal_file)
        with replacing(file) as partial:
            partial.write_bytes(memory.serialize())


def _relocate_artifacts() -> None:
    """Follows a moved data directory. SQL: MLflow stores absolute artifact URIs, and its client can't change them."""
    new_uri = get_artifacts_uri()
    with _connect_database() as database, database:
        query = "SELECT DISTINCT artifact_location FROM experiments WHERE artifact_location LIKE '%/mlartifacts'"
        for old_uri in {location for (location,) in database.execute(query)} - {new_uri}:
            database.execute(
                "UPDATE experiments SET artifact_location = ? WHERE artifact_location = ?", [new_uri, old_uri]
            )
            database.execute(
                "UPDATE runs SET artifact_uri = :new_uri || substr(artifact_uri, length(:old_uri) + 1) "
                "WHERE substr(artifact_uri, 1, length(:old_uri) + 1) = :old_uri || '/'",
                {"new_uri": new_uri, "old_uri": old_uri},
            )


def is_logged_as_finished(run_id: str) -> bool:
    """Whether the local database has `run_id` as finished, with its artifacts in this data directory.

    SQL: importing MLflow would take most of the time of a command that reuses a run.
    """
    if not get_database_file().exists():
        return False
    query = "SELECT artifact_uri FROM runs WHERE run_uuid = ? AND status = 'FINISHED' AND lifecycle_stage = 'active'"
    try:
        with _connect_database() as database:
            return any(uri.startswith(f"{get_artifacts_uri()}/") for (uri,) in database.execute(query, [run_id]))
    except sqlite3.DatabaseError:
        return False


def rename_new_run(generated_id: str, stable_id: str) -> None:
    """Keeps a run's id when the database is rebuilt. SQL: the client's `create_run` always generates a random id."""
    with _connect_database() as database, database:
        ids = {"generated_id": generated_id, "stable_id": stable_id}
        database.execute("UPDATE tags SET run_uuid = :stable_id WHERE run_uuid = :generated_id", ids)
        database.execute(
            "UPDATE runs SET run_uuid = :stable_id, artifact_uri = replace(artifact_uri, :generated_id, :stable_id) "
            "WHERE run_uuid = :generated_id",
            ids,
        )


def _check_database(uri: str) -> None:
    """Rejects another schema revision, which the client would migrate. It would also retry a connection for minutes."""
    import sqlalchemy
    from alembic.migration import MigrationContext

    try:
        engine = sqlalchemy.create_engine(uri)
    except ImportError as error:
        raise WastebenchError(
            f"its driver, {error.name}, is not installed. Install it, or unset MLFLOW_TRACKING_URI"
        ) from None
    if engine.name == "sqlite" and not Path(engine.url.database or "").is_file():
        return
    try:
        with engine.connect() as connection:
            revision = MigrationContext.configure(connection).get_current_revision()
    finally:
        engine.dispose()
    if revision not in (None, _get_supported_revision()):
        raise WastebenchError(
            "it has the schema of another MLflow version. "
            "Install that version, or back it up and run `mlflow db upgrade` on it"
        )


def _check_configured_uri(uri: str) -> None:
    try:
        if re.split("[+:]", uri)[0] in DATABASE_SCHEMES:
            _check_database(uri)
        elif uri.startswith("file:") or not (is_server(uri) or "://" in uri or uri.startswith("arn:")):
            raise WastebenchError(
                "MLflow's file store is not supported. Set it to a database or server URI, or unset it"
            )
    except (WastebenchError, ValueError) as error:
        raise TrackingError(strip_userinfo(f"Can't use MLFLOW_TRACKING_URI={uri}: {error}.")) from None
