"""Decodes a transfer set once, and draws augmented batches from it."""

import math
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import IO, TYPE_CHECKING

import cv2
import numpy as np

if TYPE_CHECKING:
    from wastebench import Images

DECODED_SCALE = 1.25  # relative to the input size, so that a typical crop is not enlarged
MIN_CROP_AREA = 0.5
MAX_ASPECT_RATIO = 4 / 3


def decode_images(sources: Sequence[Images], size: int, file: IO[bytes]) -> np.ndarray:
    """Returns the images of `sources` as an array that is mapped from `file`, so it may exceed the memory."""
    decoded_size = round(size * DECODED_SCALE)
    # Written before it is mapped: a full disk then raises OSError instead of SIGBUS.
    file.writelines(image.tobytes() for image in chain.from_iterable(images.stream(decoded_size) for images in sources))
    file.flush()
    return np.memmap(file, np.uint8, "r", shape=(sum(map(len, sources)), decoded_size, decoded_size, 3))


def draw_batches(
    pixels: np.ndarray, soft_labels: np.ndarray, size: int, batch_size: int, rng: np.random.Generator
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields one epoch. The last batch is filled with repeated images, since batch statistics need a full one."""
    for indices in np.resize(rng.permutation(len(pixels)), (math.ceil(len(pixels) / batch_size), batch_size)):
        yield np.stack([_augment_image(pixels[index], size, rng) for index in indices]), soft_labels[indices]


def _augment_image(image: np.ndarray, size: int, rng: np.random.Generator) -> np.ndarray:
    """Returns a random resized crop, in one of its eight orientations."""
    area, aspect_ratio = rng.uniform(MIN_CROP_AREA, 1), MAX_ASPECT_RATIO ** rng.uniform(-1, 1)
    height, width = (math.ceil(len(image) * min(1, math.sqrt(area * aspect_ratio**sign))) for sign in (-1, 1))
    top, left = (rng.integers(len(image) - length + 1) for length in (height, width))
    crop = cv2.resize(image[top : top + height, left : left + width], (size, size))
    return np.rot90(crop[:, :: rng.choice([-1, 1])], rng.integers(4))
