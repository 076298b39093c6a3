"""The record of a finished run (`result.json`) and its per-epoch log (`epochs.jsonl`)."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel

from ..datasets.options import DatasetOrigin
from ..fingerprint.identity import FORMAT_1_CODE, Fingerprint
from ..metrics.scoring import Scores
from ..utils.credentials import redact_text, strip_url_credentials
from ..utils.files import read_record, write_text

FORMAT = 3
ARTIFACTS = "artifacts"
RECORD_FILE = f"{ARTIFACTS}/result.json"
EPOCHS_FILE = "epochs.jsonl"
FORMAT_2_EPOCHS_FILE = "epochs.json"  # one JSON array


class RunRecord(BaseModel):
    format: Literal[3] = 3
    fingerprint: Fingerprint
    inputs_changed: bool = False  # a fingerprinted file changed during the run, so the run is never reused
    self_reported: bool = False

    registered_dataset: bool
    origin: DatasetOrigin | None = None
    family: str = ""
    pretraining: str = ""
    code_url: Annotated[str, AfterValidator(strip_url_credentials)] = ""
    checkpoint: Annotated[str, AfterValidator(redact_text)] | None = None
    wastebench: str = ""  # the package version
    hardware: str = ""
    used_gpu: bool = False

    class_names: list[str]
    scores: dict[str, Scores]
    model_size_bytes: int | None
    train_seconds: float | None
    shared_cores: bool = False
    images_per_second: dict[str, float] = {}
    latency_seconds: float | None = None
    parameter_count: int | None = None
    warnings: list[str] = []  # about the data or the training; formats 1 and 2 stored none

    @property
    def versions(self) -> dict[str, str]:
        return ({"wastebench": self.wastebench} if self.wastebench else {}) | self.fingerprint.libraries

    @property
    def reported_sets(self) -> list[str]:
        return [name for name in self.scores if name != "val" or self.fingerprint.split == "val"]

    def write(self, run_directory: Path) -> None:
        write_text(run_directory / RECORD_FILE, self.model_dump_json(indent=1))

    @classmethod
    def read(cls, run_directory: Path) -> Self:
        return read_record(
            run_directory / RECORD_FILE, FORMAT, lambda stored: cls.model_validate(_migrate_record(stored))
        )


def _migrate_record(stored: dict[str, Any]) -> dict[str, Any]:
    if stored["format"] == 1:
        return _migrate_format_1(stored)
    return stored | {"format": FORMAT} if stored["format"] == 2 else stored


def _migrate_format_1(old: dict[str, Any]) -> dict[str, Any]:
    """Format 1 stored the fingerprint's fields at the top level, and one digest for all code."""
    code = {FORMAT_1_CODE: old["code"]} if old["code"] else {}
    model = {"name": old["model"], "settings": old["settings"], "code": code, "libraries": old["versions"]}
    return old | {"format": FORMAT, "fingerprint": old | {"model": model, "augmentation": {"name": old["augment"]}}}


def append_epoch(run_directory: Path, epoch: dict[str, Any], is_first_of_attempt: bool) -> None:
    """Appends `epoch` to the log. An attempt's first epoch supersedes earlier attempts' epochs from that number on."""
    line = json.dumps(epoch | {"first_of_attempt": is_first_of_attempt})
    with (run_directory / EPOCHS_FILE).open("ab") as stream:
        stream.write(f"\n{line}".encode())  # the leading newline terminates a line that a kill truncated


def read_epochs(run_directory: Path) -> list[dict[str, Any]]:
    """Returns the logged epochs that no later attempt has superseded."""
    epochs: list[dict[str, Any]] = []
    with suppress(FileNotFoundError, ValueError):
        epochs = json.loads((run_directory / FORMAT_2_EPOCHS_FILE).read_bytes())
    with suppress(FileNotFoundError):
        for line in (run_directory / EPOCHS_FILE).read_bytes().splitlines():
            with suppress(ValueError):  # an empty or truncated line
                epoch = json.loads(line)
                if epoch.pop("first_of_attempt"):
                    epochs = [earlier for earlier in epochs if earlier["epoch"] < epoch["epoch"]]
                epochs.append(epoch)
    return epochs
