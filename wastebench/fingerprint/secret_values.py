"""Resolves secret parameters, which no run stores, from `--param` or the environment."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ..plugin_api.parameters import Parameter, Secret, get_parameters, get_secret_variable
from ..plugin_api.specs import Spec
from ..utils.credentials import REDACTED, find_credentials, redact_value
from ..utils.errors import WastebenchError
from .parameter_values import iterate_leaves, serialize_value


def get_default_secrets(spec: Spec) -> dict[str, Secret]:
    """Return the default of each `Secret` parameter or preset, with its WASTEBENCH_SECRET_ variable added."""
    defaults = {name: parameter.default for name, parameter in get_parameters(spec).items() if parameter.is_secret}
    defaults |= {name: value for name, value in spec.preset.items() if isinstance(value, Secret)}
    secrets = {}
    for name, default in defaults.items():
        variables = (*(default.variables if isinstance(default, Secret) else ()), get_secret_variable(name))
        secret = Secret.from_env(*variables)
        if not secret and isinstance(default, Secret | str) and default:
            secret = Secret(default if isinstance(default, str) else default.get_secret_value())
            secret.variables = variables
        secrets[name] = secret
    return secrets


def resolve_params(spec: Spec, params: Mapping[str, Any]) -> dict[str, Any]:
    """Convert `params` for `spec`. The environment supplies omitted and redacted credentials."""
    values = {}
    for name, parameter in get_parameters(spec).items():
        value = parameter.convert(params[name]) if name in params else None
        is_redacted = REDACTED in list_credentials(name, value)
        if name in params and not is_redacted:
            values[name] = value
        elif is_redacted or not parameter.is_secret:
            environment_value = _read_variable(parameter)
            if is_redacted and redact_value(name, serialize_value(environment_value)) != serialize_value(value):
                raise WastebenchError(
                    f"--param {name} holds a redacted credential. Give the full value, or set the environment "
                    f"variable {get_secret_variable(name)} to it. It must match {serialize_value(value)!r}."
                )
            if environment_value is not None:
                values[name] = environment_value
    return values


def _read_variable(parameter: Parameter) -> Any:
    """Return the environment's value for `parameter` if it contains a credential, and otherwise None."""
    text = os.environ.get(get_secret_variable(parameter.name))
    return parameter.convert(text) if text and find_credentials(parameter.name, _parse_json(text)) else None


def _parse_json(text: str) -> Any:
    with suppress(ValueError):
        return json.loads(text) if text.startswith(("[", "{")) else text
    return text


def list_credentials(name: str, value: Any) -> list[str]:
    """Return the credentials in `value`, in an order that is independent of dict key order."""
    if not any(isinstance(leaf, str) for leaf in iterate_leaves(value)):
        return []  # `serialize_value` would needlessly hash a file or an object
    return find_credentials(name, json.loads(json.dumps(serialize_value(value), sort_keys=True)))


def read_credentials(spec: Spec, name: str) -> list[str]:
    """Return a saved model's credentials for the parameter `name`, from the environment or else its default."""
    if (secret := get_default_secrets(spec).get(name)) is not None:
        return [secret.get_secret_value()]
    if text := os.environ.get(get_secret_variable(name)):
        return list_credentials(name, _parse_json(text)) or [text]
    parameter = get_parameters(spec).get(name)
    return list_credentials(name, spec.preset.get(name, parameter and parameter.default))
