"""Sekar's Kaggle images, split again as Nnamoko et al. did, but before any augmentation."""

from pathlib import Path

from PIL import Image

from ..datasets.image_files import list_image_files
from ..datasets.image_record import ImageRecord
from ..datasets.manifest import Manifest
from ..datasets.splits import split_groups
from .duplicate_removal import Curation, name_groups

LABELS = {"O": "organic", "R": "recyclable"}
SPLIT_FRACTIONS = {"train": 0.6, "test": 0.25, "val": 0.15}


def build_sekar(source: Path, card_directory: Path) -> tuple[Manifest, dict[str, str]]:
    """`source` holds DATASET/TRAIN and DATASET/TEST."""
    files = [file for part in ("TEST", "TRAIN") for file in list_image_files(source / "DATASET" / part)]
    records = [ImageRecord(file.relative_to(source).as_posix(), file, LABELS[file.parent.name]) for file in files]
    not_rgb = {image.id: "not RGB" for image, file in zip(records, files, strict=True) if _read_mode(file) != "RGB"}
    curation = Curation.from_images(records, 25_077, not_rgb)
    curation.remove_conflicts()
    curation.remove_exact_duplicates()
    groups = name_groups(curation.filter_groups(curation.scan.get_duplicate_groups()))
    labels = {group: [curation.images[name].label for name in names] for group, names in groups.items()}
    return curation.to_manifest(groups, split_groups(labels, SPLIT_FRACTIONS, seed=0)), curation.removed


def _read_mode(file: Path) -> str:
    with Image.open(file) as image:
        return image.mode
