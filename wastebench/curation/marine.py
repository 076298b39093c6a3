"""Builds marine (TrashCan's frames) and marine-objects (crops of them), both split by dive day."""

import base64
import io
import json
import random
import zlib
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ..datasets.image_files import list_image_files
from ..datasets.image_record import BoundingBox, ImageRecord, group_ids_by
from ..datasets.manifest import Manifest, Row
from ..datasets.splits import assign_folds
from ..ingest.resolver import resolve_dataset
from ..utils.errors import WastebenchError
from ..utils.tables import read_table
from .duplicate_removal import Curation
from .taco import has_overlap, is_too_small

FRAME_COUNT = 7_212
CLASSES = ("metal", "no_trash", "other_trash", "plastic", "rubber")
SPLITS = ("train", "val", "test")
SPLIT_PERCENT = np.array([65, 15, 20])
MIN_VIDEOS = np.array([1, 1, 2])
MAX_GROUP_PERCENT = np.array([100, 20, 10])  # of its split
RESTART_COUNT, STEP_COUNT = 12, 10_000

# marine-objects
FOLD_COUNT = 5
MATERIALS = {"plastic": "plastic", "metal": "metal"} | dict.fromkeys(
    ("wood", "fabric", "fishing_gear", "paper", "rubber", "glass"), "other_material"
)
UNTAGGED_CLASSES = {"bio": "animal_or_plant", "rov": "vehicle"}
MAX_CROPS_PER_VIDEO, MAX_CROPS_PER_DAY = 8, 12  # per class


def read_frame_label(annotation: Path) -> str | None:
    """Returns the frame's label, or None if it has several."""
    labels = set()
    for instance in json.loads(annotation.read_bytes())["objects"]:
        materials = {tag["value"] for tag in instance["tags"] if tag["name"] == "material"}
        if instance["classTitle"] == "trash":
            labels |= materials & {"metal", "plastic", "rubber"} or {"other_trash"}
        elif instance["classTitle"] == "unknown":
            labels.add("other_trash")
    return None if len(labels) > 1 else labels.pop() if labels else "no_trash"


def get_video_name(name: str) -> str:
    return Path(name).name.partition("_frame")[0]


def build_marine(source: Path, card_directory: Path) -> tuple[Manifest, dict[str, str]]:
    """`source` holds original_data/images and original_data/annotations."""
    table = read_table(card_directory / "dives.csv", ("video", "day")).columns
    days = {video: day or video for video, day in zip(table["video"], table["day"], strict=True)}
    images = [
        ImageRecord(
            file.relative_to(source).as_posix(),
            file,
            read_frame_label(source / "original_data/annotations" / f"{file.name}.json") or "",
            group=days[get_video_name(file.name)],
        )
        for file in list_image_files(source / "original_data/images")
    ]
    curation = Curation.from_images(
        images, FRAME_COUNT, {image.id: "several labels" for image in images if not image.label}
    )
    curation.remove_conflicts(curation.scan.get_exact_groups())
    linked_groups = curation.scan.get_duplicate_groups(
        group_ids_by(curation.images.values(), lambda image: image.group)
    )
    curation.remove_exact_duplicates()
    groups = {
        min(curation.images[name].group for name in names): names for names in curation.filter_groups(linked_groups)
    }
    splits = _assign_splits([[curation.images[name] for name in names] for names in groups.values()], seed=0)
    return curation.to_manifest(groups, dict(zip(groups, splits, strict=True))), curation.removed


def _assign_splits(groups: list[list[ImageRecord]], seed: int) -> list[str]:
    """Assigns groups to splits by random-restart hill climbing, towards `SPLIT_PERCENT` of every class.

    Days differ too much in size for a single greedy pass. The arithmetic is in integers, so the result is exact.
    """
    frames = np.array([[sum(image.label == label for image in group) for label in CLASSES] for group in groups])
    videos = np.array(
        [
            [len({get_video_name(image.id) for image in group if image.label == label}) for label in CLASSES]
            for group in groups
        ]
    )
    sizes = frames.sum(axis=1)
    # Balancing the days and videos too keeps a few long ones from filling a test set.
    amounts = np.column_stack([frames, sizes, videos, np.ones(len(groups), int)])
    weights = np.array([4] * len(CLASSES) + [16] + [1] * (len(CLASSES) + 1))

    def compute_cost(assignment: np.ndarray) -> tuple[int, int]:
        membership = (assignment == np.arange(len(SPLITS))[:, None]).astype(int)
        totals = membership @ amounts
        video_shortfall = np.maximum(MIN_VIDEOS[:, None] - membership @ videos, 0).sum()
        size_excess = np.maximum(
            sizes * membership - MAX_GROUP_PERCENT[:, None] * totals[:, [len(CLASSES)]] // 100, 0
        ).sum()
        off_per_mille = 1000 * totals // amounts.sum(axis=0) - 10 * SPLIT_PERCENT[:, None]
        return int(100 * video_shortfall + size_excess), int((off_per_mille**2 * weights).sum())

    draw_uniform = random.Random(seed).random  # the one method whose sequence Python promises to keep

    def hill_climb() -> tuple[tuple[int, int], list[int]]:
        assignment = np.array([np.searchsorted(SPLIT_PERCENT.cumsum(), 100 * draw_uniform()) for _ in groups])
        assignment[sizes > sizes.sum() // 50] = 0  # too large for a test set, so they start in train
        best = compute_cost(assignment)
        for _ in range(STEP_COUNT):
            candidate = assignment.copy()
            for _ in range(1 + int(3 * draw_uniform())):
                candidate[int(len(groups) * draw_uniform())] = int(len(SPLITS) * draw_uniform())
            if (score := compute_cost(candidate)) < best:
                assignment, best = candidate, score
        return best, assignment.tolist()

    best, assignment = min(hill_climb() for _ in range(RESTART_COUNT))
    if best[0]:
        raise WastebenchError("No split meets the limits on videos and days.")
    return [SPLITS[index] for index in assignment]


def get_object_label(instance: dict[str, Any]) -> str | None:
    """Returns None unless the object is trash of one material, or an organism or vehicle without a material."""
    materials = {MATERIALS.get(tag["value"]) for tag in instance["tags"] if tag["name"] == "material"}
    if instance["classTitle"] == "trash":
        return materials.pop() if len(materials) == 1 else None
    return None if materials else UNTAGGED_CLASSES.get(instance["classTitle"])


def get_object_box(instance: dict[str, Any]) -> BoundingBox:
    """An object's mask is a PNG that is as large as its box."""
    left, top = instance["bitmap"]["origin"]
    with Image.open(io.BytesIO(zlib.decompress(base64.b64decode(instance["bitmap"]["data"])))) as mask:
        return BoundingBox(left, top, left + mask.width, top + mask.height)


def build_marine_objects(source: Path, card_directory: Path) -> tuple[Manifest, dict[str, str]]:
    """`source` holds original_data/annotations. The frames' hashes and days are those of marine."""
    frames = {row.id: row for row in resolve_dataset("marine@1").manifest.rows}
    files = sorted((source / "original_data/annotations").glob("*.json"))
    if len(files) != FRAME_COUNT:
        raise WastebenchError(f"Expected upstream's {FRAME_COUNT:,} annotations, not {len(files):,}.")
    rows, removed = [], {}
    for file in files:
        path, annotation = f"original_data/images/{file.stem}", json.loads(file.read_bytes())
        size = annotation["size"]["width"], annotation["size"]["height"]
        objects = [(get_object_label(instance), get_object_box(instance)) for instance in annotation["objects"]]
        for number, (label, box) in enumerate(objects, 1):
            name = f"{path}#{number}"
            if path not in frames:
                removed[name] = "frame not in marine"
            elif label is None:
                removed[name] = "no clear class"
            elif is_too_small(box):
                removed[name] = "too small"
            elif has_overlap(box, (other for other_label, other in objects if other_label != label)):
                removed[name] = "shares its box with another class"
            else:
                rows.append(frames[path]._replace(id=name, label=label, box=box.crop(size) or ""))
    within_video_limit = _subsample(rows, lambda row: (get_video_name(row.id), row.label), MAX_CROPS_PER_VIDEO)
    within_day_limit = _subsample(within_video_limit, lambda row: (row.group, row.label), MAX_CROPS_PER_DAY)
    removed |= {row.id: "over its video's limit" for row in set(rows) - set(within_video_limit)}
    removed |= {row.id: "over its day's limit" for row in set(within_video_limit) - set(within_day_limit)}
    return assign_folds(within_day_limit, FOLD_COUNT), removed


def _subsample(rows: list[Row], key: Callable[[Row], Hashable], max_count: int) -> list[Row]:
    """Returns at most `max_count` rows per `key`, evenly spaced because neighbouring frames are near duplicates."""
    groups: dict[Hashable, list[Row]] = {}
    for row in rows:
        groups.setdefault(key(row), []).append(row)
    selected = []
    for group in groups.values():
        count = min(max_count, len(group))
        selected += [group[(2 * step + 1) * len(group) // (2 * count)] for step in range(count)]
    return selected
