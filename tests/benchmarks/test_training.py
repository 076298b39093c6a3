"""Training with augmentation, compared with Keras's `fit` on a tf.data pipeline."""

import time
from pathlib import Path

import numpy as np
import pytest

from wastebench.execution.planning import plan_jobs
from wastebench.runs.record import read_epochs
from wastebench_plugins.backbones.runtime import has_bf16

from .measurement import measure_evaluate, measure_peer

EPOCHS = 4
SEEDS = 3
SMALL = ["--model=small-cnn", "--augment=nnamoko", "--dataset=sekar", "--split=val"]


def read_curve(run, seed=0):
    """The model's own seconds so far, and the validation accuracy, after each epoch."""
    epochs = read_epochs(Path(run.output[seed]["predictions"]).parents[2])
    return [(epoch["cost"][0], epoch["metrics"]["val_accuracy"]) for epoch in epochs]


def test_a_frozen_backbone_for_100_epochs(fetch_published, benchmark, print_table):
    image_directory = fetch_published("compostnet")
    arguments = ["--model=mobilenetv2-nn", "--augment=marin", "--dataset=compostnet", "--split=val"]
    run = benchmark.pedantic(measure_evaluate, arguments, rounds=1)
    wastebench_result, peer_result = (
        read_curve(run),
        measure_peer("keras_fit", "frozen", image_directory, EPOCHS, 0).output,
    )
    seconds, (times, _) = run.output[0]["train_seconds"], np.transpose(peer_result)
    extrapolated = times[0] + 99 * np.diff(times).mean()
    print_table(
        ("implementation", "100 epochs, s", "speedup", f"val after epochs 1 to {EPOCHS}, %", "after 100"),
        [
            ("wastebench", seconds, 1, format_percentages(wastebench_result[:EPOCHS]), 100 * wastebench_result[-1][1]),
            (
                f"keras, extrapolated from {EPOCHS}",
                extrapolated,
                extrapolated / seconds,
                format_percentages(peer_result),
                None,
            ),
        ],
    )


@pytest.mark.parametrize("system", ["alexnet", "finetuned"])
def test_a_full_network_for_two_epochs(system, fetch_published, benchmark, print_table):
    image_directory = fetch_published("compostnet")
    arguments = ["--dataset=compostnet", "--split=val", "--param=epochs=2"]
    arguments += {
        "alexnet": ["--model=alexnet"],
        "finetuned": ["--model=mobilenetv2-nn", "--augment=marin", "--param=scheme=finetune"],
    }[system]
    curves = {"wastebench": read_curve(benchmark.pedantic(measure_evaluate, arguments, rounds=1))}
    if system == "alexnet" and has_bf16():
        curves["wastebench, bf16"] = read_curve(measure_evaluate(*arguments, "--param=precision=bf16"))
    curves["keras"] = peer_result = measure_peer("keras_fit", system, image_directory, 2, 0).output
    print_table(
        ("implementation", "first epoch, s", "second", "speedup in the second", "val after each, %"),
        [
            (name, curve[0][0], second, (peer_result[1][0] - peer_result[0][0]) / second, format_percentages(curve))
            for name, curve in curves.items()
            if (second := curve[1][0] - curve[0][0])
        ],
    )


def format_percentages(curve):
    return " ".join(f"{100 * accuracy:.1f}" for _, accuracy in curve)


def test_the_small_network(fetch_published, benchmark, print_table):
    """The curves are means over seeds: one seed's accuracy moves by several points from epoch to epoch."""
    image_directory = fetch_published("sekar")
    wastebench_result = benchmark.pedantic(
        measure_evaluate, [*SMALL, f"--param=epochs={EPOCHS}", f"--seeds={SEEDS}"], rounds=1
    )
    # With oneDNN, Keras's own padding of this network's last map halves its speed.
    peer_result = [
        measure_peer("keras_fit", "small", image_directory, EPOCHS, seed, onednn=False).output for seed in range(SEEDS)
    ]
    curves = {
        "wastebench": np.mean([read_curve(wastebench_result, seed) for seed in range(SEEDS)], axis=0),
        "keras, oneDNN off": np.mean(peer_result, axis=0),
    }
    target_accuracy = min(max(accuracy for _, accuracy in curve) for curve in curves.values())
    print_table(
        ("implementation", f"{EPOCHS} epochs, s", f"to {target_accuracy:.1%}, s", "val after each, %"),
        [
            (
                name,
                curve[-1][0],
                next(seconds for seconds, score in curve if score >= target_accuracy),
                format_percentages(curve),
            )
            for name, curve in curves.items()
        ],
    )


def test_the_small_networks_input_pipeline(fetch_published, benchmark, print_table):
    fetch_published("sekar")
    run = benchmark.pedantic(measure_evaluate, [*SMALL, "--param=epochs=2"], rounds=1)
    (job,), _ = plan_jobs(["small-cnn"], ["sekar"], ["nnamoko"], {}, 1, "val")
    train, val, rows = (
        job.get_training_images(),
        job.dataset.get_labelled_images(job.dataset.get_shuffled_rows("val")),
        [],
    )
    for epoch, total_seconds in enumerate(np.diff([0, *(seconds for seconds, _ in read_curve(run))]), 1):
        started = time.perf_counter()
        for images in (train.epoch(epoch), val):
            assert sum(map(len, images.batches((45, 80)))) == len(images)
        pipeline_seconds = time.perf_counter() - started
        rows.append((epoch, total_seconds, pipeline_seconds, 100 * pipeline_seconds / total_seconds))
    print_table(("epoch", "seconds", "the pipeline alone", "fraction, %"), rows)
