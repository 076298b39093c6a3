"""The directory that `export --out` names. `utils.outputs` decides which of its files may be replaced."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from ..inference.abstention import CALIBRATION_FILE
from ..plugin_api.protocols import WEIGHTS_SUFFIX
from ..utils.console import print_notice
from ..utils.errors import WastebenchError, format_truncated_list
from ..utils.outputs import check_output, create_staging_directory, write_outputs
from .client_code import CLIENT_FILES
from .record import (
    DIGESTS_FILE,
    INT8_FILES,
    LABELS_FILE,
    MODEL_FILES,
    README_FILE,
    RECORD_FILE,
    ExportRecord,
    get_calibration_file_name,
)

RESETTABLE_OPTIONS = ("accuracy", "class-order")
METADATA_FILES = {RECORD_FILE, README_FILE, LABELS_FILE, CALIBRATION_FILE, DIGESTS_FILE}
RUNTIME_FILES = {
    "onnx": {name + suffix for name in (MODEL_FILES["onnx"], INT8_FILES["onnx"]) for suffix in ("", WEIGHTS_SUFFIX)},
    "litert": {MODEL_FILES["litert"], INT8_FILES["litert"]},
}


def read_previous_export(out: Path, overwrite: bool) -> ExportRecord | None:
    if not (out / RECORD_FILE).is_file():
        return None
    try:
        return ExportRecord.read(out)
    except WastebenchError:
        check_output(out / RECORD_FILE, overwrite=overwrite)
        if not overwrite:
            raise
        print_notice(f"Can't read {out / RECORD_FILE}, so no options are kept from it.")
        return None


def check_destination(out: Path, runtime: str, overwrite: bool) -> None:
    """Raise unless an export for `runtime` may be written to `out`."""
    _check_paths(out, runtime, read_previous_export(out, overwrite), overwrite)


def _check_paths(out: Path, runtime: str, previous: ExportRecord | None, overwrite: bool) -> None:
    if out.exists() and not out.is_dir():
        raise WastebenchError(f"--out {out} is a file. Pass a directory.")
    for name in sorted(_get_file_names(runtime) | _get_file_names(previous.runtime if previous else runtime)):
        check_output(out / name, overwrite=overwrite)


@contextmanager
def stage_export(out: Path, runtime: str, previous: ExportRecord | None, overwrite: bool) -> Iterator[Path]:
    """Yield a directory whose files replace those of `previous` in `out`, only if the block succeeds."""
    _check_paths(out, runtime, previous, overwrite)
    previous_names = _get_file_names(previous.runtime) if previous else set()
    ancestor = next(path for path in (out.absolute(), *out.absolute().parents) if path.exists())
    with create_staging_directory(ancestor) as staging:
        yield staging
        names = sorted(file.name for file in staging.iterdir())
        # A model file that outlived its export would be read with another model's labels.txt.
        stale_paths = [out / name for name in sorted(previous_names.difference(names))]
        with write_outputs([*(out / name for name in names), *stale_paths], overwrite=overwrite) as temporary_paths:
            for name, temporary_path in zip(names, temporary_paths, strict=False):
                shutil.move(staging / name, temporary_path)
        for path in stale_paths:
            path.unlink(missing_ok=True)


def _get_file_names(runtime: str) -> set[str]:
    model_files = RUNTIME_FILES[runtime]
    return {*METADATA_FILES, *CLIENT_FILES[runtime], *model_files, *map(get_calibration_file_name, model_files)}


def preserve_class_indices(class_names: Sequence[str], previous_names: Sequence[str]) -> list[str]:
    """Order `class_names` so that each keeps its index in `previous_names` if possible. The rest fill the gaps."""
    retained = set(class_names).intersection(previous_names[: len(class_names)])
    by_index = {index: name for index, name in enumerate(previous_names) if name in retained}
    remaining = (name for name in class_names if name not in retained)
    return [by_index[index] if index in by_index else next(remaining) for index in range(len(class_names))]


def list_changes(previous: ExportRecord, current: ExportRecord) -> list[str]:
    before, after = _describe_export(previous), _describe_export(current)
    changes = [f"{name}: {before[name]} -> {after[name]}" for name in before if before[name] != after[name]]
    old, new = ({name: index for index, name in enumerate(record.class_names)} for record in (previous, current))
    class_changes = {
        "added": [f"{name} (index {new[name]})" for name in new if name not in old],
        "removed": [f"{name} (index {old[name]})" for name in old if name not in new],
        "moved": [
            f"{name} (index {old[name]} -> {new[name]})" for name in new if old.get(name, new[name]) != new[name]
        ],
    }
    return changes + [
        f"classes {verb}: {format_truncated_list(names, 20)}" for verb, names in class_changes.items() if names
    ]


def _describe_export(record: ExportRecord) -> dict[str, str]:
    rule = record.rule
    inputs = [f"{model_input.size} {model_input.resizing}" for model_input in record.inputs]
    return {
        "run": f"{record.run_id} ({record.entry} on {record.dataset})",
        "format": record.runtime,
        "files": ", ".join(f"{file.name} ({file.precision})" for file in record.files),
        "selected file": record.selected or MODEL_FILES[record.runtime],
        "inputs": ", ".join(inputs) if record.runtime == "litert" else "an image of any size",
        "outputs": "probabilities, distance" if record.references_bytes else "probabilities",
        "--accuracy": f"{rule.accuracy:g}" if rule else "none",
        "confidence threshold": f"{rule.min_confidence:.6g}" if rule else "none",
        "distance threshold": f"{rule.max_distance:.6g}" if rule and rule.max_distance is not None else "none",
    }
