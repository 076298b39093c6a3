"""No wrong or non-finite backbone feature is used or cached."""

from itertools import cycle, repeat

import numpy as np
import onnx
import openvino
import pytest

import wastebench
from tests.helpers import create_cache, encode_image, make_noise_image
from wastebench import WastebenchError
from wastebench.utils.files import hash_bytes
from wastebench_plugins.backbones import conversion, runtime, storage, stream_check
from wastebench_plugins.backbones.extractor import Extractor

IMAGE_SIZE = 16
PROBE_IMAGES = stream_check.make_probe_images(IMAGE_SIZE)
PROBE_MEANS = PROBE_IMAGES.mean(axis=(1, 2))
IMAGES = wastebench.Images(lambda name: encode_image(make_noise_image(int(name))), ["0000", "0001", "0002"])


def store_backbone(directory, expression="ReduceMean <axes = [1, 2], keepdims = 0> (pixels)", shape="1, 3"):
    graph = onnx.parser.parse_model(
        f"""<ir_version: 8, opset_import: ["" : 17]>
        backbone (float[1, {IMAGE_SIZE}, {IMAGE_SIZE}, 3] pixels) => (float[{shape}] features) {{
            zeros = Sub (pixels, pixels)
            features = {expression}
        }}"""
    )
    conversion.write_graph(graph, directory)
    storage.BackboneMetadata(IMAGE_SIZE).write(directory)


@pytest.fixture(params=["current", "without reference", "format 1"])
def backbone_directory(request, tmp_path):
    store_backbone(tmp_path)
    if request.param != "current":
        (tmp_path / storage.REFERENCE_FILE).unlink()
    if request.param == "format 1":
        model = openvino.Core().read_model(tmp_path / storage.GRAPH_FILE)
        openvino.save_model(model, tmp_path / storage.FORMAT_1_GRAPH_FILE, compress_to_fp16=False)
        (tmp_path / "parameters.txt").write_text("0")
        (tmp_path / storage.GRAPH_FILE).unlink()
    return tmp_path


def inject_faults(monkeypatch, factors):
    """Each throughput compilation multiplies its features by the next of `factors`, in all streams alike."""
    compile_model, factors = openvino.Core.compile_model, iter(factors)

    def compile_faulty_model(core, model, device, settings):
        if settings["PERFORMANCE_HINT"] == "THROUGHPUT":
            factor = np.float32(next(factors))
            preprocessor = openvino.preprocess.PrePostProcessor(model.clone())
            preprocessor.output(0).postprocess().custom(
                openvino.utils.decorators.custom_preprocess_function(lambda x: openvino.opset13.multiply(x, factor))
            )
            model = preprocessor.build()
        return compile_model(core, model, device, settings)

    monkeypatch.setattr(openvino.Core, "compile_model", compile_faulty_model)


def test_conversion_stores_the_features_of_two_fixed_images(tmp_path):
    store_backbone(tmp_path)
    assert np.load(tmp_path / storage.REFERENCE_FILE) == pytest.approx(PROBE_MEANS)


def test_the_probe_images_never_change():
    """Stored references depend on them."""
    assert hash_bytes(stream_check.make_probe_images(224).tobytes())[:16] == "8d2811a367aae65f"


def test_the_reference_of_patch_features_is_small():
    assert stream_check.sample_features(np.zeros((2, 49, 1280))).nbytes == 8192


@pytest.mark.parametrize("core_count", [1, 2])
@pytest.mark.parametrize("factor", [1.05, np.nan])
def test_a_wrong_compilation_is_never_used(factor, core_count, backbone_directory, monkeypatch):
    monkeypatch.setattr(runtime, "cores", lambda: core_count)
    inject_faults(monkeypatch, [*[factor] * (runtime.MAX_COMPILATIONS + 1), 1])
    with pytest.raises(WastebenchError, match="differed from the reference in 3 compilations"):
        runtime.OpenVinoRuntime(backbone_directory)
    assert runtime.OpenVinoRuntime(backbone_directory).extract(PROBE_IMAGES) == pytest.approx(PROBE_MEANS)


def test_a_stream_never_repeats_a_tag(tmp_path):
    """The coverage of all streams rests on this behaviour of OpenVINO's RandomUniform."""
    store_backbone(tmp_path)
    tags = runtime.OpenVinoRuntime(tmp_path)._infer([PROBE_IMAGES[0]] * 200)[1]
    assert max(map(tags.count, tags)) <= wastebench.cores()


def simulate_streams(schedule, errors):
    """Requests go to the streams in the order of `schedule`. `errors[stream, image_index]` scales that output."""
    request_counts = [0, 0]

    def infer(images):
        image_index, rows, tags = int(np.array_equal(images[0], PROBE_IMAGES[1])), [], []
        for _, stream in zip(images, schedule, strict=False):
            request_counts[stream] += 1
            rows.append(PROBE_MEANS[image_index] * errors.get((stream, image_index), 1))
            tags.append(request_counts[stream])
        return np.stack(rows), tags

    return infer


@pytest.mark.parametrize("errors", [{}, {(1, 0): 2}, {(1, 1): 2}, {(1, 1): np.nan}, {(1, 0): 1.05}])
def test_a_stream_that_is_rarely_scheduled_is_checked_on_both_images(errors):
    infer = simulate_streams(cycle([0] * 8 + [1] * 2 + [0] * 8 + [1] * 30), errors)
    tolerance = stream_check.REDUCED_PRECISION_TOLERANCE
    assert stream_check.check_streams(infer, 2, PROBE_IMAGES, PROBE_MEANS, tolerance) == (not errors)


@pytest.mark.parametrize(("factor", "is_accepted"), [(1.2, True), (2, False), (0, False)])
def test_bf16_tolerates_rounding_and_rejects_wrong_features(factor, is_accepted, tmp_path, monkeypatch):
    store_backbone(tmp_path)
    monkeypatch.setattr(runtime, "has_bf16", lambda: True)
    compile_model = openvino.Core.compile_model
    monkeypatch.setattr(
        openvino.Core,
        "compile_model",
        lambda core, model, device, settings: compile_model(
            core, model, device, settings | {"INFERENCE_PRECISION_HINT": "f32"}
        ),
    )
    inject_faults(monkeypatch, repeat(factor))
    if is_accepted:
        assert runtime.OpenVinoRuntime(tmp_path, bf16=True).extract(PROBE_IMAGES) == pytest.approx(1.2 * PROBE_MEANS)
    else:
        with pytest.raises(WastebenchError, match="differed from the reference"):
            runtime.OpenVinoRuntime(tmp_path, bf16=True)


def test_a_backbone_with_non_finite_features_is_rejected_at_conversion(tmp_path):
    with pytest.raises(WastebenchError, match="contain NaN or infinity"):
        store_backbone(tmp_path, "Div (zeros, zeros)", "1, 16, 16, 3")


def test_features_that_overflow_for_real_images_are_an_error(tmp_path):
    extractor = Extractor(tmp_path)
    extractor._cpu_runtime = lambda images: np.full((len(images), 3), np.inf)
    with pytest.raises(WastebenchError, match="contain NaN or infinity"):
        extractor(IMAGES)


def read_cached_rows(root, values):
    """Returns the rows of IMAGES. Every uncached image gets the next of `values`."""
    values = iter(values)
    return create_cache(root).rows(["k"], IMAGES, lambda images: np.array([[next(values)] for _ in range(len(images))]))


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_non_finite_row_is_returned_but_not_cached(value, tmp_path):
    assert (~np.isfinite(read_cached_rows(tmp_path, [1.0, value, 1.0]))).sum() == 1
    assert sorted(read_cached_rows(tmp_path, repeat(2.0)).ravel()) == [1, 1, 2]


def test_an_existing_shard_with_a_non_finite_row_is_computed_again(tmp_path):
    read_cached_rows(tmp_path, repeat(1.0))
    (file,) = tmp_path.glob("*/*.npz")
    with np.load(file) as shard:
        contents = dict(shard)
    contents["rows"][0] = np.nan
    np.savez(file, **contents)
    assert read_cached_rows(tmp_path, repeat(2.0)).ravel().tolist() == [2, 2, 2]
