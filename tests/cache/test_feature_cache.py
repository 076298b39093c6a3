import os
import time
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

import wastebench
from tests.helpers import create_cache
from wastebench.cache import cost
from wastebench.datasets.demo import create_demo_dataset
from wastebench.execution.run_context import RunContext
from wastebench.execution.trial import measure_latency


@pytest.fixture
def fake_time(monkeypatch):
    """Replaces `perf_counter`, so that time advances only when a test adds to `seconds`."""
    fake_time = SimpleNamespace(seconds=0.0)
    monkeypatch.setattr(time, "perf_counter", lambda: fake_time.seconds)
    monkeypatch.setattr(cost, "_get_other_cpu_seconds", lambda: 0)
    return fake_time


@pytest.fixture
def images():
    dataset = create_demo_dataset()
    return dataset.get_images(dataset.get_shuffled_rows("val"))


def make_compute(fake_time, batch_sizes):
    """Return a `compute` function that takes one second per image, and logs its batch sizes."""

    def compute(batch):
        fake_time.seconds += len(batch)
        batch_sizes.append(len(batch))
        return batch.arrays(2).reshape(len(batch), -1)

    return compute


def test_rows_are_computed_once_and_always_add_their_original_cost(fake_time, images):
    batch_sizes = []
    for batch in (images.take(range(10)), images, images.take([5, 30, 5])):
        cache = create_cache()
        for _ in range(2):
            assert np.array_equal(
                cache.rows(["k"], batch, make_compute(fake_time, batch_sizes)), batch.arrays(2).reshape(len(batch), -1)
            )
        assert cache.clock.get_total_cost().seconds == len(set(batch.keys))
    assert batch_sizes == [10, 30]


@pytest.mark.parametrize(("code", "key", "compute_count"), [("a", 1, 1), ("b", 1, 2), ("a", 2, 2)])
def test_rows_are_keyed_on_code_and_key(code, key, compute_count, fake_time, images):
    batch_sizes = []
    create_cache(code="a").rows(["k", 1], images, make_compute(fake_time, batch_sizes))
    create_cache(code=code).rows(["k", key], images, make_compute(fake_time, batch_sizes))
    assert len(batch_sizes) == compute_count


def test_a_truncated_shard_is_recomputed(fake_time, images, data_directory):
    batch_sizes = []
    expected = create_cache().rows(["k"], images, make_compute(fake_time, batch_sizes))
    (shard,) = data_directory.glob("cache/*/*.npz")
    shard.write_bytes(shard.read_bytes()[:300])
    np.testing.assert_array_equal(create_cache().rows(["k"], images, make_compute(fake_time, batch_sizes)), expected)
    assert len(batch_sizes) == 2


def test_pruning_removes_only_unused_rows(fake_time, images):
    batch_sizes = []
    create_cache().rows(["k"], images, make_compute(fake_time, batch_sizes))
    assert wastebench.prune(unused_days=1) == 0
    assert wastebench.prune() > 0
    create_cache().rows(["k"], images, make_compute(fake_time, batch_sizes))
    assert len(batch_sizes) == 2


def test_a_directory_is_built_once_includes_nested_costs_and_is_rebuilt_if_truncated(fake_time, images):
    builds = []
    for attempt in range(3):
        cache = create_cache()

        def build(directory, cache=cache):
            builds.append(cache.rows(["k"], images, make_compute(fake_time, [])))
            fake_time.seconds += 7
            (directory / "weights").write_text("complete")

        directory = cache.folder(["f"], build)
        assert ((directory / "weights").read_text(), cache.clock.get_total_cost().seconds) == ("complete", 47)
        if attempt == 1:
            (directory / "weights").write_text("")
    assert len(builds) == 2


@pytest.mark.parametrize(("resume_epoch", "seconds"), [(3, 30), (1, 10)])
def test_resumed_epochs_keep_their_time_and_a_restart_does_not(resume_epoch, seconds, fake_time, tmp_path):
    for epochs in ([1, 2, 3], [resume_epoch]):
        run = RunContext("ab", tmp_path, create_cache())
        for epoch in epochs:
            fake_time.seconds += 10
            run.log_epoch(epoch, loss=1)
    assert (run.cache.clock.get_total_cost().seconds, len(run.epochs)) == (seconds, resume_epoch)


@pytest.mark.parametrize("is_cached", [False, True])
def test_a_run_stopped_after_its_last_epoch_keeps_its_time(is_cached, fake_time, tmp_path):
    def fit(epochs):
        run = RunContext("ab", tmp_path, create_cache())

        def train(directory):
            for epoch in epochs:
                fake_time.seconds += 10
                run.log_epoch(epoch, loss=1)
            if epochs:
                raise KeyboardInterrupt

        run.cache.folder(["tuned"], train) if is_cached else train(None)
        return run.cache.clock.get_total_cost().seconds

    with pytest.raises(KeyboardInterrupt):
        fit([1, 2, 3])
    assert [fit([]), fit([])] == [30, 30]


def test_a_model_that_logs_no_epoch_keeps_the_time_until_its_checkpoint(fake_time, tmp_path, monkeypatch):
    for start_time in (1000, 5000):
        monkeypatch.setattr(time, "time", lambda start_time=start_time: start_time)
        (file := RunContext("ab", tmp_path, create_cache()).checkpoints / "state").touch()
        os.utime(file, (start_time + 20, start_time + 20))
    assert RunContext("ab", tmp_path, create_cache()).cache.clock.get_total_cost().seconds == 40


def test_cached_gpu_time_counts_as_gpu_time(fake_time, images, monkeypatch):
    for uses_gpu in (True, False):
        monkeypatch.setattr(cost, "is_gpu_in_use", lambda uses_gpu=uses_gpu: uses_gpu)
        (cache := create_cache()).rows(["k"], images, make_compute(fake_time, []))
    assert cache.clock.get_total_cost().gpu_seconds == len(images)


def test_latency_is_the_warm_time_at_batch_size_1_even_if_the_row_is_cached(fake_time, images):
    calls = []

    def compute(batch):
        fake_time.seconds += 100 if not calls or len(batch) > 1 else 3
        calls.append(len(batch))
        return batch.arrays(2)

    for _ in range(2):
        cache = create_cache()

        def predict_proba(batch, cache=cache):
            cache.rows(["k"], batch, compute)
            fake_time.seconds += 1

        model = SimpleNamespace(predict_proba=predict_proba)
        model.predict_proba(images)
        assert measure_latency(model, images, cache) == 4
    assert calls == [40, 1, 1, 1, 1]


def test_a_latency_measured_under_contention_expires(fake_time, images, monkeypatch):
    load = SimpleNamespace(other_cpu_seconds=0, factor=5)
    monkeypatch.setattr(cost, "_get_other_cpu_seconds", lambda: load.other_cpu_seconds)
    monkeypatch.setattr(time, "time", lambda: fake_time.seconds)

    def compute(batch):
        fake_time.seconds += 0.1 * load.factor
        load.other_cpu_seconds += 0.1 * (load.factor - 1) * psutil.cpu_count()
        return batch.arrays(2)

    def measure_after(seconds, factor):
        fake_time.seconds, load.factor, cache = fake_time.seconds + seconds, factor, create_cache()
        model = SimpleNamespace(predict_proba=lambda batch: cache.rows(["k"], batch, compute))
        return measure_latency(model, images, cache)

    latencies = [measure_after(0, 5), measure_after(60, 1), measure_after(3600, 1), measure_after(3600, 5)]
    assert latencies == pytest.approx([0.5, 0.5, 0.1, 0.1])


def test_cpu_contention_sets_shared_cores(fake_time, monkeypatch):
    clock = cost.Clock()
    fake_time.seconds += 10
    assert not clock.get_total_cost().shared_cores
    monkeypatch.setattr(cost, "_get_other_cpu_seconds", lambda: 1000)
    assert clock.get_total_cost().shared_cores


def test_rows_larger_than_memory_are_rejected_at_the_first_shard(images, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=1000))
    with pytest.raises(wastebench.WastebenchError, match="more than this machine's memory"):
        create_cache().rows(["k"], images, lambda batch: batch.arrays(8))


def test_a_chunk_spans_several_shards(tmp_path):
    images, chunk_sizes = wastebench.Images(bytes, [str(index) for index in range(1000)]), []

    def compute(chunk):
        chunk_sizes.append(len(chunk))
        return np.array([[int(key[:8], 16)] for key in chunk.keys])

    for _ in range(2):
        rows = create_cache(tmp_path).rows(["k"], images, compute, chunk_size=600)
        assert rows.ravel().tolist() == [int(key[:8], 16) for key in images.keys]
    assert (len(chunk_sizes), sum(chunk_sizes), len(list(tmp_path.rglob("*.npz")))) == (2, 1000, 5)
