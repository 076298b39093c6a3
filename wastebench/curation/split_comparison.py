"""python -m wastebench.curation.split_comparison NAME: scores two models on a dataset's split and on leaky splits.

One model is a linear probe on MobileNetV2. The other gets only the corners of each image, which show the background.
"""

import sys
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from sklearn.ensemble import RandomForestClassifier
from tabulate import tabulate

from ..datasets.dataset import Dataset
from ..datasets.fetching import ensure_fetched
from ..datasets.manifest import Manifest, Row
from ..execution.job import Job, train_model
from ..ingest.resolver import resolve_dataset
from ..metrics.bootstrap import Bootstrap, compute_interval
from ..metrics.predictions import Predictions
from ..metrics.scoring import compute_scores
from ..runs.entry import make_entries
from ..utils.files import hash_bytes

PROBE_PARAMS = {"C": 0.01}
THUMBNAIL_SIZE, CORNER_SIZE = 64, 6  # pixels


def shuffle_splits(manifest: Manifest) -> Manifest:
    """Returns a split that ignores groups, and has the same number of images of each class in each split."""
    by_split = sorted(manifest.rows, key=lambda row: (row.label, row.split))
    shuffled = sorted(manifest.rows, key=lambda row: (row.label, hash_bytes(row.id.encode())))
    return Manifest.from_rows(
        row._replace(split=template.split, group=row.id) for row, template in zip(shuffled, by_split, strict=True)
    )


def restore_warp_split(manifest: Manifest) -> Manifest:
    """Upstream has no validation set and `train_model` needs one, so 1% of the training images become it."""
    return Manifest.from_rows(
        row._replace(split="test" if "/test_crops/" in row.id else "train" if index % 100 else "val", group=row.id)
        for index, row in enumerate(manifest.rows)
    )


def iterate_manifests(dataset: Dataset) -> Iterator[tuple[str, Manifest]]:
    yield "published", dataset.manifest
    # Additional test sets come from another distribution, so they stay out of the shuffled training set.
    in_distribution = tuple(row for row in dataset.manifest.rows if row.split in ("train", "val", "test"))
    yield "random", shuffle_splits(Manifest(in_distribution))
    if dataset.name == "warp":
        yield "upstream", restore_warp_split(dataset.manifest)


def extract_corner_features(image: np.ndarray) -> np.ndarray:
    """Returns the mean and the standard deviation of each colour channel in each corner."""
    edges = slice(CORNER_SIZE), slice(-CORNER_SIZE, None)
    corners = np.array([image[vertical, horizontal] for vertical in edges for horizontal in edges])
    return np.concatenate([corners.mean(axis=(1, 2)), corners.std(axis=(1, 2))], axis=None)


def predict_from_corners(dataset: Dataset, features: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    def get_features(rows: tuple[Row, ...]) -> np.ndarray:
        return np.array([features[row.id] for row in rows])

    forest = RandomForestClassifier(random_state=0)
    forest.fit(get_features(dataset.get_split("train")), dataset.manifest.split_labels["train"])
    return {name: forest.predict(get_features(dataset.get_split(name))) for name in dataset.manifest.test_sets}


def predict_with_probe(dataset: Dataset) -> dict[str, np.ndarray]:
    (entry,), _ = make_entries(["mobilenetv2-lr"], ["none"], PROBE_PARAMS)
    job = Job(entry, dataset, seed=0)
    with TemporaryDirectory() as temporary_directory:
        model, _ = train_model(job, Path(temporary_directory), job.create_cache())
        return {
            name: model.predict_proba(dataset.get_images(dataset.get_split(name))).argmax(axis=1)
            for name in dataset.manifest.test_sets
        }


def summarize_predictions(manifest: Manifest, test_set: str, predicted: np.ndarray) -> list[float]:
    """Returns accuracy, macro F1 and the bounds of its confidence interval, in percent."""
    metrics = compute_scores(
        manifest.split_labels[test_set], Predictions(predicted, None), manifest.class_names
    ).metrics
    interval = compute_interval(Bootstrap(manifest, test_set).compute_replicates([predicted]).f1_macro)
    return [100 * value for value in (metrics["accuracy"], metrics["f1_macro"], *interval)]


def main(name: str) -> None:
    dataset = resolve_dataset(name)
    ensure_fetched(dataset)
    rows = dataset.manifest.rows
    thumbnails = dataset.get_images(rows).stream(THUMBNAIL_SIZE)
    corner_features = {row.id: extract_corner_features(image) for row, image in zip(rows, thumbnails, strict=True)}
    table = []
    for title, manifest in iterate_manifests(dataset):
        variant = dataset.derive(name, manifest)
        models = {"probe": predict_with_probe(variant), "corners": predict_from_corners(variant, corner_features)}
        table += [
            [model, title, test_set, *summarize_predictions(manifest, test_set, predicted)]
            for model, predictions in models.items()
            for test_set, predicted in predictions.items()
        ]
    print(tabulate(table, ("model", "split", "test set", "accuracy", "macro F1", "from", "to"), floatfmt=".1f"))


if __name__ == "__main__":
    main(sys.argv[1])
