"""Maps a dataset's class names to a model's."""

from collections import Counter
from collections.abc import Mapping, Sequence

from ..utils.class_names import match_class_name
from ..utils.console import print_notice
from ..utils.errors import WastebenchError, format_suggestion, format_truncated_list
from .manifest import Row

MAX_LISTED_CLASSES = 20


def merge_classes(model_classes: Sequence[str], merge: Mapping[str, str], dataset_classes: Sequence[str]) -> list[str]:
    """Returns the class that each of `model_classes` becomes. `merge` maps some of them to a new or existing class."""
    targets: dict[str, str] = {}
    for source, target in merge.items():
        if (model_class := match_class_name(source, model_classes)) is None:
            raise WastebenchError(
                f"--merge {source}={target}: the model has no class {source!r}."
                f"{format_suggestion(source, model_classes)} "
                f"It has {format_truncated_list(model_classes, MAX_LISTED_CLASSES)}."
            )
        target = match_class_name(target, [*dict.fromkeys([*model_classes, *targets.values()])]) or target
        if targets.setdefault(model_class, target) != target:
            raise WastebenchError(f"--merge gives {model_class!r} two classes. Keep one.")
    merged = [targets.get(name, name) for name in model_classes]
    if targets and len(set(merged)) == 1:
        raise WastebenchError(f"--merge leaves only the class {merged[0]!r}. Keep at least two.")
    if targets and (unused := sorted({name for name in merged if not match_class_name(name, dataset_classes)})):
        print_notice(
            f"The dataset has no class named {format_truncated_list(unused)}. "
            "Unless --map gives it images, predicting it is a misclassification."
        )
    return merged


def map_classes(
    rows: Sequence[Row], model_classes: Sequence[str], mapping: Mapping[str, str], skip_unmatched: bool
) -> list[Row]:
    """Relabels `rows` with `model_classes`, by `mapping` or else by name."""
    counts = Counter(row.label for row in rows)
    dataset_classes = sorted(counts)
    matches = {name: match_class_name(name, model_classes) for name in dataset_classes}
    for source, target in mapping.items():
        for name, names, owner in ((source, dataset_classes, "dataset"), (target, model_classes, "model")):
            if match_class_name(name, names) is None:
                raise WastebenchError(
                    f"--map {source}={target}: the {owner} has no class {name!r}.{format_suggestion(name, names)} "
                    f"It has {format_truncated_list(names, MAX_LISTED_CLASSES)}."
                )
        matches[match_class_name(source, dataset_classes) or source] = match_class_name(target, model_classes)
    if unmatched := [f"{name} ({counts[name]:,})" for name in dataset_classes if matches[name] is None]:
        if not skip_unmatched or len(unmatched) == len(dataset_classes):
            raise WastebenchError(
                f"The model has no class for {format_truncated_list(unmatched, MAX_LISTED_CLASSES)}. "
                f"It has {format_truncated_list(model_classes, MAX_LISTED_CLASSES)}. "
                "Pass --map DATASET_CLASS=MODEL_CLASS or --merge MODEL_CLASS=CLASS, "
                "or --skip-unmatched to exclude them."
            )
        print_notice(
            f"Left out the classes that the model lacks: {format_truncated_list(unmatched, MAX_LISTED_CLASSES)}"
        )
    if renamed := [f"{name} is {match}" for name, match in matches.items() if match not in (None, name)]:
        print_notice(f"Classes: {format_truncated_list(renamed, MAX_LISTED_CLASSES)}")
    return [row._replace(label=match) for row in rows if (match := matches[row.label])]
