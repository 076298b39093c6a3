"""The source of a custom dataset: a directory, a table, an annotation file, an archive or a Hugging Face dataset."""

import re
import shutil
import uuid
from collections import Counter
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path, PureWindowsPath
from typing import Self

from ..auditing.split_names import get_parent_directory, normalize_splits
from ..datasets.image_files import (
    ARCHIVE_SUFFIXES,
    MAX_FILES,
    MAX_IMAGES,
    index_files,
    is_archive,
    is_image,
    is_os_metadata,
    open_archive_members,
)
from ..datasets.image_record import ImageRecord
from ..utils import locks
from ..utils.console import create_progress_bar, format_bytes
from ..utils.errors import WastebenchError, format_truncated_list
from ..utils.files import hash_json, remove_path
from ..utils.paths import make_data_directory, translate_disk_full_error
from ..utils.tables import normalize_name
from .label_rules import clear_placeholder_labels
from .label_tables import TABLE_SUFFIXES, list_table
from .layouts import list_annotation_file, list_directory
from .listing import Listing, format_count

HUB_PREFIX = "hf://"
CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]")
ANNOTATION_SUFFIXES = (".json", ".yaml", ".yml")
FILE_SUFFIXES = (*ARCHIVE_SUFFIXES, *TABLE_SUFFIXES, *ANNOTATION_SUFFIXES)
MAX_UNPACKED_BYTES = 200 * 10**9
# Images compress poorly, so a higher compression ratio indicates a decompression bomb.
MAX_COMPRESSION_RATIO, MIN_UNPACK_LIMIT = 100, 100 * 10**6


def unpack_archive(archive: Path, directory: Path) -> None:
    """Extract the regular files of `archive` into `directory`.

    Limits are checked on each member's declared size before it is written, and the readers stop at that size.
    """
    max_bytes = min(MAX_UNPACKED_BYTES, max(MIN_UNPACK_LIMIT, MAX_COMPRESSION_RATIO * archive.stat().st_size))
    free_bytes, total_bytes = shutil.disk_usage(directory).free, 0
    with (
        open_archive_members(archive) as members,
        create_progress_bar(f"Unpacking {archive.name}", unit="file") as progress_bar,
    ):
        for count, (name, size, open_member) in enumerate(members, 1):
            if (total_bytes := total_bytes + size) > max_bytes or count > MAX_FILES:
                raise WastebenchError(
                    f"{archive} unpacks to more than its limit of {format_bytes(max_bytes)} or {MAX_FILES:,} files. "
                    "If you trust it, unpack it and pass the directory."
                )
            if total_bytes > free_bytes:
                raise WastebenchError(
                    f"{archive} unpacks to more than the {format_bytes(free_bytes)} free in {directory.parent}."
                )
            parts = PureWindowsPath(name).parts  # accepts both path separators
            if PureWindowsPath(name).anchor or ".." in parts:
                raise WastebenchError(f"{archive} contains {name!r}, a path outside it. Repack it with relative paths.")
            if parts and not any(map(is_os_metadata, parts)) and (stream := open_member()):
                directory.joinpath(*parts[:-1]).mkdir(parents=True, exist_ok=True)
                with stream, directory.joinpath(*parts).open("wb") as target:
                    shutil.copyfileobj(stream, target)
            progress_bar.update()


class InputSource:
    """A context manager. An archive is unpacked on first access to `listing`, and the files are deleted on exit."""

    def __init__(self, argument: str, group_by: str | None = None, skip_unreadable: bool = False) -> None:
        self.argument = argument
        self.location = argument if argument.startswith(HUB_PREFIX) else str(Path(argument).expanduser().absolute())
        self.is_archive = (
            not argument.startswith(HUB_PREFIX) and is_archive(Path(argument)) and Path(self.location).is_file()
        )
        self._group_by, self._skip_unreadable = group_by, skip_unreadable
        self._unpack_directory: Path | None = None
        self._arrow_files: list[Path] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._unpack_directory:
            remove_path(self._unpack_directory)

    @property
    def name(self) -> str:
        if self.argument.startswith(HUB_PREFIX):
            return re.sub(
                "[/:@]",
                "-",
                self.argument.removeprefix(HUB_PREFIX).removeprefix("datasets/").strip("/").split("/", 1)[-1],
            )
        name = Path(self.location).resolve().name
        return (
            next((name[: -len(suffix)] for suffix in FILE_SUFFIXES if name.casefold().endswith(suffix)), name)
            or "images"
        )

    @cached_property
    def signature(self) -> str:
        """A hash of the listing and of the files' sizes and modification times. Reads no image."""
        if self.is_archive:
            return hash_json(_get_file_signatures([Path(self.location)]))
        images = self.listing.images
        files = dict.fromkeys(image.source for image in images if isinstance(image.source, Path))
        return hash_json(
            [(image.id, *image[2:]) for image in images], _get_file_signatures([*files, *self._arrow_files])
        )

    @cached_property
    def listing(self) -> Listing:
        try:
            listing = self._read_listing()
        except WastebenchError as error:
            if not self._unpack_directory:
                raise
            raise WastebenchError(str(error).replace(str(self._unpack_directory), self.argument)) from None
        if len(listing.images) > MAX_IMAGES:
            raise WastebenchError(f"{self.argument} contains more than the limit of {MAX_IMAGES:,} images.")
        images = normalize_splits(clear_placeholder_labels(sorted(listing.images, key=lambda image: image.id)))
        listing.images = _normalize_labels(images)
        listing.notes += _describe_renamed_classes(images, listing.images)
        return listing

    def _read_listing(self) -> Listing:
        if self.argument.startswith(HUB_PREFIX):
            return self._list_hugging_face(self.argument)
        path = Path(self.location)
        if not (self.is_archive or path.is_dir()):
            if path.suffix.casefold() in ANNOTATION_SUFFIXES:
                return list_annotation_file(path.parent.resolve() / path.name, self._group_by)
            if is_image(path.name) or path.suffix.casefold() == ".xml":
                raise WastebenchError(f"{self.argument} is one file of a dataset. Pass the dataset's directory.")
            return list_table(path, self._group_by)
        root, files = self._index_files()
        if (saved_directory := _find_saved_dataset(files)) is not None:
            return self._list_hugging_face(str(root / saved_directory))
        if not any(map(is_image, files)) and (archives := [name for name in files if is_archive(files[name])]):
            raise WastebenchError(f"{self.argument} contains no images. Pass its archive {archives[0]}, or unpack it.")
        return list_directory(self.argument, files, self._group_by, self._skip_unreadable)

    def _index_files(self) -> tuple[Path, dict[str, Path]]:
        """Return the root and the files of the directory, or of the archive after unpacking it."""
        if self.is_archive:
            self._unpack_directory = make_data_directory("cache") / f"unpacking-{uuid.uuid4().hex}"
            locks.lease_path(self._unpack_directory)
            self._unpack_directory.mkdir()
            with translate_disk_full_error():
                unpack_archive(Path(self.location), self._unpack_directory)
        root = self._unpack_directory or Path(self.location).resolve()
        return root, index_files(root)

    def _list_hugging_face(self, name: str) -> Listing:
        from .hugging_face import list_hugging_face

        listing, self._arrow_files = list_hugging_face(name, self._group_by)
        return listing


def _find_saved_dataset(files: dict[str, Path]) -> str | None:
    """Return the directory that `datasets.save_to_disk` wrote, unless it is a subdirectory beside image files."""
    marker_files = [name for name in files if name.rpartition("/")[2] in ("dataset_dict.json", "state.json")]
    if not marker_files or not any(name.endswith(".arrow") for name in files):
        return None
    directory = get_parent_directory(min(marker_files, key=lambda name: name.count("/")))
    return None if directory and any(map(is_image, files)) else directory


def _get_file_signatures(files: Iterable[Path]) -> list[tuple[object, ...]]:
    signatures: list[tuple[object, ...]] = []
    for file in files:
        try:
            status = file.stat()
            signatures.append((str(file), status.st_size, status.st_mtime_ns, status.st_ctime_ns))
        except OSError:
            signatures.append((str(file),))  # a dangling symlink, which is reported with the unreadable images
    return signatures


def _normalize_labels(images: list[ImageRecord]) -> list[ImageRecord]:
    """Merge labels that differ only in case or whitespace, such as `Glass` and `glass`, under the most common one."""
    canonical_names: dict[str, str] = {}
    counts = Counter(image.label for image in images)
    spellings = {}
    for label, _ in counts.most_common():
        name = _replace_control_characters(label)
        spellings[label] = canonical_names.setdefault(normalize_name(name), name)
    return [
        image if spellings[image.label] == image.label else image._replace(label=spellings[image.label])
        for image in images
    ]


def _replace_control_characters(label: str) -> str:
    """A class name is one line of text, although a spreadsheet cell or a directory name can contain line breaks."""
    name, count = CONTROL_CHARACTERS.subn(" ", label)
    return " ".join(name.split()) if count else label


def _describe_renamed_classes(original: list[ImageRecord], renamed: list[ImageRecord]) -> list[str]:
    counts = Counter((old.label, new.label) for old, new in zip(original, renamed, strict=True) if old is not new)
    changes = [f"{old!r} ({format_count(count, 'image')}) as {new!r}" for (old, new), count in sorted(counts.items())]
    note = f"normalized letter case or whitespace in class names: read {format_truncated_list(changes)}"
    return [note] if changes else []
