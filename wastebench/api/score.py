"""The Python API of `wastebench score`, for predictions made by another tool."""

from pathlib import Path
from typing import Unpack

from ..datasets.dataset import Dataset
from ..datasets.options import DatasetKeywords, DatasetOptions
from ..execution.run_job import store_and_score
from ..fingerprint.identity import ComponentFingerprint, Fingerprint
from ..ingest.resolver import DatasetName
from ..metrics.predictions import Predictions, read_predictions
from ..plugin_api.plugin_manager import NAME_PATTERN, get_plugin_manager
from ..plugin_api.specs import ModelSpec
from ..runs import storage
from ..runs.record import RunRecord
from ..runs.result import Result, build_results
from ..runs.result_table import ResultList
from ..runs.storage import StoredRun, get_predictions_file, mark_run_as_local
from ..selection.dataset_lookup import lookup_dataset
from ..tracking.tracker import Tracker
from ..utils.console import print_notice
from ..utils.errors import WastebenchError, format_truncated_list
from ..utils.files import hash_json
from ..utils.locks import hold_cache_leases
from ..utils.paths import make_data_directory


@hold_cache_leases()
def score(
    file: str | Path | list[Path],
    dataset: DatasetName,
    *,
    model: str | None = None,
    seed: int | None = None,
    model_size_bytes: int | None = None,
    train_seconds: float | None = None,
    hardware: str = "",
    **dataset_options: Unpack[DatasetKeywords],
) -> list[Result]:
    """Score the predictions in `file` against the labels of `dataset`, without needing its images.

    With a `model` name, the result is also stored as a run, which can be submitted.
    """
    if model and (not NAME_PATTERN.fullmatch(model) or get_plugin_manager().get_provider(ModelSpec, model)):
        raise WastebenchError(f"--model {model!r}: use letters, digits and _ . + -, and no installed model's name.")
    if not all(0 <= (value or 0) < float("inf") for value in (seed, model_size_bytes, train_seconds)):
        raise WastebenchError("--seed, --size-bytes and --train-seconds must be 0 or more.")
    resolved_dataset = lookup_dataset(dataset, DatasetOptions(**dataset_options))
    predictions_by_split: dict[str, Predictions] = {}
    for path in file if isinstance(file, list) else [file]:
        for split, predictions in read_predictions(Path(path).expanduser(), resolved_dataset.manifest).items():
            if predictions_by_split.setdefault(split, predictions) is not predictions:
                raise WastebenchError(f"Two files cover {split}. Score each seed with a separate command.")
            columns = predictions.source_columns
            selection = "the column" if len(columns) == 1 else "the argmax of the columns"
            print_notice(f"{path}: scoring {selection} {format_truncated_list(map(repr, columns))} on {split}")
    fingerprint = Fingerprint(
        model=ComponentFingerprint(name=model or "predictions"),
        augmentation=ComponentFingerprint(name="none"),
        dataset=resolved_dataset.name,
        dataset_version=resolved_dataset.version,
        manifest_digest=resolved_dataset.manifest.digest,
        split="val" if predictions_by_split.keys() == {"val"} else "test",
        seed=seed or 0,
    )

    def store_run(run_directory: Path) -> StoredRun:
        record = RunRecord(
            fingerprint=fingerprint,
            self_reported=True,
            registered_dataset=resolved_dataset.spec is not None,
            origin=resolved_dataset.origin,
            hardware=hardware,
            warnings=list(resolved_dataset.warnings),
            class_names=list(resolved_dataset.manifest.class_names),
            scores={
                name: store_and_score(resolved_dataset, name, predictions, run_directory, fingerprint.entry)
                for name, predictions in predictions_by_split.items()
            },
            model_size_bytes=model_size_bytes,
            train_seconds=train_seconds,
        )
        record.write(run_directory)
        return StoredRun(run_directory, record)

    if not model:
        digest = hash_json(
            [predictions.to_csv(resolved_dataset.manifest, name) for name, predictions in predictions_by_split.items()]
        )
        results = build_results(store_run(make_data_directory("cache", f"scored-{digest[:24]}")))
        return ResultList(result.model_copy(update={"run_id": None}) for result in results)
    with storage.get_run_lock(fingerprint.key):
        _check_seed_conflict(fingerprint, resolved_dataset, predictions_by_split, seed is not None)
        mark_run_as_local(run_directory := storage.create_attempt_directory(fingerprint.key, resolved_dataset.manifest))
        return ResultList(build_results(Tracker().log_finished_run(store_run(run_directory))))


def _check_seed_conflict(
    fingerprint: Fingerprint, dataset: Dataset, predictions_by_split: dict[str, Predictions], is_seed_given: bool
) -> None:
    """Reject different predictions for a seed that already has a run, unless the seed was given explicitly."""
    group_runs = [run for run in storage.list_stored_runs() if run.fingerprint.seed_group == fingerprint.seed_group]
    existing_run = next((run for run in group_runs if run.fingerprint.seed == fingerprint.seed), None)
    if existing_run is None:
        if not is_seed_given:
            print_notice("Storing the run as seed 0. Pass --seed to add other seeds.")
    elif is_seed_given or all(
        name in predictions_by_split
        and get_predictions_file(existing_run.directory, name).read_bytes()
        == predictions_by_split[name].to_csv(dataset.manifest, name).encode()
        for name in existing_run.record.scores
    ):
        print_notice(f"This run supersedes {existing_run}, which stays in `wastebench runs`.")
    else:
        unused_seed = min(set(range(len(group_runs) + 1)) - {run.fingerprint.seed for run in group_runs})
        raise WastebenchError(
            f"Seed 0 is already used by {existing_run}. "
            f"Pass --seed {unused_seed} to add a seed, or --seed 0 to replace that one."
        )
