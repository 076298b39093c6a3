"""Images in Hugging Face datasets."""

import re
import zipfile
import zlib
from functools import lru_cache
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import datasets
from huggingface_hub import hf_hub_download
from PIL import Image

from ..images.decoding import decode_image

ZIP_MEMBER_PATTERN = re.compile(r"zip://(.+?)::(.+)")
HUB_FILE_PATTERN = re.compile(r"hf://datasets/([^@]+)@([^/]+)/(.+)")
MAX_MEMBER_BYTES = 1_000_000_000


def get_image_bytes(image: dict[str, Any] | None) -> bytes:
    """Raises `OSError` if the image is missing or its archive is corrupt."""
    if image is None or not (image["bytes"] is not None or image["path"]):
        raise OSError("the row has no image")
    if image["bytes"] is not None:
        return image["bytes"]
    if not (member := ZIP_MEMBER_PATTERN.fullmatch(image["path"])):
        return _get_local_file(image["path"]).read_bytes()
    try:
        file = _get_local_file(member[2])
        archive = _open_archive(file, file.stat().st_mtime_ns)
        if archive.getinfo(member[1]).file_size > MAX_MEMBER_BYTES:
            raise OSError(f"{member[1]} unpacks to more than the limit of {MAX_MEMBER_BYTES:,} bytes")
        return archive.read(member[1])
    except (KeyError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise OSError(f"{member[2]}: {error}") from None


@lru_cache(maxsize=64)
def _get_local_file(path: str) -> Path:
    """`datasets` may refer to a file by its URL on the Hub, although it has downloaded it."""
    if not (url := HUB_FILE_PATTERN.fullmatch(path)):
        return Path(path)
    repository, revision, name = url.groups()
    return Path(hf_hub_download(repository, name, repo_type="dataset", revision=unquote(revision)))


@lru_cache(maxsize=16)
def _open_archive(file: Path, mtime_ns: int) -> zipfile.ZipFile:
    """Cached, because opening an archive reads its entire index. `mtime_ns` invalidates the cache."""
    return zipfile.ZipFile(file)


class DecodedImageFeature(datasets.Image):
    """An image feature that decodes with wastebench's decoder, so its pixels equal a model's input."""

    def decode_example(self, value: dict[str, Any], token_per_repo_id: object = None) -> Image.Image:
        return Image.fromarray(decode_image(get_image_bytes(value)))
