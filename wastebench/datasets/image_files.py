"""Lists and reads the files in directories and archives, and matches paths against them."""

import lzma
import os
import tarfile
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import IO, NamedTuple

from ..utils.encodings import OEM_CODE_PAGES, detect_encoding
from ..utils.errors import WastebenchError, format_truncated_list
from ..utils.tables import normalize_name

MAX_IMAGES = 2_000_000
MAX_FILES = 5_000_000  # images may have a label file each
IMAGE_SUFFIXES = {
    ".avif", ".bmp", ".gif", ".heic", ".heif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg", ".pgm", ".png", ".ppm",
    ".tif", ".tiff", ".webp",
}  # fmt: skip
MAX_FILE_BYTES = 200_000_000
ARCHIVE_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
UTF8_FLAG = 0x800  # in a zip entry's `flag_bits`


def is_os_metadata(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir", "$RECYCLE.BIN")


def is_image(name: str) -> bool:
    return name[name.rfind(".") :].casefold() in IMAGE_SUFFIXES


def strip_image_suffix(name: str) -> str:
    return name.rpartition(".")[0] if is_image(name) else name


def walk_files(directory: Path, prefix: str = "", ancestors: tuple[Path, ...] = ()) -> Iterator[tuple[str, Path]]:
    """Yields the relative name and path of every non-hidden file. It follows symlinks, except cyclic ones."""
    real_path = directory.resolve()
    if real_path in ancestors:
        return
    for entry in sorted(os.scandir(directory), key=lambda entry: entry.name):
        if not is_os_metadata(entry.name):
            name = prefix + os.fsencode(entry.name).decode(errors="backslashreplace")
            if entry.is_dir():
                yield from walk_files(directory / entry.name, f"{name}/", (*ancestors, real_path))
            else:
                yield name, directory / entry.name


def index_files(directory: Path) -> dict[str, Path]:
    files = dict(islice(walk_files(directory), MAX_FILES + 1))
    if len(files) > MAX_FILES or sum(map(is_image, files)) > MAX_IMAGES:
        raise WastebenchError(f"{directory} holds more than the limit of {MAX_IMAGES:,} images or {MAX_FILES:,} files.")
    return files


def describe_other_files(names: Iterable[str]) -> str:
    """Returns a note that counts the files in `names` that are not images, by extension, or "" if all are."""
    counts = Counter(
        PurePosixPath(name).suffix.casefold() or "without extension" for name in names if not is_image(name)
    )
    details = format_truncated_list(f"{count:,} {suffix}" for suffix, count in counts.most_common())
    noun = "file that is not an image" if counts.total() == 1 else "files that are not images"
    return f"skipped {counts.total():,} {noun}: {details}" if counts else ""


def list_image_files(directory: Path) -> list[Path]:
    if not (files := [file for name, file in index_files(directory).items() if is_image(name)]):
        raise WastebenchError(f"{directory} holds no images.")
    return files


class PathIndex[T]:
    """Looks up values by path, ignoring letter case, separator style and the image extension."""

    def __init__(self, paths: Iterable[tuple[str, T]]) -> None:
        self._by_path: dict[str, list[T]] = {}
        self._by_tail: dict[str, list[T]] = {}
        for path, value in paths:
            for variant in _list_variants(path):
                self._by_path.setdefault(variant, []).append(value)
                for tail in iterate_tails(variant):
                    self._by_tail.setdefault(tail, []).append(value)

    def find_matches(self, query: str) -> list[T]:
        """Returns the values whose path equals `query`; else ends with it; else is a tail of it."""
        variants = _list_variants(query)
        for variant in variants:
            if matches := self._by_path.get(variant) or self._by_tail.get(variant):
                return matches
        for tails in zip(*map(iterate_tails, variants), strict=True):
            for tail in tails:
                if matches := self._by_path.get(tail):
                    return matches
        return []


def _list_variants(path: str) -> list[str]:
    normalized = normalize_name(path).replace("\\", "/").removeprefix("./").replace(" ", "_")
    return list(dict.fromkeys((normalized, strip_image_suffix(normalized))))


def iterate_tails(path: str) -> Iterator[str]:
    while "/" in path:
        yield (path := path.partition("/")[2])


class ArchiveMember(NamedTuple):
    name: str
    size: int
    open: Callable[[], IO[bytes] | None]


def is_archive(file: Path) -> bool:
    return file.name.casefold().endswith(ARCHIVE_SUFFIXES)


def iterate_file_contents(source: Path) -> Iterator[bytes]:
    """Yields the bytes of each file in `source`, a directory or an archive. Archives in a directory come last."""
    if not source.is_dir():
        yield from _iterate_archive_contents(source)
        return
    archives = []
    for _, file in walk_files(source):
        if is_archive(file):
            archives.append(file)
        elif file.is_file() and file.stat().st_size <= MAX_FILE_BYTES:
            yield file.read_bytes()
    for archive in archives:
        yield from _iterate_archive_contents(archive)


def _iterate_archive_contents(archive: Path) -> Iterator[bytes]:
    with open_archive_members(archive) as members:
        for name, size, open_member in members:
            if size <= MAX_FILE_BYTES and not is_os_metadata(PurePosixPath(name).name) and (stream := open_member()):
                yield stream.read()


@contextmanager
def open_archive_members(archive: Path) -> Iterator[Iterator[ArchiveMember]]:
    """Yields the regular files of `archive` in order. A tar hard link has the content of its target."""
    try:
        if tarfile.is_tarfile(archive):
            with tarfile.open(archive) as tar:
                yield _iterate_tar_members(tar)
        else:
            with zipfile.ZipFile(archive) as zip_file:
                yield (
                    ArchiveMember(name, info.file_size, partial(zip_file.open, info))
                    for info, name in _decode_entry_names(zip_file.infolist(), archive).items()
                    if not name.endswith(("/", "\\"))
                )
    except UnicodeError:
        raise WastebenchError(
            f"{archive.name} has entry names that are not valid in their encoding. Unpack it and pass the directory."
        ) from None
    except (zipfile.BadZipFile, tarfile.TarError, EOFError, zlib.error, lzma.LZMAError, RuntimeError) as error:
        raise WastebenchError(f"{archive.name} is not a complete zip or tar archive ({error}).") from None


def _iterate_tar_members(tar: tarfile.TarFile) -> Iterator[ArchiveMember]:
    files: dict[str, tarfile.TarInfo] = {}
    for member in tar:
        if member.isfile():
            files[member.name] = member
        if content := files.get(member.linkname if member.islnk() else member.name):
            yield ArchiveMember(member.name, content.size, partial(tar.extractfile, content))


def _decode_entry_names(entries: list[zipfile.ZipInfo], archive: Path) -> dict[zipfile.ZipInfo, str]:
    """Without the UTF-8 flag, `zipfile` assumes cp437, but macOS writes UTF-8 and Windows its locale's code page."""
    raw_names = {
        info: info.orig_filename.encode("cp437")
        for info in entries
        # The two names differ if `filename` comes from the Unicode Path extra field.
        if not info.flag_bits & UTF8_FLAG and info.filename == info.orig_filename.replace(os.sep, "/")
    }
    encoding = detect_encoding(b"\n".join(raw_names.values()), f"{archive.name}'s entry names", OEM_CODE_PAGES)
    return {info: raw_names[info].decode(encoding) if info in raw_names else info.filename for info in entries}
