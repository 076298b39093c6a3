from dataclasses import dataclass, replace
from typing import Annotated, Literal

from wastebench import CodeVersion, ModelSpec, Secret
from wastebench.fingerprint.component import Component
from wastebench.plugin_api.parameters import get_parameters


@dataclass
class Plain:
    epochs: int = 1
    scheme: Literal["frozen", "finetune"] = "frozen"
    rate: float | None = None
    account: Secret | None = None


@dataclass
class Described:
    epochs: Annotated[int, object(), "passes"] = 1
    scheme: Annotated[Literal["frozen", "finetune"], "what is trained"] = "frozen"
    rate: Annotated[float, "learning rate"] | None = None
    account: Annotated[Secret | None, "API key"] = None


def test_descriptions_come_from_annotated_metadata():
    parameters = get_parameters(ModelSpec("model", Described)).values()
    expected = ["passes", "what is trained", "learning rate", "API key"]
    assert [parameter.description for parameter in parameters] == expected


def test_a_redeclared_field_inherits_its_description():
    @dataclass
    class Longer(Described):
        epochs: int = 80

    epochs = get_parameters(ModelSpec("model", Longer))["epochs"]
    assert (epochs.default, epochs.description) == (80, "passes")


def test_descriptions_change_neither_types_nor_the_fingerprint():
    plain, described = (ModelSpec("model", cls, code=CodeVersion({"model": 1})) for cls in (Plain, Described))
    parameters = get_parameters(described)
    assert {name: replace(parameters[name], description="") for name in parameters} == get_parameters(plain)
    assert Component(described, {}).fingerprint == Component(plain, {}).fingerprint
