"""The image sequences that models receive: decoded on demand, without names or paths."""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import batched
from typing import NamedTuple, Self

import numpy as np

from ..utils.errors import WastebenchError
from ..utils.files import hash_bytes
from ..utils.hardware import cores, map_in_threads
from .decode_cache import pop_decoded_image
from .decoding import decode_image
from .resizing import SQUASH, Resizing

# Bump this version when decoding, cropping, resizing or seeding a view changes pixel values.
PIXEL_PIPELINE_VERSION = 3

Size = int | tuple[int, int]
Reader = Callable[[str], bytes]

# The memory limit for decoded images that are read every epoch.
MAX_DECODED_BYTES = 512 * 2**20
MAX_DECODING_THREADS = 32  # more would only wait for the GIL


@dataclass(frozen=True)
class View:
    """One augmentation of a training image. Views with equal names, parameters and code share cache entries."""

    name: str
    apply: Callable[[np.ndarray, np.random.Generator], np.ndarray]
    random: bool = True


PLAIN = View("plain", lambda image, rng: image, random=False)


class Item(NamedTuple):
    content: str  # see `read_pixels`
    view: View = PLAIN
    draw: str = ""  # seeds the view
    recipe: str = ""  # the augmentation's config digest

    @property
    def key(self) -> str:
        return hash_bytes(f"{self.content} {self.draw}{self.recipe}".encode())[:32]

    def apply_view(self, image: np.ndarray) -> np.ndarray:
        if self.view is PLAIN:
            return image
        # The seed omits `recipe`, or any edit to the plugin would change every augmented image.
        seed = int(hash_bytes(f"{self.content} {self.draw}".encode())[:16], 16)
        augmented = self.view.apply(image, np.random.default_rng(seed))
        if not isinstance(augmented, np.ndarray) or augmented.shape != image.shape or augmented.dtype != np.uint8:
            raise WastebenchError(f"The view {self.view.name!r} must return a uint8 array of its input's shape.")
        return augmented


def read_pixels(
    read: Reader, content: str, size: tuple[int, int] | None = None, resizing: Resizing = SQUASH
) -> np.ndarray:
    """Decode an image. `content` is its file hash, followed for a crop by the four edges of the box."""
    file_hash, *edges = content.split(" ")
    if size and not edges and (cached_image := pop_decoded_image(file_hash, resizing.scaled(max(size)))):
        return np.array(resizing.apply(cached_image, size))
    return decode_image(read(file_hash), size, [int(edge) for edge in edges], resizing)


class _Pixels:
    """Decodes images, and caches up to `budget` bytes of them in memory."""

    def __init__(self, read: Reader, budget: int = 0, resizing: Resizing = SQUASH) -> None:
        self.read = read
        self._resizing = resizing
        self._budget = budget
        self._kept: dict[tuple[str, tuple[int, int] | None], np.ndarray] = {}

    def with_resizing(self, resizing: Resizing) -> _Pixels:
        return self if resizing == self._resizing else _Pixels(self.read, self._budget, resizing)

    def is_cached(self, item: Item, size: tuple[int, int] | None) -> bool:
        return (item.content, size) in self._kept

    def get_image(self, item: Item, size: tuple[int, int] | None) -> np.ndarray:
        image = self._kept.get((item.content, size))
        if image is None:
            image = read_pixels(self.read, item.content, size, self._resizing)
            if image.nbytes > self._budget:
                return item.apply_view(image)
            self._budget -= image.nbytes
            self._kept[item.content, size] = image
        return item.apply_view(image.copy())


class Images:
    """A sequence of uint8 RGB arrays.

    A `size` is one length or (height, width). By default, resizing doesn't keep the aspect ratio.
    """

    def __init__(self, read: Reader, hashes: Sequence[str]) -> None:
        self._pixels = _Pixels(read)
        self._items = [Item(content) for content in hashes]

    def __len__(self) -> int:
        return len(self._items)

    def __iter__(self) -> Iterator[np.ndarray]:
        return self.stream()

    @property
    def keys(self) -> list[str]:
        """An opaque cache key for each image's content."""
        return [item.key for item in self._items]

    def take(self, indices: Sequence[int] | np.ndarray) -> Self:
        subset = copy.copy(self)
        subset._items = [self._items[index] for index in indices]
        return subset

    def resized(self, resizing: Resizing) -> Self:
        """Return the same images, with the same keys, resized with `resizing` whenever a size is requested."""
        images = copy.copy(self)
        images._pixels = self._pixels.with_resizing(resizing)
        return images

    def transformed(self, view: View) -> Self:
        """Return these images with `view` applied after resizing. `view.name` is added to their keys."""

        def compose(item: Item) -> Item:
            composed = View(view.name, lambda image, rng: view.apply(item.apply_view(image), rng), view.random)
            return item._replace(view=composed, draw=f"{item.draw}then {view.name} ")

        images = copy.copy(self)
        images._items = [compose(item) for item in self._items]
        return images

    def stream(self, size: Size | None = None) -> Iterator[np.ndarray]:
        """Yield one image at a time, at its original size if `size` is None."""
        shape = (size, size) if isinstance(size, int) else size
        chunk_size = 1 if shape is None else 32 if shape[0] * shape[1] <= 128 * 128 else 4
        # Small, already decoded images are processed mostly in Python, so threads would only contend for the GIL.
        is_gil_bound = chunk_size == 32 and all(self._pixels.is_cached(item, shape) for item in self._items)
        thread_count = 1 if is_gil_bound else min(cores(), MAX_DECODING_THREADS)
        return map_in_threads(lambda item: self._pixels.get_image(item, shape), self._items, chunk_size, thread_count)

    def batches(self, size: Size, batch_size: int = 32) -> Iterator[np.ndarray]:
        for batch in batched(self.stream(size), batch_size, strict=False):
            yield np.stack(batch)

    def arrays(self, size: Size) -> np.ndarray:
        """Return all images in one array of (n, height, width, 3). For large sets, prefer `batches`."""
        shape = (size, size) if isinstance(size, int) else size
        return np.fromiter(self.stream(shape), np.dtype((np.uint8, (*shape, 3))), len(self))


class LabelledImages(Images):
    """Images whose `labels` are indices into `run.class_names`."""

    def __init__(self, read: Reader, hashes: Sequence[str], labels: Sequence[int] | np.ndarray) -> None:
        super().__init__(read, hashes)
        self.labels = np.array(labels, dtype=np.int64)
        self._pixels = _Pixels(read, MAX_DECODED_BYTES // 4)

    def take(self, indices: Sequence[int] | np.ndarray) -> Self:
        subset = super().take(indices)
        subset.labels = self.labels[np.asarray(indices, dtype=np.int64)]
        return subset

    def labelled_batches(self, size: Size, batch_size: int = 32) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for index, batch in enumerate(self.batches(size, batch_size)):
            yield batch, self.labels[index * batch_size : (index + 1) * batch_size]


class TrainingImages(LabelledImages):
    """The training split with the run's augmentation applied. Used directly, it equals `views(1)`."""

    def __init__(
        self,
        read: Reader,
        hashes: Sequence[str],
        labels: Sequence[int] | np.ndarray,
        seed: int,
        views: Sequence[View] = (PLAIN,),
        recipe: str = "",
    ) -> None:
        super().__init__(read, hashes, labels)
        self._pixels = _Pixels(read, MAX_DECODED_BYTES)
        self._seed = seed
        self._recipe = recipe
        self._items = [self._make_item(content, view, "fixed 0") for view in views for content in hashes]
        self.labels = np.tile(self.labels, len(views))

    def _make_item(self, content: str, view: View, draw: str) -> Item:
        if view is PLAIN:
            return Item(content)
        return Item(content, view, f"{view.name} {draw if view.random else ''} ", self._recipe)

    def _make_passes(self, draws: Sequence[str]) -> LabelledImages:
        images = LabelledImages(self._pixels.read, [], np.tile(self.labels, len(draws)))
        images._pixels = self._pixels
        images._items = [self._make_item(item.content, item.view, draw) for draw in draws for item in self._items]
        return images

    def views(self, count: int) -> LabelledImages:
        """Return `count` augmentation passes of `len(self)` images, for a model that caches features.

        They don't depend on the seed, so seeds share their features. Without a random view, there is one pass.
        """
        is_random = any(item.view.random for item in self._items)
        return self._make_passes([f"fixed {index}" for index in range(count if is_random else 1)])

    def epoch(self, number: int) -> LabelledImages:
        """Return a newly augmented and shuffled pass, determined only by the run's seed and `number`."""
        order = np.random.default_rng([self._seed, number]).permutation(len(self))
        return self._make_passes([f"seed {self._seed} epoch {number}"]).take(order)
