"""Trains another entry within a run, such as a teacher, and adds its cost to that run's."""

from collections.abc import Callable, Sequence
from pathlib import Path
from uuid import uuid4

import numpy as np

from ..cache.feature_cache import DiskCache
from ..images.sequences import Images
from ..metrics.model_output import predict_probabilities
from ..plugin_api.protocols import Model

# Trains a model in a run directory. Its cache has that entry's keys, and its clock holds the training cost.
Trainer = Callable[[Path], tuple[Model, DiskCache]]


class NestedModel:
    """Implements `TrainedEntry`. Its time is added like a cached item's, so a resumed run counts it only once."""

    def __init__(self, train: Trainer, directory: Path, class_names: Sequence[str], outer_cache: DiskCache) -> None:
        self._class_names, self._outer_cache = class_names, outer_cache
        with outer_cache.clock.pause():
            self._model, self._cache = train(directory)
            outer_cache.clock.add_cached_costs(uuid4().hex, {"": self._cache.clock.get_total_cost()})
        # What the outer model caches from now on may derive from weights that --force retrained.
        outer_cache.generations = list(dict.fromkeys([*outer_cache.generations, *self._cache.generations]))

    @property
    def checkpoint(self) -> str | None:
        checkpoint = getattr(self._model, "checkpoint", None)
        return checkpoint if isinstance(checkpoint, str) else None

    def predict_proba(self, images: Images) -> np.ndarray:
        with self._outer_cache.clock.pause():
            initial_cost = self._cache.clock.get_total_cost()
            probabilities = predict_probabilities(self._model, images, self._class_names)
            cost = self._cache.clock.get_total_cost().add(initial_cost, -1)
            self._outer_cache.clock.add_cached_costs(uuid4().hex, {"": cost})
        return probabilities
