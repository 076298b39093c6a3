"""Reads Pascal VOC annotations, one XML file per source image. Each box becomes one image of the dataset."""

import re
from collections.abc import Iterable, Iterator, Mapping
from functools import cache, partial
from pathlib import Path
from xml.etree import ElementTree

from ..auditing.split_names import detect_directory_splits, get_parent_directory
from ..datasets.image_files import strip_image_suffix
from ..datasets.image_record import BoundingBox, ImageRecord, create_box
from ..utils.errors import WastebenchError, format_truncated_list
from ..utils.tables import read_text
from .annotation_files import MAX_SIDECAR_BYTES, AnnotationListing, get_base_name
from .listing import WARNING_PREFIX, assign_box_ids, format_count

ROOT_TAG_PATTERN = re.compile(r"<annotation[\s>]", re.IGNORECASE)
MASK_PATH_PATTERN = re.compile(r"(?:^|/)Segmentation(?:Class|Object)", re.IGNORECASE)
CORNER_TAGS = ("xmin", "ymin", "xmax", "ymax")


def list_voc(files: Mapping[str, Path], images: Mapping[str, Path]) -> AnnotationListing | None:
    if not (names := [name for name in files if name.casefold().endswith(".xml")]):
        return None
    finder = _ImageFinder(images)
    splits = detect_directory_splits({get_parent_directory(name) for name in (*names, *images)})
    records, orphans = [], []
    file_by_image: dict[str, str] = {}
    for name in names:
        if (root := _parse_xml(files[name], _get_stem(name[:-4]) in finder.by_stem)) is None:
            continue
        if not (image_id := finder.find_image(name, root.findtext("filename", "").strip())):
            orphans.append(name)
            continue
        if (first_file := file_by_image.setdefault(image_id, name)) != name:
            raise WastebenchError(f"{first_file} and {name} both have boxes for {image_id}. Move one of them out.")
        split = splits[get_parent_directory(image_id)] or splits[get_parent_directory(name)]
        records += [
            ImageRecord(image_id, images[image_id], label, split, box=box)
            for label, box in _parse_objects(root, files[name])
        ]
    if not records and not orphans:
        return None
    orphan_text = f"{format_count(len(orphans), 'XML file')} with no image: {format_truncated_list(orphans, 3)}"
    if not records:
        raise WastebenchError(f"Found {orphan_text}. Name each Pascal VOC file after its image, or move it out.")
    return AnnotationListing(
        list(assign_box_ids(records)),
        f"Pascal VOC boxes in {format_count(len(file_by_image), 'XML file')}; each box is an image",
        "the directories",
        notes=[f"{WARNING_PREFIX}ignored {orphan_text}"] if orphans else [],
        used_files={*file_by_image.values(), *orphans},
    )


def _get_stem(path: str) -> str:
    return strip_image_suffix(get_base_name(path.replace("\\", "/")))


def _parse_xml(file: Path, is_sidecar: bool) -> ElementTree.Element | None:
    """Return the root of `file` with its tags in lower case, or None if it is not a Pascal VOC file."""
    try:
        text = read_text(file, MAX_SIDECAR_BYTES)
    except WastebenchError:
        if is_sidecar:
            raise
        return None
    if not ROOT_TAG_PATTERN.search(text):
        return None
    # Without entities, the tree is no larger than the text and refers to no other file.
    if "<!ENTITY" in text or "<!ATTLIST" in text:
        raise WastebenchError(f"{file} declares XML entities or attribute defaults. Remove its DOCTYPE.")
    try:
        root = ElementTree.fromstring(text.lstrip())
    except ElementTree.ParseError as error:
        raise WastebenchError(f"{file} is not valid XML: {error}. Correct it, or move it out.") from None
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].casefold()
    return root if root.tag == "annotation" else None


class _ImageFinder:
    """Finds the image of an XML file: the one with the same stem whose directory shares the most components."""

    def __init__(self, images: Iterable[str]) -> None:
        self.by_stem: dict[str, dict[str, list[str]]] = {}  # then by directory
        for name in images:
            if not MASK_PATH_PATTERN.search(name):
                self.by_stem.setdefault(_get_stem(name), {}).setdefault(get_parent_directory(name), []).append(name)
        directories = {directory for by_directory in self.by_stem.values() for directory in by_directory}
        self._list_nearest = cache(partial(_select_nearest, candidates=directories))

    def find_image(self, name: str, stated_name: str) -> str | None:
        """`stated_name` is only a fallback, because it is stale in renamed files."""
        if not (by_directory := self.by_stem.get(_get_stem(name[:-4])) or self.by_stem.get(_get_stem(stated_name))):
            return None
        directory = get_parent_directory(name)
        if directory in by_directory:
            nearest = {directory}
        else:
            nearest = by_directory.keys() & self._list_nearest(directory) or _select_nearest(directory, by_directory)
        matches = sorted(image for parent in nearest for image in by_directory[parent])
        matches = [image for image in matches if get_base_name(image) == stated_name.casefold()] or matches
        if len(matches) > 1:
            raise WastebenchError(f"{name} could describe {format_truncated_list(matches, 3)}. Rename one of them.")
        return matches[0]


def _select_nearest(directory: str, candidates: Iterable[str]) -> set[str]:
    components = set(directory.split("/"))
    scores = {candidate: len(components.intersection(candidate.split("/"))) for candidate in candidates}
    max_score = max(scores.values())
    return {candidate for candidate, score in scores.items() if score == max_score}


def _parse_objects(root: ElementTree.Element, file: Path) -> Iterator[tuple[str, BoundingBox]]:
    for number, element in enumerate(root.iterfind("object"), 1):
        try:
            width, height = (_parse_number(root.findtext(f"size/{tag}") or "0") for tag in ("width", "height"))
            corners = [_parse_number(element.findtext(f"bndbox/{tag}", "")) for tag in CORNER_TAGS]
            rotation = _parse_number(element.findtext("attributes/attribute[name='rotation']/value") or "0")  # CVAT
            box = create_box(corners, (width, height), rotation)
            if not (label := element.findtext("name", "").strip()):
                raise ValueError
        except ValueError:
            raise WastebenchError(
                f"{file}, object {number}: it needs a name, and numbers in the size and in the bndbox's "
                f"{', '.join(CORNER_TAGS)}."
            ) from None
        yield label, box


def _parse_number(text: str) -> float:
    return float(text.replace(",", "."))
