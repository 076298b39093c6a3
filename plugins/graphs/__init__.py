"""Builds and runs ONNX graphs, the format in which backbones and heads are saved."""
