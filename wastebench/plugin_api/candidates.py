"""What the `wastebench_candidates` hook receives and returns. See docs/train.md."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from .protocols import ExportFormat


@dataclass(frozen=True, kw_only=True)
class SearchTask:
    """The workload of one `train` command, from which a plugin estimates its candidates' costs."""

    format: ExportFormat
    class_count: int
    labeled_count: int  # the user's training and validation images
    extra_count: int = 0  # the images of --extra-train
    unlabeled_count: int = 0
    test_count: int = 0  # the images of given test sets, which every run predicts


@dataclass(frozen=True)
class CandidateSpec:
    """An entry that `train` may select. Its model needs an `export` method, and is fitted with an empty `val`."""

    model: str
    params: Mapping[str, Any] = field(default_factory=dict)
    augment: str = field(default="none", kw_only=True)
    size_bytes: int = field(default=0, kw_only=True)  # the expected size of its int8 file; 0 if unknown
    fit_seconds: float = field(default=0, kw_only=True)  # the expected time of one fit on this machine
    # Further seconds that only the first fit takes, by the name of the cached result. Candidates may share a name.
    cached_seconds: Mapping[str, float] = field(default_factory=dict, kw_only=True)
    # Models that are expected to be more accurate. It is tried only if none of them meets the budgets.
    fallback_for: Sequence[str] = field(default=(), kw_only=True)
