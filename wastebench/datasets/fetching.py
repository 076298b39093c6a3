"""Fills a dataset's store. Files are identified by content hash, and the store is written only once it is complete."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

from filelock import FileLock

from ..plugin_api.specs import DatasetSpec, Source
from ..utils import locks
from ..utils.console import create_progress_bar, print_notice
from ..utils.errors import WastebenchError, format_truncated_list
from ..utils.files import hash_bytes, remove_partial_files, remove_path
from ..utils.hardware import map_in_threads
from ..utils.paths import make_data_directory, translate_disk_full_error
from .dataset import Dataset
from .image_files import iterate_file_contents
from .store import ImageStore

MAX_SINGLE_FILE_DOWNLOADS = 500  # a tenth of the requests that GitHub allows in an hour


class FetchError(WastebenchError):
    """No source had all of a dataset's images."""


class DownloadState:
    """The images of a dataset that have been collected so far. It persists on disk, so a fetch can resume."""

    def __init__(self, dataset: Dataset) -> None:
        self.directory = make_data_directory("downloads", dataset.store.file.stem)
        remove_partial_files(self.directory)
        self._name, self._store = dataset.name, dataset.store
        self.paths = {row.sha256: row.path for row in dataset.manifest.rows}  # by hash
        self.missing = dict(self.paths)
        stores = map(ImageStore, [self._store.file, *sorted(self.directory.glob("part-*.arrow"))])
        self._hashes_by_store = {store: self._collect_intact_hashes(store) for store in stores}
        siblings = self._store.list_sibling_stores()
        self.borrowed = [sha256 for store in siblings for sha256 in self._collect_intact_hashes(store)]

    def _collect_intact_hashes(self, store: ImageStore) -> list[str]:
        """Removes the images in `store` from `missing`, and returns their hashes. Corrupt images stay missing."""
        intact = []
        with suppress(WastebenchError):
            candidates = filter(self.missing.__contains__, store.list_local_hashes())
            intact = [sha256 for sha256 in candidates if hash_bytes(store.read(sha256)) == sha256]
        for sha256 in intact:
            del self.missing[sha256]
        return intact

    def add(self, files: Iterable[bytes], required: Iterable[str]) -> set[str]:
        """Stores the missing images in `files`, until all `required` hashes are seen. Returns the hashes seen."""
        unseen, seen = set(required), set[str]()

        def iterate_new_images() -> Iterator[tuple[str, bytes]]:
            with create_progress_bar(f"Checking {self._name}", len(unseen)) as bar:
                for data in files:
                    if (sha256 := hash_bytes(data)) in self.paths and sha256 not in seen:
                        seen.add(sha256)
                        bar.update(sha256 in unseen)
                        unseen.discard(sha256)
                        if sha256 in self.missing:
                            yield sha256, data
                    if not unseen:
                        return

        shard = ImageStore(self.directory / f"part-{hash_bytes(' '.join(self.missing).encode())[:16]}.arrow")
        shard.write(iterate_new_images())
        if new_hashes := [sha256 for sha256 in shard.list_local_hashes() if self.missing.pop(sha256)]:
            self._hashes_by_store[shard] = new_hashes
        else:
            remove_path(shard.file)
        return seen

    def finish(self) -> None:
        """Writes the dataset's store. Call it once `missing` is empty."""
        images = ((sha256, store.read(sha256)) for store, hashes in self._hashes_by_store.items() for sha256 in hashes)
        self._store.write(images, self.borrowed)
        remove_path(self.directory)


def ensure_fetched(dataset: Dataset, local_sources: Sequence[Path] = ()) -> None:
    """Fetches the images that no store has yet. With `local_sources`, it downloads nothing and repairs the store."""
    if missing_paths := [path for path in local_sources if not path.exists()]:
        raise WastebenchError(f"--from {missing_paths[0]}: no such directory or archive.")
    if not local_sources and dataset.store.is_complete():
        return
    if dataset.parent_spec:
        dataset = Dataset.from_spec(dataset.parent_spec)
    file = dataset.store.file
    with translate_disk_full_error(), FileLock(make_data_directory("datasets") / f"{file.stem}.lock"):
        remove_partial_files(file.parent, file.name)
        if not local_sources and not dataset.store.is_complete():
            locks.shared_storage.pull_images(file)
        if local_sources or not dataset.store.is_complete():
            assert dataset.spec
            state = DownloadState(dataset)
            if state.borrowed:
                shared = f"{len(state.borrowed):,} of its {len(state.paths):,} files"
                print_notice(f"{dataset.spec.reference}: {shared} are stored already, for another dataset or version")
            if local_sources:
                _import_local_sources(dataset.spec, state, local_sources)
            else:
                _download_missing(dataset.spec, state)
            state.finish()


def find_corrupt_images(dataset: Dataset) -> list[str]:
    """Returns the ids whose stored bytes no longer match the manifest."""
    rows = dataset.manifest.rows
    dataset.store.open()
    hashes = map_in_threads(lambda row: hash_bytes(dataset.store.read(row.sha256)), rows, 64)
    return [row.id for row, actual in zip(rows, hashes, strict=True) if actual != row.sha256]


def _describe_missing(spec: DatasetSpec, missing: Mapping[str, str], total: int) -> str:
    return (
        f"lacks {len(missing):,} of {spec.reference}'s {total:,} images, or holds modified copies: "
        f"{format_truncated_list(missing.values(), 3)}"
    )


def _import_local_sources(spec: DatasetSpec, state: DownloadState, local_sources: Sequence[Path]) -> None:
    unrelated_sources = [
        path for path in local_sources if not state.add(iterate_file_contents(path), state.missing or state.paths)
    ]
    if state.missing:
        raise FetchError(
            f"{' with '.join(map(str, local_sources))} {_describe_missing(spec, state.missing, len(state.paths))}. "
            "The imported images are kept: add the rest with another --from, "
            f"or download them with `wastebench datasets fetch {spec.reference}`."
        )
    for path in unrelated_sources:
        print_notice(f"{path} holds none of {spec.reference}'s images")


def _download_missing(spec: DatasetSpec, state: DownloadState) -> None:
    from .download import DownloadError

    failures: list[tuple[Source, str]] = []
    is_first = True
    for source in _order_sources(spec.sources, state):
        if not (required := _filter_by_prefix(source, state.missing)):
            continue
        total = len(_filter_by_prefix(source, state.paths))
        megabytes = max(1, source.megabytes * len(required) // total) if source.is_by_file else source.megabytes
        print_notice(f"Downloading {spec.reference} (about {megabytes:,} MB) from {source.url}")
        if is_first:
            print_notice(f"Terms: {spec.terms}")
        is_first = False
        source_directory = state.directory / hash_bytes(source.url.encode())[:16]
        try:
            state.add(_download_source(source, required, source_directory), required)
            if still_missing := _filter_by_prefix(source, state.missing):
                raise WastebenchError(f"it {_describe_missing(spec, still_missing, total)}")
        except WastebenchError as error:
            failures.append((source, str(error).rstrip(".")))
            if isinstance(error, DownloadError):
                continue  # keep the partial download, to resume from it
        remove_path(source_directory)
    if state.missing:
        causes = [f"{source.url}: {cause}" for source, cause in failures if _filter_by_prefix(source, state.missing)]
        raise FetchError(
            f"Can't download {spec.reference} "
            f"({'; '.join(causes) or f'it lists no source for {format_truncated_list(state.missing.values(), 3)}'}). "
            "Running the command again resumes. Or get it another way, then run "
            f"`wastebench datasets fetch {spec.reference} --from PATH`."
        )


def _filter_by_prefix(source: Source, paths: Mapping[str, str]) -> dict[str, str]:
    return {sha256: path for sha256, path in paths.items() if path.startswith(source.prefix)}


def _order_sources(sources: Sequence[Source], state: DownloadState) -> Iterator[Source]:
    """Yields `sources` in order, but prefers a per-file source to an archive when few files are missing."""

    def is_small_download(source: Source) -> bool:
        max_count = min(MAX_SINGLE_FILE_DOWNLOADS, len(_filter_by_prefix(source, state.paths)) // 2)
        return source.is_by_file and 0 < len(_filter_by_prefix(source, state.missing)) <= max_count

    remaining = list(sources)
    while remaining:
        yield remaining.pop(next((index for index, source in enumerate(remaining) if is_small_download(source)), 0))


def _download_source(source: Source, required: Mapping[str, str], source_directory: Path) -> Iterator[bytes]:
    from .download import download_all

    source_directory.mkdir(exist_ok=True)
    max_bytes = (4 * source.megabytes + 100) * 10**6
    if source.is_by_file:
        urls = {source_directory / sha256: source.url.replace("{id}", quote(path)) for sha256, path in required.items()}
        download_all(urls, max_bytes)
        yield from (file.read_bytes() for file in urls)
    else:
        download_all({source_directory / "the download": source.url}, max_bytes)
        yield from iterate_file_contents(source_directory / "the download")
