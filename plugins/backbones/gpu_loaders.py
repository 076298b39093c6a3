"""Lists the ways to load a backbone on a GPU, one per framework, in order of preference."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from wastebench import BackboneSpec, gpus

from . import gpu_detection, import_lazily
from .checkpoints import resolve_spec
from .gpu_runtime import Network

Loader = Callable[[Path, bool], Network]  # (the converted backbone's directory, is_fp16)
Loaders = dict[str, Loader]  # by framework


def get_graph_loaders() -> Loaders:
    """Returns the loaders that need only the converted graph. They are for NVIDIA GPUs."""
    modules = {"torch": "torch.gpu_network", "jax": "jax_network"} if gpus() else {}
    return _prefer_keras_backend({name: import_lazily(module, "load_graph") for name, module in modules.items()})


def create_keras_loader(build_network: Callable[[], Any]) -> Loader:
    return lambda _, is_fp16: import_lazily("keras.gpu_network", "load_network")(build_network, is_fp16)


def get_pretrained_loaders(backbone: BackboneSpec, weights: Path | None, size: int | None, pooled: bool) -> Loaders:
    def build_keras_network() -> Any:
        spec = resolve_spec(backbone, weights, size)
        return import_lazily("keras.adapter", "build_network")(spec, weights, spec.size, pooled)

    def load_torch_module(_: Path, is_fp16: bool) -> Network:
        from .torch.adapter import TorchBackbone
        from .torch.gpu_network import load_module

        return load_module(TorchBackbone(resolve_spec(backbone, weights, size), weights, pooled), is_fp16)

    loaders = get_graph_loaders() | ({"tensorflow": create_keras_loader(build_keras_network)} if backbone.keras else {})
    loaders = _prefer_keras_backend(loaders)
    if backbone.torch:  # the original module has fused kernels, and operators that the interpreter lacks
        return {"torch": load_torch_module} | {name: loader for name, loader in loaders.items() if name != "torch"}
    return loaders


def can_use_gpu(loaders: Loaders) -> bool:
    return any(map(gpu_detection.has_gpu, loaders))


def _prefer_keras_backend(loaders: Loaders) -> Loaders:
    return dict(sorted(loaders.items(), key=lambda item: item[0] != os.environ.get("KERAS_BACKEND")))
