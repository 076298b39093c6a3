"""CompostNet's training images, tested on images from a landfill (RealWaste) and on litter in the street (TACO)."""

from collections.abc import Iterator
from pathlib import Path

from ..datasets.image_files import list_image_files
from ..datasets.image_record import BoundingBox, ImageRecord
from ..datasets.manifest import Manifest, Row
from ..datasets.splits import split_groups
from ..ingest.resolver import resolve_dataset
from ..utils.tables import read_table
from . import taco
from .duplicate_removal import Curation, read_pairs

LANDFILL_CLASSES = {"Glass": "glass", "Metal": "metal", "Natural": "compost", "Paper": "paper", "Plastic": "plastic"}
LANDFILL_IMAGE_COUNT = 3_067
VAL_FRACTION = 0.2


def list_street_crops(source: Path, card_directory: Path) -> tuple[dict[str, list[Row]], dict[str, str]]:
    """Returns the crops by image path, without hash, split or group, and the reason for every excluded object."""
    table = read_table(card_directory / "taco-classes.csv", ("category", "class", "left_out")).columns
    labels = dict(zip(table["category"], table["class"], strict=True))
    reasons = dict(zip(table["category"], table["left_out"], strict=True))
    crops: dict[str, list[Row]] = {}
    removed = {}

    def get_removal_reason(category: str, box: BoundingBox, link: taco.ImageLink) -> str:
        other_boxes = (other for name, other in link.image.objects if labels[name] != labels[category])
        if not link.is_confident:
            return "its photo can't be told from others of that name"
        if not labels[category]:
            return f"{category}: {reasons[category]}"
        if taco.is_too_small(box):
            return "too small"
        if taco.has_overlap(box, other_boxes):
            return "shares its box with an object of another class"
        return ""

    for link in taco.link_images(source):
        for number, (category, box) in enumerate(link.image.objects, 1):
            if reason := get_removal_reason(category, box, link):
                removed[f"{link.image.name}#{number}"] = reason
            else:
                crop = box.crop((taco.IMAGE_SIZE, taco.IMAGE_SIZE))
                assert crop
                crops.setdefault(link.path, []).append(Row(f"{link.path}#{number}", "", labels[category], "", "", crop))
    return crops, removed


def list_landfill_images(source: Path) -> list[ImageRecord]:
    return [
        ImageRecord(file.relative_to(source).as_posix(), file, label, "landfill")
        for name, label in LANDFILL_CLASSES.items()
        for file in list_image_files(source / "RealWaste" / name)
    ]


def build_wild(source: Path, card_directory: Path) -> tuple[Manifest, dict[str, str]]:
    """`source` holds RealWaste, the export of TACO's images, and TACO's original annotations.json."""
    crops, removed = list_street_crops(source, card_directory)
    street = [ImageRecord(path, source / path, split="street") for path in crops]
    curation = Curation.from_images([*list_landfill_images(source), *street], LANDFILL_IMAGE_COUNT + len(street))
    curation.remove_conflicts()
    curation.remove_exact_duplicates()
    groups = curation.filter_groups(curation.scan.get_duplicate_groups(read_pairs(card_directory)))
    rows = list(resolve_dataset("compostnet@1").get_split("train"))
    for test_set in ("landfill", "street"):
        members = {
            Path(min(names)).stem: [row for name in names for row in _iterate_rows(curation, name, crops)]
            for names in groups
            if curation.images[names[0]].split == test_set
        }
        labels = {group: [row.label for row in group_rows] for group, group_rows in members.items()}
        splits = split_groups(labels, {test_set: 1 - VAL_FRACTION, "val": VAL_FRACTION})
        rows += [
            row._replace(split=splits[group], group=group)
            for group, group_rows in members.items()
            for row in group_rows
        ]
    return Manifest.from_rows(rows), removed | curation.removed


def _iterate_rows(curation: Curation, path: str, crops: dict[str, list[Row]]) -> Iterator[Row]:
    for row in crops.get(path) or [Row(path, "", curation.images[path].label, "", "")]:
        yield row._replace(sha256=curation.scan.hashes[path])
