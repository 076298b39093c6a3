"""A report's tables and figures, independent of the output format, and their markdown rendering."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple
from urllib.parse import quote

from ..utils.markdown import format_code_span, format_markdown_table


class Span(NamedTuple):
    text: str
    is_user_text: bool = False  # markdown sets it as code, in which nothing is markup
    is_bold: bool = False
    subjects: Sequence[str] = ()  # the datasets, models and +augmentations that LaTeX cites after it


type Text = Sequence[Span]


def make_text(*parts: str | Span, is_bold: bool = False) -> Text:
    """A `str` in `parts` is wastebench's own text. Pass any other through `quote_name`."""
    spans = [part if isinstance(part, Span) else Span(part) for part in parts]
    return [span._replace(is_bold=is_bold) for span in spans if span.text]


def quote_name(name: str, subjects: Sequence[str] = ()) -> Span:
    return Span(name, is_user_text=True, subjects=subjects)


def join_spans(separator: str, texts: Iterable[Text]) -> Text:
    return [span for text in texts for span in (Span(separator), *text)][1:]


def to_plain_text(text: Text) -> str:
    return "".join(span.text for span in text)


class Column(NamedTuple):
    title: Text
    cells: Sequence[Text]
    is_secondary: bool = False  # a narrow page may show it below the previous column's values


class ColumnGroup(NamedTuple):
    title: Text  # spans the columns; may be empty
    columns: Sequence[Column]


@dataclass(frozen=True)
class Table:
    title: Text
    caption: Text
    row_headers: Sequence[Column]  # repeated in each part of a table that is split
    groups: Sequence[ColumnGroup]
    section_starts: Sequence[int] = ()  # the indices of the rows that follow a rule
    warnings: Sequence[str] = ()
    has_independent_sections: bool = False  # markdown, which has no rules, then gives each its own table

    @property
    def columns(self) -> list[Column]:
        return [*self.row_headers, *(column for group in self.groups for column in group.columns)]

    @property
    def rows(self) -> list[tuple[Text, ...]]:
        return list(zip(*(column.cells for column in self.columns), strict=True))


@dataclass(frozen=True)
class Figure:
    name: str  # for its file
    caption: Text
    render: Callable[[str], bytes]  # takes "svg" or "pdf"
    file_name: str = ""  # set once the file is part of the output


type Block = Table | Figure


def drop_empty_columns(columns: Iterable[Column]) -> list[Column]:
    return [column for column in columns if any(column.cells)]


def render_markdown(blocks: Sequence[Block]) -> str:
    paragraphs = []
    for block in blocks:
        if isinstance(block, Figure):
            paragraphs += [f"![Figure]({quote(block.file_name)})", _format_markdown(block.caption)]
            continue
        titles = [column.title for column in block.row_headers] + [
            join_spans(" ", filter(None, [() if index else group.title, column.title]))
            for group in block.groups
            for index, column in enumerate(group.columns)
        ]
        header, rows = list(map(_format_markdown, titles)), [list(map(_format_markdown, row)) for row in block.rows]
        paragraphs += [f"## {_format_markdown(block.title)}", _format_markdown(block.caption)]
        bounds = sorted({0, *(block.section_starts if block.has_independent_sections else ()), len(rows)})
        paragraphs += [format_markdown_table(header, rows[start:stop]) for start, stop in pairwise(bounds)]
        paragraphs += [f"**Warning:** {format_code_span(warning, None)}" for warning in block.warnings]
    return "\n\n".join(paragraphs) + "\n"


def _format_markdown(text: Text) -> str:
    markdown = "".join(format_code_span(span.text, None) if span.is_user_text else span.text for span in text)
    return f"**{markdown}**" if text and text[0].is_bold else markdown
