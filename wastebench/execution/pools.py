"""Loads `--extra-train` and `--unlabeled`, and links their images to the dataset that they extend."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from pathlib import Path

from filelock import FileLock

from ..datasets.class_mapping import MAX_LISTED_CLASSES
from ..datasets.dataset import Dataset
from ..datasets.fetching import ensure_fetched
from ..datasets.image_index import write_image_index
from ..datasets.manifest import Manifest
from ..datasets.options import DatasetOptions
from ..datasets.pool import EXTRA, UNLABELED, ImagePool, find_leaking_ids
from ..datasets.relabelling import ClassPairs, resolve_mapping
from ..ingest.listing import format_count, print_summary
from ..ingest.resolver import DatasetName, resolve_as_test_set, resolve_dataset
from ..runs.pools import POOL_FILE, PoolRecord, read_pool
from ..selection.dataset_lookup import lookup_class_names, lookup_dataset
from ..utils import locks
from ..utils.class_names import match_class_name
from ..utils.console import print_notice
from ..utils.errors import WastebenchError, format_truncated_list
from ..utils.files import hash_json, write_text
from ..utils.paths import make_data_directory

MAX_EXTRA_DATASETS = 20
LINKS_VERSION = 1  # bump it when the same images would get different links


class PoolSources:
    """The images that extend each dataset of one command."""

    def __init__(
        self, options: DatasetOptions, unlabeled: str | Path | None = None, extra_train: Sequence[DatasetName] = ()
    ) -> None:
        if len(extra_train) > MAX_EXTRA_DATASETS:
            raise WastebenchError(
                f"--extra-train is given {len(extra_train):,} times; the limit is {MAX_EXTRA_DATASETS}."
            )
        self._options, self._unlabeled = options, None
        extra_options = DatasetOptions(skip_unreadable=options.skip_unreadable)
        extras = (lookup_dataset(name, extra_options, resolve_as_test_set) for name in extra_train)
        self._extras = [extra for _, extra in sorted({(extra.name, extra.version): extra for extra in extras}.items())]
        if unlabeled is not None:
            from ..ingest.unlabeled import load_unlabeled_images

            self._unlabeled = load_unlabeled_images(unlabeled)

    def get_dataset_options(self, name: DatasetName) -> DatasetOptions:
        """Returns the options of dataset `name`, without the `--map` pairs that apply only to extra datasets."""
        mapping = self._options.mapping
        extra_classes = [label for extra in self._extras for label in extra.manifest.class_names]
        if not (mapping and extra_classes):
            return self._options
        class_names = lookup_class_names(name, self._options)
        _, notes = resolve_mapping(Counter([*class_names, *extra_classes]), mapping)  # rejects a misspelt class
        if len(_select_pairs(mapping, [*class_names, *extra_classes])) < len(mapping):
            print_notice(notes[-1])
        return replace(self._options, mapping=_select_pairs(mapping, class_names))

    def link_pools(self, dataset: Dataset) -> tuple[ImagePool, ...]:
        """Returns the pools of `dataset`, whose images must be fetched. It prints a summary of each."""
        sources = [(EXTRA, *_relabel(extra, dataset, self._options.mapping)) for extra in self._extras]
        if self._unlabeled:
            sources.append((UNLABELED, *self._unlabeled))
        pools = []
        for kind, source, notes in sources:
            ensure_fetched(source)
            pools.append(_load_pool(kind, source, dataset))
            print_summary(source.name, [*notes, *_describe_selection(pools[-1], dataset)])
        return tuple(pools)


def load_with_pools(
    name: DatasetName,
    options: DatasetOptions,
    unlabeled: str | Path | None = None,
    extra_train: Sequence[DatasetName] = (),
    resolve: Callable[[DatasetName, DatasetOptions], Dataset] = resolve_dataset,
) -> tuple[Dataset, tuple[ImagePool, ...]]:
    """Returns the fetched dataset `name`, and pools that apply to any manifest of its rows."""
    sources = PoolSources(options, unlabeled, extra_train)
    dataset = lookup_dataset(name, sources.get_dataset_options(name), resolve)
    ensure_fetched(dataset)
    return dataset, sources.link_pools(dataset)


def _select_pairs(mapping: ClassPairs, class_names: Collection[str]) -> ClassPairs:
    names = set(class_names)
    return tuple(pair for pair in mapping if match_class_name(pair[0], names))


def _relabel(extra: Dataset, dataset: Dataset, mapping: ClassPairs) -> tuple[Dataset, list[str]]:
    """Returns the images of `extra` in the classes of `dataset`, and notes for the summary."""
    counts, class_names = Counter(row.label for row in extra.manifest.rows), dataset.manifest.class_names
    mapped_names, notes = resolve_mapping(counts, _select_pairs(mapping, counts))
    labels = {name: match_class_name(mapped, class_names) for name, mapped in mapped_names.items() if mapped}
    unmatched = format_truncated_list(
        [f"{mapped_names[name]} ({counts[name]:,})" for name, label in labels.items() if not label], MAX_LISTED_CLASSES
    )
    rows = tuple(row._replace(label=label) for row in extra.manifest.rows if (label := labels.get(row.label)))
    if not rows:
        raise WastebenchError(
            f"--extra-train {extra.name} has none of the classes of {dataset.name} "
            f"({format_truncated_list(class_names, MAX_LISTED_CLASSES)}). Pass --map FROM=TO for {unmatched or 'some'}."
        )
    if unmatched:
        notes.append(f"dropped the classes that {dataset.name} lacks (--map FROM=TO keeps one): {unmatched}")
    sizes = [f"{name} {count:,}" for name, count in sorted(Counter(row.label for row in rows).items())]
    heading = f"{format_count(len(rows), 'extra training image')}: {format_truncated_list(sizes, MAX_LISTED_CLASSES)}"
    return extra.derive(extra.name, Manifest(rows)), [heading, *notes]


def _load_pool(kind: str, source: Dataset, dataset: Dataset) -> ImagePool:
    """Returns the pool from the cache, in which a custom dataset's store path stands for its files' signature."""
    key = hash_json(kind, LINKS_VERSION, [(item.manifest.digest, str(item.store.file)) for item in (source, dataset)])
    directory = make_data_directory("datasets", "own") / key[:24]
    locks.lease_path(directory)
    directory.mkdir(exist_ok=True)
    with FileLock(directory / "lock"):
        if not (directory / POOL_FILE).exists():
            _index_pool(kind, source, dataset, directory)
    record = read_pool(directory)
    return ImagePool(kind, source, record.duplicates, record.links, directory)


def _index_pool(kind: str, source: Dataset, dataset: Dataset, directory: Path) -> None:
    from ..auditing.pool_links import find_pool_links  # imports OpenCV
    from ..auditing.training_overlap import IndexedImages

    images, spec = IndexedImages.from_dataset(source), source.spec or source.parent_spec
    group_by = dataset.origin.reading.group_by if dataset.origin else None
    duplicates, links = find_pool_links(images, IndexedImages.from_dataset(dataset), group_by)
    record = PoolRecord(
        kind=kind,
        label=f"{source.name}@{source.version}",
        is_custom=images.is_custom,
        description=spec.description if spec else "",
        terms=spec.terms if spec else "",
        rows=list(images.rows),
        duplicates=duplicates,
        links=links,
    )
    write_image_index(directory, images.fields, images.previews)
    write_text(directory / POOL_FILE, record.model_dump_json())


def _describe_selection(pool: ImagePool, dataset: Dataset) -> list[str]:
    manifest = dataset.manifest
    folds = [manifest.get_fold(index) for index in range(manifest.fold_count)] or [manifest]
    leaking_ids = [find_leaking_ids(pool.links, fold) for fold in folds]

    def format_range(counts: Sequence[int]) -> str:
        return " to ".join(f"{count:,}" for count in sorted({min(counts), max(counts)}))

    notes = []
    for id_sets, reason in (
        ([ids & pool.duplicates.keys() for ids in leaking_ids], "duplicate a validation or test image"),
        ([ids - pool.duplicates.keys() for ids in leaking_ids], "share a group with a validation or test image"),
        ([pool.duplicates.keys() - ids for ids in leaking_ids], "duplicate a training image"),
    ):
        if examples := next(filter(None, id_sets), None):
            count = format_range([len(ids) for ids in id_sets])
            notes.append(f"left out {count} that {reason}: {format_truncated_list(sorted(examples), 2)}")
    used_count = format_range([len(pool.select_rows(fold)) for fold in folds])
    return [*notes, f"{used_count} are used for training on {dataset.name}{', by fold' if len(folds) > 1 else ''}"]
