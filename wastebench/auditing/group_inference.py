"""Infers groups of dependent images, such as the frames of a video or the views of an object."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, compress, pairwise
from statistics import median_low

from ..utils.errors import WastebenchError
from .duplicates import create_disjoint_set
from .group_evidence import (
    BURST_SECONDS,
    CLOSE_PERCENT,
    DIRECTORY,
    MAX_GROUP_PERCENT,
    NAME,
    ORDER,
    SIMILARITY,
    TIME,
    Evidence,
    group_indices,
)
from .similarity import Pair

SESSION_SECONDS = 60
DENSE_PERCENT = 4  # of the dataset's median distance
DENSE_SIZE = 100
MAX_RANK_PERCENT = 60
MIN_GROUP_COUNT = 3  # in a class: one for each split


def get_max_block_size(class_size: int) -> int:
    return min(class_size // 4, max(40, class_size // 50))


class GroupInference:
    """Extends the groups in `links`, which are lists of image ids, by the rule that `group_by` names."""

    def __init__(self, evidence: Evidence, links: Iterable[Sequence[str]], group_by: str) -> None:
        self._evidence, self._ids = evidence, evidence.ids
        self.groups = create_disjoint_set(self._ids, links)
        self.names: dict[str, str] = {}  # group names, by the id of one member
        self.frames: set[str] = set()  # separate captures, even if they are near duplicates
        self.reasons: dict[str, dict[str, str]] = defaultdict(dict)  # by reason, each merged id and one neighbour
        self.has_divided_groups = False
        self._named: set[int] = set()
        self._label_counts: dict[str, Counter[str]] = defaultdict(Counter)
        for image_id, label in zip(self._ids, evidence.labels, strict=True):
            self._label_counts[self.groups[image_id]][label] += 1
        match group_by:
            case "auto":
                self._merge_automatically()
            case "name":
                self._merge_named(NAME, evidence.find_name_series())
                self.frames = {self._ids[index] for index in self._named}
            case "folder":
                keys = [name.directory and name.parent for name in evidence.names]
                self._merge_named(DIRECTORY, group_indices(evidence.order, keys.__getitem__))
            case "time":
                self._merge_pairs(TIME, evidence.find_time_pairs(SESSION_SECONDS))
            case "likeness":
                self._merge_neighbours({})
            case _:
                self._merge_named("the pattern", self._match_pattern(group_by))

    def _merge_automatically(self) -> None:
        evidence, labels = self._evidence, self._evidence.labels
        self._merge_pairs(NAME, chain.from_iterable(map(pairwise, evidence.derived_images)))
        self._merge_named(NAME, evidence.series_groups)
        self._named.difference_update(*evidence.derived_images)
        self.frames = {self._ids[index] for index in self._named}
        self._merge_named(DIRECTORY, evidence.directory_groups)
        consecutive = dict.fromkeys(evidence.find_consecutive_pairs(MAX_RANK_PERCENT), ORDER)
        self._merge_neighbours(consecutive | dict.fromkeys(evidence.find_time_pairs(BURST_SECONDS), TIME))
        # A video can change its label. Its frames under another label would mislead training, and lower the score.
        pairs = [
            pair
            for pair in pairwise(evidence.order)
            if labels[pair[0]] != labels[pair[1]] and not self._named.issuperset(pair)
        ]
        is_close = evidence.similarity.compute_distances(pairs) < evidence.get_threshold(CLOSE_PERCENT)
        self._merge_pairs(ORDER, compress(pairs, is_close), is_limited=True)

    def _merge_neighbours(self, reasons: dict[Pair, str]) -> None:
        """Merge the pairs in `reasons` and similar pairs: dense components first, then blocks of limited size."""
        evidence, labels = self._evidence, self._evidence.labels
        reasons = dict.fromkeys(evidence.similar_pairs, SIMILARITY) | reasons
        pairs = [pair for pair in reasons if labels[pair[0]] == labels[pair[1]]]
        distances = dict(zip(pairs, evidence.similarity.compute_distances(pairs).tolist(), strict=True))
        distances |= {pair: 0 for pair in pairs if reasons[pair] == TIME}
        # A name gives the boundaries of its group, so only a very short link merges two named images.
        dense_threshold, close_threshold = map(evidence.get_threshold, (DENSE_PERCENT, CLOSE_PERCENT))
        pairs = [pair for pair in pairs if distances[pair] < dense_threshold or not self._named.issuperset(pair)]
        pairs.sort(key=lambda pair: (distances[pair], pair))
        for pair in self._select_dense_pairs(
            {pair: distances[pair] for pair in pairs if distances[pair] < close_threshold}
        ):
            self._merge_pairs(reasons[pair], [pair])
        for pair in pairs:
            self._merge_pairs(reasons[pair], [pair], is_limited=True)

    def _select_dense_pairs(self, distances: Mapping[Pair, int]) -> list[Pair]:
        """Return the pairs of the connected components that are dense and leave their classes splittable."""
        evidence = self._evidence
        roots = [self.groups[image_id] for image_id in self._ids]
        merged = create_disjoint_set(roots, ((roots[first], roots[second]) for first, second in distances))
        roots = [merged[root] for root in roots]
        sizes = Counter(zip(roots, evidence.labels, strict=True))
        group_counts = Counter(label for _, label in sizes)
        oversized = {
            root
            for (root, label), size in sizes.items()
            if group_counts[label] < MIN_GROUP_COUNT or 100 * size > MAX_GROUP_PERCENT * evidence.class_sizes[label]
        }
        components = defaultdict(list)
        for pair in distances:
            components[roots[pair[0]]].append(pair)
        # Unrelated objects on one background form components too, but with longer links than frames have. Chance links
        # get shorter as a component grows, so above DENSE_SIZE images the threshold falls with the square root.
        limit = DENSE_SIZE * evidence.get_threshold(DENSE_PERCENT) ** 2
        dense = {
            root: pairs
            for root, pairs in components.items()
            if max(len({*chain(*pairs)}), DENSE_SIZE) * median_low(map(distances.__getitem__, pairs)) ** 2 < limit
        }
        self.has_divided_groups = not oversized.isdisjoint(dense)
        return [pair for root, pairs in dense.items() if root not in oversized for pair in pairs]

    def _match_pattern(self, pattern: str) -> dict[str, list[int]]:
        matches = [re.search(pattern, name.path) for name in self._evidence.names]
        keys = [" ".join(match.groups("")) if match else "" for match in matches]
        if not any(keys):
            example = self._evidence.names[0].path
            raise WastebenchError(f"--group-by {pattern!r} matches no path. Paths look like {example!r}.")
        return group_indices(range(len(keys)), keys.__getitem__)

    def _merge_named(self, reason: str, groups: Mapping[str, Sequence[int]]) -> None:
        for name, members in groups.items():
            self._merge_pairs(reason, pairwise(members))
            self._named.update(members)
            self.names.setdefault(self._ids[members[0]], name)

    def _merge_pairs(self, reason: str, pairs: Iterable[Pair], is_limited: bool = False) -> None:
        """If `is_limited`, skip a pair whose groups together exceed the block size of a class that both contain."""
        for pair in pairs:
            first, second = self._ids[pair[0]], self._ids[pair[1]]
            root, other_root = self.groups[first], self.groups[second]
            counts, other_counts = self._label_counts[root], self._label_counts[other_root]
            if root == other_root or (
                is_limited
                and any(
                    counts[label] + other_counts[label] > get_max_block_size(self._evidence.class_sizes[label])
                    for label in counts.keys() & other_counts.keys()
                )
            ):
                continue
            self.groups.merge(root, other_root)
            counts.update(other_counts)
            del self._label_counts[root], self._label_counts[other_root]
            self._label_counts[self.groups[root]] = counts
            self.reasons[reason].setdefault(first, second)
            self.reasons[reason].setdefault(second, first)
