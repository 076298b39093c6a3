"""Records that describe the images of a dataset before they are read."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from math import ceil, cos, floor, isfinite, radians, sin
from pathlib import Path
from typing import NamedTuple

MARGIN = 0.1  # the fraction of the box's width and height that is added to each edge
MIN_BOX_SIZE = 4  # pixels
NORMALIZED_FRAME = (1, 1)  # the `frame_size` of a box in fractions of the image size


class BoundingBox(NamedTuple):
    left: float
    top: float
    right: float
    bottom: float
    frame_size: tuple[float, float] | None = None  # the annotated image's width and height, if known
    margin: float = MARGIN

    def crop(self, size: tuple[int, int]) -> str | None:
        """Returns the manifest `box` for an EXIF-oriented image of `size`, or None if too little lies inside it."""
        width, height = size
        frame_width, frame_height = self.frame_size or size
        xs = self.left / frame_width, self.right / frame_width
        ys = self.top / frame_height, self.bottom / frame_height
        if not (columns := self._to_pixel_range(xs, width)) or not (rows := self._to_pixel_range(ys, height)):
            return None
        return f"{columns[0]} {rows[0]} {columns[1]} {rows[1]}"

    def _to_pixel_range(self, edges: tuple[float, float], length: int) -> tuple[int, int] | None:
        start, end = (round(min(max(edge, 0), 1) * length, 3) for edge in edges)
        if end - start < (MIN_BOX_SIZE if self.margin else 1):
            return None
        margin = self.margin * (end - start)
        return max(0, floor(start - margin)), min(length, ceil(end + margin))


def create_box(coordinates: Sequence[float], frame_size: tuple[float, float], rotation: float = 0) -> BoundingBox:
    """Returns the box around the points x, y, x, y…, rotated by `rotation` degrees about its centre.

    A `frame_size` of 0 is unknown. Raises `ValueError` for invalid coordinates.
    """
    if len(coordinates) < 4 or len(coordinates) % 2 or not all(map(isfinite, (*coordinates, *frame_size, rotation))):
        raise ValueError(f"the coordinates {list(coordinates[:8])} are not two or more finite points")
    xs, ys = coordinates[::2], coordinates[1::2]
    left, top, right, bottom = min(xs), min(ys), max(xs), max(ys)
    if rotation:
        width, height, cosine, sine = (
            right - left,
            bottom - top,
            abs(cos(radians(rotation))),
            abs(sin(radians(rotation))),
        )
        dx, dy = (width * cosine + height * sine - width) / 2, (width * sine + height * cosine - height) / 2
        return create_box((left - dx, top - dy, right + dx, bottom + dy), frame_size)
    return BoundingBox(left, top, right, bottom, frame_size if min(frame_size) > 0 else None)


class ImageRecord(NamedTuple):
    id: str
    source: Path | Callable[[], bytes]
    label: str = ""
    split: str = ""
    group: str = ""
    box: BoundingBox | None = None
    original_name: str = ""  # set if `id` is only a row number

    @property
    def path(self) -> str:
        """The id of its file, which all boxes in that file share."""
        return self.id.rpartition("#")[0] if self.box else self.id

    def read(self) -> bytes:
        return self.source.read_bytes() if isinstance(self.source, Path) else self.source()


def list_source_images(images: Iterable[ImageRecord]) -> list[ImageRecord]:
    """Returns one record per file, without a box and with the label of its first box."""
    images_by_path: dict[str, ImageRecord] = {}
    for image in images:
        if image.path not in images_by_path:
            images_by_path[image.path] = image._replace(id=image.path, box=None) if image.box else image
    return list(images_by_path.values())


def group_ids_by(images: Iterable[ImageRecord], get_key: Callable[[ImageRecord], Hashable]) -> list[list[str]]:
    """Groups the ids of `images` by `get_key`, omitting images whose key is empty."""
    ids_by_key: dict[Hashable, list[str]] = {}
    for image in images:
        if key := get_key(image):
            ids_by_key.setdefault(key, []).append(image.id)
    return list(ids_by_key.values())
