"""Entries, and the expansion of parameter sweeps into them."""

import os
import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product
from math import prod
from typing import Any, NamedTuple

from ..fingerprint.component import Component
from ..fingerprint.identity import format_entry_label
from ..fingerprint.parameter_values import serialize_value
from ..fingerprint.secret_values import resolve_params
from ..images.sequences import View
from ..plugin_api.parameters import REQUIRED, EntryLabel, Parameter, get_parameters, get_secret_variable
from ..plugin_api.plugin_manager import BrokenPluginError, get_plugin_manager
from ..plugin_api.protocols import Augmentation, Model
from ..plugin_api.specs import AugmentationSpec, ModelSpec, Spec
from ..utils.console import print_notice
from ..utils.credentials import REDACTED, is_credential, redact_settings
from ..utils.errors import WastebenchError, format_error, format_suggestion

MAX_COMBINATIONS = 1000
ModelName = str | type | ModelSpec
AugmentationName = str | type | AugmentationSpec


@dataclass(frozen=True)
class Entry:
    """A model and an augmentation, each with fixed parameter values."""

    model_component: Component
    augmentation_component: Component
    environment: Mapping[str, str] = field(repr=False)  # see get_model_environment
    nested: Mapping[str, Entry] = field(default_factory=dict)  # by the name of the model's `EntryLabel` parameter

    @property
    def model(self) -> ModelSpec:
        assert isinstance(self.model_component.spec, ModelSpec)
        return self.model_component.spec

    @property
    def components(self) -> tuple[Component, ...]:
        """The model, the augmentation, and then those of the nested entries."""
        nested = (component for entry in self.nested.values() for component in entry.components)
        return self.model_component, self.augmentation_component, *nested

    def map_components(self, function: Callable[[Component], Component]) -> Entry:
        """Returns a copy with `function` applied to every component. It keeps the planned `params`."""
        mapped = replace(
            self,
            model_component=function(self.model_component),
            augmentation_component=function(self.augmentation_component),
            nested={name: entry.map_components(function) for name, entry in self.nested.items()},
        )
        vars(mapped)["params"] = self.params
        return mapped

    @property
    def pretraining(self) -> str:
        """The model's pretraining data, followed by that of its nested entries."""
        nested = [
            f"{name} {entry.model.name}: {entry.pretraining or 'not stated'}" for name, entry in self.nested.items()
        ]
        return "; ".join([self.model.pretraining or "not stated", *nested]) if nested else self.model.pretraining

    @cached_property
    def params(self) -> dict[str, Any]:
        """The parameters that differ from their defaults, without credentials."""
        given = {
            name: value
            for component in (self.model_component, self.augmentation_component)
            for name, value in component.omit_secrets(component.explicit_values).items()
        }
        return redact_settings(serialize_value(dict(sorted(given.items()))))

    @property
    def label(self) -> str:
        return format_entry_label(self.model.name, self.augmentation_component.spec.name, self.params)

    @property
    def sources(self) -> dict[str, bytes]:
        return {name: source for component in self.components for name, source in component.code.sources.items()}

    def build(self, seed: int) -> Model:
        return self.model_component.build(seed=seed)

    def build_views(self) -> Sequence[View]:
        return self.augmentation_component.build().views()


def get_model_environment(model: ModelSpec) -> dict[str, str]:
    """Returns the environment variables that `model` declares. Values that the user has set take precedence."""
    return {name: os.environ.get(name, value) for name, value in model.environment.items()}


def resolve_model_spec(name: ModelName) -> ModelSpec:
    if isinstance(name, str):
        return get_plugin_manager().find_spec(ModelSpec, name)
    if not isinstance(name, type | ModelSpec):
        raise WastebenchError(f"A model must be a name or a class, not {name!r}.")
    return name if isinstance(name, ModelSpec) else ModelSpec(name.__name__, name)


def resolve_augmentation_spec(name: AugmentationName) -> AugmentationSpec:
    if isinstance(name, str):
        return get_plugin_manager().find_spec(AugmentationSpec, name)
    return name if isinstance(name, AugmentationSpec) else AugmentationSpec(name.__name__, name)


class SweepValues(list[Any]):
    """The values of a sweep axis, even for a parameter that would accept the list as a single value."""


def expand_sweep(specs: Sequence[Spec], params: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Returns the Cartesian product of the values in `params`, for the parameters that `specs` accept."""
    parameters = {name: parameter for spec in specs for name, parameter in get_parameters(spec).items()}
    axes = {name: _list_sweep_values(parameters[name], value) for name, value in params.items() if name in parameters}
    if (count := prod(map(len, axes.values()))) > MAX_COMBINATIONS:
        raise WastebenchError(
            f"The sweep has {count:,} combinations; the limit is {MAX_COMBINATIONS:,}. Pass fewer --param values."
        )
    return [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]


def _list_sweep_values(parameter: Parameter, value: Any) -> list[Any]:
    """Splits `value` into sweep values, unless it is valid for `parameter` as a single value, such as a list."""
    if isinstance(value, SweepValues):
        return list(value)
    with suppress(WastebenchError):
        parameter.convert(value)
        return [value]
    if isinstance(value, str) and not value.startswith(("[", "{")):
        return [part.strip() for part in value.split(",")]
    return list(value) if isinstance(value, list | tuple) and value else [value]


class EntryRequest(NamedTuple):
    """A model, with the augmentations and the parameter values to sweep for it."""

    model: ModelName
    augments: Sequence[AugmentationName]
    params: Mapping[str, Any]


def make_entries(
    models: Iterable[ModelName], augments: Sequence[AugmentationName], params: Mapping[str, Any]
) -> tuple[list[Entry], list[str]]:
    """Calls `expand_requests` with the same `augments` and `params` for every model."""
    return expand_requests([EntryRequest(model, augments, params) for model in models])


def expand_requests(requests: Sequence[EntryRequest]) -> tuple[list[Entry], list[str]]:
    """Returns an entry per model, augmentation and sweep value, and an error message per model that fails to load."""
    sweeps: list[tuple[ModelSpec, AugmentationSpec, Mapping[str, Any]]] = []
    failures = []
    for name, augments, params in requests:
        augmentations = [resolve_augmentation_spec(augment) for augment in augments]
        try:
            model = resolve_model_spec(name)
            get_parameters(model)
            sweeps += [(model, augmentation, params) for augmentation in augmentations]
        except BrokenPluginError as error:
            failures.append(str(error))
        except (NameError, TypeError, ValueError) as error:
            failures.append(f"Can't read the parameters of {name}: {format_error(error)}")
    if not failures:  # otherwise an unknown parameter may belong to a model that failed to load
        specs: list[Spec] = [spec for model, augmentation, _ in sweeps for spec in (model, augmentation)]
        _reject_unknown_params(specs, {name for request in requests for name in request.params})
    entries = [
        _make_entry(model, augmentation, values)
        for model, augmentation, params in sweeps
        for values in expand_sweep([model, augmentation], params)
    ]
    components = [component for entry in entries for component in entry.components]
    requested = {
        (spec.name, name)
        for model, augmentation, params in sweeps
        for spec in (model, augmentation)
        for name in params.keys() & get_parameters(spec).keys()
    }
    effective = {(component.spec.name, name) for component in components for name in component.values}
    for spec_name, name in sorted(requested - effective):
        print_notice(f"{spec_name} makes no use of {name} with these settings, so that parameter is ignored.")
    for name in sorted({name for component in components for name in component.omit_secrets(component.credentials)}):
        print_notice(
            f"The parameter {name} holds a credential, which is not stored or fingerprinted. "
            f"A saved model reads it from {get_secret_variable(name)}."
        )
    return _deduplicate_entries(entries), failures


def _make_entry(model: ModelSpec, augmentation: AugmentationSpec, values: Mapping[str, Any]) -> Entry:
    component, parameters = _make_component(model, {**model.params, **values}), get_parameters(model)
    nested = {
        name: _resolve_entry_label(name, label)
        for name, label in component.values.items()
        if parameters[name].type is EntryLabel
    }
    environment = {name: value for entry in nested.values() for name, value in entry.environment.items()}
    return Entry(component, _make_component(augmentation, values), environment | get_model_environment(model), nested)


def _resolve_entry_label(parameter_name: str, label: str) -> Entry:
    """Returns the entry that `label`, the value of the parameter `parameter_name`, names."""
    try:
        lexer = shlex.shlex(label, posix=True)
        lexer.whitespace_split, lexer.commenters, lexer.escape = True, "", ""  # a Windows path has backslashes
        model_name, *words = list(lexer) or [""]
        augments = [word[1:] for word in words if word.startswith("+")] or ["none"]
        settings = [word.partition("=") for word in words if not word.startswith("+")]
        if not model_name or len(augments) > 1 or not all(separator for _, separator, _ in settings):
            raise WastebenchError("expected MODEL [NAME=VALUE ...] [+AUGMENTATION].")
        model, augmentation = resolve_model_spec(model_name), resolve_augmentation_spec(augments[0])
        values = {name: value for name, _, value in settings}
        _reject_unknown_params([model, augmentation], values)
        entry = _make_entry(model, augmentation, values)
        # The label is stored verbatim.
        if names := [name for component in entry.components for name in component.credentials if name in values]:
            raise WastebenchError(f"{names[0]} is a credential. Set {get_secret_variable(names[0])} instead.")
    except (WastebenchError, ValueError) as error:
        raise WastebenchError(f"--param {parameter_name}: {error}") from error
    return entry


def _deduplicate_entries(entries: Iterable[Entry]) -> list[Entry]:
    """Rejects entries that differ only in a credential, since one would be served the other's results."""
    unique: dict[tuple[str, type], Entry] = {}
    for entry in entries:
        first = unique.get((entry.label, entry.model.cls), entry)
        for earlier, later in zip(first.components, entry.components, strict=True):
            for name, credentials in later.credentials.items():
                if earlier.credentials.get(name) != credentials:
                    raise WastebenchError(
                        f"--param {name} has values that differ only in a credential, which is not part of a run's "
                        "fingerprint. Give one value, or rename the parameter if it holds no credential."
                    )
        unique[entry.label, entry.model.cls] = entry
    return list(unique.values())


def make_augmentation(name: AugmentationName, params: Mapping[str, Any]) -> Augmentation:
    spec = resolve_augmentation_spec(name)
    _reject_unknown_params([spec], params)
    return _make_component(spec, params).build()


def _reject_unknown_params(specs: Sequence[Spec], names: Iterable[str]) -> None:
    valid_names = {name for spec in specs for name in get_parameters(spec)}
    if unknown := sorted(set(names) - valid_names):
        raise WastebenchError(
            f"No selected model or augmentation takes --param {unknown[0]}."
            f"{format_suggestion(unknown[0], valid_names)} "
            f"Valid parameters: {', '.join(sorted(valid_names)) or 'none'}."
        )


def _make_component(spec: Spec, params: Mapping[str, Any]) -> Component:
    """Binds `params` to `spec`, dropping default values and parameters that have no effect."""
    given, values = {}, resolve_params(spec, params)
    for name, parameter in get_parameters(spec).items():
        if name in values and (values[name] != parameter.default or parameter.is_secret):
            given[name] = values[name]
        elif parameter.default is REQUIRED and not (parameter.is_secret and os.environ.get(get_secret_variable(name))):
            is_secret = parameter.is_secret or is_credential(name, REDACTED)
            remedy = f"{name} or the environment variable {get_secret_variable(name)}" if is_secret else f"{name}=VALUE"
            raise WastebenchError(f"{spec.name} needs --param {remedy}.")
    effective = Component(spec, given).values
    component = Component(spec, {name: value for name, value in given.items() if name in effective})
    component.register_credentials()
    return component
