"""Snapshots and hashes the code of a model or an augmentation when its runs are planned."""

import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..plugin_api.plugin_manager import get_modules_imported_by_loading
from ..plugin_api.specs import CodeVersion
from ..utils.files import hash_json, list_files, path_digest, write_text
from ..utils.paths import get_data_directory
from .import_graph import (
    build_import_graph,
    find_user_module_file,
    get_built_in_version,
    get_library_versions,
    is_built_in,
    locate_module,
)
from .parameter_values import PLAIN_TYPES, find_referenced_modules, get_importable_name, hash_value, iterate_leaves

NON_DATA_SUFFIXES = (".py", ".pyc", ".pyi", ".ipynb", ".md", ".rst", ".log", ".typed")


@dataclass(frozen=True)
class CodeSnapshot:
    digests: dict[str, str]  # by module or file name; version numbers for code with a `CodeVersion`
    libraries: dict[str, str]
    sources: dict[str, bytes]  # of the user's modules, for the worker
    static_digest: str = ""  # a digest of the statically imported code

    @classmethod
    def from_version(cls, version: CodeVersion) -> CodeSnapshot:
        digests = {name: str(number) for name, number in version.numbers.items()}
        if version.files:
            digests["files"] = hash_json(sorted(map(path_digest, version.files)))[:16]
        return cls(digests, get_library_versions(version.libraries), {})

    @classmethod
    def from_object(cls, target: object, values: object = (), version: CodeVersion | None = None) -> CodeSnapshot:
        """Snapshot the class or function `target`, and code in `values`. `version` replaces the source it covers."""
        objects = [leaf for leaf in iterate_leaves([target, values]) if not isinstance(leaf, (*PLAIN_TYPES, Path))]
        if version is not None:
            # `target` may be covered while a base class from another plugin is not.
            bases = [base for base in getattr(target, "__mro__", ())[1:] if _is_third_party(base.__module__)]
            objects = [value for value in [*objects, *bases] if not version.covers(value)]
        importable = [value for value in objects if get_importable_name(value)]
        captured = [value for value in objects if not get_importable_name(value)]
        # The module of a factory-made class need not import the modules of its bases.
        modules = {base.__module__ for value in importable for base in getattr(value, "__mro__", [value])}
        modules |= find_referenced_modules(captured) if captured else set()
        graph = build_import_graph(modules)
        digests = {"captured": hash_json([hash_value(value) for value in captured])[:16]} if captured else {}
        static_digest = hash_json(digests, graph.digests)[:24] if objects else ""
        if dynamic_imports := _read_dynamic_imports(static_digest):
            graph = build_import_graph(modules, dynamic_imports)
        versioned = cls.from_version(get_built_in_version(graph.built_ins, objects) | (version or CodeVersion({})))
        return cls(
            versioned.digests | digests | graph.digests | hash_data_files(graph.sources),
            versioned.libraries | get_library_versions(graph.libraries),
            graph.sources,
            static_digest,
        )

    def record_dynamic_imports(self, modules: Sequence[str]) -> None:
        """Record the `modules` that a run imported, so that later fingerprints include dynamic imports."""
        if not self.static_digest:
            return
        # A run that looks up a backbone loads every plugin, whether it uses it or not.
        known = self.digests.keys() | get_modules_imported_by_loading()
        names = [name for name in modules if name not in known and not is_built_in(name)]
        if new_imports := {name: file for name in names if (file := find_user_module_file(name))}:
            dynamic_imports = _read_dynamic_imports(self.static_digest) | new_imports
            write_text(
                _get_dynamic_imports_file(self.static_digest),
                json.dumps({name: str(file) for name, file in dynamic_imports.items()}),
            )


def source_version(value: object) -> CodeVersion:
    """Return a `CodeVersion` that changes with the source of `value`, such as another plugin's function."""
    code = CodeSnapshot.from_object(value)
    return CodeVersion({f"source {hash_json(code.digests, get_importable_name(value))[:16]}": 1}, tuple(code.libraries))


def hash_data_files(modules: Iterable[str]) -> dict[str, str]:
    """Hash the data files in the user's packages among `modules`, since their code may read any of them."""
    return {name: path_digest(file)[:16] for name, file in _iterate_data_files(modules)}


def _iterate_data_files(modules: Iterable[str]) -> Iterator[tuple[str, Path]]:
    packages = {name: file.parent for name in modules if (file := locate_module(name)) and file.stem == "__init__"}
    for name, directory in sorted(packages.items()):
        if name.rpartition(".")[0] not in packages:
            for file in list_files(directory):
                parts = file.relative_to(directory).parts
                if file.suffix not in NON_DATA_SUFFIXES and not any(part.startswith(".") for part in parts):
                    yield "/".join([name, *parts]), file


def _is_third_party(module: str) -> bool:
    return module.partition(".")[0] not in {*sys.stdlib_module_names, "wastebench"} and not is_built_in(module)


def _get_dynamic_imports_file(static_digest: str) -> Path:
    return get_data_directory() / "runs" / "imports" / f"{static_digest}.json"


def _read_dynamic_imports(static_digest: str) -> dict[str, Path]:
    try:
        return {
            name: Path(file) for name, file in json.loads(_get_dynamic_imports_file(static_digest).read_bytes()).items()
        }
    except FileNotFoundError, ValueError:
        return {}
