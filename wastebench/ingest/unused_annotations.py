"""Finds files that no reader used although they could hold labels."""

import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path

from ..auditing.split_names import get_parent_directory
from ..datasets.image_files import strip_image_suffix
from ..utils.errors import WastebenchError, format_truncated_list
from .annotation_files import get_base_name
from .listing import WARNING_PREFIX

TEXT_SUFFIXES = (".xml", ".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".txt")
ZIP_SUFFIXES = (".xlsx", ".xlsm", ".ods")
OPAQUE_SUFFIXES = (".xls", ".xlsb", ".numbers", ".parquet")
SAMPLE_BYTES = 4_000_000
SAMPLE_FILE_COUNT = 20  # of each type in a directory
MIN_NAMED_IMAGES = 10
# Sidecars of Google Takeout, XMP, Apple Photos and GDAL.
PHOTO_METADATA_PATTERN = re.compile(r'"photoTakenTime"|<x:xmpmeta|<plist|<PAMDataset')
# A CSV header or a JSON string. Label Studio's annotations have an object under that key.
PREDICTIONS_PATTERN = re.compile(r'\A[^{<\n]*\bprediction\b|"prediction": ?"')
YOLO_LINE_PATTERN = re.compile(r"\s*\d+(?:[ \t]+[\d.e+-]+){4}")
TOKEN_PATTERN = re.compile(r"""[^"'<>,;|\t\r\n/\\]+""")
QUOTED_NUMBER_PATTERN = re.compile(r'["/](\d+)"')
SIDECAR_TAG_PATTERN = re.compile(r"[._-][a-z]+$")  # as in `0001_labels.json`


def check_unused_annotations(
    source: str, unused_files: Mapping[str, Path], images: Collection[str], skip_unreadable: bool, cause: str
) -> list[str]:
    """Raise if some of `unused_files` could hold labels. With `skip_unreadable`, return a warning instead.

    `cause` says why a table was not read, if there is one.
    """
    if not (names := _find_annotation_files(unused_files, images)):
        return []
    examples = format_truncated_list(names[:3]) + (" and others" if names[3:] else "")
    if skip_unreadable:
        return [f"{WARNING_PREFIX}ignored files that could hold labels: {examples}"]
    if all(name.casefold().endswith(".txt") for name in names):
        remedy = "If they are YOLO labels, add a classes.txt"
    else:
        remedy = "Pass a table with the columns path and label, or only COCO, Pascal VOC or YOLO annotations"
    details = f" ({cause})" if cause.startswith(tuple(names)) else ""
    raise WastebenchError(
        f"{source} has files that could hold labels but were not read: {examples}{details}. "
        f"{remedy}. To continue without them, move them out or pass --skip-unreadable."
    )


def _find_annotation_files(files: Mapping[str, Path], images: Collection[str]) -> list[str]:
    """Return the files that are named after an image, that mention many images, or that can't be inspected."""
    candidates = [
        name
        for name in files
        if name.casefold().endswith((*TEXT_SUFFIXES, *ZIP_SUFFIXES, *OPAQUE_SUFFIXES))
        and not get_base_name(name).startswith("~$")  # Excel's lock file
        and "submission" not in name.casefold()
    ]
    stems = {strip_image_suffix(get_base_name(name)) for name in images} if candidates else set()
    suspects, mentioned_stems = [], dict[str, set[str]]()
    sample_counts: Counter[tuple[str, str, bool]] = Counter()
    for name in candidates:
        stem, _, suffix = get_base_name(name).rpartition(".")
        is_sidecar = not stems.isdisjoint(map(strip_image_suffix, (stem, SIDECAR_TAG_PATTERN.sub("", stem))))
        sample_counts[kind := (get_parent_directory(name), suffix, is_sidecar)] += 1
        if sample_counts[kind] > SAMPLE_FILE_COUNT or (suffix == "txt" and not is_sidecar):
            continue
        if (text := _read_sample(files[name])) is None:
            suspects.append(name)
        elif not PHOTO_METADATA_PATTERN.search(text) and not PREDICTIONS_PATTERN.search(text):
            if not is_sidecar:
                mentioned_stems[name] = stems & _find_stems(text)
            elif suffix != "txt" or YOLO_LINE_PATTERN.match(text):
                suspects.append(name)
    if len(set().union(*mentioned_stems.values())) >= min(MIN_NAMED_IMAGES, len(stems) / 2):
        suspects += [name for name, mentioned in mentioned_stems.items() if mentioned]
    return sorted(suspects)


def _read_sample(file: Path) -> str | None:
    """Return the start of the text of `file`, or None if it can't be inspected."""
    if file.suffix.casefold() in OPAQUE_SUFFIXES:
        return None
    try:
        if file.suffix.casefold() in ZIP_SUFFIXES:
            with zipfile.ZipFile(file) as archive:
                names = [name for name in archive.namelist() if re.search(r"sharedStrings|sheet\d|content\.xml", name)]
                data = b"".join(archive.open(name).read(SAMPLE_BYTES) for name in sorted(names)[:SAMPLE_FILE_COUNT])
        else:
            with file.open("rb") as stream:
                data = stream.read(SAMPLE_BYTES)
    except OSError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error:
        return None
    return data.replace(b"\0", b"").decode(errors="ignore")  # ASCII names survive in any encoding


def _find_stems(text: str) -> set[str]:
    """Return the values in `text` that could be the stem of an image. A plain number counts only in quotes."""
    tokens = {token.strip().casefold() for token in TOKEN_PATTERN.findall(text)}
    names = {token for token in tokens if not token.isdecimal() or (token.startswith("0") and token != "0")}
    return {strip_image_suffix(name) for name in names} | set(QUOTED_NUMBER_PATTERN.findall(text))
