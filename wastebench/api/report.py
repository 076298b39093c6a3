"""`report`: the user's runs beside the leaderboard's entries on the same test sets, or as a paper's tables."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Unpack

from ..datasets.options import DatasetKeywords, DatasetOptions
from ..ingest.resolver import DatasetName
from ..leaderboard.checkout import Checkout
from ..leaderboard.ranking import Ranking
from ..leaderboard.submission import SHOT_COUNTS
from ..reporting.contents import (
    EntryReference,
    build_rankings,
    find_curve_ends,
    restrict_to_local_test_sets,
    select_baseline,
    select_entries,
)
from ..reporting.document import Block, Figure, make_text, quote_name, render_markdown
from ..reporting.entry_grid import EntryGrid
from ..reporting.experiments import build_corruption_tables, build_learning_curves, build_robustness_table
from ..reporting.html import render_report_html
from ..reporting.latex import LatexRenderer, collect_citation_keys, render_bibtex
from ..reporting.pareto import build_panels, render_plot
from ..reporting.summary import build_summary, parse_columns
from ..reporting.tables import FRONTIER_CAPTION, build_ranking_table
from ..selection.dataset_lookup import to_dataset_names
from ..selection.query import RunQuery
from ..utils.console import print_notice
from ..utils.errors import WastebenchError, format_truncated_list
from ..utils.outputs import check_output, write_outputs

SUFFIXES = {"md": (".md", ".markdown"), "latex": (".tex",), "html": (".html", ".htm")}


def report(
    entries: EntryReference = (),
    *,
    format: str | None = None,
    out: str | Path | None = None,
    overwrite: bool = False,
    summary: bool = False,
    baseline: EntryReference | None = None,
    names: Mapping[str, str] | None = None,
    columns: str | Sequence[str] | None = None,
    datasets: DatasetName | Sequence[DatasetName] = (),
    split: str = "test",
    leaderboard: bool = True,
    repo: str | Path | None = None,
    **dataset_options: Unpack[DatasetKeywords],
) -> str:
    """Returns the report's text. `out` is a file or a directory; markdown and LaTeX add figures and BibTeX.

    `summary` replaces the rankings by a paper's tables, which `baseline`, `names` and `columns` configure.
    """
    report_format, file = _resolve_output(format, None if out is None else Path(out).expanduser())
    if not summary and (baseline is not None or names or columns):
        raise WastebenchError("--baseline, --name and --columns need --summary.")
    column_names = parse_columns(columns, baseline is not None)
    if file:
        check_output(file, overwrite=overwrite)
    checkout = Checkout.find_or_installed(repo)
    query = RunQuery("", datasets=to_dataset_names(datasets), options=DatasetOptions(**dataset_options), split=split)
    selected = select_entries(entries, query, repo)
    if summary:
        selected = restrict_to_local_test_sets(selected)
    baseline_results = [] if baseline is None else select_baseline(baseline, selected, query, repo)
    grid = EntryGrid(selected, baseline_results, names or {})
    rankings = [] if summary else build_rankings(selected, checkout, leaderboard)
    blocks, details = build_summary(grid, column_names) if summary else ([], [])
    if report_format != "html":  # whose script renders the rankings
        blocks += _build_ranking_blocks(rankings, checkout)
    for shots in SHOT_COUNTS if leaderboard and not summary else ():
        few_shot_rankings = build_rankings(selected, checkout, leaderboard, shots)
        blocks += map(build_ranking_table, filter(_has_submissions, few_shot_rankings))
    ends = find_curve_ends([*baseline_results, *selected], checkout, leaderboard)
    blocks += [*build_learning_curves(grid, ends, column_names), *build_corruption_tables(grid), *details]
    attachments: dict[Path, bytes] = {}
    if report_format == "html":
        text = render_report_html(rankings, blocks, checkout)
    else:
        patterns = {**checkout.settings.get("cite", {}), "wastebench": "wastebench"} if file else {}
        if file:
            blocks, attachments = _render_figures(blocks, file, "pdf" if report_format == "latex" else "svg")
            bibtex = render_bibtex(collect_citation_keys(blocks, patterns), checkout)
            attachments[file.with_name(f"{_slugify(file.stem)}-references.bib")] = bibtex.encode()
        else:
            blocks = [block for block in blocks if not isinstance(block, Figure)]
        if report_format == "latex":
            text = LatexRenderer(patterns).render(blocks, _slugify(file.stem if file else ""))
        else:
            text = render_markdown(blocks)
    if file:
        # If any path is rejected, no file is written.
        with write_outputs([*attachments, file], overwrite=overwrite) as temporary_paths:
            for path, content in zip(temporary_paths, [*attachments.values(), text.encode()], strict=True):
                path.write_bytes(content)
        print_notice(f"Wrote {format_truncated_list([file, *(path.name for path in attachments)], 12)}")
    return text


def _build_ranking_blocks(rankings: Sequence[Ranking], checkout: Checkout) -> Iterator[Block]:
    for ranking in rankings:
        yield build_ranking_table(ranking)
        if panels := build_panels(ranking, checkout.baselines):
            caption = make_text("Macro F1 against cost on ", quote_name(ranking.title), f". {FRONTIER_CAPTION}")
            yield Figure(ranking.title, caption, partial(render_plot, panels))
        if ranking.robustness and _has_submissions(ranking.robustness):
            yield build_robustness_table(ranking.robustness)


def _has_submissions(ranking: Ranking) -> bool:
    """Without any, a few-shot or robustness ranking would repeat the learning curve or the corruption table."""
    return not all(entry.is_local for entry in ranking.entries)


def _render_figures(blocks: Sequence[Block], file: Path, file_format: str) -> tuple[list[Block], dict[Path, bytes]]:
    """Returns `blocks` with each figure's file name, and the content of those files, which are beside `file`."""
    named_blocks, contents = list(blocks), dict[Path, bytes]()
    for index, block in enumerate(blocks):
        if isinstance(block, Figure):
            path = file.with_name(f"{_slugify(file.stem)}-{_slugify(block.name)}.{file_format}")
            if path.name.casefold() in {other.name.casefold() for other in contents}:
                path = path.with_stem(f"{path.stem}-{index}")
            contents[path], named_blocks[index] = block.render(file_format), replace(block, file_name=path.name)
    return named_blocks, contents


def _resolve_output(report_format: str | None, out: Path | None) -> tuple[str, Path | None]:
    """Returns the format and the output file. Each may be inferred from the other."""
    implied = next((name for name, suffixes in SUFFIXES.items() if out and out.suffix.casefold() in suffixes), None)
    report_format = report_format or implied or "md"
    if report_format not in SUFFIXES:
        raise WastebenchError(f"--format must be one of {', '.join(SUFFIXES)}, not {report_format!r}.")
    if out is None:
        return report_format, None
    suffix = SUFFIXES[report_format][0]
    if out.is_dir() or not out.suffix:
        return report_format, out / f"report{suffix}"
    if implied != report_format:
        raise WastebenchError(f"--out {out} is neither a directory nor a {suffix} file.")
    return report_format, out


def _slugify(name: str) -> str:
    """Returns a name that is safe in any file system and in LaTeX commands."""
    return re.sub("[^A-Za-z0-9]+", "-", name).strip("-")[:80] or "report"
