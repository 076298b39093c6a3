"""Exports a BACKBONE-HEAD model's backbones and head as one graph."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx

from wastebench import Exported, ExportRequest, Images, WastebenchError

from ..backbones.builtin import BACKBONES
from ..backbones.checkpoints import locate_weights
from ..backbones.conversion import convert_backbone
from ..backbones.extractor import Extractor
from ..backbones.storage import GRAPH_FILE, get_graph_file
from ..export.parts import BackboneNetwork
from ..export.writer import write_backbones_and_head
from ..graphs.builder import Value
from ..graphs.head import Head

COMPARISON_IMAGE_COUNT = 4
FEATURE_TOLERANCE = 1e-3  # relative L2 error


def export_transfer(
    request: ExportRequest, extractors: Sequence[Extractor], head: Head, checkpoint: str, precision: str, pooled: bool
) -> Exported:
    def apply_head(outputs: Sequence[Value]) -> list[Value]:
        graph = outputs[0].graph
        features = outputs[0] if len(outputs) == 1 else graph.concatenate(outputs, axis=1)
        (probabilities,) = graph.inline(onnx.load_from_string(head.graph), features)
        return [probabilities, features if pooled else graph.mean(features, axis=1)]

    networks = [
        _load_network(extractor)
        if extractor.metadata.size
        else _reconvert_format_1(extractor, checkpoint, pooled, request.calibration)
        for extractor in extractors
    ]
    return replace(write_backbones_and_head(request, networks, apply_head), was_rounded=precision != "fp32")


def _load_network(extractor: Extractor) -> BackboneNetwork:
    return BackboneNetwork(onnx.load(extractor.directory / GRAPH_FILE), extractor.metadata.resizing)


def _reconvert_format_1(original: Extractor, checkpoint: str, pooled: bool, images: Images) -> BackboneNetwork:
    """Format 1 stores a backbone as OpenVINO IR. Converts a frozen one to ONNX from its checkpoint."""
    import openvino

    if backbone := next((spec for spec in BACKBONES.values() if str(spec.checkpoint) == checkpoint), None):
        size = openvino.Core().read_model(get_graph_file(original.directory)).input().partial_shape[1].get_length()
        sample = images.take(range(min(COMPARISON_IMAGE_COUNT, len(images))))
        with TemporaryDirectory() as directory:
            convert_backbone(backbone, locate_weights(backbone), size, pooled, Path(directory))
            converted = Extractor(Path(directory))
            expected, actual = (extractor(sample).astype(np.float32) for extractor in (original, converted))
            if np.linalg.norm(actual - expected) <= FEATURE_TOLERANCE * np.linalg.norm(expected):
                return _load_network(converted)
    raise WastebenchError(
        "Its backbone is fine-tuned, quantised or local, and is saved in a form that can't be exported. Train it again."
    )
