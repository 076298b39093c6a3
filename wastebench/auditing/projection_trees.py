"""Random projection trees, which limit a nearest-neighbour search to the pairs within each leaf."""

from collections.abc import Iterator

import numpy as np

LEAF_SIZE = 1024


def iterate_tree_leaves(points: np.ndarray, tree_count: int) -> Iterator[np.ndarray]:
    """Yield the indices of `points` in each leaf of `tree_count` random projection trees."""
    rng = np.random.RandomState(0)
    for _ in range(tree_count if len(points) > LEAF_SIZE else 1):
        yield from _split_node(points, np.arange(len(points)), rng)


def _split_node(points: np.ndarray, members: np.ndarray, rng: np.random.RandomState) -> Iterator[np.ndarray]:
    if len(members) <= LEAF_SIZE:
        yield members
        return
    # The direction between two random points tends to have high variance, so the split rarely separates neighbours.
    first, second = points[members[rng.randint(len(members), size=2)]]
    order = np.argsort(points[members] @ (first - second), kind="stable")
    for half in np.array_split(members[order], 2):
        yield from _split_node(points, half, rng)
