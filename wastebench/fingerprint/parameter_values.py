"""Serializes and hashes parameter values."""

import copyreg
import dis
import io
import json
import sys
from abc import ABC
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import fields, is_dataclass
from enum import Enum
from operator import attrgetter
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from ..plugin_api.parameters import Secret
from ..utils.credentials import REDACTED
from ..utils.files import path_digest

LOCAL_PREFIX = "local:"
PLAIN_TYPES = (str, int, float, type(None))


def get_importable_name(value: object) -> str | None:
    if not isinstance(value, type | FunctionType) or value.__module__ == "__main__":
        return None
    try:
        resolved = attrgetter(value.__qualname__)(sys.modules[value.__module__])
    except KeyError, AttributeError:
        return None
    return f"{value.__module__}.{value.__qualname__}" if resolved is value else None


def hash_value(value: object) -> str:
    """Hash the code of `value` and everything it captures, ignoring line numbers and memory addresses."""
    from datasets.fingerprint import Hasher

    # An annotated class's `__annotate__` captures its namespace, which in an ABC holds an unpicklable subclass cache.
    copyreg.pickle(type(vars(ABC)["_abc_impl"]), lambda _: (tuple, ()))
    return Hasher.hash(value)


def find_referenced_modules(values: Iterable[object]) -> set[str]:
    """Return the modules needed to unpickle `values`, and those that their code imports."""
    import cloudpickle

    modules: set[str] = set()

    class ImportTracer(cloudpickle.Pickler):
        def reducer_override(self, value: Any) -> Any:
            if isinstance(value, ModuleType):
                modules.add(value.__name__)
            elif isinstance(value, CodeType):
                modules.update(_iterate_imports(value))
            elif get_importable_name(value):
                modules.add(value.__module__)
            return super().reducer_override(value)

    ImportTracer(io.BytesIO()).dump(list(values))
    return {name for name in modules if not name.startswith("cloudpickle")}


def _iterate_imports(code: CodeType) -> Iterable[str]:
    module = ""
    for instruction in dis.get_instructions(code):
        if instruction.opname == "IMPORT_NAME":
            yield (module := instruction.argval)
        elif instruction.opname == "IMPORT_FROM":
            yield f"{module}.{instruction.argval}"
    if {"import_module", "__import__"} & set(code.co_names):
        yield from (text for text in code.co_consts if isinstance(text, str) and text.replace(".", "").isidentifier())


def format_value(value: object) -> str:
    """Format `value` in the syntax of `--param`."""
    return value if isinstance(value, str) else "none" if value is None else json.dumps(value)


def _get_members(value: Any) -> Mapping[Any, Any] | None:
    if is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in fields(value)}
    return value if isinstance(value, Mapping) else None


def serialize_value(value: Any) -> Any:
    """Convert `value` to JSON. A local file or directory is represented by its content digest."""
    if isinstance(value, Path):
        return LOCAL_PREFIX + path_digest(value)[:16]
    if isinstance(value, Secret):
        return REDACTED
    if isinstance(value, Enum):
        return serialize_value(value.value)
    if (members := _get_members(value)) is not None:
        return {str(name): serialize_value(member) for name, member in members.items()}
    if isinstance(value, list | tuple):
        return [serialize_value(member) for member in value]
    if isinstance(value, set | frozenset):
        return sorted(map(serialize_value, value), key=format_value)
    if isinstance(value, PLAIN_TYPES):
        return json.loads(json.dumps(value))
    return get_importable_name(value) or f"{LOCAL_PREFIX}{hash_value(value)}"


def iterate_leaves(value: Any) -> Iterator[Any]:
    """Yield the non-container values nested in `value`, and the classes of its dataclass instances."""
    members = _get_members(value)
    if members is None and not isinstance(value, list | tuple | set | frozenset):
        yield value
        return
    if is_dataclass(value):
        yield type(value)
    for member in value if members is None else members.values():
        yield from iterate_leaves(member)
