"""The commands that use a saved model: `test`, `export` and `features`, and `predict` from its own module."""

from typing import Any

import wastebench

from ..utils.console import format_bytes
from ..utils.errors import WastebenchError
from . import predict
from .options import READS_DATASET, SELECTS_RUNS, add_command
from .predict import RUN_HELP
from .printing import print_json, print_results, print_table


def add_commands(commands: Any) -> None:
    add = add_command(commands, "test", run_test, "score a saved model or an export, without training")
    add(
        "run",
        metavar="RUN|DIR",
        help="an export or its model file, a run id or directory, an entry (all its seeds), "
        "or a model (its best entry)",
    )
    add("--dataset", required=True, help="the dataset to test on")
    add("--split", choices=None, default=None, metavar="NAME", help="test on this split (default: all images)")
    add(
        "--map",
        dest="pairs",
        repeatable=True,
        metavar="DATASET_CLASS=MODEL_CLASS",
        help="score a class of the dataset as a class of the model",
    )
    add(
        "--merge",
        dest="merge_pairs",
        repeatable=True,
        metavar="MODEL_CLASS=CLASS",
        help="merge classes of the model, by summing their probabilities. "
        "A table with the columns from and to merges the dataset's classes too",
    )
    add("--corruptions", action="store_true", help="also score blurred, dark, compressed and dirty-lens copies")
    add("--skip-unmatched", action="store_true", help="omit the dataset's classes that the model lacks")
    for option in ("--accuracy", "--skip-unreadable", "--group-by", "--trust", "--json"):
        add(option)

    predict.add_commands(commands)

    add = add_command(commands, "export", run_export, "convert a saved model to run without wastebench", SELECTS_RUNS)
    add("run", metavar="RUN", help=RUN_HELP)
    add(
        "--format",
        choices=["onnx", "litert"],
        help="each has an fp32 and an int8 file (default: that of the export in --out, or else onnx)",
    )
    add("--out", metavar="DIR", help="the directory; an export in it passes on its options (default: from the run id)")
    add("--reset", repeatable=True, metavar="accuracy|class-order", help="drop this option of the export in --out")
    add("--dataset", help="select among the runs trained on this dataset")
    for option in ("--overwrite", "--accuracy", "--trust", "--json"):
        add(option)

    add = add_command(commands, "features", run_features, "write a dataset's embeddings to a file", READS_DATASET)
    add("backbone_or_run", metavar="BACKBONE|RUN", help=f"a backbone, such as mobilenetv2; or {RUN_HELP}")
    add("--dataset", required=True, help="the dataset whose images are embedded")
    add("--split", choices=None, default=None, metavar="NAME", help="only this split (default: all images)")
    add("--out", required=True, metavar="FILE.npz", help="has features, labels, ids, groups, splits and class_names")
    for option in ("--overwrite", "--trust"):
        add(option)


def run_features(**options: Any) -> None:
    wastebench.extract_features(**options)


def run_test(pairs: list[str], merge_pairs: list[str], as_json: bool, **options: Any) -> None:
    mapping = _parse_class_pairs("--map", "DATASET_CLASS=MODEL_CLASS", pairs)
    is_table = len(merge_pairs) == 1 and "=" not in merge_pairs[0]
    merge = merge_pairs[0] if is_table else _parse_class_pairs("--merge", "MODEL_CLASS=CLASS", merge_pairs)
    (print_json if as_json else print_results)(wastebench.test(mapping=mapping, merge=merge, **options))


def _parse_class_pairs(flag: str, syntax: str, pairs: list[str]) -> dict[str, str]:
    mapping: dict[str, str] = {}
    for pair in pairs:
        source, _, target = (part.strip() for part in pair.rpartition("="))
        if not (source and target):
            raise WastebenchError(f"{flag} must be {syntax}, not {pair!r}.")
        if mapping.setdefault(source, target) != target:
            raise WastebenchError(f"{flag} gives {source!r} two classes. Keep one.")
    return mapping


def run_export(as_json: bool, **options: Any) -> None:
    from ..inference.abstention import format_outcome

    record = wastebench.export(**options)
    if as_json:
        print_json(record)
        return
    print_table(
        [file.format_cells() for file in record.files],
        ["file", "precision", "size", "agreement", "accuracy", "latency"],
    )
    print(f"On {record.checked_images}, where the run's accuracy is {record.run_accuracy:.1%}.")
    if record.rule:
        print(f"\n{record.rule}")
    for file in record.files:
        if file.counts:
            print(f"  val, from {file.name}: {format_outcome(file.counts)}")
    if size := record.references_bytes:
        print(f"The out-of-distribution reference features take {format_bytes(size)} of each model file.")
