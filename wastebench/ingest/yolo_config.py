"""Reads the files that define a YOLO dataset's class names and splits: `data.yaml` and class lists."""

import posixpath
from collections.abc import Collection, Mapping
from functools import cache
from pathlib import Path
from typing import NamedTuple

from ..auditing.split_names import parse_split_name
from ..datasets.image_files import PathIndex
from ..utils.errors import WastebenchError, format_error
from ..utils.tables import normalize_name, read_text
from .annotation_files import get_base_name

CLASS_NAME_FILES = ("classes.txt", "obj.names", "classes.names", "_darknet.labels")
YAML_SUFFIXES = (".yaml", ".yml")
YAML_NULLS = ("", "null", "Null", "NULL", "~", "None")
SPLIT_KEYS = {"train": "train", "test": "test", "val": "val", "validation": "val", "valid": "val"}
MAX_CONFIG_BYTES = 1_000_000


class YoloConfig(NamedTuple):
    name: str
    class_names: dict[str, str]  # by class index
    split_paths: list[tuple[str, str]]  # each split with one of its directories or list files
    root: str = ""  # the key `path`
    has_keypoints: bool = False


def read_configs(files: Mapping[str, Path]) -> list[YoloConfig]:
    configs = []
    for name, file in files.items():
        if get_base_name(name) in CLASS_NAME_FILES:
            labels = filter(None, map(str.strip, read_text(file, MAX_CONFIG_BYTES).splitlines()))
            configs.append(YoloConfig(name, {str(index): label for index, label in enumerate(labels)}, []))
        elif name.casefold().endswith(YAML_SUFFIXES) and (config := read_yaml_config(name, file)):
            configs.append(config)
    return configs


def read_yaml_config(name: str, file: Path) -> YoloConfig | None:
    """Return None if `file` is some other YAML file."""
    import yaml

    try:
        # BaseLoader keeps scalars as strings, so class names such as `no` or `010` are unchanged.
        document = yaml.load(read_text(file, MAX_CONFIG_BYTES), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise WastebenchError(f"{file} is not valid YAML: {format_error(error)}") from None
    document = {key.casefold(): value for key, value in document.items()} if isinstance(document, dict) else {}
    if "names" not in document and not {"nc", "train"} <= document.keys():
        return None

    def get_strings(key: str) -> list[str]:
        value = document.get(key, [])
        values = list(value.values()) if isinstance(value, dict) else value if isinstance(value, list) else [value]
        if not all(isinstance(item, str) for item in values):
            raise WastebenchError(f"{file}: {key} must be a string or a list of strings.")
        return [item.strip() for item in values]

    def get_paths(key: str) -> list[str]:
        return [path.replace("\\", "/") for path in get_strings(key) if path not in YAML_NULLS]

    names = document.get("names", [])
    if isinstance(names, str):
        raise WastebenchError(f"{file}: names is {names!r}. Write a list, as in [glass, metal].")
    indices = names if isinstance(names, dict) else map(str, range(len(names)))
    class_names = dict(zip(indices, get_strings("names"), strict=True))
    if class_names and (class_count := get_paths("nc")) not in ([], [str(len(class_names))]):
        raise WastebenchError(f"{file} has nc: {class_count[0]}, but {len(class_names)} names. Correct one of them.")
    split_paths = [(split, path) for key, split in SPLIT_KEYS.items() for path in get_paths(key)]
    return YoloConfig(name, class_names, split_paths, "".join(get_paths("path")), "kpt_shape" in document)


def merge_class_names(configs: Collection[YoloConfig]) -> dict[str, str]:
    """Return the class name of each index. `configs` must agree, although labelImg's lists grow at the end."""
    sources: dict[str, YoloConfig] = {}
    for config in configs:
        for index, label in config.class_names.items():
            first = sources.setdefault(index, config)
            if normalize_name(first.class_names[index]) != normalize_name(label):
                raise WastebenchError(
                    f"{first.name} and {config.name} name different classes: {index} is {first.class_names[index]!r} "
                    f"or {label!r}. Move the wrong file out."
                )
    return {index: config.class_names[index] for index, config in sources.items()}


def list_ancestors(path: str) -> list[str]:
    """Return the directories that contain `path`, innermost first and ending with ""."""
    parts = path.split("/")
    return ["/".join(parts[:depth]) for depth in reversed(range(len(parts)))]


def resolve_splits(
    config: YoloConfig, files: Mapping[str, Path], images: Collection[str]
) -> tuple[dict[str, str], list[str]]:
    """Return the split of each image that `config` lists, and its paths that match no image."""
    list_files = {name.casefold(): name for name in files if name.casefold().endswith(".txt")}
    images_by_path: dict[str, list[str]] = {}
    for name in images:
        for path in (name, *list_ancestors(name)):
            images_by_path.setdefault(path.casefold(), []).append(name)
    get_index = cache(lambda: PathIndex((name, name) for name in images))
    members: dict[str, set[str]] = {"train": set(), "test": set(), "val": set()}
    missing_paths = []
    for split, path in dict.fromkeys(config.split_paths):
        full_path = posixpath.join(config.root, path)
        if (list_file := _resolve_path(full_path, config.name, list_files)) is not None:
            for line in filter(None, map(str.strip, read_text(files[list_files[list_file]]).splitlines())):
                key = _resolve_path(line.replace("\\", "/"), list_file, images_by_path)
                if len(matches := images_by_path[key] if key else get_index().find_matches(line)) == 1:
                    members[split].update(matches)
                else:
                    missing_paths.append(line)
        elif (directory := _resolve_path(full_path, config.name, images_by_path)) is not None:
            members[split].update(images_by_path[directory])
        else:
            missing_paths.append(path)
    # Ultralytics requires `val`, so a dataset without one repeats another split there.
    splits = dict.fromkeys(members["train"], "train")
    for split in ("val", "test"):
        held_out = members[split] - members["train"] if members["train"] <= members[split] else members[split]
        splits |= dict.fromkeys(held_out, split)
    return splits, missing_paths


def _resolve_path(path: str, referrer: str, known_paths: Collection[str]) -> str | None:
    """Return the longest tail of `path` that is in `known_paths`, relative to the file `referrer` or an ancestor.

    Paths are often another machine's, and Roboflow's start with a spurious `../`.
    """
    parts = posixpath.normpath(path).casefold().split("/")
    ancestors = list_ancestors(referrer.casefold())
    for start in range(len(parts)):
        if start and parts[start:] == ["images"] and parse_split_name(parts[start - 1]):
            break  # `images` is not the missing `test/images`
        for directory in ancestors:
            candidate = posixpath.normpath(posixpath.join(directory, *parts[start:])).removesuffix(".")
            if candidate in known_paths:
                return candidate
    return None
