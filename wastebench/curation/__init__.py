"""Rebuilds the published manifests from the full upstream data."""
