"""Backbones implemented in Keras."""
