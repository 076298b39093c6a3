"""WaRP-C's crops from a sorting plant's conveyor, split by the day on which they were recorded."""

import re
from datetime import datetime, timedelta
from itertools import pairwise
from pathlib import Path

from ..auditing.duplicates import create_disjoint_set
from ..datasets.image_files import list_image_files
from ..datasets.image_record import ImageRecord
from ..datasets.manifest import Manifest
from .duplicate_removal import Curation

IMAGE_COUNT = 8_823 + 1_551
# A night's recording continues past midnight, so its two dates are in one split.
SPLIT_DATES = {
    "train": ("12-Sep", "13-Sep", "27-Oct", "28-Oct"),
    "val": ("10-Sep", "05-Nov"),
    "test": ("11-Sep", "19-Oct", "20-Oct"),
    "spring": ("25-Jan", "03-Mar", "04-Mar", "24-Mar", "25-Mar", "20-Apr", "21-Apr"),
}
MAX_FRAME_GAP = timedelta(seconds=10)  # within a group
TIMESTAMP = re.compile(r"(\d\d-[A-Z][a-z]{2})_\d\d-\d\d-\d\d")


def _match_timestamp(path: str) -> re.Match[str]:
    match = TIMESTAMP.search(path)
    assert match, path
    return match


def parse_frame_time(path: str) -> datetime:
    """File names have no year, so the year is arbitrary."""
    return datetime.strptime(f"2001 {_match_timestamp(path)[0]}", "%Y %d-%b_%H-%M-%S")


def build_warp(source: Path, card_directory: Path) -> tuple[Manifest, dict[str, str]]:
    """`source` holds Warp-C/{train,test}_crops/COARSE_CLASS/CLASS/."""
    splits = {date: split for split, dates in SPLIT_DATES.items() for date in dates}
    records = [
        ImageRecord(file.relative_to(source).as_posix(), file, file.parent.name, splits[_match_timestamp(file.name)[1]])
        for file in list_image_files(source / "Warp-C")
    ]
    curation = Curation.from_images(records, IMAGE_COUNT)
    curation.remove_conflicts()
    curation.remove_exact_duplicates()
    curation.remove_leaks(curation.scan.get_duplicate_groups(), "near copy of")
    times = {name: parse_frame_time(name) for name in curation.images}
    groups = create_disjoint_set(curation.images, curation.filter_groups(curation.scan.get_duplicate_groups()))
    for earlier, later in pairwise(sorted(times, key=times.__getitem__)):
        if times[later] - times[earlier] <= MAX_FRAME_GAP:
            groups.merge(earlier, later)
    named = {_match_timestamp(min(names, key=times.__getitem__))[0]: sorted(names) for names in groups.subsets()}
    return curation.to_manifest(named), curation.removed
