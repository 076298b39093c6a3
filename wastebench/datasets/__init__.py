"""Manifests, image stores, splits and downloads."""
