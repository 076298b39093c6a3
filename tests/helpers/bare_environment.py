"""Runs an export's README in an environment that has only its runtime, NumPy and Pillow."""

import os
import re
import subprocess
import sysconfig
import venv
from importlib.metadata import distribution
from pathlib import Path

from packaging.requirements import Requirement


def _iterate_distributions(name):
    yield (package := distribution(name))
    for requirement in map(Requirement, package.requires or ()):
        if not requirement.marker or requirement.marker.evaluate({"extra": ""}):
            yield from _iterate_distributions(requirement.name)


def run_readme(export_directory: Path, image_files, temporary_directory: Path, options=()):
    """Returns the labels and probabilities that the README's code prints. Libraries are linked, not downloaded."""
    readme, environment = (
        (export_directory / "README.md").read_text(encoding="utf-8"),
        temporary_directory / f"bare-{export_directory.name}",
    )
    if not environment.exists():
        venv.create(environment, symlinks=True)
        site = Path(sysconfig.get_path("purelib", "venv", {"base": environment}))
        for name in re.search(r"`pip install (.+?)`", readme)[1].split():
            for package in _iterate_distributions(name):
                for top_level_name in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
                    if not (site / top_level_name).exists():
                        (site / top_level_name).symlink_to(package.locate_file(top_level_name))
    code = re.search(r"```python\n(.+?)\n```", readme, re.DOTALL)[1]
    isolation_check = (
        "import importlib.util as u; assert not any(map(u.find_spec, ['wastebench', 'tensorflow', 'onnx']))\n"
    )
    command = [
        environment / "bin/python",
        "-I",
        "-X",
        "utf8",
        "-c",
        isolation_check + code,
        *options,
        *map(os.path.abspath, image_files),
    ]
    process = subprocess.run(command, cwd=export_directory, capture_output=True, encoding="utf-8", check=False)
    assert process.returncode == 0, process.stderr
    return parse_client_output(process.stdout)


def parse_client_output(text):
    rows = [line.split("\t") for line in text.splitlines()]
    return [row[0] for row in rows], [float(row[1].removesuffix("%")) / 100 for row in rows]
