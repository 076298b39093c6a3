"""Renders rankings as an HTML page, or as tables, plots and references for a paper."""
