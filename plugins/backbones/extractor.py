"""Extracts a backbone's features once per image, and caches them for all heads and seeds."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

import wastebench
from wastebench import BackboneSpec, CodeVersion, WastebenchError, gpus

from .. import versions
from . import gpu_detection, runtime
from .gpu_loaders import Loaders, can_use_gpu, get_graph_loaders, get_pretrained_loaders
from .gpu_runtime import GpuRuntime, print_notice
from .storage import GRAPH_FILE, BackboneMetadata
from .stream_check import compact_features, require_finite

if TYPE_CHECKING:
    from wastebench import Cache, Images

CALIBRATION_IMAGE_COUNT = 100
# Images per call of the GPU runtime, within which decoding overlaps inference. Patch features need more memory.
GPU_CHUNK_SIZE, GPU_PATCH_CHUNK_SIZE = 4096, 1024
# A saved model runs fewer images on the CPU, which takes less time than starting a GPU framework.
MIN_SAVED_MODEL_GPU_IMAGES = 100


def get_backbone_version(backbone: BackboneSpec) -> CodeVersion:
    """Returns a version that covers everything that determines `backbone`'s features, except user parameters."""
    fields = [backbone.checkpoint, backbone.size, backbone.resizing, backbone.normalisation, backbone.pooling]
    digest = hashlib.sha256(repr([*fields, backbone.learning_rates, backbone.blocks]).encode()).hexdigest()
    code = versions.BACKBONES | CodeVersion({f"description of {backbone.name}": int(digest[:12], 16)})
    candidates = (backbone.onnx, backbone.keras, backbone.torch, backbone.text, backbone.completion)
    functions = [function for function in candidates if function]
    if declared := backbone.code:
        # Constructed here, so that it doesn't cover the source of a head from the backbone's package.
        code |= CodeVersion(declared.numbers, declared.libraries, declared.files)
        functions = [function for function in functions if not declared.covers(function)]
    elif not backbone.onnx:
        code |= versions.KERAS_CONVERSION if backbone.keras else versions.TORCH_CONVERSION
    for function in functions:
        code |= wastebench.source_version(function)
    return code


@dataclass(frozen=True)
class CacheLocation:
    """The cache key and code version under which a converted backbone's features are stored."""

    cache: Cache
    title: str
    key: list[object] | str  # or its digest
    code: CodeVersion

    @property
    def digest(self) -> str:
        return self.key if isinstance(self.key, str) else hashlib.sha256(json.dumps(self.key).encode()).hexdigest()

    def to_json(self) -> list[Any]:
        """Returns what a saved model stores to find its cached features again."""
        return [self.title, self.digest, dict(self.code.numbers), list(self.code.libraries)]

    @classmethod
    def from_json(cls, cache: Cache, title: str, digest: str, numbers: dict[str, int], libraries: list[str]) -> Self:
        return cls(cache, title, digest, CodeVersion(numbers, libraries))


@dataclass
class Extractor:
    directory: Path  # holds the converted backbone
    location: CacheLocation | None = None  # a loaded model has none until it is given a cache
    gpu_loaders: Loaders = field(default_factory=dict)
    precision: str = "fp32"
    min_gpu_images: int = 0
    pooled: bool = True

    @classmethod
    def from_saved_model(cls, directory: Path, precision: str, pooled: bool) -> Self:
        can_interpret = precision in ("fp32", "fp16") and (directory / GRAPH_FILE).exists()
        loaders = get_graph_loaders() if can_interpret else {}
        return cls(directory, None, loaders, precision, MIN_SAVED_MODEL_GPU_IMAGES, pooled)

    @classmethod
    def from_pretrained(
        cls,
        backbone: BackboneSpec,
        weights: Path | None,
        checkpoint: str,
        size: int | None,
        cache: Cache,
        pooled: bool = True,
    ) -> Self:
        def write_graph(directory: Path) -> None:
            from .conversion import convert_backbone

            convert_backbone(backbone, weights, size, pooled, directory)

        key: list[object] = [f"{backbone.name} graph", checkpoint, size, pooled]
        title = f"{backbone.name.partition('@')[0]} features"
        location = CacheLocation(cache, title, key, get_backbone_version(backbone))
        directory = cache.folder(key, write_graph, location.code, trained=False)
        return cls(directory, location, get_pretrained_loaders(backbone, weights, size, pooled), pooled=pooled)

    def to_precision(self, precision: str, train: Images) -> Extractor:
        """Returns an extractor at `precision`. bf16 and int8 run on the CPU; an int8 CNN is calibrated on `train`."""
        assert self.location
        if precision == "fp32":
            return self
        location = replace(self.location, title=f"{precision} {self.location.title}")
        if precision == "fp16":
            return replace(self, location=location, precision=precision)
        if precision == "bf16":
            return Extractor(self.directory, location, precision=precision)
        calibration = train.take(np.linspace(0, len(train) - 1, min(len(train), CALIBRATION_IMAGE_COUNT), dtype=int))

        def quantise_weights(directory: Path) -> None:
            from . import quantization

            quantization.quantise_weights(self.directory, directory)

        def quantise_static(directory: Path) -> None:
            from . import quantization

            quantization.quantise_static(self.directory, directory, calibration)

        # A transformer needs no calibration, so all datasets, folds and few-shot draws share its graph and features.
        key: list[object] = ["int8 graph", location.key]
        code = location.code | versions.INT8
        directory = location.cache.folder(key, quantise_weights, code, trained=False)
        if not (directory / GRAPH_FILE).exists():
            key = [*key, calibration.keys]
            directory = location.cache.folder(key, quantise_static, code, trained=False)
        return Extractor(directory, replace(location, key=key, code=code))

    @cached_property
    def metadata(self) -> BackboneMetadata:
        return BackboneMetadata.read(self.directory)

    @cached_property
    def _cpu_runtime(self) -> Callable[[Images], np.ndarray]:
        return runtime.OpenVinoRuntime(self.directory, self.precision == "bf16")

    @cached_property
    def _gpu_runtime(self) -> Callable[[Images], np.ndarray]:
        """The first framework that reproduces the CPU's features. In fp32, the last resort is the CPU."""
        from .graph_interpreter import UnsupportedGraphError

        title, is_fp16 = self.location.title if self.location else "features", self.precision == "fp16"
        for framework in filter(gpu_detection.has_gpu, self.gpu_loaders):
            try:
                gpu_runtime = GpuRuntime(self.gpu_loaders[framework](self.directory, is_fp16), self.directory)
                if gpu_runtime.matches_reference(is_fp16):
                    print_notice(f"{title}: extracting with {framework} on {next(iter(gpus()), 'the GPU')}")
                    return gpu_runtime
                cause = "the result differs from the CPU's"
            except UnsupportedGraphError as error:
                cause = str(error)
            print_notice(f"{title}: {framework} can't run the backbone on the GPU, because {cause}.")
        if is_fp16:
            raise WastebenchError("No framework can run this backbone in fp16. Use precision=fp32.")
        print_notice(f"{title}: extracting on the CPU")
        return self._cpu_runtime

    def __call__(self, images: Images) -> np.ndarray:
        use_gpu = len(images) >= self.min_gpu_images and can_use_gpu(self.gpu_loaders)

        def compute_features(images: Images) -> np.ndarray:
            return require_finite(compact_features((self._gpu_runtime if use_gpu else self._cpu_runtime)(images)))

        if not (location := self.location):
            return compute_features(images)
        key: list[object] = [location.title, location.digest, gpu_detection.get_gpu_platform() if use_gpu else False]
        options = {"chunk_size": GPU_CHUNK_SIZE if self.pooled else GPU_PATCH_CHUNK_SIZE} if use_gpu else {}
        return location.cache.rows(key, images, compute_features, location.code, **options)
