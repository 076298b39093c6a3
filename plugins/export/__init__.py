"""Writes a network as an ONNX or a LiteRT file, for a model's `export` method."""
