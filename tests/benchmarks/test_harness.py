"""What the harness adds to a run."""

import time
import timeit
from statistics import median

import numpy as np
import pytest

import wastebench
from wastebench.ingest.resolver import resolve_dataset
from wastebench.tracking.store import get_tracking_uri
from wastebench_plugins.graphs.head import Head
from wastebench_plugins.heads.classical import NaiveBayes, fit_naive_bayes

from .measurement import measure_evaluate, measure_peer

SEEDS = 20


@pytest.mark.parametrize("data", ["compostnet", "sekar"])
def test_another_seed_on_cached_features(data, fetch_published, benchmark, print_table):
    fetch_published(data)

    def measure_seconds(seeds):
        started = time.perf_counter()
        # A small input makes the features sooner, and leaves them as wide.
        wastebench.evaluate("mobilenetv2-nb", data, params={"size": 32}, seeds=seeds, force=True)
        return time.perf_counter() - started

    measure_seconds(1)
    first = measure_seconds(1)
    seconds_per_run = (benchmark.pedantic(measure_seconds, [1 + SEEDS], rounds=1) - first) / SEEDS
    labels = resolve_dataset(data).manifest.split_labels
    features = np.random.default_rng(0).random((sum(map(len, labels.values())), 1280), np.float32)
    train, held_out = np.split(features, [len(labels["train"])])

    def fit_and_predict():
        return Head.from_weights(NaiveBayes.build_graph, fit_naive_bayes(train, labels["train"]))(held_out)

    head = min(timeit.repeat(fit_and_predict, number=1, repeat=3))
    print_table(
        ("a call with one run, s", "a further run", "the head", "the harness"),
        [(first, seconds_per_run, head, seconds_per_run - head)],
    )


def test_a_few_shot_grid_on_cached_features(fetch_published, benchmark, print_table):
    """The target for the 15 runs is under 10 s, not counting their heads."""
    fetch_published("compostnet")
    arguments = ["--model=mobilenetv2-lr", "--dataset=compostnet", "--shots=1,5,16", "--seeds=5", "--force"]

    def evaluate_grid():
        return wastebench.evaluate("mobilenetv2-lr", "compostnet", shots=[1, 5, 16], seeds=5, force=True)

    evaluate_grid()
    command = benchmark.pedantic(measure_evaluate, arguments, rounds=1)
    print_table(("the command, s", "a Python call, s"), [(command.seconds, timeit.timeit(evaluate_grid, number=1))])


def test_corruptions(fetch_published, benchmark, print_table):
    fetch_published("compostnet")
    arguments = ["--model=mobilenetv2-lr", "--dataset=compostnet", "--seeds=2"]
    measure_evaluate(*arguments)
    first = benchmark.pedantic(measure_evaluate, [*arguments, "--seeds=1", "--corruptions"], rounds=1)
    later = [measure_evaluate(*arguments, "--corruptions").seconds for _ in range(2)]
    print_table(("added to a finished run, s", "a further seed", "already stored"), [(first.seconds, *later)])


def test_the_random_baseline(fetch_published, benchmark, print_table):
    for name in ("compostnet", "sekar"):
        fetch_published(name)

    def measure_seconds(command, *arguments):
        command(*arguments)
        return median(command(*arguments).seconds for _ in range(3))

    rows = [
        (" ".join(arguments), measure_seconds(measure_evaluate, "--model=random", *arguments))
        for data in ("demo", "compostnet", "sekar")
        for arguments in ([f"--dataset={data}", "--force"], [f"--dataset={data}"])
    ]
    bare = benchmark.pedantic(measure_seconds, [measure_peer, "bare_run", get_tracking_uri()], rounds=1)
    print_table(
        ("command", "seconds", "times the script"), [(*row, row[1] / bare) for row in [*rows, ("script", bare)]]
    )


def test_two_jobs(fetch_published, benchmark, print_table):
    fetch_published("compostnet")
    arguments = ["--model=small-cnn", "--augment=nnamoko", "--dataset=compostnet", "--param=epochs=3", "--seeds=4"]
    serial = measure_evaluate(*arguments)
    two = benchmark.pedantic(measure_evaluate, [*arguments, "--force", "--jobs=2"], rounds=1)
    print_table(
        ("one at a time, s", "--jobs 2", "speedup"), [(serial.seconds, two.seconds, serial.seconds / two.seconds)]
    )
