"""Statically follows the imports of a user's modules, and pins their source for workers."""

import ast
import json
import os
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, lru_cache
from importlib import import_module, metadata
from importlib.machinery import EXTENSION_SUFFIXES, ModuleSpec, SourceFileLoader
from importlib.util import find_spec, resolve_name
from pathlib import Path
from types import CodeType, ModuleType

from ..plugin_api.plugin_manager import get_built_in_packages
from ..plugin_api.specs import CodeVersion
from ..utils.files import hash_bytes, hash_json

LIBRARY_DIRECTORIES = ("site-packages", "dist-packages")
SPEC_CLASS_NAMES = ("ModelSpec", "HeadSpec", "AugmentationSpec", "DatasetSpec")
DESCRIPTIVE_KEYWORDS = ("description", "family", "pretraining", "code_url", "terms")
FALSE_ON_IMPORT_CONDITIONS = ("TYPE_CHECKING", "typing.TYPE_CHECKING", "__name__ == '__main__'")

PINNED_SOURCES: dict[str, bytes] = {}  # by module name


def is_built_in(module: str) -> bool:
    """Whether `module` belongs to a plugin package of wastebench's own distribution."""
    return module.partition(".")[0] in get_built_in_packages()


def get_built_in_version(packages: Iterable[str], objects: Iterable[object]) -> CodeVersion:
    """Return the versions of the built-in `packages`, and the `code` of the built-in base classes of `objects`.

    A plugin may call any part of a package, so every version in that package's `versions` module is included.
    """
    version = CodeVersion({})
    for package in sorted(packages):
        for declared in vars(import_module(f"{package}.versions")).values():
            if isinstance(declared, CodeVersion):
                version |= CodeVersion(declared.numbers)
    for base in (base for value in objects for base in getattr(value, "__mro__", ())):
        if is_built_in(base.__module__) and isinstance(declared := vars(base).get("code"), CodeVersion):
            version |= declared
    return version


@cache
def find_library(module: str, file: Path) -> str | None:
    """Return the distribution that installed `file`, or None for user and plugin code, which may be edited."""
    site = file.parents[module.count(".") + (file.stem == "__init__")]
    line = f"\n{file.relative_to(site).as_posix()},".encode()
    for record in site.glob("*.dist-info/RECORD"):
        if line in b"\n" + record.read_bytes():
            distribution = metadata.PathDistribution(record.parent)
            return None if distribution.entry_points.select(group="wastebench") else distribution.name
    if site.name in LIBRARY_DIRECTORIES:  # a system's package manager writes no RECORD
        return next(iter(metadata.packages_distributions().get(module.partition(".")[0], ())), None)
    return None


@cache
def get_library_version(library: str) -> str | None:
    if library == "python":
        return "{}.{}".format(*sys.version_info)
    try:
        distribution = metadata.distribution(library)
    except metadata.PackageNotFoundError:
        return None
    if not distribution.read_text("direct_url.json"):
        return distribution.version
    # It was installed from a directory or a repository, so the version doesn't identify the code.
    modules = sorted(line for line in (distribution.read_text("RECORD") or "").splitlines() if ".py," in line)
    return f"{distribution.version}+{hash_json(modules)[:8]}"


def get_library_versions(libraries: Iterable[str]) -> dict[str, str]:
    """Return the versions of the `libraries` that are installed."""
    names = {name.lower().replace("_", "-") for name in libraries}
    if "keras" in names:
        names.add(_get_keras_backend())
    return {name: version for name in sorted(names) if (version := get_library_version(name))}


def _get_keras_backend() -> str:
    """Return the Keras backend, which affects results although no model imports it."""
    file = Path(os.environ.get("KERAS_HOME", "~/.keras"), "keras.json").expanduser()
    try:
        configured = json.loads(file.read_bytes()).get("backend")
    except OSError, ValueError:
        configured = None
    return os.environ.get("KERAS_BACKEND") or configured or "tensorflow"


class _PinnedSourceLoader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        """Compile the pinned source. A .pyc file may be stale after an edit within the same second."""
        return self.source_to_code(PINNED_SOURCES[fullname], self.path)


class _PinnedSourceFinder:
    @classmethod
    def find_spec(cls, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        other_finders = (finder for finder in sys.meta_path if finder is not cls) if name in PINNED_SOURCES else ()
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in other_finders)), None)
        if spec and spec.origin:
            spec.loader = _PinnedSourceLoader(name, spec.origin)
        return spec


def pin_sources(sources: Mapping[str, bytes]) -> None:
    """Make imports of these modules use `sources`, even if their files are edited later."""
    PINNED_SOURCES.update(sources)
    if sources and _PinnedSourceFinder not in sys.meta_path:
        sys.meta_path.insert(0, _PinnedSourceFinder)


@dataclass
class ImportGraph:
    sources: dict[str, bytes] = field(default_factory=dict)  # of the user's modules, by name
    digests: dict[str, str] = field(default_factory=dict)
    libraries: set[str] = field(default_factory=set)
    built_ins: set[str] = field(default_factory=set)  # built-in packages, fingerprinted by version


def build_import_graph(names: Iterable[str], known_files: Mapping[str, Path] | None = None) -> ImportGraph:
    """Follow imports from the modules `names`. `known_files` locates modules that are not on `sys.path`."""
    graph, pending, visited = ImportGraph(), [*names, *(known_files or ())], set()
    while pending:
        parts = pending.pop().split(".")
        if is_built_in(parts[0]):
            graph.built_ins.add(parts[0])
            continue
        for name in (".".join(parts[:count]) for count in range(1, len(parts) + 1)):
            file = (known_files or {}).get(name) or locate_module(name)
            if file is None or parts[0] == "wastebench" or (file.is_file() and is_standard_library(file)):
                break
            if file.is_file() and (library := find_library(name, file)):
                graph.libraries.add(library)
                break
            if file.is_file() and name not in visited:
                visited.add(name)
                source = PINNED_SOURCES.get(name) or file.read_bytes()
                if file.suffix != ".py":
                    graph.digests[name] = hash_bytes(source)[:16]
                    continue
                package = name if file.stem == "__init__" else name.rpartition(".")[0]
                graph.sources[name] = source
                graph.digests[name], imported = _parse_source(source, package)
                pending += imported
    return graph


def find_user_module_file(name: str) -> Path | None:
    """Return the source file of the imported module `name`, or None if it belongs to a library."""
    top_level_name = name.partition(".")[0]
    file, top_level_file = locate_module(name), locate_module(top_level_name)
    if (
        top_level_name == "wastebench"
        or not file
        or not top_level_file
        or not file.is_file()
        or is_standard_library(file)
    ):
        return None
    # Some libraries load their files under other module names, so check the directory too.
    is_library = set(LIBRARY_DIRECTORIES) & set(file.parts) or (
        top_level_file.is_file() and find_library(top_level_name, top_level_file)
    )
    return None if is_library or file.suffix != ".py" else file


def is_standard_library(file: Path) -> bool:
    return file.is_relative_to(sysconfig.get_path("stdlib")) and set(LIBRARY_DIRECTORIES).isdisjoint(file.parts)


def locate_module(name: str) -> Path | None:
    """Return the file of the module `name`, or the directory of a namespace package."""
    parent, _, base_name = name.rpartition(".")
    if file := getattr(sys.modules.get(name), "__dict__", {}).get("__file__"):
        return Path(file) if name != "__main__" else None
    if not parent:
        spec = find_spec(name) if name.isidentifier() and name not in sys.modules else None
        directories = spec.submodule_search_locations if spec else getattr(sys.modules.get(name), "__path__", None)
        location = spec.origin if spec and spec.has_location else next(iter(directories or ()), None)
        return Path(location) if location else None
    parent_path = locate_module(parent)
    if parent_path is None or (parent_path.is_file() and parent_path.stem != "__init__"):
        return None
    directory = parent_path.parent if parent_path.is_file() else parent_path
    suffixes = ("/__init__.py", *EXTENSION_SUFFIXES, ".py", "/.")
    return next((path for suffix in suffixes if (path := directory / f"{base_name}{suffix}").exists()), None)


class _DescriptionRemover(ast.NodeTransformer):
    def visit_Call(self, node: ast.Call) -> ast.AST:
        if _get_callee_name(node) in SPEC_CLASS_NAMES:
            node.keywords = [keyword for keyword in node.keywords if keyword.arg not in DESCRIPTIVE_KEYWORDS]
            if _get_callee_name(node) != "DatasetSpec" and not any(
                isinstance(argument, ast.Starred) for argument in node.args
            ):
                node.args = node.args[:2] + node.args[3:4] + node.args[7:]
        return self.generic_visit(node)

    def visit_If(self, node: ast.If) -> ast.AST:
        if ast.unparse(node.test) in FALSE_ON_IMPORT_CONDITIONS:
            node.body = []
        return self.generic_visit(node)


def _get_callee_name(node: ast.Call) -> str:
    return getattr(node.func, "attr", None) or getattr(node.func, "id", "")


@lru_cache(maxsize=4096)
def _parse_source(source: bytes, package: str) -> tuple[str, list[str]]:
    """Return a digest that ignores comments, formatting and spec descriptions, and the imported names."""
    try:
        tree = _DescriptionRemover().visit(ast.parse(source))
    except SyntaxError, ValueError:
        return hash_bytes(source)[:16], []  # it can't be imported, so it imports nothing
    return hash_bytes(ast.dump(tree).encode())[:16], list(_iterate_imports(tree, package))


def _iterate_imports(tree: ast.AST, package: str) -> Iterator[str]:
    for node in ast.walk(tree):
        match node:
            case ast.Import(names=aliases):
                names = [alias.name for alias in aliases]
            case ast.ImportFrom(module=module, names=aliases, level=level):
                names = ["." * level + ".".join(filter(None, [module, alias.name])) for alias in aliases]
            case ast.Call(args=[ast.Constant(str(name)), *_]) if _get_callee_name(node) in (
                "import_module",
                "__import__",
            ):
                names = [name]
            case _:
                continue
        for name in names:
            try:
                yield resolve_name(name, package)
            except ImportError:
                continue
