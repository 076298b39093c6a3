"""Resolves the value of `--dataset` to a registered or custom dataset."""

from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Protocol

from ..datasets.dataset import Dataset
from ..datasets.manifest import Manifest
from ..datasets.options import DEFAULT_OPTIONS, DatasetOptions, DatasetOrigin, SplitMode
from ..datasets.reference import DEMO, DatasetReference, is_registered
from ..datasets.relabelling import resolve_mapping
from ..datasets.splits import create_folded_dataset
from ..plugin_api.plugin_manager import get_plugin_manager
from ..plugin_api.specs import DatasetSpec
from ..utils.errors import WastebenchError
from .dataset_objects import is_dataset_object, locate_dataset
from .listing import print_summary


class HuggingFaceDataset(Protocol):
    """A `datasets.Dataset` or `datasets.DatasetDict`. That library is slow to import."""

    @property
    def column_names(self) -> object: ...


DatasetName = str | Path | DatasetSpec | HuggingFaceDataset


def get_default_dataset_names() -> list[str]:
    return [spec.name for spec in get_plugin_manager().list_specs(DatasetSpec) if spec.default]


def normalize_dataset_argument(
    name: DatasetName, options: DatasetOptions = DEFAULT_OPTIONS
) -> tuple[str | Path | DatasetSpec, DatasetOptions]:
    """Replaces a Hugging Face object with the name or path, and the options, that load it."""
    if isinstance(name, str | Path | DatasetSpec):
        return name, options
    if not is_dataset_object(name):
        raise WastebenchError(
            f"dataset must be a name, a path, or a Hugging Face Dataset or DatasetDict, not {type(name).__name__}."
        )
    return locate_dataset(name, options)


def is_custom_dataset(name: DatasetName) -> bool:
    """A registered name takes precedence over a directory of that name; `./NAME` selects the directory."""
    if not isinstance(name, str):
        return isinstance(name, Path)
    reference = DatasetReference.parse(name)
    if is_registered(reference.base_name) and reference.sample_size is None:
        return False
    return (
        "/" in name or "\\" in name or name.casefold().endswith((".csv", ".zip")) or bool(name and Path(name).exists())
    )


def is_existing_source(source: str) -> bool:
    return source.startswith("hf://") or Path(source).expanduser().exists()


def require_existing_source(source: str) -> str:
    if not is_existing_source(source):
        raise WastebenchError(f"{source}: no such file or directory. For a Hugging Face dataset, use hf://OWNER/NAME.")
    return source


def resolve_dataset(name: DatasetName, options: DatasetOptions = DEFAULT_OPTIONS) -> Dataset:
    """Returns the dataset `name`. A registered dataset's images are not downloaded: see `ensure_fetched`."""
    name, options = normalize_dataset_argument(name, options)
    if is_custom_dataset(name):
        return _load_custom_dataset(name, options, is_test_set=False)
    for flag, value in (("--test-share", options.test_share), ("--group-by", options.group_by)):
        if value is not None:
            raise WastebenchError(f"{flag} applies only to custom datasets: published splits and groups are fixed.")
    fold_count = options.folds
    if isinstance(name, DatasetSpec):
        dataset = Dataset.from_spec(name)
    else:
        reference = DatasetReference.parse(str(name))
        if fold_count is None:
            fold_count = reference.fold_count
        elif reference.fold_count not in (None, fold_count):
            raise WastebenchError(f"{reference.name} has {reference.fold_count} folds. Omit --folds {fold_count}.")
        dataset = _load_registered_dataset(replace(reference, fold_count=None))
    if options.mapping:
        dataset = _map_registered_dataset(dataset, replace(options, folds=fold_count))
    return dataset if fold_count is None else create_folded_dataset(dataset, fold_count)


def _map_registered_dataset(dataset: Dataset, options: DatasetOptions) -> Dataset:
    """Returns `NAME-mapped`, which keeps the published splits and groups."""
    new_names, notes = resolve_mapping(Counter(row.label for row in dataset.manifest.rows), options.mapping)
    manifest = Manifest(
        tuple(row._replace(label=new_names[row.label]) for row in dataset.manifest.rows if new_names[row.label])
    )
    if len(manifest.class_names) < 2:
        raise WastebenchError(f"--map leaves {dataset.name} fewer than 2 classes. Merge or drop fewer.")
    origin = DatasetOrigin(str(DatasetReference(dataset.name, version=dataset.version)), options, stamp="")
    mapped = replace(dataset.derive(f"{dataset.name}-mapped", manifest), version=manifest.digest[:8], origin=origin)
    print_summary(
        mapped.name,
        [f"{origin.source} with {len(manifest.class_names)} classes; runs on it can't be submitted", *notes],
    )
    return mapped


def resolve_as_test_set(name: DatasetName, options: DatasetOptions = DEFAULT_OPTIONS) -> Dataset:
    """Returns all labelled images of `name` as one test set, with no minimum class size."""
    name, options = normalize_dataset_argument(name, options)
    options = replace(options, test_share=None, folds=None)
    if is_custom_dataset(name):
        return _load_custom_dataset(name, options, is_test_set=True)
    return resolve_dataset(name, options).to_test_set()


def resolve_given_splits(name: DatasetName, options: DatasetOptions = DEFAULT_OPTIONS) -> Dataset:
    """Like `resolve_dataset`, but assigns only the splits that `options` request. Other images are training images."""
    return _resolve_in_split_mode(name, options, "given")


def resolve_given_test_sets(name: DatasetName, options: DatasetOptions = DEFAULT_OPTIONS) -> Dataset:
    """Like `resolve_given_splits`, but a custom dataset's validation set and folds become training images.

    An inferred group that spans them is then one group, so new folds can't divide it.
    """
    return _resolve_in_split_mode(name, options, "given-test")


def _resolve_in_split_mode(name: DatasetName, options: DatasetOptions, split_mode: SplitMode) -> Dataset:
    name, options = normalize_dataset_argument(name, options)
    if is_custom_dataset(name):
        return _load_custom_dataset(name, options, is_test_set=False, split_mode=split_mode)
    return resolve_dataset(name, options)


def list_class_names(name: DatasetName, options: DatasetOptions) -> Collection[str]:
    """Returns the classes of dataset `name` before `--map`. It decodes no image."""
    from .input_source import InputSource

    name, options = normalize_dataset_argument(name, options)
    if not is_custom_dataset(name):
        return resolve_dataset(name).manifest.class_names
    with InputSource(require_existing_source(str(name)), options.group_by, options.skip_unreadable) as source:
        return source.listing.labels


def _load_custom_dataset(
    name: DatasetName, options: DatasetOptions, is_test_set: bool, split_mode: SplitMode = "complete"
) -> Dataset:
    from .custom_dataset import load_custom_dataset

    return load_custom_dataset(require_existing_source(str(name)), options, is_test_set, split_mode)


def _load_registered_dataset(reference: DatasetReference) -> Dataset:
    if reference.name == DEMO:
        from ..datasets.demo import create_demo_dataset

        dataset = create_demo_dataset()
        reference.check_version(dataset.version)
        return dataset
    spec = get_plugin_manager().find_spec(DatasetSpec, reference.name)
    if reference.version is None:
        return Dataset.from_spec(spec)
    for release in spec.releases():
        if reference.matches_version(f"v{release.version}"):
            return Dataset.from_spec(release)
    available = ", ".join(f"{spec.name}@{release.version}" for release in spec.releases())
    raise WastebenchError(f"{spec.name} has no version {reference.version}. It has {available}.")
