"""`models`: lists the installed models, backbones, heads, augmentations and suites."""

from dataclasses import dataclass, replace
from typing import Any

from ..fingerprint.parameter_values import serialize_value
from ..fingerprint.secret_values import list_credentials
from ..plugin_api.parameters import REQUIRED, Parameter, Secret, get_parameters, get_secret_variable
from ..plugin_api.plugin_manager import get_plugin_manager, load_plugin_index
from ..plugin_api.specs import AugmentationSpec, BackboneSpec, HeadSpec, ModelSpec, Spec, SuiteSpec
from ..utils.credentials import redact_value
from ..utils.errors import format_error


@dataclass(frozen=True)
class Overview:
    models: list[dict[str, Any]]
    augmentations: list[dict[str, Any]]
    suites: list[str]
    not_installed: list[dict[str, Any]]
    problems: list[str]
    backbones: list[dict[str, Any]]
    heads: list[dict[str, Any]]


def models(name: str | None = None) -> Overview:
    """Describes what is installed, the registry's plugins that are not, and any plugin errors.

    The models include every BACKBONE-HEAD pair, and `name` if it combines backbones or is a Hugging Face id.
    """
    plugin_manager = get_plugin_manager()
    problems = [
        f"{plugin} failed to load: {cause}" for plugin, cause in plugin_manager.failures.items()
    ] + plugin_manager.list_conflicts()

    def describe_specs(specs: list[Any]) -> list[dict[str, Any]]:
        descriptions = []
        for spec in specs:
            try:
                descriptions.append(_describe_spec(spec))
            except Exception as error:
                problems.append(f"Can't read the parameters of {spec.name}: {format_error(error)}")
        return descriptions

    registry = load_plugin_index()
    specs, backbones = plugin_manager.list_specs(ModelSpec), plugin_manager.list_specs(BackboneSpec)
    if (
        name
        and name not in {spec.name for spec in specs}
        and ("/" in name or plugin_manager.get_provider(ModelSpec, name))
    ):
        specs.append(replace(plugin_manager.find_spec(ModelSpec, name), name=name))
    models_by_name = {model["name"]: model for model in describe_specs(specs)}
    return Overview(
        list(models_by_name.values()),
        describe_specs(plugin_manager.list_specs(AugmentationSpec)),
        [spec.name for spec in plugin_manager.list_specs(SuiteSpec)],
        [
            plugin
            for plugin in registry
            if not all(plugin_manager.get_provider(ModelSpec, name) for name in plugin["models"])
        ],
        problems,
        [_describe_backbone(backbone) for backbone in backbones],
        [_describe_head(head, backbones, models_by_name) for head in plugin_manager.list_specs(HeadSpec)],
    )


def _describe_backbone(backbone: BackboneSpec) -> dict[str, Any]:
    return {
        "name": backbone.name,
        "description": backbone.description,
        "checkpoint": str(backbone.checkpoint or ""),
        "size": backbone.size,
        "pooling": backbone.pooling,
        "pretraining": backbone.pretraining,
        "fine_tunes": bool(backbone.keras),
    }


def _describe_head(head: HeadSpec, backbones: list[BackboneSpec], models: dict[str, Any]) -> dict[str, Any]:
    models_by_backbone = {spec.name: model for spec in backbones if (model := models.get(f"{spec.name}-{head.name}"))}
    params: dict[str, Any] = next((model["params"] for model in models_by_backbone.values()), {})
    return {"name": head.name, "description": head.description, "backbones": list(models_by_backbone), "params": params}


def _describe_default(parameter: Parameter) -> Any:
    name, default = parameter.name, parameter.default
    if parameter.is_secret:
        variables = (*(default.variables if isinstance(default, Secret) else ()), get_secret_variable(name))
        return " or ".join(f"${variable}" for variable in variables)
    if default is REQUIRED:
        return "(required)"
    return redact_value(name, serialize_value(default)) if list_credentials(name, default) else default


def _describe_spec(spec: Spec) -> dict[str, Any]:
    params = {
        name: {
            "type": parameter.type_name,
            "default": _describe_default(parameter),
            "description": parameter.description,
        }
        for name, parameter in get_parameters(spec).items()
    }
    return {"name": spec.name, "description": spec.description, "family": getattr(spec, "family", ""), "params": params}
