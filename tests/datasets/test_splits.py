from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import wastebench
from tests.helpers import write_class_directories, write_file
from wastebench import WastebenchError
from wastebench.datasets.manifest import Row
from wastebench.datasets.options import DatasetOptions
from wastebench.datasets.splits import assign_folds, split_groups
from wastebench.ingest.resolver import resolve_dataset
from wastebench.metrics.predictions import Predictions, read_predictions


def get_ids(rows):
    return [row.id for row in rows]


@given(st.lists(st.integers(1, 6), min_size=24, max_size=80), st.integers(3, 8))
def test_folds_keep_groups_together_and_contain_every_class(sizes, count):
    rows = [
        Row(f"{group}/{index}", f"{group}/{index}", "abc"[group % 3], "train", str(group))
        for group, size in enumerate(sizes)
        for index in range(size)
    ]
    manifest = assign_folds(rows, count)
    assert manifest == assign_folds(rows[::-1], count)
    assert (manifest.fold_count, len({(row.group, row.split) for row in manifest.rows})) == (count, len(sizes))
    for label in "abc":
        fold_sizes = Counter(row.split for row in manifest.rows if row.label == label)
        assert len(fold_sizes) == count
        assert max(fold_sizes.values()) - min(fold_sizes.values()) <= 6


def test_every_image_is_tested_once_and_the_next_fold_validates():
    dataset = resolve_dataset("demo", DatasetOptions(folds=4))
    assert (dataset.name, dataset.manifest) == ("demo-folds4", resolve_dataset("demo-folds4").manifest)
    assert (dataset.manifest.test_sets, list(dataset.manifest.splits)) == (["test"], ["val", "test"])
    folds = [dataset.get_fold(index) for index in range(4)]
    assert sorted(name for fold in folds for name in get_ids(fold.get_split("test"))) == get_ids(
        dataset.get_split("test")
    )
    assert get_ids(folds[3].get_split("val")) == get_ids(folds[0].get_split("test"))
    assert folds[0].manifest.sizes == {"train": 140, "val": 70, "test": 70}
    assert dataset.sample(60).manifest.fold_count == 4


def test_pooled_predictions_are_read_as_the_requested_split(tmp_path):
    manifest = resolve_dataset("demo-folds3").manifest
    labels = np.array(manifest.split_labels["test"])
    file = write_file(tmp_path / "p.csv", Predictions(labels).to_csv(manifest, "test").encode())
    assert read_predictions(file, manifest)["test"].classes.tolist() == labels.tolist()
    assert list(read_predictions(file, manifest, split="val")) == ["val"]


def test_a_registered_dataset_in_folds_is_fetched_as_itself(shared_data):
    dataset = resolve_dataset("compostnet-folds5")
    assert (dataset.spec, len(dataset.manifest.rows)) == (None, 1800 + 341 + 474)
    wastebench.fetch_dataset(dataset.name, shared_data / "compostnet")
    assert wastebench.verify_dataset("compostnet") == 2728


@given(st.lists(st.tuples(st.sampled_from("abc"), st.integers(1, 4)), min_size=1, max_size=200), st.randoms())
def test_splits_are_stratified_and_ignore_the_order_of_the_input(sizes, random):
    groups = {f"g{index}": [label] * size for index, (label, size) in enumerate(sizes)}
    fractions = {"train": 0.6, "test": 0.25, "val": 0.15}
    assignment = split_groups(groups, fractions)
    assert assignment == split_groups(dict(random.sample(list(groups.items()), len(groups))), fractions)
    for label in "abc":
        group_sizes = {name: len(labels) for name, labels in groups.items() if labels[0] == label}
        for split, fraction in fractions.items():
            split_size = sum(size for name, size in group_sizes.items() if assignment[name] == split)
            assert split_size or len(group_sizes) < 3
            assert abs(split_size - fraction * sum(group_sizes.values())) <= 5


@pytest.mark.parametrize(("count", "message"), [(2, "--folds must be 3 to 20, not 2"), (20, "20 folds need 20 groups")])
def test_rejects_an_impossible_fold_count(count, message, tmp_path):
    write_class_directories(tmp_path / "d", {"a": 6, "b": 6})
    with pytest.raises(WastebenchError, match=message):
        resolve_dataset(tmp_path / "d", DatasetOptions(folds=count))


def test_rejects_folds_that_leave_a_class_without_training_images():
    with pytest.raises(WastebenchError, match="no training image of b"):
        assign_folds([Row(str(index), str(index), "ab"[index > 7], "train", str(index)) for index in range(10)], 3)
