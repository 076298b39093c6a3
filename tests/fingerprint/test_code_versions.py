"""A fixed `CodeVersion` covers only the package that declares it."""

import sys
from dataclasses import replace
from importlib import import_module

import pytest

from tests.helpers import PLUGIN_FIXTURES
from wastebench import CodeVersion, ModelSpec, find_backbone
from wastebench.fingerprint.component import Component
from wastebench.plugin_api.plugin_manager import get_plugin_manager
from wastebench_plugins import versions
from wastebench_plugins.adapters import SklearnModel

SOURCE = (PLUGIN_FIXTURES / "transfer_head.py").read_text()


@pytest.fixture
def compute_fingerprint(install_plugin):
    def compute_fingerprint(get_spec, source=SOURCE):
        sys.modules.pop("transfer_head", None)
        install_plugin("transfer_head").write_text(source)
        return Component(get_spec(import_module("transfer_head")), {}).fingerprint

    yield compute_fingerprint
    sys.modules.pop("transfer_head", None)


def find_head(_):
    return get_plugin_manager().find_spec(ModelSpec, "mobilenetv2-scaled")


def replace_class(plugin):
    return replace(get_plugin_manager().find_spec(ModelSpec, "majority"), cls=plugin.ScaledMajority)


def subclass_in_versioned_package(plugin):
    return ModelSpec("child", type("Child", (plugin.ScaledMajority,), {}), code=CodeVersion({"child": 1}))


@pytest.mark.parametrize("get_spec", [find_head, replace_class, subclass_in_versioned_package])
def test_edit_outside_the_declaring_package_changes_the_fingerprint(compute_fingerprint, get_spec):
    original = compute_fingerprint(get_spec)
    assert compute_fingerprint(get_spec, SOURCE + "# a comment\n") == original
    assert (
        compute_fingerprint(get_spec, SOURCE.replace("SCALE = 1", "SCALE = 2")).config_digest != original.config_digest
    )


@pytest.mark.parametrize(("arguments", "is_covered"), [("{'scaled': 1}", True), ("{}, ['scipy']", False)])
def test_head_is_covered_only_by_a_version_number_from_its_package(compute_fingerprint, arguments, is_covered):
    source = f"{SOURCE}\nScaledBayes.code = NaiveBayes.code | wastebench.CodeVersion({arguments})\n"
    edited = source.replace("SCALE = 1", "SCALE = 2")
    assert (compute_fingerprint(find_head, source) == compute_fingerprint(find_head, edited)) == is_covered


def test_built_in_code_counts_by_version_and_not_by_source(compute_fingerprint, monkeypatch):
    original = compute_fingerprint(find_head)
    assert not [name for name in original.code if name.startswith("wastebench_plugins")]
    monkeypatch.setattr(versions, "BASELINES", CodeVersion({"baselines": 99}))
    assert compute_fingerprint(find_head).config_digest != original.config_digest


def test_adapter_subclass_records_the_libraries_of_the_adapter():
    class Estimator(SklearnModel):
        pass

    assert "scikit-learn" in Component(ModelSpec("estimator", Estimator), {}).fingerprint.libraries


def test_backbone_derived_from_a_built_in_depends_on_the_replaced_function(compute_fingerprint):
    def get_spec(plugin):
        backbone = replace(find_backbone("vgg19"), keras=plugin.ScaledBayes.features)
        return plugin.NaiveBayes.over("derived-nb", [backbone])

    assert (
        compute_fingerprint(get_spec).config_digest
        != compute_fingerprint(get_spec, SOURCE.replace("SCALE = 1", "SCALE = 2")).config_digest
    )
