"""python -m wastebench.curation.object_views SOURCE: finds CompostNet's images that show the same object.

It rewrites datasets/compostnet/views.csv, and reports the accuracy with and without these images in training.
"""

import sys
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from ..datasets.dataset import Dataset
from ..datasets.manifest import Manifest
from ..datasets.store import ImageStore
from ..execution.job import Job, train_model
from ..images.sequences import Images
from ..runs.entry import make_entries
from .compostnet import build_compostnet, curate_without_duplicates
from .duplicate_removal import Curation, ImagePair, Keypoints, compute_cosines, name_groups, write_pairs

CARD_DIRECTORY = Path("datasets/compostnet")
NEIGHBOUR_COUNT = 5
# Below MATCH_COSINE, DINOv2 also pairs different sheets of cardboard or foil, so keypoints must agree too.
MATCH_COSINE, CANDIDATE_COSINE = 0.94, 0.6
MIN_KEYPOINTS = 30


def find_pairs(curation: Curation, features: np.ndarray) -> list[ImagePair]:
    images = list(curation.images.values())
    cosines = compute_cosines(features)
    nearest = np.argsort(-cosines, axis=1)[:, :NEIGHBOUR_COUNT].tolist()
    candidates = {
        (min(a, b), max(a, b)) for a, row in enumerate(nearest) for b in row if cosines[a, b] >= CANDIDATE_COSINE
    }
    get_keypoints = cache(lambda index: Keypoints.from_bytes(images[index].read()))
    pairs = []
    for a, b in sorted(candidates):
        inlier_count = get_keypoints(a).count_inliers(get_keypoints(b), MIN_KEYPOINTS)
        if cosines[a, b] >= MATCH_COSINE or inlier_count >= MIN_KEYPOINTS:
            pairs.append(ImagePair(images[a].id, images[b].id, cosines[a, b], inlier_count))
    return pairs


def main(source: Path) -> None:
    curation = curate_without_duplicates(source)
    unfiltered = curation.to_manifest(name_groups([[name] for name in curation.images]))
    (entry,), _ = make_entries(["dinov2-svm"], ["none"], {})
    with TemporaryDirectory() as temporary_directory:
        store = ImageStore(Path(temporary_directory, "images.arrow"))
        store.write((row.sha256, source / row.id) for row in unfiltered.rows)

        def evaluate_and_embed(title: str, manifest: Manifest) -> np.ndarray:
            dataset = Dataset("compostnet", title, manifest, store)
            job = Job(entry, dataset, seed=0)
            model, _ = train_model(job, Path(temporary_directory), job.create_cache())
            test = dataset.get_labelled_images(dataset.get_shuffled_rows("test"))
            accuracy = np.mean(model.predict_proba(test).argmax(axis=1) == test.labels)
            print(f"{title}: {len(manifest.splits['train']):,} training images, test accuracy {accuracy:.1%}")
            all_images = Images(store.read, [curation.scan.hashes[name] for name in curation.images])
            return model.embed(all_images)  # type: ignore[attr-defined]

        write_pairs(CARD_DIRECTORY, find_pairs(curation, evaluate_and_embed("with views", unfiltered)))
        evaluate_and_embed("without views", build_compostnet(source, CARD_DIRECTORY)[0])


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
