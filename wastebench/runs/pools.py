"""The images of `--extra-train` and `--unlabeled` that a run directory describes, in `pools/INDEX/`."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from ..datasets.image_index import PREVIEWS_FILE, SOURCES_FILE
from ..datasets.manifest import Row
from ..utils.files import link_or_copy, read_record

POOLS_DIRECTORY, POOL_FILE = "pools", "pool.json"


class PoolRecord(BaseModel):
    format: Literal[1] = 1
    kind: str
    label: str  # NAME@VERSION
    is_custom: bool
    description: str = ""
    terms: str = ""
    rows: list[Row]
    duplicates: dict[str, list[str]]  # see `ImagePool`
    links: dict[str, list[str]]


def read_pool(directory: Path) -> PoolRecord:
    return read_record(directory / POOL_FILE, 1, PoolRecord.model_validate)


def list_pool_directories(run_directory: Path) -> list[Path]:
    return sorted(file.parent for file in run_directory.glob(f"{POOLS_DIRECTORY}/*/{POOL_FILE}"))


def read_pools(run_directory: Path) -> list[PoolRecord]:
    return list(map(read_pool, list_pool_directories(run_directory)))


def link_pool(source_directory: Path, run_directory: Path, index: int) -> None:
    target_directory = run_directory / POOLS_DIRECTORY / str(index)
    target_directory.mkdir(parents=True, exist_ok=True)
    for name in (PREVIEWS_FILE, SOURCES_FILE, POOL_FILE):
        if not (target_directory / name).exists():
            link_or_copy(source_directory / name, target_directory / name)
