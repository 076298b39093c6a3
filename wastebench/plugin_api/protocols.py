"""The interfaces that models and augmentations implement, and those that the harness passes to them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Protocol, Self

from ..images.resizing import SQUASH, Resizing

if TYPE_CHECKING:
    import numpy as np

    from ..images.sequences import Images, LabelledImages, TrainingImages, View
    from .specs import CodeVersion

ExportFormat = Literal["onnx", "litert"]
Precision = Literal["fp32", "int8", "int8 weights"]
WEIGHTS_SUFFIX = ".data"  # added to an ONNX file's name, for weights that are too large for it


class Cache(Protocol):
    """A `key` lists every setting that affects the result, as JSON values. Its first item is shown to the user.

    The model's code and libraries, the pixel pipeline and the hardware are added to it. `code` replaces the first
    two, for results that several models share.
    """

    def rows(
        self,
        key: list[object],
        images: Images,
        compute: Callable[[Images], np.ndarray],
        code: CodeVersion | None = None,
        *,
        chunk_size: int = 256,
    ) -> np.ndarray:
        """Return one row per image, such as its features. `compute` gets the uncached images, `chunk_size` at a time.

        A row that contains NaN or infinity is returned but never cached.
        """

    def folder(
        self, key: list[object], build: Callable[[Path], None], code: CodeVersion | None = None, *, trained: bool = True
    ) -> Path:
        """Return a directory that `build` fills once. Treat it as read-only.

        `--force` rebuilds it, and recomputes whatever the model caches after this call. Pass `trained=False` if
        `build` trains nothing, as in a format conversion, to keep it under `--force`.
        """


class TrainedEntry(Protocol):
    """The result of `Run.train_entry`."""

    @property
    def checkpoint(self) -> str | None:
        """The name of its model's pretrained weights."""

    def predict_proba(self, images: Images) -> np.ndarray:
        """Return validated probabilities, which are one-hot if its model returns only labels."""


class Run(Protocol):
    """The `run` argument of `fit`."""

    class_names: tuple[str, ...]
    class_descriptions: Mapping[str, Sequence[str]]  # the dataset's, if the model's spec has `reads_descriptions`
    shots: int | None  # the training images per class, in a few-shot run
    unlabeled: Images  # those of `--unlabeled` if the model's spec has `reads_unlabeled`; otherwise empty
    checkpoints: Path  # survives an interruption; removed when the run finishes

    @property
    def cache(self) -> Cache:
        """The run's cache. A model may keep a reference for `predict_proba`."""

    @property
    def epochs(self) -> list[tuple[int, dict[str, float]]]:
        """The logged epochs and their metrics, including those before an interruption."""

    def log_epoch(self, epoch: int, **metrics: float) -> None:
        """Add `metrics` to the run's learning curves. Call it just before writing that epoch's checkpoint."""

    def note(self, message: str) -> None:
        """Print `message` on stderr."""

    def train_entry(self, parameter_name: str) -> TrainedEntry:
        """Train the entry that the model's `EntryLabel` parameter `parameter_name` names, on this run's data and seed.

        It shares the cache with that entry's own runs. Its training and its predictions count as training time.
        """


class Model(Protocol):
    """Built as `Model(seed=..., **params)`; its typed keywords become `--param`.

    It may also have `embed(images)`, `use_cache(cache)`, `parameter_count()`, a `checkpoint` name, and a class method
    `ignored_parameters(settings)` that names those which have no effect under these settings. With
    `export(request: ExportRequest) -> Exported`, a loaded model can be written as ONNX or LiteRT.

    A model that returns only labels has `predict(images)`, which returns class names or indices, instead of
    `predict_proba`. A model that runs on another machine sets `is_remote = True`.
    """

    def fit(self, train: TrainingImages, val: LabelledImages, run: Run) -> None: ...

    def predict_proba(self, images: Images) -> np.ndarray:
        """Return one row per image and one column per class, in the order of `run.class_names`."""

    def save(self, folder: Path) -> None:
        """Write everything that `load` needs to `folder`, whose size is reported as the model size."""

    @classmethod
    def load(cls, folder: Path) -> Self: ...


class Augmentation(Protocol):
    """Built as `Augmentation(**params)`."""

    def views(self) -> Sequence[View]:
        """Return the transforms. An epoch applies each to every training image once."""


@dataclass(frozen=True)
class ModelInput:
    """The size and resizing of one image input of a model."""

    size: tuple[int, int]  # height and width
    resizing: Resizing = SQUASH


@dataclass(frozen=True)
class ExportRequest:
    format: ExportFormat
    file: Path  # the output path
    precision: Precision
    calibration: Images  # a sample of the training images
    references: np.ndarray | None = None  # L2-normalized embeddings, if the file should also output `distance`
    class_order: Sequence[int] | None = None  # if set, the file outputs `probabilities[class_order]`

    @staticmethod
    def input_names(count: int) -> list[str]:
        """Return the input names of a LiteRT file with `count` inputs. An ONNX file has only the first."""
        return ["image", *(f"image_{number}" for number in range(2, count + 1))]


@dataclass(frozen=True)
class Exported:
    inputs: Sequence[ModelInput]
    precision: Precision = "fp32"  # of the file that was written
    was_rounded: bool = False  # whether the run used reduced precision, which other runtimes don't reproduce
