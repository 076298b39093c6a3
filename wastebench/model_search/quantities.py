"""Parses sizes and durations, such as `5MB`, `50 ms` and `1h30m`."""

import math
import re
import unicodedata
from collections.abc import Mapping
from datetime import timedelta

from ..utils.errors import WastebenchError

SIZE_UNITS = {
    name: factor
    for names, factor in (
        ("b byte bytes", 1),
        ("k kb kilobyte kilobytes", 1e3),
        ("m mb megabyte megabytes", 1e6),
        ("g gb gigabyte gigabytes", 1e9),
        ("ki kib", 2**10),
        ("mi mib", 2**20),
        ("gi gib", 2**30),
    )
    for name in names.split()
}
DURATION_UNITS = {
    name: factor
    for names, factor in (
        ("us μs microsecond microseconds", 1e-6),
        ("ms msec millisecond milliseconds", 1e-3),
        ("s sec secs second seconds", 1),
        ("m min mins minute minutes", 60),
        ("h hr hrs hour hours", 3600),
        ("d day days", 86_400),
    )
    for name in names.split()
}
MAX_TEXT_LENGTH = 80
TERM = r"([0-9.,_]+)\s*([^\W\d_]+)\s*"


def parse_size(value: str | float, flag: str) -> int:
    """Return `value` in bytes. A number is in bytes, and a string needs a unit."""
    return math.ceil(round(_parse_quantity(value, SIZE_UNITS, flag, "5MB or 800kB"), 3))


def parse_duration(value: str | float | timedelta, flag: str, examples: str) -> float:
    """Return `value` in seconds. A number is in seconds, and a string needs a unit."""
    number_or_text = value.total_seconds() if isinstance(value, timedelta) else value
    return _parse_quantity(number_or_text, DURATION_UNITS, flag, examples)


def _parse_quantity(value: str | float, units: Mapping[str, float], flag: str, examples: str) -> float:
    total = math.nan
    if isinstance(value, str):
        text = unicodedata.normalize("NFKC", value).casefold().strip()
        if len(text) <= MAX_TEXT_LENGTH and re.fullmatch(f"(?:{TERM})+", text):
            total = sum(_parse_number(number) * units.get(unit, math.nan) for number, unit in re.findall(TERM, text))
    elif isinstance(value, int | float) and not isinstance(value, bool):
        total = value
    if not 0 < total < math.inf:
        raise WastebenchError(f"{flag} must be a positive number with a unit, such as {examples}, not {value!r}.")
    return total


def _parse_number(text: str) -> float:
    """Return NaN for invalid `text`. A comma is a decimal mark, but `1,500` is ambiguous and so invalid."""
    if re.fullmatch(r"[1-9][0-9]{0,2},[0-9]{3}", text):
        return math.nan
    has_grouping = re.fullmatch(r"[1-9][0-9]{0,2}(,[0-9]{3})+(\.[0-9]*)?", text)
    try:
        return float(text.replace(",", "" if has_grouping else "."))
    except ValueError:
        return math.nan
