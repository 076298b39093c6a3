"""Checks a test set against a stored run's training data, and reports what must be excluded."""

from collections.abc import Sequence
from contextlib import redirect_stderr, suppress
from io import StringIO

from ..auditing.training_overlap import (
    DUPLICATE,
    RELATED_NAME,
    SAME_GROUP,
    SIMILAR,
    IndexedImages,
    Overlap,
    OverlapFinder,
    is_custom_origin,
)
from ..datasets.dataset import Dataset
from ..datasets.manifest import HOLDOUT, Row
from ..datasets.options import DatasetOrigin
from ..datasets.pool import find_leaking_ids
from ..datasets.reference import DatasetReference
from ..ingest.resolver import resolve_as_test_set
from ..runs.pools import list_pool_directories, read_pool
from ..runs.storage import StoredRun, is_local_run
from ..selection.dataset_lookup import find_run_dataset
from ..utils.console import print_notice
from ..utils.errors import WastebenchError, format_truncated_list

REASON_DESCRIPTIONS = {
    DUPLICATE: "duplicates of the run's training or validation images",
    SAME_GROUP: "images in a group with training or validation images (--group-by none keeps them)",
    RELATED_NAME: "images whose names and content match training or validation images (--group-by none keeps them)",
    SIMILAR: "images as similar to training or validation images as frames of one video (--group-by none keeps them)",
}


def find_training_overlap(
    dataset: Dataset, rows: Sequence[Row], run: StoredRun, use_groups: bool
) -> tuple[dict[str, Overlap], list[str]]:
    """Returns the `rows` to exclude, by id, and warnings. It prints both."""
    (training, training_source), *pools = collect_training_images(run)
    test = IndexedImages.from_dataset(dataset, rows)
    finder = OverlapFinder(test, training, identify_source(dataset.name, dataset.origin) == training_source, use_groups)
    for images, label in pools:
        for name, overlap in OverlapFinder(test, images, False, use_groups).overlaps.items():
            finder.overlaps.setdefault(name, overlap._replace(training_id=f"{overlap.training_id} of {label}"))
    if missing_count := sum(row.image_key not in training.previews for row in training.rows):
        finder.warnings.append(
            f"{missing_count:,} of the {len(training.rows):,} training and validation images of "
            f"{run.fingerprint.dataset_label} were not available, so some of their duplicates may remain "
            "and scores may be too high"
        )
    return report_overlaps(dataset, rows, finder.overlaps, finder.warnings)


def collect_training_images(run: StoredRun) -> list[tuple[IndexedImages, str]]:
    """Returns the training and validation images, then those of --extra-train and --unlabeled, each with its source.

    A few-shot run counts with all the images that it drew from, so that every draw gets the same test set.
    """
    manifest, origin = run.read_manifest(), run.record.origin
    manifest = manifest.get_fold(0) if manifest.fold_count else manifest
    validation_split = "val" if "val" in manifest.splits else HOLDOUT
    rows = [row for row in manifest.rows if row.split in ("train", validation_split)]
    images = IndexedImages.collect(rows, run.directory, lambda: _find_images(run), is_custom_origin(origin))
    image_sets = [(images, identify_source(run.fingerprint.dataset, origin))]
    for directory in list_pool_directories(run.directory):
        pool = read_pool(directory)
        leaking_ids = find_leaking_ids(pool.links, manifest)
        if rows := [row for row in pool.rows if row.id not in leaking_ids]:
            image_sets.append((IndexedImages.collect(rows, directory, lambda: None, pool.is_custom), pool.label))
    return image_sets


def report_overlaps(
    dataset: Dataset, rows: Sequence[Row], overlaps: dict[str, Overlap], warnings: list[str]
) -> tuple[dict[str, Overlap], list[str]]:
    """Prints and returns `overlaps` and `warnings`. Raises if no image of `rows` remains."""
    if len(overlaps) == len(rows):
        raise WastebenchError(
            f"Every image of {dataset.name} duplicates a training or validation image of the run, or shares a group "
            "with one. Test on new images, or pass --group-by none if equal group names are a coincidence."
        )
    for reason, description in REASON_DESCRIPTIONS.items():
        examples = [f"{name} ({overlap.training_id})" for name, overlap in overlaps.items() if overlap.reason == reason]
        if examples:
            print_notice(f"Excluded {len(examples):,} {description}: {format_truncated_list(examples, 2)}")
    for warning in warnings:
        print_notice(f"warning: {warning}")
    return overlaps, warnings


def _find_images(run: StoredRun) -> Dataset | None:
    """Returns the run's dataset, or else what remains of it."""
    origin = run.record.origin
    if origin is None or not is_local_run(run):
        return find_run_dataset(run)
    with suppress(WastebenchError), redirect_stderr(StringIO()):
        return find_run_dataset(run) or resolve_as_test_set(origin.source, origin.reading)
    return None


def identify_source(name: str, origin: DatasetOrigin | None) -> str:
    """Returns a key that all versions, samples and folds of a dataset share."""
    source = origin.source if origin else name
    return source if is_custom_origin(origin) else DatasetReference.parse(source).base_name
