"""RealWaste's nine classes, split so that the images of one object stay together."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from ..auditing.duplicates import create_disjoint_set
from ..datasets.image_files import list_image_files
from ..datasets.image_record import ImageRecord
from ..datasets.manifest import Manifest
from ..datasets.splits import split_groups
from ..ingest.resolver import resolve_dataset
from .duplicate_removal import Curation, name_groups, read_pairs

IMAGE_COUNT = 4_752
SPLIT_FRACTIONS = {"train": 0.6, "test": 0.25, "val": 0.15}
MAX_GROUP_SIZE = 30  # or pairs would chain most of a class into one group
REVIEWED_PAIRS_FILE = "reviewed-views.csv"  # from a visual review of the most similar pairs across the split


def list_images(source: Path) -> list[ImageRecord]:
    return [
        ImageRecord(file.relative_to(source).as_posix(), file, file.parent.name.lower().replace(" ", "_"))
        for file in list_image_files(source / "RealWaste")
    ]


def list_wild_groups(curation: Curation) -> list[list[str]]:
    """Images are matched by hash, because `wild` has a mirror's file names."""
    ids = {curation.scan.hashes[name]: name for name in curation.images}
    groups: dict[str, list[str]] = {}
    for row in resolve_dataset("wild@1").manifest.rows:
        if row.sha256 in ids:
            groups.setdefault(row.group, []).append(ids[row.sha256])
    return list(groups.values())


def merge_groups(
    names: Iterable[str], fixed_groups: Iterable[Sequence[str]], pairs: Iterable[tuple[str, str]], max_size: int
) -> list[list[str]]:
    """Merges all of `fixed_groups`, then each of `pairs` in order, unless its group would exceed `max_size`."""
    groups = create_disjoint_set(names, fixed_groups)
    for first, second in pairs:
        if groups.subset_size(first) + groups.subset_size(second) <= max_size:
            groups.merge(first, second)
    return [sorted(members) for members in groups.subsets()]


def build_realwaste(source: Path, card_directory: Path) -> tuple[Manifest, dict[str, str]]:
    """`source` holds RealWaste/CLASS/."""
    curation = Curation.from_images(list_images(source), IMAGE_COUNT)
    pairs = read_pairs(card_directory)
    fixed_groups = [*curation.scan.get_duplicate_groups(), *list_wild_groups(curation)]
    groups = name_groups(merge_groups(curation.images, fixed_groups, pairs, MAX_GROUP_SIZE))
    labels = {group: [curation.images[name].label for name in names] for group, names in groups.items()}
    splits = split_groups(labels, SPLIT_FRACTIONS)
    for group, names in groups.items():
        for name in names:
            curation.images[name] = curation.images[name]._replace(split=splits[group])
    # The size limit leaves some pairs in different groups, and so possibly in different splits.
    for pair in [*pairs, *read_pairs(card_directory, REVIEWED_PAIRS_FILE)]:
        curation.remove_leaks([list(pair)], "possibly the same object as")
    return curation.to_manifest(groups), curation.removed
