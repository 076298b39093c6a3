"""The `train` command."""

from typing import TYPE_CHECKING, Any

import wastebench

from ..utils.console import format_bytes, format_latency, format_seconds
from .options import READS_DATASET, add_command
from .printing import print_json, print_table

if TYPE_CHECKING:
    from ..model_search.report import CandidateResult


def add_commands(commands: Any) -> None:
    summary = "select the most accurate model within a size and latency budget, refit it and export it"
    add = add_command(commands, "train", run_train, summary, READS_DATASET)
    add("--dataset", required=True, help="the labeled images: a directory, table, archive or dataset name")
    add("--out", required=True, metavar="DIR", help="the directory to export to")
    add("--max-size", metavar="SIZE", help="the limit on the exported file's size, e.g. 5MB")
    add("--max-latency", metavar="TIME", help="the limit on its time per image on this machine, e.g. 50ms")
    add("--time-limit", default="20m", metavar="TIME", help="the limit on this command's time (default: 20m)")
    add("--format", choices=["onnx", "litert"], help="default: that of an export in --out, or else onnx")
    for option in ("--unlabeled", "--extra-train", "--accuracy", "--overwrite", "--json"):
        add(option)


def run_train(as_json: bool, **options: Any) -> None:
    from ..model_search.report import format_accuracy

    try:
        result = wastebench.train(**options)
    except wastebench.SelectionError as error:
        if as_json:
            print_json({"candidates": error.candidates})
        else:
            _print_candidates(error.candidates)
        raise
    if as_json:
        print_json(result)
        return
    _print_candidates(result.candidates)
    (file,) = result.export.files
    print(f"\nSelected {result.entry}, trained on {result.training_count:,} labeled images (run {result.run_id[:8]}).")
    print(f"Accuracy: {format_accuracy(result.accuracy)}.")
    for name, accuracy in result.test_accuracy.items():
        print(f"The file's accuracy on the given split {name!r}, which the selection did not use: {accuracy:.1%}.")
    if result.export.rule:
        print(result.export.rule)
    print(
        f"{result.file}: {file.precision}, {format_bytes(file.size_bytes)}, {format_latency(file.latency_seconds)} "
        f"per image on this machine. Finished in {format_seconds(result.seconds)}."
    )


def _print_candidates(candidates: list[CandidateResult]) -> None:
    from ..model_search.report import format_candidate_table

    print_table(*format_candidate_table(candidates))
