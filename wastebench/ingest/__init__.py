"""Reads custom datasets: one reader per format, then grouping and splitting."""
