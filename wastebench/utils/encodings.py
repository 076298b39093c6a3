"""Detects the encoding of text files and of zip entry names."""

import re
from collections.abc import Sequence
from itertools import islice

from .console import print_notice
from .errors import truncate_middle

CJK_CODE_PAGES = ("gb18030", "big5", "cp932", "cp949")
# Windows saves text in an ANSI code page and zip entry names in an OEM code page. The first of each is the default.
ANSI_CODE_PAGES = ("cp1252", "cp1250", "cp1251", "cp1253", "cp1254", "cp1255", "cp1256", "cp874", *CJK_CODE_PAGES)
OEM_CODE_PAGES = ("cp437", "cp850", "cp852", "cp866", *CJK_CODE_PAGES)
DEFAULT_CODE_PAGE_WEIGHT = 1.5  # a few short Spanish words score almost the same in cp1250 and cp1252
BOM_ENCODINGS = ("utf-8-sig", "utf-16", "utf-32")

# Digits and most punctuation are below 0x40, so they are never the second byte of a double-byte character.
NON_ASCII_PHRASE = re.compile(rb"(?<![ @-\xff])[ @-\x7f]*+[\x80-\xff][ @-\xff]*")
MAX_SAMPLE_PHRASES = 500_000


def detect_encoding(data: bytes, source: str, code_pages: Sequence[str] = ANSI_CODE_PAGES) -> str:
    """Return the codec for `data`, and print it if it is a code page. Raise `UnicodeError` if `data` is not text."""
    try:
        data.decode()
    except UnicodeDecodeError:
        import chardet
    else:
        return "utf-8-sig"  # chardet classifies some valid UTF-8 as binary by its first bytes

    # Paths and repeated labels skew chardet's statistics, so it gets each non-ASCII phrase once.
    phrases = dict.fromkeys(match[0] for match in islice(NON_ASCII_PHRASE.finditer(data), MAX_SAMPLE_PHRASES))
    sample = data if b"\0" in data else b" ".join(phrases)
    candidates = chardet.detect_all(
        sample, compat_names=False, include_encodings=[*code_pages, *BOM_ENCODINGS], no_match_encoding=code_pages[0]
    )
    weights: dict[str | None, float] = {code_pages[0]: DEFAULT_CODE_PAGE_WEIGHT}
    encoding = max(candidates, key=lambda result: result["confidence"] * weights.get(result["encoding"], 1))["encoding"]
    if encoding is None or (b"\0" in data and encoding not in BOM_ENCODINGS):
        raise UnicodeError(f"{source} is binary")
    if encoding not in BOM_ENCODINGS:
        examples = ", ".join(
            repr(truncate_middle(phrase.decode(encoding).strip(), 40)) for phrase in islice(phrases, 3)
        )
        print_notice(
            f"{source}: detected the encoding {encoding} ({examples}). If that text is wrong, save it as UTF-8."
        )
    return encoding
