"""Unpickles saved models: resolves the names that earlier releases stored, and restricts untrusted pickles.

Both context managers change process-wide state, so they are for worker processes only.
"""

import io
import pickle
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partialmethod
from importlib import import_module
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import IO, Any

import wastebench

from ..cache.feature_cache import MemoryCache
from ..datasets.store import ImageStore
from ..execution.run_context import RunContext
from ..images.sequences import Item, _Pixels
from ..plugin_api.plugin_manager import get_built_in_packages
from ..utils.errors import WastebenchError

# The globals that an untrusted pickle may name, by module. They rebuild arrays and plain containers.
ALLOWED_GLOBALS = {
    "builtins": {"bytearray", "complex", "frozenset", "range", "set", "slice"},
    "collections": {"OrderedDict", "deque"},
    "joblib.numpy_pickle": {"NumpyArrayWrapper"},
    "numpy": {"dtype", "ndarray", "float32", "float64", "int32", "int64"},
    "numpy._core.multiarray": {"_reconstruct", "scalar"},
    "numpy._core.numeric": {"_frombuffer"},
    "numpy.random._pickle": {"__bit_generator_ctor", "__generator_ctor", "__randomstate_ctor"},
    "numpy.random._mt19937": {"MT19937"},
    "numpy.random._pcg64": {"PCG64"},
    "numpy.random.bit_generator": {"SeedSequence", "__pyx_unpickle_SeedSequence"},
    "sklearn.tree._tree": {"Tree"},
}


def make_untrusted_pickle_error(description: str) -> WastebenchError:
    return WastebenchError(
        f"The run is from another data directory, and loading it would unpickle {description}, which can execute "
        "arbitrary code. Pass --trust if you trust its sender, or ask them for an export."
    )


def _is_estimator(module: str, name: str) -> bool:
    if not module.startswith("sklearn.") or not name.isidentifier() or {"tests", "__main__"} & set(module.split(".")):
        return False
    value = getattr(import_module(module), name, None)
    return isinstance(value, type) and issubclass(value, import_module("sklearn.base").BaseEstimator)


@contextmanager
def restrict_unpickling() -> Iterator[None]:
    """Reject every pickled global but `ALLOWED_GLOBALS` and scikit-learn's estimators."""
    is_active = True  # an audit hook can't be removed

    def check_event(event: str, arguments: tuple[str, str]) -> None:
        if is_active and event == "pickle.find_class":
            module, name = arguments
            if name not in ALLOWED_GLOBALS.get(module, ()) and not _is_estimator(module, name):
                raise make_untrusted_pickle_error(f"{module}.{name}"[:100])

    sys.addaudithook(check_event)
    try:
        yield
    finally:
        is_active = False


class _Placeholder:
    """Replaces a private object, such as the job behind a pickled `run.cache`, so that its class is free to change."""

    def __init__(self, *args: object, **kwargs: object) -> None: ...

    def __setstate__(self, state: object) -> None: ...

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"The saved model needs {name!r} of {type(self).__name__}, which is not in wastebench's public API and is "
            "not restored from a pickle. Save only public objects, and train the model again."
        )


class _RestoredCache(MemoryCache):
    """Replaces a pickled `run.cache` with an empty in-memory cache."""

    def __setstate__(self, state: object) -> None:
        super().__init__()


# The private classes behind a pickled `Images` or `Run`, by every name that a release has stored. Never remove a key.
PRIVATE_CLASSES: dict[str, type] = {
    "Item": Item,
    "_Pixels": _Pixels,
    "Store": ImageStore,
    "ImageStore": ImageStore,
    "RunContext": RunContext,
    "DiskCache": _RestoredCache,
    "MemoryCache": _RestoredCache,
    # Format 1 had concrete classes under the names of today's protocols.
    "wastebench.evaluation.cache.Cache": _RestoredCache,
    "wastebench.evaluation.context.Run": RunContext,
}


def is_wastebench_module(module: str) -> bool:
    """Return whether `module` is in the harness or in the built-in plugins."""
    return module.partition(".")[0] in {wastebench.__name__, *get_built_in_packages()}


def _find_unmoved_global(module: str, name: str) -> Any:
    with suppress(ImportError):
        return getattr(import_module(module), name, None)
    return None


def _find_harness_global(module: str, name: str) -> Any:
    """Resolve `name` through the public API, wherever it was defined. Return None for most private classes."""
    if cls := PRIVATE_CLASSES.get(f"{module}.{name}") or PRIVATE_CLASSES.get(name):
        return cls
    if name in dir(wastebench):
        return getattr(wastebench, name)
    value = _find_unmoved_global(module, name)
    return None if isinstance(value, type) else value


def _find_built_in_global(module: str, name: str) -> Any:
    """Resolve `name` in `module` or, if it has moved, in the only module of that package that defines it."""
    if value := _find_unmoved_global(module, name):
        return value
    package = module.partition(".")[0]
    root = Path(import_module(package).__path__[0])
    # The sources are searched, since importing every module would import optional frameworks.
    definition = re.compile(rf"^(class|def) {re.escape(name)}\b", re.MULTILINE)
    files = [file for file in root.rglob("*.py") if definition.search(file.read_text(encoding="utf-8"))]
    if len(files) != 1:
        return None
    defining_module = ".".join([package, *files[0].relative_to(root).with_suffix("").parts])
    return _find_unmoved_global(defining_module.removesuffix(".__init__"), name)


def _import_stored_module(module: str) -> ModuleType:
    """Import a module that a notebook's class refers to. A removed wastebench module resolves to its package."""
    try:
        return import_module(module)
    except ModuleNotFoundError:
        if not is_wastebench_module(module):
            raise
        return import_module(module.partition(".")[0])


def _find_class(unpickler: Any, find_default: Callable[[Any, str, str], Any], module: str, name: str) -> Any:
    """Implement `Unpickler.find_class`. `find_default` resolves the globals of other packages."""
    if not is_wastebench_module(module):
        value = find_default(unpickler, module, name)
        return _import_stored_module if module.startswith("cloudpickle.") and name == "subimport" else value
    sys.audit("pickle.find_class", module, name)  # as `find_default` would, for `restrict_unpickling`
    global_name, _, attribute = name.partition(".")
    is_built_in = module.partition(".")[0] in get_built_in_packages()
    value = (_find_built_in_global if is_built_in else _find_harness_global)(module, global_name)
    if value is not None:
        with suppress(AttributeError):
            return attrgetter(attribute)(value) if attribute else value
    return type(f"{module}.{name}", (_Placeholder,), {})


class _Unpickler(pickle.Unpickler):
    find_class = partialmethod(_find_class, pickle.Unpickler.find_class)


def _load_pickle(file: IO[bytes], **options: Any) -> Any:
    return _Unpickler(file, **options).load()


def _load_pickle_bytes(data: bytes, /, **options: Any) -> Any:
    return _load_pickle(io.BytesIO(data), **options)


@contextmanager
def resolve_stored_names() -> Iterator[None]:
    """Make `pickle` and the libraries built on it resolve wastebench's globals by name, wherever they were defined.

    A model's own `load` does the unpickling, so the entry points are patched, in every module that has imported them.
    """
    replacements = {"load": _load_pickle, "loads": _load_pickle_bytes, "Unpickler": _Unpickler}
    modules = [module for module in list(sys.modules.values()) if type(module) is ModuleType]
    patches: list[tuple[object, str, object]] = [
        (module, name, replacement)
        for name, replacement in replacements.items()
        for module in modules
        if vars(module).get(name) is getattr(pickle, name)
    ]
    # joblib subclasses the pure-Python unpickler.
    patches.append((pickle._Unpickler, "find_class", partialmethod(_find_class, pickle._Unpickler.find_class)))
    with ExitStack() as stack:
        for target, name, replacement in patches:
            stack.callback(setattr, target, name, vars(target)[name])
            setattr(target, name, replacement)
        yield
