"""Gives access to the programs in `clients/`, which are copied into each export."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path

import numpy as np

from ..plugin_api.protocols import ExportFormat, ModelInput
from .clients import classify

PYTHON_CLIENT, NODE_CLIENT, JAVASCRIPT_MODULE = "classify.py", "classify.mjs", "classifier.mjs"
CLIENT_FILES = {"onnx": (PYTHON_CLIENT, NODE_CLIENT, JAVASCRIPT_MODULE), "litert": (PYTHON_CLIENT,)}


def read_client(name: str) -> str:
    return Path(classify.__file__).with_name(name).read_text(encoding="utf-8")


def bind_preprocessing(runtime: ExportFormat, inputs: Sequence[ModelInput]) -> Callable[[bytes], dict[str, np.ndarray]]:
    """Return the Python client's `preprocess` for `inputs`, so that the export's check runs the code that users run."""
    return partial(classify.preprocess, runtime=runtime, inputs=list(map(asdict, inputs)))
