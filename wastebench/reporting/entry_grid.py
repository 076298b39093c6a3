"""Arranges results in rows of entries and columns of test sets, and names both."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..fingerprint.identity import format_entry_label
from ..fingerprint.parameter_values import format_value
from ..leaderboard.entry_results import EntryResults
from ..leaderboard.submission import Experiment
from ..leaderboard.verification import read_submission
from ..metrics.bootstrap import Bootstrap
from ..selection.entry_name import SUBMITTED_SUFFIX
from ..utils.errors import WastebenchError, format_suggestion
from .contents import get_short_name, get_trained_on, redact_paths
from .document import Column, Text, make_text, quote_name
from .tables import quote_dataset, quote_entry

AUGMENTATION = "Augmentation"
type RowKey = tuple[str, int]  # a label, and an index among the entries that share it on one test set
type EntryColumn = dict[RowKey, EntryResults]


class TestSet(NamedTuple):
    title: Text
    by_shots: dict[int | None, EntryColumn]  # None is the full training set

    @property
    def first_entry(self) -> EntryResults:
        return next(entry for column in self.by_shots.values() for entry in column.values())

    @property
    def uncited_title(self) -> Text:
        return [span._replace(subjects=()) for span in self.title]

    def format_size(self) -> Text:
        entry = self.first_entry
        rows = entry.manifest.splits[entry.test_set]
        size = f"{len(rows):,} images in {len({row.group for row in rows}):,} groups"
        return make_text(*self.title, " (", quote_name(entry.version), f"): {size}. ")


class Configuration(NamedTuple):
    params: Mapping[str, Any]  # those that differ from their defaults
    settings: Mapping[str, Any]


@dataclass
class EntryGrid:
    """`names` maps an entry, model, parameter or dataset to its display name."""

    entries: Sequence[EntryResults]
    baseline: Sequence[EntryResults]
    names: Mapping[str, str]
    test_sets: list[TestSet] = field(init=False)
    rows: dict[RowKey, EntryResults] = field(init=False)  # each row's first result
    baseline_rows: set[RowKey] = field(init=False)

    def __post_init__(self) -> None:
        self.rows, self.baseline_rows = {}, set()
        self._bootstraps: dict[object, Bootstrap] = {}
        baseline_names = {entry.name for entry in self.baseline}
        by_test_set: dict[object, dict[int | None, EntryColumn]] = {}
        distinct = {(entry.name, entry.test_set_key, entry.shots): entry for entry in [*self.baseline, *self.entries]}
        for entry in distinct.values():
            by_shots = by_test_set.setdefault((entry.test_set_key, get_trained_on(entry)), {})
            column = by_shots.setdefault(entry.shots, {})
            label = entry.runs[0].fingerprint.entry if entry.runs else entry.label_without_shots + SUBMITTED_SUFFIX
            key = label, sum(label == other for other, _ in column)
            column[key] = entry
            self.rows.setdefault(key, entry)
            if entry.name in baseline_names:
                self.baseline_rows.add(key)
        self._configurations = {key: _read_configuration(entry) for key, entry in self.rows.items()}
        untitled = sorted(
            (TestSet((), by_shots) for by_shots in by_test_set.values()),
            key=lambda test_set: (bool(get_trained_on(test_set.first_entry)), test_set.first_entry.dataset),
        )
        self.test_sets = [test_set._replace(title=self._format_title(test_set.first_entry)) for test_set in untitled]
        self._check_names()

    def get_bootstrap(self, entry: EntryResults) -> Bootstrap:
        if entry.test_set_key not in self._bootstraps:
            self._bootstraps[entry.test_set_key] = Bootstrap(entry.manifest, entry.test_set)
        return self._bootstraps[entry.test_set_key]

    def _check_names(self) -> None:
        known = {label for label, _ in self.rows}
        known.update(name for entry in self.entries for name in (entry.model, entry.dataset, entry.augment))
        known.update(entry.model for entry in self.baseline)
        known.update(name for configuration in self._configurations.values() for name in configuration.settings)
        if unknown := sorted(self.names.keys() - known):
            raise WastebenchError(
                f"--name {unknown[0]!r} is no entry, model, parameter, augmentation or dataset of this report."
                f"{format_suggestion(unknown[0], sorted(known))} Write --name ENTRY=NAME."
            )

    def _get_display_name(self, name: str) -> str:
        return self.names.get(name) or redact_paths(name)

    def _format_title(self, entry: EntryResults) -> Text:
        has_versions = len({other.version for other in self.entries if other.dataset == entry.dataset}) > 1
        title = self._get_display_name(entry.dataset) + (f"@{entry.version}" if has_versions else "")
        title += f": {entry.test_set}"
        if trained_on := get_trained_on(entry):
            title += f", trained on {self.names.get(trained_on.rpartition('@')[0], trained_on)}"
        return make_text(quote_dataset(title, entry))

    def select_rows(self, columns: Collection[EntryColumn]) -> list[RowKey]:
        """Returns the rows that have a result in `columns`: the baseline's, and then each model's together."""
        models = list(dict.fromkeys(entry.model for entry in self.rows.values()))
        keys = [key for key in self.rows if any(key in column for column in columns)]
        return sorted(keys, key=lambda key: (key not in self.baseline_rows, models.index(self.rows[key].model)))

    def _find_factors(self, keys: Sequence[RowKey]) -> list[str]:
        """Returns the parameters, and `AUGMENTATION`, in which two rows of one model differ."""
        by_model: dict[str, list[RowKey]] = {}
        for key in keys:
            by_model.setdefault(self.rows[key].model, []).append(key)
        factors = {
            name
            for siblings in by_model.values()
            for name in {AUGMENTATION}.union(*(self._configurations[key].params for key in siblings))
            if len({self._format_factor(key, name) for key in siblings}) > 1
        }
        return sorted(factors, key=lambda name: (name == AUGMENTATION, name))

    def _format_factor(self, key: RowKey, name: str) -> str:
        if name == AUGMENTATION:
            return self._get_display_name(self.rows[key].augment)
        settings = self._configurations[key].settings
        return redact_paths(format_value(settings[name])) if name in settings else ""

    def _format_name(self, key: RowKey, factors: Collection[str]) -> str:
        """Returns the row's label, without the settings in `factors`."""
        entry = self.rows[key]
        if key[0] in self.names and key[0] != entry.model:
            return self.names[key[0]]
        params = {name: value for name, value in self._configurations[key].params.items() if name not in factors}
        augment = "none" if AUGMENTATION in factors else self._get_display_name(entry.augment)
        label = redact_paths(format_entry_label(self._get_display_name(entry.model), augment, params))
        return label if entry.is_local else label + SUBMITTED_SUFFIX

    def format_names(self, keys: Sequence[RowKey], factors: Sequence[str] = ()) -> list[str]:
        """Rows that would look the same get their run's id."""
        cells = [
            (self._format_name(key, factors), *(self._format_factor(key, name) for name in factors)) for key in keys
        ]
        counts = Counter(cells)
        return [
            row[0] + (f" ({get_short_name(self.rows[key])})" if counts[row] > 1 else "")
            for key, row in zip(keys, cells, strict=True)
        ]

    def build_row_headers(self, keys: Sequence[RowKey]) -> list[Column]:
        """Returns the column of names, and a column per factor."""
        factors = self._find_factors(keys)
        names = [
            make_text(quote_entry(name, self.rows[key]), "" if self.rows[key].is_trusted else " ?")
            for key, name in zip(keys, self.format_names(keys, factors), strict=True)
        ]
        return [Column(make_text("Entry"), names)] + [
            Column(
                make_text(name if name == AUGMENTATION else quote_name(self._get_display_name(name))),
                [make_text(quote_name(self._format_factor(key, name))) for key in keys],
            )
            for name in factors
        ]


def _read_configuration(entry: EntryResults) -> Configuration:
    if entry.submission_directory is None:
        return Configuration(entry.runs[0].fingerprint.params, entry.runs[0].fingerprint.settings)
    submission = read_submission(entry.submission_directory)
    settings = submission.experiments[Experiment(entry.dataset, entry.shots)].settings or {}
    return Configuration(submission.params, settings | submission.params)
