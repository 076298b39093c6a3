"""Feature extraction from empty caches, compared with Keras, torch and a bare matrix multiplication."""

import time
import timeit
from collections import Counter

import numpy as np
import pytest

import wastebench
from tests.helpers import create_cache, write_file
from wastebench_plugins.backbones.checkpoints import locate_weights
from wastebench_plugins.backbones.extractor import Extractor
from wastebench_plugins.backbones.runtime import has_bf16
from wastebench_plugins.backbones.storage import GRAPH_FILE

from .measurement import HAS_TORCH, measure_peer

# GFLOP per image, and how many images are timed.
WORKLOADS = {
    "resnet50": (8.2, 256),
    "dinov2": (12.2, 192),
    "mobilenetv2": (0.6, 768),
    "siglip2": (35.4, 96),
    "facebook/dinov2-base": (46.3, 64),
    "timm/resnet50.a1_in1k": (8.2, 256),
}
REDUCED_PRECISIONS = {"resnet50": ["int8"], "siglip2": ["int8", *["bf16"] * has_bf16()]}
WARM_UP = 8


def measure_matmul_gflops():
    """The best of two libraries and three sizes, since either may have poor kernels for a processor."""
    import openvino
    from openvino import opset13

    def measure_rate(size):
        matrix = np.random.default_rng(0).random((size, size), np.float32)
        left = opset13.parameter(matrix.shape, np.float32)
        graph = openvino.Model(opset13.matmul(left, opset13.constant(matrix), False, False), [left])
        request = openvino.compile_model(graph, "CPU", {"INFERENCE_PRECISION_HINT": "f32"}).create_infer_request()
        request.infer(matrix)
        multiplications = lambda: matrix @ matrix, lambda: (request.start_async(), request.wait())
        return 2 * size**3 / min(min(timeit.repeat(multiply, number=1, repeat=8)) for multiply in multiplications) / 1e9

    return max(map(measure_rate, (1024, 2048, 4096)))


@pytest.mark.parametrize("backbone", WORKLOADS)
def test_extraction(backbone, fetch_published, tmp_path, benchmark, print_table):
    files = sorted(fetch_published("compostnet").glob("train/*/*"), key=lambda file: file.name)
    gigaflops, timed_count = WORKLOADS[backbone]
    image_directory = tmp_path / "timed"
    for index, file in enumerate(files[: WARM_UP + timed_count]):
        write_file(
            image_directory / ("train" if index < WARM_UP else "val") / file.parent.name / file.name, file.read_bytes()
        )

    def measure(library):
        return measure_peer("linear_probe", "extract", library, backbone, image_directory).output

    measurements = {"wastebench": benchmark.pedantic(measure, ["wastebench-fp32"], rounds=1)}
    peak_gflops = measure_matmul_gflops()  # straight after, since a machine's speed drifts
    measurements |= {
        f"wastebench, {precision}": measure(f"wastebench-{precision}")
        for precision in REDUCED_PRECISIONS.get(backbone, ())
    }
    if "/" not in backbone:
        measurements["keras"] = measure("keras")
    measurements |= {library: measure(library) for library in ("torch", "torch-channels-last") if HAS_TORCH}
    wastebench_rate = measurements["wastebench"]["rate"]
    print_table(
        ("implementation", "set-up, s", "images/s", "speedup", f"fraction of {peak_gflops:.0f} GFLOP/s"),
        [
            (
                name,
                measurement["setup"],
                measurement["rate"],
                wastebench_rate / measurement["rate"],
                measurement["rate"] * gigaflops / peak_gflops,
            )
            for name, measurement in measurements.items()
        ],
    )


@pytest.mark.parametrize("backbone", ["resnet50", "dinov2", "siglip2"])
def test_profile(backbone, fetch_published, benchmark, print_table):
    """Where one core's time goes, by OpenVINO's own counters."""
    import openvino

    spec = wastebench.find_backbone(backbone)
    directory = Extractor.from_pretrained(spec, locate_weights(spec), backbone, None, create_cache()).directory
    settings = {"PERF_COUNT": True, "INFERENCE_NUM_THREADS": 1, "INFERENCE_PRECISION_HINT": "f32"}
    request = openvino.compile_model(directory / GRAPH_FILE, "CPU", settings).create_infer_request()
    images = wastebench.open_images(fetch_published("compostnet") / "val")
    started = time.process_time()
    pixels = images.resized(spec.resizing).arrays(224)
    milliseconds = Counter({"decoding": 1000 * (time.process_time() - started) / len(images)})
    benchmark.pedantic(request.infer, [pixels[:1].astype(np.float32)], rounds=20)
    for step in request.profiling_info:  # each is a mean over the rounds
        milliseconds[step.node_type] += 1000 * step.real_time.total_seconds()
    print_table(
        ("step", "ms per image", "fraction, %"),
        [(*row, 100 * row[1] / milliseconds.total()) for row in milliseconds.most_common(8)],
    )
