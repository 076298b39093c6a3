"""Finds the class that a name in an option or a table refers to."""

from collections.abc import Collection

from .tables import normalize_name


def _normalize_separators(name: str) -> str:
    return normalize_name(name.replace("_", " ").replace("-", " "))


def match_class_name(name: str, names: Collection[str]) -> str | None:
    """Returns the closest of `names` that equals `name` except for case, spaces, `_` and `-`. A tie gives None."""
    if name in names:
        return name
    for normalize in (normalize_name, _normalize_separators):
        normalized_name = normalize(name)
        if candidates := [other for other in names if normalize(other) == normalized_name]:
            return candidates[0] if len(candidates) == 1 else None
    return None
