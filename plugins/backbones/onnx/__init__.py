"""Backbones built directly as ONNX graphs."""
