"""Loads installed plugins and the plugin index. A broken plugin is recorded in `failures` and skipped."""

import re
import sys
import tomllib
from collections import defaultdict
from collections.abc import Sequence
from contextlib import redirect_stdout, suppress
from functools import cache
from importlib import metadata, resources
from itertools import product
from typing import Any

import pluggy

from ..utils.console import print_notice
from ..utils.errors import WastebenchError, format_error, format_suggestion
from . import hooks
from .candidates import CandidateSpec, SearchTask
from .specs import AugmentationSpec, BackboneSpec, DatasetSpec, HeadSpec, ModelSpec, SuiteSpec

type AnySpec = ModelSpec | BackboneSpec | HeadSpec | AugmentationSpec | DatasetSpec | SuiteSpec
KINDS: dict[type, tuple[str, str]] = {
    ModelSpec: ("model", "`wastebench models` lists them"),
    BackboneSpec: ("backbone", "`wastebench models` lists them, or give a Hugging Face id as OWNER/NAME:HEAD"),
    HeadSpec: ("head", "`wastebench models` lists them"),
    AugmentationSpec: ("augmentation", "`wastebench models` lists them"),
    DatasetSpec: ("dataset", "`wastebench datasets list` lists them, or give a path"),
    SuiteSpec: ("suite", "Give a suite's name or a TOML file"),
}
NAME_PATTERN = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.+-]{0,79}")
# A model's name may also be BACKBONE+BACKBONE:HEAD, where a backbone may be OWNER/NAME@REVISION. It is not a file name.
_NAME_SEGMENT = r"[A-Za-z0-9][A-Za-z0-9_.+@:-]{0,199}"
MODEL_NAME_PATTERN = re.compile(rf"{_NAME_SEGMENT}(/{_NAME_SEGMENT}){{0,4}}")
# Strict, because `install` is shown as a command for the user to paste.
_URL = r"https://[\w.-]+/[\w./@+-]*"
REGISTRY_FIELDS = {
    "name": NAME_PATTERN.pattern,
    "description": r"[ -~]{1,120}",
    "url": _URL,
    "install": rf"git\+{_URL}|{NAME_PATTERN.pattern}",
}


class BrokenPluginError(WastebenchError):
    """A name is unknown, and a plugin that might provide it failed to load."""


def _check_name(kind: type, name: str) -> None:
    allowed_symbols = {BackboneSpec: "_ . -", HeadSpec: "_ ."}.get(kind, "_ . + -")  # + and - join model names
    if not NAME_PATTERN.fullmatch(name) or {"+", "-"} & (set(name) - set(allowed_symbols)):
        raise WastebenchError(f"{name!r} is not a name: use letters, digits and {allowed_symbols}")


class PluginManager:
    def __init__(self) -> None:
        self.failures: dict[str, str] = {}
        self._registrations: dict[type, dict[str, list[tuple[str, Any]]]] = {kind: defaultdict(list) for kind in KINDS}
        self._distributions: dict[str, str] = {}  # by third-party plugin: its distribution's name and version
        self._unlisted_backbones: dict[str, BackboneSpec | None] = {}
        self._manager = pluggy.PluginManager("wastebench")
        self._manager.add_hookspecs(hooks)
        initial_modules = set(sys.modules)
        for entry_point in metadata.entry_points(group="wastebench"):
            plugin = f"{entry_point.name} ({entry_point.dist.name})" if entry_point.dist else entry_point.name
            if entry_point.dist and entry_point.dist.name != "wastebench":
                self._distributions[plugin] = f"{entry_point.dist.name} {entry_point.dist.version}"
            try:
                with redirect_stdout(sys.stderr):
                    self._register_plugin(plugin, entry_point.load())
            except (Exception, SystemExit) as error:
                self.failures[plugin] = format_error(error)
        self._complete_registered_heads()
        self.imported_modules = sys.modules.keys() - initial_modules

    def _complete_registered_heads(self) -> None:
        """Runs once all plugins are loaded, since one of them implements `wastebench_estimator_head`."""
        heads = self._registrations[HeadSpec]
        for name in list(heads):
            for plugin, head in heads.pop(name):
                try:
                    completed = self.complete_head(head)
                except Exception as error:
                    self.failures[plugin] = format_error(error)
                else:
                    heads[name].append((plugin, completed))

    def complete_head(self, head: HeadSpec) -> HeadSpec:
        completed = head if head.over else self._manager.hook.wastebench_estimator_head(head=head)
        if completed is None:
            raise WastebenchError("No plugin implements wastebench_estimator_head. Reinstall wastebench.")
        _check_name(HeadSpec, completed.name)
        return completed

    def combine(self, backbones: Sequence[str], head: HeadSpec) -> ModelSpec:
        """Return the model of the complete `head` on the concatenated features of `backbones`."""
        assert head.over
        joined = "+".join(backbones)
        name = f"{joined}{':' if '/' in joined else '-'}{head.name}"
        if len(set(backbones)) < len(backbones):
            raise WastebenchError(f"{name!r} has one backbone twice. Name two different ones.")
        return head.over(name, [self.find_spec(BackboneSpec, backbone) for backbone in backbones])

    def _register_plugin(self, plugin: str, module: object) -> None:
        self._manager.register(module, plugin)
        other_plugins = [other for other in self._manager.get_plugins() if other is not module]
        provided_specs = []
        for kind, (kind_name, _) in KINDS.items():
            for specs in self._manager.subset_hook_caller(f"wastebench_{kind_name}s", other_plugins)():
                for spec in specs:
                    if not isinstance(spec, kind):
                        raise TypeError(f"wastebench_{kind_name}s must return {kind.__name__} objects, not {spec!r}")
                    provided_specs.append((kind, spec))
        self._register_specs(plugin, provided_specs)

    def _register_specs(self, plugin: str, provided_specs: list[tuple[type, Any]]) -> None:
        for kind, spec in provided_specs:
            _check_name(kind, spec.name)
        for kind, spec in provided_specs:
            self._registrations[kind][spec.name].append((plugin, spec))

    def list_specs[S: AnySpec](self, kind: type[S]) -> list[S]:
        """Return the specs of `kind`. Models include every compatible pair of a backbone and a head."""
        specs = [registrations[0][1] for registrations in self._registrations[kind].values() if len(registrations) == 1]
        if kind is ModelSpec:
            for backbone, head in product(self.list_specs(BackboneSpec), self.list_specs(HeadSpec)):
                if f"{backbone.name}-{head.name}" not in self._registrations[kind]:
                    with suppress(WastebenchError):
                        specs.append(self.combine([backbone.name], head))
        return specs

    def list_candidates(self, task: SearchTask) -> list[CandidateSpec]:
        """Return every plugin's candidates for `task`. A plugin whose hook fails is reported and skipped."""
        candidates = []
        for plugin, module in self._manager.list_name_plugin():
            other_plugins = [other for other in self._manager.get_plugins() if other is not module]
            try:
                with redirect_stdout(sys.stderr):
                    results = self._manager.subset_hook_caller("wastebench_candidates", other_plugins)(task=task)
                    specs = [spec for result in results for spec in result]
                if invalid := [spec for spec in specs if not isinstance(spec, CandidateSpec)]:
                    raise TypeError(f"wastebench_candidates must return CandidateSpec objects, not {invalid[0]!r}")
                candidates += specs
            except Exception as error:
                print_notice(f"Skipping the candidates of {plugin}: {format_error(error)}")
        return candidates

    def get_provider(self, kind: type, name: str) -> str:
        """Return the plugins that provide `name`, or "" if none is installed. Makes no network request."""
        if kind is ModelSpec and (parts := self._split_model_name(name)):
            backbones, head = parts
            providers = [self._get_backbone_provider(backbone) for backbone in backbones]
            if not all(providers):
                return ""
            return " and ".join(dict.fromkeys([*providers, self.get_provider(HeadSpec, head)]))
        return " and ".join(plugin for plugin, _ in self._registrations[kind].get(name, ()))

    def list_distributions(self, model: str, augmentation: str) -> list[str]:
        """Return the installed third-party distributions that provide an entry's parts, as "NAME VERSION"."""
        backbones, head = self._split_model_name(model) or ([], "")
        parts = [(ModelSpec, model), (HeadSpec, head), (AugmentationSpec, augmentation)]
        parts += [(BackboneSpec, backbone) for backbone in backbones]
        plugins = {plugin for kind, name in parts for plugin, _ in self._registrations[kind].get(name, ())}
        return sorted({self._distributions[plugin] for plugin in plugins & self._distributions.keys()})

    def _get_backbone_provider(self, name: str) -> str:
        return self.get_provider(BackboneSpec, name) or ("a hub" if "/" in name else "")

    def list_conflicts(self) -> list[str]:
        return [
            self._describe_conflict(kind, name)
            for kind, names in self._registrations.items()
            for name, registrations in names.items()
            if len(registrations) > 1
        ]

    def _describe_conflict(self, kind: type, name: str) -> str:
        return f"The {KINDS[kind][0]} {name!r} is claimed by {self.get_provider(kind, name)}. Uninstall or rename one."

    def find_spec[S: AnySpec](self, kind: type[S], name: str) -> S:
        registrations = self._registrations[kind].get(name, [])
        if len(registrations) == 1:
            return registrations[0][1]
        if registrations:
            raise WastebenchError(self._describe_conflict(kind, name))
        if kind is ModelSpec and (spec := self._compose_model_spec(name)):
            return spec
        if kind is BackboneSpec and (spec := self._find_unlisted_backbone(name)):
            return spec
        kind_name, remedy = KINDS[kind]
        known_names = [*self._registrations[kind], *(spec.name for spec in self.list_specs(kind))]
        message = f"Unknown {kind_name} {name!r}.{format_suggestion(name, known_names)} {remedy}."
        if self.failures:
            causes = "; ".join(f"{plugin}: {cause}" for plugin, cause in self.failures.items())
            raise BrokenPluginError(f"{message} It may belong to a plugin that failed to load: {causes}")
        raise WastebenchError(message)

    def find_loader_spec(self, name: str) -> ModelSpec | None:
        """Return a spec that loads the saved model `name`, even if its backbone is not installed or reachable."""
        if parts := self._split_model_name(name):
            head = self.find_spec(HeadSpec, parts[1])
            return ModelSpec(name, head.cls, environment=head.environment)
        return self.find_spec(ModelSpec, name) if name in self._registrations[ModelSpec] else None

    def _split_model_name(self, name: str) -> tuple[list[str], str] | None:
        """Split `name` into backbone names and a head name. Return None for a registered model or an invalid name."""
        backbones, _, head = name.rpartition(":" if ":" in name or "/" in name else "-")
        if name in self._registrations[ModelSpec] or not backbones or head not in self._registrations[HeadSpec]:
            return None
        return (backbones.split("+"), head) if MODEL_NAME_PATTERN.fullmatch(name) else None

    def _compose_model_spec(self, name: str) -> Any:
        if not (parts := self._split_model_name(name)):
            if "/" in name and MODEL_NAME_PATTERN.fullmatch(name):
                heads, example = ", ".join(self._registrations[HeadSpec]), f"{name.partition(':')[0]}:HEAD"
                raise WastebenchError(f"{name!r} needs a head: write {example}, where HEAD is one of {heads}.")
            return None
        names, head = parts
        if len(names) == 1 and ":" not in name and names[0] not in self._registrations[BackboneSpec]:
            return None
        return self.combine(names, self.find_spec(HeadSpec, head))

    def _find_unlisted_backbone(self, name: str) -> Any:
        if name not in self._unlisted_backbones:
            self._unlisted_backbones[name] = self._manager.hook.wastebench_backbone_named(name=name)
        return self._unlisted_backbones[name]


@cache
def get_plugin_manager() -> PluginManager:
    return PluginManager()


def get_modules_imported_by_loading() -> set[str]:
    """Return the modules that loading the plugins imported into this process, without loading them."""
    return get_plugin_manager().imported_modules if get_plugin_manager.cache_info().currsize else set()


@cache
def get_built_in_packages() -> frozenset[str]:
    """Return the top-level packages of the plugins in wastebench's own distribution."""
    entry_points = metadata.distribution("wastebench").entry_points.select(group="wastebench")
    return frozenset(entry_point.module.partition(".")[0] for entry_point in entry_points)


def find_backbone(name: str) -> BackboneSpec:
    """Return the backbone `name`, which is registered by a plugin or on a model hub."""
    return get_plugin_manager().find_spec(BackboneSpec, name)


def load_plugin_index() -> list[dict[str, Any]]:
    """Return the third-party plugins listed in the registry.toml that ships with the built-in plugins."""
    (package,) = get_built_in_packages()
    return parse_plugin_index((resources.files(package) / "registry.toml").read_text(encoding="utf-8"))


def parse_plugin_index(text: str) -> list[dict[str, Any]]:
    """Parse and validate the plugin index, the content of registry.toml."""
    registry = tomllib.loads(text)
    plugins = registry.get("plugin", [])
    if registry.get("format") != 1 or registry.keys() - {"format", "plugin"}:
        raise WastebenchError("registry.toml must contain only `format = 1` and [[plugin]] tables.")
    model_names: set[str] = set()
    for plugin in plugins:
        location = f"registry.toml, plugin {plugin.get('name')!r}"
        if plugin.keys() != {*REGISTRY_FIELDS, "models"}:
            raise WastebenchError(f"{location}: it needs exactly {', '.join(REGISTRY_FIELDS)} and models.")
        for field, pattern in REGISTRY_FIELDS.items():
            if not re.fullmatch(pattern, str(plugin[field])):
                raise WastebenchError(f"{location}: {plugin[field]!r} is not a valid {field}.")
        names = plugin["models"]
        if not names or not isinstance(names, list) or not all(NAME_PATTERN.fullmatch(str(name)) for name in names):
            raise WastebenchError(f"{location}: models must be a list of names.")
        if duplicates := model_names & set(names):
            raise WastebenchError(f"{location}: {min(duplicates)!r} belongs to another plugin.")
        model_names |= set(names)
    return plugins
