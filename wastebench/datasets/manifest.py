"""A dataset's definition: which images, with which labels, in which split."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import NamedTuple, Self
from weakref import WeakValueDictionary

from ..utils.errors import WastebenchError, format_truncated_list
from ..utils.files import hash_bytes

MIN_FOLDS, MAX_FOLDS = 3, 20  # one to test, one to validate, and the rest to train on
HOLDOUT = "holdout"  # replaces `val` in the runs of `train`, so that a model is scored on it but never receives it
BOX = re.compile(r"(\d{1,6}) (\d{1,6}) (\d{1,6}) (\d{1,6})")


class Row(NamedTuple):
    id: str
    sha256: str
    label: str
    split: str
    group: str
    box: str = ""  # `left top right bottom`, in pixels of the EXIF-oriented image

    @property
    def image_key(self) -> str:
        """The key that identifies it in `Images`: the file hash, and the box if there is one."""
        return f"{self.sha256} {self.box}" if self.box else self.sha256

    @property
    def path(self) -> str:
        """Its file's path. A crop's id is that path, `#` and a number."""
        return (self.box and self.id.rpartition("#")[0]) or self.id


HEADERS = (Row._fields[:-1], Row._fields)  # without and with `box`
_manifests_in_use: WeakValueDictionary[str, Manifest] = WeakValueDictionary()  # by file hash


def get_fold_names(count: int) -> list[str]:
    return [f"fold{index}" for index in range(count)]


def is_fold(split: str) -> bool:
    return split.startswith("fold") and split[4:].isdecimal()


def is_box(text: str) -> bool:
    match = BOX.fullmatch(text)
    return match is not None and int(match[1]) < int(match[3]) and int(match[2]) < int(match[4])


@dataclass(frozen=True)
class Manifest:
    rows: tuple[Row, ...]
    classes: tuple[str, ...] = ()  # the tested model's classes, if the rows lack some of them

    def __hash__(self) -> int:
        return hash(self.digest)

    def __reduce__(self) -> tuple[object, tuple[str, tuple[str, ...]]]:
        return _from_text, (self.text, self.classes)

    @classmethod
    def from_rows(cls, rows: Iterable[Row]) -> Self:
        manifest = cls(tuple(sorted(rows)))
        manifest._check_no_leaks()
        manifest._check_fold_names()
        return manifest

    @classmethod
    def read(cls, file: Path) -> Manifest:
        """Files with equal content share one instance while it is in use, and so share its cached properties."""
        key = hash_bytes(content := file.read_bytes())
        return _manifests_in_use.get(key) or _manifests_in_use.setdefault(key, cls._parse(file, content))

    @classmethod
    def _parse(cls, file: Path, content: bytes) -> Self:
        stream = io.StringIO(content.decode("utf-8-sig"), newline="")
        header, *lines = [line for line in csv.reader(stream) if line] or [[]]
        if tuple(header) not in HEADERS or any(len(line) != len(header) for line in lines):
            raise WastebenchError(f"{file} is not a manifest: every row needs {','.join(HEADERS[0])}.")
        rows = [Row(*line) for line in lines]
        if invalid_ids := [row.id for row in rows if row.box and not is_box(row.box)]:
            raise WastebenchError(
                f"{file}: the box of {format_truncated_list(invalid_ids)} is not 4 integers, `left top right bottom`."
            )
        return cls.from_rows(rows)

    def _check_no_leaks(self) -> None:
        if len({row.id for row in self.rows}) < len(self.rows):
            raise WastebenchError("The manifest lists an id twice.")
        for column in ("sha256", "group"):
            splits: dict[str, str] = {}
            leaks = [row.id for row in self.rows if splits.setdefault(getattr(row, column), row.split) != row.split]
            if leaks:
                raise WastebenchError(
                    f"The manifest leaks: the {column} of {format_truncated_list(leaks)} is in two splits."
                )

    def _check_fold_names(self) -> None:
        if self.fold_count and (self.fold_count < MIN_FOLDS or set(self.sizes) != set(get_fold_names(self.fold_count))):
            raise WastebenchError(
                f"The splits are {format_truncated_list(self.sizes, 8)}. With folds, they must be fold0, fold1, "
                "fold2 and so on, and no others."
            )

    @cached_property
    def text(self) -> str:
        header = HEADERS[1] if any(row.box for row in self.rows) else HEADERS[0]
        stream = io.StringIO()
        csv.writer(stream, lineterminator="\n").writerows([header, *(row[: len(header)] for row in self.rows)])
        return stream.getvalue()

    @cached_property
    def digest(self) -> str:
        """For a published dataset, the SHA-256 of its manifest.csv."""
        return hash_bytes(self.text.encode())

    @cached_property
    def class_names(self) -> tuple[str, ...]:
        return self.classes or tuple(sorted({row.label for row in self.rows}))

    @cached_property
    def sizes(self) -> dict[str, int]:
        """The row count of each split, in the order train, val, test, extra test sets; or of each fold."""
        order = {"train": 0, "val": 1, "test": 2}
        counts = Counter(row.split for row in self.rows)
        names = sorted(counts, key=lambda name: (order.get(name, 3), is_fold(name) and len(name), name))
        return {name: counts[name] for name in names}

    @property
    def fold_count(self) -> int:
        return sum(map(is_fold, self.sizes))

    @cached_property
    def splits(self) -> dict[str, tuple[Row, ...]]:
        """Each split's rows, sorted by id. Folds are pooled: every row is validated once and tested once."""
        if self.fold_count:
            return {"val": self.rows, "test": self.rows}
        return {name: tuple(row for row in self.rows if row.split == name) for name in self.sizes}

    @cached_property
    def split_labels(self) -> dict[str, list[int]]:
        return {name: self.get_labels(rows) for name, rows in self.splits.items()}

    @property
    def test_sets(self) -> list[str]:
        return [name for name in self.splits if name not in ("train", "val")]

    def get_fold(self, index: int) -> Manifest:
        """Returns the splits that test on fold `index`, validate on the next fold and train on the rest."""
        folds = get_fold_names(self.fold_count)
        roles = {folds[index]: "test", folds[(index + 1) % len(folds)]: "val"}
        return Manifest(tuple(row._replace(split=roles.get(row.split, "train")) for row in self.rows))

    def with_classes(self, names: Iterable[str]) -> Manifest:
        return self if (classes := tuple(names)) == self.class_names else Manifest(self.rows, classes)

    def get_labels(self, rows: Iterable[Row]) -> list[int]:
        class_indices = {name: index for index, name in enumerate(self.class_names)}
        return [class_indices[row.label] for row in rows]


@lru_cache(maxsize=4)
def _from_text(text: str, classes: tuple[str, ...]) -> Manifest:
    """Unpickles a manifest. It is cached because every job sends its manifest to the worker."""
    _, *lines = csv.reader(io.StringIO(text, newline=""))
    return Manifest(tuple(Row(*line) for line in lines), classes)
