"""`plugin new`: writes an installable project whose model already works."""

import keyword
import re
import sys
from importlib import resources
from importlib.util import find_spec
from pathlib import Path
from string import Template

from ..plugin_api.plugin_manager import get_plugin_manager
from ..plugin_api.specs import HeadSpec, ModelSpec
from ..utils.errors import WastebenchError
from ..utils.outputs import create_staging_directory
from .conformance import DEFAULT_BACKBONE

# wastebench itself is omitted: it is installed from its repository, and the name on PyPI may be another project's.
REQUIREMENTS = {
    "sklearn": '"numpy", "scikit-learn"',
    "keras": '"keras"',
    "torch": '"numpy", "torch"',
    "head": '"scikit-learn"',
}


def new_plugin(name: str, template: str = "sklearn", parent: str | Path = ".") -> Path:
    """Creates the plugin project `name` in `parent` from `template`, and returns its directory."""
    if not re.fullmatch(r"[a-z][a-z0-9]*([-_][a-z0-9]+)*", name) or len(name) > 60:
        raise WastebenchError(
            f"{name!r} is not a plugin name. Use lowercase letters, digits and hyphens; start with a letter."
        )
    if template not in REQUIREMENTS:
        raise WastebenchError(f"--template must be one of {', '.join(REQUIREMENTS)}, not {template!r}.")
    project_directory, package = Path(parent) / name, name.replace("-", "_")
    if project_directory.exists(follow_symlinks=False):
        raise WastebenchError(f"{project_directory} exists already. Choose another name.")
    is_module = package in sys.stdlib_module_names or keyword.iskeyword(package) or find_spec(package)
    is_head = template == "head"
    if is_module or get_plugin_manager().get_provider(*((HeadSpec, package) if is_head else (ModelSpec, name))):
        raise WastebenchError(f"{name!r} is the name of an installed model, head or Python module. Choose another.")
    values = {
        "name": name,
        "package": package,
        "requirements": REQUIREMENTS[template],
        "model": f"{DEFAULT_BACKBONE}-{package}" if is_head else name,
        "fields": "`code_url`" if is_head else "`pretraining` and `code_url`",
    }
    templates = {
        "pyproject.toml": "pyproject",
        "README.md": "readme",
        f"src/{package}/__init__.py": "registration-head" if is_head else "registration",
        f"src/{package}/model.py": f"model-{template}",
        "tests/test_model.py": "test",
    }
    project_directory.parent.mkdir(parents=True, exist_ok=True)
    with create_staging_directory(project_directory.parent) as staging_directory:
        partial = staging_directory / name
        for target, source in templates.items():
            text = (resources.files(__package__) / "templates" / f"{source}.txt").read_text(encoding="utf-8")
            (partial / target).parent.mkdir(parents=True, exist_ok=True)
            (partial / target).write_text(Template(text).substitute(values), encoding="utf-8")
        partial.rename(project_directory)  # fails if a directory with files has appeared there
    return project_directory
