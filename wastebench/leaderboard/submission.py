"""The schema of `submission.json`. The file is untrusted input, so every field is bounded."""

import re
from operator import not_
from pathlib import Path
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, JsonValue, StringConstraints, model_validator

from ..fingerprint.identity import format_entry_label
from ..plugin_api.plugin_manager import MODEL_NAME_PATTERN, NAME_PATTERN

METADATA_FILE = "submission.json"
OS_METADATA_FILES = ".DS_Store"  # Finder writes it in any directory that it opens
BASELINE = "random"
MIN_SEEDS, MAX_SEEDS = 3, 20
SHOT_COUNTS = (1, 5, 16)
DRAW_COUNT = 5  # fixed, so that all few-shot entries train on the same images
MAX_FILE_BYTES = 1_000_000
MAX_UNPACKED_BYTES = 20_000_000
SCORES = ("accuracy", "f1_macro", "f1_weighted", "kappa")
DIRECTORY_NAME_PATTERN = re.compile(r"[a-z0-9][a-z0-9_.+-]{0,119}")

Name = Annotated[str, StringConstraints(pattern=f"^{NAME_PATTERN.pattern}$")]
Line = Annotated[str, StringConstraints(max_length=300, pattern=r"^[^\p{C}\p{Zl}\p{Zp}]*$")]
Url = Annotated[str, StringConstraints(max_length=300, pattern=r"^(https://[A-Za-z0-9._~:/?#&=+%-]+)?$")]
Seconds = Annotated[float, Field(ge=0, le=1e15)]


class _StrictModel(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class Costs(_StrictModel):
    model_size_bytes: Annotated[int, Field(ge=0, le=10**15)] | None
    train_seconds: Seconds | None
    latency_seconds: Seconds | None = None
    shared_cores: bool
    hardware: Line


class SubmittedRun(Costs):
    seed: int
    scores: dict[Name, dict[Name, float]]  # by test set
    corrupted_scores: dict[Name, dict[Name, float]] | None = Field(None, exclude_if=not_)  # by corruption


class SubmittedDataset(_StrictModel):
    version: Line
    manifest_digest: Line
    code: Line
    command: Annotated[str, StringConstraints(max_length=2000)]
    settings: dict[Name, JsonValue] | None = Field(None, max_length=200)  # every parameter; format 1 lacks them
    versions: dict[Name, Line]
    corruptions_version: Literal[1] | None = Field(None, exclude_if=not_)  # set if the runs have `corrupted_scores`
    runs: list[SubmittedRun] = Field(max_length=MAX_SEEDS)


class Experiment(NamedTuple):
    """A dataset's full training set, or its draws of `shots` images per class."""

    dataset: str
    shots: int | None = None

    @property
    def name(self) -> str:
        """The name of its directory in a submission, and its key in a verification record."""
        return f"{self.dataset}+{self.shots}-shot" if self.shots else self.dataset


class Submission(_StrictModel):
    format: Literal[1, 2, 3]
    model: Annotated[str, StringConstraints(pattern=f"^{MODEL_NAME_PATTERN.pattern}$")]
    augment: Name
    params: dict[Name, JsonValue] = Field(max_length=50)
    family: Line
    checkpoint: Line
    plugins: list[Line] = Field([], max_length=10)  # third-party distributions; formats 1 and 2 lack them
    author: Line
    code_url: Url
    pretraining: Line
    self_reported: bool  # the harness didn't run it, so didn't measure its size and time
    datasets: dict[Name, SubmittedDataset]
    few_shot: dict[Name, dict[int, SubmittedDataset]] = Field({}, exclude_if=not_)  # by dataset and shot count

    @model_validator(mode="after")
    def _check_experiments(self) -> Self:
        if not self.experiments:
            raise ValueError("it has results on no dataset")
        for dataset, by_shots in self.few_shot.items():
            if sorted(by_shots) != list(SHOT_COUNTS):
                raise ValueError(f"few_shot of {dataset} has the shot counts {sorted(by_shots)}, not {SHOT_COUNTS}")
        return self

    @property
    def label(self) -> str:
        return format_entry_label(self.model, self.augment, self.params)

    @property
    def experiments(self) -> dict[Experiment, SubmittedDataset]:
        return {Experiment(dataset): submitted for dataset, submitted in self.datasets.items()} | {
            Experiment(dataset, shots): submitted
            for dataset, by_shots in self.few_shot.items()
            for shots, submitted in by_shots.items()
        }


def get_submitted_predictions_file(directory: Path, experiment: Experiment, test_set: str, seed: int) -> Path:
    return directory / experiment.name / f"{test_set}-seed{seed}.csv.gz"
