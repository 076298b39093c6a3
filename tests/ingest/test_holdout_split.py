import random
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from wastebench.ingest.holdout_split import assign_splits


@given(st.lists(st.dictionaries(st.sampled_from("abc"), st.integers(1, 30), min_size=1), min_size=1, max_size=60))
def test_assigned_splits_keep_every_class_in_train_and_ignore_order(sizes):
    groups = {f"g{index}": Counter(labels) for index, labels in enumerate(sizes)}
    assigned = assign_splits(groups, {"test": 0.2, "val": 0.15})
    assert assigned == assign_splits(dict(reversed(groups.items())), {"test": 0.2, "val": 0.15})
    train_classes = {label for name, labels in groups.items() if assigned[name] == "train" for label in labels}
    assert train_classes == {label for labels in sizes for label in labels}


@given(st.lists(st.integers(3, 300), min_size=2, max_size=4), st.integers())
def test_every_class_is_within_tolerance_of_its_fraction(sizes, salt):
    groups = {f"{salt} {label} {index}": Counter([label]) for label, size in enumerate(sizes) for index in range(size)}
    assigned = assign_splits(groups, {"test": 0.2, "val": 0.15})
    split_counts = Counter((split, *groups[name]) for name, split in assigned.items())
    for label, size in enumerate(sizes):
        assert min(split_counts[split, label] for split in ("train", "val", "test")) >= 1
        assert abs(split_counts["test", label] - 0.2 * size) <= max(0.5, min(3, 0.2 * size / 3)) + 1e-9


@pytest.mark.parametrize(("size", "relabelled_count", "added_count"), [(600, 20, 0), (180, 0, 10)])
def test_90_percent_of_the_test_set_is_stable_under_edits(size, relabelled_count, added_count):
    def select_test_set(labels):
        assigned = assign_splits({name: Counter([label]) for name, label in labels.items()}, {"test": 0.2})
        return {name for name, split in assigned.items() if split == "test"}

    for seed in range(30):
        rng = random.Random(seed)
        labels = {f"{seed} {index}": index % 6 for index in range(size)}
        before = select_test_set(labels)
        labels |= {
            name: (labels[name] + rng.randrange(1, 6)) % 6 for name in rng.sample(list(labels), relabelled_count)
        }
        labels |= {f"{seed} new {index}": rng.randrange(6) for index in range(added_count)}
        assert len(before & select_test_set(labels)) >= 0.9 * len(before)
