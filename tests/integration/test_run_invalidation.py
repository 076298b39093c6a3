"""Code or files that change before or during a run never produce a stale result."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import wastebench
from tests.helpers import (
    PLUGIN_FIXTURES,
    make_noise_image,
    read_event_log,
    run_cli,
    write_class_directories,
    write_file,
)
from wastebench import CodeVersion, ModelSpec, WastebenchError
from wastebench.fingerprint import import_graph
from wastebench.plugin_api.plugin_manager import get_plugin_manager

pytestmark = pytest.mark.usefixtures("mlflow_store")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("import_kind", "module_file", "expected_reuse"),
    [("static", "myfeatures.py", [False, True, False]), ("dynamic", "hidden/myfeatures.py", [False, False, False])],
)
def test_editing_a_module_that_a_script_class_imports_invalidates_the_run(import_kind, module_file, expected_reuse):
    for name in ("script_model.py", "base_models.py"):
        shutil.copy(PLUGIN_FIXTURES / name, name)
    outputs = []
    for scale in (1, 1, 2):
        write_file(Path(module_file), f"SCALE = {scale}".encode())
        os.utime(module_file, (10**9, 10**9))  # simulates edits within one second, which a .pyc file misses
        outputs.append(json.loads(subprocess.check_output([sys.executable, "script_model.py", import_kind])))
    reuse, losses = map(list, zip(*outputs, strict=True))
    assert reuse == expected_reuse
    assert losses[0] == losses[1] != losses[2]


@pytest.mark.slow
def test_a_grid_runs_the_planned_code_after_an_edit(install_plugin, event_log):
    install_plugin("source_editor").with_name("edited_module.py").write_text("VALUE = 1")
    # `random` runs in between, so that the plugin's second run has a new process.
    process = run_cli("evaluate", "--model=editor", "--model=random", "--dataset=demo", "--dataset=demo-sample99")
    assert process.returncode == 0, process.stderr
    (result,) = json.loads(run_cli("evaluate", "--model=editor", "--dataset=demo", "--json").stdout)
    assert (read_event_log("values"), result["reused"]) == (["1", "1", "2"], False)


@pytest.fixture
def unload_base_models():
    """A test that edits the module must neither see another test's copy nor leave its own imported."""

    def unload():
        for name in ("mean_model", "base_models"):
            sys.modules.pop(name, None)

    unload()
    yield
    unload()


def test_the_worker_rejects_a_plan_with_another_default(install_plugin, unload_base_models):
    base_file = install_plugin("mean_model").with_name("base_models.py")
    get_plugin_manager().find_spec(ModelSpec, "mean")
    base_file.write_text(base_file.read_text().replace("size: int = 8", "size: int = 9"))
    with pytest.raises(WastebenchError, match=r"the default of size.*Restart Python"):
        wastebench.evaluate("mean", "demo")


def test_the_worker_rejects_a_plan_with_another_library_version(monkeypatch):
    spec = replace(get_plugin_manager().find_spec(ModelSpec, "random"), code=CodeVersion({}, ["scipy"]))
    monkeypatch.setattr(import_graph, "get_library_version", lambda name: "0.0")
    with pytest.raises(WastebenchError, match=r"scipy.*Restart Python"):
        wastebench.evaluate(spec, "demo")


@pytest.mark.slow
def test_a_file_changed_during_a_run_affects_neither_the_cache_nor_later_runs(
    install_plugin, event_log, tmp_path, data_directory
):
    install_plugin("file_replacer")
    image_file = write_class_directories(tmp_path / "d", {"a": 6, "b": 6})[0]
    bias_file = write_file(tmp_path / "extras/bias", b"1")
    arguments = ("evaluate", "--model=replacer", "--dataset", tmp_path / "d", "--param", f"extras={bias_file.parent}")

    def run_with_replacement(file, content):
        original = file.read_bytes()
        variables = {"TARGET_FILE": str(file), "REPLACEMENT_FILE": str(write_file(tmp_path / "new", content))}
        process = run_cli(*arguments, env=os.environ | variables)
        file.write_bytes(original)
        return process.stderr

    assert "reused or submitted" in run_with_replacement(bias_file, b"2")
    assert not list(data_directory.glob("cache/*/*.npz"))
    assert f"{image_file} has changed" in run_with_replacement(image_file, make_noise_image(99))
    assert not json.loads(run_cli(*arguments, "--json").stdout)[0]["reused"]


def test_force_discards_the_checkpoints_of_a_failed_attempt(install_plugin, event_log):
    install_plugin("failing_checkpointer")
    for force in (False, False, True):
        with pytest.raises(wastebench.EvaluationError):
            wastebench.evaluate("failing", "demo", force=force)
    assert read_event_log("checkpoint_counts") == ["0", "1", "0"]
