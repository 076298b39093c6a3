"""Renders tables and figures as LaTeX floats that fit a page, with their BibTeX references."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib import metadata
from itertools import groupby
from math import ceil

from tabulate import LATEX_ESCAPE_RULES

from ..leaderboard.checkout import Checkout
from .document import Block, Column, ColumnGroup, Figure, Span, Table, Text, make_text, to_plain_text

ESCAPES = LATEX_ESCAPE_RULES | {
    "|": r"\textbar{}", '"': r"\texttt{\char34}", "`": r"\textasciigrave{}", "[": "{[}", "*": "{*}", "–": "--",
    "±": r"$\pm$", "−": "$-$", "Δ": r"$\Delta$", "≈": r"$\approx$", "✓": r"\checkmark{}", "†": r"\dag{}",
    "‡": r"\ddag{}",
}  # fmt: skip
PACKAGES = r"\usepackage{amssymb,booktabs,graphicx}"
MAX_LINE_COUNT = 40  # per float, which can't be longer than a page
# In characters. A table of MAX_TABLE_WIDTH is scaled to about 6.5 pt in `article`, the narrowest one-column class.
MAX_TABLE_WIDTH, MAX_CELL_WIDTH, COLUMN_PADDING = 108, 36, 2
LINE_BREAK = Span("\n")


def escape_latex(text: str) -> str:
    text = re.sub("-(?=-)", "-\0", re.sub(r"\s+", " ", text))  # or LaTeX would join hyphens into a dash
    return "".join(ESCAPES.get(character, character) for character in text).replace("\0", "{}")


@dataclass(frozen=True)
class LatexRenderer:
    patterns: Mapping[str, str]  # by BibTeX key: the subjects that it is cited for

    def render(self, blocks: Sequence[Block], label_prefix: str) -> str:
        lines = [f"% For \\input. It needs {PACKAGES}."]
        for number, block in enumerate(blocks, 1):
            if isinstance(block, Table):
                lines += self._render_table(block, f"tab:{label_prefix}-{number}")
            else:
                lines += self._render_figure(block)
        return "\n".join(lines) + "\n"

    def _format_text(self, text: Text) -> str:
        latex = ""
        for span in text:
            latex += rf"\textbf{{\boldmath{{}}{escape_latex(span.text)}}}" if span.is_bold else escape_latex(span.text)
            if keys := find_citation_keys(span.subjects, self.patterns):
                latex += rf"~\cite{{{','.join(keys)}}}"
        return latex

    def _format_cell(self, text: Text) -> str:
        if len(lines := _split_lines(text)) > 1:
            body = r"\\".join(map(self._format_text, lines))
            return rf"\begin{{tabular}}[t]{{@{{}}r@{{}}}}{body}\\[2pt]\end{{tabular}}"
        if len(to_plain_text(text)) <= MAX_CELL_WIDTH:
            return self._format_text(text)
        latex = re.sub(r"\\_|[/=]", r"\g<0>\\allowbreak{}", self._format_text(text))
        return rf"\parbox[t]{{{MAX_CELL_WIDTH // 2}em}}{{\raggedright {latex}\strut}}"

    def _render_figure(self, figure: Figure) -> Iterator[str]:
        yield r"\begin{figure}[!htbp]\centering"
        yield rf"\includegraphics[width=\linewidth,height=0.8\textheight,keepaspectratio]{{{figure.file_name}}}"
        yield rf"\caption{{{self._format_text(figure.caption)}}}\label{{fig:{figure.file_name.removesuffix('.pdf')}}}"
        yield r"\end{figure}"

    def _render_table(self, table: Table, label: str) -> Iterator[str]:
        title = self._format_text(table.title)
        table = min(table, _fold_secondary_columns(table), key=lambda layout: len(_split_groups(layout)))
        for index, parts in enumerate(_paginate_table(table)):
            yield r"\begin{table}[!htbp]\centering"
            if index == 0:
                yield rf"\caption{{{title}. {self._format_text(table.caption)}}}\label{{{label}}}"
            else:
                yield rf"\caption{{{title}, continued.}}"
            yield r"\smallskip\footnotesize\setlength{\tabcolsep}{4pt}"
            # One box around all parts, so that they have the same scale.
            yield r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{\begin{tabular}{@{}l@{}}"
            tabulars = ("\n".join(self._render_tabular(table, groups, rows)) for groups, rows in parts)
            yield "\\\\\\addlinespace\n".join(tabulars) + r"\end{tabular}}"
            if index == 0:  # inside the float, so that the warnings stay with the table
                for warning in table.warnings:
                    # A warning quotes file and class names, and pdflatex stops at a character that its fonts lack.
                    text = escape_latex(warning.encode("ascii", "backslashreplace").decode())
                    yield rf"\par\smallskip{{\raggedright\textbf{{Warning:}} {text}\par}}"
            yield r"\end{table}"

    def _render_tabular(self, table: Table, groups: Sequence[ColumnGroup], row_indices: range) -> Iterator[str]:
        header_count = len(table.row_headers)
        columns = [*table.row_headers, *(column for group in groups for column in group.columns)]
        yield rf"\begin{{tabular}}{{{'l' * header_count}{'r' * (len(columns) - header_count)}}}\toprule"
        if any(group.title for group in groups):
            titles, rules, end = [""] * header_count, "", header_count
            for group in groups:
                titles.append(rf"\multicolumn{{{len(group.columns)}}}{{c}}{{{self._format_cell(group.title)}}}")
                start, end = end + 1, end + len(group.columns)
                rules += rf"\cmidrule(lr){{{start}-{end}}}" if group.title else ""
            yield " & ".join(titles) + rf" \\ {rules}"
        yield " & ".join(self._format_cell(column.title) for column in columns) + r" \\"
        for index in row_indices:
            if index == row_indices[0] or index in table.section_starts:
                yield r"\midrule"
            yield " & ".join(self._format_cell(column.cells[index]) for column in columns) + r" \\"
        yield r"\bottomrule\end{tabular}"


def _split_lines(text: Text) -> list[Text]:
    return [list(spans) for is_break, spans in groupby(text, LINE_BREAK.__eq__) if not is_break] or [()]


def _fold_secondary_columns(table: Table) -> Table:
    """Moves each secondary column into the previous one, as a second line in parentheses."""

    def fold_cells(first: Text, second: Text) -> Text:
        return [*first, LINE_BREAK, *make_text("(", *second, ")")] if second else first

    groups = []
    for group in table.groups:
        columns: list[Column] = []
        for column in group.columns:
            if column.is_secondary:
                title, cells, _ = columns[-1]
                columns[-1] = Column(
                    fold_cells(title, column.title), [*map(fold_cells, cells, column.cells, strict=True)]
                )
            else:
                columns.append(column)
        groups.append(group._replace(columns=columns))
    return replace(table, groups=groups)


def _measure_width(columns: Sequence[Column], title: Text = ()) -> int:
    def measure_text(text: Text) -> int:
        return min(max(len(to_plain_text(line)) for line in _split_lines(text)), MAX_CELL_WIDTH) + COLUMN_PADDING

    return max(measure_text(title), sum(max(map(measure_text, [column.title, *column.cells])) for column in columns))


def _split_by_size(sizes: Sequence[int], max_size: int) -> list[range]:
    """Returns the fewest consecutive index ranges whose `sizes` sum to at most `max_size`, or that hold one item."""
    starts, total = [0], 0
    for index, size in enumerate(sizes):
        if (total := total + size) > max_size and index > starts[-1]:
            starts.append(index)
            total = size
    return [range(start, stop) for start, stop in zip(starts, [*starts[1:], len(sizes)], strict=True)]


def _split_groups(table: Table) -> list[range]:
    widths = [_measure_width(group.columns, group.title) for group in table.groups]
    return _split_by_size(widths, MAX_TABLE_WIDTH - _measure_width(table.row_headers))


def _count_lines(text: Text) -> int:
    return sum(ceil(len(to_plain_text(line)) / MAX_CELL_WIDTH) for line in _split_lines(text))


def _paginate_table(table: Table) -> list[list[tuple[Sequence[ColumnGroup], range]]]:
    """Splits `table` into parts of at most a page's width and height, and returns the parts of each float."""
    heights = [max(map(_count_lines, row)) for row in table.rows]
    header_height = 5
    parts = [
        (table.groups[groups.start : groups.stop], rows)
        for groups in _split_groups(table)
        for rows in _split_by_size(heights, MAX_LINE_COUNT - header_height)
    ]
    part_heights = [header_height + sum(heights[rows.start : rows.stop]) for _, rows in parts]
    return [parts[indices.start : indices.stop] for indices in _split_by_size(part_heights, MAX_LINE_COUNT)]


def collect_citation_keys(blocks: Sequence[Block], patterns: Mapping[str, str]) -> set[str]:
    texts = [block.caption for block in blocks]
    for table in (block for block in blocks if isinstance(block, Table)):
        texts += [table.title, *(group.title for group in table.groups)]
        texts += [text for column in table.columns for text in (column.title, *column.cells)]
    return set(find_citation_keys([subject for text in texts for span in text for subject in span.subjects], patterns))


def find_citation_keys(subjects: Sequence[str], patterns: Mapping[str, str]) -> list[str]:
    return [key for key, pattern in patterns.items() if any(re.fullmatch(pattern, subject) for subject in subjects)]


def render_bibtex(keys: set[str], checkout: Checkout) -> str:
    text = (checkout.leaderboard / "references.bib").read_text(encoding="utf-8")
    version = escape_latex(metadata.version("wastebench"))
    text = text.replace("@misc{wastebench,\n", f"@misc{{wastebench,\n  note = {{Version {version}}},\n")
    return "\n".join(entry for entry, key in re.findall(r"(?ms)^(@\w+\{([^,]+),.*?^\}\n)", text) if key in keys)
