"""Keras networks that are trained end to end."""
