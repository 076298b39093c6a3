"""Caches large JPEGs decoded by the audit until a model in the same command reads them.

Decoding dominates a first run on phone images. The cache changes neither the pixels nor the reported time.
"""

import io
import os
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
from PIL import Image

from ..utils import locks
from ..utils.files import remove_path
from ..utils.paths import get_data_directory
from .decoding import DECODE_ERRORS, JPEG_START, DecodedImage, open_image

DIRECTORY_VARIABLE = "WASTEBENCH_REDUCED_PHOTOS"  # inherited by the command's workers
TYPICAL_IMAGE_SIZE = 224  # an image decoded for this size also serves sizes from about 190 to 375
MIN_LARGE_IMAGE_SIZE = 8 * TYPICAL_IMAGE_SIZE  # from this size, JPEG decodes at 1/4 scale or less
MAX_CACHED_IMAGES = 400  # of about 2 MB each

_saved_seconds: list[float] = []


@contextmanager
def enable_decode_cache() -> Iterator[None]:
    directory = get_data_directory() / "cache" / f"photos-{uuid.uuid4().hex}"
    locks.lease_path(directory)
    os.environ[DIRECTORY_VARIABLE] = str(directory)
    try:
        yield
    finally:
        os.environ.pop(DIRECTORY_VARIABLE, None)
        remove_path(directory)


def open_thumbnail(data: bytes, content_hash: str, image_size: int) -> DecodedImage:
    """Like `open_image` for a small `image_size`. Caches a large JPEG, which doesn't change the result."""
    if not _is_large_jpeg(data):
        return open_image(data, image_size)
    start_time = time.thread_time()
    decoded = open_image(data, TYPICAL_IMAGE_SIZE)
    seconds = time.thread_time() - start_time
    if directory := os.environ.get(DIRECTORY_VARIABLE):
        with suppress(OSError):  # a cache miss only costs a second decode
            Path(directory).mkdir(parents=True, exist_ok=True)
            if len(os.listdir(directory)) < MAX_CACHED_IMAGES:  # noqa: PTH208 (only the count matters)
                np.savez(
                    Path(directory, content_hash), pixels=np.asarray(decoded.image), size=decoded.size, seconds=seconds
                )
    return decoded._replace(image=decoded.image.reduce(2))


def _is_large_jpeg(data: bytes) -> bool:
    with suppress(*DECODE_ERRORS, Image.DecompressionBombError):
        return (
            data.startswith(JPEG_START)
            and min(Image.open(io.BytesIO(data), formats=["JPEG"]).size) >= MIN_LARGE_IMAGE_SIZE
        )
    return False


def pop_decoded_image(content_hash: str, image_size: int) -> Image.Image | None:
    """Remove the cached image, and return it if it equals what `open_image` decodes for `image_size`."""
    if not (directory := os.environ.get(DIRECTORY_VARIABLE)):
        return None
    file = Path(directory, f"{content_hash}.npz")
    try:
        with np.load(file) as entry:
            pixels, shorter_side, seconds = entry["pixels"], entry["size"].min(), float(entry["seconds"])
        file.unlink()
    except OSError, ValueError, EOFError, KeyError, BadZipFile:
        return None
    expected_scale = max(scale for scale in (1, 2, 4, 8) if scale == 1 or shorter_side // (2 * image_size) >= scale)
    if expected_scale != round(shorter_side / min(pixels.shape[:2])):
        return None
    _saved_seconds.append(seconds)
    return Image.fromarray(pixels)


def get_saved_decode_seconds() -> float:
    """Return the CPU seconds of decoding that cache hits have saved this process."""
    return sum(_saved_seconds)
