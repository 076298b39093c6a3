"""The results that a paper reports. Its suite file is their only source."""

import tomllib
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import BaseModel

from .checkout import Checkout


class Caption(BaseModel, extra="forbid"):
    paper: str
    system: str
    difference: str
    same_images: bool = True


class PaperFigure(BaseModel, extra="forbid"):
    model: str
    augment: str | None = None  # None matches any augmentation
    params: dict[str, Any] = {}
    test_set: str = "test"
    accuracy: float
    f1_macro: float | None = None
    megabytes: float | None = None
    hours: float | None = None
    leaderboard: Caption | None = None  # if set, the leaderboard page lists this result


def find_paper_figure(
    figures: Sequence[PaperFigure],
    model: str,
    augment: str,
    test_set: str,
    params: Mapping[str, Any],
    settings: Mapping[str, Any],
) -> PaperFigure | None:
    """Returns the last of `figures` that matches. `params` holds the non-default `settings`."""
    # If any figure sets a parameter, the figures that omit it were obtained with its default.
    unset_params = dict.fromkeys({name for figure in figures for name in figure.params} & params.keys())
    matches = (
        figure
        for figure in reversed(figures)
        if (figure.model, figure.augment or augment, figure.test_set) == (model, augment, test_set)
        and all(settings.get(name) == value for name, value in (unset_params | figure.params).items())
    )
    return next(matches, None)


def list_published_results(checkout: Checkout, dataset: str, test_set: str) -> list[tuple[Caption, str]]:
    """Returns the caption and formatted accuracy of each paper result that is listed under a ranking."""
    suites = [
        tomllib.loads(file.read_text(encoding="utf-8")) for file in sorted(checkout.suites_directory.glob("*.toml"))
    ]
    figures = [
        PaperFigure(**fields)
        for suite in suites
        if dataset in suite.get("datasets", ())
        for fields in suite.get("paper", ())
    ]
    return [
        (figure.leaderboard, f"{figure.accuracy:.1f}")
        for figure in figures
        if figure.leaderboard and figure.test_set == test_set
    ]
