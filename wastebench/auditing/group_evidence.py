"""Finds evidence that images are dependent, in their names, capture times, order and colours."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import compress, pairwise
from statistics import median_low

import numpy as np

from ..datasets.image_record import ImageRecord
from .duplicates import ScanResult, create_disjoint_set
from .file_names import NUMBER, find_derived_images, get_natural_key, get_series_name, parse_file_name, parse_timestamp
from .similarity import Pair, SimilarityIndex

NAME, DIRECTORY, TIME, ORDER, SIMILARITY = "file names", "subdirectories", "capture times", "file order", "similarity"
# Distance thresholds, in percent of a median distance: the class's for SIMILAR_PERCENT, and otherwise the dataset's.
SIMILAR_PERCENT, CLOSE_PERCENT, SERIES_PERCENT = 12, 8, 25
WINDOW_RADIUS, MAX_MEAN_RANK, RANK_SLOPE = 60, 33, 20
BURST_SECONDS = 5
MAX_GROUP_PERCENT = 66  # of a class, which leaves enough for the test and validation sets
MAX_UNVERIFIED_SIZE = 20  # a larger series needs similar consecutive images
MAX_IMAGES_PER_SECOND = 60  # more indicates a stopped clock or an export time


def group_indices(indices: Iterable[int], get_key: Callable[[int], str]) -> dict[str, list[int]]:
    """Omit the indices whose key is empty."""
    groups = defaultdict(list)
    for index in indices:
        if key := get_key(index):
            groups[key].append(index)
    return groups


class Evidence:
    """Images are identified by their index in `images`."""

    def __init__(self, images: Sequence[ImageRecord], scan: ScanResult) -> None:
        metadata = [scan.metadata[image.id] for image in images]
        hashes = [scan.hashes[image.id] for image in images]
        self.ids = [image.id for image in images]
        self.labels = [image.label for image in images]
        self.class_sizes = Counter(self.labels)
        self.names = [parse_file_name(image) for image in images]
        self.similarity = SimilarityIndex([item.colour_descriptor for item in metadata], hashes)
        # Skip a stem such as `image`, which `image (1)` to `image (500)` contain.
        self.derived_images = [
            group
            for group in find_derived_images(self.names, self.labels)
            if 2 * len(group) < self.class_sizes[self.labels[group[0]]]
        ]
        derived_ids = ([self.ids[index] for index in group] for group in self.derived_images)
        copies = create_disjoint_set(self.ids, [*scan.get_exact_groups(), *scan.near_pairs, *derived_ids])
        self._originals = [copies[image_id] for image_id in self.ids]
        self._copy_counts = Counter(zip(self._originals, self.labels, strict=True))
        times = [
            (item.camera, parse_timestamp(item.capture_time) or name.seconds or 0)
            for item, name in zip(metadata, self.names, strict=True)
        ]
        counts = Counter(times)
        self._times = [time if time[1] and counts[time] <= MAX_IMAGES_PER_SECOND else ("", 0) for time in times]
        self.order = sorted(
            range(len(images)),
            key=lambda index: (self._times[index], get_natural_key(self.names[index]), hashes[index]),
        )
        self._classes = list(group_indices(self.order, lambda index: f"/{self.labels[index]}").values())

    def get_threshold(self, percent: int) -> int:
        return self.similarity.median_distance * percent // 100

    @cached_property
    def similar_pairs(self) -> dict[Pair, int]:
        """The pairs of a class that are below SIMILAR_PERCENT or CLOSE_PERCENT, with their distances."""
        distances: dict[Pair, int] = {}
        for indices in self._classes:
            threshold = self.similarity.estimate_median(indices) * SIMILAR_PERCENT // 100
            distances |= self.similarity.find_spanning_pairs(indices, max(threshold, self.get_threshold(CLOSE_PERCENT)))
        return distances

    def find_time_pairs(self, max_seconds: int) -> Iterator[Pair]:
        for first, second in pairwise(self.order):
            (camera, start), (next_camera, end) = self._times[first], self._times[second]
            if start and camera == next_camera and end - start <= max_seconds:
                yield first, second

    def find_name_series(self) -> dict[str, list[int]]:
        """The counter is the last number, unless the first gives much closer neighbours, as in `frame12_video3`."""
        series: dict[str, list[int]] = {}
        for indices in group_indices(self.order, lambda index: NUMBER.sub("#", self.names[index].stem)).values():
            by_last = group_indices(indices, lambda index: get_series_name(self.names[index]))
            if 1 < len(by_last) < len(indices):
                by_first = group_indices(indices, lambda index: get_series_name(self.names[index], 0))
                if 2 * self._compute_step(by_first.values()) < self._compute_step(by_last.values()):
                    by_last = by_first
            for name, members in by_last.items():
                series.setdefault(name, []).extend(members)
        return series

    @cached_property
    def series_groups(self) -> dict[str, list[int]]:
        return self._select_groups(self.find_name_series())

    @cached_property
    def directory_groups(self) -> dict[str, list[int]]:
        return self._select_groups(group_indices(self.order, lambda index: self.names[index].directory))

    def _select_groups(self, candidates: dict[str, list[int]]) -> dict[str, list[int]]:
        """Keep the series or directories that are one video or object, and not a class or an arbitrary batch.

        Candidates whose names differ only in their numbers are accepted or rejected together.
        """
        families: dict[str, dict[str, list[int]]] = defaultdict(dict)
        for name, members in candidates.items():
            families[NUMBER.sub("#", name)][name] = members
        groups = {}
        for family in families.values():
            size = median_low(len(members) for members in family.values() for _ in members)
            is_similar = self._compute_step(family.values()) < self.get_threshold(SERIES_PERCENT)
            if size > MAX_UNVERIFIED_SIZE and not is_similar:
                continue
            # Unless the numbers outnumber the classes, they may be class indices, as in `class1_0012`.
            max_percent = MAX_GROUP_PERCENT if is_similar and len(family) > 1 else 49
            if len(family) > 2 * len(self.class_sizes):
                max_percent = 100
            for name, members in family.items():
                if max(size, len(members)) > 1 and self._get_class_percent(members) <= max_percent:
                    groups[name] = members
        return groups

    def find_consecutive_pairs(self, max_rank_percent: int) -> list[Pair]:
        """Link images of a class that are 1 or 2 positions apart, except where they differ most.

        Each distance is ranked among those of the class, from 0 to 100. A pair is linked if its rank is below
        `max_rank_percent` and below RANK_SLOPE × (MAX_MEAN_RANK - the mean rank in its window). Frames and views of an
        object have a low mean rank, and form blocks. An uninformative order has a mean rank of 50, and gives no links.
        """
        linked: list[Pair] = []
        window = np.ones(2 * WINDOW_RADIUS + 1, np.int64)
        for indices in self._classes:
            reference = self.similarity.sample_distances(indices)
            for offset in range(1, min(3, len(indices))):
                pairs = list(zip(indices, indices[offset:], strict=False))
                ranks = 100 * np.searchsorted(reference, self.similarity.compute_distances(pairs)) // len(reference)
                sums, counts = (
                    np.convolve(values, window)[WINDOW_RADIUS:-WINDOW_RADIUS] for values in (ranks, np.ones_like(ranks))
                )
                linked += compress(
                    pairs, ranks < np.minimum(max_rank_percent, RANK_SLOPE * (MAX_MEAN_RANK * counts - sums) // counts)
                )
        return linked

    def _compute_step(self, sequences: Iterable[list[int]]) -> float:
        """Return the median distance between consecutive images, or infinity if there are none."""
        pairs = [pair for members in sequences for pair in pairwise(members)]
        return float(np.median(self.similarity.compute_distances(pairs))) if pairs else np.inf

    def _get_class_percent(self, indices: Sequence[int]) -> int:
        """Return the percentage of their most frequent class that `indices` and their copies cover, rounded down."""
        label, _ = Counter(self.labels[index] for index in indices).most_common(1)[0]
        count = sum(self._copy_counts[original, label] for original in {self._originals[index] for index in indices})
        return 100 * count // self.class_sizes[label]
