"""How often `--accuracy` reaches its target on unseen images, with a linear probe on MobileNetV2's features."""

import os
import re
from pathlib import Path

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GroupKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import wastebench
from wastebench.inference.abstention import OUT_OF_FOLD, CalibrationData, SplitPredictions
from wastebench.metrics.scoring import compute_selective_accuracy

SEEDS = range(30, 60)  # OUT_OF_FOLD_WEIGHT was selected on the seeds below
TRAINING_IMAGE_COUNT, VALIDATION_IMAGE_COUNT = 600, 100
BLOCK_SIZE = 10  # consecutive files of a class form a group, since they may show one object
TARGETS = (0.8, 0.9, 0.95)
HEADER = ["target", "method", "supported", "missed", "coverage", "accuracy"]


def draw_samples(features, labels, names, seeds):
    """Yields each sample's calibration sets, and its model's confidence and correctness on the other images."""
    numbers = [int(re.findall(r"\d+", name)[-1]) // BLOCK_SIZE for name in names]
    groups = np.unique(np.column_stack([labels, numbers]), axis=0, return_inverse=True)[1]

    def fit(indices):
        return make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000)).fit(
            features[indices], labels[indices]
        )

    def predict(model, indices):
        probabilities = model.predict_proba(features[indices])
        return probabilities.max(axis=1), model.classes_[probabilities.argmax(axis=1)] == labels[indices], indices

    for seed in seeds:
        ranks = np.random.default_rng(seed).permutation(groups.max() + 1)[groups]
        part = np.digitize(
            np.bincount(ranks).cumsum()[ranks], np.cumsum([TRAINING_IMAGE_COUNT, VALIDATION_IMAGE_COUNT])
        )
        train, val, unseen = (np.flatnonzero(part == index) for index in range(3))
        folds = GroupKFold(5).split(train, groups=groups[train])
        by_fold = [predict(fit(train[fitted]), train[held_out]) for fitted, held_out in folds]
        model = fit(train)
        columns = {"val": predict(model, val), OUT_OF_FOLD: map(np.concatenate, zip(*by_fold, strict=True))}
        sets = {name: SplitPredictions(*pair, groups=groups[rows]) for name, (*pair, rows) in columns.items()}
        yield sets, *predict(model, unseen)[:2]


def measure_targets(samples):
    outcomes = {}
    for sets, confidence, correct in samples:
        for target in TARGETS:
            candidates, _, accuracies = compute_selective_accuracy(sets["val"].confidence, sets["val"].correct)
            thresholds = {"point estimate": min(candidates[accuracies >= target], default=None)}
            for method, used in (("bound, validation", {"val": sets["val"]}), ("bound, with out-of-fold", sets)):
                try:
                    thresholds[method] = CalibrationData(used).fit_rule(target).min_confidence
                except wastebench.WastebenchError:
                    thresholds[method] = None
            for method, threshold in thresholds.items():
                results = outcomes.setdefault((target, method), [])
                if threshold is not None:
                    results.append(((is_accepted := confidence >= threshold).mean(), correct[is_accepted].mean()))
    return [
        [target, method, len(results), sum(accuracy < target for _, accuracy in results)]
        + (list(100 * np.mean(results, axis=0)) if results else [None, None])
        for (target, method), results in outcomes.items()
    ]


@pytest.mark.parametrize("name", ["compostnet", "realwaste"])
def test_the_target_holds_on_unseen_images(name, shared_data, benchmark, print_table):
    if not (
        source := shared_data / "compostnet/ds_clean_7"
        if name == "compostnet"
        else os.environ.get("BENCHMARK_REALWASTE")
    ):
        pytest.skip("set BENCHMARK_REALWASTE to the directory of RealWaste's class directories")
    data = wastebench.extract_features("mobilenetv2", Path(source))
    samples = draw_samples(data.features, data.labels, data.ids, SEEDS)
    rows = benchmark.pedantic(measure_targets, (samples,))
    print_table(HEADER, rows)
    assert all(missed <= 0.1 * len(SEEDS) for _, method, _, missed, *_ in rows if method != "point estimate")
