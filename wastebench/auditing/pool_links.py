"""Links the images of a pool to the labeled images that they duplicate or share a group with.

Group inference merges images within a class, on weak evidence. Without classes, its blocks would connect most of a
pool to some held-out image, so this module uses the leak checks instead.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain, pairwise
from pathlib import PurePosixPath

from ..datasets.image_index import SourceFields
from ..datasets.image_record import ImageRecord
from ..datasets.manifest import Row
from ..utils.errors import WastebenchError
from .dependence import find_dependence_links
from .duplicates import ScanResult, create_disjoint_set, list_subsets
from .file_names import NUMBER, parse_file_name
from .group_evidence import SIMILARITY, TIME, Evidence
from .group_inference import MAX_RANK_PERCENT, SESSION_SECONDS, GroupInference
from .similarity import Pair
from .training_overlap import DUPLICATE, IndexedImages, OverlapFinder

MAX_CHAIN_SIZE = 40  # a longer chain of pool images is a time lapse or a conveyor, not a burst
MAX_COUNTER_GAP = 3
POOL, LABELED = "pool/", "labeled/"  # prefixes that keep the ids of the two datasets distinct

type PoolLinks = dict[str, list[str]]  # labeled ids by pool id


def find_pool_links(pool: IndexedImages, labeled: IndexedImages, group_by: str | None) -> tuple[PoolLinks, PoolLinks]:
    """Returns the duplicates, and all links including them. `group_by` is that of the labeled dataset."""
    finder = OverlapFinder(pool, labeled, is_same_dataset=False, use_groups=group_by != "none")
    linker = _Linker(pool, labeled, finder.scan)
    linker.add_groups((POOL + name, LABELED + overlap.training_id) for name, overlap in finder.overlaps.items())
    duplicate_groups = linker.scan.get_duplicate_groups()
    linker.add_groups(duplicate_groups)
    duplicates = {name: [match.training_id] for name, match in finder.overlaps.items() if match.reason == DUPLICATE}
    if group_by != "none":
        chains: list[Sequence[str]] = [*duplicate_groups]
        for evidence in linker.iterate_evidence():
            chains += linker.add_dependence(evidence)
            # A column's groups are given, and `OverlapFinder` has matched them.
            if group_by not in (None, "auto", "likeness") and not any(map(labeled.get_group, labeled.rows)):
                with suppress(WastebenchError):  # the pattern needs a directory that this evidence lacks
                    linker.add_groups(list_subsets(GroupInference(evidence, [], group_by).groups))
        linker.extend_along_chains(chains)
    return duplicates, linker.get_links()


class _Linker:
    """Links are by the labeled image's group, since a group is never divided between splits."""

    def __init__(self, pool: IndexedImages, labeled: IndexedImages, preview_scan: ScanResult) -> None:
        self._rows = {
            prefix + row.id: (images, row)
            for prefix, images in ((POOL, pool), (LABELED, labeled))
            for row in images.rows
        }
        self._group_ids = {row.group: row.id for row in reversed(labeled.rows)}
        self._links: dict[str, set[str]] = {}
        self.scan = _scan_rows(self._rows, preview_scan)

    def _get_labeled_groups(self, ids: Iterable[str]) -> set[str]:
        return {self._rows[name][1].group for name in ids if name.startswith(LABELED)}

    def add_groups(self, groups: Iterable[Sequence[str]]) -> None:
        for ids in groups:
            if labeled_groups := self._get_labeled_groups(ids):
                for name in ids:
                    if name.startswith(POOL):
                        self._links.setdefault(name, set()).update(labeled_groups)

    def iterate_evidence(self) -> Iterator[Evidence]:
        """Yields the evidence with and without subdirectories, which the two datasets may arrange differently."""
        records = [
            ImageRecord(name, bytes, row.label, original_name=str(images.get_path(row)))
            for name, (images, row) in self._rows.items()
            if name in self.scan.hashes
        ]
        directories = [parse_file_name(record).directory for record in records]
        for parents in dict.fromkeys((("",) * len(records), tuple(directories))):
            # One label for all images, since a pool's are unknown.
            images = [
                record._replace(label=".", original_name=f"{parent}/{PurePosixPath(record.original_name).name}")
                for record, parent in zip(records, parents, strict=True)
            ]
            yield Evidence(images, self.scan)

    def add_dependence(self, evidence: Evidence) -> list[Sequence[str]]:
        """Adds the links of `evidence`, and returns the pairs that are strong enough to be transitive."""
        links = find_dependence_links(evidence)
        neighbours = ([evidence.ids[index] for index in pair] for pair in _find_neighbours(evidence))
        # A series or directory that spans several labeled groups is a class or a batch.
        self.add_groups(link for link in chain(neighbours, *links.values()) if len(self._get_labeled_groups(link)) == 1)
        return [*links[TIME], *links[SIMILARITY]]

    def extend_along_chains(self, links: Iterable[Sequence[str]]) -> None:
        """Gives each pool image the links of all pool images that `links` connect it to."""
        pool_ids = [name for name in self._rows if name.startswith(POOL)]
        pool_links = ([name for name in link if name.startswith(POOL)] for link in links)
        for ids in list_subsets(create_disjoint_set(pool_ids, pool_links)):
            groups = set().union(*(self._links.get(name, ()) for name in ids))
            if groups and len(ids) <= MAX_CHAIN_SIZE:
                self._links |= dict.fromkeys(ids, groups)

    def get_links(self) -> PoolLinks:
        return {
            name.removeprefix(POOL): sorted(self._group_ids[group] for group in groups)
            for name, groups in sorted(self._links.items())
        }


def _scan_rows(rows: Mapping[str, tuple[IndexedImages, Row]], preview_scan: ScanResult) -> ScanResult:
    """Converts `preview_scan`, whose ids are file hashes, to the ids of `rows`, with their capture times."""
    hashes = {name: row.sha256 for name, (_, row) in rows.items() if row.sha256 in preview_scan.metadata}
    metadata = {}
    for name, digest in hashes.items():
        images, row = rows[name]
        fields = images.fields.get(row.id, SourceFields())
        metadata[name] = preview_scan.metadata[digest]._replace(capture_time=fields.capture_time, camera=fields.camera)
    ids = {digest: name for name, digest in hashes.items()}
    groups = ([ids[key] for key in keys if key in ids] for keys in preview_scan.get_duplicate_groups())
    return ScanResult(hashes, metadata, {}, [pair for group in groups for pair in pairwise(group)])


def _find_neighbours(evidence: Evidence) -> Iterator[Pair]:
    """Yields the pairs that group inference links by file order, if their counters or capture times are close too."""
    session_pairs = set(evidence.find_time_pairs(SESSION_SECONDS))
    for pair in evidence.find_consecutive_pairs(MAX_RANK_PERCENT):
        first, second = (NUMBER.split(evidence.names[index].stem) for index in pair)
        is_one_series = len(first) > 1 and len(first) == len(second) and first[:-2] == second[:-2]
        if pair in session_pairs or (is_one_series and 0 < abs(int(first[-2]) - int(second[-2])) <= MAX_COUNTER_GAP):
            yield pair
