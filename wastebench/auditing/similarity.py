"""Squared Euclidean distances between colour descriptors.

Descriptors are small integers, so every sum is below 2**24 and exact in float32: all machines get the same distances.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from .projection_trees import iterate_tree_leaves

TREE_COUNT = 4
REFERENCE_COUNT = 256
BATCH_SIZE = 4096

type Pair = tuple[int, int]


def compute_colour_descriptor(thumbnail: np.ndarray) -> bytes:
    """Describe a 32×32 uint8 RGB `thumbnail` by the square root of its 8×8×8 colour histogram.

    A 4×4 image with a low weight is appended, because a greyscale image occupies only 8 bins.
    """
    counts = np.bincount((thumbnail.reshape(-1, 3) >> 5) @ np.array([64, 8, 1]), minlength=512)
    layout = thumbnail.reshape(4, 8, 4, 8, 3).sum(axis=(1, 3)) // 256
    return np.concatenate([np.sqrt(63 * counts), layout.ravel()]).astype(np.uint8).tobytes()


def compute_squared_distances(queries: np.ndarray, references: np.ndarray) -> np.ndarray:
    """Return the matrix of squared distances between two sets of float32 descriptors."""
    query_norms, reference_norms = (np.einsum("ij,ij->i", points, points) for points in (queries, references))
    return query_norms[:, None] + reference_norms - 2 * (queries @ references.T)


class SimilarityIndex:
    """Images are identified by their index in `descriptors` and `hashes`."""

    def __init__(self, descriptors: Sequence[bytes], hashes: Sequence[str]) -> None:
        self._points = np.frombuffer(b"".join(descriptors), np.uint8).reshape(len(descriptors), -1)
        self._hashes = hashes
        self.median_distance = self.estimate_median(range(len(hashes)))

    def estimate_median(self, indices: Sequence[int]) -> int:
        distances = self.sample_distances(indices)
        return int(distances[len(distances) // 2]) if len(distances) else 0

    def compute_distances(self, pairs: Sequence[Pair]) -> np.ndarray:
        distances = np.empty(len(pairs), np.int64)
        for start in range(0, len(pairs), BATCH_SIZE):
            first, second = self._points[np.array(pairs[start : start + BATCH_SIZE]).T]
            difference = np.subtract(first, second, dtype=np.float32)
            distances[start : start + BATCH_SIZE] = np.einsum("ij,ij->i", difference, difference)
        return distances

    def sample_distances(self, indices: Sequence[int]) -> np.ndarray:
        """Return the sorted distances within a sample of `indices`. Sampling by content hash is stable under edits."""
        sample = sorted(indices, key=self._hashes.__getitem__)[:REFERENCE_COUNT]
        return np.sort(self._compute_matrix(np.array(sample))[np.triu_indices(len(sample), 1)]).astype(np.int64)

    def find_spanning_pairs(self, indices: Sequence[int], max_distance: int) -> dict[Pair, int]:
        """Return the edges below `max_distance` of an approximate minimum spanning tree of `indices`, with lengths.

        A k-nearest-neighbour graph would leave each static part of a video disconnected from the rest.
        """
        distances: dict[Pair, int] = {}
        members = np.array(indices)
        for positions in iterate_tree_leaves(self._points[members].astype(np.float32), TREE_COUNT):
            matrix = self._compute_matrix(members[positions])
            has_neighbour = (matrix < max_distance).sum(axis=1) > 1
            vertices = members[positions][has_neighbour].tolist()
            for row, column, distance in _iterate_spanning_tree(matrix[np.ix_(has_neighbour, has_neighbour)]):
                if distance < max_distance:
                    distances[min(vertices[row], vertices[column]), max(vertices[row], vertices[column])] = distance
        return distances

    def _compute_matrix(self, indices: np.ndarray) -> np.ndarray:
        points = self._points[indices].astype(np.float32)
        return compute_squared_distances(points, points)


def _iterate_spanning_tree(matrix: np.ndarray) -> Iterator[tuple[int, int, int]]:
    """Prim's algorithm; overwrites `matrix`. SciPy's omits zero distances, and does not specify how it breaks ties."""
    distances, parents = np.full(len(matrix), np.inf, np.float32), np.zeros(len(matrix), np.int64)
    vertex = 0
    for _ in range(len(matrix) - 1):
        matrix[:, vertex] = distances[vertex] = np.inf
        parents[matrix[vertex] < distances] = vertex
        np.minimum(distances, matrix[vertex], out=distances)
        vertex = int(distances.argmin())
        yield int(parents[vertex]), vertex, int(distances[vertex])
