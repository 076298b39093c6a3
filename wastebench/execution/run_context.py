"""The implementation of the `Run` protocol, which a model uses during training."""

import json
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..cache.cost import Clock, Cost
from ..cache.feature_cache import DiskCache
from ..images.sequences import Images
from ..plugin_api.protocols import TrainedEntry
from ..runs.record import append_epoch, read_epochs
from ..utils.console import print_notice
from ..utils.errors import WastebenchError
from ..utils.files import list_files, write_text
from .nested_training import NestedModel, Trainer

STARTED_FILE = "started.json"


class RunContext:
    """The `run` argument of `fit`. Creating it starts the timer, which includes the time of interrupted attempts."""

    def __init__(
        self,
        class_names: Sequence[str],
        run_directory: Path,
        cache: DiskCache,
        descriptions: Mapping[str, Sequence[str]] | None = None,
        shots: int | None = None,
        unlabeled: Images | None = None,
        trainers: Mapping[str, Trainer] | None = None,
    ) -> None:
        self.shots = shots
        self.unlabeled = unlabeled or Images(str.encode, [])  # an empty sequence never calls its reader
        self.class_names = tuple(class_names)
        self.class_descriptions = descriptions or {}
        self.cache = cache
        self.checkpoints = run_directory / "checkpoints"
        self.checkpoints.mkdir(parents=True, exist_ok=True)
        self._run_directory = run_directory
        self._trainers = trainers or {}
        self._epochs: list[dict[str, Any]] | None = None
        self._resumed_clocks: set[str] = set()
        # Count all earlier time, since the model may have no epoch left. `log_epoch` deducts repeated epochs.
        cache.interrupted_costs = _get_costs_by_clock(read_epochs(run_directory)) or {
            "": self._estimate_interrupted_cost()
        }
        cache.clock = Clock("", cache.interrupted_costs.get(""))
        write_text(run_directory / STARTED_FILE, json.dumps([time.time(), cache.clock.resumed_cost]))

    def _estimate_interrupted_cost(self) -> Cost:
        """Returns the time up to the last checkpoint, for a model that logs no epochs."""
        checkpoint_times = [file.stat().st_mtime for file in list_files(self.checkpoints)]
        if not checkpoint_times or not (self._run_directory / STARTED_FILE).exists():
            return Cost()
        start_time, carried_cost = json.loads((self._run_directory / STARTED_FILE).read_bytes())
        return Cost(*carried_cost).add(Cost(max(0, max(checkpoint_times) - start_time)))

    @property
    def epochs(self) -> list[tuple[int, dict[str, float]]]:
        return [(record["epoch"], record["metrics"]) for record in read_epochs(self._run_directory)]

    def log_epoch(self, epoch: int, **metrics: float) -> None:
        clock = self.cache.clock
        is_first_of_attempt = self._epochs is None
        if self._epochs is None:
            self._epochs = [record for record in read_epochs(self._run_directory) if record["epoch"] < epoch]
        if clock.name not in self._resumed_clocks:
            self._resumed_clocks.add(clock.name)
            clock.resumed_cost = _get_costs_by_clock(self._epochs).get(clock.name, Cost())
        values = {name: float(value) for name, value in metrics.items()}
        self._epochs.append(
            {"epoch": int(epoch), "clock": clock.name, "cost": clock.get_elapsed_cost(), "metrics": values}
        )
        append_epoch(self._run_directory, self._epochs[-1], is_first_of_attempt)

    def note(self, message: str) -> None:
        print_notice(message)

    def train_entry(self, parameter_name: str) -> TrainedEntry:
        if parameter_name not in self._trainers:
            raise WastebenchError(f"run.train_entry: the model has no EntryLabel parameter {parameter_name!r}.")
        return NestedModel(
            self._trainers[parameter_name], self.checkpoints / parameter_name, self.class_names, self.cache
        )


def _get_costs_by_clock(epochs: Sequence[dict[str, Any]]) -> dict[str, Cost]:
    """Returns the cost at each clock's last epoch. A clock belongs to the run or to a cached directory."""
    return {record["clock"]: Cost(*record["cost"]) for record in epochs}
