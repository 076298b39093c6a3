"""Resolves the entry, run and dataset names on a command line to stored runs."""
