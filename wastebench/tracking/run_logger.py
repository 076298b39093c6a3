"""Logs one run's parameters, metrics, tags and artifacts to MLflow."""

import json
import re
import time
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..fingerprint.identity import Fingerprint
from ..runs.corruption_results import compute_mean_drop, read_corruption_results
from ..runs.record import ARTIFACTS, RECORD_FILE, RunRecord, read_epochs
from ..runs.storage import StoredRun
from ..utils.credentials import has_credentials
from ..utils.files import hash_json
from .store import TrackingError, translate_mlflow_errors

MAX_NAME_LENGTH = 180
NOTE_TAG = "mlflow.note.content"
MAX_TAG_LENGTH = 5000
MAX_PARAM_LENGTH = 6000


def sanitize_names(names: Iterable[str], allowed: str = "") -> dict[str, str]:
    """Maps `names` to valid MLflow keys. Invalid characters become `_`, and colliding keys get a hash suffix."""
    sanitized = {name: re.sub(rf"[^\w{allowed}-]|^/|/$|/(?=/)", "_", name)[:MAX_NAME_LENGTH] or "_" for name in names}
    counts = Counter(text.casefold() for text in sanitized.values())
    return {
        name: f"{text}-{hash_json(name)[:6]}" if counts[text.casefold()] > 1 else text
        for name, text in sanitized.items()
    }


class RunLogger:
    def __init__(self, client: Any, run_id: str, run_directory: Path) -> None:
        self.run_id = run_id
        self._client = client
        self._run_directory = run_directory
        self._logged: set[tuple[str, int, float]] = set()

    def resume(self, mlflow_run: Any) -> None:
        """Reopens `mlflow_run`, and loads its metric history so that no value is logged twice."""
        self._client.update_run(self.run_id, "RUNNING")
        if mlflow_run.info.status == "FAILED" and NOTE_TAG in mlflow_run.data.tags:
            self._client.delete_tag(self.run_id, NOTE_TAG)
        for name in mlflow_run.data.metrics:
            self._logged |= {
                (name, metric.step, metric.value) for metric in self._client.get_metric_history(self.run_id, name)
            }

    def log_params(self, fingerprint: Fingerprint) -> None:
        from mlflow.entities import Param

        names = sanitize_names(fingerprint.settings)
        params = {f"param.{names[name]}": value for name, value in fingerprint.settings.items()}
        params |= {
            name: getattr(fingerprint, name)
            for name in ("entry", "dataset", "seed", "split", "manifest_digest", "code")
        }
        params |= {"model": fingerprint.model.name, "augment": fingerprint.augmentation.name}
        if fingerprint.shots:
            params["shots"] = fingerprint.shots
        if fingerprint.trained:
            params |= {"trained_run": fingerprint.trained.run_id, "trained_on": fingerprint.trained.data}
        batch = [Param(name, str(value)[:MAX_PARAM_LENGTH]) for name, value in params.items()]
        self._client.log_batch(self.run_id, params=batch)

    def _log_metrics(self, points: list[tuple[str, int, float]], tags: dict[str, object] | None = None) -> None:
        from mlflow.entities import Metric, RunTag

        timestamp = int(time.time() * 1000)
        new_points = [point for point in points if point not in self._logged]
        if new_points or tags:
            metrics = [Metric(name, value, timestamp, step) for name, step, value in new_points]
            self._client.log_batch(
                self.run_id, metrics, tags=[RunTag(name, str(tag)) for name, tag in (tags or {}).items() if tag]
            )
            self._logged.update(new_points)

    def _read_epoch_metrics(self) -> list[tuple[str, int, float]]:
        epochs = read_epochs(self._run_directory)
        names = sanitize_names({name for epoch in epochs for name in epoch["metrics"]}, "/")
        return [
            (f"epoch/{names[name]}", epoch["epoch"], value)
            for epoch in epochs
            for name, value in epoch["metrics"].items()
        ]

    def log_new_epochs(self) -> None:
        """Updates the training curves. An outage must not stop training: `finish` logs what is missing."""
        with suppress(TrackingError), translate_mlflow_errors():
            self._log_metrics(self._read_epoch_metrics())

    def finish(self, record: RunRecord) -> None:
        values = {
            name: getattr(record, name)
            for name in ("model_size_bytes", "train_seconds", "latency_seconds", "parameter_count")
        }
        split_names, class_names = sanitize_names(record.scores), sanitize_names(record.class_names)
        values |= {
            f"{split_names[split]}_images_per_second": speed for split, speed in record.images_per_second.items()
        }
        for split, scores in record.scores.items():
            values |= {f"{split_names[split]}_{name}": value for name, value in scores.metrics.items()}
            for name, class_metrics in scores.per_class.items():
                values[f"{split_names[split]}_class_f1/{class_names[name]}"] = class_metrics.get("f1")
        if corrupted := read_corruption_results([StoredRun(self._run_directory, record)]):
            drops = {result.predictions.stem: result.corruption.drop for result in corrupted if result.corruption}
            for name, drop in (drops | {"mean": compute_mean_drop(corrupted)}).items():
                values |= {f"corruptions/{name}_drop_{metric}": value for metric, value in drop.items()}
        tags = record.model_dump(include={"hardware", "checkpoint", "shared_cores", "self_reported", "inputs_changed"})
        tags |= {f"version.{library}": version for library, version in record.versions.items()}
        tags["warnings"] = "\n".join(record.warnings)[:MAX_TAG_LENGTH]
        end_time = int((self._run_directory / RECORD_FILE).stat().st_mtime * 1000)
        with translate_mlflow_errors():
            self._log_metrics(
                self._read_epoch_metrics() + [(name, 0, value) for name, value in values.items() if value is not None],
                tags,
            )
            self._upload_artifacts(record)
            self._client.set_terminated(self.run_id, end_time=end_time)

    def _upload_artifacts(self, record: RunRecord) -> None:
        """A format 1 or 2 run may hold a credential in result.json and in its figures' titles; those stay local."""
        if has_credentials(json.loads((self._run_directory / RECORD_FILE).read_bytes())):
            self._client.log_text(self.run_id, record.model_dump_json(indent=1), Path(RECORD_FILE).name)
            self._client.log_artifacts(self.run_id, str(self._run_directory / ARTIFACTS / "predictions"), "predictions")
        else:
            self._client.log_artifacts(self.run_id, str(self._run_directory / ARTIFACTS))
