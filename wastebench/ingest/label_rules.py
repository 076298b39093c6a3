"""Rules for labels that apply to every reader: unlabelled images, `--map`, multi-label rows and small classes."""

import re
import shlex
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace

from ..datasets.image_record import ImageRecord
from ..datasets.manifest import Row
from ..datasets.relabelling import ClassPairs, resolve_mapping
from ..utils.errors import WastebenchError, format_truncated_list
from ..utils.tables import is_missing_value, normalize_name
from .listing import WARNING_PREFIX, Listing, format_count

# Includes what `predict` writes for an abstention if `unsure` is a class.
UNLABELLED_PATTERN = re.compile(r"_*(no[ _-]?labels?|(un|not[ _-]?)label?led)_*|\(+abstained\)+")
WORD_PATTERN = re.compile(r"""[^\s,;|+/&_\-\[\]{}'"]+""")
MAX_LABEL_WORDS = 30
TRAINING_SPLITS = ("", "train")


def is_unlabelled(label: str) -> bool:
    return is_missing_value(label) or UNLABELLED_PATTERN.fullmatch(normalize_name(label)) is not None


def clear_placeholder_labels(images: list[ImageRecord]) -> list[ImageRecord]:
    placeholders = set(filter(is_unlabelled, {image.label for image in images})) - {""}
    return [image._replace(label="") if image.label in placeholders else image for image in images]


def apply_mapping(listing: Listing, mapping: ClassPairs) -> Listing:
    """Return `listing` with the classes of `mapping`."""
    if mapping:
        new_names, notes = resolve_mapping(Counter(image.label for image in listing.images if image.label), mapping)
        images = [
            image._replace(label=new_names.get(image.label, ""))
            for image in listing.images
            if not image.label or new_names[image.label]
        ]
        listing = replace(listing, images=images, notes=[*listing.notes, *notes])
    return listing


def check_single_labels(source: str, listing: Listing, mapping: ClassPairs) -> None:
    """Raise if a label consists of other class names, unless `mapping` declares it a class."""
    words = {label: tuple(WORD_PATTERN.findall(normalize_name(label))) for label in sorted(listing.labels)}
    classes, targets = set(words.values()), {normalize_name(target) for _, target in mapping}
    for label in words:
        if normalize_name(label) not in targets and len(parts := _split_into_classes(words[label], classes)) > 1:
            image_id = next(image.id for image in listing.images if image.label == label)
            raise WastebenchError(
                f"{source}: {image_id} has several labels ({format_truncated_list(parts)}). Multi-label data is not "
                f"supported: keep one label, or pass --map {shlex.quote(f'{label}=')} to drop such images, or "
                f"--map {shlex.quote(f'{label}={label}')} if it is one class."
            )


def _split_into_classes(words: tuple[str, ...], classes: Collection[tuple[str, ...]]) -> list[str]:
    """Return the other classes whose names make up `words`, or nothing."""
    parts_by_length: dict[int, list[str]] = {0: []}
    for end in range(1, min(len(words), MAX_LABEL_WORDS) + 1):
        for start in list(parts_by_length):
            if words[start:end] in classes and end - start < len(words):
                parts_by_length[end] = [*parts_by_length[start], " ".join(words[start:end])]
    return sorted(set(parts_by_length.get(len(words), [])))


def drop_small_classes[T: (ImageRecord, Row)](
    source: str, listing: Listing, images: Sequence[T], sizes: Counter[str], min_count: int, unit: str, notes: list[str]
) -> list[T]:
    """Return `images` without the classes whose size in `sizes` is below `min_count`, and add a warning to `notes`."""
    counts = Counter(image.label for image in images)
    if not (small_classes := sorted(label for label in counts if sizes[label] < min_count)):
        return list(images)
    # Dropping a class that a given test set covers well would change the benchmark, and could hide a misspelling.
    held_out_counts = Counter(image.label for image in images if image.split not in TRAINING_SPLITS)
    if len(counts) - len(small_classes) < 2 or any(
        held_out_counts[label] >= max(min_count, 3) for label in small_classes
    ):
        examples = format_truncated_list(f"{label!r} ({format_count(sizes[label], unit)})" for label in small_classes)
        hint = f" --group-by none ignores {listing.group_source}." if listing.group_source else ""
        raise WastebenchError(
            f"Too few {unit}s to train on and split: {examples}, reading {source} as {listing.layout}. "
            f"A class needs at least {min_count} groups in its training data; duplicates count as one group. "
            f"Add images, or merge or drop the class with --map.{hint}"
        )
    examples = format_truncated_list(
        (f"{label} ({format_count(counts[label], 'image')})" for label in small_classes), 8
    )
    notes.append(
        f"{WARNING_PREFIX}left out {format_count(len(small_classes), 'class')} with too few {unit}s to "
        f"split: {examples}. A class needs {min_count} groups; --map merges classes"
    )
    return [image for image in images if sizes[image.label] >= min_count]
