"""What the plots of score against cost show, however they are drawn."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from html import escape
from math import ceil, floor, log10
from pathlib import Path
from typing import Any, NamedTuple

from ..leaderboard.ranking import Contestant, Ranking
from ..utils.console import format_bytes

MAX_TICKS, MAX_LABEL = 7, 48
AXES: dict[str, tuple[str, float, Callable[[float], str]]] = {  # the title, the least that is drawn, and a tick's text
    "model_size_bytes": ("model size", 10, lambda size: format_bytes(size).replace(".00", "").replace(".0", "")),
    "train_seconds": ("training time, on each entry's own hardware", 0.1, lambda seconds: f"{seconds:,g} s"),
    "latency_seconds": ("latency, on each entry's own hardware", 1e-4, lambda seconds: f"{1000 * seconds:,g} ms"),
}


class Point(NamedTuple):
    cost: float
    score: float  # in percent
    entry: Contestant


@dataclass(frozen=True)
class Panel:
    measure: str
    title: str
    points: list[Point]
    frontier: list[Point]
    baselines: list[tuple[float, str]]  # drawn as lines, since their costs would squeeze the rest into a corner
    ticks: dict[int, str]  # by power of ten
    cost_powers: tuple[int, int]
    scores: tuple[int, int]


def find_frontier(points: Sequence[Point]) -> list[Point]:
    """The points that no other beats on both cost and score."""
    best: list[Point] = []
    for point in sorted(points, key=lambda point: (point.cost, -point.score, point.entry.label)):
        if not best or point.score > best[-1].score:
            best.append(point)
    return best


def build_panels(ranking: Ranking, baselines: Sequence[str]) -> list[Panel]:
    """One for each cost that any entry gives."""
    entries = [standing.entry for standing in ranking.standings]
    lines = {entry.label: 100 * entry.f1 for entry in reversed(entries) if entry.label in baselines}
    found = []
    for measure, (title, least, tick) in AXES.items():
        points = [
            Point(max(cost, least), 100 * entry.f1, entry)
            for entry in entries
            if entry.label not in baselines and (cost := entry.measured(measure)) is not None
        ]
        if points:
            low, high = (
                floor(log10(min(each.cost for each in points))),
                floor(log10(max(each.cost for each in points))) + 1,
            )
            scores = [*lines.values(), *(point.score for point in points)]
            found.append(
                Panel(
                    measure,
                    title,
                    points,
                    find_frontier([point for point in points if point.entry.marked or point.entry.is_local]),
                    [(score, label) for label, score in lines.items()],
                    {power: tick(10**power) for power in range(low, high + 1, 1 + (high - low) // MAX_TICKS)},
                    (low, high),
                    (max(0, 10 * ceil(min(scores) / 10) - 10), min(100, 10 * floor(max(scores) / 10) + 10)),
                )
            )
    return found


def spread(wanted: Sequence[float], gap: float, limit: float) -> list[float]:
    """Places for labels, in rising order: near those wanted, `gap` apart, and none beyond `limit`."""
    places: list[float] = []
    for place in wanted:
        places.append(max(place, places[-1] + gap) if places else place)
    return [min(place, limit - gap * (len(places) - 1 - at)) for at, place in enumerate(places)]


def cut_label(label: str) -> str:
    """Without the dots, a cut name can be another entry's."""
    return label if len(label) <= MAX_LABEL else f"{label[: MAX_LABEL - 3]}..."


WIDTH, LEFT, RIGHT = 860, 44, 560
ABOVE, LEAST_HEIGHT, BELOW, LINE = 24, 170, 42, 13
FONT = 'font-family="sans-serif" font-size="11"'
BLUE, GREY, FAINT = "#0969da", "#6e7781", "#eaeef2"


def is_generated_plot(file: Path) -> bool:
    """Whether `plot` wrote it, judged by its first line. Plots are committed, so no local record can tell."""
    header = rf'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="\d+" {FONT}>'
    return file.is_file() and re.match(header.encode(), file.read_bytes()) is not None


def _text(x: float, y: float, text: str, anchor: str = "middle", colour: str = "") -> str:
    fill = f' fill="{colour}"' if colour else ""
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}"{fill}>{escape(text)}</text>'


def _height(panel: Panel) -> int:
    return max(LEAST_HEIGHT, LINE * (len(panel.frontier) + len(panel.baselines)))


def _drawn(panel: Panel) -> list[str]:
    (low, high), (least, most), bottom = panel.cost_powers, panel.scores, ABOVE + _height(panel)

    def x_of(cost: float) -> float:
        return LEFT + (RIGHT - LEFT) * (log10(cost) - low) / (high - low)

    def y_of(score: float) -> float:
        return bottom - _height(panel) * (score - least) / (most - least)

    parts = [_text((LEFT + RIGHT) / 2, bottom + 32, panel.title), _text(4, 12, "macro F1, %", "start")]
    for score in range(least, most + 1, 10):
        parts += [
            f'<path d="M{LEFT} {y_of(score):.1f}H{RIGHT}" stroke="{FAINT}"/>',
            _text(LEFT - 6, y_of(score) + 4, str(score), "end"),
        ]
    for power, text in panel.ticks.items():
        parts += [
            f'<path d="M{x_of(10**power):.1f} {ABOVE}V{bottom}" stroke="{FAINT}"/>',
            _text(x_of(10**power), bottom + 15, text),
        ]
    labels = [(y_of(point.score), x_of(point.cost), point.entry.label, BLUE) for point in panel.frontier]
    if labels:
        steps = "".join(f"H{x:.1f}V{y:.1f}" for y, x, _, _ in labels[1:])
        parts.append(f'<path d="M{labels[0][1]:.1f} {labels[0][0]:.1f}{steps}" fill="none" stroke="{BLUE}"/>')
    labels = sorted(labels + [(y_of(score), LEFT, label, GREY) for score, label in panel.baselines])
    for (y, x, label, colour), place in zip(labels, spread([y for y, *_ in labels], LINE, bottom), strict=True):
        dashes = 'stroke-dasharray="5 3"' if colour == GREY else 'stroke-dasharray="1 3"'
        parts.append(
            f'<path d="M{x:.1f} {y:.1f}H{RIGHT}L{RIGHT + 16} {place:.1f}" fill="none" stroke="{colour}" {dashes}/>'
        )
        parts.append(_text(RIGHT + 20, place + 4, cut_label(label), "start", colour))
    best = {point.entry.name for point in panel.frontier}
    for point in sorted(panel.points, key=lambda point: point.entry.name in best):
        entry, centre = point.entry, f'cx="{x_of(point.cost):.1f}" cy="{y_of(point.score):.1f}"'
        paint = f'fill="{BLUE if entry.name in best else GREY}"' if entry.marked else f'fill="none" stroke="{GREY}"'
        parts.append(f'<circle {centre} r="3.5" {paint}><title>{escape(entry.label)}</title></circle>')
    return parts


def render_svg(panels: Sequence[Panel]) -> str:
    lines, top = [], 0
    for panel in panels:
        lines += [f'<g transform="translate(0 {top})">', *_drawn(panel), "</g>"]
        top += ABOVE + _height(panel) + BELOW
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{top}" {FONT}>'
    return "\n".join([opening, '<rect width="100%" height="100%" fill="white"/>', *lines, "</svg>", ""])


ORANGE = "#bc4c00"
FIGURE_WIDTH, HEIGHT, FIGURE_LINE = 6.5, 1.5, 0.125  # inches
FIGURE_ABOVE, FIGURE_BELOW, FIGURE_LEFT, LABELS = 0.12, 0.45, 0.55, 2.6


def save_pareto_plot(panels: Sequence[Panel], file: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    heights = [max(HEIGHT, FIGURE_LINE * (len(panel.frontier) + len(panel.baselines))) for panel in panels]
    top = total = sum(heights) + len(panels) * (FIGURE_ABOVE + FIGURE_BELOW)
    # Publishers refuse Type 3 fonts, which are matplotlib's default.
    with rc_context({"font.size": 7.5, "pdf.fonttype": 42, "text.parse_math": False}):
        figure = Figure((FIGURE_WIDTH, total))
        for panel, height in zip(panels, heights, strict=True):
            top -= FIGURE_ABOVE + height
            _draw_panel(
                panel,
                figure.add_axes(
                    (FIGURE_LEFT / FIGURE_WIDTH, top / total, 1 - (FIGURE_LEFT + LABELS) / FIGURE_WIDTH, height / total)
                ),
                height,
            )
            top -= FIGURE_BELOW
        figure.savefig(file)


def _draw_panel(panel: Panel, axes: Any, height: float) -> None:
    (low, high), (least, most) = panel.cost_powers, panel.scores
    axes.set(xlim=(low, high), ylim=(least, most), xlabel=panel.title, ylabel="macro F1, %")
    axes.set_xticks(list(panel.ticks), list(panel.ticks.values()))
    axes.spines[["top", "right"]].set_visible(False)
    corners = [(log10(point.cost), point.score) for point in panel.frontier]
    if corners:
        axes.step(*zip(*corners, strict=True), where="post", color=BLUE, linewidth=0.8)
    best = {point.entry.name for point in panel.frontier}
    colours = [ORANGE if each.is_local else BLUE if each.name in best else GREY for *_, each in panel.points]
    fills = [
        colour if each.marked or each.is_local else "none"
        for colour, (*_, each) in zip(colours, panel.points, strict=True)
    ]
    places = [log10(point.cost) for point in panel.points], [point.score for point in panel.points]
    axes.scatter(*places, 14, facecolors=fills, edgecolors=colours, zorder=3, clip_on=False)
    labels = [
        (score, log10(cost), entry.label, ORANGE if entry.is_local else BLUE, ":")
        for cost, score, entry in panel.frontier
    ]
    labels = sorted(labels + [(score, low, label, GREY, "--") for score, label in panel.baselines])
    step = 0.04 * (high - low)
    for (score, x, label, colour, style), y in zip(
        labels, spread([score for score, *_ in labels], FIGURE_LINE / height * (most - least), most), strict=True
    ):
        axes.plot([x, high, high + step], [score, score, y], style, color=colour, linewidth=0.6, clip_on=False)
        axes.text(high + 1.3 * step, y, cut_label(label), color=colour, va="center", fontsize=6.5)
