from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from wastebench import WastebenchError
from wastebench.datasets.manifest import HOLDOUT, Manifest, Row
from wastebench.model_search.folds import MAX_HELD_OUT_IMAGES, create_folds

GROUPS = st.lists(st.text("abc", min_size=1, max_size=4), max_size=20).map(lambda groups: ["a", "a", *groups])


def build_manifest(**groups_by_split):
    """A group is a string with one class name per image."""
    return Manifest.from_rows(
        Row(f"{split}{group}-{index}", f"{split}{group}-{index}", label, split, f"{split}{group}")
        for split, groups in groups_by_split.items()
        for group, labels in enumerate(groups)
        for index, label in enumerate(labels)
    )


def get_ids(manifest, split):
    return {row.id for row in manifest.splits[split]}


@given(GROUPS, st.integers(3, 8))
def test_folds_hold_out_whole_groups_once_and_train_on_every_class(groups, fold_count):
    manifest = build_manifest(train=groups, test=["a", "aa"])
    folds = create_folds(manifest, fold_count)
    assert max(Counter(row.id for row in folds.held_out_rows).values()) == 1
    assert folds.refit_manifest == manifest
    for fold in folds.manifests:
        Manifest.from_rows(fold.rows)  # raises if a group is in two splits
        assert {row.label for row in fold.splits["train"]} == set(manifest.class_names)
        assert get_ids(fold, "train") | get_ids(fold, HOLDOUT) == get_ids(manifest, "train")
        assert fold.splits["test"] == manifest.splits["test"]


def test_a_class_with_one_group_is_never_held_out():
    folds = create_folds(build_manifest(train=["a", "b"] * 5 + ["ccc"]))
    assert (len(folds.manifests), len(folds.held_out_rows), folds.unvalidated_classes) == (5, 10, ["c"])
    with pytest.raises(WastebenchError, match="no class has two independent groups"):
        create_folds(build_manifest(train=["aa", "bb"]))


def test_a_given_validation_split_is_the_only_fold_and_joins_the_refit():
    manifest = build_manifest(train=["a", "b"] * 5, val=["a", "b"], holdout=["ab"])
    folds = create_folds(manifest)
    assert [get_ids(fold, HOLDOUT) for fold in folds.manifests] == [get_ids(manifest, "val")]
    assert folds.refit_manifest.sizes == {"train": 12, "given-holdout": 2}
    assert len(create_folds(manifest, 3, keep_given=False).held_out_rows) == 12


def test_given_folds_are_kept():
    manifest = build_manifest(fold0=["a", "b"], fold1=["ab"], fold2=["aab"])
    assert [fold.sizes[HOLDOUT] for fold in create_folds(manifest).manifests] == [2, 2, 3]


def test_a_large_dataset_needs_one_fold():
    assert len(create_folds(build_manifest(train=["ab" * (MAX_HELD_OUT_IMAGES // 2)] * 5)).manifests) == 1
