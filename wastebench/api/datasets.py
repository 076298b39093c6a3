"""The Python API functions of `wastebench datasets`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Unpack

from ..datasets.dataset import Dataset
from ..datasets.fetching import ensure_fetched, find_corrupt_images
from ..datasets.image_files import list_image_files
from ..datasets.imagefolder_export import check_export_directory, write_imagefolder
from ..datasets.options import DEFAULT_OPTIONS, DatasetKeywords, DatasetOptions
from ..images.sequences import Images, TrainingImages
from ..ingest.dataset_objects import create_dataset_object
from ..ingest.resolver import DatasetName, is_custom_dataset, normalize_dataset_argument, resolve_dataset
from ..plugin_api.plugin_manager import get_plugin_manager
from ..plugin_api.specs import DatasetSpec
from ..utils.errors import WastebenchError, format_truncated_list
from ..utils.files import hash_bytes, read_unchanged
from ..utils.outputs import write_output
from ..utils.paths import make_data_directory

TILES_PER_CLASS = 10
MAX_SHOWN_CLASSES = 50


def _resolve_and_fetch(name: DatasetName, options: DatasetOptions = DEFAULT_OPTIONS) -> Dataset:
    dataset = resolve_dataset(name, options)
    ensure_fetched(dataset)
    return dataset


def list_datasets() -> list[dict[str, Any]]:
    """Returns the name, version, split sizes and download status of every registered dataset."""
    datasets = [Dataset.from_spec(spec) for spec in get_plugin_manager().list_specs(DatasetSpec)]
    return [
        {
            "name": dataset.name,
            "version": dataset.version,
            "splits": dataset.manifest.sizes,
            "fetched": dataset.store.is_complete(),
            "default": dataset.spec.default,
            "description": dataset.spec.description,
        }
        for dataset in sorted(datasets, key=lambda dataset: dataset.name)
        if dataset.spec
    ]


def fetch_dataset(name: DatasetName, source: str | Path | Sequence[str | Path] | None = None) -> int:
    """Downloads a dataset, or imports it from `source`: directories or archives in any layout. Returns its size."""
    dataset = resolve_dataset(name)
    local_sources = [source] if isinstance(source, str | Path) else source or []
    if local_sources and not (dataset.spec or dataset.parent_spec):
        raise WastebenchError(f"{name} is not a registered dataset, so there is nothing to fetch.")
    ensure_fetched(dataset, [Path(path).expanduser() for path in local_sources])
    return len(dataset.manifest.rows)


def verify_dataset(name: DatasetName) -> int:
    """Checks every stored image against the manifest's hash. Returns the number of images."""
    dataset = resolve_dataset(name)
    if not dataset.store.is_complete():
        reference = dataset.spec.reference if dataset.spec else dataset.name
        raise WastebenchError(f"{reference} is not fetched. Run `wastebench datasets fetch {reference}`.")
    if corrupt_ids := find_corrupt_images(dataset):
        raise WastebenchError(
            f"Corrupt images: {format_truncated_list(corrupt_ids)}. Delete {dataset.store.file} and fetch it again."
        )
    return len(dataset.manifest.rows)


def load_dataset(name: DatasetName, **dataset_options: Unpack[DatasetKeywords]) -> Any:
    """Returns a Hugging Face `DatasetDict` with the columns image, label, id, group and sha256."""
    name, options = normalize_dataset_argument(name, DatasetOptions(**dataset_options))
    dataset = _resolve_and_fetch(name, options)
    source = name if isinstance(name, DatasetSpec) else dataset.origin.source if dataset.origin else str(name)
    return create_dataset_object(source, dataset.origin.reading if dataset.origin else options, dataset)


def export_dataset(name: DatasetName, folder: str | Path, **dataset_options: Unpack[DatasetKeywords]) -> dict[str, int]:
    """Writes `SPLIT/CLASS/FILE` in `folder`, which must be new or empty. Returns the image count per split."""
    target = Path(folder).expanduser()
    if is_custom_dataset(name) and target.resolve().is_relative_to(Path(str(name)).expanduser().resolve()):
        raise WastebenchError(
            f"{folder} is inside {name}, so the export would become part of it. Choose a directory outside it."
        )
    check_export_directory(target)
    dataset = _resolve_and_fetch(name, DatasetOptions(**dataset_options))
    write_imagefolder(dataset, target)
    return dataset.manifest.sizes


def open_images(source: str | Path) -> Images:
    """Returns the unlabelled images of `source`: a registered dataset (a `str`) or a directory (a `Path`)."""
    if isinstance(source, Path):
        files = {hash_bytes(file.read_bytes()): file for file in list_image_files(source)}
        return Images(lambda sha256: read_unchanged(files[sha256], sha256), sorted(files))
    dataset = _resolve_and_fetch(source)
    return dataset.get_images(sorted(dataset.manifest.rows, key=lambda row: row.image_key))


def show_dataset(
    name: DatasetName,
    augment: str = "none",
    params: dict[str, Any] | None = None,
    split: str = "train",
    file: str | Path | None = None,
    *,
    overwrite: bool = False,
    **dataset_options: Unpack[DatasetKeywords],
) -> Path:
    """Draws a contact sheet with one row per class, and returns its path."""
    from ..images.corruptions import corrupt_images, split_set_name
    from ..runs.entry import make_augmentation
    from ..utils.drawing import TILE_SIZE, check_image_output, draw_contact_sheet

    if augment != "none" and split != "train":
        raise WastebenchError("Only training images are augmented. Omit --split or --augment.")
    if output_file := Path(file).expanduser() if file else None:
        check_image_output(output_file, overwrite)
    views = make_augmentation(augment, params or {}).views()
    dataset = _resolve_and_fetch(name, DatasetOptions(**dataset_options))
    set_name, (split, corruption) = split, split_set_name(split, dataset.manifest.sizes)
    dataset = dataset.get_fold(0) if dataset.manifest.fold_count and split not in dataset.manifest.sizes else dataset
    keys_by_class: dict[str, list[str]] = {}
    for row in dataset.get_shuffled_rows(split):
        keys_by_class.setdefault(row.label, []).append(row.image_key)
    tiles, columns = [], max(1, TILES_PER_CLASS // len(views))
    for label in sorted(keys_by_class)[:MAX_SHOWN_CLASSES]:
        hashes = (keys_by_class[label] * columns)[:columns]
        images = (
            corrupt_images(dataset.store.read, hashes)[corruption]
            if corruption
            else TrainingImages(dataset.store.read, hashes, [0] * columns, 0, views)
        )
        tiles += [(image, label) for image in images.stream(TILE_SIZE)]
    sheet_name = f"show-{dataset.name}-{set_name}-{augment}-{dataset.manifest.digest[:24]}.jpg"
    path = output_file or make_data_directory("pictures") / sheet_name
    title = f"{dataset.name}, {set_name}, augmentation: {augment}"
    with write_output(path, overwrite=overwrite or output_file is None) as temporary_path:
        draw_contact_sheet(title, tiles, columns * len(views), temporary_path)
    return path
