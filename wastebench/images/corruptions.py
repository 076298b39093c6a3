"""Camera faults for robustness tests, each at two fixed severities.

Every image is first resized to an area of IMAGE_SIZE squared, so that a severity is independent of the resolution
and all models receive the same pixels. Random numbers come from `RandomState`, whose streams NumPy has frozen.
"""

import io
from collections.abc import Callable, Container, Sequence
from functools import cache
from math import isqrt, sqrt
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageFilter

from ..utils.errors import WastebenchError, format_suggestion
from ..utils.files import hash_bytes
from .decoding import open_image
from .sequences import Images, Reader

# Bump this version when a corruption, its parameters or the sample of test images changes.
CORRUPTIONS_VERSION = 1
IMAGE_SIZE = 384
GAMMA = 2.2
FULL_WELL_ELECTRONS, READ_NOISE_ELECTRONS = 150, 1.0
SMUDGE_GRID_SIZE, SMUDGE_BLUR_RADIUS, SMUDGE_OPACITY = 8, 2, 0.4
SPECK_GRID_SIZE, SPECK_AREA_RATIO = 64, 0.02
MUD_COLOUR = np.array([92, 72, 48], np.float32)


def _apply_motion_blur(image: np.ndarray, length: float, rng: np.random.RandomState) -> np.ndarray:
    """Average along a line of `length` pixels at a random angle."""
    angle, radius, (height, width) = rng.uniform(0, np.pi), int(length) // 2, image.shape[:2]
    padded = np.pad(image, ((radius, radius), (radius, radius), (0, 0)), mode="edge")
    offsets = radius + np.rint(np.outer(range(-radius, radius + 1), [np.sin(angle), np.cos(angle)])).astype(int)
    total = np.zeros(image.shape, np.uint16)
    for top, left in offsets:
        total += padded[top : top + height, left : left + width]
    return total / np.float32(len(offsets))


def _apply_defocus(image: np.ndarray, radius: float, rng: np.random.RandomState) -> np.ndarray:
    """Average over a disk of `radius` pixels, one column of the disk at a time."""
    radius, (height, width) = int(radius), image.shape[:2]
    sums = np.pad(image, ((radius + 1, radius), (radius, radius), (0, 0)), mode="edge").cumsum(axis=0, dtype=np.int32)
    total, pixel_count = np.zeros(image.shape, np.int32), 0
    for left in range(2 * radius + 1):
        half_height, columns = isqrt(radius**2 - (left - radius) ** 2), sums[:, left : left + width]
        total += columns[radius + half_height + 1 :][:height]
        total -= columns[radius - half_height :][:height]
        pixel_count += 2 * half_height + 1
    return total / pixel_count


def _apply_low_light(image: np.ndarray, stops: float, rng: np.random.RandomState) -> np.ndarray:
    """Underexpose by `stops` in linear light, and add shot noise and read noise."""
    electrons = ((np.arange(256) / 255) ** GAMMA * FULL_WELL_ELECTRONS / 2**stops)[image]
    electrons += rng.standard_normal(image.shape) * np.sqrt(electrons + READ_NOISE_ELECTRONS**2)
    return 255 * (electrons.clip(0).astype(np.float32) / FULL_WELL_ELECTRONS) ** (1 / GAMMA)


def _apply_jpeg(image: np.ndarray, quality: float, rng: np.random.RandomState) -> np.ndarray:
    stream = io.BytesIO()
    Image.fromarray(image).save(stream, "JPEG", quality=int(quality), subsampling="4:2:0")
    return np.asarray(Image.open(stream))


def _apply_dirty_lens(image: np.ndarray, coverage: float, rng: np.random.RandomState) -> np.ndarray:
    """Cover the fraction `coverage` with blurring, translucent smudges, and add dark specks."""

    def draw_mask(grid_size: int, fraction: float) -> np.ndarray:
        grid = Image.fromarray(rng.standard_normal((grid_size, grid_size)).astype(np.float32))
        field = np.asarray(grid.resize(image.shape[1::-1], Image.Resampling.BICUBIC))
        return (field - np.quantile(field[::2, ::2], 1 - fraction) + 0.5).clip(0, 1)[..., None]

    blurred = np.asarray(Image.fromarray(image).filter(ImageFilter.GaussianBlur(SMUDGE_BLUR_RADIUS)))
    smudge = blurred + SMUDGE_OPACITY * (MUD_COLOUR - blurred)
    smudged = image + draw_mask(SMUDGE_GRID_SIZE, coverage) * (smudge - image)
    return smudged + draw_mask(SPECK_GRID_SIZE, coverage * SPECK_AREA_RATIO) * (MUD_COLOUR / 2 - smudged)


# Each kind's function, and its parameter at severities 1 and 2.
KINDS: dict[str, tuple[Callable[[np.ndarray, float, np.random.RandomState], np.ndarray], tuple[float, ...]]] = {
    "motion-blur": (_apply_motion_blur, (11, 21)),
    "defocus": (_apply_defocus, (4, 7)),
    "low-light": (_apply_low_light, (1.5, 3)),
    "jpeg": (_apply_jpeg, (20, 10)),
    "dirty-lens": (_apply_dirty_lens, (0.15, 0.4)),
}


class Corruption(NamedTuple):
    kind: str
    severity: int

    def __str__(self) -> str:
        return f"{self.kind}-{self.severity}"

    def apply(self, image: np.ndarray, image_key: str) -> np.ndarray:
        """Corrupt the output of `resize_to_standard_area`. `image_key` seeds it, equally for all severities."""
        function, parameters = KINDS[self.kind]
        rng = np.random.RandomState(int(hash_bytes(f"{self.kind} {image_key}".encode())[:8], 16))
        return np.rint(function(image, parameters[self.severity - 1], rng)).clip(0, 255).astype(np.uint8)


CORRUPTIONS = [Corruption(kind, index + 1) for kind, (_, values) in KINDS.items() for index in range(len(values))]


def split_set_name(set_name: str, split_names: Container[str]) -> tuple[str, Corruption | None]:
    """Parse `SPLIT` or `SPLIT+KIND-SEVERITY`. A name in `split_names` is a split, even if it contains `+`."""
    split, separator, name = set_name.rpartition("+")
    if not separator or set_name in split_names:
        return set_name, None
    by_name = {str(corruption): corruption for corruption in CORRUPTIONS}
    if name not in by_name:
        raise WastebenchError(
            f"There is no corruption {name!r}.{format_suggestion(name, by_name)} There are {', '.join(by_name)}."
        )
    return split, by_name[name]


def resize_to_standard_area(image: np.ndarray) -> np.ndarray:
    height, width = image.shape[:2]
    scale = IMAGE_SIZE / sqrt(height * width)
    size = max(1, round(width * scale)), max(1, round(height * scale))
    return np.asarray(Image.fromarray(image).resize(size, Image.Resampling.BICUBIC))


def corrupt_images(read: Reader, image_keys: Sequence[str]) -> dict[Corruption, Images]:
    """Return the images under every corruption. Each file is decoded once and stays in memory."""
    sources = {
        hash_bytes(f"{image_key} {corruption} {CORRUPTIONS_VERSION}".encode()): (image_key, corruption)
        for corruption in CORRUPTIONS
        for image_key in image_keys
    }
    keys = {source: key for key, source in sources.items()}

    @cache
    def read_clean(image_key: str) -> np.ndarray:
        file_hash, *edges = image_key.split(" ")
        box = [int(edge) for edge in edges]
        return resize_to_standard_area(open_image(read(file_hash), IMAGE_SIZE // 2, box).to_array(box=box))

    def read_corrupted(key: str) -> bytes:
        (image_key, corruption), stream = sources[key], io.BytesIO()
        Image.fromarray(corruption.apply(read_clean(image_key), image_key)).save(stream, "PPM")
        return stream.getvalue()

    return {
        corruption: Images(read_corrupted, [keys[image_key, corruption] for image_key in image_keys])
        for corruption in CORRUPTIONS
    }
