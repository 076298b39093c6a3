"""Masks the credentials that a model wrote into its saved files, and restores them while it is loaded."""

import json
import mmap
import re
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

from pydantic import BaseModel

from ..fingerprint.component import Component
from ..fingerprint.secret_values import read_credentials
from ..plugin_api.parameters import get_secret_variable
from ..plugin_api.specs import Spec
from ..utils.credentials import MIN_SEARCH_LENGTH, get_known_credentials, register_credentials
from ..utils.errors import WastebenchError
from ..utils.files import list_files, read_record, replacing, write_text

MASKS_SUFFIX = ".secrets.json"

_link_directories: list[TemporaryDirectory[str]] = []  # a loaded model may open its files later


class Mask(BaseModel):
    offset: int
    length: int
    parameter: str
    index: int  # among the credentials in that parameter's value
    is_json_escaped: bool


class MaskRecord(BaseModel):
    """Stored beside a masked file, as `FILE.secrets.json`."""

    format: Literal[1] = 1
    masks: list[Mask]


def _encode_credential(credential: str, is_json_escaped: bool) -> bytes:
    return (json.dumps(credential)[1:-1] if is_json_escaped else credential).encode(errors="surrogateescape")


def _overwrite_matches(file: Path, values: Mapping[bytes, Any], in_place: bool = False) -> list[tuple[int, bytes]]:
    """Overwrites each of `values` with as many asterisks, which keeps binary formats' offsets. Returns the matches."""
    if not values or not file.stat().st_size:
        return []
    pattern = re.compile(b"|".join(map(re.escape, sorted(values, key=len, reverse=True))))
    with file.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as content:
        matches = [(match.start(), match[0]) for match in pattern.finditer(content)]
    if matches and not in_place:
        with replacing(file) as partial:  # `file` may be a link to a file outside the run
            shutil.copyfile(file, partial)
    if matches:
        with file.open("r+b") as output:
            for offset, value in matches:
                output.seek(offset)
                output.write(b"*" * len(value))
    return matches


def mask_log(log: Path) -> None:
    """Masks credentials that native code or subprocesses wrote to `log`. In place, since the worker keeps it open."""
    values = dict.fromkeys(_encode_credential(credential, False) for credential in get_known_credentials())
    with suppress(FileNotFoundError):
        _overwrite_matches(log, values, in_place=True)


def mask_secrets(path: Path, model: Component) -> None:
    """Masks the model's credentials in the file or directory at `path`."""
    origins = {
        _encode_credential(credential, escaped): {"parameter": name, "index": index, "is_json_escaped": escaped}
        for name, credentials in model.credentials.items()
        for index, credential in enumerate(credentials)
        for escaped in (True, False)
        if len(credential) >= MIN_SEARCH_LENGTH
    }
    for file in list_files(path) if origins else ():
        if matches := _overwrite_matches(file, origins):
            masks = [{"offset": offset, "length": len(value), **origins[value]} for offset, value in matches]
            write_text(_get_masks_file(file), MaskRecord.model_validate({"masks": masks}).model_dump_json())


def _get_masks_file(file: Path) -> Path:
    return file.with_name(file.name + MASKS_SUFFIX)


def read_unmasked(file: Path, spec: Spec) -> bytes:
    """Returns the content of `file`, with the current value of each masked credential restored."""
    content = bytearray(file.read_bytes())
    if not _get_masks_file(file).exists():
        return bytes(content)
    # Binary formats store lengths, so only in text can a credential be replaced by a longer or shorter one.
    is_text = "\ufffd" not in content.decode(errors="replace") and 0 not in content
    for mask in reversed(read_record(_get_masks_file(file), 1, MaskRecord.model_validate).masks):
        credentials, variable = read_credentials(spec, mask.parameter), get_secret_variable(mask.parameter)
        if mask.index >= len(credentials):
            raise WastebenchError(
                f"The saved model needs the secret parameter {mask.parameter}, which is not stored. "
                f"Set the environment variable {variable} to its complete value."
            )
        register_credentials(credentials)
        value = _encode_credential(credentials[mask.index], mask.is_json_escaped)
        if len(value) != mask.length and not is_text:
            raise WastebenchError(
                f"The credential in {variable} differs in length from the one that the model saved in {file.name}. "
                "Use one of the same length, or evaluate again with --force."
            )
        content[mask.offset : mask.offset + mask.length] = value
    return bytes(content)


def load_with_secrets(spec: Spec, directory: Path) -> Any:
    """Calls the model's `load` on `directory`, or on a temporary tree of symlinks if any file is masked."""
    files = list_files(directory)
    contents = {file: read_unmasked(file, spec) for file in files if _get_masks_file(file).exists()}
    if not contents:
        return spec.cls.load(directory)
    _link_directories.append(link_directory := TemporaryDirectory(prefix="wastebench-model-"))
    links = {file: Path(link_directory.name) / file.relative_to(directory) for file in files}
    try:
        for file, link in links.items():
            link.parent.mkdir(parents=True, exist_ok=True)
            if file in contents:
                link.write_bytes(contents[file])
            elif not file.name.endswith(MASKS_SUFFIX):
                link.symlink_to(file.resolve())
        return spec.cls.load(Path(link_directory.name))
    finally:
        for file in contents:
            links[file].unlink(missing_ok=True)
