"""Locates a run's saved model in the main process, and loads it in a worker."""

import pickle
import pickletools
import platform
import sys
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, Self

from ..cache.feature_cache import DiskCache, MemoryCache
from ..execution.secret_masking import load_with_secrets, read_unmasked
from ..execution.worker import Worker
from ..fingerprint.component import fingerprint_pixel_pipeline, fingerprint_version
from ..fingerprint.identity import Fingerprint
from ..fingerprint.staleness import describe_staleness
from ..plugin_api.plugin_manager import get_plugin_manager
from ..plugin_api.protocols import Cache
from ..plugin_api.specs import CodeVersion, ModelSpec
from ..runs.storage import CLASS_FILE, MODEL_DIRECTORY, StoredRun, is_local_run
from ..utils.console import print_notice
from ..utils.errors import WastebenchError
from ..utils.hardware import describe_hardware, gpus
from ..utils.paths import get_state_directory
from .unpickling import is_wastebench_module, make_untrusted_pickle_error, resolve_stored_names, restrict_unpickling


def find_redefined_class(run: StoredRun) -> ModelSpec | None:
    """Return the redefinition in `__main__` of a class stored as another Python's bytecode, or None if it can run."""
    name, stored_version = run.fingerprint.model.name, run.record.versions.get("python", "")
    is_same_python = stored_version.split(".")[:2] == list(platform.python_version_tuple()[:2])
    operations = pickletools.genops((run.directory / CLASS_FILE).read_bytes())
    if is_same_python or not any(argument == "CodeType" for _, argument, _ in operations):
        return None
    for value in vars(sys.modules["__main__"]).values():
        spec = ModelSpec(name, value) if isinstance(value, type) and value.__name__ == name else value
        if isinstance(spec, ModelSpec) and spec.name == name:
            print_notice(
                f"Loading run {run.short_id} with the {name} defined here, "
                f"since the stored class needs Python {stored_version}."
            )
            return spec
    raise WastebenchError(
        f"The class of run {run.short_id} was stored by Python {stored_version}, whose bytecode this Python can't run. "
        f"Define {name} again in a notebook or script and call wastebench there, or install it as a plugin."
    )


@dataclass(frozen=True)
class SavedModel:
    directory: Path  # passed to the class's `load`
    class_names: tuple[str, ...]
    spec: ModelSpec = field(compare=False)
    class_file: Path | None = None  # the pickled class, if no plugin registers the model
    is_trusted: bool = False

    @classmethod
    def from_run(cls, run: StoredRun, trust: bool = False) -> Self:
        """Prefer the plugin that registers the model's name, which survives refactoring, to the pickled class."""
        name, is_trusted = run.fingerprint.model.name, trust or is_local_run(run)
        spec = get_plugin_manager().find_loader_spec(name)
        if spec is None and not is_trusted:
            raise WastebenchError(
                f"No installed plugin has the model {name!r}. {make_untrusted_pickle_error('its class')}"
            )
        spec = spec or find_redefined_class(run)
        class_file = None if spec else run.directory / CLASS_FILE
        class_names = tuple(run.record.class_names)
        return cls(
            run.directory / MODEL_DIRECTORY, class_names, spec or ModelSpec(name, object), class_file, is_trusted
        )

    def call[T](self, worker: Worker, function: Callable[..., T], *arguments: Any) -> T:
        """Call `function(self, *arguments)` in `worker`."""
        log_file = get_state_directory() / "saved-model.log"  # the run's directory may be read-only
        return worker.call(self.spec, log_file, _call_in_worker, function, self, *arguments)

    def load(self, cache: Cache | None = None) -> Any:
        """Return the model, which stays loaded for the next call. For worker processes only."""
        model = _load_once(self)
        if cache and callable(getattr(model, "use_cache", None)):
            model.use_cache(cache)
        return model


def _call_in_worker[T](function: Callable[..., T], saved_model: SavedModel, *arguments: Any) -> T:
    try:
        return function(saved_model, *arguments)
    except ImportError as error:
        if not (saved_model.class_file and is_wastebench_module(error.name or "")):
            raise
        raise WastebenchError(
            f"The stored class {saved_model.spec.name} imports from {error.name}, which has since changed. "
            "Import only the public API, and either install the class as a plugin that registers the model "
            f"{saved_model.spec.name!r} or train it again. The run's scores are unaffected."
        ) from error


def load_saved_model(spec: ModelSpec, model_directory: Path) -> Any:
    """Call `spec.cls.load(model_directory)`, resolving the names that earlier releases pickled. For workers only."""
    with resolve_stored_names():
        return load_with_secrets(spec, model_directory)


@lru_cache(maxsize=1)
def _load_once(saved_model: SavedModel) -> Any:
    cls = saved_model.spec.cls
    if saved_model.class_file:
        with resolve_stored_names():
            cls = pickle.loads(read_unmasked(saved_model.class_file, saved_model.spec))
    with nullcontext() if saved_model.is_trusted else restrict_unpickling():
        return load_saved_model(replace(saved_model.spec, cls=cls), saved_model.directory)


@dataclass(frozen=True)
class _SavedModelScope:
    fingerprint: Fingerprint

    def cache_key(self, key: list[object], code: CodeVersion | None) -> str:
        current = self.fingerprint.model_copy(update={"pixels": fingerprint_pixel_pipeline()})
        return current.cache_key(key, describe_hardware(gpus()), fingerprint_version("shared", code) if code else None)

    def is_current(self) -> bool:
        return True


def get_run_cache(run: StoredRun) -> Cache:
    """Return the feature cache for `run`. A foreign or stale run's is in memory, as its features could differ."""
    if not is_local_run(run) or describe_staleness(run.record):
        return MemoryCache()
    cache = DiskCache(_SavedModelScope(run.fingerprint))
    cache.load_generations(run.directory)
    return cache
