"""`runs` and `ui`: lists the finished runs, and shows them in MLflow."""

import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any, Unpack

import psutil

from ..datasets.options import DatasetKeywords, DatasetOptions
from ..fingerprint.staleness import StalenessChecker
from ..ingest.resolver import DatasetName
from ..runs.storage import StoredRun, list_stored_runs
from ..selection.dataset_lookup import to_dataset_names
from ..selection.entry_name import EntryName
from ..selection.query import RunQuery, filter_by_entry, find_runs_by_ids, to_run_reference
from ..tracking.store import get_artifacts_uri, get_tracking_uri, is_server, strip_userinfo
from ..tracking.tracker import Tracker
from ..utils.console import print_notice
from ..utils.errors import WastebenchError
from ..utils.paths import get_data_directory


def list_runs(
    models: object = (),
    datasets: DatasetName | Sequence[DatasetName] = (),
    *,
    augment: str | None = None,
    params: dict[str, Any] | None = None,
    seed: int | None = None,
    shots: int | None = None,
    split: str | None = None,
    limit: int | None = None,
    **dataset_options: Unpack[DatasetKeywords],
) -> list[dict[str, Any]]:
    """Returns the matching runs, newest first. `models` holds entry labels, partial labels, run ids or results."""
    if limit is not None and limit < 1:
        raise WastebenchError(f"--limit must be at least 1, not {limit}.")
    runs, selected_directories = list_stored_runs(), set()
    texts = [to_run_reference(item) for item in (models if isinstance(models, list | tuple) else [models])]
    for text in texts or dict.fromkeys(run.fingerprint.model.name for run in runs):
        runs_by_id = find_runs_by_ids(text, runs) if texts else []
        name = (EntryName.parse(text) if texts else EntryName(text)).with_overrides(augment, params or {})
        selected_directories |= {run.directory for run in runs_by_id or filter_by_entry(name, runs)}
    dataset_names = to_dataset_names(datasets)
    runs = RunQuery("", datasets=dataset_names, options=DatasetOptions(**dataset_options)).filter_runs(
        [
            run
            for run in runs
            if run.directory in selected_directories
            and seed in (None, run.fingerprint.seed)
            and shots in (None, run.fingerprint.shots)
            and split in (None, run.fingerprint.split)
        ]
    )
    staleness_checker = StalenessChecker()
    return [_describe_run(run, staleness_checker) for run in runs[:limit]]


def _describe_run(run: StoredRun, staleness_checker: StalenessChecker) -> dict[str, Any]:
    record, fingerprint = run.record, run.fingerprint
    return {
        "run_id": run.id,
        "started": datetime.fromtimestamp(run.start_time).astimezone().isoformat(timespec="seconds"),
        "entry": fingerprint.entry,
        "label": run.label,
        "model": fingerprint.model.name,
        "augment": fingerprint.augmentation.name,
        **{name: getattr(fingerprint, name) for name in ("params", "dataset", "dataset_version", "split", "seed")},
        "shots": fingerprint.shots,
        "trained_on": fingerprint.trained and fingerprint.trained.data,
        "metrics": {name: scores.metrics for name, scores in record.scores.items()},
        **{
            name: getattr(record, name)
            for name in ("model_size_bytes", "train_seconds", "latency_seconds", "shared_cores", "hardware")
        },
        "self_reported": record.self_reported,
        "warnings": record.warnings,
        "outdated": "a file changed while it ran"
        if record.inputs_changed
        else staleness_checker.describe_staleness(record),
        "folder": str(run.directory),
    }


def sync_mlflow() -> int:
    """Logs the finished runs that are missing from the MLflow store, and returns their count."""
    return Tracker().sync()


def ui(port: int = 5000) -> None:
    """Serves MLflow's UI on 127.0.0.1 at `port`, until interrupted."""
    uri = get_tracking_uri()
    if is_server(uri):
        print_notice(f"Runs go to a server with its own UI: {strip_userinfo(uri)}")
        return
    Tracker().sync()
    print_notice(f"MLflow's UI: http://127.0.0.1:{port}/ (Ctrl-C stops it)")
    command = [sys.executable, "-m", "mlflow", "server", "--host", "127.0.0.1", "--port", str(port), "--workers", "1"]
    # Experiments created through this server must accept artifacts after it stops.
    command += ["--default-artifact-root", get_artifacts_uri(), "--app-name", "wastebench"]
    command += ["--uvicorn-opts", "--log-level warning"]
    variables = {
        "MLFLOW_BACKEND_STORE_URI": uri,
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        "MLFLOW_ENABLE_AI_GATEWAY": "false",
    }
    server = psutil.Popen(command, cwd=get_data_directory(), env=os.environ | variables, stdout=sys.__stderr__)
    try:
        if server.wait():
            raise WastebenchError(f"MLflow's UI stopped. If port {port} is in use, pass --port.")
    except KeyboardInterrupt:
        # MLflow's launcher doesn't forward signals to its web server.
        with suppress(psutil.NoSuchProcess):
            for process in [*server.children(recursive=True), server]:
                process.terminate()
