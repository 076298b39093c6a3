"""Which edits change a run's key and its cache keys."""

import os
import sys
from dataclasses import replace

import pytest

import wastebench
from tests.helpers import write_file
from wastebench import AugmentationSpec, ModelSpec
from wastebench.execution.planning import plan_jobs
from wastebench.fingerprint import import_graph
from wastebench.fingerprint.component import PIXEL_PIPELINE
from wastebench.fingerprint.source_digest import CodeSnapshot
from wastebench.plugin_api.plugin_manager import get_plugin_manager


def plan_job(model, augment="none", **params):
    return plan_jobs([model], ["demo"], [augment], params, 1, "test")[0][0]


def compute_keys(model, augment="none", **params):
    """Return the run key, a feature cache key and the augmentation's config digest."""
    job = plan_job(model, augment, **params)
    return job.fingerprint.key, job.cache_key(["features"], None), job.fingerprint.augmentation.config_digest


@pytest.fixture
def project(site_directory, register_plugin):
    """The project of `plugin new`, which also imports a helper and a library inside a method."""
    wastebench.new_plugin("mine").joinpath("src/mine").rename(site_directory / "mine")
    with (site_directory / "mine/model.py").open("a") as stream:
        stream.write(
            "\n    def later(self):\n        from helpers import deep\n        import boost, absent  # a comment\n"
        )
    for name, text in {
        "helpers/__init__.py": "",
        "helpers/deep.py": "from . import deeper",
        "helpers/deeper.py": "A = 1",
        "helpers/unused.py": "A = 1",
        "mine/weights.json": "[1]",
        "mine/notes.md": "1",
        "boost/__init__.py": "",
        "boost-1.dist-info/METADATA": "Name: boost\nVersion: 1\n",
        "boost-1.dist-info/RECORD": "boost/__init__.py,,\n",
    }.items():
        write_file(site_directory / name, text.encode())
    register_plugin("mine")
    import_graph.get_library_version.cache_clear()
    yield site_directory
    for name in [name for name in sys.modules if name.startswith("mine")]:
        del sys.modules[name]


@pytest.mark.parametrize(
    ("file", "old", "new", "changes_keys"),
    [
        ("mine/model.py", "// 256", "// 255", True),
        ("helpers/deeper.py", "1", "2", True),
        ("mine/weights.json", "1", "2", True),
        ("boost-1.dist-info/METADATA", "Version: 1", "Version: 2", True),
        ("absent.py", "", "A = 1", True),
        ("mine/model.py", "# a comment", "# another comment", False),
        ("mine/__init__.py", 'code_url=""', 'code_url="https://example.org/mine"', False),
        ("mine/__init__.py", 'pretraining="none",', "", False),
        ("helpers/unused.py", "1", "2", False),
        ("mine/notes.md", "1", "2", False),
        ("torch-9.dist-info/METADATA", "", "Name: torch\nVersion: 9\n", False),
    ],
)
def test_only_an_edit_that_can_affect_results_changes_the_keys(file, old, new, changes_keys, project):
    before, built_in = compute_keys("mine"), compute_keys("dinov2-svm")
    text = (project / file).read_text() if old else ""
    assert old in text
    write_file(project / file, text.replace(old, new).encode())
    os.utime(project, (1, 1))  # so that Python invalidates its directory listing
    import_graph.get_library_version.cache_clear()
    assert [old_key != new_key for old_key, new_key in zip(before, compute_keys("mine"), strict=True)] == [
        changes_keys,
        changes_keys,
        False,
    ]
    assert compute_keys("dinov2-svm") == built_in


class Darken:
    def __init__(self, by: float): ...


def test_a_preset_changes_the_run_key_and_the_augmentation_digest():
    light, dark = (compute_keys("random", AugmentationSpec("dark", Darken, preset={"by": by})) for by in (0.1, 0.9))
    assert light[0] != dark[0]
    assert light[2] != dark[2]


@pytest.mark.parametrize("wrap", [lambda path: [path], str], ids=["list of paths", "string"])
def test_the_content_of_a_preset_file_changes_the_augmentation_digest(wrap, tmp_path):
    spec, digests = AugmentationSpec("dark", Darken, preset={"by": wrap(tmp_path / "table")}), set()
    for content in (b"1", b"2"):
        write_file(tmp_path / "table", content)
        digests.add(compute_keys("random", spec)[2])
    assert len(digests) == 2


def test_the_pixel_pipeline_version_changes_the_run_key_and_the_cache_key(monkeypatch):
    before = compute_keys("random")
    monkeypatch.setitem(PIXEL_PIPELINE.numbers, "pixels", -1)
    assert set(compute_keys("random")[:2]).isdisjoint(before)


def test_the_background_images_change_the_augmentation_digest(tmp_path):
    backrep = get_plugin_manager().find_spec(AugmentationSpec, "backrep")
    assert [file.parent.name for file in backrep.code.files] == ["backgrounds"]
    other = replace(backrep, code=replace(backrep.code, files=[write_file(tmp_path / "manifest.csv", b"other")]))
    assert compute_keys("random", other)[2] != compute_keys("random", backrep)[2]


def test_built_in_source_is_not_snapshotted():
    assert plan_job("dinov2-svm", "backrep").entry.sources == {}


def test_a_parameter_without_effect_is_dropped(capsys):
    assert compute_keys("dinov2-svm", epochs=5) == compute_keys("dinov2-svm")
    assert "makes no use of epochs" in capsys.readouterr().err
    assert compute_keys("dinov2-svm", epochs=5, scheme="finetune") != compute_keys("dinov2-svm", scheme="finetune")
    assert compute_keys("dinov2-nn", epochs=5) != compute_keys("dinov2-nn")


def test_a_function_in_the_preset_of_a_versioned_model_changes_its_digest():
    random = get_plugin_manager().find_spec(ModelSpec, "random")
    digests = [CodeSnapshot.from_object(random.cls, {"f": lambda by=by: by}, random.code).digests for by in (1, 1, 2)]
    assert digests[0] == digests[1] != digests[2]
