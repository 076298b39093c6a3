"""The commands `models` and `plugin`."""

from typing import TYPE_CHECKING, Any

import wastebench

from ..utils.errors import WastebenchError, format_suggestion
from .options import add_command, add_command_group, parse_params
from .printing import print_json, print_list, print_table

if TYPE_CHECKING:
    from ..api.models import Overview


def add_commands(commands: Any) -> None:
    add = add_command(commands, "models", run_models, "list models, backbones, heads and augmentations")
    add("name", nargs="?", help="explain this one and each of its parameters")
    add("--json")

    plugin_commands = add_command_group(commands, "plugin", "create or check a plugin")
    add = add_command(plugin_commands, "new", run_plugin_new, "write an installable plugin project into ./NAME")
    add("name", help="the name of the project and of its model or head")
    add(
        "--template",
        choices=["sklearn", "keras", "torch", "head"],
        default="sklearn",
        help="a model in that framework, or a scikit-learn head for every backbone (default: sklearn)",
    )

    add = add_command(plugin_commands, "check", run_plugin_check, "test a model against the plugin contract")
    add("name", help="an installed model or head")
    add("--param", help="set a parameter of the model for the check")


def run_models(name: str | None, as_json: bool) -> None:
    overview = wastebench.models(name)
    if as_json:
        print_json(overview)
    elif name:
        _print_details(overview, name)
    else:
        _print_overview(overview)


def run_plugin_new(name: str, template: str) -> None:
    directory = wastebench.new_plugin(name, template)
    print(f"Wrote {directory}. Next:\n  pip install -e ./{directory}\n  wastebench plugin check {name}")


def run_plugin_check(name: str, params: list[str]) -> None:
    checks = wastebench.check_plugin(name, parse_params(params))
    print_table([("ok" if check.passed else "FAILED", check.name, check.detail) for check in checks])
    if not all(check.passed for check in checks):
        raise WastebenchError(f"{name} violates the plugin contract.")


def _print_overview(overview: Overview) -> None:
    combined_names = {f"{backbone}-{head['name']}" for head in overview.heads for backbone in head["backbones"]}
    _print_specs("model", [model for model in overview.models if model["name"] not in combined_names])
    if overview.backbones and overview.heads:
        _print_backbones_and_heads(overview)
    _print_specs("augmentation", overview.augmentations)
    print(f"Suites: {', '.join(overview.suites)}\n`wastebench models NAME` explains each parameter.")
    install_hints = [
        f"{', '.join(plugin['models'])}: {plugin['description']}\n    pip install {plugin['install']}"
        for plugin in overview.not_installed
    ]
    print_list("In the registry but not installed (third-party code: review it first)", install_hints)
    print_list("Problems", overview.problems)


def _print_specs(title: str, specs: list[dict[str, Any]]) -> None:
    rows = [(spec["name"], spec["description"], " ".join(spec["params"])) for spec in specs]
    print_table(rows, (title, "description", "parameters"))
    print()


def _print_backbones_and_heads(overview: Overview) -> None:
    rows = [
        (spec["name"], spec["description"], spec["checkpoint"].partition("@")[0], "yes" if spec["fine_tunes"] else "no")
        for spec in overview.backbones
    ]
    print_table(rows, ("backbone", "description", "checkpoint", "fine-tunes"))
    print()
    common_params = set.intersection(*(set(head["params"]) for head in overview.heads))
    heads = []
    for head in overview.heads:
        is_restricted = len(head["backbones"]) < len(overview.backbones)
        description = head["description"] + (f" ({', '.join(head['backbones'])} only)" if is_restricted else "")
        params = [name for name in head["params"] if name not in common_params]
        heads.append(head | {"description": description, "params": params})
    _print_specs("head", heads)
    print("A model is also BACKBONE-HEAD, BACKBONE+BACKBONE-HEAD or, from Hugging Face, OWNER/NAME:HEAD. All take:")
    print(f"  {' '.join(sorted(common_params))}\n")


def _print_details(overview: Overview, name: str) -> None:
    specs = {
        spec["name"]: spec for spec in (*overview.backbones, *overview.heads, *overview.augmentations, *overview.models)
    }
    if name not in specs:
        raise WastebenchError(f"Unknown model or augmentation {name!r}.{format_suggestion(name, specs)}")
    spec = specs[name]
    print(f"{name}: {spec['description']}\n")
    if "params" in spec:
        rows = [
            (key, param["type"], str(param["default"]), param["description"]) for key, param in spec["params"].items()
        ]
        print_table(rows, ("parameter", "type", "default", "description"))
    else:
        print_table([(key, str(value)) for key, value in spec.items() if key not in ("name", "description")])
