"""Selects the finished local runs that may be submitted, or that repeat a submitted experiment."""

from collections.abc import Sequence

from ..fingerprint.identity import Fingerprint
from ..runs.record import RunRecord
from ..runs.storage import StoredRun, list_stored_runs
from ..selection.dataset_lookup import format_evaluate_command
from ..selection.query import group_runs, select_seed_group
from ..utils.console import print_notice
from ..utils.errors import WastebenchError
from .checkout import Checkout
from .submission import DRAW_COUNT, MAX_SEEDS, MIN_SEEDS, SHOT_COUNTS, Experiment, Submission

CODE_DIGEST_LENGTH = 16


def format_command(
    record: RunRecord, datasets: Sequence[str], seeds: int, shots: Sequence[int] = (), corruptions: bool = False
) -> str:
    """Returns the command that runs the entry of `record`."""
    flags = record.fingerprint.flags
    if record.self_reported:
        return f"wastebench score FILE {flags} --dataset {datasets[0]} --seed N  # each N below {seeds}"
    command = format_evaluate_command(flags, datasets, seeds=seeds)
    return (
        command + (f" --shots {','.join(map(str, shots))}" if shots else "") + (" --corruptions" if corruptions else "")
    )


def make_unpublished_error(checkout: Checkout, names: Sequence[str]) -> WastebenchError:
    reason = "demo is synthetic" if "demo" in names else f"{names[0]} is not a published dataset"
    return WastebenchError(f"{reason}, so its runs can't be submitted. Evaluate on {', '.join(checkout.datasets)}.")


def _uses_other_images(fingerprint: Fingerprint) -> bool:
    """Whether the weights come from a run on another dataset, or from `--unlabeled` or `--extra-train`."""
    return bool(fingerprint.trained or fingerprint.pools)


def select_complete_runs(
    checkout: Checkout, runs: Sequence[StoredRun], requested: Sequence[str]
) -> dict[Experiment, list[StoredRun]]:
    """Returns the runs to submit, among one entry's `runs`, on the `requested` datasets or else on all.

    It raises if seeds are missing. Incomplete few-shot runs are only reported, if there are other results to submit.
    """
    published = [run for run in runs if run.record.registered_dataset and run.fingerprint.dataset in checkout.datasets]
    if not published and not requested:
        raise make_unpublished_error(checkout, [run.fingerprint.dataset for run in runs])
    eligible = [run for run in published if not _uses_other_images(run.fingerprint)]
    if published and not eligible:
        raise WastebenchError(
            f"{runs[0].label} can't be submitted: the leaderboard ranks models that were trained on the dataset's own "
            "training set alone. Run `wastebench evaluate` on it, without --unlabeled and --extra-train."
        )
    complete: dict[Experiment, list[StoredRun]] = {}
    incomplete = []
    for dataset in requested or dict.fromkeys(run.fingerprint.dataset for run in eligible):
        runs_by_shots = group_runs(
            (run for run in eligible if run.fingerprint.dataset == dataset), lambda run: run.fingerprint.shots
        )
        full_runs = runs_by_shots.pop(None, [])
        if selected := _select_seeds(checkout, full_runs, MIN_SEEDS, MAX_SEEDS):
            complete[Experiment(dataset)] = selected
        elif full_runs or not runs_by_shots:
            incomplete.append(dataset)
        few_shot = {
            Experiment(dataset, shots): _select_seeds(checkout, runs_by_shots.get(shots, []), DRAW_COUNT, DRAW_COUNT)
            for shots in SHOT_COUNTS
        }
        if all(few_shot.values()):
            complete |= few_shot
        elif runs_by_shots:
            command = format_command(runs[0].record, [dataset], DRAW_COUNT, SHOT_COUNTS)
            message = f"The few-shot runs on {dataset} are incomplete, so they can't be submitted. Run `{command}`."
            if not full_runs and (requested or all(run.fingerprint.shots for run in eligible)):
                raise WastebenchError(message)
            print_notice(message)
    if incomplete:
        raise WastebenchError(
            f"{', '.join(incomplete)} needs seeds 0 to {MIN_SEEDS - 1} of one fingerprint, "
            "on all test sets of this checkout's manifest. "
            f"Run `{format_command(runs[0].record, incomplete, MIN_SEEDS)}`, or choose datasets with --dataset."
        )
    return complete


def _select_seeds(checkout: Checkout, runs: Sequence[StoredRun], min_count: int, max_count: int) -> list[StoredRun]:
    """Returns one seed group's consecutive seeds from 0, or nothing if there are fewer than `min_count`."""

    def take_consecutive_seeds(seed_group: list[StoredRun]) -> list[StoredRun]:
        consecutive = [run for seed, run in enumerate(seed_group[:max_count]) if run.fingerprint.seed == seed]
        return consecutive if len(consecutive) >= min_count else []

    usable = [
        run
        for run in runs
        if run.fingerprint.manifest_digest == (manifest := checkout.datasets[run.fingerprint.dataset][1]).digest
        and set(manifest.test_sets) <= run.record.scores.keys()
    ]
    return take_consecutive_seeds(
        usable and select_seed_group(usable, lambda group: bool(take_consecutive_seeds(group)))
    )


def find_repeated_runs(submission: Submission) -> dict[Experiment, list[StoredRun]]:
    """Returns, for each experiment that has them, the newest local runs with its seeds, code and settings."""
    runs = [
        run
        for run in list_stored_runs()
        if run.fingerprint.entry == submission.label
        and run.fingerprint.split == "test"
        and not (run.record.self_reported or run.record.inputs_changed or _uses_other_images(run.fingerprint))
    ]
    repeated: dict[Experiment, list[StoredRun]] = {}
    for experiment, submitted in submission.experiments.items():
        matches = (
            run
            for run in runs
            if (run.fingerprint.manifest_digest, run.fingerprint.shots) == (submitted.manifest_digest, experiment.shots)
            and (run.fingerprint.code[:CODE_DIGEST_LENGTH], run.fingerprint.settings)
            == (submitted.code, submitted.settings)
        )
        for seed_group in group_runs(matches, lambda run: run.fingerprint.seed_group).values():
            runs_by_seed = group_runs(seed_group, lambda run: run.fingerprint.seed)
            if all(run.seed in runs_by_seed for run in submitted.runs):
                repeated.setdefault(experiment, [runs_by_seed[run.seed][0] for run in submitted.runs])
    return repeated
