"""Converts `--param` values to the types of a class's keyword parameters."""

import inspect
import math
import os
import types
import typing
from dataclasses import dataclass, is_dataclass
from pathlib import Path
from typing import Any, Literal, NewType, Self

from ..utils.credentials import REDACTED, is_credential, redact_value, register_credentials
from ..utils.errors import WastebenchError
from .specs import Spec

REQUIRED = inspect.Parameter.empty

# The type of a parameter that names another entry, as `MODEL [NAME=VALUE ...] [+AUGMENTATION]`. See `Run.train_entry`.
EntryLabel = NewType("EntryLabel", str)


def get_secret_variable(parameter_name: str) -> str:
    """Return the environment variable that supplies any model's secret parameter `parameter_name`."""
    return f"WASTEBENCH_SECRET_{parameter_name.upper()}"


class Secret:
    """A credential. `str` and `repr` hide it, and a pickle holds only the names of its environment variables."""

    _value = ""
    variables: tuple[str, ...] = ()

    def __init__(self, value: str = "") -> None:
        self._value = value
        register_credentials([value])

    @classmethod
    def from_env(cls, *variables: str) -> Self:
        """Create a secret that is read on use from the first of the environment `variables` that is set."""
        secret = cls()
        secret.variables = variables
        return secret

    def get_secret_value(self) -> str:
        if not (value := self._find_value()):
            remedy = " or ".join(self.variables) or get_secret_variable("NAME")
            raise WastebenchError(f"A secret parameter has no value. Set the environment variable {remedy}.")
        register_credentials([value])
        return value

    def _find_value(self) -> str:
        return self._value or next(filter(None, map(os.environ.get, self.variables)), "")

    def __bool__(self) -> bool:
        return bool(self._find_value())

    def __repr__(self) -> str:
        return f"Secret({REDACTED})"

    def __getstate__(self) -> dict[str, Any]:
        return {"variables": self.variables}

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self


@dataclass(frozen=True)
class Parameter:
    name: str
    type: Any
    default: Any
    description: str = ""  # from `Annotated[int, "text"]`

    @property
    def is_secret(self) -> bool:
        is_union = typing.get_origin(self.type) is typing.Union
        return Secret in (typing.get_args(self.type) if is_union else [self.type]) or isinstance(self.default, Secret)

    @property
    def type_name(self) -> str:
        if self.is_secret:
            return "Secret"
        if typing.get_origin(self.type) is Literal:
            return "|".join(map(str, typing.get_args(self.type)))
        return self.type.__name__ if isinstance(self.type, type | NewType) else str(self.type).replace("typing.", "")

    def convert(self, raw_value: Any) -> Any:
        """Convert and validate `raw_value`. A secret is returned as a string, which can be sent to a worker."""
        import pydantic

        if isinstance(raw_value, Secret) and (self.is_secret or is_credential(self.name, REDACTED)):
            raw_value = raw_value.get_secret_value()
        is_optional = types.NoneType in typing.get_args(self.type)
        if is_optional and isinstance(raw_value, str) and raw_value.casefold() == "none":
            return None
        if self.is_secret:
            if isinstance(raw_value, str) or (is_optional and raw_value is None):
                return raw_value
            raise WastebenchError(
                f"--param {self.name} is a secret and takes one string, not {type(raw_value).__name__}."
            )
        if typing.get_origin(self.type) is Literal:
            raw_value = {str(choice): choice for choice in typing.get_args(self.type)}.get(str(raw_value), raw_value)
        adapter = pydantic.TypeAdapter(self.type)
        try:
            is_json = isinstance(raw_value, str) and raw_value.startswith(("[", "{")) and self.type is not str
            value = adapter.validate_json(raw_value) if is_json else adapter.validate_python(raw_value)
        except pydantic.ValidationError:
            redacted = redact_value(self.name, raw_value)
            raise WastebenchError(f"--param {self.name} takes {self.type_name}, not {redacted!r}.") from None
        if isinstance(value, float) and not math.isfinite(value):
            raise WastebenchError(f"--param {self.name} takes a finite number, not {raw_value!r}.")
        if isinstance(value, Path):
            value = value.expanduser().resolve()
            if not value.exists():
                raise WastebenchError(f"--param {self.name}: {value} does not exist.")
        return value


def get_parameters(spec: Spec) -> dict[str, Parameter]:
    """Return the keyword parameters of `spec.cls` that `--param` can set."""
    parameters = {}
    hints = _get_constructor_hints(spec.cls)
    # A subclass that only changes a default inherits the description.
    classes = [spec.cls, *filter(is_dataclass, getattr(spec.cls, "__mro__", ())[1:])]
    annotated_hints = [_get_constructor_hints(cls, include_extras=True) for cls in classes]
    for name, keyword in inspect.signature(spec.cls).parameters.items():
        if name == "seed" or name in spec.preset or keyword.kind in (keyword.VAR_KEYWORD, keyword.VAR_POSITIONAL):
            continue
        inferred_type = Any if keyword.default in (None, REQUIRED) else type(keyword.default)
        description = next(filter(None, (_get_description(by_name.get(name)) for by_name in annotated_hints)), "")
        parameters[name] = Parameter(name, hints.get(name, inferred_type), keyword.default, description)
    return parameters


def _get_constructor_hints(cls: Any, *, include_extras: bool = False) -> dict[str, Any]:
    # A dataclass's fields may be annotated in several modules, which only its class-level hints resolve.
    return typing.get_type_hints(cls if is_dataclass(cls) else cls.__init__, include_extras=include_extras)


def _get_description(hint: Any) -> str:
    """Return the first string in the `Annotated` metadata of `hint`, or of a member if it is a union."""
    members = typing.get_args(hint) if typing.get_origin(hint) is typing.Union else [hint]
    metadata = (item for member in members for item in getattr(member, "__metadata__", ()))
    return next((item for item in metadata if isinstance(item, str)), "")


def require_positive(model: object, *names: str) -> None:
    """Raise `WastebenchError` if one of the attributes `names` of `model` is zero or negative."""
    for name in names:
        value = getattr(model, name)
        if value is not None and value <= 0:
            raise WastebenchError(f"--param {name} must be above 0, not {value}.")
