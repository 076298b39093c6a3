"""The commands that read finished runs: `runs`, `compare`, `report`, `ui` and `cache`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import wastebench

from ..utils.console import SHORT_ID_LENGTH, format_bytes, format_seconds, print_notice
from ..utils.errors import WastebenchError, format_truncated_list
from ..utils.paths import get_data_directory
from .options import SELECTS_RUNS, add_command, parse_params
from .printing import METRIC_TITLES, format_p, format_verdict, print_json, print_table

if TYPE_CHECKING:
    from ..api.compare import Comparison, Difference

REPO_HELP = "the clone to read submissions from (default: the current one, or the installed leaderboard)"


def add_commands(commands: Any) -> None:
    add = add_command(commands, "runs", run_runs, "list finished runs, newest first", SELECTS_RUNS)
    add("ids", nargs="*", metavar="RUN", help="list only this run id or entry")
    add("--model", dest="models", repeatable=True, metavar="NAME", help="list only this model or entry")
    add("--dataset", dest="datasets", repeatable=True, help="list only runs on this dataset")
    add("--augment", metavar="NAME", help="list only runs with this augmentation")
    add("--param", help="list only runs with this parameter value")
    add("--shots", type=int, metavar="N", help="list only few-shot runs with N training images per class")
    add("--seed", type=int, help="list only runs with this seed")
    add("--split", default=None, help="list only runs evaluated with this --split")
    add("--limit", type=int, metavar="N", help="list only the newest N runs")
    add("--sync", action="store_true", help="first log the runs that are missing from MLflow")
    add("--json")

    add = add_command(commands, "compare", run_compare, "test whether two entries differ significantly", SELECTS_RUNS)
    add("first", metavar="A", help='an entry ("MODEL KEY=VALUE +AUGMENTATION"), a run id or a submission')
    add("second", metavar="B", help="the entry, run id or submission to compare with A")
    add("--dataset", dest="datasets", repeatable=True, help="compare only on this dataset")
    add("--split", help="val compares on the validation set, for model selection (default: test)")
    add("--repo", help=REPO_HELP)
    add("--json")

    add = add_command(commands, "report", run_report, "rank your runs among the leaderboard's entries", SELECTS_RUNS)
    add("entries", nargs="*", metavar="ENTRY", help="an entry, run id or submission (default: all local entries)")
    add("--format", choices=["html", "md", "latex"], help="default: from the suffix of --out, or else md")
    add("--out", metavar="PATH", help="a file or directory; md and latex also get figures and BibTeX (default: stdout)")
    add("--overwrite")
    add("--summary", action="store_true", help="one table of entries by test sets, F1 by class and confusion matrices")
    add("--baseline", metavar="ENTRY", help="with --summary, add differences from this entry and their p-values")
    add("--name", dest="names", repeatable=True, metavar="ENTRY=NAME", help="with --summary, display ENTRY as NAME")
    add(
        "--columns",
        metavar="A,B",
        help="with --summary, any of f1_macro, accuracy, f1_weighted, kappa, interval, parameters, size, training and "
        "latency (default: f1_macro,interval,parameters)",
    )
    add("--dataset", dest="datasets", repeatable=True, help="report only on this dataset")
    add("--split", help="val reports validation scores, for model selection (default: test)")
    add("--no-leaderboard", dest="leaderboard", action="store_false", help="omit submissions that ENTRY doesn't name")
    add("--repo", help=REPO_HELP)

    add = add_command(commands, "ui", run_ui, "serve MLflow's web UI for the stored runs")
    add("--port", type=int, default=5000, help="the port on 127.0.0.1 (default: 5000)")

    add = add_command(commands, "cache", run_cache, "show disk use, and prune what can be rebuilt")
    add("--prune", action="store_true", help="remove caches, failed attempts and unused dataset indexes")
    add("--checkpoints", action="store_true", help="with --prune, also remove interrupted runs that could resume")
    add("--unused-days", type=float, default=0, metavar="DAYS", help="prune only what has been unused this long")


def run_runs(ids: list[str], models: list[str], params: list[str], sync: bool, as_json: bool, **options: Any) -> None:
    if sync:
        print_notice(f"Logged {wastebench.sync_mlflow():,} runs that were missing from MLflow")
    runs = wastebench.list_runs([*ids, *models], params=parse_params(params), **options)
    (print_json if as_json else _print_runs)(runs)


def run_compare(as_json: bool, **options: Any) -> None:
    (print_json if as_json else _print_comparisons)(wastebench.compare(**options))


def run_report(out: str | None, names: list[str], **options: Any) -> None:
    text = wastebench.report(out=out, names=dict(pair.rpartition("=")[::2] for pair in names), **options)
    if out is None:
        print(text, end="")


def run_ui(port: int) -> None:
    wastebench.ui(port)


def run_cache(prune: bool, unused_days: float, checkpoints: bool) -> None:
    from ..api.cache import AREAS

    if checkpoints and not prune:
        raise WastebenchError("--checkpoints needs --prune.")
    if prune:
        print_notice(f"Freed {format_bytes(wastebench.prune(unused_days, checkpoints=checkpoints))}")
    rows = [(area, format_bytes(size), AREAS[area]) for area, size in wastebench.disk_use().items()]
    print_table(rows, (str(get_data_directory()), "size", "contents"))


def _print_comparisons(comparisons: Sequence[Comparison]) -> None:
    for comparison in comparisons:
        second_dataset = f" and {comparison.second_dataset}" if comparison.second_dataset else ""
        details = f"{comparison.n_test:,} images{', paired draws' if comparison.paired_draws else ''}"
        print(f"{comparison.dataset}@{comparison.dataset_version}{second_dataset}: {comparison.test_set} ({details})")
        operands = zip("AB", comparison.entries, comparison.seeds, comparison.run_ids, strict=True)
        for letter, entry, seed_count, run_ids in operands:
            short_ids = format_truncated_list(run_id[:SHORT_ID_LENGTH] for run_id in run_ids)
            print(f"{letter}: {entry} (seeds: {seed_count}{f'; runs {short_ids}' if run_ids else ''})")
        print()
        rows = [_format_difference(METRIC_TITLES[metric], result) for metric, result in comparison.metrics.items()]
        rows += [[f"F1 of {name}", *_format_scores(*pair), "", "", ""] for name, pair in comparison.f1_by_class.items()]
        print_table(rows, ("", "A", "B", "B - A", "95% interval", "permutation test", ""))
        print()
        if rows := [_format_difference(name, metrics["f1_macro"]) for name, metrics in comparison.corruptions.items()]:
            print_table(rows, ("macro F1 under", "A", "B", "B - A", "95% interval", "Bonferroni-corrected", ""))
            print()


def _format_difference(title: str, result: Difference) -> list[str]:
    return [
        title,
        *_format_scores(result.first, result.second),
        " to ".join(f"{100 * bound:+.1f}" for bound in result.interval or ()),
        format_p(result.p),
        format_verdict("AB", result.difference, result.significant, bool(result.interval)),
    ]


def _format_scores(first: float, second: float) -> list[str]:
    return [f"{100 * first:.1f}", f"{100 * second:.1f}", f"{100 * (second - first):+.1f}"]


def _print_runs(runs: Sequence[dict[str, Any]]) -> None:
    if not runs:
        print_notice("No finished run matches. `wastebench evaluate` creates runs.")
        return
    header = ("run", "started", "entry", "dataset", "seed", "sets", "accuracy %", "macro F1", "size", "training")
    print_table(map(_format_run_row, runs), header)
    if any(run["outdated"] for run in runs):
        print("An outdated run was made by older code and is not reused. --json says what changed.")
    run_ids_by_warning: dict[str, list[str]] = {}
    for run in runs:
        for warning in run["warnings"]:
            run_ids_by_warning.setdefault(warning, []).append(run["run_id"][:SHORT_ID_LENGTH])
    for warning, run_ids in run_ids_by_warning.items():
        print(f"warning for {format_truncated_list(run_ids)}: {warning}")


def _format_run_row(run: dict[str, Any]) -> list[str]:
    sets = {name: metrics for name, metrics in run["metrics"].items() if name != "val" or run["split"] == "val"}
    return [
        run["run_id"][:SHORT_ID_LENGTH] + (" (outdated)" if run["outdated"] else ""),
        run["started"][:16].replace("T", " "),
        run["label"],
        f"{run['dataset']}@{run['dataset_version']}",
        str(run["seed"]),
        ", ".join(sets),
        *(", ".join(f"{100 * metrics[name]:.1f}" for metrics in sets.values()) for name in ("accuracy", "f1_macro")),
        "" if run["model_size_bytes"] is None else format_bytes(run["model_size_bytes"]),
        "" if run["train_seconds"] is None else format_seconds(run["train_seconds"]),
    ]
