"""A model or an augmentation with its parameter values, and its fingerprint."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from ..images.sequences import PIXEL_PIPELINE_VERSION
from ..plugin_api.parameters import Secret, get_parameters
from ..plugin_api.specs import CodeVersion, Spec
from ..utils.credentials import redact_settings, register_credentials
from ..utils.files import hash_json, path_digest
from .identity import ComponentFingerprint
from .import_graph import get_library_version
from .parameter_values import PLAIN_TYPES, iterate_leaves, serialize_value
from .secret_values import get_default_secrets, list_credentials
from .source_digest import CodeSnapshot, hash_data_files

MAX_FILE_NAME_LENGTH = 255
PIXEL_PIPELINE = CodeVersion({"pixels": PIXEL_PIPELINE_VERSION}, ("numpy", "pillow", "pillow-heif"))


def fingerprint_version(name: str, version: CodeVersion) -> ComponentFingerprint:
    code = CodeSnapshot.from_version(version)
    return ComponentFingerprint(name=name, code=code.digests, libraries=code.libraries)


def fingerprint_pixel_pipeline() -> ComponentFingerprint:
    return fingerprint_version("pixels", PIXEL_PIPELINE | CodeVersion({}, ["python"]))


@dataclass(frozen=True)
class Component:
    """A model or an augmentation, with the values given for its parameters."""

    spec: Spec
    explicit_values: Mapping[str, Any] = field(repr=False)  # may contain credentials

    @property
    def values(self) -> dict[str, Any]:
        values = {
            name: self.explicit_values.get(name, parameter.default)
            for name, parameter in get_parameters(self.spec).items()
        }
        ignored = _get_ignored_parameters(self.spec, values)
        return {name: value for name, value in values.items() if name not in ignored}

    @cached_property
    def secret_values(self) -> dict[str, str | None]:
        """The values of the `Secret` parameters, as strings so that they can be pickled for a worker."""
        defaults = get_default_secrets(self.spec)
        values = {name: secret.get_secret_value() if secret else None for name, secret in defaults.items()}
        return values | {name: value for name, value in self.explicit_values.items() if name in defaults}

    @cached_property
    def credentials(self) -> dict[str, list[str]]:
        """By parameter name: the values of secrets, and the credentials nested in other values."""
        credentials = {name: list_credentials(name, value) for name, value in self._get_public_settings().items()}
        credentials |= {name: [value] for name, value in self.secret_values.items() if value}
        return {name: members for name, members in credentials.items() if members}

    def register_credentials(self) -> None:
        for credentials in self.credentials.values():
            register_credentials(credentials)

    def get_secret_environment(self) -> dict[str, str]:
        """Return the environment variables from which an unpickled `Secret` reads its value in the worker."""
        return {
            variable: value
            for name, secret in get_default_secrets(self.spec).items()
            if (value := self.secret_values[name])
            for variable in secret.variables
        }

    def omit_secrets(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in values.items() if name not in self.secret_values}

    @cached_property
    def code(self) -> CodeSnapshot:
        values = [self.omit_secrets(self.spec.preset), self.omit_secrets(self.values)]
        return CodeSnapshot.from_object(self.spec.cls, values, self.spec.code)

    @cached_property
    def fingerprint(self) -> ComponentFingerprint:
        return ComponentFingerprint(
            name=self.spec.name,
            settings=serialize_value(self.omit_secrets(self.values)),
            preset=serialize_value(self.omit_secrets(self.spec.preset)),
            files=self._hash_referenced_files(),
            cls="" if self.spec.code and self.spec.code.covers(self.spec.cls) else self.spec.cls.__qualname__,
            code=self.code.digests,
            libraries=self.code.libraries,
        )

    @property
    def _version_digests(self) -> Mapping[str, str]:
        return CodeSnapshot.from_version(self.spec.code).digests if self.spec.code else {}

    def _get_public_settings(self) -> dict[str, Any]:
        return self.omit_secrets({**self.spec.preset, **self.values})

    def _hash_referenced_files(self) -> dict[str, str]:
        files_by_name = {
            name: list(filter(_is_file_reference, iterate_leaves(value)))
            for name, value in self._get_public_settings().items()
        }
        return {
            name: hash_json([path_digest(Path(file)) for file in files])[:16]
            for name, files in files_by_name.items()
            if files
        }

    def list_changed_files(self) -> list[str]:
        """Return the file parameters and data files whose content has changed since the run was planned."""
        data_files = {
            name: digest
            for name, digest in self.fingerprint.code.items()
            if "/" in name and name not in self._version_digests
        }
        planned_digests = self.fingerprint.files | data_files
        current_digests = (
            dict.fromkeys(planned_digests) | self._hash_referenced_files() | hash_data_files(self.code.sources)
        )
        return [name for name, digest in planned_digests.items() if current_digests[name] != digest]

    def list_differences(self) -> list[str]:
        """Return the libraries, code versions and defaults that differ from those in the planning process."""
        plain_values = {
            name: value
            for name, value in self.omit_secrets(self.values).items()
            if all(isinstance(leaf, PLAIN_TYPES) for leaf in iterate_leaves(value))
        }
        return [
            *(name for name, version in self.fingerprint.libraries.items() if get_library_version(name) != version),
            *(
                f"the code of {name}"
                for name, number in self._version_digests.items()
                if self.fingerprint.code.get(name) != number
            ),
            *(
                f"the default of {name}"
                for name, value in redact_settings(serialize_value(plain_values)).items()
                if hash_json(self.fingerprint.settings.get(name)) != hash_json(value)
            ),
        ]

    def build(self, **extra_keywords: int) -> Any:
        self.register_credentials()
        keywords = {**self.spec.preset, **self.explicit_values}
        for name, default in get_default_secrets(self.spec).items():
            if value := self.secret_values[name]:
                keywords[name] = Secret(value)
                keywords[name].variables = default.variables
            elif keywords.get(name) == "":
                keywords[name] = default
        return self.spec.cls(**extra_keywords, **keywords)


def _is_file_reference(value: object) -> bool:
    """Whether `value` is a `Path`, or a string that names a file in a parameter not annotated as `Path`."""
    is_string = isinstance(value, str) and len(value) <= MAX_FILE_NAME_LENGTH
    return isinstance(value, Path) or (is_string and os.path.isfile(str(value)))  # noqa: PTH113 (it never raises)


def _get_ignored_parameters(spec: Spec, values: Mapping[str, Any]) -> set[str]:
    get_ignored = getattr(spec.cls, "ignored_parameters", None)
    return set(get_ignored({**spec.preset, **values})) if callable(get_ignored) else set()
