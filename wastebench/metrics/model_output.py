"""Calls a model's `predict_proba` or, if it returns only labels, its `predict`, and validates the output."""

from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from ..images.sequences import Images
from ..utils.errors import WastebenchError, format_truncated_list
from .predictions import validate_probabilities


def is_labels_only(model: object) -> bool:
    return not callable(getattr(model, "predict_proba", None)) and callable(getattr(model, "predict", None))


def is_remote(model: object) -> bool:
    """Whether `model` declares that it runs on another machine, so that the local size and hardware are not its own."""
    return getattr(model, "is_remote", False) is True


def get_predict_method(model: Any) -> Callable[[Images], Any]:
    if not callable(method := getattr(model, "predict" if is_labels_only(model) else "predict_proba", None)):
        raise WastebenchError("the model has no method predict_proba, nor predict for labels only.")
    return method


def predict_probabilities(model: object, images: Images, class_names: Sequence[str]) -> np.ndarray:
    """Return one row per image. The rows of a labels-only model are one-hot: don't store or show them."""
    output = get_predict_method(model)(images)
    if not is_labels_only(model):
        return validate_probabilities(output, len(images), len(class_names))
    labels = np.asarray(output, dtype=object)
    if labels.shape != (len(images),):
        raise WastebenchError(f"predict returned the shape {labels.shape}, not ({len(images)},): one label per image.")
    indices = {label: index for index, name in enumerate(class_names) for label in (index, name)}
    for label in labels:
        if not isinstance(label, str | Integral) or label not in indices:
            raise WastebenchError(
                f"predict returned {label!r:.80}, which is not one of run.class_names "
                f"({format_truncated_list(class_names, 8)}) or an index into them."
            )
    return np.eye(len(class_names))[[indices[label] for label in labels]]
