"""The options that say how a dataset is read and split, and the origin of a custom dataset."""

from dataclasses import asdict, dataclass
from typing import Any, Literal, TypedDict

from .relabelling import ClassPairs, parse_mapping

# A custom dataset's splits: the given ones plus any that are missing, only the given ones, or only its given test set.
type SplitMode = Literal["complete", "given", "given-test"]


class DatasetKeywords(TypedDict, total=False):
    """The keywords of every API function that takes a dataset. They are the fields of `DatasetOptions`."""

    test_share: float | None
    skip_unreadable: bool
    group_by: str | None
    folds: int | None
    mapping: Any  # a `MappingArgument`, which `DatasetOptions` converts to pairs


@dataclass(frozen=True)
class DatasetOptions:
    test_share: float | None = None
    skip_unreadable: bool = False
    group_by: str | None = None
    folds: int | None = None
    mapping: ClassPairs = ()  # also accepts any `MappingArgument`

    def __post_init__(self) -> None:
        object.__setattr__(self, "mapping", parse_mapping(self.mapping))

    @property
    def flags(self) -> list[str]:
        """The command-line arguments for the options that are set."""
        arguments = []
        for name, value in asdict(self).items():
            if value not in (None, False) and name != "mapping":
                arguments += [f"--{name.replace('_', '-')}", *([] if value is True else [str(value)])]
        return [*arguments, *(f"--map={source}={target}" for source, target in self.mapping)]


DEFAULT_OPTIONS = DatasetOptions()


@dataclass(frozen=True)
class DatasetOrigin:
    """Lets a later command find a custom dataset and detect changes to it. The field names are stored in runs."""

    source: str  # an absolute path, hf://, or the NAME@VERSION of a registered dataset whose classes are mapped
    reading: DatasetOptions
    stamp: str  # a signature of the files' names, sizes and modification times; empty for a registered dataset
