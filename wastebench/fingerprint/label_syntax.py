"""Quotes and splits the settings of an entry's label, `MODEL NAME=VALUE ... +AUGMENTATION`."""

import json
import re
from contextlib import suppress

_NEXT_SETTING = r"\s+(?=[^\W\d][\w-]*=|\+\S+\s*$)"
_QUOTED_VALUE_OR_SEPARATOR = re.compile(rf'="(?:[^"\\]|\\.)*"(?=\s|$)|(?P<separator>{_NEXT_SETTING})')
# A value with one of these would read as several settings, or would open a quotation that a later value closes.
_AMBIGUOUS_VALUE = re.compile(rf'{_NEXT_SETTING}|(?:^|=)"')


def quote_value(value: str) -> str:
    return json.dumps(value, ensure_ascii=False) if _AMBIGUOUS_VALUE.search(value) else value


def unquote_value(text: str) -> str:
    if text.startswith('"'):
        with suppress(ValueError):
            return str(json.loads(text))
    return text


def split_label(label: str) -> list[str]:
    """Returns the model, each `NAME=VALUE` with its value still quoted, and the `+AUGMENTATION` if there is one."""
    words, start = [], 0
    for match in _QUOTED_VALUE_OR_SEPARATOR.finditer(label):
        if match["separator"]:
            words.append(label[start : match.start()])
            start = match.end()
    return [*words, label[start:]]
