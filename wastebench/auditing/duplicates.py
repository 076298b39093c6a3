"""Finds exact and near-duplicate images: resized, recompressed, mirrored, rotated by 90° or converted to greyscale.

Approximate nearest-neighbour search over DCT descriptors, with random projection trees, proposes candidate pairs in O(n
log n) time. Each pair is then verified on high-frequency detail and on colour, which distinguishes two plain objects on
a white background.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise, product
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import cv2
import numpy as np

from ..datasets.image_index import encode_preview
from ..datasets.image_record import ImageRecord
from ..images.decode_cache import open_thumbnail
from ..images.decoding import UnreadableImageError, decode_image
from ..utils.console import create_progress_bar
from ..utils.files import hash_bytes
from ..utils.hardware import cores, map_in_processes, map_in_threads
from .projection_trees import iterate_tree_leaves
from .similarity import compute_colour_descriptor

if TYPE_CHECKING:
    from scipy.cluster.hierarchy import DisjointSet

FREQUENCY_COUNT = 10
TREE_COUNT, MAX_NEIGHBOURS = 12, 8
MIN_COARSE_SIMILARITY = 0.95
COARSE_SIZE, DETAIL_SIZE = 32, 64
MAX_GREYSCALE_CHROMA = 2  # of 255
MAX_CACHED_DETAILS = 20_000  # 12 kB each
# From these counts, threads lose more time to the GIL than processes take to start.
MIN_PROCESS_POOL_CORES, MIN_PROCESS_POOL_IMAGES = 4, 4000

_ROW, _COLUMN = np.indices((FREQUENCY_COUNT, FREQUENCY_COUNT)).reshape(2, -1)
# Weight by frequency, so that the low frequencies don't dominate the descriptor.
_WEIGHTS = np.hypot(_ROW, _COLUMN).astype(np.float32)
# Mirroring an image only flips the signs of its odd frequencies.
_MIRRORS = [
    ((-1.0) ** (_ROW * vertical + _COLUMN * horizontal)).astype(np.float32)
    for vertical in (0, 1)
    for horizontal in (0, 1)
]
# Transposing an image transposes its coefficients. With the mirrors, that gives all 90° rotations.
_TRANSPOSED = _COLUMN * FREQUENCY_COUNT + _ROW

_Bands = tuple[np.ndarray, np.ndarray]  # low-pass colour and high-pass greyscale


class ImageMetadata(NamedTuple):
    """Properties of an image file, collected while it is decoded for the scan."""

    size: tuple[int, int]
    orientation: int
    capture_time: str
    camera: str
    is_truncated: bool
    colour_descriptor: bytes
    preview: bytes


class _ImageScan(NamedTuple):
    sha256: str
    metadata: ImageMetadata
    descriptor: np.ndarray
    detail: np.ndarray | None


@dataclass(frozen=True)
class ScanResult:
    """`hashes` and `metadata` cover the readable images, by id. `near_pairs` links duplicates whose bytes differ."""

    hashes: dict[str, str]
    metadata: dict[str, ImageMetadata]
    unreadable: dict[str, str]
    near_pairs: list[tuple[str, str]]

    def select(self, ids: set[str]) -> ScanResult:
        groups = ([name for name in group if name in ids] for group in self.get_duplicate_groups())
        return ScanResult(
            {name: digest for name, digest in self.hashes.items() if name in ids},
            {name: metadata for name, metadata in self.metadata.items() if name in ids},
            {name: cause for name, cause in self.unreadable.items() if name in ids},
            [pair for group in groups for pair in pairwise(group) if self.hashes[pair[0]] != self.hashes[pair[1]]],
        )

    def get_exact_groups(self) -> list[list[str]]:
        by_hash: dict[str, list[str]] = {}
        for name, digest in self.hashes.items():
            by_hash.setdefault(digest, []).append(name)
        return sorted(sorted(names) for names in by_hash.values() if len(names) > 1)

    def get_duplicate_groups(self, extra_links: Iterable[Sequence[str]] = ()) -> list[list[str]]:
        """Partition the readable ids into groups of duplicates, also merging the ids in each of `extra_links`."""
        return list_subsets(
            create_disjoint_set(self.hashes, [*self.get_exact_groups(), *self.near_pairs, *extra_links])
        )


def create_disjoint_set(ids: Iterable[str], links: Iterable[Sequence[str]] = ()) -> DisjointSet:
    """Return a disjoint set of `ids` in which the members of each of `links` are merged."""
    from scipy.cluster.hierarchy import DisjointSet  # slow to import

    disjoint_set = DisjointSet(ids)
    for link in links:
        for first, second in pairwise(link):
            disjoint_set.merge(first, second)
    return disjoint_set


def list_subsets(disjoint_set: DisjointSet) -> list[list[str]]:
    return sorted(map(sorted, disjoint_set.subsets()))


def scan_images(images: Sequence[ImageRecord], *, match_transforms: bool = True) -> ScanResult:
    """Hash and decode each of `images` once, and find the duplicates among them.

    `match_transforms=False` omits 90° rotations and greyscale copies, which reproduces the published manifests.
    """
    hashes, metadata, unreadable = {}, {}, {}
    unique_images: dict[str, ImageRecord] = {}
    details: dict[int, np.ndarray] = {}
    descriptors = np.empty((len(images), FREQUENCY_COUNT**2), np.float32)
    with create_progress_bar("Reading images", len(images)) as bar:
        is_large = cores() >= MIN_PROCESS_POOL_CORES and len(images) >= MIN_PROCESS_POOL_IMAGES
        use_processes = is_large and all(isinstance(image.source, Path) for image in images)
        map_in_parallel = map_in_processes if use_processes else map_in_threads
        # Small chunks keep every core busy on a dataset of a few large images.
        scans = map_in_parallel(_scan_image, images, min(32, 1 + len(images) // 64))
        for image, scan in zip(images, scans, strict=True):
            if isinstance(scan, str):
                unreadable[image.id] = scan
            else:
                hashes[image.id], metadata[image.id] = scan.sha256, scan.metadata
                if scan.sha256 not in unique_images:
                    descriptors[len(unique_images)] = scan.descriptor
                    if scan.detail is not None and len(details) < MAX_CACHED_DETAILS:
                        details[len(unique_images)] = scan.detail
                    unique_images[scan.sha256] = image
            bar.update()
    pairs = sorted(find_similar_pairs(descriptors[: len(unique_images)], match_transforms))
    near_pairs = list(_verify_pairs(pairs, list(unique_images.values()), details, match_transforms))
    return ScanResult(hashes, metadata, unreadable, near_pairs)


def _scan_image(image: ImageRecord) -> _ImageScan | str:
    """Return the hash, metadata and descriptor of `image`, or the reason that it is unreadable."""
    try:
        data = image.read()
        thumbnail = open_thumbnail(data, digest := hash_bytes(data), COARSE_SIZE)
    except UnreadableImageError as error:
        return str(error)
    except OSError as error:
        return f"it can't be opened ({error.strerror})"
    coarse = thumbnail.to_array((COARSE_SIZE, COARSE_SIZE))
    grey = cv2.cvtColor(coarse, cv2.COLOR_RGB2GRAY)
    descriptor = cv2.dct(grey.astype(np.float32))[:FREQUENCY_COUNT, :FREQUENCY_COUNT].ravel() * _WEIGHTS
    # A large image is slow to decode again, and a second decode would give the same detail pixels.
    is_large = min(thumbnail.size) >= 16 * DETAIL_SIZE
    return _ImageScan(
        digest,
        ImageMetadata(
            thumbnail.size,
            thumbnail.orientation,
            thumbnail.capture_time,
            thumbnail.camera,
            thumbnail.is_truncated,
            compute_colour_descriptor(coarse),
            encode_preview(thumbnail),
        ),
        descriptor / max(float(np.linalg.norm(descriptor)), 1.0),
        thumbnail.to_array((DETAIL_SIZE, DETAIL_SIZE)) if is_large else None,
    )


def _verify_pairs(
    pairs: list[tuple[int, int]], images: list[ImageRecord], details: dict[int, np.ndarray], match_transforms: bool
) -> Iterator[tuple[str, str]]:
    """Yield the ids of the candidate `pairs` that are duplicates, skipping pairs that are already connected."""

    @lru_cache(maxsize=1024)
    def get_bands(index: int) -> _Bands:
        return _split_frequency_bands(
            details[index] if index in details else decode_image(images[index].read(), (DETAIL_SIZE, DETAIL_SIZE))
        )

    is_match = _is_transformed_duplicate if match_transforms else _is_near_duplicate
    duplicates = create_disjoint_set(images[index].id for pair in pairs for index in pair)
    # Frames of a static video give many candidate pairs, of which a few connect them all.
    pending_pairs = (pair for pair in pairs if not duplicates.connected(images[pair[0]].id, images[pair[1]].id))
    for (first, second), is_duplicate in map_in_threads(
        lambda pair: (pair, is_match(*map(get_bands, pair))), pending_pairs, 16
    ):
        if is_duplicate:
            duplicates.merge(images[first].id, images[second].id)
            yield images[first].id, images[second].id


def find_similar_pairs(descriptors: np.ndarray, match_rotations: bool = True) -> set[tuple[int, int]]:
    """Return the index pairs of `descriptors` with a high cosine similarity under some mirroring or rotation."""
    pairs: set[tuple[int, int]] = set()
    # Magnitudes that are invariant to mirroring and, if `match_rotations`, to transposition.
    unmirrored = np.hypot(descriptors, descriptors[:, _TRANSPOSED]) / 2**0.5 if match_rotations else np.abs(descriptors)
    for leaf in iterate_tree_leaves(unmirrored, TREE_COUNT):
        # The similarity of the magnitudes bounds that of every mirroring, so it eliminates most images.
        magnitudes = unmirrored[leaf]
        upper_bound = magnitudes @ magnitudes.T
        np.fill_diagonal(upper_bound, 0)
        leaf = leaf[upper_bound.max(axis=1, initial=0) >= MIN_COARSE_SIMILARITY - 1e-4]
        candidates = descriptors[leaf]
        similarity = np.zeros((len(leaf), len(leaf)), np.float32)
        orientations = [candidates, candidates[:, _TRANSPOSED]] if match_rotations else [candidates]
        for oriented, mirror in product(orientations, _MIRRORS):
            np.maximum(similarity, (oriented * mirror) @ candidates.T, out=similarity)
        np.fill_diagonal(similarity, 0)
        for row in np.flatnonzero(similarity.max(axis=1, initial=0) >= MIN_COARSE_SIMILARITY):
            neighbours = np.flatnonzero(similarity[row] >= MIN_COARSE_SIMILARITY)
            for other in leaf[
                neighbours[np.argsort(-similarity[row, neighbours], kind="stable")[:MAX_NEIGHBOURS]]
            ].tolist():
                pairs.add((min(int(leaf[row]), other), max(int(leaf[row]), other)))
    return pairs


def _is_transformed_duplicate(first: _Bands, second: _Bands) -> bool:
    """Extend `_is_near_duplicate` to 90° rotations, and to a greyscale copy of a colour image."""
    orientations = second, (second[0].swapaxes(0, 1), second[1].T)
    if any(_is_near_duplicate(first, other) for other in orientations):
        return True
    # Without colour, only the grey level distinguishes plain objects of one shape, so they get no tolerance.
    return _is_greyscale(first) != _is_greyscale(second) and any(
        _is_near_duplicate(_convert_to_greyscale(first), _convert_to_greyscale(other), 0) for other in orientations
    )


def _is_greyscale(bands: _Bands) -> bool:
    return bool(np.abs(bands[0] - bands[0][..., 1:2]).max() <= MAX_GREYSCALE_CHROMA)


def _convert_to_greyscale(bands: _Bands) -> _Bands:
    return cv2.cvtColor(bands[0], cv2.COLOR_RGB2GRAY)[..., None], bands[1]


def _is_near_duplicate(first: _Bands, second: _Bands, plain_tolerance: float = 0.15) -> bool:
    """The thresholds were tuned by inspecting borderline pairs in the Sekar dataset."""
    (smooth, fine), (other_smooth, other_fine) = first, second
    mirrors = [
        (slice(None, None, vertical), slice(None, None, horizontal)) for vertical in (1, -1) for horizontal in (1, -1)
    ]
    similarities = [float(np.sum(fine * other_fine[mirror])) for mirror in mirrors]
    if max(similarities) < 0.75:
        return False
    contrast = min(np.abs(band - np.median(band, axis=(0, 1))).mean() for band in (smooth, other_smooth))
    # An outline matches the same shape in any colour, so an image with little texture gets a lower tolerance.
    tolerance = 0.5 if np.mean(np.abs(fine) > 0.25 / DETAIL_SIZE) > 0.4 else plain_tolerance
    for similarity, mirror in zip(similarities, mirrors, strict=True):
        difference = np.abs(smooth - other_smooth[mirror])
        # Blank frames with the same caption also match on detail, so a weak match needs nearly equal colours.
        is_reencoded = difference.max() <= 20 and similarity >= (0.75 if difference.mean() <= 2.5 else 0.94)
        is_retouched = (
            similarity >= 0.94 and difference.mean() <= tolerance * contrast
        )  # a watermark, or a change of tone
        if is_reencoded or is_retouched:
            return True
    return False


def _split_frequency_bands(image: np.ndarray) -> _Bands:
    pixels = image.astype(np.float32)
    smooth = cv2.GaussianBlur(pixels, (0, 0), 1.5)
    fine = cv2.cvtColor(pixels - smooth, cv2.COLOR_RGB2GRAY)
    return smooth, fine / max(float(np.linalg.norm(fine)), 1.0)
