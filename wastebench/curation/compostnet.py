"""CompostNet on Patrizi et al.'s split, with their littered test set."""

from pathlib import Path

from ..datasets.image_files import list_image_files
from ..datasets.image_record import ImageRecord
from ..datasets.manifest import Manifest
from .duplicate_removal import Curation, name_groups, read_pairs


def _list_images(source: Path) -> list[ImageRecord]:
    """`source` holds ds_clean_7, test_realistic_7, and splits/{train,val,test}.txt with one CLASS/FILE per line."""
    images = [
        ImageRecord(f"ds_clean_7/{line}", source / "ds_clean_7" / line, line.partition("/")[0], split)
        for split in ("train", "val", "test")
        for line in (source / "splits" / f"{split}.txt").read_text().split()
    ]
    return images + [
        ImageRecord(file.relative_to(source).as_posix(), file, file.parent.name, "littered")
        for file in list_image_files(source / "test_realistic_7")
    ]


def curate_without_duplicates(source: Path) -> Curation:
    curation = Curation.from_images(_list_images(source), 2_751 + 113)
    curation.remove_conflicts()
    curation.remove_exact_duplicates()
    curation.remove_leaks(curation.scan.get_duplicate_groups(), "near copy of")
    return curation


def build_compostnet(source: Path, card_directory: Path) -> tuple[Manifest, dict[str, str]]:
    curation = curate_without_duplicates(source)
    object_groups = curation.scan.get_duplicate_groups(read_pairs(card_directory))
    curation.remove_leaks(object_groups, "same object as")
    return curation.to_manifest(name_groups(curation.filter_groups(object_groups))), curation.removed


def build_backgrounds(source: Path, card_directory: Path) -> tuple[Manifest, dict[str, str]]:
    """`source` holds the directory `backgrounds`."""
    files = list_image_files(source / "backgrounds")
    curation = Curation.from_images(
        [ImageRecord(f"backgrounds/{file.name}", file, "background", "train") for file in files], 16
    )
    return curation.to_manifest(name_groups(curation.scan.get_duplicate_groups())), curation.removed


def build_trashnet(source: Path, card_directory: Path) -> tuple[Manifest, dict[str, str]]:
    """`source` holds dataset-resized and upstream's one-indexed-files-notrash_{train,val,test}.txt."""
    images = []
    for split in ("train", "val", "test"):
        for name in (source / f"one-indexed-files-notrash_{split}.txt").read_text().split()[::2]:
            label = name.removesuffix(".jpg").rstrip("0123456789")
            path = f"dataset-resized/{label}/{name}"
            images.append(ImageRecord(path, source / path, label, split))
    curation = Curation.from_images(images, 2_527)
    curation.remove_conflicts()
    # Nothing else is removed, so that results are comparable with the many papers that use this split.
    return curation.to_manifest(name_groups([[name] for name in curation.images])), curation.removed
