"""Makes JAX deterministic on a GPU, without importing a framework."""

import os


def enable_jax_determinism() -> None:
    """Call before JAX first computes. The user's own `XLA_FLAGS` take precedence."""
    if "xla_gpu_deterministic_ops" not in (flags := os.environ.get("XLA_FLAGS", "")):
        os.environ["XLA_FLAGS"] = f"--xla_gpu_deterministic_ops=true {flags}"
