"""Reads and writes model.json, the settings file in every built-in saved model."""

import json
from pathlib import Path
from typing import Any

from wastebench import WastebenchError

# Format 2 holds a backbone and a head as ONNX graphs. Models that have neither still write format 1.
GRAPHS_FORMAT = 2
# Only a model with test-time augmentation writes format 3, since a reader of format 2 would ignore its `tta`.
TTA_FORMAT = 3


def write_settings(directory: Path, version: int = 1, /, **settings: Any) -> None:
    (directory / "model.json").write_text(json.dumps({"format": version, **settings}))


def read_settings(directory: Path) -> dict[str, Any]:
    settings = json.loads((directory / "model.json").read_text())
    if settings.pop("format") > TTA_FORMAT:
        raise WastebenchError(f"{directory} was saved by a newer wastebench. Upgrade to open it.")
    return settings
