"""Writes a run's export: its checked model files, `export.json`, calibration data, README and clients."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

from ..datasets.dataset import Dataset
from ..datasets.fetching import ensure_fetched
from ..datasets.reference import DEMO, DatasetReference, is_registered
from ..execution.worker import Worker
from ..fingerprint.identity import FORMAT_1_CODE
from ..inference.abstention import CALIBRATION_FILE, OUT_OF_FOLD, AbstentionRule, CalibrationData, SplitPredictions
from ..inference.calibration_data import (
    compute_references,
    load_calibration_data,
    read_confidences,
    read_stored_predictions,
)
from ..inference.leak_check import collect_training_images
from ..inference.model_loading import SavedModel, get_run_cache
from ..plugin_api.protocols import ExportFormat, Precision
from ..runs.storage import StoredRun
from ..selection.dataset_lookup import find_training_dataset, format_evaluate_command, get_published_dataset
from ..utils.console import print_notice
from ..utils.errors import WastebenchError
from ..utils.hardware import describe_hardware
from ..utils.locks import hold_cache_leases
from .client_code import CLIENT_FILES, read_client
from .conversion import ConversionJob, ConversionResult, can_export, convert_model
from .destination import list_changes, preserve_class_indices, read_previous_export, stage_export
from .readme import render_readme
from .record import DIGESTS_FILE, LABELS_FILE, README_FILE, ExportRecord, get_calibration_file_name
from .training_digests import TrainingDigests

ACCURACY_LOSS_THRESHOLD = 0.01
MAX_CHECKED_TRAINING_IMAGES = 300


@dataclass(frozen=True)
class ExportOptions:
    runtime: ExportFormat | None = None  # by default that of the export being replaced, or else ONNX
    accuracy: float | None = None  # the target selective accuracy
    out_of_fold: SplitPredictions | None = None  # if set, the only predictions that thresholds are selected on
    select_file: Callable[[ExportRecord], str] | None = None  # returns `selected`; by default the first file
    scores_section: Sequence[str] = ()  # Markdown blocks that replace the run's scores in the README
    checked_set: str | None = None  # by default "val", or else "train", or else the test set
    precision: Precision | None = None  # if set, of the only model file; by default there are fp32 and int8 files


@hold_cache_leases()
def measure_export(
    run: StoredRun, options: ExportOptions, *, trust: bool = False, worker: Worker | None = None
) -> ExportRecord:
    """Return the record of an export of `run`, with each file's size and latency. No file is kept."""
    with TemporaryDirectory() as directory:
        return _write_export(run, Path(directory), options, run.record.class_names, trust, worker)


def inherit_options(
    options: ExportOptions, previous: ExportRecord, out: Path, accuracy_reset_hint: str | None
) -> ExportOptions:
    """Fill the unset format and accuracy from `previous`. If `accuracy_reset_hint` is None, its accuracy is dropped."""
    if options.runtime is None:
        options = replace(options, runtime=previous.runtime)
        print_notice(f"Keeping --format {options.runtime} from the export in {out}.")
    if options.accuracy is None and previous.rule and accuracy_reset_hint:
        options = replace(options, accuracy=previous.rule.accuracy)
        print_notice(
            f"Keeping --accuracy {options.accuracy:g} from the export in {out}. To drop it, {accuracy_reset_hint}."
        )
    return options


@hold_cache_leases()
def export_run(
    run: StoredRun,
    out: Path,
    options: ExportOptions,
    *,
    overwrite: bool = False,
    reset: Sequence[str] = (),
    trust: bool = False,
    worker: Worker | None = None,
) -> ExportRecord:
    """Export `run` to `out`. An export there passes on the options that are neither given nor named in `reset`."""
    class_names = list(run.record.class_names)
    if previous := read_previous_export(out, overwrite):
        options = inherit_options(options, previous, out, None if "accuracy" in reset else "add --reset accuracy")
        if "class-order" not in reset:
            class_names = preserve_class_indices(class_names, previous.class_names)
        if class_names != list(run.record.class_names):
            print_notice(f"Keeping the class indices of the export in {out}. For the run's, add --reset class-order.")
    with stage_export(out, options.runtime or "onnx", previous, overwrite) as staging:
        record = _write_export(run, staging, options, class_names, trust, worker)
        TrainingDigests.compute(collect_training_images(run)).save(staging / DIGESTS_FILE)
    if previous:
        changes = list_changes(previous, record) or ["the run, options and class indices are unchanged"]
        print_notice("\n  ".join([f"Replaced the export in {out}:", *changes]))
    for file in record.files:
        if (loss := record.run_accuracy - file.accuracy) > ACCURACY_LOSS_THRESHOLD:
            print_notice(
                f"{file.name} is {100 * loss:.1f} points less accurate than the run on its {record.checked_images}."
            )
    print_notice(f"Exported to {out}. Its {README_FILE} has the code that runs it.")
    return record.model_copy(update={"directory": out.absolute()})


def _write_export(
    run: StoredRun, directory: Path, options: ExportOptions, class_names: list[str], trust: bool, worker: Worker | None
) -> ExportRecord:
    saved_model, accuracy = SavedModel.from_run(run, trust), options.accuracy
    with nullcontext(worker) if worker else Worker() as worker:
        if not saved_model.call(worker, can_export):
            raise WastebenchError(
                f"{run.fingerprint.model.name} can't be exported, since it has no `export` method. Networks and "
                "BACKBONE-HEAD models have one. `wastebench predict` can still use this run."
            )
        job = _plan_conversion(run, directory, options, class_names)
        calibration_data = _collect_calibration_data(run, job.dataset, options, saved_model, worker)
        rule = None if accuracy is None else calibration_data.fit_rule(accuracy)
        try:
            converted = saved_model.call(worker, convert_model, replace(job, calibration_data=calibration_data))
        except WastebenchError as error:
            if FORMAT_1_CODE not in run.fingerprint.model.code:
                raise
            raise WastebenchError(
                f"{error} An earlier wastebench made this run. Train it again: `{_format_retrain_command(run)}`."
            ) from None
    if accuracy is not None and calibration_data.references is not None and not converted.has_distance:
        print_notice("This model's export has no distance output, so abstention uses confidence only.")
        calibration_data = calibration_data.without_distances()
        rule = calibration_data.fit_rule(accuracy)
    _write_calibration_files(job, converted, calibration_data, rule)
    record = ExportRecord(
        runtime=job.runtime,
        wastebench=version("wastebench"),
        run_id=run.id,
        entry=run.fingerprint.entry,
        dataset=run.fingerprint.dataset_label,
        class_names=class_names,
        inputs=converted.inputs,
        rule=rule,
        references_bytes=0 if calibration_data.references is None else calibration_data.references.size,
        checked_set=job.checked_set,
        n_checked=len(job.checked_rows),
        run_accuracy=converted.run_accuracy,
        hardware=describe_hardware(),
        files=[file for file, _ in converted.files],
        selected=converted.files[0][0].name,
    )
    if options.select_file:
        record.selected = options.select_file(record)
    record.write(directory)
    labels = "".join(f"{' '.join(name.splitlines())}\n" for name in record.class_names)
    (directory / LABELS_FILE).write_bytes(labels.encode())
    for name in CLIENT_FILES[record.runtime]:
        (directory / name).write_bytes(read_client(name).encode())
    (directory / README_FILE).write_bytes(render_readme(record, run, job.dataset, options.scores_section).encode())
    return record


def _plan_conversion(run: StoredRun, directory: Path, options: ExportOptions, class_names: list[str]) -> ConversionJob:
    dataset = _get_training_dataset(run)
    available_sets = [*run.record.scores, *({"train"} & dataset.manifest.splits.keys())]
    name = options.checked_set or next(name for name in ("val", "train", *available_sets) if name in available_sets)
    if name == "train":  # the last rows, since the first ones calibrate the int8 file
        rows, expected = sorted(dataset.get_shuffled_rows(name)[-MAX_CHECKED_TRAINING_IMAGES:]), None
    else:
        rows, expected = list(dataset.get_split(name)), read_stored_predictions(run, name)[0]
    class_order = tuple(map(run.record.class_names.index, class_names))
    return ConversionJob(
        options.runtime or "onnx", directory, dataset, name, rows, expected, class_order, options.precision
    )


def _collect_calibration_data(
    run: StoredRun, dataset: Dataset, options: ExportOptions, saved_model: SavedModel, worker: Worker
) -> CalibrationData:
    if options.out_of_fold is None:
        return read_confidences(run) if options.accuracy is None else load_calibration_data(run, saved_model, worker)
    calibration_data = CalibrationData({OUT_OF_FOLD: options.out_of_fold})
    if options.accuracy is None or options.out_of_fold.distance is None:
        return calibration_data.without_distances()
    references = saved_model.call(worker, compute_references, dataset, get_run_cache(run))
    return replace(calibration_data, references=references)


def _write_calibration_files(
    job: ConversionJob, converted: ConversionResult, calibration_data: CalibrationData, rule: AbstentionRule | None
) -> None:
    """Save the held-out predictions of the run and of each file, and set each file's outcome under `rule`."""
    run_sets = calibration_data.sets
    CalibrationData(run_sets).save(job.directory / CALIBRATION_FILE)
    for file, predictions in converted.files:
        # The parity check shows that the run's out-of-fold predictions stand for an fp32 file's too.
        sets = {OUT_OF_FOLD: run_sets[OUT_OF_FOLD]} if file.precision == "fp32" and OUT_OF_FOLD in run_sets else {}
        if job.checked_set == "val" and "val" in run_sets:
            sets["val"] = replace(predictions, groups=run_sets["val"].groups)
            if rule:
                file.counts = rule.measure_outcome(sets["val"])
                file.sure = file.counts.fractions
        if sets:
            CalibrationData(sets).save(job.directory / get_calibration_file_name(file.name))


def _get_training_dataset(run: StoredRun) -> Dataset:
    """Return the dataset of `run`, fetching a published one if needed, since every export is checked on it."""
    base_name = DatasetReference.parse(run.fingerprint.dataset).base_name
    if not run.record.origin and base_name != DEMO and is_registered(base_name):
        ensure_fetched(get_published_dataset(run))
    if (dataset := find_training_dataset(run)) is None:
        raise WastebenchError(
            f"An export is checked on the run's validation images, and those of {run.fingerprint.dataset_label} "
            "are not available. Restore them, or export on the machine that trained the run."
        )
    return dataset


def _format_retrain_command(run: StoredRun) -> str:
    if origin := run.record.origin:
        return format_evaluate_command(run.fingerprint.flags, [origin.source], origin.reading)
    return format_evaluate_command(run.fingerprint.flags, [run.fingerprint.dataset])
