"""Finds the frameworks that have a GPU. An import takes seconds, so none is tried unless a GPU driver is present."""

import sys
from functools import cache
from importlib.util import find_spec

from wastebench import gpus

from ..training.determinism import enable_jax_determinism


@cache
def find_torch_gpu() -> str | None:
    """Returns torch's name for the GPU device, or None if there is none."""
    if not ((gpus() or sys.platform == "darwin") and find_spec("torch")):
        return None
    import torch

    return "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else None


def has_gpu(framework: str) -> bool:
    if framework == "torch":
        return find_torch_gpu() is not None
    if not (gpus() and find_spec(framework)):
        return False
    if framework == "jax":
        enable_jax_determinism()
        import jax

        return jax.default_backend() == "gpu"
    import keras
    import tensorflow as tf

    tf.config.experimental.enable_tensor_float_32_execution(False)  # TF32 would change the features
    return keras.backend.backend() == "tensorflow" and bool(tf.config.list_physical_devices("GPU"))


def get_gpu_platform() -> str:
    """Returns the GPU platform's name, which is part of the features' cache key."""
    return "metal" if sys.platform == "darwin" else "cuda"
