"""`submit`: writes an entry's finished runs into a checkout, ready for a pull request."""

import gzip
import re
import shutil
import socket
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import ValidationError

from ..datasets.manifest import Manifest
from ..datasets.reference import DatasetReference
from ..fingerprint.identity import ComponentFingerprint
from ..fingerprint.parameter_values import format_value
from ..images.corruptions import CORRUPTIONS_VERSION
from ..leaderboard.checkout import Checkout
from ..leaderboard.corrupted_predictions import CORRUPTION_NAMES, get_corrupted_set_name, repeat_sample
from ..leaderboard.eligible_runs import CODE_DIGEST_LENGTH, format_command, make_unpublished_error, select_complete_runs
from ..leaderboard.entry_results import EntryResults
from ..leaderboard.submission import (
    DIRECTORY_NAME_PATTERN,
    METADATA_FILE,
    MIN_SEEDS,
    OS_METADATA_FILES,
    SCORES,
    Experiment,
    Submission,
    get_submitted_predictions_file,
)
from ..leaderboard.verification import read_submission, verify_submission
from ..metrics.predictions import Predictions, read_predictions
from ..metrics.scoring import Scores
from ..plugin_api.plugin_manager import get_plugin_manager
from ..plugin_api.specs import ModelSpec
from ..runs.record import RunRecord
from ..runs.storage import StoredRun, format_result_label, get_predictions_file
from ..selection.entry_name import EntryName
from ..selection.query import RunQuery, find_run_by_id, select_entry_runs, to_run_reference
from ..utils.console import print_notice
from ..utils.credentials import redact_text, strip_url_credentials
from ..utils.errors import WastebenchError, convert_validation_error
from ..utils.files import hash_json, list_files, replacing


def submit(
    model: object,
    *,
    augment: str | None = None,
    params: Mapping[str, Any] | None = None,
    datasets: str | Sequence[str] = (),
    repo: str | Path | None = None,
    name: str | None = None,
    author: str | None = None,
    code_url: str | None = None,
    pretraining: str | None = None,
) -> Path:
    """Submits `model`, which is an entry, a run id or results, and returns the submission's directory.

    It includes complete few-shot and corruption results, and preserves those of a previous `submit` that it lacks.
    """
    checkout = Checkout.find(repo)
    datasets = [datasets] if isinstance(datasets, str) else datasets
    requested = [DatasetReference.parse(dataset).name for dataset in datasets]
    if unpublished := [dataset for dataset in requested if dataset not in checkout.datasets]:
        raise make_unpublished_error(checkout, unpublished)
    query = RunQuery(to_run_reference(model), augment, params, datasets, split="test", any_shots=True)
    by_experiment = select_complete_runs(checkout, _select_runs(query), requested)
    record = next(iter(by_experiment.values()))[0].record
    fingerprint = record.fingerprint
    # Descriptions are not fingerprinted, so the plugin's may be newer than the run's.
    spec = None
    with suppress(WastebenchError):  # the plugin may be uninstalled, or its hub unreachable
        spec = None if record.self_reported else get_plugin_manager().find_spec(ModelSpec, fingerprint.model.name)
    description = spec or record
    plugins = [] if record.self_reported else sorted(_collect_plugins(fingerprint.model, fingerprint.augmentation))
    for runs in by_experiment.values():
        _reject_local_names(runs[0].record)
    directory = checkout.submissions / (name or _make_directory_name(record))
    if name is not None and not DIRECTORY_NAME_PATTERN.fullmatch(name):
        raise WastebenchError(f"--name {name!r}: use only a-z, 0-9 and _ . + -")
    is_uncommitted = checkout.is_uncommitted(directory)
    previous = _read_previous_submission(directory, is_uncommitted)
    git_user = (checkout.run_git("config", "user.name") or b"").decode(errors="replace").strip()
    author = author or (previous.author if previous and is_uncommitted else "") or git_user or "anonymous"
    if previous and (previous.label != fingerprint.entry or not (is_uncommitted or previous.author == author)):
        raise WastebenchError(
            f"{directory} holds {previous.label} by {previous.author}. "
            "Pass --name for another directory, or their --author."
        )
    given_url = code_url or description.code_url or (previous.code_url if previous else "")
    if (public_url := strip_url_credentials(given_url)) != given_url:
        print_notice(f"The code URL holds a credential, so it is submitted as {public_url}")
    stated = record.pretraining if record.pretraining.startswith(description.pretraining) else description.pretraining
    pretraining = pretraining or stated or (previous.pretraining if previous else "not stated")
    # A run appends its teacher's pretraining to the model's, and --pretraining must not hide it.
    _, separator, teacher_pretraining = record.pretraining.partition("; teacher ")
    if teacher_pretraining not in pretraining:
        pretraining += separator + teacher_pretraining
    preserved = {
        experiment: submitted
        for experiment, submitted in (previous.experiments if previous else {}).items()
        if experiment not in by_experiment
    }
    manifests = {experiment: checkout.datasets[experiment.dataset][1] for experiment in by_experiment}
    corrupted = {
        experiment: _load_corruptions(runs, manifests[experiment]) for experiment, runs in by_experiment.items()
    }
    experiments = preserved | {
        experiment: _serialize_runs(runs, corrupted[experiment]) for experiment, runs in by_experiment.items()
    }
    by_dataset: dict[str, object] = {}
    few_shot: dict[str, dict[int, object]] = {}
    for experiment in sorted(experiments, key=lambda experiment: (experiment.dataset, experiment.shots or 0)):
        if experiment.shots:
            few_shot.setdefault(experiment.dataset, {})[experiment.shots] = experiments[experiment]
        else:
            by_dataset[experiment.dataset] = experiments[experiment]
    try:
        submission = Submission.model_validate(
            {
                "format": 3,
                "model": fingerprint.model.name,
                "augment": fingerprint.augmentation.name,
                "params": fingerprint.params,
                "family": description.family,
                "self_reported": record.self_reported,
                "checkpoint": redact_text(record.checkpoint or ""),
                "plugins": plugins or (previous.plugins if previous else []),
                "author": author,
                "code_url": public_url,
                "pretraining": pretraining,
                "datasets": by_dataset,
                "few_shot": few_shot,
            }
        )
    except ValidationError as error:
        raise convert_validation_error(METADATA_FILE, error) from None
    for file in list_files(directory):
        if file.name not in (METADATA_FILE, OS_METADATA_FILES) and not file.name.endswith(".csv.gz"):
            raise WastebenchError(
                f"{file} does not belong in a submission, and submit would delete it. Move it elsewhere."
            )
    with replacing(directory) as temporary_directory:
        temporary_directory.mkdir()
        for experiment in preserved:
            shutil.copytree(directory / experiment.name, temporary_directory / experiment.name)
        for experiment, runs in by_experiment.items():
            _write_predictions(temporary_directory, experiment, runs, manifests[experiment], corrupted[experiment])
        (temporary_directory / METADATA_FILE).write_bytes(submission.model_dump_json(indent=1).encode() + b"\n")
        verify_submission(checkout, temporary_directory, directory.name)  # before it replaces the previous submission
    for experiment, runs in by_experiment.items():
        title = format_result_label(runs[0].fingerprint.dataset_label, experiment.shots, None)
        suffix = ", with corruptions" if corrupted[experiment] else ""
        print_notice(f"{title}: runs {', '.join(run.short_id for run in runs)}{suffix}")
    if missing_defaults := [
        name for name, (spec, _) in checkout.datasets.items() if spec.default and name not in submission.datasets
    ]:
        print_notice(f"For the overall table it also needs: {format_command(record, missing_defaults, MIN_SEEDS)}")
    if (plugins or not spec) and (not submission.code_url or submission.pretraining == "not stated"):
        print_notice("Maintainers can rerun and rank an entry only with --code-url and --pretraining.")
    return directory


def _collect_plugins(model: ComponentFingerprint, augmentation: ComponentFingerprint) -> set[str]:
    """Returns the distributions that a rerun needs, including those of nested entries such as a teacher."""
    plugins = set(get_plugin_manager().list_distributions(model.name, augmentation.name))
    return plugins.union(*(_collect_plugins(*entry) for entry in model.nested.values()))


def _read_previous_submission(directory: Path, is_uncommitted: bool) -> Submission | None:
    try:
        return read_submission(directory) if directory.exists() else None
    except WastebenchError as error:
        if not is_uncommitted:
            raise
        print_notice(f"Rewriting the submission from scratch. {error}")
        return None


def _select_runs(query: RunQuery) -> list[StoredRun]:
    """A run id selects that run's entry and, on that run's dataset and shot count, only its seed group."""
    selected_run = find_run_by_id(query.text)
    if not selected_run:
        return select_entry_runs(
            replace(query, text=replace(query.name, shots=None).flags) if query.name.shots else query
        )
    name, fingerprint = EntryName.from_fingerprint(selected_run.fingerprint), selected_run.fingerprint
    runs = select_entry_runs(replace(query, text=name.model, augment=name.augment, params=name.params))
    return [
        run
        for run in runs
        if (run.fingerprint.dataset, run.fingerprint.shots) != (fingerprint.dataset, fingerprint.shots)
        or run.fingerprint.seed_group == fingerprint.seed_group
    ]


def _load_corruptions(runs: Sequence[StoredRun], manifest: Manifest) -> dict[str, EntryResults]:
    """Returns the results by corruption if all `runs` have them and used the full training set, and else nothing."""
    if runs[0].fingerprint.shots:
        return {}
    corrupted = EntryResults.from_runs(runs, manifest, manifest.test_sets[0]).corrupted
    if corrupted and corrupted[CORRUPTION_NAMES[0]].seed_count < len(runs):
        command = format_command(runs[0].record, [runs[0].fingerprint.dataset], len(runs), corruptions=True)
        print_notice(f"Only some seeds have corruptions, so they can't be submitted. Run `{command}`.")
        return {}
    return {name: corrupted[name] for name in CORRUPTION_NAMES} if corrupted else {}


def _reject_local_names(record: RunRecord) -> None:
    host = socket.gethostname()
    pattern = r"(^|[\s\"=,])(/|~|\.\.?/|[A-Za-z]:\\)" + (rf"|\b{re.escape(host)}\b" if len(host) > 5 else "")
    for name, value in (record.fingerprint.settings | {"checkpoint": record.checkpoint or ""}).items():
        if re.search(pattern, format_value(value)):
            raise WastebenchError(
                f"{name}={value} contains this machine's host name or a local path. "
                "Annotate a path parameter as `Path`."
            )


def _make_directory_name(record: RunRecord) -> str:
    fingerprint, augment = record.fingerprint, record.fingerprint.augmentation.name
    name = re.sub("[/:@]", "_", fingerprint.model.name) + (f"--{augment}" if augment != "none" else "")
    return name.lower()[:100] + (f"--{hash_json(fingerprint.params)[:6]}" if fingerprint.params else "")


def _serialize_scores(scores: Scores) -> dict[str, float]:
    return {metric: round(scores.metrics[metric], 6) for metric in SCORES}


def _serialize_runs(runs: Sequence[StoredRun], corrupted: Mapping[str, EntryResults]) -> dict[str, Any]:
    first, fingerprint = runs[0].record, runs[0].fingerprint
    shots = [fingerprint.shots] if fingerprint.shots else []
    return {
        "version": fingerprint.dataset_version,
        "manifest_digest": fingerprint.manifest_digest,
        "code": "" if first.self_reported else fingerprint.code[:CODE_DIGEST_LENGTH],
        "command": format_command(first, [fingerprint.dataset], len(runs), shots, bool(corrupted)),
        "settings": fingerprint.settings,
        "versions": first.versions,
        "corruptions_version": CORRUPTIONS_VERSION if corrupted else None,
        "runs": [
            run.record.model_dump(include={"model_size_bytes", "shared_cores", "hardware"})
            | {
                "seed": run.fingerprint.seed,
                "train_seconds": run.record.train_seconds and round(run.record.train_seconds, 2),
                "latency_seconds": run.record.latency_seconds and round(run.record.latency_seconds, 5),
                "scores": {
                    split: _serialize_scores(scores) for split, scores in run.record.scores.items() if split != "val"
                },
                "corrupted_scores": {
                    name: _serialize_scores(results.scores[index]) for name, results in corrupted.items()
                }
                or None,
            }
            for index, run in enumerate(runs)
        ],
    }


def _write_predictions(
    directory: Path,
    experiment: Experiment,
    runs: Sequence[StoredRun],
    manifest: Manifest,
    corrupted: Mapping[str, EntryResults],
) -> None:
    """Omits the probabilities: no ranked figure needs them, and they would make the repository ten times larger."""
    (directory / experiment.name).mkdir()
    for index, run in enumerate(runs):
        texts = {}
        for test_set in manifest.test_sets:
            classes = read_predictions(get_predictions_file(run.directory, test_set), manifest)[test_set].classes
            texts[test_set] = Predictions(classes).to_csv(manifest, test_set)
        if corrupted:
            classes = np.concatenate([results.predicted_classes[index] for results in corrupted.values()])
            repeated_sample = repeat_sample(corrupted[CORRUPTION_NAMES[0]].manifest)
            texts[get_corrupted_set_name(manifest)] = Predictions(classes).to_csv(repeated_sample, "test")
        for set_name, text in texts.items():
            file = get_submitted_predictions_file(directory, experiment, set_name, run.fingerprint.seed)
            file.write_bytes(gzip.compress(text.encode(), mtime=0))
