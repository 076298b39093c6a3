"""Reads the `labels.json` of FiftyOne's image classification and detection exports."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ..auditing.split_names import detect_directory_splits, get_parent_directory
from ..datasets.image_files import strip_image_suffix
from ..datasets.image_record import NORMALIZED_FRAME, BoundingBox, ImageRecord, create_box
from ..utils.errors import WastebenchError, format_error, format_truncated_list
from ..utils.tables import format_cell
from .annotation_files import AnnotationListing
from .listing import assign_box_ids


def list_fiftyone(documents: Mapping[str, dict[str, Any]], images: Mapping[str, Path]) -> AnnotationListing | None:
    names = [name for name, document in documents.items() if isinstance(document.get("labels"), dict)]
    if not names:
        return None
    image_ids = {key: name for name in images for key in (strip_image_suffix(name), name)}
    splits = detect_directory_splits(map(get_parent_directory, names))
    records, used_files = [], []
    for name in names:
        directory, labels = get_parent_directory(name), documents[name]["labels"]
        ids = {key: image_ids.get(f"{directory}/data/{key}".lstrip("/").replace("\\", "/")) for key in labels}
        if not any(ids.values()):
            continue  # another format
        used_files.append(name)
        classes = documents[name].get("classes")
        class_names = {str(index): label for index, label in enumerate(classes)} if isinstance(classes, list) else {}
        for key, image_id in ids.items():
            if image_id is None:
                raise WastebenchError(f"{name} lists {key}, which does not exist in data/. Remove the entry.")
            try:
                records += [
                    ImageRecord(image_id, images[image_id], label, splits[directory], box=box)
                    for label, box in _parse_targets(labels[key], class_names)
                ]
            except (LookupError, TypeError, ValueError, OverflowError) as error:
                raise WastebenchError(f"{name} has an invalid label for {key}: {format_error(error)}.") from None
    layout = f"FiftyOne labels in {format_truncated_list(used_files, 3)}"
    layout += "; each box is an image" if any(record.box for record in records) else ""
    listing = AnnotationListing(list(assign_box_ids(records)), layout, "the directories", used_files=set(used_files))
    return listing if used_files else None


def _parse_targets(value: Any, class_names: Mapping[str, str]) -> Iterator[tuple[str, BoundingBox | None]]:
    """Yield the label and box of each target: a class name or index, alone or as the `label` of an object."""
    targets = value if isinstance(value, list) else [value]
    for target in targets:
        label, box = target["label"] if isinstance(target, dict) else target, None
        if isinstance(target, dict) and "bounding_box" in target:
            left, top, width, height = map(float, target["bounding_box"])
            box = create_box((left, top, left + width, top + height), NORMALIZED_FRAME)
        elif len(targets) > 1:
            raise ValueError("multi-label data is not supported, so keep one label")
        if class_names and label is not None and not (isinstance(label, str) and label in class_names.values()):
            if str(label) not in class_names:
                raise ValueError(f"{label!r} is not among the classes")
            label = class_names[str(label)]
        yield format_cell(label), box
