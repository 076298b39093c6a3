"""The Python API of `wastebench datasets audit`."""

from dataclasses import replace
from pathlib import Path

from ..auditing.label_errors import draw_label_errors, find_label_errors
from ..datasets.options import DatasetOptions
from ..execution.planning import resolve_entries
from ..inference.features import compute_entry_features
from ..ingest.resolver import DatasetName, normalize_dataset_argument
from ..plugin_api.plugin_manager import get_plugin_manager
from ..plugin_api.specs import ModelSpec
from ..reporting.dataset_audit import Audit, audit_images
from ..runs.entry import Entry, ModelName
from ..utils.console import print_notice
from ..utils.drawing import check_image_output
from ..utils.errors import WastebenchError
from ..utils.locks import hold_cache_leases
from ..utils.outputs import write_output
from ..utils.paths import make_data_directory


def audit(
    dataset: DatasetName,
    picture: str | Path | None = None,
    *,
    overwrite: bool = False,
    labels: bool = False,
    model: ModelName | None = None,
    group_by: str | None = None,
) -> Audit:
    """Audit a registered or custom `dataset` for unreadable images, duplicates and leakage between splits.

    `picture` is the output file for a contact sheet of suspect pairs. `labels` also ranks probable label errors, using
    the features of `model`. `group_by` selects how images are grouped.
    """
    dataset, options = normalize_dataset_argument(dataset, DatasetOptions(group_by=group_by))
    group_by = options.group_by
    if model is not None and not labels:
        raise WastebenchError("--model selects the features for --labels. Add --labels, or remove --model.")
    pairs_file = Path(picture).expanduser() if picture else None
    labels_file = None
    if pairs_file:
        check_image_output(pairs_file, overwrite)
        if labels:
            check_image_output(labels_file := pairs_file.with_stem(f"{pairs_file.stem}-labels"), overwrite)
    overwrite = overwrite or pairs_file is None  # a default name contains a digest, so it is no user's file
    entry = _resolve_entry(model) if labels else None
    with hold_cache_leases():
        report, test_set = audit_images(dataset, pairs_file, group_by, with_dataset=labels, overwrite=overwrite)
        if entry is None or test_set is None:
            return report
        hint = " (--model selects another)" if model is None else ""
        print_notice(f"Checking labels against the features of {entry.label}{hint}")
        suspects = find_label_errors(test_set.manifest.rows, compute_entry_features(test_set, entry))
        if not suspects:
            return replace(report, suspect_labels=[])
        file = labels_file or make_data_directory("pictures") / f"labels-{test_set.manifest.digest[:24]}.jpg"
        with write_output(file, overwrite=overwrite) as temporary_path:
            draw_label_errors(test_set, suspects, temporary_path)
        return replace(report, suspect_labels=suspects, labels_picture=file)


def _resolve_entry(model: ModelName | None) -> Entry:
    if model is None and not (
        model := next((spec.name for spec in get_plugin_manager().list_specs(ModelSpec) if spec.audits_labels), "")
    ):
        raise WastebenchError("No installed model is the default for --labels. Select one with --model.")
    entries, failures = resolve_entries([model], ["none"], {})
    if failures:
        raise WastebenchError(failures[0])
    if not callable(getattr(entries[0].model.cls, "embed", None)):
        raise WastebenchError(f"{entries[0].label} has no `embed` method to compute features. Select another --model.")
    return entries[0]
