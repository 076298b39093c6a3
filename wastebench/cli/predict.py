"""The `predict` command."""

import csv
import json
import sys
from collections.abc import Callable, Iterable
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, TextIO

import wastebench

from ..utils.console import print_notice
from ..utils.errors import WastebenchError
from .options import SELECTS_RUNS, add_command, parse_params

Prediction = dict[str, Any]

RUN_HELP = "a run id or run directory, an entry (its newest run), or a model (its best entry on validation)"


def add_commands(commands: Any) -> None:
    add = add_command(commands, "predict", run_predict, "classify images with a saved model or an export", SELECTS_RUNS)
    add("run", metavar="RUN|DIR", help=f"an export, {RUN_HELP}")
    add("images", nargs="+", metavar="IMAGE", help="image files or directories")
    add("--dataset", help="select among the runs trained on this dataset")
    add("--classes", metavar="A,B", help="the class names, for a zero-shot model such as siglip2-zeroshot")
    add("--param", help="set a parameter of that zero-shot model, or select among a model's entries")
    add(
        "--least-certain-first",
        action="store_true",
        help="sort by confidence for review, and add an empty `label` column to the CSV",
    )
    add("--csv", dest="as_csv", action="store_true", help="print CSV, with every class's probability")
    add("--out", type=Path, metavar="FILE.csv", help="write the CSV to this file")
    for option in ("--overwrite", "--accuracy", "--trust", "--json"):
        add(option)


def run_predict(
    params: list[str], as_json: bool, as_csv: bool, out: Path | None, overwrite: bool, **options: Any
) -> None:
    """Streams the predictions. `out` appears only once every image has been processed."""
    from ..exports.runtime import StoredExport
    from ..utils.outputs import check_output

    if as_json and (as_csv or out):
        raise WastebenchError("Choose JSON or CSV, not both.")
    if out and out.suffix.casefold() != ".csv":
        raise WastebenchError(f"--out must be a .csv file, not {out}.")
    if out:
        out = out.expanduser()
        check_output(out, overwrite=overwrite, inputs=filter(None, [*options["images"], options["dataset"]]))
    results = wastebench.stream_predictions(params=parse_params(params), **options)
    if (first := next(results, None)) is None:
        return
    export = StoredExport.find(options["run"])
    can_abstain = bool(options["accuracy"] or (export and export.record.rule))
    results = chain([first], results)
    write_csv = partial(_write_csv, first, results, can_abstain, options["least_certain_first"])
    if out:
        _save_csv(write_csv, out, overwrite)
    elif as_json:
        _write_json(results, sys.stdout)
    elif as_csv:
        write_csv(sys.stdout)
    else:
        _write_table(first, results, can_abstain, sys.stdout)


def _save_csv(write_csv: Callable[[TextIO], None], out: Path, overwrite: bool) -> None:
    from ..utils.outputs import write_output

    unreadable_error = None
    with (
        write_output(out, overwrite=overwrite) as temporary_path,
        temporary_path.open("w", newline="", encoding="utf-8", errors="backslashreplace") as stream,
    ):
        try:
            write_csv(stream)
        except wastebench.UnreadableFilesError as error:  # raised after the last row, so the file is complete
            unreadable_error = error
    if unreadable_error:
        raise unreadable_error


def _choose_abstention_label(class_names: Iterable[str]) -> str:
    """`unsure`, unless a class has that name. Spreadsheets compare text without regard to letter case."""
    from ..inference.abstention import UNSURE

    normalized_names = {name.strip().casefold() for name in class_names}
    if UNSURE not in normalized_names:
        return UNSURE
    label = "(abstained)"
    while label in normalized_names:
        label = f"({label})"
    print_notice(f"{UNSURE!r} is one of this model's classes, so an abstention is written as {label!r}.")
    return label


def _write_json(results: Iterable[Prediction], stream: TextIO) -> None:
    try:
        for index, result in enumerate(results):
            stream.write(f"{',' if index else '['}\n{json.dumps(result)}")
    finally:
        stream.write("\n]\n")


def _write_csv(
    first: Prediction, results: Iterable[Prediction], can_abstain: bool, is_for_review: bool, stream: TextIO
) -> None:
    from ..metrics.predictions import escape_csv_cell

    class_names = list(first["probabilities"] or ())
    abstention_label, reason_keys = _choose_abstention_label(class_names), ["reason"] if can_abstain else []
    writer = csv.writer(stream, lineterminator="\n")
    label_cells = {"label": ""} if is_for_review else {}
    writer.writerow(["image", "prediction", *label_cells, *(f"p_{name}" for name in class_names), *reason_keys])
    for result in results:
        cells = map(escape_csv_cell, [result["image"], abstention_label if result["unsure"] else result["prediction"]])
        probabilities = (f"{result['probabilities'][name]:.6g}" for name in class_names)
        writer.writerow([*cells, *label_cells.values(), *probabilities, *(result[key] for key in reason_keys)])


def _write_table(first: Prediction, results: Iterable[Prediction], can_abstain: bool, stream: TextIO) -> None:
    """The path is the last column, because its width is unknown while streaming."""
    from ..inference.abstention import OUT_OF_DISTRIBUTION

    class_names = list(first["probabilities"] or ())
    abstention_label = _choose_abstention_label(class_names)
    width = max(map(len, ["prediction", abstention_label, *class_names]))

    def print_row(prediction: str, probability: str, reason: str, image: str) -> None:
        reason_cell = f"{reason:{len(OUT_OF_DISTRIBUTION)}}  " if can_abstain else ""
        print(f"{prediction:{width}}  {probability:>11}  {reason_cell}{image}", file=stream)

    print_row("prediction", "probability", "reason", "image")
    for result in results:
        probability = f"{max(result['probabilities'].values()):.1%}" if class_names else ""
        prediction = abstention_label if result["unsure"] else result["prediction"]
        print_row(prediction, probability, result["reason"] or "", result["image"])
