"""Renders the leaderboard and reports as one self-contained HTML file, from the templates and scripts in assets/."""

import base64
import os
from collections.abc import Mapping, Sequence
from importlib import resources
from urllib.parse import urlencode

from ..leaderboard.checkout import Checkout
from ..leaderboard.measurements import LATENCY_METHOD
from ..leaderboard.overall import rank_overall
from ..leaderboard.ranking import Ranking, select_best_of_families
from .document import Block
from .latex import render_bibtex
from .page_data import get_view_key, serialize_rankings
from .tables import INTERVAL_METHOD, LEGEND
from .thumbnails import encode_misclassified_images

STYLESHEETS = ("base.css", "layout.css", "tables.css", "plots.css")  # in cascade order


def render_leaderboard_html(rankings: Sequence[Ranking], checkout: Checkout) -> str:
    root_url = _get_root_url()
    data = serialize_rankings(rankings, checkout, {}, root_url)
    return _render_template(
        "leaderboard.html",
        views={"overview": "Overview"} | {ranking["key"]: ranking["title"] for ranking in data},
        rankings=data,
        overall_rankings=rank_overall(checkout, rankings),
        introduction=checkout.settings.get("introduction", ""),
        citation=render_bibtex({"wastebench"}, checkout).strip(),
        root_url=root_url,
    )


def render_report_html(rankings: Sequence[Ranking], blocks: Sequence[Block], checkout: Checkout) -> str:
    """`blocks` share one view, after those of the `rankings`."""
    data = serialize_rankings(rankings, checkout, encode_misclassified_images(rankings), root_url=None)
    views = {ranking["key"]: ranking["title"] for ranking in data}
    if blocks:
        views["tables"] = "Experiments" if rankings else "Tables and figures"
    return _render_template("report.html", views=views, rankings=data, blocks=blocks)


def _get_root_url() -> str:
    """Returns the prefix of links to the repository's files. GitHub Pages serves the page without them."""
    if repository := os.environ.get("GITHUB_REPOSITORY"):
        return f"{os.environ.get('GITHUB_SERVER_URL', 'https://github.com')}/{repository}/blob/main/"
    return "../"


def _encode_data_url(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def _render_template(name: str, **context: Mapping | Sequence) -> str:
    import jinja2

    directory = resources.files(__package__) / "assets"
    assets = {file.name: file for file in sorted(directory.iterdir(), key=lambda file: file.name)}
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("wastebench.reporting", "assets"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}  # also disables sorting of keys
    return environment.get_template(name).render(
        style="".join(assets[name].read_text(encoding="utf-8") for name in STYLESHEETS),
        # An import map of data URLs lets the modules import each other without a bundler or a request.
        modules={
            f"page/{name}": _encode_data_url("text/javascript;charset=utf-8", file.read_bytes())
            for name, file in assets.items()
            if name.endswith(".js")
        },
        legend=LEGEND,
        interval_method=INTERVAL_METHOD,
        latency_method=LATENCY_METHOD,
        encode_data_url=_encode_data_url,
        format_url=lambda **state: f"#{urlencode(state, safe='/')}",
        get_view_key=get_view_key,
        select_best_of_families=select_best_of_families,
        **context,
    )
