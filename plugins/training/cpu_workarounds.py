"""Pads batches of size 1: without AVX-512, oneDNN convolves them with reference code that is 100 times slower."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

NEEDS_PADDING = "X86_V4" in np.show_config("dicts")["SIMD Extensions"].get("not found", ())
PADDED_SAMPLE_WEIGHTS = np.array([2, 0], np.float32)  # keeps the loss and gradient unchanged, also with dropout


def pad_prediction(predict: Callable[[np.ndarray], np.ndarray]) -> Callable[[np.ndarray], np.ndarray]:
    return lambda batch: predict(batch.repeat(2, axis=0))[:1] if _is_slow(batch) else predict(batch)


def pad_step(step: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps `step`, a network's `train_on_batch` or `test_on_batch`."""

    def run_step(batch: np.ndarray, labels: np.ndarray) -> Any:
        if _is_slow(batch):
            return step(batch.repeat(2, axis=0), labels.repeat(2, axis=0), PADDED_SAMPLE_WEIGHTS)
        return step(batch, labels)

    return run_step


def _is_slow(batch: np.ndarray) -> bool:
    return NEEDS_PADDING and batch.ndim == 4 and len(batch) == 1


def list_leaf_layers(layer: Any) -> list[Any]:
    children = getattr(layer, "layers", None)
    if not (isinstance(children, Sequence) and children):
        return [layer]
    return [leaf for child in children for leaf in list_leaf_layers(child)]
