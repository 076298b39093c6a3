"""Computes a model's embeddings of a dataset's images, through the feature cache."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import batched
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from ..datasets.dataset import Dataset
from ..datasets.manifest import Manifest, Row
from ..execution.job import Job, train_model
from ..execution.worker import Worker
from ..plugin_api.protocols import Cache
from ..runs.entry import Entry
from ..utils.console import create_progress_bar
from ..utils.errors import WastebenchError
from ..utils.files import remove_path
from ..utils.locks import hold_cache_leases
from ..utils.paths import get_state_directory
from .model_loading import SavedModel

EMBEDDING_BATCH_SIZE = 2048
MAX_FIT_IMAGES = 12  # per class


def stream_embeddings(model: Any, dataset: Dataset, rows: Sequence[Row]) -> Iterator[np.ndarray]:
    """Yield the flattened embeddings of `rows` in batches. For worker processes only."""
    if not callable(getattr(model, "embed", None)):
        raise WastebenchError("This model has no `embed` method to compute features. Select another, or a backbone.")
    with create_progress_bar("Computing embeddings", len(rows)) as bar:
        for batch in batched(rows, EMBEDDING_BATCH_SIZE, strict=False):
            order = np.argsort([row.image_key for row in batch])  # unrelated to class
            features = np.asarray(model.embed(dataset.get_images([batch[index] for index in order])), np.float32)
            if len(features) != len(batch) or not np.isfinite(features).all():
                raise WastebenchError("`embed` must return a row of finite numbers for each image.")
            yield features.reshape(len(batch), -1)[np.argsort(order)]
            bar.update(len(batch))


def embed_rows(model: Any, dataset: Dataset, rows: Sequence[Row]) -> np.ndarray:
    return np.concatenate(list(stream_embeddings(model, dataset, rows)))


@hold_cache_leases()
def compute_saved_model_features(saved_model: SavedModel, dataset: Dataset, cache: Cache) -> np.ndarray:
    return embed_rows(saved_model.load(cache), dataset, dataset.manifest.rows)


def compute_entry_features(dataset: Dataset, entry: Entry) -> np.ndarray:
    """Return `entry`'s features for every row of `dataset`.

    `embed` needs a fitted model, so it is fitted on a subset that is too small to memorize the labels.
    """
    class_counts: Counter[str] = Counter()
    rows = []
    for row in sorted(dataset.manifest.rows, key=lambda row: row.image_key):
        if (count := class_counts[row.label]) < MAX_FIT_IMAGES:
            rows.append(row._replace(split="val" if count % 4 == 1 else "train"))
            class_counts[row.label] += 1
    job = Job(entry, dataset.derive(dataset.name, Manifest(tuple(sorted(rows)))), seed=0)
    log_file = get_state_directory() / "features.log"
    remove_path(log_file)
    with TemporaryDirectory() as scratch_directory, Worker() as worker:
        try:
            return worker.call(entry, log_file, _fit_and_embed, job, dataset, Path(scratch_directory))
        except WastebenchError as error:
            raise WastebenchError(f"{entry.label} failed to compute features: {error} (log: {log_file})") from None


@hold_cache_leases()
def _fit_and_embed(job: Job, dataset: Dataset, scratch_directory: Path) -> np.ndarray:
    job.check()
    return embed_rows(train_model(job, scratch_directory, job.create_cache())[0], dataset, dataset.manifest.rows)
