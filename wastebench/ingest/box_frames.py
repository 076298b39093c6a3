"""Checks the image size that annotations state against each file, and expresses boxes in EXIF-oriented coordinates."""

from collections import Counter
from collections.abc import Mapping, Sequence
from math import isclose
from typing import TYPE_CHECKING

from ..datasets.image_record import NORMALIZED_FRAME, BoundingBox, ImageRecord
from ..utils.errors import WastebenchError, format_truncated_list
from .listing import WARNING_PREFIX, format_count

if TYPE_CHECKING:
    from ..auditing.duplicates import ImageMetadata

ASPECT_RATIO_TOLERANCE = 0.02

Size = tuple[float, float]


def fit_boxes(
    images: Sequence[ImageRecord], metadata: Mapping[str, ImageMetadata], notes: list[str], skip_unreadable: bool
) -> list[ImageRecord]:
    """Return `images` with their boxes in the coordinates of the EXIF-oriented files, and append to `notes`.

    Some annotation tools ignore EXIF orientation. The stated size reveals that only for 90-degree rotations, so
    those images decide for the others.
    """
    # A manifest's boxes, which have no margin, are already oriented.
    boxes = {image.path: image.box for image in images if image.box and image.box.margin and image.path in metadata}
    readings = {path: _list_readings(box.frame_size, metadata[path]) for path, box in boxes.items()}
    rotated_paths = [path for path in boxes if metadata[path].orientation > 1 and readings[path]]
    votes = Counter(readings[path][0] for path in rotated_paths if len(readings[path]) == 1)
    is_raw_default = votes[True] > votes[False]
    raw_paths = {
        path for path in rotated_paths if readings[path] == [True] or (is_raw_default and True in readings[path])
    }
    if rotated_paths:
        counts = {"before": len(raw_paths), "after": len(rotated_paths) - len(raw_paths)}
        parts = [f"{order} it in {format_count(count, 'image')}" for order, count in counts.items() if count]
        prefix = WARNING_PREFIX if len(votes) > 1 else ""
        notes.append(f"{prefix}some images have an EXIF orientation: read boxes as drawn {' and '.join(parts)}")

    def describe_sizes(paths: Sequence[str]) -> str:
        return format_truncated_list(
            (
                f"{path} (stated {_format_size(boxes[path].frame_size)}, file {_format_size(metadata[path].size)})"
                for path in paths
            ),
            3,
        )

    if mismatched_paths := [path for path in boxes if not readings[path]]:
        cause = f"another aspect ratio than their annotations state: {describe_sizes(mismatched_paths)}"
        if not skip_unreadable:
            raise WastebenchError(
                f"Some images have {cause}. Restore the files, correct the annotations, or pass --skip-unreadable."
            )
        notes.append(f"{WARNING_PREFIX}left out images with {cause}")
    if resized_paths := [
        path
        for path, box in boxes.items()
        if readings[path]
        and box.frame_size not in (None, NORMALIZED_FRAME, metadata[path].size, metadata[path].size[::-1])
    ]:
        notes.append(f"scaled the boxes of images that were resized after annotation: {describe_sizes(resized_paths)}")
    return [
        image._replace(box=_orient_box(image.box, metadata[image.path]))
        if image.box and image.path in raw_paths
        else image
        for image in images
        if readings.get(image.path, True)
    ]


def _format_size(size: Size | None) -> str:
    return "×".join(f"{length:g}" for length in size or ())


def _list_readings(frame_size: Size | None, metadata: ImageMetadata) -> list[bool]:
    """Return the readings that fit `frame_size`: True for the stored pixels, False for the EXIF-oriented ones."""
    sizes = {False: metadata.size, True: _get_stored_size(metadata)}
    if frame_size is None or frame_size == NORMALIZED_FRAME:
        return list(sizes)
    return [is_raw for is_raw, size in sizes.items() if size == frame_size] or [
        is_raw
        for is_raw, (width, height) in sizes.items()
        if isclose(width * frame_size[1], height * frame_size[0], rel_tol=ASPECT_RATIO_TOLERANCE)
    ]


def _get_stored_size(metadata: ImageMetadata) -> Size:
    return metadata.size[::-1] if metadata.orientation > 4 else metadata.size


def _orient_box(box: BoundingBox, metadata: ImageMetadata) -> BoundingBox:
    """Apply the EXIF orientation to `box`, which is in the coordinates of the stored pixels."""
    width, height = box.frame_size or _get_stored_size(metadata)
    xs, ys = (box.left / width, box.right / width), (box.top / height, box.bottom / height)
    if metadata.orientation > 4:
        xs, ys = ys, xs
    if metadata.orientation in (2, 3, 6, 7):
        xs = 1 - xs[1], 1 - xs[0]
    if metadata.orientation in (3, 4, 7, 8):
        ys = 1 - ys[1], 1 - ys[0]
    return BoundingBox(xs[0], ys[0], xs[1], ys[1], NORMALIZED_FRAME, box.margin)
