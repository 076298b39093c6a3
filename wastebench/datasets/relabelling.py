"""The dataset option `--map`: merges, renames or drops a dataset's classes."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path

from ..utils.class_names import match_class_name
from ..utils.errors import WastebenchError, format_suggestion, format_truncated_list
from ..utils.tables import normalize_name, read_table, read_text

ClassPairs = tuple[tuple[str, str], ...]
MappingArgument = Mapping[str, str | None] | str | Path | Iterable[str | Path | tuple[str, str]] | None
MAPPING_COLUMNS = (("from", "category", "name"), ("to", "supercategory"))
MAX_LISTED_CLASSES = 20


def parse_mapping(mapping: MappingArgument) -> ClassPairs:
    """Returns the sorted pairs of `mapping`: a dictionary, or items that are each a pair, `FROM=TO` or a file."""
    items = (
        mapping.items() if isinstance(mapping, Mapping) else [mapping] if isinstance(mapping, str | Path) else mapping
    )
    pairs: dict[str, tuple[str, str]] = {}
    for item in items or ():
        for source, target in _read_pairs(item) if isinstance(item, str | Path) else [item]:
            pair = " ".join(str(source).split()), "" if target is None else " ".join(str(target).split())
            if not pair[0]:
                raise WastebenchError(f"--map ={pair[1]} names no class before the `=`. Write FROM=TO.")
            if (earlier := pairs.setdefault(normalize_name(pair[0]), pair))[1] != pair[1]:
                raise WastebenchError(f"--map gives {pair[0]!r} both {earlier[1]!r} and {pair[1]!r}. Keep one.")
    return tuple(sorted(pairs.values()))


def _read_pairs(argument: str | Path) -> Iterable[tuple[str, str]]:
    if isinstance(argument, str) and "=" in argument:
        return [argument.rpartition("=")[::2]]
    if not (file := Path(argument).expanduser()).is_file():
        raise WastebenchError(f"--map must be FROM=TO or an existing file, not {str(argument)!r}.")
    if file.suffix.casefold() == ".json":
        try:
            return [
                (item["name"], item["supercategory"] or item["name"])
                for item in json.loads(read_text(file))["categories"]
            ]
        except ValueError, LookupError, TypeError, RecursionError:
            raise WastebenchError(
                f"--map {file} is not a COCO file with supercategories. Pass a table of from and to."
            ) from None
    columns = read_table(file, MAPPING_COLUMNS).columns
    sources, targets = (next(columns[name] for name in names if name in columns) for names in MAPPING_COLUMNS)
    return zip(sources, targets, strict=True)


def resolve_mapping(counts: Counter[str], mapping: ClassPairs) -> tuple[dict[str, str], list[str]]:
    """Returns the new name of each class in `counts`, which is empty if it is dropped, and notes for the summary."""
    class_names = sorted(counts)
    pairs_by_class: dict[str | None, dict[str, str]] = {}
    for source, target in mapping:
        pairs_by_class.setdefault(match_class_name(source, counts), {})[source] = target
    absent = list(pairs_by_class.get(None, ()))
    targets = {name: _select_target(name, pairs_by_class[name]) for name in class_names if name in pairs_by_class}
    unmapped = [name for name in class_names if name not in targets]
    # One mapping may serve several datasets, so an absent class is an error only if it looks like a mistake.
    for source in absent:
        if (suggestion := format_suggestion(source, unmapped)) or len(absent) == len(mapping):
            raise WastebenchError(
                f"--map: the dataset has no class {source!r}.{suggestion} "
                f"It has {format_truncated_list(class_names, MAX_LISTED_CLASSES)}."
            )
    spellings = {normalize_name(name): name for name in unmapped}
    new_names = {name: name for name in class_names} | {
        name: spellings.setdefault(normalize_name(target), target) for name, target in targets.items()
    }
    changes = {
        "renamed": [f"{name} to {new}" for name, new in new_names.items() if new not in ("", name)],
        "dropped": [f"{name} ({counts[name]:,})" for name, new in new_names.items() if not new],
        "ignored the absent classes": absent,
    }
    return new_names, [f"--map {verb} {format_truncated_list(items, 8)}" for verb, items in changes.items() if items]


def _select_target(class_name: str, pairs: Mapping[str, str]) -> str:
    """`pairs` may spell `class_name` in several ways, since one mapping may serve several datasets."""
    if source := match_class_name(class_name, pairs):
        return pairs[source]
    if len(targets := sorted(set(pairs.values()))) > 1:
        raise WastebenchError(f"--map gives {class_name!r} both {targets[0]!r} and {targets[1]!r}. Keep one.")
    return targets[0]
