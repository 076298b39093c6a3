"""Predicts the classes of images with a saved model, in a worker."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..cache.feature_cache import MemoryCache
from ..images.decoding import UnreadableImageError, decode_image
from ..images.sequences import Images
from ..metrics.model_output import is_labels_only, predict_probabilities
from ..utils.files import hash_bytes
from .abstention import compute_nearest_distances
from .image_inputs import ImageInput
from .model_loading import SavedModel


@dataclass(frozen=True)
class FilePredictions:
    files: list[str | int]  # the `name` of each readable input
    probabilities: np.ndarray
    distances: np.ndarray | None
    unreadable: dict[str | int, str]
    labels_only: bool = False


def predict_files(
    saved_model: SavedModel, inputs: list[ImageInput], references: np.ndarray | None, is_export: bool = False
) -> FilePredictions:
    """Predict the readable `inputs`. An input is test-decoded only if the model raised an error or never read it."""
    model, contents, unreadable, accessed_hashes = saved_model.load(MemoryCache()), {}, {}, set()
    files = [image.name for image in inputs]
    for image in inputs:
        try:
            contents[image.name] = image.read_bytes()
        except OSError as error:
            unreadable[image.name] = (error.strerror or "it can't be opened").lower()
    hashes = {file: hash_bytes(data) for file, data in contents.items()}
    by_hash = {hashes[file]: data for file, data in contents.items()}

    def read_content(content_hash: str) -> bytes:
        accessed_hashes.add(content_hash)
        return by_hash[content_hash]

    def predict_readable() -> FilePredictions:
        readable = [file for file in files if file not in unreadable]
        if not readable:
            return FilePredictions([], np.empty((0, len(saved_model.class_names))), None, unreadable)
        images = Images(read_content, [hashes[file] for file in readable])
        probabilities = predict_probabilities(model, images, saved_model.class_names)
        distances = _compute_distances(model, images, references, is_export)
        return FilePredictions(readable, probabilities, distances, unreadable, is_labels_only(model))

    def record_unreadable(candidates: list[str | int]) -> bool:
        for file in candidates:
            try:
                decode_image(contents[file], (8, 8))
            except UnreadableImageError as error:
                unreadable[file] = str(error)
        return any(file in unreadable for file in candidates)

    try:
        predictions = predict_readable()
    except Exception:
        if not record_unreadable(list(contents)):
            raise
        return predict_readable()
    return (
        predict_readable()
        if record_unreadable([file for file in contents if hashes[file] not in accessed_hashes])
        else predictions
    )


def _compute_distances(model: Any, images: Images, references: np.ndarray | None, is_export: bool) -> np.ndarray | None:
    if is_export:  # an export contains its reference embeddings
        return model.compute_distances(images)
    return None if references is None else compute_nearest_distances(model.embed(images), references)
