"""The built wheel, and docs/tutorial.md run from it."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile

import pytest

import wastebench
from tests.helpers import REPOSITORY_ROOT

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    source = tmp_path_factory.mktemp("source")
    for name in ("wastebench", "plugins", "datasets", "leaderboard"):
        shutil.copytree(REPOSITORY_ROOT / name, source / name)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(REPOSITORY_ROOT / name, source)
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation"], cwd=source, check=True, capture_output=True
    )
    return next(source.glob("dist/*.whl"))


def test_wheel_contains_every_file_in_wastebench_packages(wheel):
    names = set(zipfile.ZipFile(wheel).namelist())
    assert all(name.startswith("wastebench") for name in names)
    for directory, package in (
        ("wastebench", "wastebench"),
        ("plugins", "wastebench_plugins"),
        ("datasets", "wastebench_datasets"),
    ):
        files = [file for file in (REPOSITORY_ROOT / directory).rglob("*.*") if "__pycache__" not in file.parts]
        assert {f"{package}/{file.relative_to(REPOSITORY_ROOT / directory).as_posix()}" for file in files} <= names


def test_the_tutorial_runs_from_a_wheel_into_a_fresh_checkout(
    wheel, synthetic_compostnet, checkout, mlflow_store, tmp_path
):
    environment = tmp_path / "venv"
    venv.create(environment, with_pip=True)
    # Link this environment's dependencies, which take minutes to install, but not its wastebench.
    dependencies = tmp_path / "dependencies"
    dependencies.mkdir()
    for entry in os.scandir(sysconfig.get_path("purelib")):
        if "wastebench" not in entry.name:
            (dependencies / entry.name).symlink_to(entry.path)
    site = next(environment.glob("lib/*/site-packages"))
    (site / "dependencies.pth").write_text(str(dependencies))
    wastebench.evaluate("random", synthetic_compostnet, seeds=3)
    wastebench.submit("random", repo=checkout)
    blocks = re.findall(r"```(sh|python)\n(.*?)```", (REPOSITORY_ROOT / "docs/tutorial.md").read_text(), re.DOTALL)
    steps = [code if kind == "sh" else f"cat > {code.split()[1]} <<'END'\n{code}END\n" for kind, code in blocks]
    setup = f"""pip install --no-deps {wheel}
        (cd .. && wastebench report dinov2-svm --dataset compostnet > outside.md)
        cp {synthetic_compostnet.manifest} {site}/wastebench_datasets/compostnet/
    """
    variables = {"PATH": f"{environment}/bin{os.pathsep}{os.environ['PATH']}", "PYTHONPATH": ""}
    completed = subprocess.run(
        ["bash", "-e", "-c", setup + "".join(steps)],
        cwd=checkout,
        env=os.environ | variables,
        capture_output=True,
        text=True,
    )
    assert completed.returncode == 0, completed.stderr
    assert (site / "wastebench_plugins").is_dir()
    assert wastebench.build_leaderboard(checkout) == 2
    assert "`mobilenetv2-lr` ✓" in (tmp_path / "outside.md").read_text()
    assert "`myplugin`" in (checkout / "leaderboard/README.md").read_text()
