"""Disk usage of the data directory, and pruning of what can be rebuilt."""

from contextlib import suppress
from itertools import chain
from pathlib import Path

from ..cache.pruning import is_unused, remove_abandoned_partials, remove_unless_leased
from ..runs.storage import list_stored_runs, remove_failed_attempts
from ..utils.console import print_notice
from ..utils.errors import WastebenchError
from ..utils.files import hash_bytes, list_files, remove_path
from ..utils.paths import (
    ALL_PATTERNS,
    CACHE_ENTRIES,
    CONTACT_SHEETS,
    DATASET_INDEXES,
    find_owned_partials,
    find_owned_paths,
    get_data_directory,
)

AREAS = {
    "datasets": "fetched images, and indexes of custom datasets; unused indexes are pruned",
    "runs": "saved models, predictions and checkpoints; failed attempts without checkpoints are pruned",
    "mlartifacts": "MLflow's artifacts",
    "mlflow.db": "MLflow's store",
    "cache": "features and exported backbones; pruned",
    "downloads": "unfinished downloads",
    "pictures": "contact sheets; pruned",
}


def disk_use() -> dict[str, int]:
    """Return the bytes used by each area. A file with several hard links counts once, in the first area."""
    seen_inodes: set[int] = set()
    sizes = dict.fromkeys(AREAS, 0)
    root, owned_paths = get_data_directory(), [*find_owned_paths(*ALL_PATTERNS), *find_owned_partials()]
    for area in AREAS:
        area_paths = (path for path in owned_paths if path.parts[len(root.parts)] == area)
        for file in chain.from_iterable(map(list_files, area_paths)):
            with suppress(FileNotFoundError):  # a running command may have deleted it
                status = file.stat()
                if status.st_ino not in seen_inodes:
                    sizes[area] += status.st_size
                    seen_inodes.add(status.st_ino)
    return sizes


def prune(unused_days: float = 0, *, checkpoints: bool = False) -> int:
    """Remove rebuildable files that were unused for `unused_days`, and return the bytes freed.

    An interrupted run that can resume is kept, unless `checkpoints` is true.
    """
    if not unused_days >= 0:
        raise WastebenchError(f"--unused-days must be 0 or more, not {unused_days}.")
    initial_size = sum(disk_use().values())
    for file in find_owned_paths(CONTACT_SHEETS):
        if file.is_file() and is_unused(file, unused_days):
            remove_path(file)
    remove_abandoned_partials()
    if resumable := remove_failed_attempts(unused_days, checkpoints):
        print_notice(f"Kept the checkpoints of unfinished runs ({len(resumable):,}). Add --checkpoints to remove them.")
    used_digests = {run.fingerprint.manifest_digest for run in list_stored_runs()}
    used_digests.update(filter(None, map(_hash_manifest, resumable)))
    indexes = [path for path in find_owned_paths(DATASET_INDEXES) if _hash_manifest(path) not in used_digests]
    remove_unless_leased(path for path in [*find_owned_paths(*CACHE_ENTRIES), *indexes] if is_unused(path, unused_days))
    return max(0, initial_size - sum(disk_use().values()))


def _hash_manifest(directory: Path) -> str | None:
    file = directory / "manifest.csv"
    return hash_bytes(file.read_bytes()) if file.exists() else None
