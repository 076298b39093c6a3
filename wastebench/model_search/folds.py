"""The manifests of the validation runs and of the refit. None has a `val` split, so no model can tune on its fold."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..datasets.manifest import HOLDOUT, Manifest, Row, get_fold_names, is_fold
from ..datasets.splits import split_groups
from ..utils.errors import WastebenchError

FOLD_COUNT = 5
MAX_HELD_OUT_IMAGES = 2000  # no further fold is added after this many, since the standard error is about one point


@dataclass(frozen=True)
class Folds:
    manifests: tuple[Manifest, ...]
    refit_manifest: Manifest
    is_given: bool  # whether the dataset defines the held-out images

    @cached_property
    def held_out_rows(self) -> list[Row]:
        """The held-out rows of each fold in turn. Every candidate's predictions cover a prefix of them."""
        return [row for manifest in self.manifests for row in manifest.splits[HOLDOUT]]

    @cached_property
    def groups(self) -> np.ndarray:
        """The group index of each held-out row."""
        indices: dict[str, int] = {}
        return np.array([indices.setdefault(row.group, len(indices)) for row in self.held_out_rows])

    @property
    def unvalidated_classes(self) -> list[str]:
        return sorted(set(self.refit_manifest.class_names) - {row.label for row in self.held_out_rows})

    @property
    def test_count(self) -> int:
        return len(self.refit_manifest.rows) - self.refit_manifest.sizes["train"]

    def describe(self) -> str:
        sizes = self.refit_manifest.sizes
        method = f"{len(self.manifests)} fold{'s' if len(self.manifests) > 1 else ''} by group"
        return (
            f"Selecting on {'the given split' if self.is_given else method}: {len(self.held_out_rows):,} of "
            f"the {sizes['train']:,} labeled images, in {self.groups.max() + 1:,} groups."
        ) + (
            f" The {self.test_count:,} test images are used neither to select nor to train." if self.test_count else ""
        )


def create_folds(manifest: Manifest, fold_count: int = FOLD_COUNT, keep_given: bool = True) -> Folds:
    """Hold out the given `val` split or the given folds, or else assign folds by group. Test sets stay as they are."""
    labeled, test_rows = list[Row](), list[Row]()
    for row in manifest.rows:
        (labeled if row.split in ("train", "val") or is_fold(row.split) else test_rows).append(row)
    if not labeled:
        raise WastebenchError("The dataset has no training images. Pass a dataset with a train split, or with none.")
    given_names = get_fold_names(manifest.fold_count) or (["val"] if "val" in manifest.sizes else [])
    given_names = given_names if keep_given else []
    names = given_names or get_fold_names(fold_count)
    labels_by_group: dict[str, list[str]] = {}
    for row in labeled:
        labels_by_group.setdefault(row.group, []).append(row.label)
    if given_names:
        assignment = {row.group: row.split for row in labeled}
    else:
        assignment = split_groups(labels_by_group, dict.fromkeys(names, 1 / fold_count))

    def build_manifest(held_out_groups: Collection[str]) -> Manifest:
        rows = [row._replace(split=HOLDOUT if row.group in held_out_groups else "train") for row in labeled]
        # A given test set may have the name that the folds use.
        rows += [row._replace(split=f"given-{HOLDOUT}") if row.split == HOLDOUT else row for row in test_rows]
        return Manifest(tuple(sorted(rows)))

    manifests: list[Manifest] = []
    for name in names:
        groups = _keep_classes_in_training(
            {group for group in assignment if assignment[group] == name}, labels_by_group
        )
        if groups and sum(fold.sizes[HOLDOUT] for fold in manifests) < MAX_HELD_OUT_IMAGES:
            manifests.append(build_manifest(groups))
    if not manifests:
        raise WastebenchError(
            "No image can be held out, since no class has two independent groups of images. Add images, or pass "
            "--group-by none to split within groups, which inflates scores."
        )
    return Folds(tuple(manifests), build_manifest(()), bool(given_names))


def _keep_classes_in_training(held_out_groups: set[str], labels_by_group: dict[str, list[str]]) -> set[str]:
    """Return `held_out_groups` without those that the training set needs in order to have every class."""
    counts = Counter(label for group in labels_by_group.keys() - held_out_groups for label in labels_by_group[group])
    remaining = set()
    for group in sorted(held_out_groups):
        if all(counts[label] for label in labels_by_group[group]):
            remaining.add(group)
        else:
            counts.update(labels_by_group[group])
    return remaining
