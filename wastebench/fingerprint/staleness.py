"""Detects runs whose code has changed. A stale run is never reused, but remains valid for other commands."""

import re
from collections.abc import Collection, Mapping
from typing import Protocol

from ..plugin_api.plugin_manager import get_plugin_manager
from ..plugin_api.specs import AugmentationSpec, ModelSpec, Spec
from ..utils.errors import format_truncated_list
from .component import Component, fingerprint_pixel_pipeline
from .identity import FORMAT_1_CODE, ComponentFingerprint, Fingerprint


class FingerprintedRun(Protocol):
    """The fields of a run record that decide whether it is stale."""

    @property
    def fingerprint(self) -> Fingerprint: ...

    @property
    def self_reported(self) -> bool: ...


class StalenessChecker:
    """Caches the current fingerprints, for checking many runs."""

    def __init__(self) -> None:
        self._current_fingerprints: dict[tuple[type, str], ComponentFingerprint | None] = {}
        self._pixels = fingerprint_pixel_pipeline()

    def _get_current_fingerprint(self, kind: type[Spec], name: str) -> ComponentFingerprint | None:
        if (kind, name) not in self._current_fingerprints:
            try:
                spec = get_plugin_manager().find_spec(kind, name)  # type: ignore[type-var]
                self._current_fingerprints[kind, name] = Component(spec, {}).fingerprint
            except Exception:  # a notebook class, or an uninstalled or broken plugin
                self._current_fingerprints[kind, name] = None
        return self._current_fingerprints[kind, name]

    def describe_staleness(self, record: FingerprintedRun) -> str:
        """Return what has changed since the run, or "" if it is current."""
        fingerprint = record.fingerprint
        if record.self_reported:
            return ""
        if FORMAT_1_CODE in fingerprint.model.code:
            return "made by an earlier wastebench"
        changed = self._find_entry_changes(fingerprint.model, fingerprint.augmentation, fingerprint.params)
        changed |= _find_changes(fingerprint.pixels, self._pixels, ())
        return f"{format_truncated_list(sorted(changed), 3)} changed" if changed else ""

    def _find_entry_changes(
        self, model: ComponentFingerprint, augmentation: ComponentFingerprint, given_names: Collection[str]
    ) -> set[str]:
        changed: set[str] = set()
        for kind, recorded in ((ModelSpec, model), (AugmentationSpec, augmentation)):
            if current := self._get_current_fingerprint(kind, recorded.name):
                changed |= _find_changes(recorded, current, given_names)
        for name, components in model.nested.items():
            changed |= self._find_entry_changes(*components, re.findall(r"(\w+)=", model.settings[name]))
        return changed


def _find_changes(
    recorded: ComponentFingerprint, current: ComponentFingerprint, given_names: Collection[str]
) -> set[str]:
    """Return what differs, except for the parameters in `given_names`, whose defaults the run didn't use."""
    defaults = (recorded.settings.keys() & current.settings.keys()) - set(given_names)
    return (
        _find_changed_keys(recorded.code, current.code)
        | _find_changed_keys(recorded.libraries, current.libraries)
        | _find_changed_keys(recorded.preset, current.preset)
        | (_find_changed_keys(recorded.settings, current.settings) & defaults)
    )


def _find_changed_keys(old: Mapping[str, object], new: Mapping[str, object]) -> set[str]:
    return {key for key in old.keys() | new.keys() if old.get(key) != new.get(key)}


def describe_staleness(record: FingerprintedRun) -> str:
    return StalenessChecker().describe_staleness(record)
