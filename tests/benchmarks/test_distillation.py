"""How much of the gap between a student's linear probe and its teacher distillation closes, for docs/distillation.md.

BENCHMARK_REALWASTE is the path of RealWaste's class directories.
BENCHMARK_SPLIT=val scores the validation set, for tuning.
BENCHMARK_HOME is a data directory to keep, so that the teacher's features and finished runs are reused.
"""

import os
import random

import numpy as np
import pytest

import wastebench
from tests.helpers import write_file
from wastebench.ingest.resolver import resolve_dataset
from wastebench_plugins.distillation.teacher import DEFAULT_TEACHER

LABELED_COUNT, UNLABELED_COUNT, SAMPLE_COUNT = 300, 1500, 3
LINEAR_PROBES = {"distilled-1mb": "mobilenetv2-lr", "distilled-5mb": "mobilenetv2-lr", "distilled-25mb": "dinov2-lr"}
VALIDATION_COUNT = 32  # when the test set is scored, these images only draw the learning curves


def write_sample(dataset, seed, split, directory):
    """Write a sample of the training split, and the held-out images, which share no group with it."""
    rng = random.Random(seed)
    rows = rng.sample(dataset.get_split("train"), min(len(dataset.get_split("train")), LABELED_COUNT + UNLABELED_COUNT))
    rows_by_split = {
        "train": rows[:LABELED_COUNT],
        "val": dataset.get_split("val") if split == "val" else rng.sample(dataset.get_split("val"), VALIDATION_COUNT),
        "test": dataset.get_split("test"),
    }
    paths = {row: f"labeled/{name}/{row.label}" for name, split_rows in rows_by_split.items() for row in split_rows}
    for row, path in (paths | dict.fromkeys(rows[LABELED_COUNT:], "unlabeled")).items():
        write_file(directory / path / f"{row.sha256}.jpg", dataset.store.read(row.sha256))


def measure_accuracies(dataset, student, seed, directory):
    """Return the accuracies of the linear probe, the student and the teacher, in percent."""
    split = os.environ.get("BENCHMARK_SPLIT", "test")
    write_sample(dataset, seed, split, directory)
    models = [LINEAR_PROBES[student], student, DEFAULT_TEACHER]
    results = wastebench.evaluate(
        models, directory / "labeled", unlabeled=directory / "unlabeled", split=split, group_by="none", jobs=1
    )
    accuracies = {result.model: 100 * result.metrics["accuracy"] for result in results}
    return [accuracies[model] for model in models]


@pytest.mark.parametrize("student", LINEAR_PROBES)
@pytest.mark.parametrize("name", ["realwaste", "compostnet"])
def test_distillation(name, student, request, monkeypatch, benchmark, print_table, tmp_path):
    if data_directory := os.environ.get("BENCHMARK_HOME"):
        monkeypatch.setenv("WASTEBENCH_HOME", data_directory)
    if name == "compostnet":
        wastebench.fetch_dataset(name, request.getfixturevalue("shared_data") / name)
        dataset = resolve_dataset(name)
    elif source := os.environ.get("BENCHMARK_REALWASTE"):
        dataset = resolve_dataset(source)  # the automatic split, whose test set the students were not tuned on
    else:
        pytest.skip("set BENCHMARK_REALWASTE to the full path of RealWaste's class directories")

    def measure_samples():
        return [measure_accuracies(dataset, student, seed, tmp_path / str(seed)) for seed in range(SAMPLE_COUNT)]

    samples = benchmark.pedantic(measure_samples, rounds=1)
    rows = [
        [label, probe, distilled, teacher, (distilled - probe) / (teacher - probe)]
        for label, (probe, distilled, teacher) in [*enumerate(samples), ("mean", np.mean(samples, axis=0))]
    ]
    print_table(["sample", "linear probe", "student", "teacher", "gap closed"], rows)
    assert rows[-1][2] > rows[-1][1]
