"""Reads a Hugging Face dataset, from disk or from the Hub."""

import re
from pathlib import Path, PurePosixPath
from typing import Any

import datasets
from huggingface_hub.utils import httpx

from ..auditing.split_names import detect_splits, parse_split_name
from ..datasets.hugging_face import get_image_bytes
from ..datasets.image_record import ImageRecord
from ..utils.errors import WastebenchError, format_error, format_truncated_list
from ..utils.tables import format_cell, normalize_column_name
from .listing import Listing, describe_ignored_columns
from .table_columns import CellError, Columns

HUB_NAME_PATTERN = re.compile(r"hf://(?:datasets/)?([^/:@]+(?:/[^/:@]+)?)(?:@([^/:]+))?(?:[/:]([^@]+?))?/?")


def list_hugging_face(source: str, group_by: str | None) -> tuple[Listing, list[Path]]:
    """Return the listing of the dataset `source`, and the Arrow files that contain its images."""
    loaded = _load_dataset(source)
    subsets = dict(loaded) if isinstance(loaded, datasets.DatasetDict) else {"train": loaded}
    files = [Path(file["filename"]) for subset in subsets.values() for file in subset.cache_files]
    return list_subsets(source, subsets, group_by), files


def list_subsets(source: str, subsets: dict[str, Any], group_by: str | None) -> Listing:
    splits = detect_splits(subsets) or dict.fromkeys(subsets, "")
    if "test" in subsets:  # a further test set is from another distribution, so it is not pooled with this one
        splits = {name: split for name, split in splits.items() if split != "test" or name == "test"}
    if len(subsets) > 1 and len(splits) > 1 > len(set(splits.values()) - {""}):
        raise WastebenchError(
            f"{source} has the splits {format_truncated_list(subsets)}. Name them train, val and test."
        )
    listing = Listing([], "", "its splits")
    ignored: dict[str, None] = {}
    for name, split in splits.items():
        images, columns = _list_subset(source, name, split, subsets[name], group_by)
        listing.images += images
        if "label" in columns.roles:
            listing.layout = f"a Hugging Face dataset, with labels in {columns.roles['label']}"
        listing.split_source = columns.roles.get("split", listing.split_source)
        listing.group_source = columns.roles.get("group", listing.group_source)
        ignored |= dict.fromkeys(columns.unused)
    if not listing.layout:
        raise WastebenchError(
            f"{source} has no clear label column; it has {format_truncated_list(ignored, 8) or 'no others'}. "
            "Name one 'label'."
        )
    listing.notes += describe_ignored_columns(ignored)
    if skipped_splits := [name for name in subsets if name not in splits]:
        listing.notes.append(
            f"left out the splits that are not train, val or test: {format_truncated_list(skipped_splits)}"
        )
    return listing


def _load_dataset(source: str) -> Any:
    try:
        if not source.startswith("hf://"):
            return datasets.load_from_disk(source)
        if not (match := HUB_NAME_PATTERN.fullmatch(source)):
            raise WastebenchError(f"Can't load {source}. Write hf://OWNER/NAME, or hf://OWNER/NAME/CONFIG.")
        name, revision, config = match.groups()
        return _load_from_hub(name, *filter(None, [config]), **{"revision": revision} if revision else {})
    except httpx.TransportError as error:
        raise WastebenchError(
            f"Can't load {source} ({format_error(error)}). Check your connection or proxy."
        ) from error
    except (OSError, ValueError, RuntimeError, datasets.exceptions.DatasetsError) as error:
        is_wrapper = isinstance(error, datasets.exceptions.DatasetGenerationError)
        # Drop the library's usage example, which is Python code.
        cause = format_error(error.__cause__ if is_wrapper and error.__cause__ else error).partition(
            " Example of usage"
        )[0]
        remedy = " Name a config as hf://OWNER/NAME/CONFIG." if "config" in cause.casefold() else ""
        raise WastebenchError(f"Can't load {source}: {cause}{remedy}") from error


def _load_from_hub(*arguments: str, **keywords: str) -> Any:
    try:
        return datasets.load_dataset(*arguments, **keywords)
    except datasets.exceptions.DatasetGenerationError as error:
        # datasets 5.3 labels a zipped image with its archive's directory, and then rejects that label.
        if "Invalid string class label" not in str(error.__cause__):
            raise
    subsets = datasets.load_dataset(*arguments, drop_labels=True, **keywords)
    for name, subset in subsets.items():
        paths = _list_image_paths(subset.with_format("arrow")[:].column("image"))
        directories = [PurePosixPath(path).parent.name for path in paths]
        subsets[name] = subset.add_column("label", ["" if parse_split_name(name) else name for name in directories])
    return subsets


def _list_image_paths(images: Any) -> list[str]:
    """Return each image's file name or, for a zipped image, its path in the archive."""
    paths = (path or "" for chunk in images.chunks for path in chunk.field("path").to_pylist())
    return [path.partition("::")[0].removeprefix("zip://") for path in paths]


def _list_subset(
    source: str, name: str, split: str, subset: Any, group_by: str | None
) -> tuple[list[ImageRecord], Columns]:
    image_column = _find_image_column(source, subset)
    table = subset.with_format("arrow")[:]
    other_columns = [column for column in subset.features if column != image_column]
    columns = Columns(
        source,
        {
            normalize_column_name(column): _format_cells(table, column, subset.features[column])
            for column in other_columns
        },
    )
    class_label_columns = [
        normalize_column_name(column)
        for column in other_columns
        if isinstance(subset.features[column], datasets.ClassLabel)
    ]
    try:
        splits = (columns.pop_splits() if split in ("", "train") else None) or [split] * len(subset)
        groups = columns.pop_groups(group_by) or [""] * len(subset)
        class_label_columns = [column for column in class_label_columns if column in columns.unused]
        labels = (
            columns.pop_column("label", class_label_columns[0])
            if len(class_label_columns) == 1 and "label" not in columns.unused
            else columns.pop_labels()
        )
    except CellError as error:
        raise WastebenchError(f"{source}, row {error.row} of {name!r}: {error}") from None
    ids = [f"{name}/{index:06}" for index in range(len(subset))]
    if {"id", "sha256"} <= columns.unused.keys() and len(set(columns.unused["id"])) == len(
        subset
    ):  # from `load_dataset`
        ids, _ = columns.unused.pop("id"), columns.unused.pop("sha256")
    images = table.column(image_column)
    paths = _list_image_paths(images)
    records = []
    for index, (label, group) in enumerate(zip(labels or [""] * len(subset), groups, strict=True)):

        def read_image(index: int = index) -> bytes:
            return get_image_bytes(images[index].as_py())

        label = "" if label == "-1" else label
        records.append(ImageRecord(ids[index], read_image, label, splits[index], group, original_name=paths[index]))
    return records, columns


def _format_cells(table: Any, column: str, feature: Any) -> list[str]:
    if isinstance(feature, datasets.ClassLabel):
        names = dict(enumerate(feature.names))
        return [names.get(value, "") for value in table.column(column).to_pylist()]
    if isinstance(feature, datasets.Value) and "binary" not in feature.dtype:
        return [format_cell(value) for value in table.column(column).to_pylist()]
    return [""] * len(table)


def _find_image_column(source: str, subset: Any) -> str:
    image_columns = [name for name, feature in subset.features.items() if isinstance(feature, datasets.Image)]
    if "image" not in image_columns and len(image_columns) != 1:
        raise WastebenchError(
            f"{source} has no clear image column among {format_truncated_list(subset.features, 8)}. Name one 'image'."
        )
    return "image" if "image" in image_columns else image_columns[0]
