"""Hashes of an export's training images, with which `test` excludes them where the run is not stored."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self
from zipfile import BadZipFile

import cv2
import numpy as np

from ..auditing.training_overlap import DUPLICATE, LOCAL_GROUP, SAME_GROUP, IndexedImages, Overlap, find_nearest
from ..datasets.manifest import Row
from ..images.decoding import decode_image
from ..utils.errors import WastebenchError
from ..utils.files import hash_json

FREQUENCY_COUNT = 11  # per axis; the perceptual hash is the sign of each such DCT coefficient
MAX_HAMMING_DISTANCE = 10  # 99% of resized and recompressed copies are within 6, and the median other image at 38
MIN_CONTRAST = 2  # standard deviation, of 255; the signs of a blank image are noise
UNKNOWN_ID = "a training image"


@dataclass(frozen=True)
class TrainingDigests:
    keys: np.ndarray  # uint64 digests of the files and of the given groups
    perceptual_hashes: np.ndarray  # packed bits, one row per image

    @classmethod
    def compute(cls, image_sets: Sequence[tuple[IndexedImages, str]]) -> Self:
        """Each of `image_sets` has the key of its source dataset."""
        keys = {
            key
            for images, source in image_sets
            for row in images.rows
            for key in (_digest(row.sha256), *_list_group_keys(images, row, source))
        }
        hashes = [bits for images, _ in image_sets for bits in _compute_perceptual_hashes(images).values()]
        bits = np.array(hashes, bool).reshape(-1, FREQUENCY_COUNT**2)
        return cls(np.array(sorted(keys), np.uint64), np.unique(np.packbits(bits, axis=1), axis=0))

    def find_overlaps(self, test: IndexedImages, source: str, use_groups: bool) -> dict[str, Overlap]:
        keys, duplicates = set(self.keys.tolist()), self._find_near_duplicates(test)
        overlaps = {
            row.id: Overlap(DUPLICATE, UNKNOWN_ID)
            for row in test.rows
            if _digest(row.sha256) in keys or duplicates & {row.sha256, row.image_key}
        }
        if use_groups:
            excluded_groups = {test.get_group(row) for row in test.rows if row.id in overlaps} - {""}
            for row in test.rows:
                if test.get_group(row) in excluded_groups or keys.intersection(_list_group_keys(test, row, source)):
                    overlaps.setdefault(row.id, Overlap(SAME_GROUP, UNKNOWN_ID))
        return overlaps

    def _find_near_duplicates(self, test: IndexedImages) -> set[str]:
        if not (len(self.perceptual_hashes) and (hashes := _compute_perceptual_hashes(test))):
            return set()
        training_bits = np.unpackbits(self.perceptual_hashes, axis=1, count=FREQUENCY_COUNT**2)
        # Between vectors of 0 and 1, the squared distance is the Hamming distance.
        distances, _ = find_nearest(np.array(list(hashes.values()), np.float32), training_bits.astype(np.float32))
        return {key for key, distance in zip(hashes, distances, strict=True) if distance <= MAX_HAMMING_DISTANCE}

    def save(self, file: Path) -> None:
        np.savez(file, keys=self.keys, perceptual_hashes=self.perceptual_hashes)

    @classmethod
    def load(cls, file: Path) -> Self:
        try:
            with np.load(file) as stored:
                return cls(stored["keys"], stored["perceptual_hashes"])
        except ValueError, KeyError, EOFError, BadZipFile:
            raise WastebenchError(f"{file} is corrupt. Export the run again.") from None


def _digest(*parts: str) -> int:
    return int(hash_json(*parts)[:16], 16)


def _list_group_keys(images: IndexedImages, row: Row, source: str) -> list[int]:
    """A given group matches within its dataset and, if its value is distinctive, between custom datasets."""
    if not (group := images.get_group(row)):
        return []
    scopes = [source, ""] if images.is_custom and not LOCAL_GROUP.fullmatch(group) else [source]
    return [_digest(scope, group) for scope in scopes]


def _compute_perceptual_hashes(images: IndexedImages) -> dict[str, np.ndarray]:
    """Return the hash of each preview that is not blank, by key."""
    hashes = {}
    for key, preview in images.previews.items():
        grey = cv2.cvtColor(decode_image(preview), cv2.COLOR_RGB2GRAY).astype(np.float32)
        if grey.std() >= MIN_CONTRAST:
            hashes[key] = cv2.dct(grey)[:FREQUENCY_COUNT, :FREQUENCY_COUNT].ravel() > 0
    return hashes
