from types import SimpleNamespace
from xml.etree import ElementTree

import matplotlib as mpl
import pytest

from wastebench.reporting.pareto import BLUE, Panel, Point, find_frontier, render_plot, spread_positions

ENTRIES = [(10, 20, "small"), (50, 10, "worse"), (50, 80, "<good> $1$"), (90, 80, "no better"), (200, 90, "best")]
FRONTIER_LABELS = ["small", "<good> $1$", "best"]


@pytest.fixture
def panel():
    points = [
        Point(cost, score, SimpleNamespace(label=label, is_trusted=True, is_local=False), index)
        for index, (cost, score, label) in enumerate(ENTRIES)
    ]
    return Panel("model_size_bytes", "size", points, find_frontier(points), {"random": 15})


def test_the_frontier_has_only_undominated_points(panel):
    assert [point.entry.label for point in panel.frontier] == FRONTIER_LABELS


def test_labels_are_spread_within_the_limit():
    assert spread_positions([0, 1, 50, 99, 100], 10, 100) == [0, 10, 50, 90, 100]


def test_exactly_the_frontier_is_blue_and_labelled(panel):
    svg = ElementTree.fromstring(render_plot([panel]))
    texts = {text.text for text in svg.iterfind(".//{*}text")}
    for index, (_, _, label) in enumerate(ENTRIES):
        style = svg.find(f".//{{*}}g[@id='point-{index}']//{{*}}use").get("style")
        assert (BLUE in style) == (label in texts) == (label in FRONTIER_LABELS)
    assert "random" in texts


def test_the_svg_is_reproducible_and_ignores_the_users_matplotlib_settings(panel):
    expected = render_plot([panel])
    with mpl.rc_context({"axes.facecolor": "black"}):
        assert render_plot([panel]) == expected


def test_the_pdf_embeds_truetype_fonts(panel):
    pdf = render_plot([panel], "pdf")
    assert b"/FontFile2" in pdf
    assert b"/Type3" not in pdf
