"""Runs a backbone on a GPU, in padded batches of one size, while the next images are decoded."""

import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from tqdm import tqdm

from wastebench import WastebenchError

from . import stream_check
from .storage import BackboneMetadata

if TYPE_CHECKING:
    from wastebench import Images

BATCH_SIZE = 128
PREFETCHED_BATCHES = 3
FP16_TOLERANCE = 0.045  # the relative L2 error at a cosine similarity of 0.999

# From a batch of uint8 images to their float32 features. It raises `MemoryError` if the GPU's memory runs out.
Network = Callable[[np.ndarray], np.ndarray]


def print_notice(message: str) -> None:
    tqdm.write(message, sys.stderr)


class GpuRuntime:
    def __init__(self, network: Network, directory: Path) -> None:
        self._network, self._directory, self._metadata = network, directory, BackboneMetadata.read(directory)
        self._batch_size = BATCH_SIZE
        self._thread = ThreadPoolExecutor(1)  # always the same thread, since torch caches cuDNN's plans per thread

    def matches_reference(self, is_fp16: bool) -> bool:
        """Whether the probe images' features match those that the CPU computed when the backbone was converted."""
        assert self._metadata.size
        if (reference := stream_check.get_reference(self._directory)) is None:
            return True
        features = self._thread.submit(self._extract_padded, stream_check.make_probe_images(self._metadata.size))
        tolerance = FP16_TOLERANCE if is_fp16 else stream_check.FULL_PRECISION_TOLERANCE
        return stream_check.are_close(stream_check.sample_features(features.result())[None], reference, tolerance)

    def __call__(self, images: Images) -> np.ndarray:
        assert self._metadata.size
        batches = images.resized(self._metadata.resizing).batches(self._metadata.size, BATCH_SIZE)
        # A single image is not padded, so that its time is the latency at batch size 1.
        extract = self._network if len(images) == 1 else self._extract_padded
        results = self._thread.map(extract, batches, buffersize=PREFETCHED_BATCHES)
        return np.concatenate([stream_check.compact_features(features) for features in results])

    def _extract_padded(self, pixels: np.ndarray) -> np.ndarray:
        """Every batch has one shape, so that XLA compiles once and an image's features don't depend on its batch."""
        outputs = []
        while len(batch := pixels[: self._batch_size]):
            padding = [(0, self._batch_size - len(batch)), (0, 0), (0, 0), (0, 0)]
            try:
                outputs.append(self._network(np.pad(batch, padding) if padding[0][1] else batch)[: len(batch)])
                pixels = pixels[len(batch) :]
            except MemoryError:
                self._halve_batch_size()
        return np.concatenate(outputs)

    def _halve_batch_size(self) -> None:
        if self._batch_size == 1:
            raise WastebenchError(
                "The GPU ran out of memory at batch size 1. Free it, or set CUDA_VISIBLE_DEVICES=-1 to use the CPU."
            )
        self._batch_size //= 2
        print_notice(f"The GPU ran out of memory, so the batch size is now {self._batch_size}.")
