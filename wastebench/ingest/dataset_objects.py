"""Accepts a Hugging Face `DatasetDict` or `Dataset` object wherever a dataset's name or path is accepted."""

import re
import sys
from dataclasses import asdict, replace
from typing import Any

from ..datasets.dataset import Dataset
from ..datasets.options import DatasetOptions
from ..plugin_api.specs import DatasetSpec
from ..utils.errors import WastebenchError
from ..utils.files import hash_bytes, hash_json, remove_path
from ..utils.paths import make_data_directory, translate_disk_full_error

# What `load_dataset` returned in this process, by the fingerprints of its splits, which every transform changes.
_loaded_datasets: dict[frozenset[tuple[str, str]], tuple[str | DatasetSpec, DatasetOptions, Dataset]] = {}


def is_dataset_object(value: object) -> bool:
    datasets = sys.modules.get("datasets")  # importing it takes seconds
    kinds = ("Dataset", "DatasetDict", "IterableDataset", "IterableDatasetDict")
    return isinstance(value, tuple(getattr(datasets, kind) for kind in kinds if hasattr(datasets, kind)))


def create_dataset_object(name: str | DatasetSpec, options: DatasetOptions, dataset: Dataset) -> Any:
    """Return `dataset`, which `name` and `options` resolve to, as a `DatasetDict` that `locate_dataset` recognises."""
    subsets = dataset.to_hugging_face()
    for subset in subsets.values():
        subset.info.dataset_name = f"{dataset.name.removesuffix('-modified')}-modified"  # transforms keep it
    _loaded_datasets[_get_fingerprints(subsets)] = name, options, dataset
    return subsets


def locate_dataset(value: Any, options: DatasetOptions) -> tuple[str | DatasetSpec, DatasetOptions]:
    """Return the name and options of an unchanged result of `load_dataset`, or else the path of a saved copy."""
    import datasets

    from .custom_dataset import has_source_changed

    subsets = value if isinstance(value, dict) else {"train": value}
    if not subsets or not all(isinstance(subset, datasets.Dataset) for subset in subsets.values()):
        raise WastebenchError("dataset is empty or streamed. Pass a Dataset or DatasetDict, without streaming=True.")
    if loaded := _loaded_datasets.get(_get_fingerprints(subsets)):
        name, original_options, dataset = loaded
        if not (dataset.origin and dataset.origin.stamp and has_source_changed(dataset.origin)):
            overrides = {key: option for key, option in asdict(options).items() if option not in (None, False, ())}
            if not (original_options.mapping and options.mapping):  # the second mapping applies to the mapped classes
                return name, replace(original_options, **overrides)
    return _save_copy({name: subset for name, subset in subsets.items() if len(subset)}), options


def _get_fingerprints(subsets: dict[str, Any]) -> frozenset[tuple[str, str]]:
    return frozenset((name, subset._fingerprint) for name, subset in subsets.items())


def _save_copy(subsets: dict[str, Any]) -> str:
    """Save `subsets` in the data directory under a hash of their content, so that later commands find the images."""
    import datasets
    from filelock import FileLock

    from .hugging_face import list_subsets

    copies = datasets.DatasetDict({str(name): subset.with_format(None) for name, subset in subsets.items()})
    images = list_subsets("dataset", copies, None).images
    other_columns = [
        subset.select_columns(
            [name for name, kind in subset.features.items() if isinstance(kind, datasets.Value | datasets.ClassLabel)]
        ).to_dict()
        for subset in copies.values()
    ]
    try:
        digest = hash_json(
            [(image.id, image.label, image.original_name, hash_bytes(image.read())) for image in images],
            repr(other_columns),
        )
    except OSError as error:
        raise WastebenchError(f"Can't read an image of dataset: {error}. Restore it, or remove its row.") from None
    name = re.sub(r"[^\w-]", "-", next(iter(copies.values())).info.dataset_name or "dataset")
    parent = make_data_directory("datasets", "imported", digest[:24])
    with FileLock(parent / "lock"), translate_disk_full_error():
        if not (parent / name).exists():
            remove_path(partial_directory := parent / ".partial")
            copies.save_to_disk(partial_directory)
            partial_directory.rename(parent / name)
    return str(parent / name)
