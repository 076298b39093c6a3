"""`claims`: tests a paper's claims with the leaderboard's statistics."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Literal

import numpy as np

from ..leaderboard.checkout import Checkout
from ..leaderboard.entry_results import EntryResults
from ..leaderboard.paper_results import PaperFigure, find_paper_figure
from ..leaderboard.results_lookup import find_submitted_results, load_local_results
from ..metrics.bootstrap import ALPHA, Bootstrap, compute_interval
from ..metrics.permutation_test import PermutationTest
from ..plugin_api.parameters import get_parameters
from ..runs.entry import resolve_model_spec
from ..runs.storage import list_stored_runs
from ..selection.entry_name import EntryName
from ..selection.query import RunQuery
from ..utils.console import print_notice
from ..utils.errors import WastebenchError, format_error, format_truncated_list
from .evaluate import evaluate
from .suite import Claim, read_suite, resolve_suite_path

Verdict = Literal["holds", "doesn't hold", "can't be told here"]
INCONCLUSIVE: Verdict = "can't be told here"
COST_FIELDS = {"megabytes": ("model_size_bytes", 1e6), "hours": ("train_seconds", 3600)}


@dataclass(frozen=True)
class Figures:
    """The values of a claim's entry (`own`) and of its strongest competitor (`rival`). Scores are in percent."""

    own: float
    rival: float | None = None


@dataclass(frozen=True)
class Finding:
    claim: Claim
    paper: Figures | None
    verdict: Verdict = INCONCLUSIVE
    ours: Figures | None = None
    interval: tuple[float, float] | None = None  # of the difference from the competitor, or else of the score
    p: float | None = None
    seeds: int = 0  # the minimum over the claim's entries
    failure: str = ""
    missing_measurement: str = ""  # which entries have no recorded size or training time


def check_claims(name: str | Path, *, seeds: int = 1, repo: str | Path | None = None) -> list[Finding]:
    """Tests the claims of suite `name`. An entry without a submission is evaluated with `seeds` seeds."""
    definition, directory = read_suite(name)
    if not definition.claim:
        raise WastebenchError(f"{name} has no [[claim]].")
    if not definition.datasets and not all(claim.dataset for claim in definition.claim):
        raise WastebenchError(f"{name} needs `datasets`, or a `dataset` in each claim.")
    checkout = Checkout.find_or_installed(repo)

    @cache
    def load_results(entry: str, dataset: str) -> dict[str, EntryResults] | WastebenchError:
        query = RunQuery(entry, datasets=[resolve_suite_path(dataset, directory)])
        try:
            return {results.test_set: results for results in _load_or_evaluate(query, seeds, checkout)}
        except WastebenchError as error:
            return error  # cached, so that a failing run is attempted only once

    def get_results(entry: str, dataset: str, test_set: str) -> EntryResults:
        if isinstance(by_test_set := load_results(entry, dataset), WastebenchError):
            raise by_test_set
        if test_set not in by_test_set:
            raise WastebenchError(f"{dataset} has no test set {test_set!r}. It has {', '.join(by_test_set)}.")
        return by_test_set[test_set]

    def check_claim(claim: Claim) -> Finding:
        finding = Finding(claim, get_paper_figures(claim, definition.paper))
        if claim.untestable:
            return finding
        dataset = claim.dataset or definition.datasets[0]
        try:
            operands = _list_operands(claim, claim.test_set)
            return _complete_finding(finding, [get_results(entry, dataset, test_set) for entry, test_set in operands])
        except WastebenchError as error:
            return replace(finding, failure=format_error(error))

    return [check_claim(claim) for claim in definition.claim]


def _load_or_evaluate(query: RunQuery, seeds: int, checkout: Checkout) -> list[EntryResults]:
    if submitted := find_submitted_results(query, checkout):
        print_notice(f"{query.text} on {submitted[0].dataset_label}: from the leaderboard")
        return submitted
    run_ids = {result.run_id for result in evaluate(query.text, query.datasets, seeds=seeds)}
    return load_local_results([run for run in list_stored_runs() if run.id in run_ids])


def _list_operands(claim: Claim, test_set: str) -> list[tuple[str, str]]:
    """Returns the claim's entry and then its competitors, each with its test set."""
    if claim.against_set:
        return [(claim.entry, test_set), (claim.entry, claim.against_set)]
    return [(entry, test_set) for entry in (claim.entry, *claim.against)]


def _find_strongest_index(claim: Claim, competitor_values: Sequence[float]) -> int:
    return int(np.argmin(competitor_values) if claim.lower else np.argmax(competitor_values))


def _build_figures(claim: Claim, values: Sequence[float]) -> Figures:
    value, *others = values
    return Figures(value, others[_find_strongest_index(claim, others)] if others else None)


def get_paper_figures(claim: Claim, figures: Sequence[PaperFigure]) -> Figures | None:
    """Returns the paper's values for `claim`, or None if `figures` lacks one of its operands."""
    values = []
    for entry, test_set in _list_operands(claim, claim.in_paper.test_set or claim.test_set):
        name = EntryName.parse(entry)
        parameters = get_parameters(resolve_model_spec(name.model))
        given = {key: parameters[key].convert(text) for key, text in name.params.items() if key in parameters}
        defaults = {key: parameter.default for key, parameter in parameters.items()}
        settings = defaults | given | claim.in_paper.params
        changed = {key: value for key, value in settings.items() if value != defaults.get(key)}
        model = claim.in_paper.model or name.model
        figure = find_paper_figure(figures, model, name.augment or "none", test_set, changed, settings)
        if not figure or getattr(figure, claim.measure) is None:
            return None
        values.append(getattr(figure, claim.measure))
    return _build_figures(claim, values)


def _complete_finding(finding: Finding, operands: Sequence[EntryResults]) -> Finding:
    """Adds the measurements and the verdict. `operands` holds the results of `_list_operands`."""
    claim, (entry, *competitors) = finding.claim, operands
    finding = replace(finding, seeds=min(operand.seed_count for operand in operands))
    measurements = [_compute_measure(operand, claim.measure) for operand in operands]
    if missing := [
        operand.qualified_label for operand, value in zip(operands, measurements, strict=True) if value is None
    ]:
        quantity = "size" if claim.measure == "megabytes" else "training time"
        return replace(finding, missing_measurement=f"no {quantity} recorded for {format_truncated_list(missing)}")
    values = [value for value in measurements if value is not None]
    finding = replace(finding, ours=_build_figures(claim, values))
    margins = [value - values[0] if claim.lower else values[0] - value for value in values[1:]]
    if claim.is_about_cost:
        return replace(finding, verdict="holds" if min(margins) > 0 else "doesn't hold")
    if not all(PermutationTest(operand.manifest, operand.test_set).has_enough_groups for operand in operands):
        return finding
    replicates = _compute_replicates(entry, claim.measure)
    if not competitors:
        low, high = compute_interval(replicates)
        if paper := finding.paper:
            is_reached = low <= paper.own if claim.lower else high >= paper.own
            finding = replace(finding, verdict="holds" if is_reached else "doesn't hold")
        return replace(finding, interval=(low, high))
    strongest = _find_strongest_index(claim, values[1:])
    low, high = compute_interval(replicates - _compute_replicates(competitors[strongest], claim.measure))
    if claim.against_set:  # the images differ, so a paired test doesn't apply: the interval must exclude 0
        return replace(finding, verdict=decide_verdict(margins, [0 if low * high > 0 else 1]), interval=(low, high))
    if any(competitor.test_set_key != entry.test_set_key for competitor in competitors):
        raise WastebenchError(f"{claim.says}: its entries ran on different versions of {entry.dataset}.")
    tests = PermutationTest(entry.manifest, entry.test_set).compute_p_values(
        entry.predicted_classes, [competitor.predicted_classes for competitor in competitors]
    )
    p_values = [test[claim.measure] for test in tests]
    return replace(finding, verdict=decide_verdict(margins, p_values), interval=(low, high), p=p_values[strongest])


def decide_verdict(margins: Sequence[float], p_values: Sequence[float]) -> Verdict:
    """Beating every competitor needs no multiple-comparison correction. Losing to any one is Bonferroni-corrected."""
    if all(margin > 0 and p < ALPHA for margin, p in zip(margins, p_values, strict=True)):
        return "holds"
    is_beaten = any(margin < 0 and p < ALPHA / len(margins) for margin, p in zip(margins, p_values, strict=True))
    return "doesn't hold" if is_beaten else INCONCLUSIVE


def _compute_measure(results: EntryResults, measure: str) -> float | None:
    if measure not in COST_FIELDS:
        return 100 * results.compute_mean(measure)
    field_name, unit = COST_FIELDS[measure]
    mean = results.compute_mean_cost(field_name)
    return None if mean is None else mean / unit


def _compute_replicates(results: EntryResults, metric: str) -> np.ndarray:
    replicates = Bootstrap(results.manifest, results.test_set).compute_replicates(results.predicted_classes)
    return 100 * getattr(replicates, metric)
