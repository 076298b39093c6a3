import shutil

import pytest

import wastebench
from tests.helpers import make_noise_image, write_file
from wastebench import WastebenchError
from wastebench.plugin_api.plugin_manager import get_plugin_manager


@pytest.fixture
def mean_class(mlflow_store, install_plugin):
    install_plugin("unsafe_pickler")
    return get_plugin_manager().find_spec(wastebench.ModelSpec, "mean").cls


@pytest.fixture
def image_file(tmp_path):
    return write_file(tmp_path / "new.png", make_noise_image(0))


@pytest.mark.slow
def test_a_foreign_run_is_unpickled_only_with_trust(mean_class, image_file, data_directory, tmp_path, monkeypatch):
    class Notebook(mean_class): ...

    safe_id, unsafe_id, notebook_id = (
        result.run_id for result in wastebench.evaluate(["mean", "unsafe", Notebook], "demo")
    )
    shutil.copytree(data_directory / "runs", tmp_path / "other/runs", ignore=shutil.ignore_patterns("written-here"))
    monkeypatch.setenv("WASTEBENCH_HOME", str(tmp_path / "other"))
    expected = wastebench.predict(safe_id, image_file)[0]["probabilities"]
    for run_id, description in ((unsafe_id, "subprocess.run"), (notebook_id, "its class")):
        with pytest.raises(WastebenchError, match=f"would unpickle {description}"):
            wastebench.predict(run_id, image_file)
        assert wastebench.predict(run_id, image_file, trust=True)[0]["probabilities"] == expected


def test_a_stored_class_that_imports_a_removed_module_names_the_remedy(mean_class, image_file):
    class Notebook(mean_class):
        def predict_proba(self, images):
            if getattr(self, "is_loaded", False):
                __import__("wastebench.contract.images")
            return super().predict_proba(images)

        def use_cache(self, cache):
            self.is_loaded = True

    (result,) = wastebench.evaluate(Notebook, "demo")
    with pytest.raises(WastebenchError, match=r"imports from wastebench\.contract,.*registers the model 'Notebook'"):
        wastebench.predict(result.run_id, image_file)
    assert [run["metrics"]["test"] for run in wastebench.list_runs()] == [result.metrics]
