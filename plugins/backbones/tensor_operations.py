"""Pooling and position-embedding interpolation, shared by the ONNX, Keras and torch backbones."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from wastebench import BackboneSpec, WastebenchError


def pool_outputs(
    backbone: BackboneSpec, outputs: Sequence[tuple[Any, int]], pooled: bool, flatten: Callable[[Any], Any], ops: Any
) -> Any:
    """Returns one feature vector per image if `pooled`, or else (patches, channels) per image.

    `outputs` holds (tensor, rank) pairs. `flatten` turns feature maps into tokens; `ops` has `mean` and `concatenate`.
    """
    first, rank = outputs[0]
    if pooled and (backbone.pooling == "own" or rank == 2):
        if outputs[-1][1] != 2:
            raise WastebenchError(f"With pooling='own', {backbone.name}'s last output must be one vector per image.")
        return outputs[-1][0]
    if rank == 2:
        raise WastebenchError(f"{backbone.name} outputs no patch features, which this head needs. Choose another head.")
    tokens = flatten(first) if rank == 4 else first
    if not pooled:
        return tokens
    if backbone.pooling == "mean":
        return ops.mean(tokens, axis=1)
    if backbone.pooling == "first":
        return tokens[:, 0]
    return ops.concatenate([tokens[:, 0], ops.mean(tokens[:, 1:], axis=1)], axis=1)


def resize_position_embeddings(embeddings: np.ndarray, grid_size: int) -> np.ndarray:
    """Interpolates (patches, channels) to a square grid. OpenCV's bicubic kernel equals torch's, as used upstream."""
    source_grid_size = round(len(embeddings) ** 0.5)
    if grid_size == source_grid_size:
        return embeddings
    import cv2

    planes = embeddings.T.reshape(-1, source_grid_size, source_grid_size)
    resized = (cv2.resize(plane, (grid_size, grid_size), interpolation=cv2.INTER_CUBIC) for plane in planes)
    return np.transpose([plane.ravel() for plane in resized])
