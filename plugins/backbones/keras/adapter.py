"""Wraps a backbone as a Keras model from pixels in [0, 255] to features, for fine-tuning, GPUs and conversion."""

import re
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import layers

from wastebench import BackboneSpec, Normalisation, WastebenchError

from ...training.cpu_workarounds import list_leaf_layers
from ..tensor_operations import pool_outputs


def build_network(backbone: BackboneSpec, weights: Path | None, size: int, pooled: bool = True) -> keras.Model:
    assert backbone.keras
    pixels = keras.Input((size, size, 3))
    outputs = keras.tree.flatten(backbone.keras(weights, size)(normalise_pixels(backbone.normalisation, pixels)))
    outputs_and_ranks = [(output, len(output.shape)) for output in outputs]
    features = pool_outputs(backbone, outputs_and_ranks, pooled, _flatten_maps, keras.ops)
    return keras.Model(pixels, features, name=backbone.name)


def _flatten_maps(maps: Any) -> Any:
    return layers.Reshape((-1, maps.shape[-1]))(maps)


def normalise_pixels(normalisation: Normalisation, pixels: Any) -> Any:
    ordered = keras.ops.flip(pixels, axis=-1) if normalisation.blue_first else pixels
    mean, std = np.multiply(normalisation.mean, 255), np.multiply(normalisation.std, 255)
    return layers.Normalization(mean=mean.tolist(), variance=(std**2).tolist())(ordered)


def freeze_first_blocks(network: keras.Model, backbone: BackboneSpec, count: int) -> None:
    """Freezes the stem and the first `count` blocks."""
    leaf_layers = list_leaf_layers(network)
    matches = (re.search(backbone.blocks, layer.name) for layer in leaf_layers if backbone.blocks)
    block_ends = {match[0]: index for index, match in enumerate(matches) if match}
    if not 0 < count <= len(block_ends):
        raise WastebenchError(f"--param freeze_blocks: {backbone.name} has {len(block_ends)} blocks, not {count}.")
    for layer in leaf_layers[: list(block_ends.values())[count - 1] + 1]:
        layer.trainable = False
