"""Decodes image files to EXIF-oriented 8-bit sRGB, as an image viewer displays them."""

import io
import struct
import warnings
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import product
from math import ceil, floor
from typing import NamedTuple

import numpy as np
import pillow_heif
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError

from ..utils.errors import WastebenchError
from .resizing import SQUASH, Resizing

MAX_PIXELS = 120_000_000
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "AVIF", "HEIF", "PPM", "JPEG2000")
JPEG_START, JPEG_SCAN, JPEG_END = b"\xff\xd8", b"\xff\xda", b"\xff\xd9"
# The exceptions that Pillow's parsers raise on malformed input.
DECODE_ERRORS = (OSError, ValueError, SyntaxError, EOFError, RuntimeError, TypeError, LookupError, struct.error)
EXIF_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

pillow_heif.register_heif_opener()
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MAX_PIXELS is enforced instead
warnings.filterwarnings("ignore", module="PIL.TiffImagePlugin")  # warnings about malformed EXIF tags omit the file


class UnreadableImageError(WastebenchError):
    pass


class DecodedImage(NamedTuple):
    """A decoded image and its metadata."""

    image: Image.Image  # EXIF-oriented RGB, possibly at a reduced scale
    size: tuple[int, int]  # EXIF-oriented width and height at full scale
    orientation: int
    capture_time: str  # EXIF's `YYYY:MM:DD HH:MM:SS`, or empty
    camera: str
    is_truncated: bool

    def to_array(
        self, size: tuple[int, int] | None = None, box: Sequence[int] = (), resizing: Resizing = SQUASH
    ) -> np.ndarray:
        image = self.image
        if box:
            left, top, right, bottom = box
            if right > self.size[0] or bottom > self.size[1]:
                raise UnreadableImageError(f"the box {' '.join(map(str, box))} extends outside its image")
            x_scale, y_scale = image.width / self.size[0], image.height / self.size[1]
            image = image.crop(
                (floor(left * x_scale), floor(top * y_scale), ceil(right * x_scale), ceil(bottom * y_scale))
            )
        return np.array(resizing.apply(image, size) if size else image)


def decode_image(
    data: bytes, size: tuple[int, int] | None = None, box: Sequence[int] = (), resizing: Resizing = SQUASH
) -> np.ndarray:
    """Decode `data` to an array of (height, width, 3), resized to `size` = (height, width) if given.

    `box` is cropped first: left, top, right and bottom, in pixels of the EXIF-oriented image.
    """
    return open_image(data, resizing.scaled(max(size)) if size else None, box).to_array(size, box, resizing)


def open_image(data: bytes, image_size: int | None = None, box: Sequence[int] = ()) -> DecodedImage:
    """Decode `data`. With `image_size`, a JPEG is decoded at the lowest scale that the image or its `box` needs."""
    try:
        try:
            return _load_image(data, image_size, box)
        except OSError:
            # Pillow has no exception type for truncation. An end marker fixes no other error, so those recur.
            if not _is_nearly_complete_jpeg(data + JPEG_END):
                raise
            return _load_image(data + JPEG_END, image_size, box)._replace(is_truncated=True)
    except Image.DecompressionBombError:
        raise UnreadableImageError(f"it exceeds the limit of {MAX_PIXELS // 10**6} megapixels; scale it down") from None
    except UnidentifiedImageError:
        raise UnreadableImageError("it is not an image" if data else "it is empty") from None
    except DECODE_ERRORS as error:
        raise UnreadableImageError(f"it is corrupt ({error})") from None


def encode_png(pixels: np.ndarray) -> bytes:
    stream = io.BytesIO()
    Image.fromarray(pixels).save(stream, "PNG", compress_level=1)
    return stream.getvalue()


def _load_image(data: bytes, image_size: int | None, box: Sequence[int]) -> DecodedImage:
    image: Image.Image = Image.open(io.BytesIO(data), formats=FORMATS)
    width, height = image.size
    if width * height > MAX_PIXELS:
        raise Image.DecompressionBombError
    if image_size:
        # Reduced-scale JPEG decoding is faster; at twice the target size the difference is not visible.
        min_size = 2 * image_size * (min(width, height) / min(box[2] - box[0], box[3] - box[1]) if box else 1)
        image.draft(None, (ceil(min_size), ceil(min_size)))
    image.load()
    orientation, capture_time, camera = _read_exif_tags(image)
    size = (height, width) if orientation >= 5 else (width, height)
    return DecodedImage(to_oriented_srgb(image), size, orientation, capture_time, camera, is_truncated=False)


def to_oriented_srgb(image: Image.Image) -> Image.Image:
    """Return `image` as a viewer displays it."""
    image.load()
    if (orientation := _read_exif_tags(image)[0]) in EXIF_TRANSPOSES:
        # Not `ImageOps.exif_transpose`, which writes the tags back and fails on any that is mistyped.
        image = image.transpose(EXIF_TRANSPOSES[orientation])
    return _to_srgb(image)


def _read_exif_tags(image: Image.Image) -> tuple[int, str, str]:
    """Return the orientation, capture time and camera model. Malformed tags are ignored, as in viewers."""
    orientation, capture_time, camera = 1, "", ""
    with suppress(*DECODE_ERRORS):
        if exif := image.getexif():
            orientation = next((value for value in EXIF_TRANSPOSES if value == exif.get(ExifTags.Base.Orientation)), 1)
            camera = str(exif.get(ExifTags.Base.Model, ""))
            capture_time_tag = ExifTags.Base.DateTimeOriginal
            capture_time = str(exif.get_ifd(ExifTags.IFD.Exif).get(capture_time_tag) or exif.get(capture_time_tag, ""))
    return orientation, capture_time, camera


def _is_nearly_complete_jpeg(data: bytes) -> bool:
    """Whether a truncated JPEG, with an end marker appended, lacks only a few rows or part of its last scan."""
    if not data.startswith(JPEG_START):
        return False
    image = Image.open(io.BytesIO(data), formats=["JPEG"])
    if image.info.get("progressive"):
        # The last scan ends at coefficient 63 and has a successive approximation bit position of 0.
        header = data[data.rfind(JPEG_SCAN) + 2 :]
        header_length = int.from_bytes(header[:2])
        return (
            6 < header_length < len(header)
            and header[header_length - 2] == 63
            and header[header_length - 1] & 0x0F == 0
        )
    max_missing_rows = min(32, image.height // 20)
    last_required_row = np.asarray(
        image.crop((0, image.height - max_missing_rows - 1, image.width, image.height - max_missing_rows))
    )
    return not np.isin(last_required_row, (127, 128)).all()  # missing rows decode as mid-grey


def _to_srgb(image: Image.Image) -> Image.Image:
    profile = image.info.get("icc_profile")
    if image.mode.startswith(("I", "F")):
        image = Image.fromarray(_scale_to_uint8(np.asarray(image)))
    elif image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    if profile and image.mode in ("RGB", "CMYK") and (transform := _build_srgb_transform(profile, image.mode)):
        return transform.apply(image)
    return image if image.mode == "RGB" else image.convert("RGB")


def _scale_to_uint8(samples: np.ndarray) -> np.ndarray:
    """Scale from the conventional range that fits `samples`, or else from their actual range extended to 0."""
    is_float, is_finite = samples.dtype.kind == "f", np.isfinite(samples)
    low, high = float(samples.min(initial=0, where=is_finite)), float(samples.max(initial=0, where=is_finite))
    overshoot = 0.25 if is_float else 0  # resampling leaves floats slightly out of range
    levels = (1, 255, 4095, 65535) if is_float else (255, 4095, 65535)
    for level in levels:
        is_nearly_black = level != levels[0] and high < level / 16
        if -overshoot * level <= low and high <= (1 + overshoot) * level and not is_nearly_black:
            low, high = 0, level
            break
    scale = 255 / (high - low)
    return np.nan_to_num(samples.astype(np.float32) * scale - low * scale).clip(0, 255).round().astype(np.uint8)


@lru_cache(maxsize=32)
def _build_srgb_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    with suppress(OSError, ImageCms.PyCMSError):
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        # NOCACHE makes the transform thread-safe.
        transform = ImageCms.buildTransform(
            source, ImageCms.createProfile("sRGB"), mode, "RGB", flags=ImageCms.Flags.NOCACHE
        )
        # The description is not sufficient: Samsung's wide gamut is "DCI-P3 D65 Gamut with sRGB Transfer".
        is_srgb = (
            mode == "RGB" and "sRGB" in ImageCms.getProfileDescription(source) and _is_identity_transform(transform)
        )
        return None if is_srgb else transform
    return None  # viewers also ignore a corrupt profile


def _is_identity_transform(transform: ImageCms.ImageCmsTransform) -> bool:
    colours = np.array([list(product((64, 128, 192), repeat=3))], np.uint8)
    return np.abs(np.asarray(transform.apply(Image.fromarray(colours))).astype(int) - colours).max() <= 3
