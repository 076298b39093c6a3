"""Backbones implemented in torch: timm and transformers checkpoints."""
