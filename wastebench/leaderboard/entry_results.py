"""An entry's results on one test set, over seeds. Rankings, comparisons and reports all work on these."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from ..datasets.manifest import Manifest
from ..datasets.reference import DatasetReference
from ..metrics.bootstrap import mean_if_complete
from ..metrics.predictions import Predictions, read_predictions
from ..metrics.scoring import Scores, compute_scores
from ..runs.record import RunRecord
from ..runs.storage import StoredRun, format_result_label, get_predictions_file
from ..selection.entry_name import SUBMITTED_SUFFIX
from ..utils.console import print_notice
from ..utils.errors import format_truncated_list
from .corrupted_predictions import (
    CLEAN,
    CORRUPTION_NAMES,
    CorruptedPredictions,
    read_corrupted_predictions,
    stack_sample,
)
from .measurements import Export
from .submission import Costs


@dataclass(frozen=True, kw_only=True)
class EntryResults:
    """Comes from local `runs`, or from the submission in `submission_directory`."""

    name: str  # the id of the first seed's run, or the name of the submission's directory
    label: str
    model: str
    augment: str
    family: str
    dataset: str
    version: str
    manifest: Manifest
    test_set: str
    predicted_classes: list[np.ndarray]  # one array of class indices per seed
    seeds: list[int]
    shots: int | None = None
    costs: Sequence[Costs | RunRecord]
    self_reported: bool
    command: str = ""
    warnings: Sequence[str] = ()
    runs: Sequence[StoredRun] = ()
    submission_directory: Path | None = None
    is_reproduced: bool = False  # a maintainer's rerun verified the submission
    plugins: Sequence[str] = ()
    submitted_corruptions: CorruptedPredictions | None = None
    unstacked: EntryResults | None = None  # set by `stack_corruptions`
    # The maintainers' measurements of a verified submission.
    latency_seconds: float | None = None
    latency_hardware: str = ""
    export: Export | None = None

    @classmethod
    def from_runs(cls, runs: Sequence[StoredRun], manifest: Manifest, test_set: str) -> EntryResults:
        """`runs` must differ only in their seeds."""
        record, fingerprint = runs[0].record, runs[0].fingerprint
        files = [get_predictions_file(run.directory, test_set) for run in runs]
        return cls(
            name=runs[0].id,
            label=runs[0].label,
            model=fingerprint.model.name,
            augment=fingerprint.augmentation.name,
            family=record.family or fingerprint.model.name,
            dataset=fingerprint.dataset,
            version=fingerprint.dataset_version,
            manifest=manifest,
            test_set=test_set,
            predicted_classes=[read_predictions(file, manifest, split=test_set)[test_set].classes for file in files],
            seeds=[run.fingerprint.seed for run in runs],
            shots=fingerprint.shots,
            costs=[run.record for run in runs],
            self_reported=record.self_reported,
            runs=runs,
        )

    @property
    def is_local(self) -> bool:
        return bool(self.runs)

    @property
    def is_trusted(self) -> bool:
        return self.is_local or self.is_reproduced

    @property
    def label_without_shots(self) -> str:
        return self.label.removesuffix(format_result_label("", self.shots, None))

    @property
    def qualified_label(self) -> str:
        """Distinguishes a submission from local runs of the same entry."""
        return self.label if self.is_local else self.label + SUBMITTED_SUFFIX

    @property
    def dataset_label(self) -> str:
        return str(DatasetReference(self.dataset, version=self.version))

    @property
    def test_set_key(self) -> tuple[object, ...]:
        """Equal for results on the same images with the same labels."""
        return self.manifest.digest, self.manifest.class_names, self.test_set

    @cached_property
    def scores(self) -> list[Scores]:
        labels, class_names = self.manifest.split_labels[self.test_set], self.manifest.class_names
        return [compute_scores(labels, Predictions(classes), class_names) for classes in self.predicted_classes]

    @cached_property
    def f1_macro(self) -> float:
        return self.compute_mean("f1_macro")

    @property
    def seed_count(self) -> int:
        return len(self.predicted_classes)

    @property
    def shared_cores(self) -> bool:
        return any(costs.shared_cores for costs in self.costs)

    @property
    def hardware(self) -> str:
        return "; ".join(sorted({costs.hardware for costs in self.costs}))

    @property
    def deployed_size_bytes(self) -> float | None:
        """The size of the saved model or of its export, whichever is smaller."""
        sizes = self.compute_mean_cost("model_size_bytes"), self.export.size_bytes if self.export else None
        return min((size for size in sizes if size is not None), default=None)

    @cached_property
    def corrupted_predictions(self) -> CorruptedPredictions | None:
        return self.submitted_corruptions or read_corrupted_predictions(self.runs, self.test_set)

    @cached_property
    def corrupted(self) -> dict[str, EntryResults]:
        """The results on the corruptions' sample: `CLEAN`, then each corruption. It is empty if there are none."""
        if self.unstacked:
            return self.unstacked.corrupted
        if not (predictions := self.corrupted_predictions):
            return {}
        entry = self.select_seeds(predictions.classes)
        indices = {row.id: index for index, row in enumerate(self.manifest.splits[self.test_set])}
        sample_indices = [indices[row.id] for row in predictions.sample.rows]
        classes_by_name = {CLEAN: [classes[sample_indices] for classes in entry.predicted_classes]} | {
            name: [predictions.classes[seed][index] for seed in entry.seeds]
            for index, name in enumerate(CORRUPTION_NAMES)
        }
        return {
            name: replace(entry, manifest=predictions.sample, test_set="test", predicted_classes=classes)
            for name, classes in classes_by_name.items()
        }

    def stack_corruptions(self) -> EntryResults:
        """Returns results whose scores are the means over the corruptions, which this entry must have."""
        clean = self.corrupted[CLEAN]
        offsets = len(clean.manifest.class_names) * np.arange(len(CORRUPTION_NAMES))[:, None]
        by_seed = np.stack([self.corrupted[name].predicted_classes for name in CORRUPTION_NAMES], axis=1)
        stacked_classes = [(classes + offsets).ravel() for classes in by_seed]
        return replace(clean, manifest=stack_sample(clean.manifest), predicted_classes=stacked_classes, unstacked=self)

    def select_seeds(self, seeds: Collection[int]) -> EntryResults:
        indices = [index for index, seed in enumerate(self.seeds) if seed in seeds]
        runs = [run for run in self.runs if run.fingerprint.seed in seeds]
        return replace(
            self,
            seeds=[self.seeds[index] for index in indices],
            predicted_classes=[self.predicted_classes[index] for index in indices],
            runs=runs,
            costs=[run.record for run in runs] or self.costs,
        )

    def get_hardware(self, cost_field: str) -> str:
        """Returns the hardware on which the time `cost_field` was measured."""
        return self.latency_hardware if cost_field == "latency_seconds" and not self.is_local else self.hardware

    def get_metric_values(self, metric: str) -> list[float]:
        return [scores.metrics[metric] for scores in self.scores]

    def compute_mean(self, metric: str) -> float:
        # Rounded, so that floating-point error can't reorder tied entries on another machine.
        return round(float(np.mean(self.get_metric_values(metric))), 10)

    def compute_class_f1(self, class_name: str) -> float:
        return float(np.mean([scores.per_class[class_name]["f1"] for scores in self.scores]))

    def compute_mean_cost(self, field_name: str) -> float | None:
        """Returns the mean of a numeric field of `Costs`, or None if any run lacks it.

        A submission's latency is only ever the maintainers' measurement, since submitters' processors differ.
        """
        if field_name == "latency_seconds" and not self.is_local:
            return self.latency_seconds
        return mean_if_complete(getattr(costs, field_name) for costs in self.costs)


def find_common_rows(first: EntryResults, second: EntryResults) -> list[tuple[int, int]]:
    """Returns the index in each test set of every image that both have under the same label.

    A test set is disjoint from its own run's training data, so neither run trained on these.
    """
    first_indices, second_indices = (
        {(row.image_key, row.label): index for index, row in enumerate(results.manifest.splits[results.test_set])}
        for results in (first, second)
    )
    return [(index, second_indices[key]) for key, index in first_indices.items() if key in second_indices]


def align_test_sets(first: EntryResults, second: EntryResults) -> tuple[EntryResults, EntryResults]:
    """Returns both results on their common images. Images in one group in either test set stay in one group."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    if first.test_set_key == second.test_set_key:
        return first, second
    indices = np.array(find_common_rows(first, second)).T
    first_rows, second_rows = (results.manifest.splits[results.test_set] for results in (first, second))
    rows, count = [first_rows[index] for index in indices[0]], indices.shape[1]
    first_groups = np.unique([row.group for row in rows], return_inverse=True)[1]
    second_groups = np.unique([second_rows[index].group for index in indices[1]], return_inverse=True)[1]
    links = coo_array((np.ones(count), (first_groups, count + second_groups)), shape=(2 * count, 2 * count))
    groups = connected_components(links, directed=False)[1][first_groups]
    common = Manifest(
        tuple(row._replace(split=first.test_set, group=str(group)) for row, group in zip(rows, groups, strict=True)),
        tuple(sorted({*first.manifest.class_names, *second.manifest.class_names})),
    )
    print_notice(
        f"Comparing on the {count:,} images that both were tested on under the same labels, "
        f"of {len(first_rows):,} in {first.dataset_label} ({first.test_set}) "
        f"and {len(second_rows):,} in {second.dataset_label} ({second.test_set})."
    )

    def restrict_results(results: EntryResults, row_indices: np.ndarray) -> EntryResults:
        class_indices = np.array([common.class_names.index(name) for name in results.manifest.class_names])
        predicted_classes = [class_indices[classes[row_indices]] for classes in results.predicted_classes]
        return replace(results, manifest=common, test_set=first.test_set, predicted_classes=predicted_classes)

    return restrict_results(first, indices[0]), restrict_results(second, indices[1])


def align_draws(first: EntryResults, second: EntryResults) -> tuple[EntryResults, EntryResults]:
    """Restricts two few-shot results to their common seeds, which drew the same images, if they have any."""
    seeds = set(first.seeds) & set(second.seeds)
    if not (first.shots and second.shots and seeds) or first.seeds == second.seeds:
        return first, second
    print_notice(f"Pairing the draws of {first.label} and {second.label}: seed {format_truncated_list(sorted(seeds))}.")
    return first.select_seeds(seeds), second.select_seeds(seeds)
