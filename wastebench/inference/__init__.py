"""Saved models: loading, prediction and abstention."""
