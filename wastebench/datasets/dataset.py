"""A manifest together with the store of its images."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from ..images.decoding import encode_png
from ..images.sequences import Images, LabelledImages, read_pixels
from ..plugin_api.specs import DatasetSpec
from ..utils.errors import WastebenchError, format_suggestion
from ..utils.files import hash_bytes
from ..utils.hardware import map_in_threads
from ..utils.paths import get_data_directory
from .manifest import Manifest, Row
from .options import DatasetOrigin
from .reference import DatasetReference
from .store import ImageStore


@dataclass(frozen=True)
class Dataset:
    name: str
    version: str
    manifest: Manifest
    store: ImageStore
    spec: DatasetSpec | None = None  # set if it is registered, and so can be fetched and submitted
    origin: DatasetOrigin | None = None  # set for a custom dataset
    parent_spec: DatasetSpec | None = None  # the registered dataset that it is derived from
    warnings: tuple[str, ...] = ()  # data-quality warnings, which every run on it stores
    dependent_ids: frozenset[str] = frozenset()  # held-out images that depend on training images, if a split leaks

    @classmethod
    def from_spec(cls, spec: DatasetSpec) -> Self:
        manifest = Manifest.read(spec.manifest)
        store = ImageStore(get_data_directory() / "datasets" / f"{spec.name}-{manifest.digest[:12]}.arrow")
        return cls(spec.name, f"v{spec.version}", manifest, store, spec)

    def get_split(self, name: str) -> tuple[Row, ...]:
        splits = self.manifest.splits
        if name not in splits and name in self.manifest.sizes:
            return tuple(row for row in self.manifest.rows if row.split == name)
        if name not in splits:
            raise WastebenchError(
                f"{self.name} has no split {name!r}.{format_suggestion(name, splits)} It has {', '.join(splits)}."
            )
        return splits[name]

    def get_shuffled_rows(self, split: str) -> list[Row]:
        """Returns the rows of `split` as models receive them: by content hash, so independent of id and class."""
        return sorted(self.get_split(split), key=lambda row: row.image_key)

    def get_images(self, rows: Sequence[Row]) -> Images:
        return Images(self.store.read, [row.image_key for row in rows])

    def get_labelled_images(self, rows: Sequence[Row]) -> LabelledImages:
        return LabelledImages(self.store.read, [row.image_key for row in rows], self.manifest.get_labels(rows))

    def sample(self, count: int) -> Dataset:
        """Returns a stratified sample of about `count` images, with every class in every split."""
        fraction = count / len(self.manifest.rows)
        strata: dict[tuple[str, str], list[Row]] = {}
        for row in sorted(self.manifest.rows, key=lambda row: hash_bytes(row.id.encode())):
            strata.setdefault((row.split, row.label), []).append(row)
        manifest = Manifest.from_rows(
            row for rows in strata.values() for row in rows[: max(2, round(fraction * len(rows)))]
        )
        return self.derive(DatasetReference(self.name, sample_size=count).name, manifest)

    def derive(self, name: str, manifest: Manifest) -> Dataset:
        """Returns a dataset that shares this store. Runs on it can't be submitted."""
        return replace(self, name=name, manifest=manifest, spec=None, parent_spec=self.spec or self.parent_spec)

    def to_test_set(self) -> Dataset:
        return self.derive(self.name, Manifest(tuple(row._replace(split="test") for row in self.manifest.rows)))

    def get_fold(self, index: int) -> Dataset:
        return self.derive(self.name, self.manifest.get_fold(index))

    def read_file_bytes(self, row: Row) -> bytes:
        """Returns the row's file or, if it has a box, a PNG of the crop."""
        if not row.box:
            return self.store.read(row.sha256)
        return encode_png(read_pixels(self.store.read, row.image_key))

    def to_hugging_face(self) -> Any:
        import datasets

        from .hugging_face import DecodedImageFeature

        splits = {}
        for name in self.manifest.sizes:
            rows = self.get_split(name)
            if any(row.box for row in rows):
                crops = [{"bytes": data, "path": None} for data in map_in_threads(self.read_file_bytes, rows)]
                subset = datasets.Dataset.from_dict({"sha256": [row.sha256 for row in rows], "image": crops})
            else:
                subset = self.store.select(row.sha256 for row in rows).flatten_indices(keep_in_memory=False)
            label = datasets.ClassLabel(names=list(self.manifest.class_names))
            subset = subset.add_column("label", self.manifest.get_labels(rows), feature=label)
            subset = subset.add_column("id", [row.id for row in rows]).add_column("group", [row.group for row in rows])
            splits[name] = subset.cast_column("image", DecodedImageFeature())
        return datasets.DatasetDict(splits)
