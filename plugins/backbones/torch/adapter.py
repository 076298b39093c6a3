"""Wraps a backbone as a torch module from pixels in [0, 255] to features, for GPUs and conversion."""

import io
import logging
import warnings
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np
import torch

from wastebench import BackboneSpec, WastebenchError, cores

from ...graphs.builder import OPSET
from ..runtime import OpenVinoRuntime
from ..tensor_operations import pool_outputs

MIN_COSINE_SIMILARITY = 0.9999


class TorchBackbone(torch.nn.Module):
    def __init__(self, backbone: BackboneSpec, weights: Path | None, pooled: bool) -> None:
        super().__init__()
        assert backbone.torch
        torch.set_num_threads(cores())
        self.backbone, self.pooled = backbone, pooled
        self.network = backbone.torch(weights, backbone.size)
        self.parameter_count = sum(parameter.numel() for parameter in self.network.parameters())
        for name in ("mean", "std"):
            values = torch.tensor(getattr(backbone.normalisation, name), dtype=torch.float32)
            self.register_buffer(name, 255 * values.reshape(1, -1, 1, 1))
        self.eval().requires_grad_(False)
        self._probe = np.random.default_rng(0).integers(256, size=(1, backbone.size, backbone.size, 3), dtype=np.uint8)

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        x = pixels.permute(0, 3, 1, 2)
        outputs = self.network(((x.flip(1) if self.backbone.normalisation.blue_first else x) - self.mean) / self.std)
        outputs = outputs if isinstance(outputs, tuple | list) else [outputs]
        pairs = [(output, output.ndim) for output in outputs]
        return pool_outputs(self.backbone, pairs, self.pooled, lambda maps: maps.flatten(2).transpose(1, 2), torch)

    def extract(self, pixels: np.ndarray) -> np.ndarray:
        with torch.inference_mode():
            return self(torch.from_numpy(pixels).float()).numpy()

    def to_onnx(self) -> Any:
        name, size = self.backbone.name, self.backbone.size
        try:
            self._expected = self.extract(self._probe).ravel()
        except (RuntimeError, ValueError, TypeError, AssertionError) as error:
            raise WastebenchError(
                f"{name} fails on a {size}×{size} image as its only input: {get_first_line(error)}"
            ) from error
        for logger in ("torch.onnx", "onnxscript", "onnx_ir"):
            logging.getLogger(logger).setLevel(logging.ERROR)
        example = (torch.from_numpy(self._probe).float(),)
        try:
            with (
                warnings.catch_warnings(action="ignore"),
                redirect_stdout(io.StringIO()),
                redirect_stderr(io.StringIO()),
            ):
                program = torch.onnx.export(
                    self, example, input_names=["pixels"], output_names=["features"], opset_version=OPSET, verbose=False
                )
        except torch.onnx.OnnxExporterError as error:
            raise WastebenchError(f"torch can't convert {name} to ONNX: {get_first_line(error.__cause__)}") from error
        model = program.model_proto
        for node in model.graph.node:  # the metadata holds local source file paths
            node.ClearField("metadata_props")
        return model

    def verify_conversion(self, directory: Path) -> None:
        """Raises an error unless the converted graph in `directory` reproduces torch's features for a probe image."""
        actual = OpenVinoRuntime(directory).extract(self._probe).ravel()
        cosine = actual @ self._expected / (np.linalg.norm(actual) * np.linalg.norm(self._expected))
        if not cosine >= MIN_COSINE_SIMILARITY:
            raise WastebenchError(
                f"{self.backbone.name} is not supported: converting it to ONNX changes its features "
                f"(cosine similarity to torch's: {cosine:.4f})."
            )


def get_first_line(error: BaseException | None) -> str:
    return str(error).strip().partition("\n")[0]
