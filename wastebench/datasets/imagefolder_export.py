"""Writes a dataset in the ImageFolder layout, `SPLIT/CLASS/FILE`."""

import io
import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from PIL import Image

from ..images.decoding import encode_png, open_image
from ..utils.console import create_progress_bar
from ..utils.errors import WastebenchError
from ..utils.hardware import map_in_threads
from ..utils.outputs import STAGING_PREFIX, create_staging_directory
from ..utils.tables import normalize_name
from .dataset import Dataset
from .image_files import strip_image_suffix
from .manifest import Manifest, Row

# Matches what some file system forbids, and what would hide a file or allow path traversal.
UNSAFE_PATTERN = re.compile(
    r'[\x00-\x1f/\\:*?"<>|]|^[. ]|[. ]$|^(?=(con|prn|aux|nul|com\d|lpt\d)(\.|$))', re.IGNORECASE
)
MAX_NAME_BYTES = 200
SUFFIXES = {"JPEG": (".jpg", ".jpeg"), "MPO": (".jpg", ".jpeg"), "PNG": (".png",)}
MAX_PNG_PIXELS = 2_000_000  # a larger image that needs conversion is written as JPEG


def make_directory_names(names: Iterable[str]) -> dict[str, str]:
    names = list(names)
    return dict(zip(names, _make_unique_names(names), strict=True))


def get_exported_stems(manifest: Manifest) -> dict[str, str]:
    """Maps each id to its exported path, without extension. It depends only on `manifest`, so `score` can invert it."""
    splits, classes = make_directory_names(manifest.sizes), make_directory_names(manifest.class_names)
    rows_by_directory: dict[str, list[Row]] = {}
    for row in manifest.rows:
        rows_by_directory.setdefault(f"{splits[row.split]}/{classes[row.label]}", []).append(row)
    return {
        row.id: f"{directory}/{stem}"
        for directory, rows in rows_by_directory.items()
        for row, stem in zip(rows, _make_unique_names(map(_get_stem, rows)), strict=True)
    }


def check_export_directory(target: Path) -> None:
    """Raises unless `target` is missing or empty. Other exports' staging directories are ignored."""
    if target.exists() and not target.is_dir():
        raise WastebenchError(f"{target} is not an empty directory. Choose a new one.")
    if names := sorted(path.name for path in target.glob("*") if not path.name.startswith(STAGING_PREFIX)):
        raise WastebenchError(f"{target} is not an empty directory: it contains {names[0]}. Choose a new one.")


def write_imagefolder(dataset: Dataset, target: Path) -> None:
    """Writes `dataset` to a staging directory, and moves the splits into `target` once all images are written."""
    check_export_directory(target)
    rows, stems = dataset.manifest.rows, get_exported_stems(dataset.manifest)
    target.mkdir(parents=True, exist_ok=True)
    with create_staging_directory(target) as staging_directory:
        # Loaders derive class indices from the directories, so every split needs all of them.
        for split in make_directory_names(dataset.manifest.sizes).values():
            for label in make_directory_names(dataset.manifest.class_names).values():
                (staging_directory / split / label).mkdir(parents=True)
        with create_progress_bar(f"Exporting {dataset.name}", len(rows)) as bar:
            files = map_in_threads(lambda row: _encode_file(dataset, row), rows)
            for row, (data, suffix) in zip(rows, files, strict=True):
                (staging_directory / f"{stems[row.id]}{suffix}").write_bytes(data)
                bar.update()
        check_export_directory(target)  # another export may have finished first
        for split_directory in sorted(staging_directory.iterdir()):
            split_directory.rename(target / split_directory.name)


def _get_stem(row: Row) -> str:
    return strip_image_suffix(row.path.rpartition("/")[2]) + row.id[len(row.path) :].replace("#", "-")


def _make_unique_names(names: Iterable[str]) -> list[str]:
    """Returns sanitized names that are unique even on a case-insensitive file system."""
    repeat_counts: dict[str, int] = {}
    unique_names = []
    for name in names:
        safe_name = candidate = UNSAFE_PATTERN.sub("_", name.encode()[:MAX_NAME_BYTES].decode(errors="ignore")) or "_"
        while _get_collision_key(candidate) in repeat_counts:
            repeat_counts[_get_collision_key(safe_name)] += 1
            candidate = f"{safe_name}~{repeat_counts[_get_collision_key(safe_name)]}"
        repeat_counts[_get_collision_key(candidate)] = 1
        unique_names.append(candidate)
    return unique_names


def _get_collision_key(name: str) -> str:
    return normalize_name(name).replace(" ", "_")


def _encode_file(dataset: Dataset, row: Row) -> tuple[bytes, str]:
    """Returns the bytes and extension to write. Only a plain JPEG or PNG is copied; other images are re-encoded."""
    data = dataset.read_file_bytes(row)
    if row.box:
        return data, ".png"
    image, thumbnail = Image.open(io.BytesIO(data)), open_image(data, 1)
    is_plain = image.mode in ("RGB", "L") and not image.has_transparency_data and thumbnail.orientation == 1
    if is_plain and not thumbnail.is_truncated and (suffixes := SUFFIXES.get(image.format or "")):
        original_suffix = PurePosixPath(row.path).suffix
        return data, original_suffix if original_suffix.casefold() in suffixes else suffixes[0]
    pixels = open_image(data).to_array()
    if image.width * image.height <= MAX_PNG_PIXELS:
        return encode_png(pixels), ".png"
    stream = io.BytesIO()
    Image.fromarray(pixels).save(stream, "JPEG", quality=95)
    return stream.getvalue(), ".jpg"
