"""Markdown formatting of untrusted text."""

import re
from collections.abc import Sequence


def format_code_span(text: str, max_length: int | None = 200) -> str:
    """Format `text` as inline code, in which GitHub renders no links, mentions, emoji or HTML."""
    text = " ".join(text.split())[:max_length] or "?"
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    padding = " " if len(fence) > 1 else ""
    return fence + padding + text.replace("\\", "/").replace("|", "\\|") + padding + fence


def escape_markdown(text: str) -> str:
    """Escape all markup in `text`, for a table cell."""
    return re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", " ".join(text.split()))


def format_markdown_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    from tabulate import tabulate

    # Without padding, adding a long name changes one line of the diff instead of every row.
    return re.sub(r"-{4,}(?=\|)", "---", re.sub(r" {2,}", " ", tabulate(rows, header, "github", disable_numparse=True)))
