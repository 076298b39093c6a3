"""Runs every code block of docs/experiments.md, with a small backbone and small datasets."""

import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.helpers import REPOSITORY_ROOT, write_class_directories
from wastebench.cli.main import main

DATASET_CLASSES = {
    "compostnet": ["cardboard", "compost", "glass", "metal", "paper", "plastic", "trash"],
    "sekar": ["organic", "recyclable"],
}


def write_tinted_dataset(directory, class_names, first_seed):
    sizes = {"train": 6, "val": 2, "test": 2}
    counts = {f"{split}/{name}": count for split, count in sizes.items() for name in class_names}
    for file in write_class_directories(directory, counts, first_seed):
        tint = tuple(np.random.default_rng(list(file.parent.name.encode())).integers(256, size=3))
        with Image.open(file) as image:
            Image.blend(image, Image.new("RGB", image.size, tint), 0.4).save(file)


@pytest.mark.slow
def test_the_page_runs(install_plugin, register_plugin, site_directory, mlflow_store, capsys):
    install_plugin("small_backbones")
    text = (REPOSITORY_ROOT / "docs/experiments.md").read_text().replace("mobilenetv2", "mean-colour")
    text = text.replace("--seeds 3", "--seeds 2").replace("seeds=3", "seeds=2").replace("\\\n", "")
    for index, (name, class_names) in enumerate(DATASET_CLASSES.items()):
        write_tinted_dataset(Path(f"small-{name}"), class_names, first_seed=1000 * index)
        text = text.replace(name, f"./small-{name}")
    for language, code in re.findall(r"```(sh|python)\n(.*?)```", text, re.DOTALL):
        if language == "sh":
            for program, *arguments in map(shlex.split, code.splitlines()):
                if program == "pip":  # tests/integration/test_packaging.py runs the real one
                    project = Path(arguments[-1])
                    shutil.copytree(project / "src", site_directory, dirs_exist_ok=True)
                    register_plugin(project.name)
                else:
                    assert main(arguments) == 0, (arguments, capsys.readouterr().err)
        elif file := re.match(r"# \w+/src/(\S+)\n", code):
            (site_directory / file[1]).write_text(code)
        else:
            exec(code, {})
    assert "mean-colour-LinearSVC C=0.01" in capsys.readouterr().out
    tables = "".join(file.read_text() for file in Path("paper").glob("*.tex"))
    for expected in ("mean-colour-shrinkage", "5-shot", "trained on", "jpeg"):
        assert expected in tables
