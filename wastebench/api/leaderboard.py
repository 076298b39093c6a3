"""`leaderboard`: verifies submissions, generates the leaderboard's files, and reruns a submission."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..leaderboard.checkout import Checkout
from ..leaderboard.eligible_runs import find_repeated_runs
from ..leaderboard.integrity_checks import find_copied_predictions, find_forbidden_changes
from ..leaderboard.ranking import rank_submissions
from ..leaderboard.reruns import (
    average_costs,
    compare_scores,
    compare_sizes,
    is_local_path,
    restore_params,
    select_rerun_experiments,
)
from ..leaderboard.submission import Experiment, Submission
from ..leaderboard.verification import (
    create_rerun_record,
    read_rerun_records,
    verify_submission,
    verify_submissions,
    write_rerun_record,
)
from ..reporting.html import render_leaderboard_html
from ..reporting.leaderboard_page import get_plot_name, render_headline, render_page
from ..reporting.pareto import build_panels, is_generated_plot, is_plot_current, render_leaderboard_plot
from ..runs.corruption_results import has_corruption_results
from ..runs.storage import StoredRun
from ..selection.query import find_runs_by_ids, to_run_reference
from ..utils.errors import WastebenchError, format_truncated_list
from ..utils.files import write_text

HEADLINE_PATTERN = re.compile(r"(?<=<!-- headline -->\n).*?(?=<!-- /headline -->)", re.DOTALL)


def build_leaderboard(
    repo: str | Path | None = None,
    *,
    check: bool = False,
    submissions_only: bool = False,
    base: str | Path | None = None,
    approved: bool = False,
) -> int:
    """With `check`, writes nothing and raises on any difference. Returns the number of submissions.

    `base` is a checkout or git revision whose entries must be unchanged, unless a maintainer has `approved`.
    """
    if approved and not base:
        raise WastebenchError("--approved needs --base.")
    checkout = Checkout.find(repo)
    submissions = verify_submissions(checkout)
    errors = find_forbidden_changes(checkout, submissions, base, approved) if base else []
    if errors := errors + find_copied_predictions(submissions):
        raise WastebenchError("\n".join(errors))
    if submissions_only:
        return len(submissions)
    rankings = rank_submissions(checkout, submissions)
    texts = {checkout.leaderboard / "README.md": render_page(checkout, submissions, rankings)}
    if readme := _read_if_exists(checkout.root / "README.md"):
        headline = f"\n{render_headline(checkout, rankings)}\n\n"
        texts[checkout.root / "README.md"] = HEADLINE_PATTERN.sub(lambda _: headline, readme)
    plots = {
        checkout.leaderboard / get_plot_name(ranking): panels
        for ranking in rankings
        if (panels := build_panels(ranking, checkout.baselines))
    }
    obsolete = [
        file for file in checkout.leaderboard.glob("plots/*.svg") if file not in plots and is_generated_plot(file)
    ]
    if check:
        stale = [file for file, text in texts.items() if _read_if_exists(file) != text]
        stale += [file for file, panels in plots.items() if not is_plot_current(_read_if_exists(file), panels)]
        if names := format_truncated_list(file.relative_to(checkout.root) for file in stale + obsolete):
            raise WastebenchError(f"Stale, or edited by hand: {names}. Run `wastebench leaderboard`.")
        return len(submissions)
    texts |= {file: render_leaderboard_plot(panels) for file, panels in plots.items()}
    # index.html is published but not committed, so `check` ignores it.
    texts[checkout.leaderboard / "index.html"] = render_leaderboard_html(rankings, checkout)
    for file, text in texts.items():
        if _read_if_exists(file) != text:
            write_text(file, text)
    for file in obsolete:
        file.unlink()
    return len(submissions)


def _read_if_exists(file: Path) -> str:
    return file.read_bytes().decode() if file.exists() else ""


def rerun(
    name: str, repo: str | Path | None = None, *, datasets: str | Sequence[str] = (), reuse: bool = False
) -> list[str]:
    """Evaluates submission `name` again, and records it as verified if the results agree. Returns the comparison.

    This runs the installed plugin's code, so read that first. With `datasets`, the results on other datasets must be
    unchanged since the last rerun. With `reuse`, finished local runs are used instead of new ones.
    """
    checkout = Checkout.find(repo)
    datasets = [datasets] if isinstance(datasets, str) else datasets
    verified = verify_submission(checkout, checkout.find_submission(name))
    record = create_rerun_record(checkout.submissions / name, verified.submission)
    submission, lines, is_reproduced = verified.submission, [], True
    if submission.self_reported or any(map(is_local_path, submission.params.values())):
        raise WastebenchError(f"{name} is self-reported or depends on local files, so it can't be rerun.")
    selected = select_rerun_experiments(name, record, read_rerun_records(checkout).get(name), datasets)
    finished = find_repeated_runs(submission) if reuse else {}
    for experiment, submitted in submission.experiments.items():
        if experiment.name not in selected:
            continue
        runs = finished.get(experiment)
        if not runs or (submitted.corruptions_version and not all(map(has_corruption_results, runs))):
            params = restore_params(submission, submitted.settings or {})
            lines += [
                f"{experiment.name} {key}: {params[key]}, which is no longer the default"
                for key in params.keys() - submission.params.keys()
            ]
            runs = _evaluate_experiment(checkout, submission, experiment, params, force=not reuse)
        for claimed in verified.all_results:
            if (claimed.dataset, claimed.shots) == experiment:
                for line, agrees in compare_scores(claimed, runs):
                    lines.append(f"{experiment.name} {line}")
                    is_reproduced &= agrees
        record.costs[experiment.name] = average_costs([run.record for run in runs])
        line, agrees = compare_sizes(submitted.runs, record.costs[experiment.name])
        lines.append(f"{experiment.name} {line}")
        is_reproduced &= agrees
    if not is_reproduced:
        raise WastebenchError("\n".join([f"{name} is not verified, because the rerun disagrees:", *lines]))
    write_rerun_record(checkout, name, record)
    return lines


def _evaluate_experiment(
    checkout: Checkout, submission: Submission, experiment: Experiment, params: dict[str, Any], force: bool
) -> list[StoredRun]:
    from .evaluate import evaluate  # its dependencies are not in leaderboard/requirements.txt

    dataset, submitted = experiment.dataset, submission.experiments[experiment]
    spec, _ = checkout.find_release(dataset, submitted.manifest_digest) or checkout.datasets[dataset]
    results = evaluate(
        submission.model,
        spec,
        augment=submission.augment,
        params=params,
        seeds=len(submitted.runs),
        shots=experiment.shots,
        corruptions=bool(submitted.corruptions_version),
        force=force,
    )
    runs = find_runs_by_ids(to_run_reference(results))
    return sorted(runs, key=lambda run: run.fingerprint.seed)
