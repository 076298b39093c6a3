"""Detects the format of a dataset directory and dispatches to its reader."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from ..auditing.split_names import detect_splits, get_parent_directory, split_words
from ..datasets.image_files import PathIndex, index_files, is_image
from ..datasets.image_record import ImageRecord
from ..utils.errors import WastebenchError, format_truncated_list
from ..utils.tables import normalize_name, read_text
from .annotation_files import AnnotationListing, read_json_documents
from .class_directories import list_class_directories
from .coco import list_coco
from .fiftyone import list_fiftyone
from .label_tables import LabelTable, find_tables, merge_tables
from .listing import Listing
from .unused_annotations import check_unused_annotations
from .voc import list_voc
from .yolo import list_yolo
from .yolo_config import YAML_SUFFIXES, read_yaml_config

MAX_SPLIT_LISTS = 20


def _apply_split_lists(listing: Listing, files: Mapping[str, Path]) -> Listing:
    """Apply the splits from list files such as `train.txt`, unless `listing` already has splits."""
    stems = {name: name.rpartition("/")[2][:-4] for name in files if name.casefold().endswith(".txt")}
    # Pascal VOC has lists for other tasks in other directories.
    stems = {name: stem for name, stem in stems.items() if "imagesets/main/" in name.casefold()} or stems
    split_by_stem = detect_splits(stems.values())
    split_by_file = {name: split_by_stem[stem] for name, stem in stems.items() if stem in split_by_stem}
    if not 0 < len(split_by_file) <= MAX_SPLIT_LISTS or any(image.split for image in listing.images):
        return listing
    if "val" in split_by_file.values():
        split_by_file = {
            name: split for name, split in split_by_file.items() if "trainval" not in split_words(stems[name])
        }
    index = PathIndex((path, path) for path in dict.fromkeys(image.path for image in listing.images))
    labelled_paths = {image.path for image in listing.images if image.label}
    file_by_image: dict[str, str] = {}
    for name in split_by_file:
        for line_number, line in enumerate(read_text(files[name]).splitlines(), 1):
            # A class index may follow the name.
            matches = index.find_matches(line.strip()) or index.find_matches(line.strip().rpartition(" ")[0])
            matches = [path for path in matches if path in labelled_paths] or matches[:1]  # not a mask of the same name
            if len(matches) > 1:
                raise WastebenchError(
                    f"{name}, line {line_number}: it could be {format_truncated_list(matches, 3)}. Use its full path."
                )
            if matches and split_by_file[earlier := file_by_image.setdefault(matches[0], name)] != split_by_file[name]:
                raise WastebenchError(f"{earlier} and {name} both list {matches[0]}. Keep it in one.")
    if unused := [name for name in split_by_file if name not in set(file_by_image.values())]:
        listing.notes.append(f"ignored {format_truncated_list(unused, 3)}, in which none of these images is listed")
    if not file_by_image:
        return listing
    images = [
        image._replace(split=split_by_file.get(file_by_image.get(image.path, ""), "")) for image in listing.images
    ]
    return replace(listing, images=images, split_source=format_truncated_list(dict.fromkeys(file_by_image.values()), 3))


def list_directory(
    source: str, files: Mapping[str, Path], group_by: str | None, skip_unreadable: bool = False
) -> Listing:
    """List every image among `files`, from annotation files, label tables or class directories."""
    images = {name: file for name, file in files.items() if is_image(name)}
    if not images:
        raise WastebenchError(f"{source} contains no images.")
    other_files = {name: file for name, file in files.items() if name not in images}
    annotations = _list_annotations(source, other_files, images, group_by)
    tables, ignored = ([], []) if annotations else find_tables(other_files, images, group_by)
    used_files = annotations.used_files if annotations else {table.name for table in tables}
    unused_files = {name: file for name, file in other_files.items() if name not in used_files}
    notes = check_unused_annotations(source, unused_files, images, skip_unreadable, "".join(ignored[:1]))
    if tables:
        listing = _list_with_tables(source, images, tables, group_by)
    else:
        listing = annotations or list_class_directories(source, images, group_by)
    if ignored and not listing.labels:
        raise WastebenchError(f"{source} has no class directories, and {ignored[0]}.")
    listing.notes += [*notes, *(f"ignored a table: {cause}" for cause in ignored[:2])]
    listed_paths = {image.path for image in listing.images}
    listing.images += [ImageRecord(name, file) for name, file in images.items() if name not in listed_paths]
    return _remove_split_aliases(_apply_split_lists(listing, unused_files))


def list_annotation_file(file: Path, group_by: str | None) -> Listing:
    """List the images that the JSON or YOLO YAML `file` annotates, ignoring other annotations."""
    is_yaml = file.suffix.casefold() in YAML_SUFFIXES
    config = read_yaml_config(file.name, file) if is_yaml else None
    documents = {} if is_yaml else read_json_documents({file.name: file}, is_required=True)
    if not (config or documents):
        raise WastebenchError(f"{file} is not a COCO, FiftyOne or YOLO dataset file. Pass the dataset's directory.")
    root, name = file.parent, file.name
    if config and config.root and (root / config.root).is_dir():
        root = (root / config.root).resolve()
    files = index_files(root)
    if not any(is_image(path) or "/" in path for path in files):  # as in `annotations/` beside `images/`
        files, name = index_files(root.parent), f"{root.name}/{name}"
    images = {name: path for name, path in files.items() if is_image(name)}
    if config:
        other_files = {name: path for name, path in files.items() if not name.casefold().endswith(YAML_SUFFIXES)}
        listing = list_yolo(other_files | {name: file}, images)
    else:
        documents = {name: documents[file.name]}
        listing = list_coco(documents, images, group_by) or list_fiftyone(documents, images)
    if not listing:
        raise WastebenchError(f"{file} has no COCO, FiftyOne or YOLO labels for the images in {root}.")
    return _remove_split_aliases(listing)


def _list_annotations(
    source: str, files: Mapping[str, Path], images: Mapping[str, Path], group_by: str | None
) -> AnnotationListing | None:
    documents = read_json_documents(files, is_required=False)
    by_format = {
        "COCO": list_coco(documents, images, group_by),
        "YOLO": list_yolo(files, images),
        "Pascal VOC": list_voc(files, images),
        "FiftyOne": list_fiftyone(documents, images),
    }
    if not (listings := {name: listing for name, listing in by_format.items() if listing}):
        return None
    # The same objects in several formats are common. Prefer the format that has splits.
    first_format = max(listings, key=lambda name: any(image.split for image in listings[name].images))
    first = listings.pop(first_format)
    for name, other in listings.items():
        if _count_objects(first) != _count_objects(other):
            raise WastebenchError(
                f"{source} is ambiguous: it can be read as {first_format} ({len(first.images):,} labels) or as {name} "
                f"({len(other.images):,} labels), and they differ. Move one kind of annotation out, or pass the COCO "
                "or YAML file to --dataset."
            )
        first.notes.append(f"ignored the {name} files, which list the same objects")
        first.used_files |= other.used_files
    return first


def _count_objects(listing: Listing) -> Counter[tuple[str, str]]:
    return Counter((image.path, image.label) for image in listing.images)


def _remove_split_aliases(listing: Listing) -> Listing:
    """Keep a directory that symbolic links put in several splits in one: train, else test."""
    samples = {get_parent_directory(image.path): image for image in listing.images if image.split and image.label}
    targets = {name: image.source.parent.resolve() for name, image in samples.items() if isinstance(image.source, Path)}
    first_names: dict[Path, str] = {}
    aliases = {}
    for name in sorted(targets, key=lambda name: (samples[name].split != "train", samples[name].split != "test")):
        first = samples[first_names.setdefault(targets[name], name)]
        if first.split != samples[name].split and first.source != samples[name].source:
            aliases[name] = f"{name} is {first_names[targets[name]]}"
    if aliases:
        listing.images = [image for image in listing.images if get_parent_directory(image.path) not in aliases]
        listing.notes.append(f"read linked directories once: {format_truncated_list(aliases.values(), 3)}")
    return listing


def _list_with_tables(
    source: str, images: Mapping[str, Path], tables: Sequence[LabelTable], group_by: str | None
) -> Listing:
    try:
        directory_listing = list_class_directories(source, images, group_by)
    except WastebenchError:
        if not any("label" in table.columns.roles for table in tables):
            raise
        return merge_tables(tables)
    if len(directory_listing.labels) < 2 or any(image.box for table in tables for image in table.images):
        return merge_tables(tables)
    return _reconcile_labels(source, _clear_batch_labels(directory_listing, tables), tables)


def _clear_batch_labels(listing: Listing, tables: Sequence[LabelTable]) -> Listing:
    """A directory of reviewed predictions, such as `june/` beside the model's class directories, is not a class."""
    reviewed = [image for table in tables if table.model_classes for image in table.images]
    class_names = {normalize_name(image.label) for image in reviewed}.union(*(table.model_classes for table in tables))
    reviewed_ids = {image.id for image in reviewed}
    directory_labels = {image.label for image in listing.images if image.id in reviewed_ids}
    batches = {label for label in directory_labels if normalize_name(label) not in class_names}
    return replace(
        listing, images=[image._replace(label="") if image.label in batches else image for image in listing.images]
    )


def _reconcile_labels(source: str, directory_listing: Listing, tables: Sequence[LabelTable]) -> Listing:
    """Combine class directories with `tables`. If their labels agree, the tables add splits and groups."""
    table_listing = merge_tables(tables, strict=False)
    rows = {image.id: image for image in table_listing.images}
    matched = [(image, rows[image.id]) for image in directory_listing.images if image.id in rows]
    pairs = {
        (normalize_name(image.label), normalize_name(row.label)): image.id
        for image, row in matched
        if image.label and row.label
    }
    directory_labels, table_labels = {label for label, _ in pairs}, {label for _, label in pairs}
    is_renaming = directory_labels.isdisjoint(table_labels) and len(directory_labels) == len(table_labels) == len(pairs)
    names = format_truncated_list([table.name for table in tables], 3)

    def make_conflict_error(field: str, ids: list[str]) -> WastebenchError:
        return WastebenchError(
            f"{source} is ambiguous: its directories and {names} give different {field}, as for "
            f"{format_truncated_list(ids, 3)}. Pass the table to --dataset, or move it out to use the directories."
        )

    if mismatched_ids := [] if is_renaming else [name for (label, other), name in pairs.items() if label != other]:
        if directory_labels.isdisjoint(table_labels) and any(table.is_conventional for table in tables):
            return merge_tables(tables)
        if 2 * len(rows) < len(directory_listing.images) and not any(row.split for row in rows.values()):
            directory_listing.notes.append(f"ignored {names}, with other labels for a few of the images")
            return directory_listing
        raise make_conflict_error("labels", mismatched_ids)
    # A table may reassign only images that are in the train split or in none.
    if conflicting_ids := [
        image.id for image, row in matched if row.split and image.split not in ("", "train", row.split)
    ]:
        raise make_conflict_error("splits", conflicting_ids)
    if is_renaming and table_labels and not all(map(str.isdecimal, table_labels)):
        return merge_tables(tables)
    images = [
        image._replace(label=image.label or row.label, split=row.split or image.split, group=row.group or image.group)
        if (row := rows.get(image.id))
        else image
        for image in directory_listing.images
    ]
    return replace(
        table_listing,
        images=images,
        layout=f"{directory_listing.layout}, and {names}",
        split_source=(table_listing if any(row.split for row in rows.values()) else directory_listing).split_source,
        group_source=table_listing.group_source or directory_listing.group_source,
    )
