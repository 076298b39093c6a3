"""A run's results on corrupted test sets. They are stored beside `result.json`, so its scores stay the same."""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

import numpy as np

from ..datasets.few_shot import order_by_class
from ..datasets.manifest import Manifest
from ..images.corruptions import CORRUPTIONS, CORRUPTIONS_VERSION, Corruption
from ..metrics.permutation_test import METRICS, PermutationTest
from ..metrics.predictions import Predictions, read_predictions
from ..metrics.scoring import compute_scores
from .record import ARTIFACTS
from .result import CorruptionDrop, Result, build_results
from .storage import MANIFEST_FILE, StoredRun, get_predictions_file

CORRUPTIONS_DIRECTORY = f"{ARTIFACTS}/corruptions-v{CORRUPTIONS_VERSION}"
SAMPLE_FILE = f"{CORRUPTIONS_DIRECTORY}/{MANIFEST_FILE}"  # written last, so it marks a complete directory
SAMPLE_SIZE = 200


def draw_corruption_sample(manifest: Manifest, split: str) -> Manifest:
    """Return about SAMPLE_SIZE images of `split` as a `test` split, stratified by class and spread over groups.

    With folds, they come from the first, which is the only one that the saved model holds out.
    """
    rows = (manifest.get_fold(0) if manifest.fold_count else manifest).splits[split]
    return Manifest.from_rows(
        row._replace(split="test")
        for class_rows in order_by_class(rows, "corruptions").values()
        for row in class_rows[: max(1, round(SAMPLE_SIZE * len(class_rows) / len(rows)))]
    ).with_classes(manifest.class_names)


def get_corrupted_predictions_file(run_directory: Path, corruption: Corruption) -> Path:
    return run_directory / CORRUPTIONS_DIRECTORY / f"{corruption}.csv"


def has_corruption_results(run: StoredRun) -> bool:
    return (run.directory / SAMPLE_FILE).exists()


def read_corruption_results(runs: Sequence[StoredRun]) -> list[Result]:
    """Returns a `Result` per corruption for each of one entry's `runs` that has them. No model is loaded."""
    runs_by_sample: dict[Manifest, list[StoredRun]] = {}
    for run in filter(has_corruption_results, runs):
        sample = Manifest.read(run.directory / SAMPLE_FILE).with_classes(run.record.class_names)
        runs_by_sample.setdefault(sample, []).append(run)
    return [result for sample, seed_runs in runs_by_sample.items() for result in _build_results(seed_runs, sample)]


def compute_mean_drop(corrupted_results: Sequence[Result]) -> dict[str, float]:
    drops = [result.corruption.drop for result in corrupted_results if result.corruption]
    return {metric: fmean(drop[metric] for drop in drops) for metric in METRICS}


def _read_clean_predictions(run: StoredRun, sample: Manifest) -> Predictions:
    manifest, split = run.read_manifest(), run.record.reported_sets[0]
    classes = read_predictions(get_predictions_file(run.directory, split), manifest, split=split)[split].classes
    indices = {row.id: index for index, row in enumerate(manifest.splits[split])}
    return Predictions(classes[[indices[row.id] for row in sample.rows]])


def _build_results(runs: Sequence[StoredRun], sample: Manifest) -> list[Result]:
    test, labels = PermutationTest(sample, "test"), sample.split_labels["test"]
    clean = [_read_clean_predictions(run, sample) for run in runs]
    corrupted = [
        [
            read_predictions(get_corrupted_predictions_file(run.directory, corruption), sample)["test"]
            for corruption in CORRUPTIONS
        ]
        for run in runs
    ]

    def compute_p_values(seeds: Sequence[int]) -> Sequence[dict[str, float] | None]:
        if not test.has_enough_groups:
            return [None] * len(CORRUPTIONS)
        classes = np.array([[predictions.classes for predictions in corrupted[seed]] for seed in seeds])
        by_corruption = list(map(list, classes.swapaxes(0, 1)))
        return test.compute_p_values([clean[seed].classes for seed in seeds], by_corruption, is_paired=True)

    results, entry_p_values = [], compute_p_values(range(len(runs)))
    for seed, run in enumerate(runs):
        clean_result, clean_metrics = (
            build_results(run)[0],
            compute_scores(labels, clean[seed], sample.class_names).metrics,
        )
        p_values = compute_p_values([seed]) if len(runs) > 1 else entry_p_values
        for index, corruption in enumerate(CORRUPTIONS):
            scores = compute_scores(labels, corrupted[seed][index], sample.class_names)
            drop = CorruptionDrop(
                **corruption._asdict(),
                version=CORRUPTIONS_VERSION,
                clean_metrics={metric: clean_metrics[metric] for metric in METRICS},
                drop={metric: clean_metrics[metric] - scores.metrics[metric] for metric in METRICS},
                p=p_values[index],
                entry_p=entry_p_values[index],
            )
            fields = {
                "test_set": f"{clean_result.test_set}+{corruption}",
                "n_test": scores.n,
                "images_per_second": None,
                "predictions": get_corrupted_predictions_file(run.directory, corruption),
                "corruption": drop,
            }
            results.append(Result.model_validate(vars(clean_result) | vars(scores) | fields))
    return results
