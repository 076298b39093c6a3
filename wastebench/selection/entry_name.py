"""Parses an entry's name, written as tables print it or as `evaluate`'s flags, and matches it against entries."""

import argparse
import json
import re
import shlex
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from ..datasets.pool import POOL_FLAGS
from ..fingerprint.identity import Fingerprint, format_entry_flags, format_entry_label
from ..fingerprint.label_syntax import split_label, unquote_value
from ..fingerprint.parameter_values import LOCAL_PREFIX, format_value, serialize_value
from ..plugin_api.parameters import get_parameters
from ..plugin_api.plugin_manager import get_plugin_manager
from ..plugin_api.specs import AugmentationSpec, Spec
from ..runs.storage import format_result_label
from ..utils.credentials import is_credential, redact_text, redact_value
from ..utils.errors import WastebenchError

SUBMITTED_SUFFIX = " (submitted)"
_QUALIFIERS = re.compile(r"(?:\s+\((?P<shots>[1-9]\d{0,8})-shot\))?(?:\s+\(trained on (?P<trained_on>.*)\))?$")
_LITERALS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False, "none": None}


@dataclass(frozen=True)
class EntryName:
    model: str
    augment: str | None = None  # None matches any augmentation
    params: Mapping[str, Any] = field(default_factory=dict, repr=False)  # it may hold credentials
    shots: int | None = None
    trained_on: str | None = None  # `NAME` or `NAME@VERSION`: selects the runs of `test`

    @classmethod
    def from_fingerprint(cls, fingerprint: Fingerprint) -> EntryName:
        return cls(fingerprint.model.name, fingerprint.augmentation.name, fingerprint.params, fingerprint.shots)

    @classmethod
    def parse(cls, text: str) -> EntryName:
        text = text.strip().removesuffix(SUBMITTED_SUFFIX)
        qualifiers = next(_QUALIFIERS.finditer(text))
        text, trained_on = text[: qualifiers.start()], qualifiers["trained_on"]
        shots = int(qualifiers["shots"] or 0) or None
        if re.search(r"(^|\s)--(model|augment|param|shots|extra-train|unlabeled)\b", text):
            name = _parse_flags(text)
            return replace(name, shots=name.shots or shots, trained_on=trained_on)
        model, *settings = split_label(text)
        if len(model.split()) != 1:
            raise WastebenchError(f'Write the entry {redact_text(text)!r} as "MODEL KEY=VALUE +AUGMENTATION".')
        augment = settings.pop()[1:] if settings and settings[-1].startswith("+") else None
        params = {name: unquote_value(value) for name, value in (setting.split("=", 1) for setting in settings)}
        return cls(model, augment, params, shots, trained_on)

    def with_overrides(self, augment: str | None, params: Mapping[str, Any]) -> EntryName:
        return replace(self, augment=augment or self.augment, params={**self.params, **params})

    @property
    def label(self) -> str:
        entry = format_entry_label(self.model, self.augment or "none", self._serialized_params)
        return format_result_label(entry, self.shots, self.trained_on)

    @property
    def flags(self) -> str:
        flags = format_entry_flags(self.model, self.augment or "none", self._serialized_params)
        return f"{flags} --shots {self.shots}" if self.shots else flags

    @cached_property
    def _public_params(self) -> dict[str, Any]:
        """`params` without secrets, which are not part of an entry's identity."""
        specs: list[Spec | None] = []
        if self.params:
            with suppress(WastebenchError):
                specs.append(get_plugin_manager().find_loader_spec(self.model))
                specs.append(get_plugin_manager().find_spec(AugmentationSpec, self.augment or "none"))
        secrets = {
            name for spec in specs if spec for name, parameter in get_parameters(spec).items() if parameter.is_secret
        }
        return {
            name: value for name, value in self.params.items() if name not in secrets and not is_credential(name, value)
        }

    @property
    def _serialized_params(self) -> dict[str, Any]:
        return {
            name: str(value) if isinstance(value, Path) else serialize_value(value)
            for name, value in self._public_params.items()
        }

    def matches(self, model: str, augment: str, settings: Mapping[str, Any], ignorable: set[str] | None = None) -> bool:
        """Whether this name fits an entry. A parameter in `ignorable` may be absent from `settings`, if unused."""
        return (
            self.model == model
            and self.augment in (None, augment)
            and all(
                _matches_value(name, requested, settings[name]) if name in settings else name in (ignorable or ())
                for name, requested in self._public_params.items()
            )
        )

    def matches_exactly(self, augment: str, params: Mapping[str, Any]) -> bool:
        """Given an entry that `matches`: whether this name specifies its augmentation and all of its `params`."""
        return (self.augment or "none") == augment and params.keys() <= self.params.keys()


def _matches_value(name: str, requested: Any, stored: Any) -> bool:
    if not isinstance(requested, str):
        return (
            redact_value(name, serialize_value(requested.expanduser() if isinstance(requested, Path) else requested))
            == stored
        )
    if redact_value(name, requested) == format_value(stored):
        return True
    if isinstance(stored, str):
        return stored.startswith(LOCAL_PREFIX) and serialize_value(Path(requested).expanduser()) == stored
    if requested.casefold() in _LITERALS:
        return _LITERALS[requested.casefold()] is stored
    for parse in (float, json.loads):
        with suppress(ValueError):
            return redact_value(name, parse(requested)) == stored
    return False


def _parse_flags(text: str) -> EntryName:
    parser = argparse.ArgumentParser(exit_on_error=False, add_help=False)
    parser.add_argument("name", nargs="?")
    parser.add_argument("--model")
    parser.add_argument("--augment")
    parser.add_argument("--shots", type=int)
    parser.add_argument("--param", action="append", default=[])
    for kind, flag in POOL_FLAGS.items():
        parser.add_argument(flag, dest=kind, action="append")
    try:
        flags, unknown_arguments = parser.parse_known_args(shlex.split(text))
    except (argparse.ArgumentError, ValueError) as error:
        raise WastebenchError(f"Can't parse the entry {redact_text(text)!r}: {error}.") from None
    if unknown_arguments or not (flags.model or flags.name) or not all("=" in pair for pair in flags.param):
        raise WastebenchError(f'Write the entry {redact_text(text)!r} as "MODEL --augment NAME --param KEY=VALUE".')
    params = dict(pair.split("=", 1) for pair in flags.param)
    params |= {kind: ",".join(sorted(names)) for kind in POOL_FLAGS if (names := getattr(flags, kind))}
    return EntryName(flags.model or flags.name, flags.augment, params, flags.shots)
