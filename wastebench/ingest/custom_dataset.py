"""Builds a custom dataset's manifest and image store, and caches them until the source files change."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock

from ..datasets.dataset import Dataset
from ..datasets.image_index import write_image_index
from ..datasets.manifest import Manifest
from ..datasets.options import DatasetOptions, DatasetOrigin, SplitMode
from ..datasets.splits import check_fold_count
from ..datasets.store import ImageStore
from ..utils import locks
from ..utils.errors import WastebenchError
from ..utils.files import hash_json, write_text
from ..utils.paths import get_data_directory, make_data_directory, translate_disk_full_error
from .input_source import InputSource
from .listing import print_summary, select_warnings

if TYPE_CHECKING:
    from ..auditing.duplicates import ScanResult

MANIFEST_FILE, NOTES_FILE, DEPENDENT_IDS_FILE = "manifest.csv", "notes.json", "dependent-ids.json"
STORE_FILE = "images.arrow"
# Bump this version when the same files would give a different manifest or different warnings.
BUILDER_VERSION = 5


def has_source_changed(origin: DatasetOrigin) -> bool:
    """Return whether the files at `origin.source` differ from those that the dataset was built from. Reads no image."""
    try:
        with InputSource(origin.source, origin.reading.group_by, origin.reading.skip_unreadable) as source:
            return not origin.source.startswith("hf://") and source.signature != origin.stamp
    except WastebenchError, OSError:
        return True


def load_custom_dataset(
    location: str, options: DatasetOptions, as_test_set: bool = False, split_mode: SplitMode = "complete"
) -> Dataset:
    """Load the dataset at `location` and print its summary. `as_test_set` puts every labelled image in test."""
    _validate_options(options)
    with InputSource(location, options.group_by, options.skip_unreadable) as source:
        dataset = load_cached_dataset(source, options, as_test_set, split_mode=split_mode)
    manifest_file = dataset.store.file.with_name(MANIFEST_FILE)
    sizes = ", ".join(
        f"{count:,} {'images' if as_test_set else split}" for split, count in dataset.manifest.sizes.items()
    )
    print_summary(dataset.name, [*_read_notes(manifest_file.parent), f"{sizes}; see {manifest_file}"])
    return dataset


def load_cached_dataset(
    source: InputSource,
    options: DatasetOptions,
    as_test_set: bool,
    scan: ScanResult | None = None,
    split_mode: SplitMode = "complete",
) -> Dataset:
    """Return the dataset of `source`, building it on a cache miss. `scan` avoids reading the images again."""
    description = [] if source.is_archive else [source.listing.layout, *source.listing.notes]
    request_key = hash_json(source.location, asdict(options), as_test_set, type(source).__name__, split_mode)[:24]
    cache_key = hash_json(request_key, source.signature, description, BUILDER_VERSION)[:24]
    cache_directory = make_data_directory("datasets", "own") / cache_key
    locks.lease_path(cache_directory)
    cache_directory.mkdir(exist_ok=True)
    store = ImageStore(cache_directory / STORE_FILE)
    with FileLock(cache_directory / "lock"), translate_disk_full_error():
        if store.file.exists():
            manifest = Manifest.read(cache_directory / MANIFEST_FILE)
        else:
            from .manifest_builder import ManifestBuilder  # imports OpenCV

            builder = ManifestBuilder(source.argument, source.listing, options, scan)
            manifest = builder.build_test_set() if as_test_set else builder.build_splits(split_mode)
            write_text(cache_directory / MANIFEST_FILE, manifest.text)
            changes = [] if as_test_set else _describe_test_set_changes(manifest, cache_directory, request_key)
            write_text(cache_directory / NOTES_FILE, json.dumps(builder.notes + changes))
            write_text(cache_directory / DEPENDENT_IDS_FILE, json.dumps(builder.dependent_ids))
            write_image_index(cache_directory, builder.source_fields, builder.previews)
            store.write(_iterate_store_entries(source, manifest))
        (cache_directory / f"request-{request_key}").touch()
    name = source.name + (f"-folds{options.folds}" if options.folds else "")
    return Dataset(
        name,
        manifest.digest[:8],
        manifest,
        store,
        origin=DatasetOrigin(source.location, options, source.signature),
        warnings=select_warnings(_read_notes(cache_directory)),
        dependent_ids=frozenset(json.loads((cache_directory / DEPENDENT_IDS_FILE).read_bytes())),
    )


def find_indexed_store(hashes: set[str]) -> ImageStore | None:
    """Return the store of any cached index from which all of `hashes` can still be read."""
    for file in sorted(get_data_directory().glob(f"datasets/own/*/{STORE_FILE}")):
        locks.lease_path(file.parent)
        with suppress(WastebenchError, OSError):
            store = ImageStore(file)
            if hashes <= set(store.list_hashes()) and all(map(store.read, hashes)):
                return store
    return None


def _read_notes(index_directory: Path) -> list[str]:
    return json.loads((index_directory / NOTES_FILE).read_bytes())


def _validate_options(options: DatasetOptions) -> None:
    if options.test_share is not None and not 0 < options.test_share < 1:
        raise WastebenchError(f"--test-share must be a fraction such as 0.2, not {options.test_share}.")
    if options.folds is not None:
        check_fold_count(options.folds)
        if options.test_share is not None:
            raise WastebenchError("--folds tests every image, so --test-share does not apply. Remove one of them.")


def _iterate_store_entries(source: InputSource, manifest: Manifest) -> Iterator[tuple[str, bytes | Path]]:
    """Yield each image's hash with its path or, if it has no permanent file, its bytes."""
    images = {image.id: image for image in source.listing.images}
    for content, image in {row.sha256: images[row.id] for row in manifest.rows}.items():
        yield content, image.source if isinstance(image.source, Path) and not source.is_archive else image.read()


def _describe_test_set_changes(manifest: Manifest, cache_directory: Path, request_key: str) -> list[str]:
    """Describe how the test set differs from that of the last manifest built for the same `request_key`."""
    with suppress(OSError, ValueError, WastebenchError):  # there is no earlier manifest, or it is being pruned
        marker = max(cache_directory.parent.glob(f"*/request-{request_key}"), key=lambda file: file.stat().st_mtime_ns)
        previous = Manifest.read(marker.with_name(MANIFEST_FILE))
        if previous != manifest and "test" in previous.sizes:
            previous_test_set = {row.image_key for row in previous.splits["test"]}
            current_splits = {row.image_key: row.split for row in manifest.rows}
            retained_count = sum(current_splits.get(content) == "test" for content in previous_test_set)
            note = f"{retained_count:,} of the earlier {len(previous_test_set):,} test images are still test images"
            if removed_count := len(previous_test_set - current_splits.keys()):
                note += f", and {removed_count:,} were removed"
            return [f"the split has changed: {note}"]
    return []
