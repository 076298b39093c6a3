"""Backbone features of upstream's files, for finding images of one object."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from ..datasets.manifest import Row
from ..execution.job import Job, train_model
from ..images.sequences import Images
from ..ingest.resolver import resolve_dataset
from ..runs.entry import make_entries
from ..utils.files import hash_bytes

Embed = Callable[[Sequence[Row]], np.ndarray]


@contextmanager
def open_embedder(source: Path, backbone: str) -> Iterator[Embed]:
    """Yields a function that returns the features of rows whose paths are relative to `source`."""
    (entry,), _ = make_entries([f"{backbone}-lr"], ["none"], {})
    job = Job(entry, resolve_dataset("demo").sample(20), seed=0)  # only its frozen backbone is used
    with TemporaryDirectory() as temporary_directory:
        model, _ = train_model(job, Path(temporary_directory), job.create_cache())

        def embed(rows: Sequence[Row]) -> np.ndarray:
            hashed = [row._replace(sha256=hash_bytes((source / row.path).read_bytes())) for row in rows]
            files = {row.sha256: source / row.path for row in hashed}
            images = Images(lambda sha256: files[sha256].read_bytes(), [row.image_key for row in hashed])
            return np.asarray(model.embed(images))  # type: ignore[attr-defined]

        yield embed
