"""Marin et al.'s and Nnamoko et al.'s image transformations, implemented with OpenCV."""

import math
from collections.abc import Callable

import cv2
import numpy as np

Rng = np.random.Generator
LEVELS = np.arange(256.0)


def warp_affine(
    image: np.ndarray, degrees: float = 0, shift_x: float = 0, shift_y: float = 0, shear: float = 0, zoom: float = 1
) -> np.ndarray:
    """Warps about the centre, replicating borders. Shifts are fractions of the image size; `shear` is a slope."""
    height, width = image.shape[:2]
    cos, sin = zoom * math.cos(math.radians(degrees)), zoom * math.sin(math.radians(degrees))
    (a, b), (c, d) = (cos, cos * shear + sin), (-sin, cos - sin * shear)
    x, y = (width - 1) / 2, (height - 1) / 2
    matrix = np.array([[a, b, x + shift_x * width - a * x - b * y], [c, d, y + shift_y * height - c * x - d * y]])
    return cv2.warpAffine(image, matrix, (width, height), borderMode=cv2.BORDER_REPLICATE)


def apply_random_affine(image: np.ndarray, rng: Rng, rotation: float, shift: float, shear: float) -> np.ndarray:
    rotation_factor, x_factor, y_factor, shear_factor, flip_value = rng.uniform(-1, 1, 5)
    image = cv2.flip(image, 1) if flip_value > 0 else image
    slope = math.tan(math.radians(shear_factor * shear))
    return warp_affine(image, rotation_factor * rotation, x_factor * shift, y_factor * shift, slope)


def _apply_lookup_table(image: np.ndarray, table: np.ndarray) -> np.ndarray:
    return cv2.LUT(image, table.round().clip(0, 255).astype(np.uint8))


def _adjust_hsv(image: np.ndarray, hue: float = 0, saturation: float = 1) -> np.ndarray:
    table = np.stack([(LEVELS + round(256 * hue)) % 256, LEVELS * saturation, LEVELS], axis=-1)[None]
    return cv2.cvtColor(_apply_lookup_table(cv2.cvtColor(image, cv2.COLOR_RGB2HSV_FULL), table), cv2.COLOR_HSV2RGB_FULL)


NNAMOKO: dict[str, Callable[[np.ndarray, Rng], np.ndarray]] = {
    "rotation": lambda image, rng: warp_affine(image, degrees=rng.uniform(-40, 40)),
    "width shift": lambda image, rng: warp_affine(image, shift_x=rng.uniform(-0.2, 0.2)),
    "height shift": lambda image, rng: warp_affine(image, shift_y=rng.uniform(-0.2, 0.2)),
    "shear": lambda image, rng: warp_affine(image, shear=rng.uniform(-0.2, 0.2)),
    "zoom": lambda image, rng: warp_affine(image, zoom=rng.uniform(0.8, 1.2)),
    "horizontal flip": lambda image, rng: cv2.flip(image, 1),
    "vertical flip": lambda image, rng: cv2.flip(image, 0),
    "blur": lambda image, rng: cv2.blur(image, (3, 3)),
    "brightness": lambda image, rng: _apply_lookup_table(image, LEVELS * rng.uniform(1.1, 1.5)),
    "contrast": lambda image, rng: _apply_lookup_table(image, (LEVELS + image.mean()) / 2),
    "gamma": lambda image, rng: _apply_lookup_table(image, LEVELS**2 / 255),
    "hue": lambda image, rng: _adjust_hsv(image, hue=0.1),
    "saturation": lambda image, rng: _adjust_hsv(image, saturation=3),
}
_CHOICES = [lambda image, rng: image, *NNAMOKO.values()]


def apply_random_transformation(image: np.ndarray, rng: Rng) -> np.ndarray:
    """Applies one of the paper's 13 transformations or the identity, with equal probability."""
    return _CHOICES[rng.integers(len(_CHOICES))](image, rng)
