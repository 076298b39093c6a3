"""Images that a run adds to its training set: those of `--extra-train` and of `--unlabeled`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from ..utils.files import hash_json
from .dataset import Dataset
from .manifest import Manifest, Row

# These are also keys of a fingerprint's `params`. No model's keyword can contain a hyphen.
EXTRA, UNLABELED = "extra-train", "unlabeled-images"
POOL_FLAGS = {EXTRA: "--extra-train", UNLABELED: "--unlabeled"}


@dataclass(frozen=True)
class ImagePool:
    """`duplicates` and `links` map the ids of `dataset` to ids of the labeled dataset that the pool extends."""

    kind: str
    dataset: Dataset
    duplicates: Mapping[str, Sequence[str]]
    links: Mapping[str, Sequence[str]]  # duplicates, and images of the same group
    directory: Path  # its image index, which runs keep

    @cached_property
    def digest(self) -> str:
        """A digest of everything that determines the selected images and their labels."""
        return hash_json(
            sorted(
                (row.image_key, row.label, self.duplicates.get(row.id, []), self.links.get(row.id, []))
                for row in self.dataset.manifest.rows
            )
        )

    def select_rows(self, manifest: Manifest, drawn: Manifest | None = None) -> list[Row]:
        """Returns the rows that neither leak nor duplicate a training image. `drawn` is a few-shot draw."""
        training_ids = {row.id for row in (drawn or manifest).rows if row.split == "train"}
        leaking_ids = find_leaking_ids(self.links, manifest)
        return [
            row
            for row in self.dataset.manifest.rows
            if row.id not in leaking_ids and training_ids.isdisjoint(self.duplicates.get(row.id, ()))
        ]


def find_leaking_ids(links: Mapping[str, Sequence[str]], manifest: Manifest) -> set[str]:
    """Returns the keys of `links` that are linked to an image in any split of `manifest` other than `train`."""
    held_out_ids = {row.id for row in manifest.rows if row.split != "train"}
    return {name for name, linked_ids in links.items() if not held_out_ids.isdisjoint(linked_ids)}
