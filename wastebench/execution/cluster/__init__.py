"""Execution on a Ray cluster. Nodes need no shared disk: files go through the driver's data directory."""
