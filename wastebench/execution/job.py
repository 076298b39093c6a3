"""A planned run (`Job`), and the training of its model."""

import copy
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Literal

import numpy as np

from ..cache.cost import Cost
from ..cache.feature_cache import DiskCache
from ..datasets.dataset import Dataset
from ..datasets.few_shot import draw_shots
from ..datasets.image_index import link_image_index
from ..datasets.manifest import Row
from ..datasets.pool import EXTRA, UNLABELED, ImagePool
from ..datasets.store import ImageStore
from ..fingerprint.component import fingerprint_pixel_pipeline, fingerprint_version
from ..fingerprint.identity import Fingerprint, PoolFingerprint
from ..images.sequences import Images, Reader, TrainingImages
from ..metrics.model_output import get_predict_method
from ..plugin_api.class_descriptions import read_descriptions
from ..plugin_api.protocols import Model
from ..plugin_api.specs import CodeVersion, ModelSpec
from ..runs.entry import Entry
from ..runs.pools import link_pool
from ..runs.storage import format_result_label
from ..utils.errors import WastebenchError, format_truncated_list
from ..utils.files import hash_json
from ..utils.hardware import describe_hardware, gpus
from .run_context import RunContext


@dataclass(frozen=True)
class Job:
    entry: Entry
    dataset: Dataset
    seed: int
    split: Literal["test", "val"] = "test"
    tsne: bool = False
    shots: int | None = None
    forced_generation: str = ""  # the cache generation that the jobs of one --force command share
    pools: tuple[ImagePool, ...] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "pools", tuple(pool for pool in self.pools if reads_pool(self.entry.model, pool.kind)))
        _ = self.fingerprint  # computed eagerly, at planning time

    @cached_property
    def class_descriptions(self) -> dict[str, list[str]]:
        """The dataset's class descriptions if the model sets `reads_descriptions`. They are fingerprinted."""
        source = self.dataset.spec or self.dataset.parent_spec
        if not (self.entry.model.reads_descriptions and source and source.descriptions):
            return {}
        return read_descriptions(source.descriptions, self.dataset.manifest.class_names)

    def create_nested_jobs(self) -> dict[str, Job]:
        """Returns the jobs of `Run.train_entry`. They are not cached, since a fold's copy of a job has other data."""
        return {name: replace(self, entry=entry, tsne=False) for name, entry in self.entry.nested.items()}

    @cached_property
    def fingerprint(self) -> Fingerprint:
        model = self.entry.model_component.fingerprint
        if descriptions := self.class_descriptions:
            model = model.model_copy(
                update={"files": model.files | {"class descriptions": hash_json(descriptions)[:16]}}
            )
        if nested := {name: job.fingerprint for name, job in self.create_nested_jobs().items()}:
            model = model.model_copy(
                update={"nested": {name: (entry.model, entry.augmentation) for name, entry in nested.items()}}
            )
        pool_names: dict[str, list[str]] = {}
        for pool in self.pools:
            pool_names.setdefault(pool.kind, []).append(pool.dataset.name)
        return Fingerprint(
            model=model,
            augmentation=self.entry.augmentation_component.fingerprint,
            pixels=fingerprint_pixel_pipeline(),
            params=self.entry.params | {kind: ",".join(names) for kind, names in pool_names.items()},
            environment=dict(self.entry.environment),
            dataset=self.dataset.name,
            dataset_version=self.dataset.version,
            manifest_digest=self.dataset.manifest.digest,
            split=self.split,
            seed=self.seed,
            shots=self.shots,
            pools=tuple(
                PoolFingerprint(
                    kind=pool.kind, name=pool.dataset.name, version=pool.dataset.version, digest=pool.digest
                )
                for pool in self.pools
            ),
        )

    def __str__(self) -> str:
        return (
            f"{format_result_label(self.fingerprint.entry, self.shots, None)} on {self.dataset.name}, seed {self.seed}"
        )

    def get_drawn_dataset(self) -> Dataset:
        """Returns the dataset with only the training and validation images that the model may use."""
        return replace(self.dataset, manifest=draw_shots(self.dataset.manifest, self.shots, self.seed))

    def get_scored_dataset(self, split: str) -> Dataset:
        return replace(self.dataset, manifest=self.fingerprint.get_scored_manifest(self.dataset.manifest, split))

    def check(self) -> None:
        """Raises if the worker's code or library versions differ from those in the planned fingerprint."""
        differences = [name for component in self.entry.components for name in component.list_differences()]
        if fingerprint_pixel_pipeline() != self.fingerprint.pixels:
            differences.append("the pixel pipeline or its libraries")
        if differences:
            raise WastebenchError(
                f"the worker differs from the planning process in {format_truncated_list(differences)}. "
                "Restart Python. On a cluster, install the same versions on every node."
            )

    def is_current(self) -> bool:
        """Whether every fingerprinted file is unchanged since planning."""
        return not any(component.list_changed_files() for component in self.entry.components)

    def cache_key(self, key: list[object], code: CodeVersion | None) -> str:
        return self.fingerprint.cache_key(
            key, describe_hardware(gpus()), fingerprint_version("shared", code) if code else None
        )

    def create_cache(self, root: Path | None = None) -> DiskCache:
        return DiskCache(self, root, self.forced_generation)

    def get_training_images(self) -> TrainingImages:
        dataset = self.get_drawn_dataset()
        read, rows = _merge_sources([(dataset.store, dataset.get_split("train")), *self._select_pool_rows(EXTRA)])
        return TrainingImages(
            read,
            [row.image_key for row in rows],
            dataset.manifest.get_labels(rows),
            self.seed,
            self.entry.build_views(),
            self.fingerprint.augmentation.config_digest,
        )

    def get_unlabeled_images(self) -> Images:
        read, rows = _merge_sources(self._select_pool_rows(UNLABELED))
        return Images(read, [row.image_key for row in rows])

    def _select_pool_rows(self, kind: str) -> list[tuple[ImageStore, Sequence[Row]]]:
        return [
            (pool.dataset.store, pool.select_rows(self.dataset.manifest, self.get_drawn_dataset().manifest))
            for pool in self.pools
            if pool.kind == kind
        ]

    def link_image_indexes(self, run_directory: Path) -> None:
        """Keeps what `test` needs to find overlap with the run's training images."""
        link_image_index(self.dataset.store, run_directory)
        for index, pool in enumerate(self.pools):
            link_pool(pool.directory, run_directory, index)


def reads_pool(model: ModelSpec, kind: str) -> bool:
    return model.reads_unlabeled if kind == UNLABELED else model.needs_training


def _merge_sources(sources: Sequence[tuple[ImageStore, Sequence[Row]]]) -> tuple[Reader, list[Row]]:
    """Returns a reader of all `sources`, and their rows in hash order, so independent of source and class."""
    rows = sorted((row for _, source_rows in sources for row in source_rows), key=lambda row: row.image_key)
    if len(sources) == 1:
        return sources[0][0].read, rows
    return partial(_read_image, {row.sha256: store for store, source_rows in sources for row in source_rows}), rows


def _read_image(stores: Mapping[str, ImageStore], sha256: str) -> bytes:
    return stores[sha256].read(sha256)


def copy_with[T](original: T, **changes: object) -> T:
    """Like `dataclasses.replace`, but keeps cached properties, so that the planned fingerprint is not recomputed."""
    if unknown := changes.keys() - vars(original).keys():
        raise TypeError(f"{type(original).__name__} has no field {min(unknown)!r}")
    duplicate = copy.copy(original)
    vars(duplicate).update(changes)
    return duplicate


def require_methods(model: object, *names: str) -> None:
    if missing := [name for name in names if not callable(getattr(model, name, None))]:
        raise WastebenchError(f"the model has no method {missing[0]}.")


def train_model(
    job: Job, run_directory: Path, cache: DiskCache, before_fit: Callable[[], None] = lambda: None
) -> tuple[Model, Cost]:
    """Builds and fits the job's model. `before_fit` is called after loading, just before the timer starts."""
    for dataset in (job.dataset, *(pool.dataset for pool in job.pools)):
        dataset.store.open()
    random.seed(job.seed)
    np.random.seed(job.seed)
    model = job.entry.build(job.seed)
    require_methods(model, "fit", "save", "load")
    get_predict_method(model)
    if job.tsne:
        require_methods(model, "embed")
    if "train" in job.dataset.manifest.splits:
        val_rows = job.get_drawn_dataset().get_shuffled_rows("val") if "val" in job.dataset.manifest.splits else []
        images, val = job.get_training_images(), job.dataset.get_labelled_images(val_rows)
    else:
        images, val = TrainingImages(job.dataset.store.read, [], [], job.seed), job.dataset.get_labelled_images([])
    class_names, unlabeled = job.dataset.manifest.class_names, job.get_unlabeled_images()
    before_fit()
    trainers = {name: partial(_train_nested, nested, cache) for name, nested in job.create_nested_jobs().items()}
    run = RunContext(class_names, run_directory, cache, job.class_descriptions, job.shots, unlabeled, trainers)
    model.fit(images, val, run)
    cost = cache.clock.get_total_cost()
    cache.save_generations(run_directory)
    return model, cost


def _train_nested(job: Job, outer_cache: DiskCache, run_directory: Path) -> tuple[Model, DiskCache]:
    cache = copy_with(outer_cache, _scope=job, generations=[])
    return train_model(job, run_directory, cache)[0], cache
