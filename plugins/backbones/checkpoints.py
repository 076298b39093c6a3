"""Locates and reads a backbone's checkpoint, on Hugging Face or in a local directory."""

import json
from dataclasses import replace
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from wastebench import BackboneSpec, WastebenchError, path_digest


def get_checkpoint_name(backbone: BackboneSpec, directory: Path | None) -> str:
    """Identifies the weights by revision or content digest, never by a local path."""
    return f"local weights {path_digest(directory)[:16]}" if directory else str(backbone.checkpoint or backbone.name)


def locate_weights(backbone: BackboneSpec, directory: Path | None = None) -> Path | None:
    """Returns the weights' directory, downloading them if needed. None if the network's library downloads them."""
    checkpoint = backbone.checkpoint
    files = checkpoint.files if checkpoint else ()
    if directory and (missing := [name for name in files if not (directory / name).is_file()]):
        raise WastebenchError(f"--param weights: {directory} is missing {' and '.join(missing)}.")
    if directory or not (checkpoint and checkpoint.on_hub):
        return directory
    from huggingface_hub import hf_hub_download
    from huggingface_hub.utils import httpx

    try:
        paths = [hf_hub_download(checkpoint.repository, name, revision=checkpoint.revision) for name in files]
    except (OSError, httpx.HTTPError) as error:
        raise WastebenchError(
            f"Can't download https://huggingface.co/{checkpoint.repository} ({type(error).__name__}). Check your "
            f"connection or proxy, or put its {' and '.join(files)} in a directory and pass "
            "--param weights=DIR."
        ) from error
    return Path(paths[0]).parents[files[0].count("/")]


def read_config(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes()))
    except ValueError, TypeError:
        raise WastebenchError(f"{file} is not a JSON object.") from None


def resolve_spec(backbone: BackboneSpec, weights: Path | None, size: int | None) -> BackboneSpec:
    """Returns `backbone` with the preprocessing that its checkpoint specifies, and with `size` if one is given."""
    if backbone.completion and weights:
        backbone = backbone.completion(backbone, weights)
    return replace(backbone, size=size or backbone.size)


class Tensors:
    """The tensors of `directory`/model.safetensors, read on demand as float32."""

    def __init__(self, directory: Path, architecture: str) -> None:
        self._error_prefix = f"{directory} does not hold the weights of {architecture}"
        try:
            self._file = safe_open(directory / "model.safetensors", "np")
        except SafetensorError as error:
            raise WastebenchError(f"{self._error_prefix}: {error}.") from None
        self._names = set(self._file.keys())

    def __contains__(self, name: str) -> bool:
        return name in self._names

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self:
            raise WastebenchError(f"{self._error_prefix}: the tensor {name} is missing.")
        return self._file.get_tensor(name).astype(np.float32, copy=False)

    def get_layer(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        return self[f"{name}.weight"], self[f"{name}.bias"]

    def list_blocks(self, prefix: str) -> list[str]:
        """Returns the names of a transformer's blocks, in order."""
        names = (f"{prefix}.{index}" for index in count())
        return list(takewhile(lambda name: f"{name}.mlp.fc1.weight" in self, names))

    def read_rows(self, name: str, indices: list[int]) -> np.ndarray:
        """Reads the rows `indices` of the tensor `name`, without loading the rest."""
        table = self._file.get_slice(name)
        return np.concatenate([table[index : index + 1] for index in indices], dtype=np.float32)
