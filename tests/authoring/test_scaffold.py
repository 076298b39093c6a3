import shutil
from importlib.util import find_spec

import pytest

import wastebench


@pytest.mark.slow
@pytest.mark.parametrize("template", ["keras", "torch"])
def test_template_passes_the_conformance_checks(template, register_plugin, site_directory):
    if not find_spec(template):
        pytest.skip(f"needs {template}, which is not a dependency")
    shutil.copytree(wastebench.new_plugin(f"my-{template}", template) / "src", site_directory, dirs_exist_ok=True)
    register_plugin(f"my_{template}")
    assert [check for check in wastebench.check_plugin(f"my-{template}") if not check.passed] == []


@pytest.mark.slow
def test_the_head_template_passes_the_conformance_checks(install_plugin, register_plugin, site_directory, monkeypatch):
    install_plugin("small_backbones")
    monkeypatch.setattr("wastebench.authoring.conformance.DEFAULT_BACKBONE", "mean-colour")
    shutil.copytree(wastebench.new_plugin("my-head", "head") / "src", site_directory, dirs_exist_ok=True)
    register_plugin("my_head")
    assert [check for check in wastebench.check_plugin("my-head") if not check.passed] == []
