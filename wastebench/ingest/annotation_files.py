"""What the readers of annotation files share."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..utils.errors import WastebenchError, format_error
from ..utils.tables import read_text
from .listing import Listing

FILE_NAME_HINTS = ("coco", "instances", "annotations", "labels.json")
MAX_OTHER_FILES = 50  # more JSON files than this describe one image each
MAX_JSON_BYTES = 1_000_000_000
MAX_SIDECAR_BYTES = 10_000_000  # for a file that describes one image


@dataclass
class AnnotationListing(Listing):
    used_files: set[str] = field(default_factory=set)


def get_base_name(path: str) -> str:
    """Return the last component of `path` in lower case, for comparisons."""
    return path.rpartition("/")[2].casefold()


def read_json_documents(files: Mapping[str, Path], is_required: bool) -> dict[str, dict[str, Any]]:
    """Return the content of each of `files` that is a JSON object and could describe a whole dataset.

    Invalid JSON is an error if `is_required`, or if the file is named as annotations.
    """
    names = [name for name in files if name.casefold().endswith(".json")]
    hinted = {name for name in names if any(hint in get_base_name(name) for hint in FILE_NAME_HINTS)}
    documents = {}
    for name in names if len(names) <= MAX_OTHER_FILES else sorted(hinted):
        try:
            document = json.loads(read_text(files[name], MAX_JSON_BYTES))
        except (ValueError, RecursionError, WastebenchError) as error:
            if name in hinted or is_required:
                raise WastebenchError(
                    f"{files[name]} can't be read as JSON: {format_error(error).rstrip('.')}."
                ) from None
        else:
            if isinstance(document, dict):
                documents[name] = document
    return documents
