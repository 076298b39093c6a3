"""`predict`: predicts the classes of new images with a saved model."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple, Unpack

import numpy as np

from ..datasets.options import DatasetKeywords, DatasetOptions
from ..execution.worker import Worker
from ..exports.runtime import StoredExport
from ..inference.abstention import UNSURE, AbstentionRule, check_accuracy
from ..inference.calibration_data import load_calibration_data
from ..inference.image_inputs import ImageInput, stream_image_inputs
from ..inference.model_loading import SavedModel
from ..inference.prediction import predict_files
from ..plugin_api.plugin_manager import get_plugin_manager
from ..selection.query import NoRunsError, RunQuery, select_run_with_model, to_run_reference
from ..utils.console import print_notice
from ..utils.errors import WastebenchError

PREDICTION_BATCH_SIZE = 64


class UnreadableFilesError(WastebenchError):
    """Raised after all readable images are predicted. When `predict` raises it, `results` holds their predictions."""

    def __init__(self, unreadable: dict[str, str]) -> None:
        super().__init__("\n".join(f"Can't read {file}: {cause}." for file, cause in unreadable.items()))
        self.unreadable = unreadable
        self.results: list[dict[str, Any]] = []


def predict(run: Any, images: Any, **options: Any) -> list[dict[str, Any]]:
    """Return the results of `stream_predictions` as a list. `options` are its keyword arguments."""
    results: list[dict[str, Any]] = []
    try:
        for result in stream_predictions(run, images, **options):
            results.append(result)
    except UnreadableFilesError as error:
        error.results = results
        raise
    return results


def stream_predictions(
    run: Any,
    images: Any,
    *,
    accuracy: float | None = None,
    classes: str | Sequence[str] | None = None,
    params: Mapping[str, Any] | None = None,
    least_certain_first: bool = False,
    trust: bool = False,
    dataset: str | Path | None = None,
    **dataset_options: Unpack[DatasetKeywords],
) -> Iterator[dict[str, Any]]:
    """Yield a prediction for each of `images`: files, directories, PIL images, arrays, `Images` or an image column.

    `run` is an export or its path, or selects a run as in `export`. With `accuracy`, the model abstains at thresholds
    that reach this selective accuracy with 90% confidence. `trust` allows unpickling a run from elsewhere.
    With `classes`, `run` names a zero-shot model. `least_certain_first` yields nothing before the last image.
    """
    check_accuracy(accuracy)
    run, inputs = to_run_reference(run), stream_image_inputs(images)
    query = RunQuery(run, None, params, [dataset] if dataset else [], DatasetOptions(**dataset_options))
    unreadable: dict[str, str] = {}
    with Worker() as worker, _open_predictor(query, classes, accuracy, trust, worker) as predictor:
        if predictor.rule:
            print_notice(str(predictor.rule))
        results = _predict_batches(predictor, inputs, worker, unreadable)
        yield from sorted(results, key=_get_certainty) if least_certain_first else results
    if unreadable:
        raise UnreadableFilesError(unreadable)


class _Predictor(NamedTuple):
    saved_model: SavedModel
    run_id: str | None = None
    rule: AbstentionRule | None = None
    references: np.ndarray | None = None
    is_export: bool = False


@contextmanager
def _open_predictor(
    query: RunQuery, classes: str | Sequence[str] | None, accuracy: float | None, trust: bool, worker: Worker
) -> Iterator[_Predictor]:
    export = StoredExport.find(query.text)
    selects_runs = bool(query.datasets) or query.options != DatasetOptions()
    if classes is not None:
        from ..inference.zero_shot import build_zero_shot_model, parse_class_names

        if export or selects_runs or accuracy is not None:
            raise WastebenchError(
                "--classes builds a zero-shot model, which has no run, export or validation images. "
                "Name a model such as siglip2-zeroshot, and omit --accuracy, --dataset and its options."
            )
        with build_zero_shot_model(query.text, query.params or {}, parse_class_names(classes), worker) as saved_model:
            yield _Predictor(saved_model)
    elif export:
        if selects_runs or query.params:
            raise WastebenchError(
                f"{query.text} is an export, so there is no run to select. Omit --dataset and its options, and --param."
            )
        print_notice(f"Using {export}")
        yield _Predictor(export.saved_model, export.record.run_id, export.get_rule(accuracy), is_export=True)
    else:
        yield _load_run(query, accuracy, trust, worker)


def _load_run(query: RunQuery, accuracy: float | None, trust: bool, worker: Worker) -> _Predictor:
    try:
        run = select_run_with_model(query)
    except NoRunsError as error:
        if (spec := get_plugin_manager().find_loader_spec(query.name.model)) and not spec.needs_training:
            raise NoRunsError(f"{error} Or name its classes, as in --classes glass,metal.") from None
        raise
    saved_model = SavedModel.from_run(run, trust)
    if accuracy is None:
        return _Predictor(saved_model, run.id)
    calibration_data = load_calibration_data(run, saved_model, worker)
    return _Predictor(saved_model, run.id, calibration_data.fit_rule(accuracy), calibration_data.references)


def _predict_batches(
    predictor: _Predictor, inputs: Iterator[ImageInput], worker: Worker, unreadable: dict[str, str]
) -> Iterator[dict[str, Any]]:
    """Yield the result of each readable input, and add the others to `unreadable`."""
    saved_model, run_id, rule, references, is_export = predictor
    for batch in batched(inputs, PREDICTION_BATCH_SIZE, strict=False):
        predictions = saved_model.call(worker, predict_files, list(batch), references, is_export)
        for name, cause in predictions.unreadable.items():
            unreadable[name if isinstance(name, str) else f"image {name}"] = cause
        reasons = rule.list_reasons(predictions.probabilities.max(axis=1), predictions.distances) if rule else None
        for index, (name, row) in enumerate(zip(predictions.files, predictions.probabilities, strict=True)):
            reason = reasons[index] if reasons else None
            probabilities = dict(zip(saved_model.class_names, row.tolist(), strict=True))
            yield {
                "image": name,
                "prediction": UNSURE if reason else saved_model.class_names[row.argmax()],
                "unsure": reason is not None,
                "reason": reason,
                "probabilities": None if predictions.labels_only else probabilities,
                "run_id": run_id,
            }


def _get_certainty(result: dict[str, Any]) -> tuple[bool, float]:
    """Sort abstentions first, and then by the maximum class probability."""
    if result["probabilities"] is None:
        raise WastebenchError("--least-certain-first needs probabilities, and this model returns only labels. Omit it.")
    return not result["unsure"], max(result["probabilities"].values())
