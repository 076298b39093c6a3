"""Reads classes and splits from directory names (the ImageFolder layout and its variants)."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from ..auditing.split_names import (
    GENERIC_WORDS,
    IMAGE_WORDS,
    detect_directory_splits,
    find_split_word,
    get_parent_directory,
    split_words,
)
from ..datasets.image_record import ImageRecord
from ..utils.errors import WastebenchError, format_truncated_list
from ..utils.tables import normalize_name
from .listing import Listing

TOP_FOLDER = "top-folder"  # the value of --group-by for GROUP/CLASS directories
DATE_PATTERN = re.compile(r"(?<!\d)(?:19|20)\d\d[-_.:]?[01]\d[-_.:]?[0-3]\d")
GROUP_WORDS = {
    "avi", "batch", "burst", "cam", "camera", "clip", "day", "dive", "frame", "frames", "gopr", "item", "location",
    "mkv", "mov", "movie", "mp", "obj", "object", "part", "recording", "scene", "seq", "sequence", "session", "site",
    "take", "vid", "video", "week",
}  # fmt: skip


class ParsedPath(NamedTuple):
    """A directory's path components before and after its split directory, without generic names such as `images`."""

    split: str
    prefix: tuple[str, ...]
    suffix: tuple[str, ...]


def list_class_directories(source: str, images: Mapping[str, Path], group_by: str | None) -> Listing:
    parsed_paths = _parse_directories(source, {get_parent_directory(name) for name in images})
    paths, layout = _find_class_paths(source, parsed_paths)
    paths = _strip_common_prefix(paths)
    _check_no_nested_dataset(source, paths.values())
    pairs = {path[:2] for path in paths.values() if len(path) > 1}
    is_grouped_by_parent = group_by == TOP_FOLDER or not _has_classes_as_parents(source, pairs, group_by)
    depth = int(is_grouped_by_parent)
    labels = _drop_placeholder_class(
        {directory: path[depth] for directory, path in paths.items() if path[depth:]}, parsed_paths
    )
    records = []
    for name, file in images.items():
        directory = get_parent_directory(name)
        group = paths[directory][0] if group_by == TOP_FOLDER and directory in labels else ""
        records.append(ImageRecord(name, file, labels.get(directory, ""), parsed_paths[directory].split, group))
    layout = layout.replace("CLASS", "SCENE/CLASS") if is_grouped_by_parent else layout
    group_source = "the top-level directories" if group_by == TOP_FOLDER else ""
    return Listing(records, f"{layout} folders", "the directories", group_source)


def _parse_directories(source: str, directories: set[str]) -> dict[str, ParsedPath]:
    splits = detect_directory_splits(directories)
    parsed_paths = {directory: _parse_directory(directory, splits[directory]) for directory in directories}
    in_split = [parsed for parsed in parsed_paths.values() if parsed.split]
    if len({parsed.split for parsed in in_split}) == 1 and not any(parsed.suffix for parsed in in_split):
        if len({parsed.prefix[-1:] for parsed in in_split}) == 1 and len(in_split) < len(parsed_paths):
            return _treat_train_as_class(parsed_paths)
    elif in_split and not any(parsed.suffix or parsed.prefix != in_split[0].prefix for parsed in in_split):
        names = format_truncated_list(sorted(directory for directory in directories if splits[directory]))
        raise WastebenchError(
            f"{source} has the splits {names}, but no class directories in them and no labels. "
            "Add class directories, or a CSV file of path and label."
        )
    return parsed_paths


def _treat_train_as_class(parsed_paths: dict[str, ParsedPath]) -> dict[str, ParsedPath]:
    """If the only split directory contains images directly, `train` is a class and `test` is unlabelled."""
    return {
        directory: _parse_directory(directory, "") if parsed.split == "train" else parsed
        for directory, parsed in parsed_paths.items()
    }


def _parse_directory(directory: str, split: str) -> ParsedPath:
    names = [name.strip() for name in directory.split("/") if name and normalize_name(name) not in IMAGE_WORDS]
    split_depths = [depth for depth, name in enumerate(names) if split and find_split_word(name) == split]
    if not split_depths:
        return ParsedPath("", (), tuple(names))
    return ParsedPath(split, tuple(names[: split_depths[0]]), tuple(names[split_depths[-1] + 1 :]))


def _find_class_paths(source: str, parsed_paths: dict[str, ParsedPath]) -> tuple[dict[str, tuple[str, ...]], str]:
    """Return the path of each labelled directory, starting at the class or its wrappers, and the layout's name."""
    in_split = {directory: parsed for directory, parsed in parsed_paths.items() if parsed.split}
    unsplit = {directory: parsed.suffix for directory, parsed in parsed_paths.items() if not parsed.split}
    split_parents = {normalize_name(parsed.prefix[-1]) if parsed.prefix else "" for parsed in in_split.values()}
    if len(split_parents) > 1 and "" not in split_parents:
        paths = {directory: (parsed.prefix[-1], *parsed.suffix) for directory, parsed in in_split.items()}
        wrappers = {parsed.prefix[:-1] for parsed in in_split.values()}
        depth = min(map(len, wrappers))
        paths |= {directory: path[depth:] for directory, path in unsplit.items() if path[:depth] in wrappers}
        return paths, "CLASS/SPLIT"
    if not (paths := {directory: parsed.suffix for directory, parsed in in_split.items() if parsed.suffix}):
        return unsplit, "CLASS"
    classes = {normalize_name(path[0]) for path in paths.values()}
    splits = {parsed_paths[directory].split for directory in paths}
    if "train" not in splits:
        # Class directories that are siblings of a test directory are the training set.
        wrappers = {parsed.prefix for parsed in in_split.values()}
        sibling_paths = {
            directory: path[len(wrapper) :]
            for directory, path in unsplit.items()
            for wrapper in wrappers
            if path[: len(wrapper)] == wrapper
        }
        if classes & {normalize_name(path[0]) for path in sibling_paths.values() if path}:
            return paths | sibling_paths, "SPLIT/CLASS"
    if len(splits) == 1:
        _check_no_unknown_splits(source, min(paths), classes, unsplit.values())
    return paths, "SPLIT/CLASS"


def _check_no_unknown_splits(
    source: str, split_directory: str, classes: set[str], other_paths: Collection[tuple[str, ...]]
) -> None:
    class_parents = {
        path[depth - 1]
        for path in other_paths
        for depth in range(1, len(path))
        if normalize_name(path[depth]) in classes
    }
    if unknown := class_parents or (len(other_paths) > 2 and {path[-1] for path in other_paths if path}):
        raise WastebenchError(
            f"{source} is ambiguous: {format_truncated_list(sorted(unknown), 3)} as another split beside "
            f"{get_parent_directory(split_directory)}, or all of these as classes. "
            "Name the splits train, val and test, or pass the directory that contains the classes."
        )


def _strip_common_prefix(paths: dict[str, tuple[str, ...]]) -> dict[str, tuple[str, ...]]:
    """Strip the leading directories that all `paths` have in common, such as those that an archive adds."""
    while len({normalize_name(path[0]) for path in paths.values() if path}) == 1 and max(map(len, paths.values())) > 1:
        paths = {directory: path[1:] for directory, path in paths.items()}
    return paths


def _check_no_nested_dataset(source: str, paths: Iterable[tuple[str, ...]]) -> None:
    children: dict[str, set[str]] = {}
    for path in filter(None, paths):
        children.setdefault(path[0], set()).update(map(normalize_name, path[1:2]))
    top_names = set(map(normalize_name, children))
    for top, names in children.items():
        is_generic = normalize_name(top) in GENERIC_WORDS and len(names) > 1
        if is_generic or len(names & top_names - {normalize_name(top)}) > 1:
            raise WastebenchError(
                f"{source} is ambiguous: {top!r} as one class beside "
                f"{format_truncated_list(sorted(children.keys() - {top}), 3)}, "
                f"or as a dataset of {format_truncated_list(sorted(names), 3)}. "
                "Pass that directory, or move it out."
            )


def _has_classes_as_parents(source: str, pairs: set[tuple[str, ...]], group_by: str | None) -> bool:
    """Return whether the classes are the parents (`glass/video1`) or the children (`site1/glass`) in `pairs`.

    `glass/lab` and `lab/glass` are indistinguishable, so they raise an error unless `group_by` is given.
    """
    parent_counts = Counter(normalize_name(child) for _, child in pairs)
    repeated_children = sorted(child for child, count in parent_counts.items() if count > 1)
    if len(repeated_children) < 2 or 2 * sum(parent_counts[child] for child in repeated_children) < len(pairs):
        return True
    parents = sorted({parent for parent, _ in pairs})
    if all(map(_is_group_name, parents)):
        if not all(map(_is_group_name, repeated_children)):
            return False
    elif all(re.search(r"\d", child) or _is_group_name(child) for child in repeated_children):
        return True
    if group_by is None:
        raise WastebenchError(
            f"{source} is ambiguous. For the classes {format_truncated_list(parents, 3)}, pass --group-by auto. "
            f"For the classes {format_truncated_list(repeated_children, 3)}, pass --group-by {TOP_FOLDER}."
        )
    return True


def _is_group_name(name: str) -> bool:
    """Return whether `name` is a date or an enumerated group, as in `2024-05-01`, `video3` or `site_b`."""
    words = split_words(name)
    is_enumerated = bool(re.search(r"\d", name)) or any(len(word) == 1 for word in words)
    return bool(DATE_PATTERN.search(name)) or (is_enumerated and not GROUP_WORDS.isdisjoint(words))


def _drop_placeholder_class(labels: dict[str, str], parsed_paths: Mapping[str, ParsedPath]) -> dict[str, str]:
    """Drop a placeholder class such as `test/unknown`, which data loaders require for unlabelled images."""
    test_labels = {name: label for name, label in labels.items() if parsed_paths[name].split == "test"}
    other_labels = {name: label for name, label in labels.items() if name not in test_labels}
    test_classes = set(map(normalize_name, test_labels.values()))
    is_placeholder = len(test_classes) == 1 and test_classes.isdisjoint(map(normalize_name, other_labels.values()))
    return other_labels if other_labels and is_placeholder else labels
