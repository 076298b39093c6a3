"""Converts what `predict` accepts as images to files and encoded images."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from ..datasets.image_files import describe_other_files, index_files, is_image
from ..images.decoding import DECODE_ERRORS, encode_png, to_oriented_srgb
from ..utils.console import print_notice
from ..utils.errors import WastebenchError

SUPPORTED_INPUTS = "paths, PIL images, uint8 arrays, `Images` or a Hugging Face image column"


class ImageInput(NamedTuple):
    name: str | int  # a file's path, or the index of an in-memory image
    data: bytes | None = None

    def read_bytes(self) -> bytes:
        return Path(str(self.name)).read_bytes() if self.data is None else self.data


def stream_image_inputs(images: Any) -> Iterator[ImageInput]:
    """Encode `images` lazily. The first is encoded at once, so that a wrong argument fails before a model loads."""
    if isinstance(images, Mapping) and not _is_encoded_image(images):
        raise WastebenchError(f"`images` is a {type(images).__name__}. Pass one of its values, such as a split.")
    if "image" in (getattr(images, "column_names", None) or ()):
        images = images["image"]
    items = [images] if _is_single_item(images) else images
    inputs = chain.from_iterable(_convert_item(item, index) for index, item in enumerate(items))
    if isinstance(items, list | tuple) and items and all(isinstance(item, str | PathLike) for item in items):
        if not any(Path(item).expanduser().exists() for item in items):
            raise WastebenchError(f"{items[0]}: no such file or directory.")
        return iter(list(inputs))
    if (first := next(inputs, None)) is None:
        raise WastebenchError("Pass at least one image file or directory.")
    return chain([first], inputs)


def _is_encoded_image(value: Any) -> bool:
    """Whether `value` is a cell of a Hugging Face image column with `decode=False`."""
    return isinstance(value, Mapping) and value.keys() == {"bytes", "path"}


def _is_single_item(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.ndim != 4 and value.dtype.kind not in "OU"
    return isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable)


def _list_directory(directory: Path) -> list[Path]:
    files = index_files(directory)
    if note := describe_other_files(files):
        print_notice(f"{directory}: {note}")
    if not (images := [file for name, file in files.items() if is_image(name)]):
        raise WastebenchError(f"{directory} holds no images.")
    return images


def _convert_item(item: Any, index: int) -> list[ImageInput]:
    if _is_encoded_image(item):
        item = item["bytes"] or item["path"]
    if isinstance(item, str | PathLike):
        path = Path(item).expanduser()
        return [ImageInput(str(file)) for file in (_list_directory(path) if path.is_dir() else [path])]
    if isinstance(item, np.ndarray):
        if item.dtype != np.uint8 or not item.size or item.ndim < 2 or item.shape[2:] not in ((), (1,), (3,), (4,)):
            raise WastebenchError(
                f"Image {index} is a {item.dtype} array of shape {item.shape}. "
                "Pass uint8 RGB pixels of shape (height, width, 3)."
            )
        item = encode_png(item[:, :, 0] if item.shape[2:] == (1,) else item)
    elif isinstance(item, Image.Image):
        try:
            item = encode_png(np.asarray(to_oriented_srgb(item)))
        except DECODE_ERRORS as error:
            raise WastebenchError(f"Can't read image {index}: {error}") from None
    if not isinstance(item, bytes):
        raise WastebenchError(f"Image {index} is of type {type(item).__name__}. Pass {SUPPORTED_INPUTS}.")
    return [ImageInput(index, item)]
