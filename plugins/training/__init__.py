"""Keras training, shared by networks, neural heads and fine-tuning."""
