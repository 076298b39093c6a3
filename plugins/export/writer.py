"""The entry points for a model's `export` method."""

from collections.abc import Sequence
from typing import Any

from wastebench import Exported, ExportRequest, Resizing

from .parts import BackboneNetwork, Head


def write_network(request: ExportRequest, network: Any, resizing: Resizing | None = None) -> Exported:
    """Write `request.file` from a Keras or ONNX `network` whose input is float32 (1, height, width, 3) in [0, 255].

    Its first output is the probabilities. An optional second output is the embeddings that `embed` returns.
    """
    return write_backbones_and_head(
        request, [BackboneNetwork(network, resizing or Resizing())], lambda outputs: outputs
    )


def write_backbones_and_head(request: ExportRequest, backbones: Sequence[BackboneNetwork], head: Head) -> Exported:
    if request.format == "onnx":
        from .onnx_file import write_onnx

        return write_onnx(request, backbones, head)
    from .litert_file import write_litert

    return write_litert(request, backbones, head)
