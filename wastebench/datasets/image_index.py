"""What leak detection needs of a custom dataset's images. Runs keep it, so that it outlives the image files."""

import io
import json
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from ..images.decoding import DecodedImage
from ..images.resizing import SQUASH
from ..utils.files import link_or_copy, read_record, write_text
from .store import ImageStore

FORMAT = 1
SOURCES_FILE, PREVIEWS_FILE = "sources.json", "previews.arrow"
PREVIEW_SIZE, PREVIEW_QUALITY = 64, 92


class SourceFields(NamedTuple):
    """What the source gave for an image, which its manifest row replaces. Empty where it gave none."""

    group: str = ""
    split: str = ""
    original_name: str = ""
    capture_time: str = ""
    camera: str = ""


def encode_preview(image: DecodedImage) -> bytes:
    stream = io.BytesIO()
    preview = SQUASH.apply(image.image, (PREVIEW_SIZE, PREVIEW_SIZE))
    preview.save(stream, "JPEG", quality=PREVIEW_QUALITY, comment=b"")
    return stream.getvalue()


def write_image_index(directory: Path, fields: Mapping[str, SourceFields], previews: Mapping[str, bytes]) -> None:
    """`fields` is by row id. `previews` holds the output of `encode_preview`, by the hash of the image file."""
    ImageStore(directory / PREVIEWS_FILE).write(previews.items())
    write_text(directory / SOURCES_FILE, json.dumps({"format": FORMAT, "images": fields}))


def has_image_index(directory: Path) -> bool:
    return (directory / SOURCES_FILE).exists()


def link_image_index(store: ImageStore, run_directory: Path) -> None:
    """Hard-links the index beside `store`, if it has one, so that all runs on a dataset share its files."""
    for name in (PREVIEWS_FILE, SOURCES_FILE) if has_image_index(store.file.parent) else ():
        if not (run_directory / name).exists():
            link_or_copy(store.file.with_name(name), run_directory / name)


def read_source_fields(directory: Path) -> dict[str, SourceFields]:
    """Returns the fields by row id, or nothing if `directory` has no index."""
    if not has_image_index(directory):
        return {}
    return read_record(
        directory / SOURCES_FILE,
        FORMAT,
        lambda stored: {name: SourceFields(*fields) for name, fields in stored["images"].items()},
    )


def read_previews(directory: Path) -> dict[str, bytes]:
    if not has_image_index(directory):
        return {}
    store = ImageStore(directory / PREVIEWS_FILE)
    return {sha256: store.read(sha256) for sha256 in store.list_hashes()}
