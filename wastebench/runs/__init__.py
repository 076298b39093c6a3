"""Entries, run records and their storage in the data directory."""
