"""Trains and saves one model on one train/validation split, and records its predictions and measurements."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Self

import numpy as np

from ..cache.cost import Clock, Cost
from ..cache.feature_cache import DiskCache
from ..datasets.dataset import Dataset
from ..datasets.manifest import Manifest
from ..images.sequences import Images
from ..metrics.model_output import get_predict_method, is_labels_only, is_remote, predict_probabilities
from ..plugin_api.protocols import Model
from ..plugin_api.specs import ModelSpec
from ..runs.record import ARTIFACTS, read_epochs
from ..runs.storage import MODEL_DIRECTORY
from ..utils.files import get_total_size, remove_path, replacing, write_text
from . import figures
from .job import Job, copy_with, require_methods, train_model
from .secret_masking import mask_secrets

MIN_LATENCY_IMAGES, MAX_LATENCY_IMAGES = 3, 9
MIN_LATENCY_TOTAL_SECONDS = 0.2
TSNE_FILE = f"{ARTIFACTS}/tsne.png"
DRAW_FILE = f"{ARTIFACTS}/shots.csv"
MAX_TSNE_IMAGES = 2000
STALL_TOLERANCE = 0.03  # relative to the loss of predicting the class prior

ModelLoader = Callable[[ModelSpec, Path], Model]


def measure_latency(model: Model, images: Images, cache: DiskCache) -> float:
    """Returns the median uncached seconds of a prediction on a single image, after a warm-up call."""
    cache.measures_latency = True
    predict = get_predict_method(model)
    predict(images.take([0]))  # a framework may recompile for batch size 1
    latencies: list[float] = []
    while len(latencies) < MIN_LATENCY_IMAGES or (
        len(latencies) < MAX_LATENCY_IMAGES and sum(latencies) < MIN_LATENCY_TOTAL_SECONDS
    ):
        image = images.take([len(latencies) % len(images)])
        cache.clock = Clock()
        predict(image)
        latencies.append(cache.clock.get_total_cost().seconds)
    cache.measures_latency = False
    return median(latencies)


@dataclass(frozen=True)
class Trial:
    probabilities: dict[str, np.ndarray]  # for each held-out split, sorted by image id
    cost: Cost
    model_size_bytes: int
    images_per_second: dict[str, float]
    latency_seconds: float
    parameter_count: int | None
    checkpoint: str | None
    warnings: list[str]
    labels_only: bool = False
    is_remote: bool = False

    def write(self, file: Path) -> None:
        """Writes an .npz file without pickled objects, so that reading it depends on no class's module."""
        fields = json.dumps(vars(self) | {"probabilities": list(self.probabilities)})
        with replacing(file) as partial, partial.open("wb") as stream:
            np.savez(stream, *self.probabilities.values(), fields=fields)

    @classmethod
    def read(cls, file: Path) -> Self:
        with np.load(file) as arrays:
            fields = json.loads(arrays["fields"].item())
            probabilities = {split: arrays[f"arr_{index}"] for index, split in enumerate(fields["probabilities"])}
        return cls(**fields | {"probabilities": probabilities, "cost": Cost(*fields["cost"])})


def train_and_predict(job: Job, run_directory: Path, before_fit: Callable[[], None]) -> Trial:
    dataset, cache = job.get_drawn_dataset(), job.create_cache()
    model, cost = train_model(job, run_directory, cache, before_fit)
    model_directory = run_directory / MODEL_DIRECTORY
    remove_path(model_directory)
    model_directory.mkdir()
    try:
        model.save(model_directory)  # before the model sees a test image
    finally:
        mask_secrets(model_directory, job.entry.model_component)
    if job.shots:
        rows = (*dataset.get_split("train"), *dataset.manifest.splits.get("val", ()))
        write_text(run_directory / DRAW_FILE, Manifest(rows).text)
    probabilities, throughputs = {}, {}
    held_out_splits = ["val"] if "val" in dataset.manifest.splits else []
    if job.split == "test":
        held_out_splits += dataset.manifest.test_sets
    for split in held_out_splits:
        cache.clock = Clock()
        probabilities[split] = predict_split(model, job.get_scored_dataset(split), split)
        throughputs[split] = len(probabilities[split]) / cache.clock.get_total_cost().seconds
    if job.tsne:
        draw_tsne(job, run_directory, model)
    count_parameters = getattr(model, "parameter_count", None)
    parameter_count = count_parameters() if callable(count_parameters) else None
    checkpoint = getattr(model, "checkpoint", None)
    # A draw's validation images differ by seed, so their cached latencies could not be shared.
    latency_splits = [split for split in held_out_splits if not (job.shots and split == "val")] or held_out_splits
    latency_rows = job.dataset.get_shuffled_rows(next(iter(latency_splits), "train"))
    latency_images = dataset.get_images(latency_rows[:MAX_LATENCY_IMAGES])
    losses = [epoch["metrics"]["loss"] for epoch in read_epochs(run_directory) if "loss" in epoch["metrics"]]
    training_labels = job.get_training_images().labels if losses and "train" in dataset.manifest.splits else np.empty(0)
    return Trial(
        probabilities=probabilities,
        cost=cost,
        model_size_bytes=get_total_size(model_directory),
        images_per_second=throughputs,
        latency_seconds=measure_latency(model, latency_images, cache),
        parameter_count=None if parameter_count is None else int(parameter_count),
        checkpoint=checkpoint if isinstance(checkpoint, str) else None,
        warnings=list_convergence_warnings(losses, training_labels),
        labels_only=is_labels_only(model),
        is_remote=is_remote(model),
    )


def list_convergence_warnings(losses: Sequence[float], labels: np.ndarray) -> list[str]:
    """Returns a warning if the last of `losses` is close to the entropy of the training `labels`."""
    if not losses or not len(labels):
        return []
    class_prior = np.unique(labels, return_counts=True)[1] / len(labels)
    prior_loss = -class_prior @ np.log(class_prior)
    if abs(losses[-1] - prior_loss) >= STALL_TOLERANCE * prior_loss:
        return []
    return [
        f"The training loss ended at {losses[-1]:.2f}, and predicting the class prior gives {prior_loss:.2f}: "
        "training did not converge. Try more epochs or a lower learning rate."
    ]


def predict_split(model: Model, dataset: Dataset, split: str) -> np.ndarray:
    """Predicts `split` in shuffled order, and returns the probabilities sorted by image id."""
    rows = dataset.get_shuffled_rows(split)
    probabilities = predict_probabilities(model, dataset.get_images(rows), dataset.manifest.class_names)
    return probabilities[sorted(range(len(rows)), key=lambda index: rows[index].id)]


def draw_saved_model_tsne(job: Job, run_directory: Path, load_model: ModelLoader) -> None:
    draw_tsne(job, run_directory, load_model(job.entry.model, run_directory / MODEL_DIRECTORY))


def draw_tsne(job: Job, run_directory: Path, model: Model) -> None:
    """Plots the t-SNE of the model's embeddings of the training images."""
    require_methods(model, "embed")
    first_fold = job.dataset.get_fold(0) if job.dataset.manifest.fold_count else job.dataset
    dataset = copy_with(job, dataset=first_fold).get_drawn_dataset()
    rows, manifest = dataset.get_shuffled_rows("train")[:MAX_TSNE_IMAGES], dataset.manifest
    features = np.asarray(model.embed(dataset.get_images(rows)))  # type: ignore[attr-defined]
    title = f"{job}: t-SNE of training images"
    (run_directory / ARTIFACTS).mkdir(exist_ok=True)
    figures.plot_tsne(
        features, np.array(manifest.get_labels(rows)), manifest.class_names, title, run_directory / TSNE_FILE
    )
