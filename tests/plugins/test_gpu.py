"""The GPU path, run on the CPU: its batching with a stub network, and its graph interpreter in torch and JAX."""

import threading
from importlib import import_module

import loky
import numpy as np
import pytest

import wastebench
from tests.helpers import create_cache, encode_image, make_noise_image
from wastebench import WastebenchError
from wastebench_plugins.backbones import conversion, gpu_detection, gpu_loaders, gpu_runtime
from wastebench_plugins.backbones.builtin import BACKBONES
from wastebench_plugins.backbones.checkpoints import locate_weights
from wastebench_plugins.backbones.extractor import Extractor
from wastebench_plugins.backbones.graph_interpreter import UnsupportedGraphError
from wastebench_plugins.backbones.storage import BackboneMetadata
from wastebench_plugins.graphs.builder import Graph
from wastebench_plugins.heads.classical import Logistic

IMAGE_SIZE = 16
IMAGES = wastebench.Images(lambda name: encode_image(make_noise_image(int(name))), list(map(str, range(11))))
CHANNEL_MEANS = IMAGES.arrays(IMAGE_SIZE).mean(axis=(1, 2))


def store_backbone(directory, build_features=lambda x: x.graph.ReduceMean(x, [1, 2], keepdims=0)):
    graph = Graph()
    features = build_features(graph.input("pixels", (1, IMAGE_SIZE, IMAGE_SIZE, 3)))
    conversion.write_graph(graph.finish({"features": (features, (1, None))}), directory)
    BackboneMetadata(IMAGE_SIZE).write(directory)
    return directory


def create_loader(batch_sizes, max_batch_size=4, factor=1.0):
    def compute_means(pixels):
        if len(pixels) > max_batch_size:
            raise MemoryError
        batch_sizes.append(len(pixels))
        return factor * pixels.mean(axis=(1, 2), dtype=np.float32)

    return lambda directory, is_fp16: compute_means


@pytest.fixture
def stub_gpu(monkeypatch):
    monkeypatch.setattr(gpu_detection, "has_gpu", lambda framework: framework != "tensorflow")
    monkeypatch.setattr(gpu_loaders, "gpus", lambda: ("NVIDIA H100",))
    monkeypatch.setattr(gpu_runtime, "BATCH_SIZE", 4)


@pytest.mark.parametrize(("max_batch_size", "expected_size"), [(4, 4), (3, 2), (1, 1)])
def test_batches_have_one_size_that_fits_in_memory(max_batch_size, expected_size, stub_gpu, tmp_path, capsys):
    batch_sizes = []
    loaders = {"tensorflow": None, "jax": create_loader(batch_sizes, max_batch_size)}
    extractor = Extractor(store_backbone(tmp_path), None, loaders)
    assert extractor(IMAGES) == pytest.approx(CHANNEL_MEANS)
    assert set(batch_sizes) == {expected_size}
    assert "extracting with jax" in capsys.readouterr().err
    extractor(IMAGES.take([0]))
    assert batch_sizes[-1] == 1  # latency is measured without padding


def test_a_gpu_without_memory_for_one_image_is_an_error(stub_gpu, tmp_path):
    with pytest.raises(WastebenchError, match="out of memory at batch size 1"):
        Extractor(store_backbone(tmp_path), None, {"jax": create_loader([], 0)})(IMAGES)


def test_images_are_decoded_during_inference(stub_gpu, tmp_path):
    last_image_read = threading.Event()

    def read_image(name):
        if name == "10":
            last_image_read.set()
        return encode_image(make_noise_image(0))

    def wait_for_decoding(pixels):
        assert last_image_read.wait(10)
        return np.zeros((len(pixels), 1))

    images = wastebench.Images(read_image, list(map(str, range(11))))
    assert len(gpu_runtime.GpuRuntime(wait_for_decoding, store_backbone(tmp_path))(images)) == 11


def test_a_framework_with_wrong_features_or_a_missing_operator_is_skipped(stub_gpu, tmp_path, capsys):
    def reject_graph(directory, is_fp16):
        raise UnsupportedGraphError("it has Einsum")

    loaders = {"torch": reject_graph, "jax": create_loader([], factor=1.1)}
    assert Extractor(store_backbone(tmp_path), None, loaders)(IMAGES) == pytest.approx(CHANNEL_MEANS)
    notices = capsys.readouterr().err
    assert all(text in notices for text in ("it has Einsum", "differs from the CPU's", "extracting on the CPU"))
    with pytest.raises(WastebenchError, match="Use precision=fp32"):
        Extractor(tmp_path, None, loaders, "fp16")(IMAGES)


@pytest.mark.parametrize(
    ("keras_backend", "expected"),
    [("", "torch jax tensorflow"), ("jax", "jax torch tensorflow"), ("tensorflow", "tensorflow torch jax")],
)
def test_the_keras_backend_is_tried_first(keras_backend, expected, stub_gpu, monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", keras_backend)
    assert " ".join(gpu_loaders.get_pretrained_loaders(BACKBONES["resnet50"], None, None, True)) == expected


def test_a_saved_model_uses_the_gpu_only_for_many_images(stub_gpu, tmp_path):
    extractor, batch_sizes = Extractor.from_saved_model(store_backbone(tmp_path), "fp32", True), []
    extractor.gpu_loaders["torch"] = create_loader(batch_sizes)
    extractor(IMAGES)
    assert not batch_sizes
    extractor(IMAGES.take([0] * 100))
    assert sum(batch_sizes) >= 100
    assert not Extractor.from_saved_model(tmp_path, "int8", True).gpu_loaders


def test_fp16_is_rejected_without_a_gpu(monkeypatch):
    monkeypatch.setattr(gpu_detection, "has_gpu", lambda framework: False)
    with pytest.raises(WastebenchError, match="precision=fp16 needs a GPU"):
        Logistic(seed=0, backbone="mobilenetv2", precision="fp16")


@pytest.fixture(params=["torch", "jax"])
def load_graph(request, monkeypatch):
    pytest.importorskip(request.param)
    monkeypatch.setattr(gpu_detection, "find_torch_gpu", lambda: "cpu")
    module = {"torch": "torch.gpu_network", "jax": "jax_network"}[request.param]
    return import_module(f"wastebench_plugins.backbones.{module}").load_graph


def build_convolutional_features(x):
    """Uses the operators and attributes of converted Keras networks."""
    graph, rng = x.graph, np.random.default_rng(0)
    x = graph.Transpose(graph.Slice(x / 255.0, [-1], [-(2**62)], [3], [-1]), perm=[0, 3, 1, 2])
    channel_count, height = (graph.Gather(graph.Shape(x), [axis]) for axis in (1, 2))
    x = graph.ReverseSequence(graph.Transpose(x, perm=[1, 2, 0, 3]), graph.Expand(channel_count, height))
    x = graph.Transpose(x, perm=[2, 0, 1, 3])
    x = graph.Conv(graph.Pad(x, [0, 0, 1, 0, 0, 0, 2, 3]), rng.normal(size=(6, 3, 3, 3)), pads=[0, 1, 1, 2])
    x = graph.Conv(graph.Relu(x), rng.normal(size=(6, 1, 3, 3)), rng.normal(size=6), group=6, dilations=[2, 2])
    window = {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1, 0, 1, 1]}
    pooled = [graph.MaxPool(x, **window), *(graph.AveragePool(x, count_include_pad=flag, **window) for flag in (0, 1))]
    x = graph.Concat(*pooled, axis=1)
    means = graph.Unsqueeze(graph.Squeeze(graph.GlobalAveragePool(x), [2, 3]), [2, -1])
    means += graph.ReduceMean(x, [2, 3], noop_with_empty_axes=1)
    return graph.Reshape(x * graph.Sigmoid(means) + graph.Erf(x), [1, -1])


def test_interpreted_operators_match_openvino(load_graph, tmp_path):
    expected = Extractor(store_backbone(tmp_path, build_convolutional_features))(IMAGES)
    assert load_graph(tmp_path, False)(IMAGES.arrays(IMAGE_SIZE)) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    "build_maps", [lambda x: x.graph.Elu(x), lambda x: x.graph.MaxPool(x, kernel_shape=[2, 2], ceil_mode=1)]
)
def test_an_unimplemented_operator_or_attribute_is_rejected(build_maps, load_graph, tmp_path):
    with pytest.raises(UnsupportedGraphError):
        load_graph(store_backbone(tmp_path, lambda x: x.graph.Reshape(build_maps(x), [1, -1])), False)


@pytest.mark.slow
@pytest.mark.network
@pytest.mark.parametrize("name", ["mobilenetv2", "dinov2", "siglip2"])
def test_an_interpreted_backbone_matches_openvino(name, load_graph, tmp_path):
    backbone, images = BACKBONES[name], IMAGES.take([0, 1])
    directory = Extractor.from_pretrained(
        backbone, locate_weights(backbone), name, 64, create_cache(tmp_path)
    ).directory
    expected, pixels = Extractor(directory)(images), images.resized(backbone.resizing).arrays(64)
    for is_fp16, tolerance in ((False, 1e-4), (True, gpu_runtime.FP16_TOLERANCE)):
        errors = load_graph(directory, is_fp16)(pixels) - expected
        assert np.linalg.norm(errors) <= tolerance * np.linalg.norm(expected)


@pytest.mark.extended
@pytest.mark.network
def test_a_keras_backbone_is_converted_and_interpreted_with_the_jax_backend(tmp_path):
    pytest.importorskip("jax")
    with loky.ProcessPoolExecutor(1, env={"KERAS_BACKEND": "jax"}) as pool:
        weights = locate_weights(BACKBONES["resnet50"])
        pool.submit(conversion.convert_backbone, BACKBONES["resnet50"], weights, 64, True, tmp_path).result()
    network = import_module("wastebench_plugins.backbones.jax_network").load_graph(tmp_path, False)
    assert network(IMAGES.arrays(64)) == pytest.approx(Extractor(tmp_path)(IMAGES), abs=1e-3)
