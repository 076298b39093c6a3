"""Few-shot draws: the training and validation images that a seed selects.

A draw depends only on the manifest and on SHA-256, so it is equal for every model, machine and library version.
Stored runs are read by repeating their draw, so its output must never change.
"""

from collections import Counter
from collections.abc import Iterable
from functools import lru_cache

from ..utils.errors import format_truncated_list
from ..utils.files import hash_bytes
from .manifest import Manifest, Row


def order_by_class(rows: Iterable[Row], salt: str) -> dict[str, list[Row]]:
    """Returns each class's rows in hash order, taking one row from every group before a second from any."""
    groups_by_class: dict[str, dict[str, list[Row]]] = {}
    for row in sorted(rows, key=lambda row: (hash_bytes(f"{salt} image {row.image_key}".encode()), row.id)):
        groups_by_class.setdefault(row.label, {}).setdefault(row.group, []).append(row)
    ordered = {}
    for label, groups in groups_by_class.items():
        # Groups are hashed by name, so that a group's chance doesn't grow with its size.
        names = sorted(groups, key=lambda name: hash_bytes(f"{salt} group {label} {name}".encode()))
        ranked = [(rank, index, row) for index, name in enumerate(names) for rank, row in enumerate(groups[name])]
        ordered[label] = [row for _, _, row in sorted(ranked)]
    return ordered


@lru_cache(maxsize=4)
def draw_shots(manifest: Manifest, shots: int | None, seed: int) -> Manifest:
    """Keeps up to `shots` training images per class, no more validation images than that, and every test image.

    With `shots=None`, or without a `train` split, it returns `manifest`.
    """
    if shots is None or "train" not in manifest.splits:
        return manifest
    train = [row for rows in order_by_class(manifest.splits["train"], str(seed)).values() for row in rows[:shots]]
    counts = Counter(row.label for row in train)
    val_by_class = order_by_class(manifest.splits.get("val", ()), str(seed))
    val = [row for label, rows in val_by_class.items() for row in rows[: counts[label]]]
    test = [row for name in manifest.test_sets for row in manifest.splits[name]]
    return Manifest(tuple(sorted(train + val + test))).with_classes(manifest.class_names)


def draw_validation_set(manifest: Manifest, shots: int, seed: int) -> Manifest:
    """Returns a manifest whose `val` split is the drawn validation images, pooled over any folds."""
    ids = {row.id for part in _list_folds(manifest) for row in draw_shots(part, shots, seed).splits.get("val", ())}
    return Manifest(tuple(row for row in manifest.rows if row.id in ids)).with_classes(manifest.class_names)


def list_shortfalls(manifest: Manifest, shots: int) -> list[str]:
    """Returns warnings about the classes with fewer than `shots` training images or groups, in any fold."""
    image_counts: dict[str, int] = {}
    group_counts: dict[str, int] = {}
    for part in _list_folds(manifest):
        rows = part.splits.get("train", ())
        images = Counter(row.label for row in rows)
        groups = Counter(label for label, _ in {(row.label, row.group) for row in rows})
        for label in manifest.class_names:
            if images[label] < shots:
                image_counts[label] = min(images[label], image_counts.get(label, shots))
            elif groups[label] < shots:
                group_counts[label] = min(groups[label], group_counts.get(label, shots))
    return [
        f"--shots {shots} exceeds the training {unit} of "
        f"{format_truncated_list([f'{label} ({count})' for label, count in counts.items()])}, so {consequence}."
        for counts, unit, consequence in (
            (image_counts, "images", "all of them are used"),
            (group_counts, "groups", "some drawn images share a group"),
        )
        if counts
    ]


def _list_folds(manifest: Manifest) -> list[Manifest]:
    return [manifest.get_fold(index) for index in range(manifest.fold_count)] or [manifest]
