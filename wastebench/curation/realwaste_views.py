"""python -m wastebench.curation.realwaste_views SOURCE: finds RealWaste's images that may show the same object.

It rewrites datasets/realwaste/views.csv.
"""

import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ..datasets.manifest import Row
from .duplicate_removal import ImagePair, write_pairs
from .embedding import open_embedder
from .realwaste import list_images
from .wild_views import compute_centred_cosines

CARD_DIRECTORY = Path("datasets/realwaste")
BACKBONES = ("siglip2", "mobilenetv2")
# Ranks are used because no cosine threshold fits both crumpled foil, which all looks similar, and printed packaging.
MAX_RANKS = {4: 20, 40: 5, 1000: 2}  # by the largest gap between the file numbers


def find_pairs(rows: Sequence[Row], cosines: np.ndarray) -> list[ImagePair]:
    """Returns the mutual nearest neighbours within each class, the most likely pairs first."""
    labels = np.array([row.label for row in rows])
    numbers = np.array([int(Path(row.id).stem.rpartition("_")[2]) for row in rows])
    ranked_pairs = []
    for label in np.unique(labels):
        indices = np.flatnonzero(labels == label)
        class_cosines = cosines[np.ix_(indices, indices)]
        ranks = np.argsort(np.argsort(-class_cosines, axis=1), axis=1) + 1
        gaps = abs(numbers[indices, None] - numbers[indices])
        max_ranks = np.select([gaps <= gap for gap in MAX_RANKS], list(MAX_RANKS.values()))
        relative_ranks = np.maximum(ranks, ranks.T) / max_ranks
        for a, b in np.argwhere(np.triu(relative_ranks <= 1, 1)):
            pair = ImagePair(rows[indices[a]].id, rows[indices[b]].id, class_cosines[a, b])
            ranked_pairs.append((relative_ranks[a, b], -pair.cosine, pair))
    return [pair for *_, pair in sorted(ranked_pairs)]


def main(source: Path) -> None:
    rows = [Row(image.id, "", image.label, "", "") for image in list_images(source)]
    cosines = []
    for backbone in BACKBONES:
        with open_embedder(source, backbone) as embed:
            cosines.append(compute_centred_cosines(embed(rows)))
    write_pairs(CARD_DIRECTORY, find_pairs(rows, np.mean(cosines, axis=0)))


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
