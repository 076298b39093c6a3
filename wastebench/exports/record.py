"""The file names of an export, and the schema of its `export.json`."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BaseModel, Field

from ..datasets.manifest import HOLDOUT
from ..inference.abstention import AbstentionRule, Outcome
from ..plugin_api.protocols import ExportFormat, ModelInput, Precision
from ..utils.console import format_bytes, format_latency
from ..utils.credentials import redact_text
from ..utils.errors import WastebenchError
from ..utils.files import read_record

FORMAT = 2  # format 1 has no `selected`, and its default file is the fp32 one
RECORD_FILE = "export.json"
LABELS_FILE = "labels.txt"
DIGESTS_FILE = "training-hashes.npz"
README_FILE = "README.md"
MODEL_FILES = {"onnx": "model.onnx", "litert": "model.tflite"}
INT8_FILES = {"onnx": "model-int8.onnx", "litert": "model-int8.tflite"}


def check_format(runtime: str | None) -> None:
    if runtime is not None and runtime not in MODEL_FILES:
        raise WastebenchError(f"--format is {' or '.join(MODEL_FILES)}, not {runtime!r}.")


def get_calibration_file_name(model_name: str) -> str:
    """Return the name of the file with `model_name`'s validation predictions. `CALIBRATION_FILE` has the run's."""
    return f"evidence-{model_name}.npz"


def describe_images(name: str, count: int) -> str:
    adjectives = {"val": "validation", "train": "training", HOLDOUT: "held-out"}
    return f"{count:,} {adjectives.get(name, 'test')} images"


class CheckedFile(BaseModel):
    """An exported model file and its metrics on the checked split."""

    name: str
    precision: Precision
    size_bytes: int
    agreement: float  # with the run's predictions
    accuracy: float
    sure: tuple[float, float | None] | None = None  # the `fractions` of `counts`
    counts: Outcome | None = None  # under the abstention rule
    latency_seconds: float
    correct: list[bool] = Field(default=[], exclude=True, repr=False)  # by checked image, in id order; not stored

    def format_cells(self) -> list[str]:
        percentages = (f"{fraction:.1%}" for fraction in (self.agreement, self.accuracy))
        return [
            self.name,
            self.precision,
            format_bytes(self.size_bytes),
            *percentages,
            format_latency(self.latency_seconds),
        ]


class ExportRecord(BaseModel):
    format: Literal[1, 2] = 2
    runtime: ExportFormat
    wastebench: str  # the version that wrote the export
    run_id: str
    entry: Annotated[str, AfterValidator(redact_text)]  # a released export may hold a credential here
    dataset: str
    class_names: list[str] = Field(min_length=1)
    inputs: list[ModelInput] = Field(min_length=1)
    rule: AbstentionRule | None = None
    references_bytes: int = 0  # in each model file
    checked_set: str  # "val", unless the run has no validation split
    n_checked: int
    run_accuracy: float  # on that set
    hardware: str  # on which the latencies were measured
    files: list[CheckedFile]
    selected: str | None = None  # the name of the file that `predict`, `test` and the clients use by default
    directory: Path | None = Field(default=None, exclude=True)  # set by `export`, so that `predict` takes the record

    @property
    def checked_images(self) -> str:
        return describe_images(self.checked_set, self.n_checked)

    def write(self, directory: Path) -> None:
        (directory / RECORD_FILE).write_text(self.model_dump_json(indent=1), encoding="utf-8")

    @classmethod
    def read(cls, directory: Path) -> Self:
        error_message = "is corrupt, or not from `wastebench export`"
        return read_record(directory / RECORD_FILE, FORMAT, cls.model_validate, error_message)
