"""Finds an export on disk, and runs its model file in ONNX Runtime or LiteRT."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self
from zipfile import BadZipFile

import numpy as np

from ..images.resizing import Resizing
from ..images.sequences import Images
from ..inference.abstention import CALIBRATION_FILE, OUT_OF_FOLD, AbstentionRule, CalibrationData, Outcome
from ..inference.model_loading import SavedModel
from ..plugin_api.protocols import ExportRequest, ModelInput
from ..plugin_api.specs import ModelSpec
from ..utils.console import SHORT_ID_LENGTH, print_notice
from ..utils.errors import WastebenchError, format_error
from ..utils.hardware import cores
from .record import INT8_FILES, MODEL_FILES, RECORD_FILE, ExportRecord, get_calibration_file_name

MODEL_NAMES = (*MODEL_FILES.values(), *INT8_FILES.values())

Outputs = dict[str, np.ndarray]


def get_max_input_size(inputs: Sequence[ModelInput]) -> int:
    """Return the largest size to which any of `inputs` scales an image."""
    return max(model_input.resizing.scaled(max(model_input.size)) for model_input in inputs)


class _Unresized(Resizing):
    """Skips resizing, which an ONNX export does itself. A JPEG is still decoded at a reduced size."""

    def apply(self, image: Any, size: tuple[int, int]) -> Any:
        return image


class ExportedModel:
    """Gives an exported file the interface of a model. For worker processes only."""

    def __init__(self, file: Path, inputs: Sequence[ModelInput]) -> None:
        self._inputs, self._is_onnx = inputs, file.suffix == ".onnx"
        self._last_outputs: tuple[list[str], Outputs] = ([], {})
        try:
            self._run = (_open_onnx_session if self._is_onnx else _open_litert_interpreter)(file)
        except Exception as error:  # ONNX Runtime's errors have no narrower base class
            raise WastebenchError(f"Can't open {file.name}: {format_error(error)}") from error

    @classmethod
    def load(cls, file: Path) -> Self:
        return cls(file, ExportRecord.read(file.parent).inputs)

    def _generate_feeds(self, images: Images) -> Iterator[Outputs]:
        if self._is_onnx:
            return ({"image": image} for image in images.resized(_Unresized()).stream(get_max_input_size(self._inputs)))
        streams = [images.resized(model_input.resizing).stream(model_input.size) for model_input in self._inputs]
        names = ExportRequest.input_names(len(streams))
        return (
            {name: image[None] for name, image in zip(names, resized_images, strict=True)}
            for resized_images in zip(*streams, strict=True)
        )

    def run_inference(self, feeds: Iterable[Outputs]) -> Outputs:
        """Each of `feeds` holds one preprocessed image. Each output has one row per image."""
        rows = [self._run(feed) for feed in feeds]
        return {name: np.stack([row[name].ravel() for row in rows]) for name in rows[0]}

    def compute_outputs(self, images: Images) -> Outputs:
        outputs = self.run_inference(self._generate_feeds(images))
        self._last_outputs = images.keys, outputs
        return outputs

    def predict_proba(self, images: Images) -> np.ndarray:
        return self.compute_outputs(images)["probabilities"]

    def compute_distances(self, images: Images) -> np.ndarray | None:
        keys, outputs = self._last_outputs
        distances = (outputs if keys == images.keys else self.compute_outputs(images)).get("distance")
        return None if distances is None else distances[:, 0]


def _open_onnx_session(file: Path) -> Callable[[Outputs], Outputs]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = cores()
    options.add_session_config_entry(
        "session.intra_op.allow_spinning", "0"
    )  # spinning would starve the decoding threads
    session = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return lambda feed: dict(zip(names, session.run(None, feed), strict=True))


def _open_litert_interpreter(file: Path) -> Callable[[Outputs], Outputs]:
    from ai_edge_litert.interpreter import Interpreter

    runner = Interpreter(str(file), num_threads=cores()).get_signature_runner()
    return lambda feed: runner(**feed)


@dataclass(frozen=True)
class StoredExport:
    file: Path
    record: ExportRecord

    @classmethod
    def find(cls, text: str) -> Self | None:
        """Return the export whose directory or model file is the path `text`, or None if it is neither."""
        path, is_file = Path(text).expanduser(), os.path.isfile  # unlike Path.is_file, it never raises
        is_model_file = path.name in MODEL_NAMES and is_file(path)
        directory = path.parent if is_model_file else path
        if not is_file(directory / RECORD_FILE):
            if is_model_file or any(is_file(directory / name) for name in MODEL_NAMES):
                raise WastebenchError(
                    f"{directory} has no {RECORD_FILE}. Copy the entire directory that `export` wrote."
                )
            return None
        record = ExportRecord.read(directory)
        if is_model_file:
            return cls(path, record)
        # A deployment may keep only one of the files.
        names = MODEL_FILES[record.runtime], INT8_FILES[record.runtime]
        files = [directory / name for name in sorted(names, key=lambda name: name != record.selected)]
        if not (file := next(filter(is_file, files), None)):
            raise WastebenchError(f"{files[0]} is missing. Export the run again.")
        return cls(file, record)

    def __str__(self) -> str:
        record = self.record
        return f"{self.file}, from run {record.run_id[:SHORT_ID_LENGTH]} ({record.entry} on {record.dataset})"

    @property
    def saved_model(self) -> SavedModel:
        return SavedModel(self.file.absolute(), tuple(self.record.class_names), ModelSpec("export", ExportedModel))

    def get_rule(self, accuracy: float | None) -> AbstentionRule | None:
        """Return the stored abstention rule, or a new one for `accuracy`. Its outcomes are those of `self.file`."""
        if accuracy is not None:
            return self._select_thresholds(accuracy)
        if not (rule := self.record.rule):
            return None
        counts = {}
        for file in self.record.files:
            if file.name == self.file.name and file.sure:
                counts["val"] = file.counts or _restore_counts(self.record.n_checked, *file.sure)
        if rule.confidence_level is None:
            print_notice("This export's thresholds may miss their target on new images. Export the run again.")
        elif counts and self.file.name in INT8_FILES.values():
            print_notice(
                f"The thresholds were selected for the run. To select them for {self.file.name}, add --accuracy."
            )
        return rule.with_counts(counts)

    def _select_thresholds(self, accuracy: float) -> AbstentionRule:
        is_file_specific = (file := self.file.with_name(get_calibration_file_name(self.file.name))).is_file()
        if not is_file_specific and not (file := self.file.with_name(CALIBRATION_FILE)).is_file():
            raise WastebenchError(f"--accuracy needs {file}, which is missing. Export the run again.")
        try:
            calibration_data = CalibrationData.load(file)
        except ValueError, KeyError, EOFError, BadZipFile:
            raise WastebenchError(f"{file} is corrupt. Export the run again.") from None
        if not calibration_data.sets.keys() & {"val", OUT_OF_FOLD}:
            raise WastebenchError(f"{self.record.dataset} has no validation images to select a threshold on.")
        if (val := calibration_data.sets.get("val")) and val.groups is None:
            print_notice("This export stores no groups, so its images count as independent. Export the run again.")
            calibration_data = CalibrationData({"val": replace(val, groups=np.arange(len(val.correct)))})
        rule = calibration_data.fit_rule(accuracy)
        if rule.max_distance is None:
            print_notice("Abstention uses confidence only. `export --accuracy` adds a distance threshold.")
        if is_file_specific:
            return rule
        print_notice(
            f"The thresholds are selected for the run, and the coverage and accuracy of {self.file.name} under them "
            "are unknown. `wastebench test --accuracy` measures them on labeled images."
        )
        return rule.with_counts({})


def _restore_counts(image_count: int, coverage: float, accuracy: float | None) -> Outcome:
    """Return the outcome of an export that stores only fractions."""
    accepted_count = round(coverage * image_count)
    return Outcome.from_counts(image_count, accepted_count, round((accuracy or 0) * accepted_count), accepted_count)
