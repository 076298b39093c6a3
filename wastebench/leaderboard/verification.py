"""Recomputes a submission's scores from its predictions. It reads no image and runs no submitted code."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product
from pathlib import Path

import numpy as np
from pydantic import BaseModel, ValidationError

from ..datasets.manifest import Manifest
from ..metrics.predictions import Predictions, read_predictions
from ..metrics.scoring import Scores, compute_scores
from ..runs.corruption_results import draw_corruption_sample
from ..runs.storage import format_result_label
from ..utils.console import format_bytes
from ..utils.credentials import has_credentials
from ..utils.errors import WastebenchError, convert_validation_error
from ..utils.files import hash_json, path_digest, write_text
from .checkout import Checkout
from .corrupted_predictions import CORRUPTION_NAMES, CorruptedPredictions, get_corrupted_set_name, repeat_sample
from .entry_results import EntryResults
from .measurements import Measurements, read_measurements
from .submission import (
    DIRECTORY_NAME_PATTERN,
    DRAW_COUNT,
    MAX_FILE_BYTES,
    MAX_UNPACKED_BYTES,
    METADATA_FILE,
    MIN_SEEDS,
    OS_METADATA_FILES,
    SCORES,
    Costs,
    Experiment,
    Submission,
    SubmittedDataset,
    get_submitted_predictions_file,
)

RERUN_RECORDS_FILE = "maintainer-runs.json"
SCORE_TOLERANCE = 1e-6  # scores are stored with six decimals


class RerunRecord(BaseModel):
    """Records that a maintainer's rerun reproduced a submission."""

    digest: str  # of the submission's directory, so that any edit invalidates the record
    parts: dict[str, str] = {}  # a digest per experiment, so that adding one needs a rerun of only that one
    costs: dict[str, Costs] = {}  # by experiment; absent if the maintainers measured the submitted costs themselves


@dataclass(frozen=True)
class VerifiedSubmission:
    """A submission whose scores match its predictions."""

    name: str
    submission: Submission
    results: dict[tuple[str, str], EntryResults]  # on the full training set, by dataset and test set
    few_shot_results: list[EntryResults]
    is_reproduced: bool

    @property
    def all_results(self) -> list[EntryResults]:
        return [*self.results.values(), *self.few_shot_results]

    @property
    def label(self) -> str:
        return self.submission.label


def hash_submission(directory: Path) -> str:
    return path_digest(directory, OS_METADATA_FILES)


def create_rerun_record(directory: Path, submission: Submission) -> RerunRecord:
    entry = submission.model_dump(include={"model", "augment", "params", "self_reported"})
    parts = {
        experiment.name: hash_json(
            entry, submitted.model_dump(exclude_none=True), hash_submission(directory / experiment.name)
        )[:16]
        for experiment, submitted in submission.experiments.items()
    }
    return RerunRecord(digest=hash_submission(directory), parts=parts)


def read_rerun_records(checkout: Checkout) -> dict[str, RerunRecord]:
    file = checkout.leaderboard / RERUN_RECORDS_FILE
    stored = json.loads(file.read_bytes())["submissions"] if file.exists() else {}
    # Format 1 stored only the digest.
    return {
        name: RerunRecord(**record) if isinstance(record, dict) else RerunRecord(digest=record)
        for name, record in stored.items()
    }


def write_rerun_record(checkout: Checkout, name: str, record: RerunRecord) -> None:
    records = read_rerun_records(checkout) | {name: record}
    stored = {key: records[key].model_dump(exclude_defaults=True) for key in sorted(records)}
    text = json.dumps({"format": 2, "submissions": stored}, indent=1)
    write_text(checkout.leaderboard / RERUN_RECORDS_FILE, text + "\n")


def read_submission(directory: Path) -> Submission:
    file = directory / METADATA_FILE
    if not file.is_file():
        raise WastebenchError(f"{file} is missing.")
    try:
        return Submission.model_validate_json(file.read_bytes())
    except ValidationError as error:
        raise convert_validation_error(file, error) from None


def verify_submissions(checkout: Checkout, datasets: Collection[str] | None = None) -> list[VerifiedSubmission]:
    """Raises one error that lists every invalid submission. `datasets` limits which results are verified."""
    verified, errors = [], []
    rerun_records, measurements = read_rerun_records(checkout), read_measurements(checkout)
    for directory in sorted(checkout.submissions.glob("*"), key=lambda path: path.name):
        if directory.name in (OS_METADATA_FILES, ".gitkeep"):
            continue
        try:
            verified.append(verify_submission(checkout, directory, "", rerun_records, measurements, datasets))
        except WastebenchError as error:
            errors.append(str(error).replace(f"{checkout.root}/", ""))
    if errors:
        raise WastebenchError("\n".join(errors))
    return verified


def verify_submission(
    checkout: Checkout,
    directory: Path,
    final_name: str = "",
    rerun_records: Mapping[str, RerunRecord] | None = None,
    measurements: Measurements | None = None,
    datasets: Collection[str] | None = None,
) -> VerifiedSubmission:
    """`final_name` is the name that a temporary `directory` will be renamed to."""
    files = _list_regular_files(directory, final_name or directory.name)
    metadata_file = directory / METADATA_FILE
    _reject_credentials(metadata_file)
    submission = read_submission(directory)
    _reject_leaked_pretraining(checkout, metadata_file, submission)
    record = (read_rerun_records(checkout) if rerun_records is None else rerun_records).get(directory.name)
    if record and record.digest != hash_submission(directory):
        record = None
    measurements = measurements or read_measurements(checkout)
    expected_files, all_results = {metadata_file}, []
    for experiment, submitted in submission.experiments.items():
        if datasets is not None and experiment.dataset not in datasets:
            files -= {file for file in files if file.parent.name == experiment.name}
            continue
        manifest = _validate_experiment(checkout, metadata_file, experiment, submitted)
        set_names = manifest.test_sets + ([get_corrupted_set_name(manifest)] if submitted.corruptions_version else [])
        paths = {
            name: [get_submitted_predictions_file(directory, experiment, name, run.seed) for run in submitted.runs]
            for name in set_names
        }
        expected_files.update(*paths.values())
        for test_set in manifest.test_sets:
            corruptions = None
            if submitted.corruptions_version and test_set == manifest.test_sets[0]:
                corruptions = _read_corruptions(paths[set_names[-1]], submitted, manifest)
            results = EntryResults(
                name=directory.name,
                label=format_result_label(submission.label, experiment.shots, None),
                model=submission.model,
                augment=submission.augment,
                family=submission.family or submission.model,
                dataset=experiment.dataset,
                version=submitted.version,
                manifest=manifest,
                test_set=test_set,
                predicted_classes=[_read_predicted_classes(path, manifest, test_set) for path in paths[test_set]],
                seeds=[run.seed for run in submitted.runs],
                shots=experiment.shots,
                costs=submitted.runs,
                self_reported=submission.self_reported,
                command=submitted.command,
                submission_directory=directory.resolve(),
                plugins=submission.plugins,
                submitted_corruptions=corruptions,
            )
            if record:
                results = _add_maintainer_results(results, submission, record, measurements)
            for path, run, scores in zip(paths[test_set], submitted.runs, results.scores, strict=True):
                _check_scores(path, f"seed {run.seed}", run.scores[test_set], scores)
            all_results.append(results)
    if extra_files := sorted(files - expected_files):
        raise WastebenchError(f"{extra_files[0]} does not belong in a submission.")
    full_results = {(results.dataset, results.test_set): results for results in all_results if not results.shots}
    few_shot_results = [results for results in all_results if results.shots]
    return VerifiedSubmission(directory.name, submission, full_results, few_shot_results, record is not None)


def _add_maintainer_results(
    results: EntryResults, submission: Submission, record: RerunRecord, measurements: Measurements
) -> EntryResults:
    """Adds the rerun's costs, and the measurements that were made for this version of the submission."""
    experiment_name = Experiment(results.dataset, results.shots).name
    latency = measurements.latencies.get(results.name)
    export = measurements.exports.get(results.name, {}).get(experiment_name)
    return replace(
        results,
        is_reproduced=True,
        costs=[record.costs[experiment_name]] if experiment_name in record.costs else results.costs,
        latency_seconds=latency.seconds if latency and latency.entry == submission.label else None,
        latency_hardware=measurements.hardware,
        export=export if export and export.digest == record.parts.get(experiment_name) else None,
    )


def _list_regular_files(directory: Path, name: str) -> set[Path]:
    """Rejects an invalid `name`, symbolic links and oversized files."""
    if directory.is_symlink() or not directory.is_dir() or not DIRECTORY_NAME_PATTERN.fullmatch(name):
        raise WastebenchError(f"{directory}: a submission is a directory named with a-z, 0-9 and _ . + -")
    files = set()
    for path in directory.rglob("*"):
        if path.is_symlink():
            raise WastebenchError(f"{path} is a symbolic link. A submission may contain only regular files.")
        if path.is_file():
            if path.stat().st_size > MAX_FILE_BYTES:
                raise WastebenchError(f"{path} exceeds the size limit of {format_bytes(MAX_FILE_BYTES)}.")
            files.add(path)
    return {file for file in files if file.name != OS_METADATA_FILES}


def _reject_credentials(file: Path) -> None:
    """Runs before schema validation, whose messages may quote the file."""
    with suppress(OSError, ValueError, AttributeError, RecursionError):  # validation reports an unreadable file
        for field, value in json.loads(file.read_bytes()).items():
            if field in Submission.model_fields and has_credentials(value):
                raise WastebenchError(
                    f"{file}: {field} holds a credential. Revoke it if it was pushed, delete this submission's "
                    "directory, and run `wastebench submit` again, which omits it."
                )


def _reject_leaked_pretraining(checkout: Checkout, file: Path, submission: Submission) -> None:
    """Rejects weights that name a published dataset whose training images are among an entered one's test images."""
    disclosure = f"{submission.pretraining} {submission.checkpoint}"
    named = [name for name in checkout.datasets if re.search(rf"(?i)(?<![a-z]){re.escape(name)}(?![a-z])", disclosure)]
    entered = [dataset for dataset, _ in submission.experiments if dataset in checkout.datasets]
    for source, target in product(named, dict.fromkeys(entered)):
        source_splits, target_manifest = checkout.datasets[source][1].splits, checkout.datasets[target][1]
        seen = {row.sha256 for split in ("train", "val") for row in source_splits.get(split, ())}
        test_rows = (row for test_set in target_manifest.test_sets for row in target_manifest.splits[test_set])
        is_reencoded = source in checkout.settings.get("reencoded", {}).get(target, ())
        if is_reencoded or any(row.sha256 in seen for row in test_rows):
            raise WastebenchError(
                f"{file}: its pretraining or checkpoint names {source}, whose training or validation set holds "
                f"test images of {target}. Weights trained on {source} can't be entered on {target}. "
                f"If {source!r} is an ordinary word there, pass another wording to --pretraining."
            )


def _validate_experiment(
    checkout: Checkout, file: Path, experiment: Experiment, submitted: SubmittedDataset
) -> Manifest:
    """Checks the release, seeds and test sets of `submitted`, and returns the release's manifest."""
    name = experiment.dataset
    if name not in checkout.datasets:
        raise WastebenchError(f"{file}: {name!r} is not a published dataset.")
    if not (release := checkout.find_release(name, submitted.manifest_digest)):
        raise WastebenchError(f"{file}: the manifest digest of {name} is not a published one. Upgrade and run again.")
    spec, manifest = release
    if submitted.version != f"v{spec.version}":
        raise WastebenchError(f"{file}: that manifest of {name} is v{spec.version}, not {submitted.version}.")
    seeds = [run.seed for run in submitted.runs]
    if experiment.shots and seeds != list(range(DRAW_COUNT)):
        raise WastebenchError(f"{file}: {experiment.name} has the seeds {seeds}; it needs 0 to {DRAW_COUNT - 1}.")
    if seeds != list(range(max(len(seeds), MIN_SEEDS))):
        raise WastebenchError(
            f"{file}: {name} has the seeds {seeds}; it needs {MIN_SEEDS} or more consecutive seeds, starting at 0."
        )
    if any(list(run.scores) != manifest.test_sets for run in submitted.runs):
        raise WastebenchError(f"{file}: every run on {name} needs scores for {' and '.join(manifest.test_sets)}.")
    if experiment.shots and submitted.corruptions_version:
        raise WastebenchError(f"{file}: {experiment.name} has corruptions, which only full training sets may have.")
    corruption_names = CORRUPTION_NAMES if submitted.corruptions_version else ()
    if any(tuple(run.corrupted_scores or ()) != corruption_names for run in submitted.runs):
        raise WastebenchError(
            f"{file}: every run on {name} needs corrupted_scores for all {len(CORRUPTION_NAMES)} corruptions if "
            "corruptions_version is set, and none otherwise."
        )
    return manifest


def _read_corruptions(files: Sequence[Path], submitted: SubmittedDataset, manifest: Manifest) -> CorruptedPredictions:
    """Reads each run's file, and checks its `corrupted_scores`."""
    sample, classes_by_seed = _draw_sample(manifest), {}
    for file, run in zip(files, submitted.runs, strict=True):
        classes = _read_predicted_classes(file, repeat_sample(sample), "test").reshape(len(CORRUPTION_NAMES), -1)
        for (name, claimed), corruption_classes in zip((run.corrupted_scores or {}).items(), classes, strict=True):
            scores = compute_scores(sample.split_labels["test"], Predictions(corruption_classes), sample.class_names)
            _check_scores(file, f"seed {run.seed} under {name}", claimed, scores)
        classes_by_seed[run.seed] = classes
    return CorruptedPredictions(sample, classes_by_seed)


@lru_cache(maxsize=8)
def _draw_sample(manifest: Manifest) -> Manifest:
    return draw_corruption_sample(manifest, manifest.test_sets[0])


def _read_predicted_classes(file: Path, manifest: Manifest, test_set: str) -> np.ndarray:
    if not file.is_file():
        raise WastebenchError(f"{file} is missing, so its seed can't be checked.")
    predictions = read_predictions(file, manifest, MAX_UNPACKED_BYTES)
    if list(predictions) != [test_set]:
        raise WastebenchError(
            f"{file} has extra ids: it covers {' and '.join(predictions)}, and should cover only {test_set}."
        )
    return predictions[test_set].classes


def _check_scores(file: Path, run_name: str, claimed: Mapping[str, float], recomputed: Scores) -> None:
    for metric in sorted({*SCORES, *claimed}):
        if metric not in SCORES or abs(claimed.get(metric, np.inf) - recomputed.metrics[metric]) > SCORE_TOLERANCE:
            raise WastebenchError(
                f"{file.parents[1] / METADATA_FILE}: the score {metric} of {run_name} is {claimed.get(metric)}, "
                f"but {file.parent.name}/{file.name} gives {recomputed.metrics.get(metric, np.nan):.6f}."
            )
