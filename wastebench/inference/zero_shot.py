"""Builds a saved model from class names alone, for `predict --classes`."""

import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..datasets.dataset import Dataset
from ..datasets.manifest import Manifest
from ..datasets.store import ImageStore
from ..execution.job import Job, train_model
from ..execution.planning import resolve_entries
from ..execution.worker import Worker
from ..runs.storage import MODEL_DIRECTORY
from ..utils import locks
from ..utils.errors import WastebenchError
from ..utils.files import remove_path
from ..utils.paths import get_state_directory, make_data_directory
from ..utils.tables import normalize_name
from .model_loading import SavedModel

MAX_CLASSES = 1000


def parse_class_names(classes: str | Sequence[str]) -> tuple[str, ...]:
    """Return the names in `classes`, a sequence or a comma-separated string."""
    parts = classes.split(",") if isinstance(classes, str) else classes
    names = tuple(name for part in parts if (name := " ".join(str(part).split())))
    if not 2 <= len(names) == len(set(map(normalize_name, names))) <= MAX_CLASSES:
        raise WastebenchError(
            f"--classes takes 2 to {MAX_CLASSES:,} different names, such as glass,metal, not {','.join(names)!r:.80}."
        )
    return names


@contextmanager
def build_zero_shot_model(
    model: str, params: Mapping[str, Any], class_names: tuple[str, ...], worker: Worker
) -> Iterator[SavedModel]:
    """Yield the entry `model`, fitted without images. Its files are removed on exit."""
    entries, failures = resolve_entries([model], ["none"], params)
    if failures:
        raise WastebenchError(failures[0])
    if len(entries) > 1:
        raise WastebenchError(f"{model!r} sweeps over {len(entries)} entries. Give each parameter one value.")
    (entry,) = entries
    if entry.model.needs_training:
        raise WastebenchError(
            f"{entry.model.name} learns its classes from training images. Omit --classes to use one of its runs, "
            "or name a zero-shot model such as siglip2-zeroshot."
        )
    directory = make_data_directory("cache") / f"run-{uuid.uuid4().hex}"  # where weights can be hard-linked
    with locks.hold_cache_leases():
        locks.lease_path(directory)
        try:
            (store := ImageStore(directory / "images.arrow")).write([])
            job = Job(entry, Dataset("class names", "", Manifest((), class_names), store), seed=0)
            worker.call(entry, get_state_directory() / "saved-model.log", _fit_and_save, job, directory)
            yield SavedModel(directory / MODEL_DIRECTORY, class_names, entry.model, is_trusted=True)
        finally:
            remove_path(directory)


@locks.hold_cache_leases()
def _fit_and_save(job: Job, directory: Path) -> None:
    job.check()
    (directory / MODEL_DIRECTORY).mkdir()
    train_model(job, directory, job.create_cache())[0].save(directory / MODEL_DIRECTORY)
