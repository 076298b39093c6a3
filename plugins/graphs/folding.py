"""Folds an ONNX graph's constants, which the quantizers need."""

from pathlib import Path

import onnxruntime


def write_folded_graph(model: Path | bytes, output_file: Path) -> None:
    """Writes `model` to `output_file` with batch normalization and constant expressions folded into its weights."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(output_file)
    disabled = ["MatMulAddFusion"]  # its reshapes hide attention from OpenVINO
    onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"], disabled_optimizers=disabled)
