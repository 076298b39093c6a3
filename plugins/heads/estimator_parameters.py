"""Describes a scikit-learn estimator's parameters for `--param`."""

import inspect
import json
import math
from contextlib import suppress
from inspect import Parameter
from typing import Any, get_type_hints

import numpy as np


class Scalar:
    """The type of a parameter without an annotation, such as `gamma`, which takes "scale" or a number."""

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> Any:
        from pydantic_core import core_schema

        return core_schema.no_info_plain_validator_function(_parse_scalar)


def _parse_scalar(value: Any) -> Any:
    if isinstance(value, list | tuple) or (isinstance(value, str) and "," in value):
        raise ValueError("several values are a sweep")
    if not isinstance(value, str):
        return value.item() if isinstance(value, np.generic) else value
    if value.casefold() in ("true", "false", "none"):
        return json.loads(value.casefold().replace("none", "null"))
    for number_type in (int, float):
        with suppress(ValueError):
            return number_type(value)
    return value


def is_random_state(name: str) -> bool:
    return name.rpartition("__")[2] == "random_state"


def get_deep_params(estimator: Any) -> dict[str, Any]:
    return estimator.get_params() if hasattr(estimator, "get_params") else {}


def get_classifier(estimator: Any) -> Any:
    """Returns the last step of a pipeline or the best estimator of a search, and otherwise `estimator`."""
    inner = estimator.steps[-1][1] if hasattr(estimator, "steps") else getattr(estimator, "best_estimator_", None)
    return estimator if inner is None else get_classifier(inner)


def _holds_estimator(value: Any) -> bool:
    return any(map(_holds_estimator, value)) if isinstance(value, list | tuple) else hasattr(value, "fit")


def _get_settable_params(estimator: Any) -> dict[str, Any]:
    """Omits nested estimators, seeds, and NaN and infinity, which JSON lacks. They are still fingerprinted."""
    return {
        name: value.tolist() if isinstance(value, np.ndarray | np.generic) else value
        for name, value in get_deep_params(estimator).items()
        if name.isidentifier()
        and not is_random_state(name)
        and not _holds_estimator(value)
        and not (isinstance(value, float) and not math.isfinite(value))
    }


def _infer_type(value: Any) -> type:
    return type(value) if isinstance(value, list | tuple) else Scalar


def describe_parameters(estimator: Any) -> list[Parameter]:
    """Returns the annotated keywords of an estimator, or of a function that builds one."""
    if inspect.isfunction(estimator):
        hints, keywords = get_type_hints(estimator, include_extras=True), inspect.signature(estimator).parameters
        defaults = {
            name: keyword.default
            for name, keyword in keywords.items()
            if keyword.kind not in (keyword.VAR_KEYWORD, keyword.VAR_POSITIONAL)
        }
    else:
        hints, defaults = {}, _get_settable_params(estimator)
    return [
        Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=hints.get(name, _infer_type(default)))
        for name, default in defaults.items()
    ]


def _get_changed_params(estimator: Any) -> dict[str, tuple[Any, Any]]:
    """Returns the default and the value of each parameter in which they differ, except nested estimators."""
    params, changed = get_deep_params(estimator), {}
    for name, value in params.items():
        owner, _, keyword_name = name.rpartition("__")
        keyword = inspect.signature(type(params.get(owner, estimator))).parameters.get(keyword_name)
        if keyword and repr(keyword.default) != repr(value) and not _holds_estimator(value):
            changed[name] = keyword.default, value
    return changed


def split_name_and_params(estimator: Any) -> tuple[str, dict[str, Any]]:
    """Resets the parameters of `estimator` to their defaults. Returns a name, and the values that it had.

    Together they label it: the name ends in a digest of any differences that `--param` can't express.
    """
    from datasets.fingerprint import Hasher

    settable, params = _get_settable_params(estimator), {}
    remaining = {} if hasattr(estimator, "get_params") else dict(vars(estimator))
    for name, (default, value) in _get_changed_params(estimator).items():
        if name in settable and default is not Parameter.empty and _infer_type(default) is _infer_type(settable[name]):
            estimator.set_params(**{name: default})
            params[name] = settable[name]
        elif not is_random_state(name):
            remaining[name] = value
    members = [estimator, *(value for value in get_deep_params(estimator).values() if hasattr(value, "fit"))]
    name = "_".join(type(member).__name__ for member in members if not hasattr(member, "steps"))
    suffix = f".{Hasher.hash(remaining)[:6]}" if remaining else ""
    return name[-70:].lstrip("_") + suffix, params
