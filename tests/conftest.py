import os
import random
import shutil
import sys
from itertools import product
from pathlib import Path

import pytest
from hypothesis import settings

import wastebench
from tests.helpers import PLUGIN_FIXTURES, REPOSITORY_ROOT, SHARED_DATA, write_file
from wastebench.datasets.demo import CLASSES, draw_demo_image
from wastebench.datasets.manifest import Manifest, Row
from wastebench.plugin_api.plugin_manager import get_plugin_manager
from wastebench.utils.files import hash_bytes

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def empty_mlflow_store(tmp_path_factory):
    """MLflow takes seconds to create its schema, so most tests start from a copy."""
    from wastebench.tracking.tracker import Tracker

    directory = tmp_path_factory.mktemp("template")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WASTEBENCH_HOME", str(directory))
        patch.delenv("MLFLOW_TRACKING_URI", raising=False)
        assert Tracker().client
    return directory / "mlflow.db"


@pytest.fixture(autouse=True)
def data_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("WASTEBENCH_HOME", str(tmp_path / "home"))
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    (tmp_path / "cwd").mkdir()
    monkeypatch.chdir(tmp_path / "cwd")
    return tmp_path / "home"


@pytest.fixture
def mlflow_store(data_directory, empty_mlflow_store):
    data_directory.mkdir(exist_ok=True)
    shutil.copy(empty_mlflow_store, data_directory)


@pytest.fixture(scope="session")
def shared_data():
    if not SHARED_DATA.is_dir():
        pytest.skip("needs the real images in ../shared/data")
    return SHARED_DATA


@pytest.fixture
def compostnet(shared_data):
    wastebench.fetch_dataset("compostnet", shared_data / "compostnet")


@pytest.fixture
def site_directory(tmp_path, monkeypatch):
    """A directory on the import path of this process and its children."""
    (directory := tmp_path / "site").mkdir()
    monkeypatch.syspath_prepend(directory)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(filter(None, [str(directory), os.environ.get("PYTHONPATH")])))
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    yield directory
    for name, module in list(sys.modules.items()):  # a later test must not get this test's edited copy
        if str(getattr(module, "__dict__", {}).get("__file__")).startswith(str(directory)):
            del sys.modules[name]
    get_plugin_manager.cache_clear()


@pytest.fixture
def register_plugin(site_directory):
    """Gives a module in `site_directory` a `wastebench` entry point."""

    def register(module_name):
        dist_info = site_directory / f"{module_name}-1.dist-info"
        write_file(dist_info / "METADATA", f"Metadata-Version: 2.1\nName: {module_name}\nVersion: 1\n".encode())
        write_file(dist_info / "entry_points.txt", f"[wastebench]\n{module_name} = {module_name}\n".encode())
        os.utime(site_directory)
        get_plugin_manager.cache_clear()

    return register


@pytest.fixture
def install_plugin(site_directory, register_plugin):
    """Installs a copy of tests/fixtures/plugins/NAME.py, and returns the copy so that a test can edit it."""

    def install(module_name):
        for name in (module_name, "base_models"):
            if not (site_directory / f"{name}.py").exists():
                shutil.copy(PLUGIN_FIXTURES / f"{name}.py", site_directory)
        register_plugin(module_name)
        return site_directory / f"{module_name}.py"

    return install


@pytest.fixture
def checkout(tmp_path) -> Path:
    """A checkout with the published manifests and no submissions."""
    root = tmp_path / "clone"
    shutil.copytree(REPOSITORY_ROOT / "datasets", root / "datasets")
    shutil.copytree(REPOSITORY_ROOT / "plugins/suites", root / "plugins/suites")
    (root / "leaderboard/submissions").mkdir(parents=True)
    for name in ("page.toml", "references.bib"):
        shutil.copy(REPOSITORY_ROOT / "leaderboard" / name, root / "leaderboard")
    (root / "README.md").write_text("Before\n<!-- headline -->\n<!-- /headline -->\nAfter\n")
    return root


@pytest.fixture
def event_log(tmp_path, monkeypatch):
    """The directory where `base_models.log_event` writes."""
    (directory := tmp_path / "records").mkdir()
    monkeypatch.setenv("RECORDS", str(directory))
    return directory


@pytest.fixture
def synthetic_compostnet(checkout, tmp_path):
    """Replaces the checkout's compostnet with a few synthetic images, for tests that run without the real ones."""
    rows = []
    for (split, count), label in product({"train": 12, "val": 5, "test": 30, "littered": 5}.items(), CLASSES):
        for index in range(count):
            name = f"{split}/{label}/{index}.png"
            # Some are mislabelled, because the leaderboard rejects predictions that equal the labels.
            drawn_class = min(CLASSES) if index == 0 and split != "train" else label
            file = write_file(tmp_path / "drawn" / name, draw_demo_image(drawn_class, random.Random(f"drawn {name}")))
            rows.append(Row(name, hash_bytes(file.read_bytes()), label, split, name))
    (checkout / "datasets/compostnet/manifest.csv").write_text(Manifest.from_rows(rows).text)
    (checkout / "datasets/compostnet/descriptions.csv").unlink()
    spec = wastebench.DatasetSpec.from_folder(checkout / "datasets/compostnet")
    wastebench.fetch_dataset(spec, tmp_path / "drawn")
    return spec
