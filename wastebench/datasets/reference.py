"""Parses and formats dataset names: `NAME[-foldsN][-sampleN][@VERSION]`."""

import re
from dataclasses import dataclass
from typing import Self

from ..plugin_api.plugin_manager import get_plugin_manager
from ..plugin_api.specs import DatasetSpec
from ..utils.errors import WastebenchError

DEMO = "demo"
SYNTHETIC_SUFFIX = " (synthetic)"  # result tables print it after demo's name
# Counts have no leading zeros, so formatting a parsed name reproduces it.
_SUFFIX_PATTERNS = (
    re.compile(r"(.+)@([0-9a-f]{8}|(?:synthetic-)?v?[0-9]+)"),
    re.compile(r"(.+)-sample(0|[1-9][0-9]{0,8})"),
    re.compile(r"(.+)-folds(0|[1-9][0-9]{0,2})"),
)


def is_registered(name: str) -> bool:
    """Whether `name` is `demo` or a dataset that an installed plugin provides."""
    return name == DEMO or bool(get_plugin_manager().get_provider(DatasetSpec, name))


@dataclass(frozen=True)
class DatasetReference:
    base_name: str
    fold_count: int | None = None
    sample_size: int | None = None
    version: str | None = None  # a release such as "v2" or "2", or a custom dataset's digest

    @classmethod
    def parse(cls, text: str) -> Self:
        """Splits the suffixes off `text`. One that is part of a registered dataset's name stays in `base_name`."""
        name = text.removesuffix(SYNTHETIC_SUFFIX)
        suffixes = []
        for pattern in _SUFFIX_PATTERNS:
            match = pattern.fullmatch(name)
            name, suffix = match.groups() if match and not is_registered(name) else (name, None)
            suffixes.append(suffix)
        version, sample_size, fold_count = suffixes
        return cls(name, int(fold_count) if fold_count else None, int(sample_size) if sample_size else None, version)

    @property
    def name(self) -> str:
        """The name that a run records: everything but the version."""
        folds = "" if self.fold_count is None else f"-folds{self.fold_count}"
        sample = "" if self.sample_size is None else f"-sample{self.sample_size}"
        return f"{self.base_name}{folds}{sample}"

    def matches_version(self, version: str) -> bool:
        return self.version is None or version in (self.version, f"v{self.version}")

    def check_version(self, version: str) -> None:
        if not self.matches_version(version):
            raise WastebenchError(f"{self.name} is at version {version}, not {self.version}. Omit @{self.version}.")

    def __str__(self) -> str:
        return self.name if self.version is None else f"{self.name}@{self.version}"
