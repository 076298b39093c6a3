"""The `datasets` commands."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import wastebench

from ..utils.errors import format_truncated_list
from .options import READS_DATASET, add_command, add_command_group, parse_params
from .printing import print_json, print_list, print_table

if TYPE_CHECKING:
    from ..auditing.label_errors import LabelError
    from ..reporting.dataset_audit import Audit, SplitDependence

MAX_LISTED_FINDINGS = 10
MAX_LISTED_LABEL_ERRORS = 30
NAME_HELP = "a registered dataset, or the path of a custom one"


def add_commands(commands: Any) -> None:
    commands = add_command_group(commands, "datasets", "list, fetch, verify, audit, show or export datasets")
    add = add_command(commands, "list", run_list, "list the registered datasets")
    add("--json")

    add = add_command(commands, "fetch", run_fetch, "download a registered dataset, or import it from disk")
    add("name", help="a registered dataset")
    add(
        "--from",
        dest="source",
        repeatable=True,
        metavar="DIR_OR_ARCHIVE",
        help="take the images from this local copy, in any layout, instead of downloading",
    )

    add = add_command(commands, "verify", run_verify, "check the stored images against the manifest's hashes")
    add("name", help="a registered dataset")

    add = add_command(commands, "audit", run_audit, "find unreadable files, duplicates, label conflicts and leaks")
    add("name", metavar="NAME|PATH", help=NAME_HELP)
    add("--labels", action="store_true", help="also rank likely label errors, using a pretrained backbone's features")
    add("--model", metavar="NAME", help="the model whose features --labels uses")
    add("--out", dest="picture", type=Path, metavar="FILE", help="the image file for the contact sheet of duplicates")
    for option in ("--overwrite", "--group-by", "--json"):
        add(option)

    add = add_command(commands, "show", run_show, "draw a contact sheet with a row per class", READS_DATASET)
    add("name", metavar="NAME|PATH", help=NAME_HELP)
    add("--augment", default="none", metavar="NAME", help="preview this augmentation")
    add("--param", help="set a parameter of the augmentation")
    add(
        "--split",
        choices=None,
        default="train",
        help="the split to show, or a corrupted one such as test+defocus-2 (default: train)",
    )
    add("--out", dest="file", type=Path, metavar="FILE", help="the image file (default: in the data directory)")
    add("--overwrite")

    add = add_command(commands, "export", run_export, "write SPLIT/CLASS directories for other tools", READS_DATASET)
    add("name", metavar="NAME|PATH", help=NAME_HELP)
    add("directory", metavar="DIR", help="a new or empty directory")


def run_list(as_json: bool) -> None:
    (print_json if as_json else _print_datasets)(wastebench.list_datasets())


def run_fetch(name: str, source: list[str]) -> None:
    print(f"{name}: {wastebench.fetch_dataset(name, source):,} images, ready")


def run_verify(name: str) -> None:
    print(f"{name}: all {wastebench.verify_dataset(name):,} images match the manifest")


def run_audit(name: str, as_json: bool, **options: Any) -> None:
    (print_json if as_json else _print_audit)(wastebench.audit(name, **options))


def run_export(name: str, directory: str, **options: Any) -> None:
    split_sizes = wastebench.export_dataset(name, directory, **options)
    print(f"{directory}: " + ", ".join(f"{count:,} {split}" for split, count in split_sizes.items()))


def run_show(params: list[str], **options: Any) -> None:
    print(wastebench.show_dataset(params=parse_params(params), **options))


def _print_datasets(datasets: Sequence[dict[str, Any]]) -> None:
    rows = [
        (
            dataset["name"] + (" (default)" if dataset["default"] else ""),
            dataset["version"],
            ", ".join(f"{split} {count:,}" for split, count in dataset["splits"].items()),
            "yes" if dataset["fetched"] else "no",
            dataset["description"],
        )
        for dataset in datasets
    ]
    rows.append(("demo", "", "", "generated", "Synthetic shapes, for a first run; can't be submitted"))
    print_table(rows, ("dataset", "version", "images", "fetched", "description"))


def _print_audit(report: Audit) -> None:
    labels = sorted({label for counts in report.class_balance.values() for label in counts})
    print_table(
        [(label, *(counts.get(label, 0) for counts in report.class_balance.values())) for label in labels],
        ("class", *report.class_balance),
    )
    print()
    print_table(
        [
            ("images", f"{report.images:,}"),
            ("unreadable", f"{len(report.unreadable):,}"),
            ("groups of duplicates, exact or near", f"{len(report.duplicate_groups):,}"),
            ("groups of exact duplicates", f"{len(report.exact_groups):,}"),
            ("groups with conflicting labels", f"{len(report.conflicting_labels):,}"),
            ("groups that leak across splits", f"{len(report.leaks):,}"),
            ("inferred groups", f"{len(report.scenes):,}"),
            ("inferred groups that cross splits", f"{len(report.crossing_scenes):,}"),
            *(
                (f"{split} images that depend on training images", _format_dependence(dependence))
                for split, dependence in report.dependence.items()
            ),
        ]
    )
    print_list("Unreadable", [f"{name}: {cause}" for name, cause in report.causes.items()], MAX_LISTED_FINDINGS)
    print_list("Truncated, but readable", report.cut_short, MAX_LISTED_FINDINGS)
    for title, groups in (
        ("Conflicting labels", report.conflicting_labels),
        ("Leaks", report.leaks),
        ("Duplicates", report.duplicate_groups),
    ):
        print_list(title, [format_truncated_list(names, 3) for names in groups], MAX_LISTED_FINDINGS)
    if report.picture:
        print(f"\nContact sheet of duplicates: {report.picture}")
    if report.suspect_labels is not None:
        _print_label_errors(report.suspect_labels, report.labels_picture)


def _format_dependence(dependence: SplitDependence) -> str:
    text = f"{len(dependence.dependent_images):,} of {dependence.image_count:,} ({dependence.fraction:.0%})"
    if dependence.is_leaking:
        return f"{text}: " + ", ".join(f"{count:,} by {reason}" for reason, count in dependence.reason_counts.items())
    return f"{text}, which independent images can reach by chance" if dependence.dependent_images else text


def _print_label_errors(errors: Sequence[LabelError], contact_sheet: Path | None) -> None:
    if not errors:
        print("\nNo likely label error was found.")
        return
    listed = errors[:MAX_LISTED_LABEL_ERRORS]
    print(
        f"\nThe first {len(listed)} of {len(errors):,} likely label errors; --json lists all. Many are hard examples."
    )
    rows = [(error.path, error.label, error.likelier, f"{error.margin:.2f}") for error in listed]
    print_table(rows, ("image", "label", "suggested label", "margin"))
    print(f"\nContact sheet of likely label errors: {contact_sheet}")
