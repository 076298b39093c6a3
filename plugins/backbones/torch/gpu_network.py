"""Runs a converted backbone, or a torch module, on torch's GPU."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional

from .. import gpu_detection
from ..gpu_runtime import Network
from ..graph_interpreter import GraphInterpreter, Primitives
from ..storage import GRAPH_FILE

PRIMITIVES = Primitives(
    numpy=torch,
    convolve=functional.conv2d,
    max_pool=functional.max_pool2d,
    average_pool=functional.avg_pool2d,
    pad=lambda x, padding, value: functional.pad(x, [length for pair in padding[::-1] for length in pair], value=value),
    transpose=torch.permute,
    normalize_layer=lambda x, scale, bias, epsilon: functional.layer_norm(x, x.shape[-1:], scale, bias, epsilon),
    gelu=lambda x, is_approximate: functional.gelu(x, approximate="tanh" if is_approximate else "none"),
    softmax=torch.softmax,
    relu=torch.relu,
    sigmoid=torch.sigmoid,
    erf=torch.erf,
)


def load_graph(directory: Path, is_fp16: bool) -> Network:
    interpreter = GraphInterpreter(directory / GRAPH_FILE, PRIMITIVES)
    device, dtype = gpu_detection.find_torch_gpu(), torch.float16 if is_fp16 else torch.float32
    weights = interpreter.move_weights(lambda array: torch.tensor(array, device=device).to(dtype))
    compute_features = torch.vmap(partial(interpreter, weights))
    return _wrap_function(lambda pixels: compute_features(pixels.to(dtype)))


def load_module(module: torch.nn.Module, is_fp16: bool) -> Network:
    module.to(device := gpu_detection.find_torch_gpu())

    def compute_features(pixels: torch.Tensor) -> torch.Tensor:
        with torch.autocast(device, torch.float16, enabled=is_fp16):
            return module(pixels.float())

    return _wrap_function(compute_features)


def _wrap_function(compute_features: Callable[[torch.Tensor], torch.Tensor]) -> Network:
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False

    def extract_features(pixels: np.ndarray) -> np.ndarray:
        try:
            with torch.no_grad():
                features = compute_features(torch.from_numpy(pixels).to(gpu_detection.find_torch_gpu()))
                return features.float().cpu().numpy()
        except RuntimeError as error:
            if "out of memory" in str(error):  # MPS doesn't raise `torch.OutOfMemoryError`
                raise MemoryError from error
            raise

    return extract_features
