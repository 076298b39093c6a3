"""Errors that a user can act on. The command line prints them without a traceback."""

import difflib
import re
from collections.abc import Iterable
from typing import Any

from .credentials import redact_text

# In characters.
MAX_VALUE_LENGTH, MAX_LINE_LENGTH, MAX_MESSAGE_LENGTH = 300, 1500, 20_000
# A string as `repr` quotes it, or a long token without whitespace.
VALUE_PATTERN = re.compile(rf"""(?<![\w\\])(['"])(?:(?!\1)[^\\\n]|\\.)*+\1|(?<!\S)\S{{{MAX_VALUE_LENGTH + 1},}}""")


class WastebenchError(Exception):
    """An error whose message gives the cause and the remedy."""

    def __str__(self) -> str:
        return truncate_message(super().__str__())


def truncate_middle(text: str, max_length: int) -> str:
    """Replace the middle of `text` with an ellipsis if it is longer than `max_length`."""
    if len(text) <= max_length:
        return text
    return f"{text[: max_length // 2]}…{text[-((max_length - 1) // 2) :]}"


def truncate_message(message: str) -> str:
    """Truncate long values, long lines and the total, keeping the start (cause) and the end (remedy)."""
    message = redact_text(message)  # first, since a truncated credential would no longer match
    message = VALUE_PATTERN.sub(lambda match: truncate_middle(match[0], MAX_VALUE_LENGTH), message)
    lines = (truncate_middle(line, MAX_LINE_LENGTH) for line in message.split("\n"))
    return truncate_middle("\n".join(lines), MAX_MESSAGE_LENGTH)


def format_suggestion(name: str, known_names: Iterable[str]) -> str:
    """Return " Did you mean ...?" with the closest of `known_names`, or "" if none is similar to `name`."""
    by_normalized_name = {candidate.casefold(): candidate for candidate in known_names}
    matches = difflib.get_close_matches(name.casefold(), by_normalized_name, n=1)
    return f" Did you mean {by_normalized_name[matches[0]]!r}?" if matches else ""


def format_truncated_list(names: Iterable[object], max_count: int = 5) -> str:
    """Join the first `max_count` of `names`, followed by the number of omitted ones."""
    items = [truncate_middle(str(name), MAX_VALUE_LENGTH) for name in names]
    suffix = f" and {len(items) - max_count:,} more" if len(items) > max_count else ""
    return ", ".join(items[:max_count]) + suffix


def convert_validation_error(file: object, error: Any) -> WastebenchError:
    """Convert the first error in a pydantic `ValidationError` to a one-line error about `file`."""
    first_error = error.errors()[0]
    return WastebenchError(f"{file}: {'.'.join(map(str, first_error['loc'])) or 'the file'}: {first_error['msg']}.")


def format_error(error: BaseException) -> str:
    text = truncate_middle(" ".join(truncate_message(str(error)).split()), 600)
    if isinstance(error, WastebenchError):
        return text
    return f"{type(error).__name__}: {text}" if text else type(error).__name__
