"""Checks every stream of an OpenVINO compilation: rarely, one silently gives wrong features for every image."""

from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from wastebench import WastebenchError, cores

from .storage import GRAPH_FILE, REFERENCE_FILE

MAX_REFERENCE_VALUES = 1024  # per image: patch features would otherwise add megabytes to a saved model
# Relative L2 errors. int8 and bf16 round differently from the reference, but identically in every stream.
# Their errors reach 0.2 (int8 MobileNetV2 on AVX2); a different image's features are 0.55 or more away.
FULL_PRECISION_TOLERANCE = 0.01
REDUCED_PRECISION_TOLERANCE = 0.35
STREAM_TOLERANCE = 0.01
ABSOLUTE_TOLERANCE = 1e-6
MAX_ROUNDS = 50  # a graph that runs in microseconds can leave a stream without requests indefinitely

Inference = Callable[[Sequence[np.ndarray]], tuple[np.ndarray, list[int]]]  # from images to features and tags


def make_probe_images(image_size: int) -> np.ndarray:
    """Returns two images: concentric rings and tiled gradients. Stored references depend on the exact pixels."""
    y, x, channel = np.indices((image_size, image_size, 3), dtype=np.int64)
    y, x = y * 256 // image_size, x * 256 // image_size
    rings = ((x - 96) ** 2 + (y - 128) ** 2) // 32 + 40 * channel
    tiles = x * (channel + 1) // 2 + y * (3 - channel) + 96 * (x // 64 + y // 64)
    return np.abs(np.stack([rings, tiles]) % 510 - 255).astype(np.uint8)


def sample_features(features: np.ndarray) -> np.ndarray:
    """Returns up to MAX_REFERENCE_VALUES evenly spaced values of each row."""
    rows = features.reshape(len(features), -1)
    value_count = min(rows.shape[1], MAX_REFERENCE_VALUES)
    return rows[:, np.arange(value_count) * rows.shape[1] // value_count].astype(np.float32)


def compact_features(features: np.ndarray) -> np.ndarray:
    """Returns patch features in 16 bits, since they take 100 times the space of pooled ones."""
    return features.astype(np.float16, copy=False) if features.ndim > 2 else features


def require_finite(features: np.ndarray) -> np.ndarray:
    if not np.isfinite(features).all():
        raise WastebenchError(
            "The backbone's features contain NaN or infinity. "
            "Check its weights or, if fine-tuning diverged, lower the learning rate."
        )
    return features


def get_reference(directory: Path) -> np.ndarray | None:
    """Returns the probe images' features, computed if none are stored. None if ONNX Runtime cannot load the graph."""
    file = directory / REFERENCE_FILE
    return np.load(file) if file.exists() else _compute_reference(directory)


def write_reference(directory: Path) -> None:
    if (reference := _compute_reference(directory)) is not None:
        np.save(directory / REFERENCE_FILE, reference)


def _compute_reference(directory: Path) -> np.ndarray | None:
    import onnxruntime
    from onnxruntime.capi import onnxruntime_pybind11_state as errors

    if not (directory / GRAPH_FILE).exists():  # format 1 is OpenVINO IR
        return None
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = cores()
    options.log_severity_level = 4  # fatal only
    # Optimization costs more than two images save, and its fused int8 kernels can saturate on AVX2.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        session = onnxruntime.InferenceSession(directory / GRAPH_FILE, options, ["CPUExecutionProvider"])
    except errors.Fail, errors.InvalidGraph, errors.NotImplemented:  # an operator that only OpenVINO implements
        return None
    (pixels,) = session.get_inputs()
    images = make_probe_images(pixels.shape[1]).astype(np.float32)
    features = np.concatenate([session.run(None, {pixels.name: image[None]})[0] for image in images])
    return sample_features(require_finite(features))


def add_tag_output(model: Any) -> None:
    """Adds an output whose value, the tag, is the next number of a seeded sequence.

    OpenVINO does not report which stream served a request. Each stream has its own generator state and so emits each
    tag once: N equal tags come from N different streams.
    """
    from openvino import opset13

    bounds = np.int32(0), np.int32(2**31 - 1)
    tag = opset13.random_uniform(np.array([1]), *bounds, "i32", global_seed=1, op_seed=1)
    model.add_results([opset13.result(tag)])


def is_quantized(model: Any) -> bool:
    constants = (node for node in model.get_ops() if node.get_type_name() == "Constant")
    return any(node.get_element_type().get_type_name() in ("i8", "u8") for node in constants)


def check_streams(
    infer: Inference, stream_count: int, images: np.ndarray, reference: np.ndarray, tolerance: float
) -> bool:
    """Whether every stream's features for each of `images` are finite and match `reference` and the other streams."""
    for image, expected in zip(images, reference, strict=True):
        tag_counts: Counter[int] = Counter()
        first_row = None
        for _ in range(MAX_ROUNDS):
            rows, tags = infer([image] * stream_count)
            first_row = rows[0] if first_row is None else first_row
            if not (
                np.isfinite(rows).all()
                and are_close(sample_features(rows), expected, tolerance)
                and are_close(rows, first_row, STREAM_TOLERANCE)
            ):
                return False
            tag_counts.update(tags)
            if max(tag_counts.values()) >= stream_count:
                break
    return True


def are_close(rows: np.ndarray, expected: np.ndarray, tolerance: float) -> bool:
    expected = expected.astype(np.float64)  # squares of float32 values can overflow
    max_error = tolerance * np.linalg.norm(expected) + ABSOLUTE_TOLERANCE
    return all(np.linalg.norm(row - expected) <= max_error for row in rows)
