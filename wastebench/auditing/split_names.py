"""Recognizes the names of splits in directory names, file names and table cells."""

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache

from ..datasets.image_record import ImageRecord
from ..utils.errors import WastebenchError, format_truncated_list
from ..utils.tables import normalize_name

SPLIT_WORDS = {
    **dict.fromkeys(("train", "training", "trainval"), "train"),
    **dict.fromkeys(("val", "valid", "validate", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "tests", "testing", "holdout", "heldout"), "test"),
    **dict.fromkeys(("eval", "evaluation"), "eval"),  # see `normalize_splits`
}
# Words that identify neither a class nor a split.
IMAGE_WORDS = ("images", "image", "imgs", "img", "jpegimages", "photos")
GENERIC_WORDS = ("dataset", "datasets", "data", "set", "split", *IMAGE_WORDS)
_SPLIT_NAME_PATTERN = re.compile(
    f"(?:{'|'.join(GENERIC_WORDS)}|seg)*({'|'.join(SPLIT_WORDS)})(?:{'|'.join(GENERIC_WORDS)})*"
)


def split_words(name: str) -> list[str]:
    """Return the normalized words of `name`, split at non-letters and camelCase boundaries."""
    return re.findall(r"[^\W\d_]+", normalize_name(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)))


@lru_cache(maxsize=4096)
def parse_split_name(name: str) -> str | None:
    """Return the split that `name` denotes, as in `Train`, `training_set`, `val2017` or `fold3`."""
    if fold := re.fullmatch(r"fold[ _-]?(\d{1,2})", name.strip(), re.IGNORECASE):
        return f"fold{int(fold[1])}"
    match = _SPLIT_NAME_PATTERN.fullmatch("".join(split_words(name)))
    return SPLIT_WORDS[match[1]] if match else None


@lru_cache(maxsize=4096)
def find_split_word(name: str) -> str | None:
    """Like `parse_split_name`, but allow other words, as in `waste_train` or `instances_val2017`."""
    mentioned = {SPLIT_WORDS[word] for word in split_words(name) if word in SPLIT_WORDS}
    return parse_split_name(name) or (mentioned.pop() if len(mentioned) == 1 else None)


def detect_splits(names: Iterable[str]) -> dict[str, str]:
    """Map those sibling `names` that denote a split to that split.

    A name with other words counts only beside another split, and only if no exact name denotes the same split.
    """
    mentioned = {name: split for name in names if (split := find_split_word(name))}
    exact = {name: split for name, split in mentioned.items() if parse_split_name(name)}
    exact_splits = set(exact.values())
    if len(set(mentioned.values())) < 2:
        return exact
    return {name: split for name, split in mentioned.items() if name in exact or split not in exact_splits}


def detect_directory_splits(directories: Iterable[str]) -> dict[str, str]:
    """Map each of `directories` to the split of its deepest component that names one, or to ""."""
    parts = {directory: tuple(directory.split("/")) for directory in directories}
    siblings: dict[tuple[str, ...], set[str]] = {}
    for path in parts.values():
        for depth, name in enumerate(path):
            siblings.setdefault(path[:depth], set()).add(name)
    splits = {parent: detect_splits(names) for parent, names in siblings.items()}
    return {
        directory: next(
            filter(None, (splits[path[:depth]].get(path[depth]) for depth in reversed(range(len(path))))), ""
        )
        for directory, path in parts.items()
    }


def get_parent_directory(path: str) -> str:
    return path.rpartition("/")[0]


def normalize_splits(images: Sequence[ImageRecord]) -> list[ImageRecord]:
    """Map `eval` to test (val if test exists), clear a train split that is the only one, and number folds from 0."""
    given_splits = {image.split for image in images if image.label}
    replacements = {"eval": "val" if "test" in given_splits else "test"}
    if given_splits <= {"train", ""}:
        replacements["train"] = ""
    if folds := sorted((name for name in given_splits if name.startswith("fold")), key=lambda name: int(name[4:])):
        if len(folds) < max(3, len(given_splits)):
            raise WastebenchError(
                f"The splits are {format_truncated_list(sorted(name or 'none' for name in given_splits), 8)}. "
                "Assign every image to one of three or more folds, or use train, val and test."
            )
        replacements |= {name: f"fold{number}" for number, name in enumerate(folds)}
    return [
        image._replace(split=replacements[image.split]) if image.split in replacements else image for image in images
    ]
