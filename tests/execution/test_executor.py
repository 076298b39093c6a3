"""`--jobs`, and `--cluster` on a real Ray cluster on loopback."""

import json
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

import wastebench
from tests.helpers import (
    COMMAND,
    REPOSITORY_ROOT,
    can_mount,
    find_free_port,
    list_mlflow_runs,
    read_event_log,
    run_cli,
    wait_until,
    write_class_directories,
    write_file,
)
from wastebench.execution.cluster.driver import allocate_resources
from wastebench.utils import hardware

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads CPU affinity")


@pytest.fixture
def grid_arguments(mlflow_store, install_plugin, event_log, tmp_path):
    """A command whose dataset and `Path` parameter exist only on the driver."""
    install_plugin("affinity_logger")
    install_plugin("faulty_models")
    write_class_directories(tmp_path / "private/images", {"a": 300, "b": 300})
    write_file(tmp_path / "private/extras/bias", b"3")
    data_options = ("--dataset", tmp_path / "private/images", "--param", f"extras={tmp_path / 'private/extras'}")
    return [str(argument) for argument in ("evaluate", "--model", "pinned", *data_options, "--json")]


def read_predictions(stdout):
    return [Path(result["predictions"]).read_bytes() for result in json.loads(stdout)]


@pytest.mark.slow
@pytest.mark.skipif(hardware.cores() < 2, reason="needs two cores")
def test_jobs_partition_the_cores_and_share_features_without_changing_predictions(grid_arguments):
    parallel = run_cli(*grid_arguments, "--model", "segfault", "--seeds", 4, "--jobs", 2)
    assert parallel.stderr.count("SIGSEGV") == 4
    assert [(result["seed"], result["shared_cores"]) for result in json.loads(parallel.stdout)] == [
        (seed, True) for seed in range(4)
    ]
    first, second = ({*allocation.split("|")[0].split(",")} for allocation in set(read_event_log("allocations")))
    assert first.isdisjoint(second)
    assert {int(allocation.split("|")[1]) for allocation in read_event_log("allocations")} == {len(first), len(second)}
    assert read_predictions(run_cli(*grid_arguments, "--seeds", 4, "--force").stdout) == read_predictions(
        parallel.stdout
    )
    assert Counter(Counter(read_event_log("extracted")).values()) == {1: 600}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"jobs": 0}, "--jobs must be at least 1"),
        ({"gpus": 1}, "--gpus needs --cluster"),
        ({"gpus": 1.5, "cluster": "auto"}, "non-negative integer"),
        ({"cluster": "head"}, "not HOST:PORT"),
        ({"cluster": "127.0.0.1:PORT"}, "Can't join a Ray cluster"),
    ],
)
def test_invalid_executor_options_are_rejected(options, cause):
    if "cluster" in options:
        options = options | {"cluster": options["cluster"].replace("PORT", str(find_free_port()))}
    with pytest.raises(wastebench.WastebenchError, match=cause):
        wastebench.evaluate("random", "demo", **options)


@pytest.mark.parametrize(
    ("runs_per_node", "gpus", "expected"),
    [
        (None, 0, (8, 9)),
        (2, 0, (4, 18)),
        (100, 0, (1, 72)),
        (None, 1, (16, 4)),
        (None, 0.5, (8, 8)),
        (None, 3, (64, 1)),
    ],
)
def test_resources_are_allocated_by_cores_and_gpus(runs_per_node, gpus, expected):
    assert allocate_resources([{}, {"CPU": 8}, {"CPU": 64, "GPU": 4}], runs_per_node, gpus) == expected


def kill_process_tree(pid):
    for process in [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            process.kill()


@pytest.fixture
def cluster(grid_arguments, data_directory, tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # keeps Ray to loopback
    # Without this file, a head asks cloud metadata addresses where it runs, although its statistics are off.
    monkeypatch.setenv("HOME", str(write_file(tmp_path / "user/ray_bootstrap_config.yaml", b"{}").parent))
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as socket_directory:  # socket paths must be short
        monkeypatch.setenv("RAY_TMPDIR", socket_directory)
        command = [sys.executable, REPOSITORY_ROOT / "tests/helpers/loopback_cluster.py", tmp_path]
        command = ["unshare", "-rm", *command, data_directory, tmp_path / "private"] if can_mount() else command
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            try:
                yield json.loads(process.stdout.readline())
            finally:
                kill_process_tree(process.pid)


@pytest.mark.slow
def test_cluster_survives_a_node_failure_and_matches_local_predictions(
    cluster, grid_arguments, data_directory, tmp_path, monkeypatch
):
    address, node_pids = cluster
    command = [*COMMAND, *grid_arguments, "--seeds=3", "--cluster", address, "--gpus=1"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        wait_until(lambda: process.poll() is not None or read_event_log("halted"))
        assert process.poll() is None, process.communicate()[1]
        wait_until(lambda: len(read_event_log("epochs")) == 8)
        wait_until(
            lambda: (
                [len(list(data_directory.glob(f"runs/*/*/{part}"))) for part in ("checkpoints/state", "model")]
                == [1, 2]
            )
        )
        parents = {parent.pid for parent in psutil.Process(int(read_event_log("halted")[0])).parents()}
        kill_process_tree(next(node_pid for node_pid in node_pids if node_pid in parents))
        stdout, stderr = process.communicate()
    assert "seed 0: lost its worker" in stderr
    assert sorted(read_event_log("epochs")) == [f"{seed}:{epoch}" for seed in range(3) for epoch in (1, 2, 3)]
    assert Counter(Counter(read_event_log("extracted")).values()) == {1: 600}
    assert {tuple(allocation.split("|")[1:]) for allocation in read_event_log("allocations")} == {("1", "0")}
    assert all(list(tmp_path.glob(f"node{index}/datasets/own/*/images.arrow")) for index in range(2))
    assert {file.stat().st_nlink for file in data_directory.glob("runs/*/*/model/backbone")} == {4}
    finished = [run for run in list_mlflow_runs() if run.info.status == "FINISHED"]
    assert {run.info.run_id for run in finished} == {result["run_id"] for result in json.loads(stdout)}
    assert [run.data.metrics["epoch/loss"] for run in finished] == [1 / 3] * 3

    assert len(set(read_event_log("processes"))) == 4  # a worker that had a GPU is not reused

    crashing = run_cli(
        "evaluate", "--model=segfault", "--model=random", "--dataset=demo", "--json", "--cluster", "auto"
    )
    assert "it was lost 3 times" in crashing.stderr
    assert [result["model"] for result in json.loads(crashing.stdout)] == ["random"]

    arguments = ["evaluate", "--model=random", "--dataset=demo", "--sample=20", "--shots=1", "--corruptions", "--json"]
    assert [result["shots"] for result in json.loads(run_cli(*arguments, "--cluster", address).stdout)] == [1] * 11
    (draw_file,) = data_directory.glob("runs/*/*/artifacts/shots.csv")
    assert draw_file.read_text().count(",train,") == 4

    monkeypatch.setenv("WASTEBENCH_HOME", str(tmp_path / "alone"))
    assert read_predictions(run_cli(*grid_arguments, "--seeds=3").stdout) == read_predictions(stdout)


@pytest.mark.extended
def test_cluster_nodes_receive_extra_and_unlabeled_images(cluster, install_plugin, data_directory, tmp_path):
    install_plugin("pool_logger")
    root = tmp_path / "private"
    write_class_directories(root / "tv", {f"{split}/{label}": 2 for split in ("train", "val") for label in "ab"}, 5000)
    write_class_directories(root / "extra", {"a": 2}, 6000)
    write_class_directories(root / "inbox", {".": 3}, 7000)
    options = [f"--dataset={root / 'tv'}", f"--extra-train={root / 'extra'}", f"--unlabeled={root / 'inbox'}"]
    result = run_cli("evaluate", "--model=semi", *options, "--cluster", cluster[0])
    assert read_event_log("counts") == ["6", "3"], result.stderr
    assert len(list(data_directory.glob("runs/*/*/pools/*/pool.json"))) == 2
