"""Compares exported resizing with Pillow's, and the LiteRT translation with ONNX Runtime."""

from dataclasses import asdict
from itertools import product

import numpy as np
import onnx
import onnxruntime
import pytest
from PIL import Image
from sklearn.datasets import make_classification
from sklearn.linear_model import LogisticRegression, RidgeClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import Normalizer

import wastebench
from tests.helpers import encode_image, make_noise_image
from tests.helpers.weights import get_weights_or_skip
from wastebench import ModelInput, Resizing, WastebenchError
from wastebench.exports.clients.classify import resize_image
from wastebench.exports.runtime import ExportedModel
from wastebench.images.resizing import FITS, INTERPOLATIONS
from wastebench_plugins.backbones.builtin import DINOV2
from wastebench_plugins.backbones.conversion import convert_backbone
from wastebench_plugins.export.onnx_file import build_resize
from wastebench_plugins.export.parts import BackboneNetwork
from wastebench_plugins.export.writer import write_backbones_and_head, write_network
from wastebench_plugins.graphs.builder import Graph
from wastebench_plugins.graphs.head import Head
from wastebench_plugins.heads import classical, neural, text
from wastebench_plugins.heads.estimator_export import convert_estimator
from wastebench_plugins.heads.estimator_head import EstimatorHead

FLOAT, DOUBLE = onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE
RNG = np.random.default_rng(0)
SHAPES = [(384, 512), (441, 300), (24, 32), (23, 32), (13, 18), (48, 64), (7, 900), (1, 1)]
RESIZINGS = [
    *(Resizing(interpolation, fit) for interpolation, fit in product(INTERPOLATIONS, FITS)),
    *(
        Resizing("bicubic", fit, crop, centring, (9, 120, 255))
        for fit, crop, centring in product(FITS, (0.875, 1.15), ("floor", "round"))
    ),
]


def make_weights(*shape):
    return RNG.normal(size=shape).astype(np.float32)


def run_onnx(model, array):
    session = onnxruntime.InferenceSession(model if isinstance(model, bytes) else model.SerializeToString())
    return session.run(None, {session.get_inputs()[0].name: array})[0]


def has_float64(model):
    graph = onnx.shape_inference.infer_shapes(model).graph
    types = [value.type.tensor_type.elem_type for value in graph.value_info]
    return DOUBLE in {*types, *(tensor.data_type for tensor in graph.initializer)}


def run_translated(model, array):
    import tensorflow as tf

    from wastebench_plugins.export.translation import translate

    return np.asarray(translate(model, [tf.constant(array)], [])[0])


@pytest.mark.parametrize("resizing", RESIZINGS, ids=lambda resizing: "-".join(map(str, [*vars(resizing).values()][:4])))
def test_both_kinds_of_export_resize_as_wastebench_does(resizing):
    model_input, graph = ModelInput((24, 32), resizing), Graph()
    pixels = build_resize(graph.input("image", ("height", "width", 3), np.uint8), model_input)
    model = graph.finish({"pixels": (pixels, (1, 24, 32, 3))})
    onnx.checker.check_model(model, full_check=True)
    assert not has_float64(model)
    for shape in SHAPES:
        noise = RNG.integers(256, size=(*shape, 3), dtype=np.uint8)
        expected = np.asarray(resizing.apply(image := Image.fromarray(noise), model_input.size))
        errors = np.abs(run_onnx(model, noise)[0] - expected)
        if resizing.interpolation in ("nearest", "box"):
            # On an exact tie between two pixels, Pillow's choice depends on its float64 rounding errors.
            assert np.mean(errors > 1) < 0.15, shape
        else:
            assert errors.max() <= 2, shape
            assert errors.mean() < 0.1, shape
        assert np.array_equal(resize_image(image, asdict(model_input)), expected), shape


def test_a_networks_float64_becomes_float32(tmp_path):
    graph = Graph()
    colors = graph.Cast(graph.ReduceMean(graph.input("pixels", (1, 8, 8, 3)), [1, 2], keepdims=0), to=DOUBLE)
    logits = colors / graph.Constant(value=onnx.numpy_helper.from_array(np.array(99.0)))
    network = graph.finish({"probabilities": (graph.Cast(graph.Softmax(logits), to=FLOAT), (1, 3))})
    images = wastebench.Images(lambda _: encode_image(make_noise_image(0, (8, 8))), ["0"])
    assert has_float64(network)
    expected = run_onnx(network, np.float32(images.arrays(8)))
    exported = write_network(wastebench.ExportRequest("onnx", file := tmp_path / "model.onnx", "fp32", images), network)
    assert not has_float64(onnx.load(file))
    assert ExportedModel(file, exported.inputs).predict_proba(images) == pytest.approx(expected, abs=1e-6)


BY_CHANNEL = [0.01, 0.02, 0.03, 0.04], np.int8([5, 0, -9, 1])
FEATURE_MAP_GRAPHS = {
    "strided convolution": lambda g, x: g.Conv(
        x, make_weights(5, 4, 3, 3), make_weights(5), strides=[2, 2], pads=[1] * 4
    ),
    "uneven padding": lambda g, x: g.Conv(x, make_weights(5, 4, 2, 3), pads=[0, 2, 1, 0]),
    "automatic padding": lambda g, x: g.Conv(x, make_weights(5, 4, 2, 2), auto_pad="SAME_LOWER"),
    "depthwise and dilated": lambda g, x: g.Conv(x, make_weights(8, 1, 3, 3), group=4, dilations=[2, 2], pads=[2] * 4),
    "grouped": lambda g, x: g.Conv(x, make_weights(6, 2, 3, 3), group=2),
    "batch normalisation": lambda g, x: g.Clip(g.BatchNormalization(x, *np.abs(make_weights(4, 4))), 0.0, 6.0),
    "instance normalisation": lambda g, x: g.InstanceNormalization(x, *make_weights(2, 4)),
    "max pooling": lambda g, x: g.MaxPool(x - 9.0, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4),
    "max pooling, rounded up": lambda g, x: g.MaxPool(x - 9.0, kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1),
    "average": lambda g, x: g.AveragePool(x, kernel_shape=[3, 3], pads=[1] * 4),
    "average including padding": lambda g, x: g.AveragePool(x, kernel_shape=[3, 3], pads=[1] * 4, count_include_pad=1),
    "strided average": lambda g, x: g.AveragePool(x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4, ceil_mode=1),
    "excitation": lambda g, x: (
        x * g.HardSigmoid(g.ReduceMean(x, [-1, -2])) + g.GlobalMaxPool(x) * make_weights(4, 1, 1)
    ),
    "concatenated and padded": lambda g, x: g.Pad(g.Concat(x, g.HardSwish(x), axis=1), [0, 0, 1, 2, 0, 0, 3, 0]),
    "activations": lambda g, x: g.Erf(x) + g.Gelu(x, approximate="tanh") + g.Elu(x) + g.LeakyRelu(x) + g.Softplus(x),
    "int8": lambda g, x: g.DequantizeLinear(g.QuantizeLinear(x, 0.01, np.int8(5)), 0.01, np.int8(5)),
    "per-channel int8": lambda g, x: g.DequantizeLinear(g.QuantizeLinear(x, *BY_CHANNEL), *BY_CHANNEL),
    "sliced": lambda g, x: g.Slice(
        g.Split(x, axis=2, num_outputs=3, outputs=3)[2], [-1, 1], [-99, 99], [1, 3], [-1, 2]
    ),
    "tokens": lambda g, x: g.LayerNormalization(g.Reshape(x, [0, 0, -1]), make_weights(110), make_weights(110))[:, -1],
}


@pytest.mark.parametrize("name", FEATURE_MAP_GRAPHS)
def test_an_operator_is_translated(name):
    graph, pixels = Graph(), make_weights(1, 10, 11, 4)
    result = FEATURE_MAP_GRAPHS[name](graph, graph.Transpose(graph.input("pixels", pixels.shape), perm=[0, 3, 1, 2]))
    model = graph.finish({"result": (result, None)})
    np.testing.assert_allclose(run_translated(model, pixels), run_onnx(model, pixels), atol=2e-5, strict=True)


def test_every_kind_of_head_is_translated():
    x, y = make_classification(100, 12, n_informative=8, n_classes=3, random_state=0)
    x, patches = x.astype(np.float32), make_weights(40, 9, 6)
    network = neural.build_attention_head(patches, hidden=5, queries=2, dropout=0.5, classes=3)
    network.set_weights([make_weights(*weight.shape) for weight in network.get_weights()])
    for cls, arrays, features in [
        (classical.Logistic, classical.fit_logistic(x.copy(), y, 1), x),
        (classical.NaiveBayes, classical.fit_naive_bayes(x.copy(), y), x),
        (classical.Neighbours, classical.fit_neighbours(x.copy(), y, 5), x),
        (classical.Forest, classical.fit_forest(x.copy(), y, 5, 0), x),
        (classical.Svm, classical.calibrate_svm(classical.fit_svm(x.copy(), y, 3), x, y), x),
        (text.Guided, text.fit_guided(x, y, make_weights(12, 3), 1), x),
        (neural.Attention, neural.get_attention_weights(network), patches),
    ]:
        head, sample = Head.from_weights(cls.build_graph, arrays, (None,) * (features.ndim - 1)), features[:1] + 0.3
        assert run_translated(onnx.load_from_string(head.graph), sample) == pytest.approx(head(sample), abs=1e-5), cls


@pytest.mark.parametrize("class_count", [2, 3])
@pytest.mark.parametrize(
    "estimator",
    [make_pipeline(Normalizer(), RidgeClassifier()), LogisticRegression(), MLPClassifier(8, tol=1)],
    ids=str,
)
def test_linear_and_mlp_estimators_are_translated(estimator, class_count):
    x, y = make_classification(100, 12, n_informative=8, n_classes=class_count, random_state=0)
    x = x.astype(np.float32)
    head = EstimatorHead(estimator.fit(x, y), np.unique(y), class_count)
    head.calibrate(x, y)
    graph = onnx.load_from_string(convert_estimator(head, x).graph)
    assert run_translated(graph, x[:1]) == pytest.approx(head(x[:1]), abs=1e-4)


@pytest.mark.slow
def test_a_forests_thresholds_survive_8_bit_weights(tmp_path):
    images = wastebench.Images(lambda name: encode_image(make_noise_image(int(name))), list(map(str, range(60))))
    graph, scales = Graph(), np.logspace(-2, 2, 48, dtype=np.float32)
    backbone = graph.finish({"features": (graph.Flatten(graph.input("pixels", (1, 4, 4, 3))) * scales, (1, 48))})
    x = images.arrays(4).reshape(60, 48) * scales
    head = Head.from_weights(classical.Forest.build_graph, classical.fit_forest(x.copy(), np.arange(60) % 3, 60, 0))
    exported = write_backbones_and_head(
        wastebench.ExportRequest("litert", file := tmp_path / "model.tflite", "int8 weights", images),
        [BackboneNetwork(backbone, Resizing())],
        lambda features: features[0].graph.inline(onnx.load_from_string(head.graph), *features),
    )
    assert ExportedModel(file, exported.inputs).predict_proba(images) == pytest.approx(head(x), abs=1e-5)


@pytest.mark.network
@pytest.mark.slow
def test_a_transformer_is_translated(tmp_path):
    convert_backbone(DINOV2, get_weights_or_skip(DINOV2), 28, True, tmp_path)
    model, pixels = onnx.load(tmp_path / "backbone.onnx"), np.float32(make_noise_image(0, (28, 28)))[None]
    assert run_translated(model, pixels) == pytest.approx(run_onnx(model, pixels), abs=1e-3)


def test_an_operator_that_litert_lacks_is_named():
    graph = Graph()
    model = graph.finish({"result": (graph.Det(graph.input("x", (1, 3, 3))), None)})
    with pytest.raises(WastebenchError, match=r"this model's Det for LiteRT\. Use --format onnx"):
        run_translated(model, make_weights(1, 3, 3))


def test_weights_too_large_for_one_file_use_external_data_and_litert_rejects_them(tmp_path, monkeypatch):
    monkeypatch.setattr("wastebench_plugins.graphs.builder.MAX_FILE_BYTES", 0)
    graph, kernel = Graph(), make_weights(192, 4) / 1000
    output = graph.Softmax(graph.Flatten(graph.input("pixels", (1, 8, 8, 3))) @ kernel)
    network = graph.finish({"probabilities": (output, (1, 4))})
    images = wastebench.Images(lambda _: encode_image(make_noise_image(0, (8, 8))), ["0"])
    expected = run_onnx(network, np.float32(images.arrays(8)))
    with pytest.raises(WastebenchError, match="up to 2 GB"):
        write_network(wastebench.ExportRequest("litert", tmp_path / "model.tflite", "fp32", images), network)
    exported = write_network(wastebench.ExportRequest("onnx", tmp_path / "model.onnx", "fp32", images), network)
    assert (tmp_path / "model.onnx.data").stat().st_size >= kernel.nbytes
    assert ExportedModel(tmp_path / "model.onnx", exported.inputs).predict_proba(images) == pytest.approx(expected)
