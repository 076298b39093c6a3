"""Predictions files, classification metrics, bootstrap confidence intervals and the paired permutation test."""
