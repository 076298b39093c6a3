"""Reads COCO annotations. Each object's bounding box becomes one image of the dataset."""

from collections.abc import Iterator, Mapping
from functools import cache
from itertools import accumulate
from pathlib import Path
from typing import Any

from ..auditing.split_names import detect_directory_splits, detect_splits, find_split_word, get_parent_directory
from ..datasets.image_files import PathIndex
from ..datasets.image_record import BoundingBox, ImageRecord, create_box
from ..utils.errors import WastebenchError, format_error, format_truncated_list
from ..utils.tables import format_cell
from .annotation_files import AnnotationListing
from .listing import assign_box_ids, format_count

REQUIRED_KEYS = ("images", "annotations", "categories")
MAX_RUN_LENGTH_BITS = 40


def list_coco(
    documents: Mapping[str, dict[str, Any]], images: Mapping[str, Path], group_by: str | None
) -> AnnotationListing | None:
    documents = {
        name: document
        for name, document in documents.items()
        if all(isinstance(document.get(key), list) for key in REQUIRED_KEYS)
    }
    if not documents:
        return None
    split_by_stem = detect_splits(Path(name).stem for name in documents)
    split_by_directory = detect_directory_splits({get_parent_directory(name) for name in (*documents, *images)})
    split_by_file = {name: split_by_directory[get_parent_directory(name)] for name in (*documents, *images)}
    get_index = cache(lambda: PathIndex((name, name) for name in images))
    remedy = "Pass the right COCO file to --dataset." if len(documents) > 1 else "Correct the file."
    records: list[ImageRecord] = []
    document_by_image: dict[str, str] = {}
    for name, document in documents.items():
        split = split_by_stem.get(Path(name).stem) or split_by_file[name]
        preferred_split = split or find_split_word(Path(name).stem) or ""
        try:
            boxes = list(_parse_annotations(document))
        except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
            raise WastebenchError(f"{name} is not valid COCO: {format_error(error)}. {remedy}") from None
        resolved_paths: dict[str, str] = {}
        for path in dict.fromkeys(path for path, *_ in boxes):
            relative_path = f"{get_parent_directory(name)}/{path}".lstrip("/")
            matches = (
                [relative_path]
                if relative_path in images
                else get_index().find_matches(relative_path) or get_index().find_matches(path)
            )
            split_matches = [match for match in matches if split_by_file[match] == preferred_split]
            fallback_matches = [match for match in matches if split_by_file[match] in ("", "train") or not split]
            if len(matches := split_matches or fallback_matches) != 1:
                cause = f"could be {format_truncated_list(matches, 3)}" if matches else "does not exist"
                raise WastebenchError(f"{name} lists {path}, which {cause}. {remedy}")
            if (first_document := document_by_image.setdefault(matches[0], name)) != name:
                raise WastebenchError(f"{first_document} and {name} both have boxes for {matches[0]}. {remedy}")
            resolved_paths[path] = matches[0]
        for path, label, group, box in boxes:
            image_id = resolved_paths[path]
            records.append(ImageRecord(image_id, images[image_id], label, split or split_by_file[image_id], group, box))
    crowd_count = sum(len(document["annotations"]) for document in documents.values()) - len(records)
    is_by_video = group_by in (None, "auto", "video_id") and any(image.group for image in records)
    return AnnotationListing(
        list(assign_box_ids(records)),
        f"COCO boxes in {format_truncated_list(documents, 3)}; each box is an image",
        "the file and directory names",
        "video_id" if is_by_video else "",
        [f"left out {format_count(crowd_count, 'box')} of crowds"] if crowd_count else [],
        used_files=set(documents),
    )


def _parse_annotations(document: dict[str, Any]) -> Iterator[tuple[str, str, str, BoundingBox]]:
    """Yield the image path, label, video id and box of each annotation that is not a crowd."""
    categories, images = _index_by_id(document, "categories", "name"), _index_by_id(document, "images", "file_name")
    # CVAT sets `iscrowd` on any object that it stores as a mask, and gives each object `attributes`.
    has_crowds = not all(map(_is_crowd, document["annotations"]))
    for annotation in document["annotations"]:
        if has_crowds and _is_crowd(annotation) and not annotation.get("attributes"):
            continue
        image, category = images.get(str(annotation["image_id"])), categories.get(str(annotation["category_id"]))
        try:
            if image is None or category is None:
                raise ValueError("its image_id or category_id is not listed")
            box = _parse_box(annotation, (float(image.get("width") or 0), float(image.get("height") or 0)))
        except ValueError as error:
            raise ValueError(f"annotation {annotation.get('id')}: {error}") from None
        label, video_id = format_cell(category["name"]), format_cell(image.get("video_id"))
        yield image["file_name"].strip().replace("\\", "/"), label, video_id, box


def _index_by_id(document: dict[str, Any], key: str, name_key: str) -> dict[str, dict[str, Any]]:
    items: dict[str, dict[str, Any]] = {}
    for item in document[key]:
        if items.setdefault(str(item["id"]), item)[name_key] != item[name_key]:
            raise ValueError(f"two {key} have the id {item['id']}")
    return items


def _is_crowd(annotation: dict[str, Any]) -> bool:
    return bool(float(annotation.get("iscrowd") or 0))


def _parse_box(annotation: dict[str, Any], frame_size: tuple[float, float]) -> BoundingBox:
    bbox, segmentation = [float(number) for number in annotation.get("bbox") or ()], annotation.get("segmentation")
    if isinstance(segmentation, dict) and not any(bbox):
        height, width = segmentation["size"]
        return create_box(_find_mask_corners(segmentation["counts"], height), (width, height))
    if segmentation and not any(bbox):
        polygons = segmentation if isinstance(segmentation[0], list) else [segmentation]
        return create_box([float(number) for polygon in polygons for number in polygon], frame_size)
    if len(bbox) != 4:
        raise ValueError("it has neither a bbox of 4 numbers nor a segmentation")
    left, top, width, height = bbox
    # CVAT writes a rotated rectangle as it was before the rotation. The bbox of a segmentation is final.
    attributes = annotation.get("attributes")
    rotation = attributes.get("rotation") if isinstance(attributes, dict) and not segmentation else 0
    return create_box((left, top, left + width, top + height), frame_size, float(rotation or 0))


def _find_mask_corners(counts: str | list[int], height: int) -> tuple[int, int, int, int]:
    """Return the left, top, right and bottom of a mask whose column-major runs alternate, starting with background."""
    offsets = list(accumulate(_decode_run_lengths(counts) if isinstance(counts, str) else counts))
    runs = [(start, end - 1) for start, end in zip(offsets[::2], offsets[1::2], strict=False) if end > start]
    if not runs:
        return 0, 0, 0, 0
    is_wrapping = any(first // height != last // height for first, last in runs)
    rows = [0, height - 1] if is_wrapping else [offset % height for run in runs for offset in run]
    return runs[0][0] // height, min(rows), runs[-1][1] // height + 1, max(rows) + 1


def _decode_run_lengths(text: str) -> list[int]:
    """Decode compressed RLE: signed integers of 5 bits a character; from the fourth, relative to the last but one."""
    counts: list[int] = []
    value = bit_count = 0
    for character in text:
        code = ord(character) - ord("0")
        if not 0 <= code < 64 or bit_count > MAX_RUN_LENGTH_BITS:
            raise ValueError("its counts are not run-length encoded")
        value, bit_count = value | (code & 0x1F) << bit_count, bit_count + 5
        if not code & 0x20:
            value -= 1 << bit_count if code & 0x10 else 0
            counts.append(value + counts[-2] if len(counts) > 2 else value)
            value = bit_count = 0
    return counts
