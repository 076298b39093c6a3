"""Builds rankings in memory from synthetic predictions, with no submission files."""

from dataclasses import replace

import numpy as np

from wastebench.datasets.manifest import Manifest, Row
from wastebench.images.corruptions import CORRUPTIONS
from wastebench.leaderboard.corrupted_predictions import CorruptedPredictions
from wastebench.leaderboard.entry_results import EntryResults
from wastebench.leaderboard.submission import Costs

SEEDS = [0, 1, 2]


def create_manifest(class_names, image_count):
    labels = [class_names[index % len(class_names)] for index in range(image_count)]
    return Manifest.from_rows(
        Row(f"{index}.png", f"{index:064x}", label, "test", str(index)) for index, label in enumerate(labels)
    )


def create_predictions(manifest, test_set, accuracy, seed=0):
    labels, rng = np.array(manifest.split_labels[test_set]), np.random.default_rng(seed)
    is_correct = rng.permutation(len(labels)) < round(accuracy * len(labels))
    return np.where(is_correct, labels, (labels + 1) % len(manifest.class_names))


def create_entry(label, manifest, accuracy, dataset, test_set="test", size_bytes=None, **fields):
    """Returns a verified submission's results, which are identical for every seed."""
    defaults = {
        "name": label,
        "family": label,
        "seeds": SEEDS,
        "predicted_classes": [create_predictions(manifest, test_set, accuracy)] * len(SEEDS),
        "costs": [Costs(model_size_bytes=size_bytes, train_seconds=5, shared_cores=False, hardware="CPU A")],
        "latency_hardware": "CPU B",
        "is_reproduced": True,
        "command": f"wastebench evaluate --model {label}",
    }
    return EntryResults(
        label=label,
        model=label,
        augment="none",
        dataset=dataset,
        version="v1",
        manifest=manifest,
        test_set=test_set,
        self_reported=False,
        **defaults | fields,
    )


def add_corruptions(entry, accuracies):
    """`accuracies` holds the accuracy at each severity. The sample is the whole test set."""
    sample = Manifest(entry.manifest.splits["test"], entry.manifest.class_names)
    classes = np.array([create_predictions(sample, "test", accuracies[severity - 1]) for _, severity in CORRUPTIONS])
    return replace(entry, submitted_corruptions=CorruptedPredictions(sample, dict.fromkeys(entry.seeds, classes)))
