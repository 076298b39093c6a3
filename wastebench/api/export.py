"""`export`: writes a saved model as a directory that runs without wastebench."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Unpack, cast

from ..datasets.options import DatasetKeywords, DatasetOptions
from ..exports.destination import RESETTABLE_OPTIONS
from ..exports.record import ExportRecord, check_format
from ..exports.writing import ExportOptions, export_run
from ..inference.abstention import check_accuracy
from ..plugin_api.protocols import ExportFormat
from ..selection.query import RunQuery, select_run_with_model, to_run_reference
from ..utils.errors import WastebenchError


def export(
    run: Any,
    format: str | None = None,
    out: str | Path | None = None,
    *,
    accuracy: float | None = None,
    reset: str | Sequence[str] = (),
    overwrite: bool = False,
    trust: bool = False,
    dataset: str | Path | None = None,
    **dataset_options: Unpack[DatasetKeywords],
) -> ExportRecord:
    """Export the saved model of `run`, and check it against the run's predictions.

    `run` is a `Result`, a run's id or directory, an entry (its newest run), or a model (its best entry on validation).

    `out` defaults to a directory named after the run. If it holds an export, that export's format, accuracy and class
    order are kept, unless they are given or named in `reset`. Otherwise `format` defaults to "onnx".
    """
    check_format(format)
    check_accuracy(accuracy)
    reset = [reset] if isinstance(reset, str) else reset
    if unknown := [name for name in reset if name not in RESETTABLE_OPTIONS]:
        raise WastebenchError(f"--reset is {' or '.join(RESETTABLE_OPTIONS)}, not {unknown[0]!r}.")
    parsed_options = DatasetOptions(**dataset_options)
    reference = run.run_id if isinstance(run, ExportRecord) else to_run_reference(run)
    stored_run = select_run_with_model(
        RunQuery(reference, datasets=[dataset] if dataset else [], options=parsed_options)
    )
    directory = Path(out or f"export-{stored_run.short_id}-{format or 'onnx'}").expanduser()
    options = ExportOptions(cast(ExportFormat | None, format), accuracy)
    return export_run(stored_run, directory, options, overwrite=overwrite, reset=reset, trust=trust)
