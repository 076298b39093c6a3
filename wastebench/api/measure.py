"""`leaderboard --measure`: the latency and the exported size of verified submissions."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Literal, get_args

from ..execution.worker import Worker
from ..exports.conversion import MIN_QUANTIZED_AGREEMENT, can_export
from ..exports.writing import ACCURACY_LOSS_THRESHOLD, ExportOptions, measure_export
from ..inference.model_loading import SavedModel
from ..leaderboard import latency
from ..leaderboard.checkout import Checkout
from ..leaderboard.eligible_runs import find_repeated_runs
from ..leaderboard.measurements import Export, Latency, read_measurements, write_measurements
from ..leaderboard.verification import VerifiedSubmission, read_rerun_records, verify_submissions
from ..plugin_api.protocols import ExportFormat
from ..runs.storage import StoredRun
from ..utils.console import format_bytes, format_latency, print_notice
from ..utils.errors import WastebenchError
from ..utils.hardware import CPU_QUOTA_VARIABLE, cores, describe_hardware, get_available_cores, gpus
from ..utils.locks import hold_cache_leases

type Quantity = Literal["latency", "export", "all"]

MAX_EXPORTED_MODEL_BYTES = 100_000_000  # larger models take minutes each, so they are exported only if named


def measure_submissions(
    quantity: Quantity = "all",
    submissions: str | Sequence[str] = (),
    repo: str | Path | None = None,
    *,
    force: bool = False,
) -> None:
    """Measures the verified `submissions`, by default all, and stores each result in measurements.json at once.

    It skips what is already measured, unless `force` is set. It runs the entries' installed plugins.
    """
    if quantity not in get_args(Quantity.__value__):
        raise WastebenchError(f"--measure must be latency, export or all, not {quantity!r}.")
    checkout = Checkout.find(repo)
    names = [
        checkout.find_submission(name).name for name in ([submissions] if isinstance(submissions, str) else submissions)
    ]
    verified = [submission for submission in verify_submissions(checkout, datasets=()) if submission.is_reproduced]
    if unverified := set(names) - {submission.name for submission in verified}:
        raise WastebenchError(
            f"{min(unverified)} is not verified. Run `wastebench leaderboard --rerun {min(unverified)}`."
        )
    selected = [submission for submission in verified if not names or submission.name in names]
    failures: list[str] = []
    with Worker() as worker, hold_cache_leases():
        if quantity != "export":
            _measure_latencies(checkout, selected, worker, failures, force, is_complete=not names)
        if quantity != "latency":
            _measure_exports(checkout, selected, worker, failures, force, has_size_limit=not names)
    if failures:
        raise WastebenchError("\n".join(failures))


@contextmanager
def _collect_failure(failures: list[str], subject: str) -> Iterator[None]:
    try:
        yield
    except WastebenchError as error:
        failures.append(f"{subject} is not measured: {error}")
        print_notice(failures[-1])


def _measure_latencies(
    checkout: Checkout,
    submissions: Sequence[VerifiedSubmission],
    worker: Worker,
    failures: list[str],
    force: bool,
    is_complete: bool,
) -> None:
    """`is_complete` is whether `submissions` holds every verified one."""
    if gpus():
        raise WastebenchError("Latency is measured on the CPU. Hide the GPUs with CUDA_VISIBLE_DEVICES=-1.")
    if cores() < len(get_available_cores()):
        raise WastebenchError(f"Latency is measured on all cores. Unset {CPU_QUOTA_VARIABLE}.")
    measurements, hardware = read_measurements(checkout), describe_hardware()
    if measurements.hardware != hardware:
        if measurements.latencies and not (force and is_complete):
            raise WastebenchError(
                f"The stored latencies are from {measurements.hardware}, and this is {hardware}. "
                "Measure there, or replace all of them with --force and without --submission."
            )
        measurements.hardware, measurements.latencies = hardware, {}
    seconds_by_key = {} if force else {stored.key: stored.seconds for stored in measurements.latencies.values()}
    for verified in submissions:
        if not force and (stored := measurements.latencies.get(verified.name)) and stored.entry == verified.label:
            continue
        with _collect_failure(failures, f"The latency of {verified.name}"):
            job = latency.plan_timing_job(verified.submission, checkout.datasets[latency.DATASET][0])
            if (key := job.fingerprint.key) not in seconds_by_key:
                seconds_by_key[key] = round(latency.measure_entry_latency(job, worker), 6)
            measurements.latencies[verified.name] = Latency(entry=verified.label, key=key, seconds=seconds_by_key[key])
            write_measurements(checkout, measurements)
            print_notice(f"{verified.name}: {format_latency(seconds_by_key[key])}")


def _measure_exports(
    checkout: Checkout,
    submissions: Sequence[VerifiedSubmission],
    worker: Worker,
    failures: list[str],
    force: bool,
    has_size_limit: bool,
) -> None:
    """An export is checked against its model's predictions, so it needs a finished run with its saved model."""
    measurements, records = read_measurements(checkout), read_rerun_records(checkout)
    for verified in submissions:
        for experiment, (run, *_) in find_repeated_runs(verified.submission).items():
            digest = records[verified.name].parts.get(experiment.name)
            stored = measurements.exports.get(verified.name, {}).get(experiment.name)
            is_measured = not force and stored is not None and stored.digest == digest
            is_too_large = has_size_limit and (run.record.model_size_bytes or 0) > MAX_EXPORTED_MODEL_BYTES
            if not digest or experiment.shots or is_measured or is_too_large or not run.has_model:
                continue
            with _collect_failure(failures, f"The export of {verified.name} on {experiment.name}"):
                if export := _find_smallest_export(run, digest, worker):
                    measurements.exports.setdefault(verified.name, {})[experiment.name] = export
                    write_measurements(checkout, measurements)
                    size = format_bytes(export.size_bytes)
                    print_notice(f"{verified.name} on {experiment.name}: {size}, {export.format} {export.precision}")


def _find_smallest_export(run: StoredRun, digest: str, worker: Worker) -> Export | None:
    """Returns None for a model without an `export` method."""
    if not SavedModel.from_run(run).call(worker, can_export):
        return None
    exports, errors = [], []
    for runtime in get_args(ExportFormat):
        try:
            record = measure_export(run, ExportOptions(runtime), worker=worker)
        except WastebenchError as error:
            errors.append(error)
            continue
        exports += [
            Export(digest=digest, format=runtime, **file.model_dump(include={"precision", "size_bytes", "agreement"}))
            for file in record.files
            if file.agreement >= MIN_QUANTIZED_AGREEMENT
            and record.run_accuracy - file.accuracy <= ACCURACY_LOSS_THRESHOLD
        ]
    if errors and not exports:
        raise errors[0]
    return min(exports, key=lambda export: export.size_bytes, default=None)
