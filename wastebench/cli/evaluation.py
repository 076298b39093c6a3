"""The commands that create runs: `evaluate`, `suite`, `claims` and `score`."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import wastebench

from ..utils.errors import WastebenchError
from ..utils.markdown import escape_markdown, format_markdown_table
from .options import READS_DATASET, add_command, parse_params
from .printing import format_p, format_verdict, print_json, print_list, print_results, print_table

if TYPE_CHECKING:
    from ..api.claims import Figures, Finding
    from ..api.suite import SuiteReport

CLAIM_UNITS = {"accuracy": "", "f1_macro": " F1", "megabytes": " MB", "hours": " h"}


def add_commands(commands: Any) -> None:
    add = add_command(commands, "evaluate", run_evaluate, "train, test and log a grid of runs", READS_DATASET)
    add("--model", required=True, repeatable=True, metavar="NAME", help="a model (see `wastebench models`) or an entry")
    add(
        "--dataset",
        repeatable=True,
        help="a registered name, directory, archive, table or hf://OWNER/NAME (default: marine, compostnet, sekar)",
    )
    add("--augment", repeatable=True, metavar="NAME", help="augmentation of the training images (default: none)")
    add("--param", help="set a parameter of the model or augmentation; KEY=A,B sweeps over several values")
    add("--seeds", type=int, default=1, metavar="N", help="run seeds 0 to N-1 (default: 1)")
    add("--shots", repeatable=True, metavar="N,N", help="train on N images per class, which the seed selects")
    add("--extra-train")
    add("--unlabeled")
    add("--corruptions", action="store_true", help="also score blurred, dark, compressed and dirty-lens test images")
    add("--tsne", action="store_true", help="also plot a t-SNE of the model's features")
    add("--sample", type=int, metavar="N", help="use about N images, for a quick trial that can't be submitted")
    _add_execution_options(add)

    add = add_command(commands, "suite", run_suite, "run a paper's grid of experiments, or one from a TOML file")
    add("name", metavar="NAME|FILE", help="a registered suite or a TOML file")
    add("--quick", action="store_true", help="run the suite's reduced grid, to check that it works")
    add("--model", dest="models", repeatable=True, metavar="NAME", help="run only this model of the suite")
    add("--dataset", dest="datasets", repeatable=True, help="use this dataset instead of the suite's")
    add("--param", help="override a parameter in every grid whose models take it")
    add("--seeds", type=int, metavar="N", help="override the suite's number of seeds")
    _add_execution_options(add)

    add = add_command(commands, "claims", run_claims, "test each claim of a suite's paper")
    add("name", metavar="NAME|FILE", help="a registered suite or a TOML file")
    add("--seeds", type=int, default=1, metavar="N", help="seeds for entries without a submission (default: 1)")
    add("--repo", help="the clone whose submissions replace training (default: the current one, or the installed ones)")
    add("--json")

    add = add_command(commands, "score", run_score, "score predictions made by another tool", READS_DATASET)
    add("file", type=Path, nargs="+", help="one seed's CSV files, with the columns id, prediction and optional p_CLASS")
    add("--dataset", required=True, help="the dataset that holds the true labels")
    add("--model", metavar="NAME", help="also store the result as a run of this name, so that it can be submitted")
    add("--seed", type=int, help="the seed to store it under (default: 0, unless another result has it)")
    add(
        "--size-bytes", dest="model_size_bytes", type=int, metavar="N", help="the model's size, stored as self-reported"
    )
    add("--train-seconds", type=float, metavar="S", help="the training time, stored as self-reported")
    add("--hardware", default="", help="the hardware that the training time was measured on")
    add("--json")


def _add_execution_options(add: Callable[..., None]) -> None:
    add("--split", help="val scores only the validation set, for tuning without seeing test scores (default: test)")
    for option in ("--force", "--jobs", "--cluster", "--gpus", "--json"):
        add(option)


def run_evaluate(params: list[str], as_json: bool, **options: Any) -> None:
    print_output = print_json if as_json else print_results
    try:
        print_output(wastebench.evaluate(params=parse_params(params), **options))
    except wastebench.EvaluationError as error:
        print_output(error.results)
        raise


def run_suite(params: list[str], as_json: bool, **options: Any) -> None:
    report = wastebench.suite(params=parse_params(params), **options)
    if as_json:
        print_json(report.results)
    else:
        _print_suite(report)
    if report.failures:
        raise WastebenchError("\n".join(report.failures))


def run_claims(as_json: bool, **options: Any) -> None:
    findings = wastebench.check_claims(**options)
    (print_json if as_json else _print_findings)(findings)
    if failures := dict.fromkeys(finding.failure for finding in findings if finding.failure):
        raise WastebenchError("\n".join(failures))


def run_score(as_json: bool, **options: Any) -> None:
    (print_json if as_json else print_results)(wastebench.score(**options))


def _print_suite(report: SuiteReport) -> None:
    print(report.title, end="\n\n")
    print_results(report.results, report)
    if report.t_tests:
        _print_augmentation_tests(report.t_tests)
    print_list("Reduced for --quick, so these scores show only that the suite runs", report.reduced)
    print_list("Differences from the paper", report.differences)


def _print_augmentation_tests(tests: Sequence[dict[str, Any]]) -> None:
    print("\nAccuracy between augmentations, by the paired permutation test of `compare`:")
    header = ["model", "dataset", "set", "from", "to", "points", "paired test", "verdict"]
    if any(test["student_p"] is not None for test in tests):
        header.append("paper's method (Student's t-test over seeds)")
    rows = [
        [
            *(test[key] for key in ("model", "dataset", "test_set", "first", "second")),
            f"{100 * test['difference']:+.1f}",
            format_p(test["p"]),
            format_verdict(
                (test["first"], test["second"]), test["difference"], test["significant"], bool(test["interval"])
            ),
            "" if test["student_p"] is None else format_p(test["student_p"]),
        ]
        for test in tests
    ]
    print_table([row[: len(header)] for row in rows], header)


def _print_findings(findings: Sequence[Finding]) -> None:
    """Prints a markdown table."""
    rows = [
        (
            escape_markdown(finding.claim.says),
            _format_figures(finding.paper, finding.claim.measure),
            _format_figures(finding.ours, finding.claim.measure)
            or escape_markdown(finding.claim.untestable or finding.missing_measurement or "not run"),
            _format_uncertainty(finding),
            finding.seeds or "",
            f"*{finding.verdict}*",
        )
        for finding in findings
    ]
    header = ("Claim", "Paper", "Replication", "95% confidence interval", "Seeds", "Verdict")
    print(format_markdown_table(header, rows))


def _format_figures(figures: Figures | None, measure: str) -> str:
    if not figures:
        return ""
    digits = 1 if measure in ("accuracy", "f1_macro") else 2
    values = [f"{value:.{digits}f}" for value in (figures.own, figures.rival) if value is not None]
    return " against ".join(values) + CLAIM_UNITS[measure]


def _format_uncertainty(finding: Finding) -> str:
    if not (finding.interval and finding.ours):
        return ""
    sign = "" if finding.ours.rival is None else "+"
    bounds = " to ".join(f"{bound:{sign}.1f}" for bound in finding.interval).replace("-", "−")
    return bounds if finding.p is None else f"{bounds}, {format_p(finding.p)}"
