"""`--force` trains every cached state again, and keeps what is not trained."""

from collections import Counter
from contextlib import contextmanager
from shutil import copytree

import pytest

import wastebench
from tests.helpers import create_cache, read_event_log
from wastebench.cache.feature_cache import DiskCache
from wastebench.utils import locks


def read_saved_weights(data_directory):
    """Return the weights of every run, oldest first."""
    files = sorted(data_directory.glob("runs/*/*/model/weights"), key=lambda file: file.parents[1].name)
    return [file.read_text() for file in files]


@pytest.mark.slow
@pytest.mark.parametrize("jobs", [1, 2])
def test_force_trains_once_per_command_and_keeps_earlier_models(
    jobs, mlflow_store, install_plugin, event_log, data_directory
):
    install_plugin("cached_training")
    (first,) = wastebench.evaluate("cached-training", "demo")
    (old_weights,) = read_saved_weights(data_directory)

    forced = wastebench.evaluate("cached-training", "demo", seeds=2, force=True, jobs=jobs)
    wastebench.evaluate("cached-training", "demo", params={"head": 1})

    assert Counter(read_event_log("events")) == {"convert": 1, "extract": 1, "train": 2}
    first_weights, *later_weights = read_saved_weights(data_directory)
    assert first_weights == old_weights
    assert later_weights == [later_weights[0]] * 3
    assert later_weights[0] != old_weights
    for result in (first, forced[0]):  # a loaded model fails on the cached features of other weights
        assert wastebench.test(result.run_id, "demo")[0].n_test == result.n_test


def make_forced_cache(root, generation):
    return DiskCache(create_cache()._scope, root, generation)


def get_weights(cache, value):
    return (cache.folder(["weights"], lambda directory: (directory / "w").write_text(value)) / "w").read_text()


def test_a_conversion_of_trained_weights_is_rebuilt_with_them(tmp_path):
    for generation in ("", "a", "b"):
        cache = make_forced_cache(tmp_path, generation)
        weights = get_weights(cache, f"weights {generation}")
        converted = cache.folder(["int8"], lambda path, text=weights: (path / "w").write_text(text), trained=False)
        assert (converted / "w").read_text() == f"weights {generation}"


def test_an_interrupted_forced_training_is_resumed_and_the_old_weights_are_not_used(tmp_path):
    def interrupt(directory):
        raise KeyboardInterrupt

    get_weights(create_cache(tmp_path), "old")
    with pytest.raises(KeyboardInterrupt):
        make_forced_cache(tmp_path, "a").folder(["weights"], interrupt)
    assert get_weights(create_cache(tmp_path), "resumed") == "resumed"


def test_cluster_nodes_share_one_forced_training(tmp_path, monkeypatch):
    class CopyingStorage(locks.SharedStorage):
        @contextmanager
        def acquire_lock(self, lock, blocking=True):
            yield

        def pull(self, directory):
            if (source := tmp_path / "origin" / directory.name).exists():
                copytree(source, directory, dirs_exist_ok=True)

        def push(self, directory):
            copytree(directory, tmp_path / "origin" / directory.name, dirs_exist_ok=True)

    monkeypatch.setattr(locks, "shared_storage", CopyingStorage())
    commands = [("node0", ""), ("node1", "a"), ("node0", "a"), ("node2", ""), ("node2", "b"), ("node0", "")]
    weights = [
        get_weights(make_forced_cache(tmp_path / node, generation), str(index))
        for index, (node, generation) in enumerate(commands)
    ]
    assert weights == ["0", "1", "1", "1", "4", "4"]
