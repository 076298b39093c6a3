"""Seeded, stratified group splits: all images of a group go to the same split."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from ..utils.console import print_notice
from ..utils.errors import WastebenchError, format_truncated_list
from ..utils.files import hash_bytes
from .dataset import Dataset
from .manifest import MAX_FOLDS, MIN_FOLDS, Manifest, Row, get_fold_names
from .reference import DatasetReference

# When a group crosses splits, its images in the earliest of these splits are kept.
SPLIT_PRECEDENCE = ("test", "val", "train", "")


def split_groups(groups: Mapping[str, Sequence[str]], fractions: Mapping[str, float], seed: int = 0) -> dict[str, str]:
    """Assigns each group, given as its images' labels, to one of the splits in `fractions`.

    The assignment is greedy: largest group first, to the split that is furthest below its target for the group's
    classes. Ties are ordered by a hash and not by a random generator, so the result is the same on every platform.
    """
    class_counts: dict[str, Counter[str]] = {split: Counter() for split in fractions}
    sizes = dict.fromkeys(fractions, 0)
    has_equal_fractions = len(set(fractions.values())) == 1
    assignment = {}
    for name in sorted(groups, key=lambda name: (-len(groups[name]), hash_bytes(f"{seed} {name}".encode()))):
        labels = Counter(groups[name])
        costs = {
            split: (
                -sum(not class_counts[split][label] for label in labels),  # every split needs every class
                sum(count * (class_counts[split][label] + count / 2) for label, count in labels.items()) / fraction,
                sizes[split] if has_equal_fractions else 0,  # or the first split would get every remainder
            )
            for split, fraction in fractions.items()
        }
        assignment[name] = min(costs, key=costs.__getitem__)
        class_counts[assignment[name]].update(labels)
        sizes[assignment[name]] += len(groups[name])
    return assignment


def check_fold_count(count: int) -> None:
    if not MIN_FOLDS <= count <= MAX_FOLDS:
        raise WastebenchError(
            f"--folds must be {MIN_FOLDS} to {MAX_FOLDS}, not {count}: one fold is the test set, the next is the "
            "validation set, and the rest are the training set."
        )


def create_folded_dataset(dataset: Dataset, count: int) -> Dataset:
    """Returns `dataset` in `count` folds. Extra test sets come from other distributions, so they are excluded."""
    check_fold_count(count)
    manifest = dataset.manifest
    if manifest.fold_count == count:
        return dataset
    extra_test_sets = [name for name in manifest.test_sets if name != "test"]
    folded = assign_folds((row for row in manifest.rows if row.split not in extra_test_sets), count)
    name = DatasetReference(dataset.name, fold_count=count).name
    print_notice(
        f"{name}: {len(folded.rows):,} images in {count} folds by group, instead of the published split"
        + (f"; excluded {format_truncated_list(extra_test_sets)}" if extra_test_sets else "")
    )
    return dataset.derive(name, folded)


def assign_folds(rows: Iterable[Row], count: int) -> Manifest:
    rows = list(rows)
    labels: dict[str, list[str]] = {}
    for row in rows:
        labels.setdefault(row.group, []).append(row.label)
    if len(labels) < count:
        raise WastebenchError(f"{count} folds need {count} groups of images, and there are {len(labels)}.")
    folds = split_groups(labels, dict.fromkeys(get_fold_names(count), 1 / count))
    manifest = Manifest.from_rows(row._replace(split=folds[row.group]) for row in rows)
    check_classes_are_trained(manifest)
    return manifest


def check_classes_are_trained(manifest: Manifest) -> None:
    folds = get_fold_names(manifest.fold_count)
    label_folds = {(row.label, row.split) for row in manifest.rows}
    fold_counts = Counter(label for label, _ in label_folds)
    untrained_labels = {
        label
        for label in manifest.class_names
        for held_out in zip(folds, [*folds[1:], folds[0]], strict=True)
        if fold_counts[label] == sum((label, fold) in label_folds for fold in held_out)
    }
    if untrained_labels:
        raise WastebenchError(
            f"Some folds would have no training image of {format_truncated_list(sorted(untrained_labels))}. "
            f"A class needs images in {MIN_FOLDS} folds, and so in {MIN_FOLDS} groups. Add images or remove the class."
        )
