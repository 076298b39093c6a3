"""Builds a dataset's audit report: unreadable images, duplicates, split leakage and class balance."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import zip_longest
from pathlib import Path

from ..auditing.dependence import Dependence, count_reasons, find_dependent_images, is_leaking
from ..auditing.duplicates import ScanResult, create_disjoint_set, list_subsets, scan_images
from ..auditing.label_errors import LabelError
from ..datasets.dataset import Dataset
from ..datasets.fetching import ensure_fetched
from ..datasets.image_record import BoundingBox, ImageRecord, list_source_images
from ..datasets.options import DatasetOptions
from ..images.decoding import decode_image
from ..ingest.custom_dataset import load_cached_dataset
from ..ingest.grouping import Groups, check_group_by, find_groups
from ..ingest.input_source import InputSource
from ..ingest.listing import Listing, describe_listing, print_summary
from ..ingest.resolver import DatasetName, is_custom_dataset, require_existing_source, resolve_dataset
from ..utils.drawing import TILE_SIZE, draw_contact_sheet
from ..utils.files import hash_json
from ..utils.outputs import write_output
from ..utils.paths import make_data_directory

MAX_PAIRS_SHOWN = 48


@dataclass(frozen=True)
class SplitDependence:
    """The images of one given held-out split that depend on training images."""

    image_count: int
    fraction: float
    is_leaking: bool  # false if independent images can give this fraction by chance
    reason_counts: dict[str, int]
    dependent_images: dict[str, Dependence]


@dataclass(frozen=True)
class Audit:
    """Paths are relative to the audited dataset. If its images are boxes, the groups list their source images."""

    images: int
    unreadable: list[str]
    causes: dict[str, str]  # why each of those is unreadable
    cut_short: list[str]  # truncated JPEGs, which are still decoded
    duplicate_groups: list[list[str]]  # exact and near
    exact_groups: list[list[str]]
    conflicting_labels: list[list[str]]
    leaks: list[list[str]]  # duplicates, given groups and dependent images that span splits
    scenes: list[list[str]]  # inferred groups that contain more than duplicates
    crossing_scenes: list[list[str]]  # the `leaks` that contain more than duplicates and given groups
    class_balance: dict[str, dict[str, int]]  # by split
    picture: Path | None
    suspect_labels: list[LabelError] | None = None  # if labels were checked
    labels_picture: Path | None = None
    dependence: dict[str, SplitDependence] = field(default_factory=dict)  # by given held-out split


def audit_images(
    name: DatasetName, output_file: Path | None, group_by: str | None, with_dataset: bool, overwrite: bool
) -> tuple[Audit, Dataset | None]:
    """Audit the dataset `name`. With `with_dataset`, also return its labelled images as one test set, from the same
    scan.
    """
    if is_custom_dataset(name):
        with InputSource(require_existing_source(str(name)), group_by, skip_unreadable=True) as source:
            check_group_by(source.listing, group_by)
            print_summary(source.name, describe_listing(source.listing))
            scan = scan_images(list_source_images(source.listing.images))
            report, notes = _build_report(source.listing, scan, output_file, group_by, overwrite)
            print_summary(source.name, notes)
            options = DatasetOptions(skip_unreadable=True, group_by=group_by)
            return report, load_cached_dataset(source, options, as_test_set=True, scan=scan) if with_dataset else None
    dataset = resolve_dataset(name, DatasetOptions(group_by=group_by))
    ensure_fetched(dataset)
    dataset.store.open()
    images = [
        # Only source images are audited, so a placeholder box is enough.
        ImageRecord(
            row.id,
            partial(dataset.store.read, row.sha256),
            *row[2:5],
            BoundingBox(0, 0, 1, 1) if row.path != row.id else None,
        )
        for row in dataset.manifest.rows
    ]
    listing = Listing(images, "a manifest", group_source="the manifest")
    report, _ = _build_report(listing, scan_images(list_source_images(images)), output_file, None, overwrite)
    return report, dataset.to_test_set() if with_dataset else None


def _build_report(
    listing: Listing, scan: ScanResult, output_file: Path | None, group_by: str | None, overwrite: bool
) -> tuple[Audit, list[str]]:
    source_images = {image.id: image for image in list_source_images(listing.images)}
    labels: dict[str, set[str]] = {}
    for image in listing.images:
        labels.setdefault(image.path, set()).update(filter(None, [image.label]))
    groups = find_groups([source_images[name] for name in scan.hashes], scan, listing, group_by)
    duplicates = [names for names in groups.duplicates if len(names) > 1]
    conflicts = [names for names in duplicates if len({frozenset(labels[name]) for name in names if labels[name]}) > 1]
    default_split = "train" if any(image.split for image in source_images.values()) else ""
    splits = {name: image.split or default_split for name, image in source_images.items() if image.label}
    dependence = _measure_dependence(groups, splits)
    links = [
        (name, link.source_id)
        for split_dependence in dependence.values()
        if split_dependence.is_leaking
        for name, link in split_dependence.dependent_images.items()
    ]
    linked_groups = list_subsets(create_disjoint_set(scan.hashes, [*groups.explicit, *links]))
    leaks = [names for names in linked_groups if len({splits[name] for name in names if name in splits}) > 1]
    explicit_sizes = {names[0]: len(names) for names in groups.explicit}
    inferred_groups = [names for names in groups.inferred if len(names) > explicit_sizes[names[0]]]
    # Interleave the kinds of finding, starting with those that most need review.
    findings = (conflicts, scan.near_pairs, [_select_one_per_split(names, splits) for names in leaks], duplicates)
    suspects = dict.fromkeys((names[0], names[-1]) for row in zip_longest(*findings) for names in row if names)
    if suspects:
        output_file = output_file or make_data_directory("pictures") / f"audit-{hash_json(scan.hashes)[:24]}.jpg"
        with write_output(output_file, overwrite=overwrite) as temporary_path:
            shown = [source_images[name] for pair in list(suspects)[:MAX_PAIRS_SHOWN] for name in pair]
            _draw_pairs(shown, len(suspects), temporary_path)
    report = Audit(
        images=len(listing.images),
        unreadable=list(scan.unreadable),
        causes=scan.unreadable,
        cut_short=[name for name, metadata in scan.metadata.items() if metadata.is_truncated],
        duplicate_groups=duplicates,
        exact_groups=scan.get_exact_groups(),
        conflicting_labels=conflicts,
        leaks=leaks,
        scenes=inferred_groups,
        crossing_scenes=[names for names in leaks if len(names) > explicit_sizes[names[0]]],
        class_balance=_count_classes_by_split(listing.images),
        picture=output_file if suspects else None,
        dependence=dependence,
    )
    return report, groups.notes


def _measure_dependence(groups: Groups, splits: dict[str, str]) -> dict[str, SplitDependence]:
    links = {"duplicates": groups.duplicates, "given groups": groups.explicit, **groups.dependence_links}
    dependent = find_dependent_images(links, splits)
    dependence = {}
    for split, count in sorted(Counter(splits.values()).items()):
        if split not in ("", "train"):
            images = {name: link for name, link in dependent.items() if splits[name] == split}
            dependence[split] = SplitDependence(
                count, len(images) / count, is_leaking(images, count), count_reasons(images), images
            )
    return dependence


def _select_one_per_split(names: Sequence[str], splits: dict[str, str]) -> list[str]:
    """Return one of `names` from each split."""
    return sorted({splits[name]: name for name in names if name in splits}.values())


def _count_classes_by_split(images: Sequence[ImageRecord]) -> dict[str, dict[str, int]]:
    balance: dict[str, dict[str, int]] = {}
    for (split, label), count in sorted(Counter((image.split, image.label) for image in images).items()):
        balance.setdefault(split or "all", {})[label or "(no class)"] = count
    return balance


def _draw_pairs(images: list[ImageRecord], pair_count: int, file: Path) -> None:
    tiles = [
        (decode_image(image.read(), (TILE_SIZE, TILE_SIZE)), f"{image.id}\n{image.split} {image.label}")
        for image in images
    ]
    draw_contact_sheet(f"{len(images) // 2} of {pair_count:,} suspect pairs, side by side", tiles, 8, file)
