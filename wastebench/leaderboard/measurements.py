"""`measurements.json`: the latency and the exported size that a maintainer measured for verified submissions."""

from typing import Literal

from pydantic import BaseModel

from ..utils.files import read_record, write_text
from .checkout import Checkout

MEASUREMENTS_FILE = "measurements.json"
FORMAT = 1
LATENCY_METHOD = (
    "Latency is the median time to decode and classify one image, measured by the maintainers on the same images and "
    "the same idle processor for every verified entry. The entry is fitted on one image per class for this, so the "
    "figure omits the growth of an SVM or a forest with its training set. Entries in bf16 or fp16 are timed in fp32."
)


class Latency(BaseModel):
    entry: str  # the submission's label, so that the measurement can't pass to another entry in its directory
    key: str  # the fingerprint of the timed model; entries with equal keys share one measurement
    seconds: float


class Export(BaseModel):
    """The smallest exported file that passes the parity check."""

    digest: str  # of the experiment, as in `RerunRecord.parts`
    format: str
    precision: str
    size_bytes: int
    agreement: float  # the fraction of validation images on which it predicts the saved model's class


class Measurements(BaseModel):
    format: Literal[1] = 1
    hardware: str = ""  # of every latency
    latencies: dict[str, Latency] = {}  # by submission
    exports: dict[str, dict[str, Export]] = {}  # by submission and dataset


def read_measurements(checkout: Checkout) -> Measurements:
    file = checkout.leaderboard / MEASUREMENTS_FILE
    return read_record(file, FORMAT, Measurements.model_validate) if file.exists() else Measurements()


def write_measurements(checkout: Checkout, measurements: Measurements) -> None:
    ordered = {field: dict(sorted(getattr(measurements, field).items())) for field in ("latencies", "exports")}
    text = measurements.model_copy(update=ordered).model_dump_json(indent=1)
    write_text(checkout.leaderboard / MEASUREMENTS_FILE, text + "\n")
