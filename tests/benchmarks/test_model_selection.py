"""How far the accuracy that `train` reports is from the selected model's accuracy on unseen images.

It uses `train`'s folds and estimator, with linear probes on frozen features as the candidates.
"""

import os
import re
from pathlib import Path

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import wastebench
from wastebench.datasets.manifest import HOLDOUT, Manifest, Row
from wastebench.model_search.comparison import Comparison
from wastebench.model_search.folds import create_folds

SAMPLE_COUNT, LABELED_COUNT = 20, 300
BLOCK_SIZE = 20  # consecutive files of a class form a group, since they may show one object
PENALTIES = (1e4, 1e3, 1e2, 1)
HEADER = [
    "candidates",
    "reported",
    "unseen",
    "bias",
    "uncorrected bias",
    "mean absolute error",
    "within 5",
    "in interval",
    "width",
    "better one selected",
]


def draw_sample(labels, groups, seed):
    """Returns a manifest of labeled images from a third of the groups, and the indices of the other groups' images."""
    rng = np.random.default_rng(seed)
    is_available = rng.permutation(groups.max() + 1)[groups] < groups.max() / 3
    indices = rng.choice(np.flatnonzero(is_available), LABELED_COUNT, replace=False)
    rows = [Row(str(index), str(index), str(labels[index]), "train", str(groups[index])) for index in indices]
    return Manifest.from_rows(rows), np.flatnonzero(~is_available)


def validate_probe(features, labels, penalty, folds, unseen):
    """Returns which held-out predictions are correct, by fold, and the refit's accuracy on `unseen`."""

    def predict_correct(manifest, indices):
        train = [int(row.id) for row in manifest.splits["train"]]
        model = make_pipeline(StandardScaler(), LogisticRegression(alpha=penalty, max_iter=1000))
        return model.fit(features[train], labels[train]).predict(features[indices]) == labels[indices]

    correct = [predict_correct(fold, [int(row.id) for row in fold.splits[HOLDOUT]]) for fold in folds.manifests]
    return correct, predict_correct(folds.refit_manifest, unseen).mean()


def measure_errors(small_features, large_features, labels, ids):
    numbers = [int(re.findall(r"\d+", name)[-1]) // BLOCK_SIZE for name in ids]
    groups = np.unique(np.column_stack([labels, numbers]), axis=0, return_inverse=True)[1]
    outcomes = {}
    for seed in range(SAMPLE_COUNT):
        manifest, unseen = draw_sample(labels, groups, seed)
        folds = create_folds(manifest)
        small = [validate_probe(small_features, labels, penalty, folds, unseen) for penalty in PENALTIES]
        large_correct, large_accuracy = validate_probe(large_features, labels, 1, folds, unseen)
        for name, candidates in {
            "4 similar, 5 folds": small,
            "and a better one, 5 folds": [*small, (large_correct, large_accuracy)],
            "and a better one, 2 folds": [*small, (large_correct[:2], large_accuracy)],
            "and a better one, 1 fold": [*small, (large_correct[:1], large_accuracy)],
        }.items():
            correct = [np.concatenate(by_fold) for by_fold, _ in candidates]
            comparison = Comparison(correct, folds.groups)
            estimate, index = comparison.estimate_accuracy(), comparison.best_index
            outcome = (estimate.value, correct[index].mean(), candidates[index][1], *estimate.interval, index == 4)
            outcomes.setdefault(name, []).append(outcome)
    rows = []
    for name, values in outcomes.items():
        reported, uncorrected, actual, low, high, is_better_selected = 100 * np.array(values).T
        errors, is_covered = reported - actual, (low <= actual) & (actual <= high)
        means = [reported, actual, errors, uncorrected - actual, abs(errors), 100 * (abs(errors) <= 5)]
        rows.append([name, *(column.mean() for column in [*means, 100 * is_covered, high - low, is_better_selected])])
    return rows


def test_reported_accuracy_on_realwaste(benchmark, print_table):
    if not (source := os.environ.get("BENCHMARK_REALWASTE")):
        pytest.skip("set BENCHMARK_REALWASTE to the full path of RealWaste's class directories")
    small, large = (wastebench.extract_features(name, Path(source)) for name in ("mobilenetv2", "siglip2"))
    arguments = (small.features, large.features, np.asarray(small.labels), small.ids)
    rows = benchmark.pedantic(measure_errors, arguments, rounds=1)
    print_table(HEADER, rows)
    for row in (dict(zip(HEADER, row, strict=True)) for row in rows):
        assert abs(row["bias"]) < 3
        assert row["in interval"] >= 90
