"""Pretrained networks that turn images into features."""

from importlib import import_module
from typing import Any


def import_lazily(module: str, function: str) -> Any:
    """Returns a proxy for `function` that imports `module` when called, so listing backbones imports no framework."""
    return lambda *arguments: getattr(import_module(f".{module}", __package__), function)(*arguments)
