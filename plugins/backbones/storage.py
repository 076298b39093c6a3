"""The files of a converted backbone: its graph and its preprocessing."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self

from wastebench import Resizing, link_or_copy

GRAPH_FILE = "backbone.onnx"  # from `pixels` of (1, size, size, 3), float32 in [0, 255], to `features`
WEIGHTS_FILE = "backbone.onnx.data"  # only if the weights don't fit in the graph file
SETTINGS_FILE = "backbone.json"
REFERENCE_FILE = "backbone.reference.npy"  # optional: see stream_check.py
FORMAT_1_GRAPH_FILE = "backbone.xml"  # the graph as OpenVINO IR


@dataclass(frozen=True)
class BackboneMetadata:
    size: int | None  # format 1 has it only in the graph
    resizing: Resizing = field(default_factory=Resizing)
    parameters: int = 0

    def write(self, directory: Path) -> None:
        (directory / SETTINGS_FILE).write_text(json.dumps(asdict(self)))

    @classmethod
    def read(cls, directory: Path) -> Self:
        if (directory / FORMAT_1_GRAPH_FILE).exists():
            return cls(None, parameters=int((directory / "parameters.txt").read_text()))
        settings = json.loads((directory / SETTINGS_FILE).read_text())
        return cls(**settings | {"resizing": Resizing(**settings["resizing"])})


def get_graph_file(directory: Path) -> Path:
    return format_1_file if (format_1_file := directory / FORMAT_1_GRAPH_FILE).exists() else directory / GRAPH_FILE


def link_backbone(source: Path, target: Path) -> None:
    """Hard-links the backbone's files from `source` into `target`, or copies them if linking fails."""
    target.mkdir(exist_ok=True)
    for name in (GRAPH_FILE, WEIGHTS_FILE, SETTINGS_FILE, REFERENCE_FILE):
        if name in (GRAPH_FILE, SETTINGS_FILE) or (source / name).exists():
            link_or_copy(source / name, target / name)
