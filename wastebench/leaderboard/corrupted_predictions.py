"""An entry's predictions on the corrupted sample of a test set, from local runs or from a submission."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from ..datasets.manifest import Manifest
from ..images.corruptions import CORRUPTIONS
from ..metrics.predictions import read_predictions
from ..runs.corruption_results import SAMPLE_FILE, get_corrupted_predictions_file, has_corruption_results
from ..runs.storage import StoredRun

CLEAN = "clean"
CORRUPTION_NAMES = tuple(map(str, CORRUPTIONS))


@dataclass(frozen=True)
class CorruptedPredictions:
    sample: Manifest  # its only split is `test`
    classes: dict[int, np.ndarray]  # by seed: class indices, with a row per corruption and a column per image


def read_corrupted_predictions(runs: Sequence[StoredRun], test_set: str) -> CorruptedPredictions | None:
    """Returns the predictions of those `runs` that were evaluated on corruptions of `test_set`, if any were."""
    runs = [run for run in runs if has_corruption_results(run) and run.record.reported_sets[0] == test_set]
    if not runs:
        return None
    sample = Manifest.read(runs[0].directory / SAMPLE_FILE).with_classes(runs[0].record.class_names)

    def read_classes(run: StoredRun) -> np.ndarray:
        files = (get_corrupted_predictions_file(run.directory, corruption) for corruption in CORRUPTIONS)
        return np.array([read_predictions(file, sample)["test"].classes for file in files])

    return CorruptedPredictions(sample, {run.fingerprint.seed: read_classes(run) for run in runs})


def get_corrupted_set_name(manifest: Manifest) -> str:
    """Returns the name under which a submission stores the corruptions of the first test set."""
    return f"{manifest.test_sets[0]}+corruptions"


@lru_cache(maxsize=8)
def repeat_sample(sample: Manifest) -> Manifest:
    """Returns the rows of `sample` once per corruption, with the ids `CORRUPTION/ID`. Copies share their group."""
    rows = (row._replace(id=f"{name}/{row.id}") for name in CORRUPTION_NAMES for row in sample.rows)
    return Manifest(tuple(rows), sample.class_names)


@lru_cache(maxsize=8)
def stack_sample(sample: Manifest) -> Manifest:
    """Returns `repeat_sample(sample)` with separate classes for each corruption.

    Macro F1 and accuracy on it equal their means over the corruptions, so the bootstrap and the permutation test
    apply to those means, and keep the copies of an image together.
    """
    rows = (row._replace(label=f"{row.id.partition('/')[0]}/{row.label}") for row in repeat_sample(sample).rows)
    return Manifest(tuple(rows), tuple(f"{name}/{label}" for name in CORRUPTION_NAMES for label in sample.class_names))
