"""Calls a model's `export`, and checks each file against the run's predictions. For worker processes only."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from statistics import median
from timeit import timeit

import numpy as np

from ..datasets.dataset import Dataset
from ..datasets.manifest import Row
from ..execution.trial import MAX_LATENCY_IMAGES
from ..images.decoding import encode_png, open_image
from ..inference.abstention import (
    PROBABILITY_TOLERANCE,
    CalibrationData,
    SplitPredictions,
    compute_nearest_distances,
    l2_normalize,
)
from ..inference.features import embed_rows
from ..inference.model_loading import SavedModel
from ..metrics.model_output import predict_probabilities
from ..metrics.predictions import validate_probabilities
from ..plugin_api.protocols import Exported, ExportFormat, ExportRequest, ModelInput, Precision
from ..utils.console import create_progress_bar, print_notice
from ..utils.errors import WastebenchError, format_error
from ..utils.hardware import map_in_threads
from ..utils.locks import hold_cache_leases
from .client_code import bind_preprocessing
from .record import INT8_FILES, MODEL_FILES, CheckedFile, describe_images
from .runtime import ExportedModel, Outputs, get_max_input_size

MIN_AGREEMENT = 0.99
MIN_QUANTIZED_AGREEMENT = 0.9  # for a run at reduced precision
DISTANCE_TOLERANCE = 0.01
MAX_INT8_ACCURACY_LOSS = 0.005  # above it, weight-only quantization is tried too
CALIBRATION_IMAGE_COUNT = 100


@dataclass(frozen=True)
class ConversionJob:
    runtime: ExportFormat
    directory: Path
    dataset: Dataset
    checked_set: str
    checked_rows: list[Row]
    expected: np.ndarray | None  # the run's probabilities on `checked_rows`, if it stores them
    class_order: tuple[int, ...]  # the run's class index for each output index
    precision: Precision | None = None  # if set, only this file is written
    calibration_data: CalibrationData = field(default_factory=lambda: CalibrationData({}))

    @property
    def is_reordered(self) -> bool:
        return list(self.class_order) != sorted(self.class_order)

    @property
    def training_rows(self) -> list[Row]:
        """The shuffled training split, which is empty for some zero-shot runs."""
        return self.dataset.get_shuffled_rows("train") if "train" in self.dataset.manifest.splits else []


@dataclass(frozen=True)
class ConversionResult:
    inputs: list[ModelInput]
    files: list[tuple[CheckedFile, SplitPredictions]]
    has_distance: bool
    run_accuracy: float


def can_export(saved_model: SavedModel) -> bool:
    return callable(getattr(saved_model.load(), "export", None))


@hold_cache_leases()
def convert_model(saved_model: SavedModel, job: ConversionJob) -> ConversionResult:
    if (expected := job.expected) is None:
        images = job.dataset.get_images(job.checked_rows)
        expected = predict_probabilities(saved_model.load(), images, saved_model.class_names)
        job = replace(job, expected=expected)
    precision = job.precision or "fp32"
    file = job.directory / (MODEL_FILES if precision == "fp32" else INT8_FILES)[job.runtime]
    exported = _write_model_file(saved_model, job, file, precision)
    checked, predictions = _check_model_file(job, file, exported)
    if precision == "fp32":
        _require_parity(saved_model, job, exported, checked, predictions.distance)
    files = [(checked, predictions)]
    if job.precision is None and job.runtime == "litert":
        files.append(_write_int8_file(saved_model, job, checked))
    elif job.precision is None and checked.precision == "fp32":
        files += _write_optional_int8_file(saved_model, job, checked)
    run_accuracy = np.mean(expected.argmax(axis=1) == job.dataset.manifest.get_labels(job.checked_rows))
    return ConversionResult(list(exported.inputs), files, predictions.distance is not None, run_accuracy)


def _require_parity(
    saved_model: SavedModel, job: ConversionJob, exported: Exported, file: CheckedFile, distances: np.ndarray | None
) -> None:
    min_agreement = MIN_QUANTIZED_AGREEMENT if exported.was_rounded else MIN_AGREEMENT
    if file.agreement < min_agreement:
        remedy = " If the model's `export` ignores `request.class_order`, add --reset class-order."
        raise WastebenchError(
            f"{file.name} matches the run's prediction on {file.agreement:.1%} of the "
            f"{describe_images(job.checked_set, len(job.checked_rows))}, "
            f"but {min_agreement:.0%} is required. Nothing was exported." + (remedy if job.is_reordered else "")
        )
    if distances is not None and not exported.was_rounded:
        errors = np.abs(distances - _get_expected_distances(saved_model, job))
        if np.mean(errors <= DISTANCE_TOLERANCE) < min_agreement:
            raise WastebenchError(
                f"The distances of {file.name} differ from those of the model's `embed`. Nothing was exported."
            )


def _get_expected_distances(saved_model: SavedModel, job: ConversionJob) -> np.ndarray:
    if (predictions := job.calibration_data.sets.get(job.checked_set)) and predictions.distance is not None:
        return predictions.distance
    if (references := job.calibration_data.references) is None:
        raise WastebenchError("A model's `export` may write a `distance` output only if `request.references` is set.")
    return compute_nearest_distances(embed_rows(saved_model.load(), job.dataset, job.checked_rows), references)


def _write_model_file(saved_model: SavedModel, job: ConversionJob, file: Path, precision: Precision) -> Exported:
    print_notice(f"Writing {file.name}" + (f" with {precision}" if precision == "int8 weights" else ""))
    calibration = job.dataset.get_images(job.training_rows[:CALIBRATION_IMAGE_COUNT])
    class_order = job.class_order if job.is_reordered else None
    references = None if job.calibration_data.references is None else l2_normalize(job.calibration_data.references)
    exported = saved_model.load().export(
        ExportRequest(job.runtime, file, precision, calibration, references, class_order)
    )
    if not (isinstance(exported, Exported) and exported.inputs and file.is_file()):
        raise WastebenchError("A model's `export` must write `request.file`, and return a `wastebench.Exported`.")
    return exported


def _check_model_file(job: ConversionJob, file: Path, exported: Exported) -> tuple[CheckedFile, SplitPredictions]:
    """Run `file` on the images' original bytes, through the README's preprocessing."""
    assert job.expected is not None
    model, rows = ExportedModel(file, exported.inputs), job.checked_rows
    preprocess = bind_preprocessing(job.runtime, exported.inputs)
    read_image = partial(_read_image, job.dataset, get_max_input_size(exported.inputs))
    with create_progress_bar(f"Checking {file.name}", len(rows)) as bar:

        def generate_feeds() -> Iterator[Outputs]:
            for feed in map_in_threads(lambda row: preprocess(read_image(row)), rows, 1):
                yield feed
                bar.update()

        outputs = model.run_inference(generate_feeds())
    probabilities = validate_probabilities(outputs["probabilities"], *job.expected.shape)
    probabilities = probabilities[:, np.argsort(job.class_order)]  # back to the run's class order
    predicted_classes = probabilities.argmax(axis=1)
    # Where the run's top probabilities are tied, either class agrees.
    agrees = job.expected[np.arange(len(rows)), predicted_classes] >= job.expected.max(axis=1) - PROBABILITY_TOLERANCE
    correct = predicted_classes == job.dataset.manifest.get_labels(rows)

    def measure_latency(data: bytes) -> float:
        return timeit(lambda: model.run_inference([preprocess(data)]), number=1)

    checked = CheckedFile(
        name=file.name,
        precision=exported.precision,
        size_bytes=sum(part.stat().st_size for part in file.parent.glob(f"{file.name}*")),
        agreement=agrees.mean(),
        accuracy=correct.mean(),
        correct=correct.tolist(),
        latency_seconds=median(measure_latency(read_image(row)) for row in rows[:MAX_LATENCY_IMAGES]),
    )
    distances = outputs["distance"][:, 0] if "distance" in outputs else None
    return checked, SplitPredictions(probabilities.max(axis=1), correct, distances)


def _read_image(dataset: Dataset, image_size: int, row: Row) -> bytes:
    """Return the original file or, since the README's code takes no box, a PNG of the crop that the run decoded."""
    data = dataset.store.read(row.sha256)
    if box := [int(edge) for edge in row.box.split()]:
        return encode_png(open_image(data, image_size, box).to_array(box=box))
    return data


def _write_optional_int8_file(
    saved_model: SavedModel, job: ConversionJob, fp32_file: CheckedFile
) -> list[tuple[CheckedFile, SplitPredictions]]:
    """Return the int8 file, or nothing if it fails or is no smaller. A plugin need not write int8 ONNX."""
    name = INT8_FILES[job.runtime]
    try:
        file, predictions = _write_int8_file(saved_model, job, fp32_file)
        if file.precision != "fp32" and file.size_bytes < fp32_file.size_bytes:
            return [(file, predictions)]
        print_notice(f"Omitting {name}, since quantization doesn't make this model smaller.")
    except Exception as error:  # the quantizer's and the runtime's errors have no narrower base class
        print_notice(f"Omitting {name}, since this model can't be quantized ({format_error(error)[:150]}).")
    for path in job.directory.glob(f"{name}*"):
        path.unlink()
    return []


def _write_int8_file(
    saved_model: SavedModel, job: ConversionJob, fp32_file: CheckedFile
) -> tuple[CheckedFile, SplitPredictions]:
    """Prefer full-integer quantization, which is faster. Fall back to weight-only if it fails or is less accurate."""
    file = job.directory / INT8_FILES[job.runtime]

    def write_and_check(precision: Precision) -> tuple[CheckedFile, SplitPredictions]:
        return _check_model_file(job, file, _write_model_file(saved_model, job, file, precision))

    def get_score(checked: CheckedFile) -> float:
        return checked.agreement if job.checked_set == "train" else checked.accuracy

    if not job.training_rows:
        return write_and_check("int8 weights")  # which needs no calibration
    try:
        int8_file, predictions = write_and_check("int8")
    except Exception as error:  # the converter's and the runtime's errors have no narrower base class
        print_notice(f"Can't quantize the activations to int8 ({format_error(error)[:150]}).")
        return write_and_check("int8 weights")
    if int8_file.precision != "int8" or get_score(int8_file) >= get_score(fp32_file) - MAX_INT8_ACCURACY_LOSS:
        return int8_file, predictions
    metric = "agreement" if job.checked_set == "train" else "validation accuracy"
    print_notice(
        f"With int8 activations, {metric} falls from {get_score(fp32_file):.1%} to {get_score(int8_file):.1%}."
    )
    backup_path = file.replace(job.directory / "int8-backup")
    if get_score((weights_only := write_and_check("int8 weights"))[0]) > get_score(int8_file):
        backup_path.unlink()
        return weights_only
    backup_path.replace(file)
    return int8_file, predictions
