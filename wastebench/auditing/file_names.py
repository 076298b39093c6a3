"""Parses the structure of file names: counters, timestamps, and the stems of other images."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import datetime
from functools import lru_cache
from typing import NamedTuple

from ..datasets.image_files import strip_image_suffix
from ..datasets.image_record import ImageRecord
from ..utils.tables import normalize_name
from .split_names import IMAGE_WORDS, find_split_word

NUMBER = re.compile(r"(\d+)")
TOKEN = re.compile(r"[^\W_]+")
TIMESTAMP = re.compile(
    r"(?<!\d)((?:19|20)\d\d)[-_.:]?([01]\d)[-_.:]?([0-3]\d)"
    r"(?:[-_ T]| at )?([0-2]?\d)[-_.:h]?([0-5]\d)[-_.:m]?([0-5]\d)(?:\d{3})?(?!\d)"
)
ROBOFLOW_SUFFIX = re.compile(r"(?:_(?:jpe?g|png|bmp|webp))?\.rf\.[0-9a-z]{16,}$", re.IGNORECASE)
MAX_TOKEN_COUNT = 16  # the search for stems is quadratic in it


class FileName(NamedTuple):
    path: str
    parent: str
    directory: str  # `parent` without the components that name the class, a split or only `images`
    stem: str  # case-folded, and without Roboflow's suffix
    is_exported: bool  # by Roboflow, whose augmented copies have equal stems
    seconds: int | None  # of a timestamp in the stem


def parse_file_name(image: ImageRecord) -> FileName:
    path = image.original_name.replace("\\", "/") or image.id
    parent, _, name = path.rpartition("/")
    stem, suffix_count = ROBOFLOW_SUFFIX.subn("", strip_image_suffix(name))
    return FileName(
        path, parent, _strip_layout(parent, image.label), stem.casefold(), bool(suffix_count), parse_timestamp(stem)
    )


@lru_cache(maxsize=4096)
def _strip_layout(parent: str, label: str) -> str:
    skipped = {normalize_name(label), *IMAGE_WORDS}
    return "/".join(
        part for part in normalize_name(parent).split("/") if part not in skipped and not find_split_word(part)
    )


def parse_timestamp(text: str) -> int | None:
    """Return the seconds since year 1 of the first timestamp in `text`, if it is valid."""
    if not (match := TIMESTAMP.search(text)):
        return None
    year, month, day, hour, minute, second = map(int, match.groups())
    try:
        return int((datetime(year, month, day, hour, minute, second) - datetime.min).total_seconds())
    except ValueError:
        return None


def get_natural_key(name: FileName) -> str:
    """Sort `img2` before `img10`."""
    return NUMBER.sub(lambda match: match[0].zfill(20), f"{name.directory}/{name.stem}")


def get_series_name(name: FileName, counter_index: int = -1) -> str:
    """Remove the counter, which is the number at `counter_index`: `vid_03_frame0012` gives `vid_03_frame`."""
    parts = NUMBER.split(name.stem)
    if len(parts) == 1 or name.seconds is not None:
        return ""
    parts[range(1, len(parts), 2)[counter_index]] = ""
    prefix = "".join(parts[:-1])
    return f"{name.directory}/{prefix}" if prefix else ""


def find_derived_images(names: Sequence[FileName], labels: Sequence[str]) -> list[list[int]]:
    """Group each image with those of its class whose names contain its stem, such as `NAME_rot90` or `flip_NAME`."""
    by_stem: dict[tuple[str, str], dict[str, int]] = defaultdict(dict)
    for index, (name, label) in enumerate(zip(names, labels, strict=True)):
        by_stem[label, name.stem].setdefault(name.parent, index)
    families: dict[int, list[int]] = {}
    for index, (name, label) in enumerate(zip(names, labels, strict=True)):
        for stem in [name.stem] if name.is_exported else _iterate_substems(name.stem):
            candidates = by_stem.get((label, stem), {})
            # A stem that occurs in several directories is ambiguous outside them.
            if len(candidates) == 1 or (candidates and name.is_exported):
                original = next(iter(candidates.values()))
            else:
                original = candidates.get(name.parent, index)
            if original != index:
                families.setdefault(original, [original]).append(index)
                break
    return list(families.values())


def _iterate_substems(stem: str) -> Iterator[str]:
    """Yield runs of complete tokens, so `img10` does not contain `img1`: prefixes first, then the longest first."""
    tokens = list(TOKEN.finditer(stem))[:MAX_TOKEN_COUNT]
    ends = [token.end() + stem.startswith(")", token.end()) for token in tokens]
    spans = [(token.start(), end) for index, token in enumerate(tokens) for end in ends[index:]]
    for start, end in sorted(spans, key=lambda span: (span[0] > 0, span[0] - span[1], -span[0])):
        # A number after the start is usually a counter: `img_17` is unrelated to `17`.
        if end - start < len(stem) and not (start and stem[start:end].isdecimal()):
            yield stem[start:end]
