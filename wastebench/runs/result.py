"""The public `Result`: a run's scores on one test set."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from ..metrics.scoring import Scores
from .storage import StoredRun, get_predictions_file
from .storage import format_result_label as format_result_label


class CorruptionDrop(BaseModel):
    """A corrupted test set's scores against those of the same images without corruption."""

    kind: str
    severity: int
    version: int
    clean_metrics: dict[str, float]  # accuracy and f1_macro of the clean sample
    drop: dict[str, float]  # clean minus corrupted
    p: dict[str, float] | None  # the paired permutation test of this seed; None with too few groups
    entry_p: dict[str, float] | None  # the same test over all seeds of the entry


class AbstentionScores(BaseModel):
    """A test set's scores under an abstention rule."""

    target_accuracy: float
    min_confidence: float
    max_distance: float | None
    accepted_count: int
    out_of_distribution_count: int
    coverage: float
    selective_accuracy: float | None  # None if no image is accepted
    interval: tuple[float, float] | None  # 95%, of the selective accuracy


class Result(BaseModel):
    """One run on one test set: an object of `evaluate --json`."""

    run_id: str | None
    entry: str
    model: str
    augment: str
    params: dict[str, Any]
    dataset: str
    dataset_version: str
    test_set: str
    seed: int
    shots: int | None = None  # training images per class; None for the full training set
    trained_on: str | None = None  # the training dataset of a saved model that was tested on another
    n_test: int
    metrics: dict[str, float]
    val_metrics: dict[str, float] | None
    per_class: dict[str, dict[str, float]]
    confusion: list[list[int]]
    accuracy_by_coverage: list[tuple[float, float]]
    model_size_bytes: int | None
    parameter_count: int | None
    checkpoint: str | None
    train_seconds: float | None
    shared_cores: bool
    images_per_second: float | None
    latency_seconds: float | None
    hardware: str
    predictions: Path
    reused: bool
    warnings: list[str] = []  # about the data or the training, such as a leak across a given split
    level_with_best: bool = False  # not significantly different from the best entry (paired permutation test)
    best_on_validation: bool = False  # the best validation macro F1 in its model's sweep
    unaffected: Scores | None = None  # if a given split leaks: the scores of the test images that don't
    corruption: CorruptionDrop | None = None  # on a corrupted test set
    mean_drop: dict[str, float] | None = None  # on a clean test set: the mean over its corrupted sets, by metric
    abstention: AbstentionScores | None = None  # from `test`, with `accuracy` or an export that abstains

    @property
    def label(self) -> str:
        return format_result_label(self.entry, self.shots, self.trained_on)


def group_by_entry(results: Iterable[Result]) -> list[list[Result]]:
    """Groups `results` by test set and entry. Groups of the same test set are adjacent."""
    grouped: dict[tuple[str, ...], list[Result]] = {}
    for result in results:
        grouped.setdefault((result.dataset, result.dataset_version, result.test_set, result.label), []).append(result)
    tables = list(dict.fromkeys(key[:3] for key in grouped))
    return [grouped[key] for key in sorted(grouped, key=lambda key: tables.index(key[:3]))]


def build_results(run: StoredRun, reused: bool = False) -> list[Result]:
    """Returns one `Result` per reported test set of `run`."""
    record, fingerprint = run.record, run.fingerprint
    run_fields = (
        vars(record)
        | vars(fingerprint)
        | {
            "run_id": run.id,
            "entry": fingerprint.entry,
            "model": fingerprint.model.name,
            "augment": fingerprint.augmentation.name,
            "val_metrics": record.scores["val"].metrics if "val" in record.scores else None,
            "trained_on": fingerprint.trained and fingerprint.trained.data,
            "reused": reused,
        }
    )
    return [
        Result.model_validate(
            run_fields
            | vars(record.scores[name])
            | {
                "test_set": name,
                "n_test": record.scores[name].n,
                "images_per_second": record.images_per_second.get(name),
                "predictions": get_predictions_file(run.directory, name),
            }
        )
        for name in record.reported_sets
    ]
