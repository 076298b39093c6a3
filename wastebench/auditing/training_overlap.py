"""Finds the test images that are not independent of a saved model's training and validation images."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np

from ..datasets.dataset import Dataset
from ..datasets.image_index import PREVIEW_SIZE, SourceFields, encode_preview, read_previews, read_source_fields
from ..datasets.image_record import ImageRecord
from ..datasets.manifest import Row
from ..datasets.options import DatasetOrigin
from ..images.decoding import open_image
from ..utils.console import create_progress_bar
from ..utils.errors import WastebenchError, format_truncated_list
from ..utils.hardware import map_in_threads
from .dependence import MAX_DISTANCE_PERCENT, exceeds_background
from .duplicates import scan_images
from .group_evidence import CLOSE_PERCENT
from .projection_trees import iterate_tree_leaves
from .similarity import TREE_COUNT, SimilarityIndex, compute_squared_distances

DUPLICATE, SAME_GROUP, RELATED_NAME, SIMILAR = "duplicate", "group", "name", "similarity"
MAX_TRIALS, MAX_CHANCE, MIN_HIT_RATE, MAX_P_VALUE = 200, 0.5, 0.25, 0.01
# A counter or a letter identifies a group only within one dataset.
LOCAL_GROUP = re.compile(r"\d{1,4}|\w")
_TOKEN = re.compile(r"\d+|[^\W\d_]+")


class Overlap(NamedTuple):
    reason: str
    training_id: str


@dataclass(frozen=True)
class IndexedImages:
    """`rows` with their previews, by hash and by image key, and their source fields, by id."""

    rows: Sequence[Row]
    previews: Mapping[str, bytes]
    fields: Mapping[str, SourceFields]
    is_custom: bool

    @classmethod
    def collect(
        cls, rows: Sequence[Row], directory: Path, find_dataset: Callable[[], Dataset | None], is_custom: bool
    ) -> IndexedImages:
        """Uses the index in `directory`, and reads whatever it lacks, such as crops, from the dataset."""
        previews, fields = read_previews(directory), read_source_fields(directory)
        readers = {key: row if key != row.sha256 else row._replace(box="") for row in rows for key in _get_keys(row)}
        if (missing_keys := sorted(readers.keys() - previews.keys())) and (dataset := find_dataset()):
            previews = read_previews(dataset.store.file.parent) | previews
            fields = fields or read_source_fields(dataset.store.file.parent)
            missing_keys = [key for key in missing_keys if key not in previews]
            created = map_in_threads(partial(_create_preview, dataset), [readers[key] for key in missing_keys], 16)
            with create_progress_bar("Reading images", len(missing_keys)) as bar:
                for key, preview in zip(missing_keys, created, strict=True):
                    previews |= {key: preview} if preview else {}
                    bar.update()
        return cls(rows, {key: previews[key] for key in readers if key in previews}, fields, is_custom)

    @classmethod
    def from_dataset(cls, dataset: Dataset, rows: Sequence[Row] | None = None) -> IndexedImages:
        rows = dataset.manifest.rows if rows is None else rows
        return cls.collect(rows, dataset.store.file.parent, lambda: dataset, is_custom_origin(dataset.origin))

    def get_group(self, row: Row) -> str:
        """Returns the given group. A custom dataset's manifest has inferred groups, which prove nothing."""
        return self.fields.get(row.id, SourceFields()).group if self.is_custom else row.group

    def get_path(self, row: Row) -> PurePosixPath:
        return PurePosixPath((self.fields.get(row.id, SourceFields()).original_name or row.path).replace("\\", "/"))


def is_custom_origin(origin: DatasetOrigin | None) -> bool:
    """A registered dataset with --map has an origin too, but no file signature."""
    return bool(origin and origin.stamp)


def _get_keys(row: Row) -> set[str]:
    return {row.sha256, row.image_key}


def _create_preview(dataset: Dataset, row: Row) -> bytes | None:
    with suppress(WastebenchError, OSError):
        return encode_preview(open_image(dataset.read_file_bytes(row), PREVIEW_SIZE))
    return None


type _Matches = dict[str, tuple[list[Row], list[int]]]  # by shared key: test rows, and indices of training rows


class OverlapFinder:
    """`overlaps` maps test ids to the evidence against them. `warnings` describes evidence that was too weak."""

    def __init__(self, test: IndexedImages, training: IndexedImages, is_same_dataset: bool, use_groups: bool) -> None:
        self._test, self._training = test, training
        self.overlaps: dict[str, Overlap] = {}
        self.warnings: list[str] = []
        previews = {**training.previews, **test.previews}
        self.scan = scan_images([ImageRecord(key, partial(previews.__getitem__, key)) for key in sorted(previews)])
        self._find_duplicates()
        if use_groups:
            self._match_groups(is_same_dataset)
            self._match_names(lambda path: path.stem)
            self._match_names(lambda path: path.parent.name)
            self._extend_to_test_groups()
            self._match_similar_images()

    def _find_duplicates(self) -> None:
        """Boxes match if their crops or their source images do."""
        training_ids = {key: row.id for row in self._training.rows for key in _get_keys(row)}
        for keys in self.scan.get_duplicate_groups():
            if match := next((training_ids[key] for key in keys if key in training_ids), None):
                training_ids |= {key: match for key in keys if key not in training_ids}
        for row in self._test.rows:
            if match := training_ids.get(row.image_key) or training_ids.get(row.sha256):
                self.overlaps[row.id] = Overlap(DUPLICATE, match)

    def _match_groups(self, is_same_dataset: bool) -> None:
        matches = self._match_keys(lambda images, row: [images.get_group(row)])
        are_both_given = self._test.is_custom and self._training.is_custom
        certain = {
            group: match
            for group, match in matches.items()
            if is_same_dataset or (are_both_given and not LOCAL_GROUP.fullmatch(group))
        }
        uncertain = {group: match for group, match in matches.items() if group not in certain}
        if self._are_similar(uncertain):
            certain |= uncertain
        elif uncertain and are_both_given:
            self.warnings.append(
                f"both datasets have the groups {format_truncated_list(sorted(uncertain))}, but their images are not "
                "measurably similar, so they were kept. If they are the same groups, use names such as video_1 in both"
            )
        self._exclude(certain, SAME_GROUP)

    def _match_names(self, get_name: Callable[[PurePosixPath], str]) -> None:
        """Matches names by their longest common prefix, such as `vid 3 frame`. Each prefix length needs evidence."""
        matches = self._match_keys(lambda images, row: list(_iterate_prefixes(get_name(images.get_path(row)))))
        for length in sorted({prefix.count(" ") for prefix in matches}):
            same_length = {prefix: match for prefix, match in matches.items() if prefix.count(" ") == length}
            candidates = {
                prefix: match for prefix, match in same_length.items() if self._get_chance(match[1]) <= MAX_CHANCE
            }
            if self._are_similar(candidates):
                self._exclude(candidates, RELATED_NAME)

    def _match_keys(self, get_keys: Callable[[IndexedImages, Row], list[str]]) -> _Matches:
        """Matches each remaining test row on the first of its keys that a training row has."""
        training_indices: dict[str, list[int]] = {}
        for index, row in enumerate(self._training.rows):
            for key in filter(None, get_keys(self._training, row)):
                training_indices.setdefault(key, []).append(index)
        matches: _Matches = {}
        for row in self._test.rows:
            keys = [] if row.id in self.overlaps else get_keys(self._test, row)
            if shared_key := next((key for key in keys if key in training_indices), None):
                matches.setdefault(shared_key, ([], training_indices[shared_key]))[0].append(row)
        return matches

    def _get_descriptors(self, rows: Sequence[Row]) -> np.ndarray:
        """Returns the colour descriptor of each row's source image, or zeros if that has no preview."""
        metadata = self.scan.metadata
        size = len(next(iter(metadata.values())).colour_descriptor)
        data = (metadata[row.sha256].colour_descriptor if row.sha256 in metadata else bytes(size) for row in rows)
        return np.frombuffer(b"".join(data), np.uint8).reshape(len(rows), size).astype(np.float32)

    @cached_property
    def _training_descriptors(self) -> np.ndarray:
        return self._get_descriptors(self._training.rows)

    def _match_similar_images(self) -> None:
        """Excludes images close to a training image, if more are very close than independent images would be."""
        metadata = self.scan.metadata
        rows = [row for row in self._test.rows if row.id not in self.overlaps and row.sha256 in metadata]
        hashes = sorted({row.sha256 for row in self._training.rows} & metadata.keys())
        if not (rows and hashes):
            return
        median = SimilarityIndex([metadata[key].colour_descriptor for key in hashes], hashes).median_distance
        distances, nearest = find_nearest(self._get_descriptors(rows), self._training_descriptors)
        close_count = int((distances < median * MAX_DISTANCE_PERCENT // 100).sum())
        if exceeds_background(close_count, len(rows)):
            for index in np.flatnonzero(distances < median * CLOSE_PERCENT // 100):
                self.overlaps[rows[index].id] = Overlap(SIMILAR, self._training.rows[nearest[index]].id)

    @cached_property
    def _labels(self) -> np.ndarray:
        return np.unique([row.label for row in self._training.rows], return_inverse=True)[1]

    @cached_property
    def _class_sizes(self) -> np.ndarray:
        return np.bincount(self._labels)

    def _get_chance(self, indices: list[int]) -> float:
        """Returns the fraction of the training images of their classes that `indices` are."""
        return len(indices) / self._class_sizes[np.unique(self._labels[indices])].sum()

    def _are_similar(self, matches: _Matches) -> bool:
        """Whether a test image's nearest training image has its key more often than by chance, with one trial a key.

        Only images of the key's classes compete, so a key that merely names a class is no evidence.
        """
        from scipy.special import pdtrc

        trials = [matches[key] for key in sorted(matches)][:: 1 + len(matches) // MAX_TRIALS]
        if not trials:
            return False
        queries = self._get_descriptors([rows[len(rows) // 2] for rows, _ in trials])
        hit_count = 0
        for distances, (_, indices) in zip(
            compute_squared_distances(queries, self._training_descriptors), trials, strict=True
        ):
            hit_count += (
                int(np.where(np.isin(self._labels, self._labels[indices]), distances, np.inf).argmin()) in indices
            )
        expected_count = sum(self._get_chance(indices) for _, indices in trials)
        return hit_count >= max(1, MIN_HIT_RATE * len(trials)) and pdtrc(hit_count - 1, expected_count) < MAX_P_VALUE

    def _exclude(self, matches: _Matches, reason: str) -> None:
        for rows, indices in matches.values():
            self.overlaps |= {row.id: Overlap(reason, self._training.rows[indices[0]].id) for row in rows}

    def _extend_to_test_groups(self) -> None:
        """A test image in one given group with an excluded image shares that group with the training data."""
        training_ids = {
            self._test.get_group(row): self.overlaps[row.id].training_id
            for row in self._test.rows
            if row.id in self.overlaps
        }
        for row in self._test.rows:
            if (group := self._test.get_group(row)) and group in training_ids:
                self.overlaps.setdefault(row.id, Overlap(SAME_GROUP, training_ids[group]))


def find_nearest(queries: np.ndarray, references: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns each query's squared distance to its approximate nearest reference, and that reference's index."""
    distances, nearest = np.full(len(queries), np.inf), np.zeros(len(queries), int)
    for leaf in iterate_tree_leaves(np.vstack([queries, references]), TREE_COUNT):
        rows, columns = leaf[leaf < len(queries)], leaf[leaf >= len(queries)] - len(queries)
        if len(rows) and len(columns):
            matrix = compute_squared_distances(queries[rows], references[columns])
            nearest[rows] = np.where(
                matrix.min(axis=1) < distances[rows], columns[matrix.argmin(axis=1)], nearest[rows]
            )
            distances[rows] = np.minimum(distances[rows], matrix.min(axis=1))
    return distances, nearest


def _iterate_prefixes(name: str) -> Iterator[str]:
    """Yields the prefixes of the words and numbers in `name` that contain a number, longest first."""
    tokens = _TOKEN.findall(name.casefold())
    while any(map(str.isdecimal, tokens)):
        yield " ".join(tokens)
        tokens.pop()
