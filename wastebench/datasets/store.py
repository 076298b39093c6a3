"""Images by content hash, in a memory-mapped Hugging Face dataset. It holds no names and no labels.

Stores in one directory share images: a store lists hashes in a `.borrowed` file, and reads them from its siblings.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from ..utils.errors import WastebenchError
from ..utils.files import PARTIAL_PREFIX, read_unchanged, remove_path, replacing, write_text

BATCH_BYTES = 8_000_000
PUBLISHED_STORE_GLOB = f"*-{'?' * 12}.arrow"  # NAME-DIGEST, unlike the caches that `datasets` leaves beside them


class ImageStore:
    def __init__(self, file: Path) -> None:
        self.file = file
        self._borrowed_list = file.with_suffix(".borrowed")

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        return ImageStore, (self.file,)

    def write(self, images: Iterable[tuple[str, bytes | Path]], borrowed: Sequence[str] = ()) -> None:
        """Writes (hash, source) pairs atomically. Bytes are embedded, and paths are stored as references."""
        import pyarrow

        image = pyarrow.struct({"bytes": pyarrow.binary(), "path": pyarrow.string()})
        schema = pyarrow.schema({"sha256": pyarrow.string(), "image": image})
        with (
            replacing(self.file) as partial_file,
            partial_file.open("wb") as stream,
            pyarrow.ipc.new_stream(stream, schema) as writer,
        ):
            for batch in _batch_by_size(images):
                hashes = _build_column([sha256.encode() for sha256, _ in batch], pyarrow.string())
                contents = _build_column(
                    [item if isinstance(item, bytes) else None for _, item in batch], pyarrow.binary()
                )
                paths = _build_column([_encode_path(item) for _, item in batch], pyarrow.string())
                column = pyarrow.StructArray.from_arrays([contents, paths], fields=list(image))
                writer.write_batch(pyarrow.RecordBatch.from_arrays([hashes, column], schema=schema))
            if borrowed:
                write_text(self._borrowed_list, "\n".join(borrowed))
        if not borrowed:
            remove_path(self._borrowed_list)
        self._clear_cached_state()

    def _clear_cached_state(self) -> None:
        for name in ("_opened", "_lenders"):
            vars(self).pop(name, None)

    def is_complete(self) -> bool:
        """Whether it has been written, and no store that it borrows from has been deleted since."""
        if not self.file.exists():
            return False
        self._clear_cached_state()
        return len(self._lenders) == len(self._read_borrowed_hashes())

    def list_sibling_stores(self) -> list[ImageStore]:
        files = sorted(self.file.parent.glob(PUBLISHED_STORE_GLOB))
        return [ImageStore(file) for file in files if file != self.file and not file.name.startswith(PARTIAL_PREFIX)]

    def _read_borrowed_hashes(self) -> set[str]:
        try:
            return set(self._borrowed_list.read_text(errors="replace").split())
        except FileNotFoundError:
            return set()

    @cached_property
    def _lenders(self) -> dict[str, ImageStore]:
        """The sibling store that contains each borrowed hash."""
        borrowed, lenders = self._read_borrowed_hashes(), dict[str, ImageStore]()
        for store in self.list_sibling_stores() if borrowed else ():
            with suppress(WastebenchError):  # skip a corrupt store
                lenders |= dict.fromkeys(borrowed.intersection(store.list_local_hashes()), store)
        return lenders

    @cached_property
    def _opened(self) -> tuple[Any, dict[str, int]]:
        """The image column, and the row index of each hash."""
        try:
            return _map_file(self.file, self.file.stat().st_mtime_ns)
        except (OSError, ValueError) as error:
            raise WastebenchError(f"{self.file} is corrupt ({error}). Delete it and run the command again.") from None

    def open(self) -> None:
        """Imports pyarrow and builds the index now, so that timed code does not pay for it."""
        _ = self._opened, self._lenders

    def list_local_hashes(self) -> list[str]:
        return list(self._opened[1])

    def list_hashes(self) -> list[str]:
        return list(self._opened[1] | self._lenders)

    def _get_store_containing(self, sha256: str) -> ImageStore:
        if sha256 in self._opened[1]:
            return self
        if sha256 not in self._lenders:
            raise WastebenchError(f"{self.file} lacks an image. Delete it and run the command again.")
        return self._lenders[sha256]

    def read(self, sha256: str) -> bytes:
        images, rows = self._get_store_containing(sha256)._opened
        image = images[rows[sha256]].as_py()
        return image["bytes"] if image["path"] is None else read_unchanged(Path(image["path"]), sha256)

    def select(self, hashes: Iterable[str]) -> Any:
        import datasets

        hashes = list(hashes)
        stores = list(dict.fromkeys(map(self._get_store_containing, hashes)))
        stored_hashes = chain.from_iterable(store.list_local_hashes() for store in stores)
        rows = {sha256: row for row, sha256 in enumerate(stored_hashes)}
        combined = datasets.concatenate_datasets([datasets.Dataset.from_file(str(store.file)) for store in stores])
        return combined.select([rows[sha256] for sha256 in hashes])


def _batch_by_size(images: Iterable[tuple[str, bytes | Path]]) -> Iterator[list[tuple[str, bytes | Path]]]:
    batch, batch_bytes = [], 0
    for sha256, source in images:
        if isinstance(source, Path) and not str(source).isprintable():
            source = read_unchanged(source, sha256)  # Arrow can't hold a name that is not Unicode
        batch.append((sha256, source))
        batch_bytes += len(source) if isinstance(source, bytes) else 500
        if batch_bytes > BATCH_BYTES:
            yield batch
            batch, batch_bytes = [], 0
    if batch:
        yield batch


def _encode_path(source: bytes | Path) -> bytes | None:
    return None if isinstance(source, bytes) else str(source).encode()


def _build_column(values: list[bytes | None], arrow_type: Any) -> Any:
    """Builds an array from buffers: `pyarrow.array` imports pandas, which takes longer than writing a small store."""
    import pyarrow

    validity = np.packbits([value is not None for value in values], bitorder="little")
    offsets = np.cumsum([0, *(len(value or b"") for value in values)], dtype=np.int32)
    buffers = (validity, offsets, b"".join(filter(None, values)))
    return pyarrow.Array.from_buffers(arrow_type, len(values), [pyarrow.py_buffer(buffer) for buffer in buffers])


@lru_cache(maxsize=16)
def _map_file(file: Path, mtime_ns: int) -> tuple[Any, dict[str, int]]:
    """Memory-maps `file` with pyarrow, since importing `datasets` takes seconds. `mtime_ns` invalidates the cache."""
    import pyarrow

    table = pyarrow.ipc.open_stream(pyarrow.memory_map(str(file))).read_all()
    return table.column("image"), {sha256: row for row, sha256 in enumerate(table.column("sha256").to_pylist())}
