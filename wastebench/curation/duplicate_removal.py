"""Removes duplicates and leaks from upstream data, and matches keypoints to detect images of one object."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from ..auditing.duplicates import ScanResult, scan_images
from ..datasets.image_record import ImageRecord
from ..datasets.manifest import Manifest, Row
from ..datasets.splits import SPLIT_PRECEDENCE
from ..images.decoding import decode_image
from ..utils.errors import WastebenchError, format_truncated_list
from ..utils.files import write_text
from ..utils.tables import read_table

LABEL_CONFLICT = "copies carry different labels"
PAIRS_FILE = "views.csv"


@dataclass
class Curation:
    """Upstream's remaining images by id, and the reason for every removal, as written to removed.csv."""

    images: dict[str, ImageRecord]
    scan: ScanResult
    removed: dict[str, str]

    @classmethod
    def from_images(
        cls, images: Sequence[ImageRecord], expected_count: int, removed: Mapping[str, str] | None = None
    ) -> Curation:
        removed = dict(removed or {})
        if len(images) != expected_count:
            raise WastebenchError(f"Expected upstream's {expected_count:,} images, not {len(images):,}.")
        images = sorted((image for image in images if image.id not in removed), key=lambda image: image.id)
        scan = scan_images(images, match_transforms=False)
        if scan.unreadable:
            raise WastebenchError(f"Unreadable: {format_truncated_list(scan.unreadable)}.")
        return cls({image.id: image for image in images}, scan, removed)

    def remove(self, names: Sequence[str], reason: str) -> None:
        for name in names:
            if self.images.pop(name, None):
                self.removed[name] = reason

    def filter_groups(self, groups: list[list[str]]) -> list[list[str]]:
        """Returns the images of `groups` that were not removed, ordered by split: test, val, then train."""
        filtered = ([name for name in names if name in self.images] for names in groups)
        return [sorted(names, key=lambda name: (self._get_split_rank(name), name)) for names in filtered if names]

    def _get_split_rank(self, name: str) -> int:
        split = self.images[name].split
        return SPLIT_PRECEDENCE.index(split) if split in SPLIT_PRECEDENCE else 0

    def remove_conflicts(self, groups: list[list[str]] | None = None) -> None:
        """Removes every group with several labels. `groups` defaults to the exact and near duplicates."""
        for names in self.filter_groups(self.scan.get_duplicate_groups() if groups is None else groups):
            if len({self.images[name].label for name in names}) > 1:
                self.remove(names, LABEL_CONFLICT)

    def remove_exact_duplicates(self) -> None:
        for representative, *duplicates in self.filter_groups(self.scan.get_exact_groups()):
            self.remove(duplicates, f"exact copy of {representative}")

    def remove_leaks(self, groups: list[list[str]], relation: str) -> None:
        """Removes the images that are not in the same split as their group's first image."""
        for representative, *others in self.filter_groups(groups):
            split = self.images[representative].split
            self.remove([name for name in others if self.images[name].split != split], f"{relation} {representative}")

    def to_manifest(self, groups: Mapping[str, Sequence[str]], splits: Mapping[str, str] | None = None) -> Manifest:
        """`splits` maps group names to splits. Without it, images keep upstream's split."""
        return Manifest.from_rows(
            Row(name, self.scan.hashes[name], image.label, splits[group] if splits else image.split, group)
            for group, names in groups.items()
            for name in names
            if (image := self.images.get(name))
        )


def name_groups(groups: list[list[str]]) -> dict[str, list[str]]:
    return {Path(min(names)).stem: names for names in groups}


class ImagePair(NamedTuple):
    """Two images of one object. Pairs are stored because features differ between machines and manifests must not."""

    first: str
    second: str
    cosine: float
    keypoints: int = 0


def read_pairs(card_directory: Path, file_name: str = PAIRS_FILE) -> list[tuple[str, str]]:
    columns = read_table(card_directory / file_name, ("first", "second")).columns
    return list(zip(columns["first"], columns["second"], strict=True))


def write_pairs(card_directory: Path, pairs: Sequence[ImagePair]) -> None:
    lines = [f"{pair.first},{pair.second},{pair.cosine:.3f},{pair.keypoints}\n" for pair in pairs]
    write_text(card_directory / PAIRS_FILE, "".join(["first,second,cosine,keypoints\n", *lines]))


def compute_cosines(features: np.ndarray) -> np.ndarray:
    """Returns the pairwise cosine similarities of the rows of `features`, with a zero diagonal."""
    normalized = features / np.linalg.norm(features, axis=1, keepdims=True)
    return np.asarray(normalized @ normalized.T - np.eye(len(normalized)))


class Keypoints(NamedTuple):
    points: np.ndarray
    descriptors: np.ndarray | None

    @classmethod
    def from_bytes(cls, data: bytes) -> Keypoints:
        grey = cv2.cvtColor(decode_image(data), cv2.COLOR_RGB2GRAY)
        points, descriptors = cv2.ORB.create(600, fastThreshold=10).detectAndCompute(grey, None)
        return cls(np.array([point.pt for point in points], np.float32), descriptors)

    def count_inliers(self, other: Keypoints, min_matches: int) -> int:
        """Counts the RANSAC inliers of a homography, or returns 0 if fewer than `min_matches` keypoints match."""
        if self.descriptors is None or other.descriptors is None or len(other.descriptors) < 2:
            return 0
        neighbours = cv2.BFMatcher(cv2.NORM_HAMMING).knnMatch(self.descriptors, other.descriptors, 2)
        matches = {best.trainIdx: best.queryIdx for best, second in neighbours if best.distance < 0.8 * second.distance}
        if len(matches) < min_matches:
            return 0
        _, inliers = cv2.findHomography(self.points[list(matches.values())], other.points[list(matches)], cv2.RANSAC, 5)
        return 0 if inliers is None else int(inliers.sum())
