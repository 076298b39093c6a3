import pytest

from wastebench import WastebenchError
from wastebench.execution.planning import resolve_entries


def test_entry_label_overrides_the_shared_settings_of_its_model_only():
    entries, failures = resolve_entries(["colour-rf trees=5 +flips", "colour-rf", "random"], ["none"], {"trees": "7,9"})
    assert [(entry.model.name, entry.augmentation_component.spec.name, entry.params) for entry in entries] == [
        ("colour-rf", "flips", {"trees": 5}),
        ("colour-rf", "none", {"trees": 7}),
        ("colour-rf", "none", {"trees": 9}),
        ("random", "none", {}),
    ]
    assert not failures


def test_equal_entries_are_planned_once():
    entries, _ = resolve_entries(["colour-rf trees=5", "colour-rf"], ["none"], {"trees": 5})
    assert [entry.label for entry in entries] == ["colour-rf trees=5"]


@pytest.mark.parametrize(("model", "params"), [("colour-rf", {"tres": 5}), ("colour-rf tres=5", {})])
def test_unknown_parameter_is_rejected(model, params):
    with pytest.raises(WastebenchError, match=r"--param tres\b.*trees"):
        resolve_entries([model], ["none"], params)
