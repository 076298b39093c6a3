"""The result of a format reader, and the summary of it that is printed."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field

from ..datasets.image_record import ImageRecord
from ..utils.console import print_notice
from ..utils.errors import format_truncated_list

MAX_CLASSES_SHOWN = 12
MAX_LINE_LENGTH = 300
WARNING_PREFIX = "warning: "  # a note that starts with it is stored in every run on the dataset


@dataclass
class Listing:
    """A dataset's images, including unlabelled ones so that they can be reported.

    The strings are printed in the summary. `layout` and `notes` are also part of the dataset's cache key.
    """

    images: list[ImageRecord]
    layout: str  # "read as ..."
    split_source: str = ""  # "split given by ..."
    group_source: str = ""  # "groups given by ..."
    notes: list[str] = field(default_factory=list)

    @property
    def labels(self) -> set[str]:
        return {image.label for image in self.images} - {""}


def assign_box_ids(images: Iterable[ImageRecord]) -> Iterator[ImageRecord]:
    """Append `#N` to the id of each box, numbering the boxes of a source image from 1."""
    box_counts: Counter[str] = Counter()
    for image in images:
        box_counts[image.id] += 1
        yield image._replace(id=f"{image.id}#{box_counts[image.id]}") if image.box else image


def format_count(count: int, noun: str) -> str:
    plural = re.sub("y$", "ie", noun) + ("es" if noun.endswith(("x", "s")) else "s")
    return f"{count:,} {noun if count == 1 else plural}"


def describe_ignored_columns(names: Collection[str]) -> list[str]:
    noun = "columns" if len(names) > 1 else "column"
    return [f"ignored the {noun} {format_truncated_list(names, 8)}"] if names else []


def describe_listing(listing: Listing) -> list[str]:
    labelled = [image for image in listing.images if image.label]
    classes = Counter(image.label for image in labelled)
    counts = format_truncated_list(
        (f"{label} {count:,}" for label, count in sorted(classes.items())), MAX_CLASSES_SHOWN
    )
    lines = [f"read as {listing.layout}", f"{format_count(len(classes), 'class')}: {counts}"]
    splits = Counter(image.split for image in labelled)
    if any(splits):
        sizes = format_truncated_list(
            (f"{count:,} {split or 'unassigned, used as train'}" for split, count in splits.most_common()), 6
        )
        lines.append(f"split given by {listing.split_source}: {sizes}")
    else:
        lines.append("no split is given")
    if unlabelled_ids := [image.id for image in listing.images if not image.label]:
        examples = format_truncated_list(unlabelled_ids, 3)
        lines.append(f"left out {format_count(len(unlabelled_ids), 'image')} with no label in this layout: {examples}")
    return [*lines, *listing.notes]


def select_warnings(notes: Iterable[str]) -> tuple[str, ...]:
    """Return the notes that start with `WARNING_PREFIX`, without the prefix and each on one line."""
    return tuple(
        " ".join(text.removeprefix(WARNING_PREFIX).split()) for text in notes if text.startswith(WARNING_PREFIX)
    )


def print_summary(name: str, notes: Iterable[str]) -> None:
    lines = "\n  ".join(notes).splitlines()
    print_notice(
        f"{name}: "
        + "\n".join(line if len(line) <= MAX_LINE_LENGTH else line[: MAX_LINE_LENGTH - 1] + "…" for line in lines)
    )
