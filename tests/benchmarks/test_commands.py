"""Complete commands, as a user runs them."""

import shutil

import numpy as np
import pytest

import wastebench
from tests.helpers import REPOSITORY_ROOT, run_cli, write_file
from wastebench.auditing.duplicates import find_similar_pairs
from wastebench.leaderboard.checkout import Checkout
from wastebench.leaderboard.verification import RerunRecord, hash_submission, write_rerun_record


@pytest.mark.parametrize("argument", ["--help", "models"])
def test_start_up(argument, benchmark):
    assert benchmark.pedantic(run_cli, [argument], rounds=7, warmup_rounds=1).returncode == 0


def test_checking_200_submissions_on_every_dataset(checkout, benchmark):
    for index in range(200):
        directory = shutil.copytree(
            REPOSITORY_ROOT / "leaderboard/submissions/random", checkout / f"leaderboard/submissions/copy-{index}"
        )
        write_rerun_record(
            Checkout(checkout), directory.name, RerunRecord(digest=hash_submission(directory))
        )  # or duplicates are rejected
    wastebench.build_leaderboard(checkout)
    process = benchmark.pedantic(run_cli, ["leaderboard", "--check", "--repo", checkout], rounds=1)
    assert process.stdout.startswith("200 submissions verified")


@pytest.mark.parametrize("count", [25_000, 250_000])
def test_duplicate_search(count, benchmark):
    points = np.random.default_rng(0).standard_normal((count, 100), np.float32)
    points[-100:] = points[:100]
    points /= np.linalg.norm(points, axis=1, keepdims=True)
    assert len(benchmark.pedantic(find_similar_pairs, [points], rounds=1)) == 100


def test_listing_2000_runs(mlflow_store, compostnet, data_directory, benchmark):
    entries = wastebench.evaluate(["random", "majority"], "compostnet", augment=["none", "flips"])
    for index in range(1996):
        source = entries[index % len(entries)].predictions.parents[2]
        for name in ("ids.json", "artifacts/result.json"):
            write_file(data_directory / "runs" / f"{index:024x}" / source.name / name, (source / name).read_bytes())
    assert benchmark.pedantic(run_cli, ["runs"], rounds=5).stdout.count("littered ") == 2000
