"""python -m wastebench.curation.wild_views SOURCE: finds wild's images that show the same object or location.

It rewrites datasets/wild/views.csv.
"""

import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from ..datasets.manifest import Row
from . import taco
from .duplicate_removal import ImagePair, Keypoints, compute_cosines, write_pairs
from .embedding import Embed, open_embedder
from .wild import list_landfill_images, list_street_crops

CARD_DIRECTORY = Path("datasets/wild")
# Images of one item were taken within minutes, so closer file numbers get a lower similarity threshold.
LANDFILL_COSINES = {1: 0.2, 4: 0.5, 40: 0.6, 1000: 0.75}  # by the largest gap between the numbers
MATCH_COSINE = 0.85
MAX_GROUP_SIZE = 12  # or similarity would chain every shard of glass into one group
NEIGHBOUR_COUNT, MIN_KEYPOINTS = 4, 12
MAX_GAP, NEARBY_COSINE = 5, 0.48


def compute_centred_cosines(features: np.ndarray) -> np.ndarray:
    """Centring removes the contribution of a background that all images share."""
    return compute_cosines(features - features.mean(axis=0))


def find_landfill_pairs(source: Path, embed: Embed) -> Iterator[ImagePair]:
    """Yields the pairs that merge groups, most similar first. Keypoints would only match the concrete floor."""
    images = [Row(image.id, "", image.label, "", "") for image in list_landfill_images(source)]
    cosines = compute_centred_cosines(embed(images))
    labels = np.array([image.label for image in images])
    numbers = np.array([int(Path(image.id).stem.rpartition("_")[2]) for image in images], np.int16)
    gaps = abs(numbers[:, None] - numbers)
    margins = cosines - np.select([gaps <= gap for gap in LANDFILL_COSINES], list(LANDFILL_COSINES.values()))
    margins[cosines >= MATCH_COSINE] += 1
    candidates = np.argwhere(np.triu((margins >= 0) & (labels[:, None] == labels), 1)).tolist()
    groups = DisjointSet(range(len(images)))
    for a, b in sorted(candidates, key=lambda pair: -margins[pair[0], pair[1]]):
        merged_size = groups.subset_size(a) + groups.subset_size(b)
        if (cosines[a, b] >= MATCH_COSINE or merged_size <= MAX_GROUP_SIZE) and groups.merge(a, b):
            yield ImagePair(images[a].id, images[b].id, cosines[a, b])


def find_street_pairs(source: Path, embed: Embed) -> Iterator[ImagePair]:
    """Yields pairs whose keypoints match, or whose images or crops are similar. Consecutive images need less."""
    crops, _ = list_street_crops(source, CARD_DIRECTORY)
    links = [link for link in taco.link_images(source) if link.path in crops]
    cosines = compute_centred_cosines(embed([Row(link.path, "", "", "", "") for link in links]))
    parents = np.array([index for index, link in enumerate(links) for _ in crops[link.path]])
    crop_cosines = compute_centred_cosines(embed([row for link in links for row in crops[link.path]]))
    np.maximum.at(cosines, (parents[:, None], parents), crop_cosines * (parents[:, None] != parents))
    names = [Path(link.image.name) for link in links]
    batches = np.array([name.parent.name for name in names])
    numbers = np.array([int(name.stem.removeprefix("IMG_")) for name in names])
    is_nearby = (batches[:, None] == batches) & (abs(numbers[:, None] - numbers) <= MAX_GAP)
    is_candidate = is_nearby.copy()
    np.put_along_axis(is_candidate, np.argsort(-cosines, axis=1)[:, :NEIGHBOUR_COUNT], True, axis=1)
    get_keypoints = cache(lambda index: Keypoints.from_bytes((source / links[index].path).read_bytes()))
    for a, b in np.argwhere(np.triu(is_candidate | is_candidate.T, 1)).tolist():
        inlier_count = get_keypoints(a).count_inliers(get_keypoints(b), MIN_KEYPOINTS)
        if inlier_count >= MIN_KEYPOINTS or cosines[a, b] >= (NEARBY_COSINE if is_nearby[a, b] else MATCH_COSINE):
            yield ImagePair(links[a].path, links[b].path, cosines[a, b], inlier_count)


def main(source: Path) -> None:
    with open_embedder(source, "mobilenetv2") as embed:
        pairs = sorted([*find_landfill_pairs(source, embed), *find_street_pairs(source, embed)])
    write_pairs(CARD_DIRECTORY, pairs)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
