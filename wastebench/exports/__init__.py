"""Writes, checks and loads exports: ONNX or LiteRT directories that run without wastebench."""
