"""Encodes the thumbnails of misclassified images for the HTML report."""

import base64
import io
from collections import Counter
from collections.abc import Sequence
from functools import partial

import numpy as np
from PIL import Image

from ..datasets.manifest import Row
from ..datasets.store import ImageStore
from ..images.decoding import open_image
from ..leaderboard.ranking import Ranking
from ..selection.dataset_lookup import find_run_dataset
from ..utils.console import print_notice
from ..utils.hardware import map_in_threads

THUMBNAIL_SIZE = 96
MAX_THUMBNAILS = 20_000  # about 60 MB
CHUNK_SIZE = 32  # images per task of a thread


def _encode_thumbnail(store: ImageStore, row: Row) -> str:
    box = [int(edge) for edge in row.box.split()]
    # `open_image` decodes at twice the requested size, which a model needs and a thumbnail doesn't.
    decoded = open_image(store.read(row.sha256), THUMBNAIL_SIZE // 2, box)
    pixels = decoded.to_array((THUMBNAIL_SIZE, THUMBNAIL_SIZE), box)
    Image.fromarray(pixels).save(stream := io.BytesIO(), "JPEG", quality=75)
    return base64.b64encode(stream.getvalue()).decode()


def encode_misclassified_images(rankings: Sequence[Ranking]) -> dict[str, str]:
    """Returns a base64 JPEG thumbnail of each image that a local entry misclassified, by `Row.image_key`."""
    thumbnails: dict[str, str] = {}
    image_counts: Counter[str] = Counter()
    for ranking in rankings:
        if not (entries := [entry for entry in ranking.entries if entry.is_local]):
            continue
        dataset_label = entries[0].dataset_label
        dataset = next(filter(None, (find_run_dataset(entry.runs[0]) for entry in entries)), None)
        if dataset is None:
            print_notice(f"The images of {dataset_label} are not on this machine, so they have no thumbnails.")
            continue
        test_rows, labels = ranking.manifest.splits[ranking.test_set], ranking.manifest.split_labels[ranking.test_set]
        is_wrong = np.any([classes != labels for entry in entries for classes in entry.predicted_classes], axis=0)
        rows = [test_rows[index] for index in np.flatnonzero(is_wrong) if test_rows[index].image_key not in thumbnails]
        if len(rows) > (capacity := MAX_THUMBNAILS - len(thumbnails)):
            print_notice(
                f"{len(rows) - capacity:,} misclassified images of {dataset_label} have no thumbnail: "
                f"the limit is {MAX_THUMBNAILS:,}."
            )
            rows = rows[:capacity]
        encoded = map_in_threads(partial(_encode_thumbnail, dataset.store), rows, CHUNK_SIZE)
        for row, thumbnail in zip(rows, encoded, strict=True):
            thumbnails[row.image_key] = thumbnail
            image_counts[dataset_label] += 1
    if image_counts:
        counts = ", ".join(f"{count:,} of {name}" for name, count in image_counts.items())
        print_notice(f"The report embeds thumbnails of misclassified images: {counts}. --format md embeds none.")
    return thumbnails
