"""Builds a manifest from a listing: scans the images, removes duplicates and leakage, and assigns splits."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from ..auditing.dependence import count_reasons, find_dependent_images, is_leaking
from ..auditing.duplicates import ScanResult, scan_images
from ..datasets.image_index import SourceFields
from ..datasets.image_record import ImageRecord, list_source_images
from ..datasets.manifest import Manifest, Row, is_fold
from ..datasets.options import DatasetOptions, SplitMode
from ..datasets.splits import SPLIT_PRECEDENCE, assign_folds, check_classes_are_trained
from ..utils.errors import WastebenchError, format_truncated_list
from .box_frames import fit_boxes
from .grouping import Groups, check_group_by, find_groups
from .holdout_split import assign_splits
from .label_rules import TRAINING_SPLITS, apply_mapping, check_single_labels, drop_small_classes
from .listing import Listing, describe_listing, format_count

TEST_FRACTION = 0.2
VAL_FRACTION = 0.15  # of the images that are not test images
MAX_CLASSES = 1000
MAX_UNREADABLE_SHOWN = 10


@dataclass
class ManifestBuilder:
    """Until `_assign_group_ids`, a row's `group` is the id of its source image."""

    source: str
    listing: Listing
    options: DatasetOptions
    scan: ScanResult | None = None  # reused from an audit, if there was one
    notes: list[str] = field(default_factory=list)
    previews: dict[str, bytes] = field(default_factory=dict)  # by content hash
    source_fields: dict[str, SourceFields] = field(default_factory=dict)  # by row id
    dependent_ids: list[str] = field(default_factory=list)  # the affected rows of the given splits that leak

    def build_test_set(self) -> Manifest:
        """Return a manifest with every labelled image in the test split."""
        rows, groups, _ = self._build_rows(self._select_labelled_images(min_class_count=1), "test")
        return Manifest.from_rows(self._assign_group_ids(rows, groups))

    def build_splits(self, split_mode: SplitMode = "complete") -> Manifest:
        """Return a manifest that keeps the given splits as `split_mode` says, or assigns folds."""
        images, assign_missing = self._select_labelled_images(min_class_count=2), split_mode == "complete"
        if split_mode == "given-test":
            images = [
                image._replace(split="train") if image.split == "val" or is_fold(image.split) else image
                for image in images
            ]
        check_single_labels(self.source, self.listing, self.options.mapping)
        given_splits, folds = {image.split for image in images}, self.options.folds
        needs_new_folds = folds is not None and folds != sum(map(is_fold, given_splits))
        fractions = {} if needs_new_folds else self._get_split_fractions(given_splits, assign_missing)
        if needs_new_folds or fractions:
            # Check before any image is read, to fail early.
            sizes = Counter(image.label for image in images if needs_new_folds or image.split in TRAINING_SPLITS)
            min_count = 3 if needs_new_folds else 1 + len(fractions)
            images = drop_small_classes(self.source, self.listing, images, sizes, min_count, "image", self.notes)
        rows, groups, scan = self._build_rows(images, "" if needs_new_folds else None)
        rows = self._remove_exact_duplicates(self._remove_leaks(rows, groups))
        self._report_label_conflicts(rows, groups)
        duplicate_index = _index_duplicates(groups)
        if needs_new_folds:
            rows = self._assign_group_ids(self._remove_near_duplicates(rows, duplicate_index), groups)
            replaced = ", replacing the given split" if any(given_splits) else ""
            manifest = assign_folds(rows, folds or 0)
            sizes_text = " to ".join(f"{pick(manifest.sizes.values()) / len(rows):.0%}" for pick in (min, max))
            self.notes.append(f"{folds} folds assigned by group{replaced}; each has {sizes_text} of the images")
            return manifest
        if any(split in TRAINING_SPLITS for split in given_splits):
            # A given val set may consist of duplicates of test images.
            if assign_missing and all(row.split != "val" for row in rows):
                fractions["val"] = VAL_FRACTION
            explicit_index = _index_groups(groups.explicit)
            class_groups = {(row.label, explicit_index[row.group]) for row in rows if row.split in TRAINING_SPLITS}
            sizes = Counter(label for label, _ in class_groups)
            rows = drop_small_classes(self.source, self.listing, rows, sizes, 1 + len(fractions), "group", self.notes)
            rows = self._assign_missing_splits(rows, groups, scan, fractions)
        rows = self._remove_near_duplicates(rows, duplicate_index)
        self._report_fractions(rows, fractions)
        self._report_dependence(rows, groups, sorted(given_splits.difference(TRAINING_SPLITS, fractions)))
        manifest = Manifest.from_rows(self._assign_group_ids(rows, groups))
        self._check_coverage(manifest, fractions)
        return manifest

    def _select_labelled_images(self, min_class_count: int) -> list[ImageRecord]:
        self.listing = apply_mapping(self.listing, self.options.mapping)
        self.notes += describe_listing(self.listing)
        check_group_by(self.listing, self.options.group_by)
        count = len(self.listing.labels)
        if not min_class_count <= count <= MAX_CLASSES:
            raise WastebenchError(
                f"{self.source} has {format_count(count, 'class')} when read as {self.listing.layout}; "
                f"{min_class_count} to {MAX_CLASSES:,} are needed. Use class directories, optionally inside "
                "train/val/test directories, a CSV file of path and label, or COCO or YOLO annotations."
            )
        return [image for image in self.listing.images if image.label]

    def _get_split_fractions(self, given_splits: set[str], assign_missing: bool) -> dict[str, float]:
        """Return the fraction of each split that is not among `given_splits` and must be assigned."""
        test_fraction = self.options.test_share
        if test_fraction is not None and ("test" in given_splits or any(map(is_fold, given_splits))):
            raise WastebenchError(f"{self.source} already has a test set, so --test-share does not apply.")
        if given_splits.isdisjoint(TRAINING_SPLITS):
            if not any(map(is_fold, given_splits)):
                self.notes.append(
                    "every image is held out, so predictions can be scored but nothing can be trained. To split these "
                    "images, pass the directory that contains the classes, or --folds"
                )
            return {}
        fractions = {}
        if test_fraction or (assign_missing and given_splits.issubset(TRAINING_SPLITS)):
            fractions["test"] = test_fraction or TEST_FRACTION
        if assign_missing and "val" not in given_splits:
            fractions["val"] = VAL_FRACTION
        return fractions

    def _build_rows(self, images: Sequence[ImageRecord], split: str | None) -> tuple[list[Row], Groups, ScanResult]:
        """Scan and group `images`, and return a row for each readable one. `split`, unless None, overrides theirs."""
        source_images = list_source_images(images)
        scan = self.scan.select({image.id for image in source_images}) if self.scan else scan_images(source_images)
        self.previews = {digest: scan.metadata[name].preview for name, digest in scan.hashes.items()}
        self._report_corrupt_images(scan)
        rows, tiny_box_ids = [], []
        for image in fit_boxes(images, scan.metadata, self.notes, self.options.skip_unreadable):
            if metadata := scan.metadata.get(image.path):
                if (box := image.box.crop(metadata.size) if image.box else "") is None:
                    tiny_box_ids.append(image.id)
                else:
                    row_split = image.split if split is None else split
                    rows.append(Row(image.id, scan.hashes[image.path], image.label, row_split, image.path, box))
                    self.source_fields[image.id] = SourceFields(
                        image.group, image.split, image.original_name, metadata.capture_time, metadata.camera
                    )
        if tiny_box_ids:
            examples = format_truncated_list(tiny_box_ids, 3)
            self.notes.append(f"left out {format_count(len(tiny_box_ids), 'box')} too small to crop: {examples}")
        if not rows:
            raise WastebenchError(f"{self.source} has no image that can be read.")
        readable = [image for image in source_images if image.id in scan.hashes]
        groups = find_groups(readable, scan, self.listing, self.options.group_by)
        self.notes += groups.notes
        return rows, groups, scan

    def _report_corrupt_images(self, scan: ScanResult) -> None:
        if count := len(scan.unreadable):
            lines = [f"{name}: {cause}" for name, cause in list(scan.unreadable.items())[:MAX_UNREADABLE_SHOWN]]
            if count > len(lines):
                lines.append(f"and {count - len(lines):,} more; `wastebench datasets audit --json` lists all")
            details = "".join(f"\n    {line}" for line in lines)
            if not self.options.skip_unreadable:
                raise WastebenchError(
                    f"{self.source} has unreadable images. Repair them or pass --skip-unreadable:{details}"
                )
            self.notes.append(f"warning: left out {format_count(count, 'unreadable image')}:{details}")
        if truncated_ids := [name for name, metadata in scan.metadata.items() if metadata.is_truncated]:
            examples = format_truncated_list(truncated_ids, 3)
            self.notes.append(f"warning: read {format_count(len(truncated_ids), 'truncated JPEG')}: {examples}")

    def _remove_leaks(self, rows: list[Row], groups: Groups) -> list[Row]:
        """Keep each explicit group only in its split of highest precedence."""
        explicit_index = _index_groups(groups.explicit)
        split_by_group: dict[int, str] = {}
        for row in rows:
            group = explicit_index[row.group]
            split_by_group[group] = min(split_by_group.get(group, row.split), row.split, key=_get_precedence)
        leaks = [
            row for row in rows if (row.split or "train") != (split_by_group[explicit_index[row.group]] or "train")
        ]
        for split, count in Counter(row.split or "train" for row in leaks).items():
            self.notes.append(
                f"removed {format_count(count, f'{split} image')}: duplicates of held-out images, or in their groups"
            )
        removed = set(leaks)
        return [row for row in rows if row not in removed]

    def _remove_exact_duplicates(self, rows: list[Row]) -> list[Row]:
        unique_rows = list({(row.image_key, row.label): row for row in reversed(rows)}.values())[::-1]
        if count := len(rows) - len(unique_rows):
            self.notes.append(f"left out {format_count(count, 'exact duplicate')}, so that each image counts once")
        return unique_rows

    def _remove_near_duplicates(self, rows: list[Row], duplicate_index: Mapping[str, int]) -> list[Row]:
        """Drop near duplicates from held-out splits. In train they may be deliberate augmentations."""
        representatives: dict[tuple[int, str], str] = {}
        for row in sorted(rows, key=lambda row: row.sha256):
            representatives.setdefault((duplicate_index[row.group], row.label), row.sha256)
        unique_rows = [
            row
            for row in rows
            if row.split == "train" or representatives[duplicate_index[row.group], row.label] == row.sha256
        ]
        if count := len(rows) - len(unique_rows):
            self.notes.append(
                f"left out {format_count(count, 'held-out near duplicate')}, so that each image is scored once"
            )
        return unique_rows

    def _report_label_conflicts(self, rows: list[Row], groups: Groups) -> None:
        labels: dict[str, set[str]] = {}
        for row in rows:
            labels.setdefault(row.group, set()).add(row.label)
        duplicate_groups = ([name for name in names if name in labels] for names in groups.duplicates if len(names) > 1)
        if conflicts := [names for names in duplicate_groups if len({frozenset(labels[name]) for name in names}) > 1]:
            examples = format_truncated_list((" = ".join(names[:3]) for names in conflicts), 3)
            self.notes.append(f"warning: duplicates have different labels: {examples}")

    def _report_fractions(self, rows: list[Row], fractions: Mapping[str, float]) -> None:
        """Note each assigned split's actual fraction of the images that it was drawn from."""
        sizes = Counter(row.split for row in rows)
        pool_size = sum(sizes[split] for split in ("train", *fractions))
        pool = "training images" if pool_size < len(rows) else "images"
        descriptions = []
        for split, target in fractions.items():
            descriptions.append(f"{split} ({sizes[split] / pool_size:.0%} of the {pool}; target {target:.0%})")
            pool, pool_size = "rest", pool_size - sizes[split]
        if descriptions:
            self.notes.append(f"assigned {' and '.join(descriptions)} by group and class")

    def _report_dependence(self, rows: list[Row], groups: Groups, given_splits: Iterable[str]) -> None:
        """Warn about each of `given_splits` that leaks, and record its dependent rows."""
        dependent = find_dependent_images(groups.dependence_links, {row.group: row.split for row in rows})
        for split in given_splits:
            split_rows = [row for row in rows if row.split == split]
            affected = {row.id: dependent[row.group] for row in split_rows if row.group in dependent}
            if is_leaking(affected, len(split_rows)):
                self.dependent_ids += affected
                example_id, link = next(iter(affected.items()))
                reasons = ", ".join(f"{count:,} by {reason}" for reason, count in count_reasons(affected).items())
                self.notes.append(
                    f"warning: {len(affected):,} of the {len(split_rows):,} given {split} images "
                    f"({len(affected) / len(split_rows):.0%}) depend on training images, so scores may be "
                    "optimistically biased. --folds 5 keeps each group in one fold.\n"
                    f"    {reasons}, such as {example_id} on {link.source_id}"
                )

    def _assign_group_ids(self, rows: list[Row], groups: Groups) -> list[Row]:
        """Set each row's `group`: one per inferred group and split, named by content hash, not by file name."""
        group_index = _index_groups(groups.inferred)
        names: dict[tuple[int, str], str] = {}
        for row in sorted(rows, key=lambda row: row.sha256):
            names.setdefault((group_index[row.group], row.split), row.sha256[:16])
        return [row._replace(group=names[group_index[row.group], row.split]) for row in rows]

    def _assign_missing_splits(
        self, rows: list[Row], groups: Groups, scan: ScanResult, fractions: dict[str, float]
    ) -> list[Row]:
        group_index, duplicate_index = _index_groups(groups.inferred), _index_duplicates(groups)
        # Hash a group by its name, if it has one, so that adding frames does not change its split.
        hash_keys = [
            min((f"{groups.names[name]} " for name in names if name in groups.names), default="")
            or min(scan.hashes[name] for name in names)
            for names in groups.inferred
        ]
        assignable_rows = [row for row in rows if row.split in TRAINING_SPLITS]
        class_counts: dict[str, Counter[str]] = {}
        representatives: dict[tuple[int, str], str] = {}
        for row in assignable_rows:
            if representatives.setdefault((duplicate_index[row.group], row.label), row.group) == row.group:
                class_counts.setdefault(hash_keys[group_index[row.group]], Counter())[row.label] += 1
        splits = assign_splits(class_counts, fractions)
        return [
            row._replace(split=splits[hash_keys[group_index[row.group]]]) if row.split in TRAINING_SPLITS else row
            for row in rows
        ]

    def _check_coverage(self, manifest: Manifest, assigned_splits: Iterable[str]) -> None:
        if manifest.fold_count:
            check_classes_are_trained(manifest)
        for split in assigned_splits:
            if split not in manifest.splits:
                raise WastebenchError(
                    f"{self.source} has too few independent groups to fill a {split} set: a class needs three. "
                    "Add images, or pass --group-by none to split within groups, which inflates scores."
                )
            if missing_classes := set(manifest.class_names) - {row.label for row in manifest.splits[split]}:
                names = format_truncated_list(sorted(missing_classes))
                self.notes.append(f"warning: {split} has no image of {names}: too few independent groups")


def _index_groups(groups: list[list[str]]) -> dict[str, int]:
    return {name: index for index, names in enumerate(groups) for name in names}


def _index_duplicates(groups: Groups) -> dict[str, int]:
    """Map each source image to its duplicate group. Video frames stay distinct even if they are near duplicates."""
    return _index_groups([*groups.duplicates, *([name] for name in groups.frames)])


def _get_precedence(split: str) -> tuple[int, str]:
    return SPLIT_PRECEDENCE.index(split) if split in SPLIT_PRECEDENCE else 0, split
