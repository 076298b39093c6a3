"""Links TACO's annotations to an export of its images that has other labels, other boxes and no batch directories."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment

from ..datasets.image_record import BoundingBox
from ..utils.errors import WastebenchError

EXPORT_DIRECTORY, IMAGE_SIZE = "TACO dataset.v1i.coco", 640
IMAGE_COUNT = 1_500
# In thousandths, so that the assignment is the same on every machine.
MIN_AGREEMENT, MIN_MARGIN = 300, 150
# Which boxes become crops, here and in marine-objects. Sizes are in pixels, before padding.
MIN_BOX_SIZE, MIN_BOX_AREA = 20, 32 * 32
MAX_IOU = 0.5  # with an object of another class


class AnnotatedImage(NamedTuple):
    name: str  # TACO's BATCH/FILE, or the path in the export
    objects: list[tuple[str, BoundingBox]]  # category, and box in the export's pixels


class ImageLink(NamedTuple):
    image: AnnotatedImage
    path: str
    is_confident: bool


def link_images(source: Path) -> list[ImageLink]:
    """Pairs every TACO image with a file of the export, by file name and box positions."""
    originals: dict[str, list[AnnotatedImage]] = defaultdict(list)
    exported: dict[str, list[AnnotatedImage]] = defaultdict(list)
    for image, objects in _read_coco(source / "annotations.json"):
        originals[Path(image["file_name"]).name].append(AnnotatedImage(image["file_name"], objects))
    for split in ("train", "valid", "test"):
        for image, objects in _read_coco(source / EXPORT_DIRECTORY / split / "_annotations.coco.json"):
            exported[image["extra"]["name"]].append(
                AnnotatedImage(f"{EXPORT_DIRECTORY}/{split}/{image['file_name']}", objects)
            )
    links = [link for name, images in originals.items() for link in _assign_links(images, exported[name])]
    if len(links) != IMAGE_COUNT:
        raise WastebenchError(f"Expected TACO's {IMAGE_COUNT:,} images, not {len(links):,}.")
    return sorted(links, key=lambda link: link.image.name)


def compute_iou(first: BoundingBox, second: BoundingBox) -> float:
    """Intersection over union."""
    width = min(first.right, second.right) - max(first.left, second.left)
    height = min(first.bottom, second.bottom) - max(first.top, second.top)
    if width <= 0 or height <= 0:
        return 0
    areas = sum((box.right - box.left) * (box.bottom - box.top) for box in (first, second))
    return width * height / (areas - width * height)


def is_too_small(box: BoundingBox) -> bool:
    width, height = box.right - box.left, box.bottom - box.top
    return min(width, height) < MIN_BOX_SIZE or width * height < MIN_BOX_AREA


def has_overlap(box: BoundingBox, other_boxes: Iterable[BoundingBox]) -> bool:
    return any(compute_iou(box, other) > MAX_IOU for other in other_boxes)


def _read_coco(file: Path) -> Iterator[tuple[dict[str, Any], list[tuple[str, BoundingBox]]]]:
    coco = json.loads(file.read_bytes())
    categories = {category["id"]: category["name"] for category in coco["categories"]}
    annotations = defaultdict(list)
    for annotation in coco["annotations"]:
        annotations[annotation["image_id"]].append(annotation)
    for image in coco["images"]:
        objects = annotations[image["id"]]
        yield image, [(categories[item["category_id"]], _scale_box(item["bbox"], image)) for item in objects]


def _scale_box(bbox: Sequence[float | str], image: dict[str, Any]) -> BoundingBox:
    left, top, width, height = map(float, bbox)
    x_scale, y_scale = IMAGE_SIZE / image["width"], IMAGE_SIZE / image["height"]
    return BoundingBox(left * x_scale, top * y_scale, (left + width) * x_scale, (top + height) * y_scale)


def _compute_agreement(original: AnnotatedImage, exported: AnnotatedImage) -> int:
    """Averages the maximum and the mean IoU, because the export was re-annotated and may miss objects."""
    ious = [max((compute_iou(box, other) for _, other in exported.objects), default=0) for _, box in original.objects]
    return round(500 * (max(ious) + sum(ious) / len(ious)))


def _assign_links(originals: list[AnnotatedImage], exported: list[AnnotatedImage]) -> Iterator[ImageLink]:
    """A link is confident if its boxes agree and every assignment without it scores lower by `MIN_MARGIN`."""
    scores = np.array([[_compute_agreement(original, file) for file in exported] for original in originals])
    rows, columns = linear_sum_assignment(scores, maximize=True)
    for row, column in zip(rows, columns, strict=True):
        masked = scores.copy()
        masked[row, column] = 0
        margin = scores[rows, columns].sum() - masked[linear_sum_assignment(masked, maximize=True)].sum()
        is_confident = len(exported) == 1 or (scores[row, column] >= MIN_AGREEMENT and margin >= MIN_MARGIN)
        yield ImageLink(originals[row], exported[column].name, bool(is_confident))
