"""Reads YOLO labels, one text file per source image. Each box or polygon becomes one image of the dataset."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

from ..auditing.split_names import detect_directory_splits, get_parent_directory
from ..datasets.image_files import strip_image_suffix
from ..datasets.image_record import NORMALIZED_FRAME, BoundingBox, ImageRecord, create_box
from ..utils.errors import WastebenchError, format_truncated_list
from ..utils.tables import read_text
from .annotation_files import MAX_SIDECAR_BYTES, AnnotationListing
from .listing import WARNING_PREFIX, assign_box_ids, format_count
from .yolo_config import YoloConfig, list_ancestors, merge_class_names, read_configs, resolve_splits

IMAGES_DIRECTORY_PATTERN = re.compile(r"((?:.*/)?)images/", re.IGNORECASE)
COORDINATE_TOLERANCE = 0.5  # coordinates further than this outside [0, 1] are not normalized


def list_yolo(files: Mapping[str, Path], images: Mapping[str, Path]) -> AnnotationListing | None:
    text_files = {name.casefold(): name for name in files if name.casefold().endswith(".txt")}
    label_files = {
        name: label_file
        for name in (images if text_files else ())
        if (label_file := _find_label_file(name, text_files))
    }
    if not label_files:
        return None
    configs = read_configs(files)
    if not configs and all(
        get_parent_directory(name) == get_parent_directory(label_file) for name, label_file in label_files.items()
    ):
        return None  # without class names, these text files could be captions
    splits, split_source, notes = _assign_splits(configs, files, images, label_files)
    configs_by_directory = _scope_configs(configs, set(map(get_parent_directory, label_files.values())))
    class_names = {directory: merge_class_names(scoped) for directory, scoped in configs_by_directory.items()}
    records = []
    for name, label_file in label_files.items():
        if name in splits:
            directory = get_parent_directory(label_file)
            boxes = _read_boxes(files[label_file], class_names[directory], configs_by_directory[directory])
            records += [ImageRecord(name, images[name], label, splits[name], box=box) for label, box in boxes]
    name_files = format_truncated_list([config.name for config in configs if config.class_names], 3)
    class_source = f"named in {name_files}" if name_files else "numbered, as no data.yaml names them"
    layout = f"YOLO boxes with classes {class_source}; each box is an image"
    used_files = {*label_files.values(), *(config.name for config in configs)}
    return AnnotationListing(list(assign_box_ids(records)), layout, split_source, notes=notes, used_files=used_files)


def _find_label_file(image: str, text_files: Mapping[str, str]) -> str | None:
    sibling_path = f"{strip_image_suffix(image)}.txt".casefold()
    return text_files.get(IMAGES_DIRECTORY_PATTERN.sub(r"\1labels/", sibling_path, count=1)) or text_files.get(
        sibling_path
    )


def _scope_configs(configs: Sequence[YoloConfig], directories: Collection[str]) -> dict[str, list[YoloConfig]]:
    """Map each label directory to the configs in or above it, and those above no labels. The default is all."""
    ancestors = {directory: list_ancestors(f"{directory}/") for directory in directories}
    all_ancestors = set().union(*ancestors.values())
    by_scope: dict[str, list[YoloConfig]] = {}
    for config in configs:
        by_scope.setdefault(next(filter(all_ancestors.__contains__, list_ancestors(config.name))), []).append(config)
    return {
        directory: [config for scope in dict.fromkeys(scopes) for config in by_scope.get(scope, ())] or list(configs)
        for directory, scopes in ancestors.items()
    }


def _assign_splits(
    configs: Sequence[YoloConfig], files: Mapping[str, Path], images: Collection[str], labelled: Collection[str]
) -> tuple[dict[str, str], str, list[str]]:
    """Return the split of each image that is part of the dataset, the source of the splits, and notes."""
    if not (configs := [config for config in configs if config.split_paths]):
        by_directory = detect_directory_splits(set(map(get_parent_directory, labelled)))
        return {name: by_directory[get_parent_directory(name)] for name in labelled}, "the directories", []
    splits: dict[str, str] = {}
    sources: dict[str, str] = {}
    missing_paths = []
    for config in configs:
        config_splits, config_missing_paths = resolve_splits(config, files, images)
        missing_paths += config_missing_paths
        for name, split in config_splits.items():
            first_source = sources.setdefault(name, config.name)
            if splits.setdefault(name, split) != split:
                raise WastebenchError(
                    f"{first_source} and {config.name} put {name} in different splits. Pass one of them to --dataset."
                )
    source, notes = format_truncated_list([config.name for config in configs], 3), []
    unlisted = [name for name in labelled if name not in splits]
    missing_text = f"{format_truncated_list(dict.fromkeys(missing_paths), 3)} in {source}"
    unlisted_text = f"{format_count(len(unlisted), 'labelled image')}, such as {''.join(unlisted[:1])}"
    if missing_paths and unlisted:
        raise WastebenchError(f"No image matches {missing_text}, and no split has {unlisted_text}. Correct the paths.")
    if missing_paths:
        notes.append(f"no image matches {missing_text}")
    if unlisted:
        notes.append(f"{WARNING_PREFIX}left out {unlisted_text}: train, val and test in {source} don't list them")
    return splits, source, notes


def _read_boxes(
    file: Path, class_names: Mapping[str, str], configs: Sequence[YoloConfig]
) -> Iterator[tuple[str, BoundingBox]]:
    has_keypoints = any(config.has_keypoints for config in configs)
    for line_number, line in enumerate(read_text(file, MAX_SIDECAR_BYTES).splitlines(), 1):
        if not line.strip():
            continue
        try:
            index, *values = map(float, line.split())
            key, box = str(int(index)), _parse_box(values[:4] if has_keypoints or len(values) == 5 else values)
            if index < 0 or not index.is_integer():
                raise ValueError
        except ValueError, OverflowError:
            raise WastebenchError(
                f"{file}, line {line_number}: {line.strip()[:60]!r} is not a class index and a box or polygon, "
                "in fractions of the image size."
            ) from None
        if class_names and key not in class_names:
            raise WastebenchError(f"{file}, line {line_number}: {configs[0].name} has no class {key}.")
        yield class_names.get(key, key), box


def _parse_box(values: list[float]) -> BoundingBox:
    if not all(-COORDINATE_TOLERANCE <= value <= 1 + COORDINATE_TOLERANCE for value in values):
        raise ValueError
    if len(values) == 4:
        x, y, width, height = values
        values = [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
    return create_box(values, NORMALIZED_FRAME)
