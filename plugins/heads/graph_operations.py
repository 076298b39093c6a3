"""Graph operations that several heads use."""

from typing import TYPE_CHECKING

import numpy as np

from ..graphs.head import HeadWeights

if TYPE_CHECKING:
    from ..graphs.builder import Value


def fit_standardisation(features: np.ndarray, is_few_shot: bool = False) -> tuple[HeadWeights, np.ndarray]:
    """Returns the mean and scale, and `features` standardised in place, since a copy would double peak memory."""
    mean = features.mean(axis=0, dtype=np.float64).astype(np.float32)
    centred = np.subtract(features, mean, out=features)
    std = np.sqrt(np.einsum("ij,ij->j", centred, centred) / len(centred))
    if is_few_shot:  # a feature that is nearly constant over a few images would dominate every other image
        std = np.maximum(std, np.sqrt(np.mean(std**2)))
    scale = np.where(std > 1e-6, std, 1).astype(np.float32)
    centred /= scale
    return {"mean": mean, "scale": scale}, centred


def standardise(x: Value, weights: HeadWeights) -> Value:
    return (x - weights["mean"]) / weights["scale"] if "mean" in weights else x


def compute_squared_distances(x: Value, vectors: np.ndarray) -> Value:
    graph = x.graph
    partial_distances = graph.Gemm(x, vectors, np.einsum("ij,ij->i", vectors, vectors), alpha=-2.0, transB=1)
    return graph.Relu(partial_distances + graph.ReduceSum(x * x, [1]))


def apply_dense_layers(x: Value, weights: HeadWeights) -> Value:
    """Applies dense layers with ReLU between them, then a softmax."""
    x = standardise(x, weights)
    for index in range(sum(name.startswith("kernel") for name in weights)):
        x = (x.graph.Relu(x) if index else x) @ weights[f"kernel{index}"] + weights[f"bias{index}"]
    return x.graph.Softmax(x)


def reweight_probabilities(probabilities: Value, class_factors: np.ndarray) -> Value:
    weighted = probabilities * class_factors
    return weighted / weighted.graph.ReduceSum(weighted, [1])
