"""Built-in backbones against their reference implementations; conversion, precision and third-party backbones."""

import json
import re

import numpy as np
import pytest

import wastebench
from tests.helpers import (
    REPOSITORY_ROOT,
    create_cache,
    encode_image,
    make_noise_image,
    run_cli,
    skip_unless_ci,
)
from tests.helpers.builtin_models import create_job, evaluate_accuracies, predict_test_split
from tests.helpers.weights import get_weights_or_skip
from wastebench import ModelSpec, WastebenchError
from wastebench.datasets.demo import create_demo_dataset
from wastebench.execution.job import train_model
from wastebench.plugin_api.plugin_manager import get_plugin_manager
from wastebench_plugins.backbones import conversion, gpu_detection, runtime, storage
from wastebench_plugins.backbones.builtin import BACKBONES
from wastebench_plugins.backbones.keras import adapter
from wastebench_plugins.backbones.storage import BackboneMetadata

# Marin et al., table 2.
PAPER_PARAMETERS_IN_MILLIONS = {
    "vgg19": 20.02,
    "inceptionv3": 21.80,
    "resnet50": 23.59,
    "inceptionresnetv2": 54.34,
    "densenet121": 7.04,
    "mobilenetv2": 2.26,
}

# 32 evenly spaced values of the features that timm 1.0.32 and transformers give for the same pixels.
REFERENCE_FEATURES = json.loads((REPOSITORY_ROOT / "tests/data/reference_features.json").read_text())


@pytest.mark.slow
@pytest.mark.network
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.extended] if "inception" in name else []) for name in BACKBONES]
)
def test_a_pretrained_backbone_matches_the_paper_keras_and_the_reference_features(name, tmp_path, request, monkeypatch):
    import keras

    backbone, weights = BACKBONES[name], get_weights_or_skip(BACKBONES[name])
    if name == "vgg19":
        keras.applications.VGG19(include_top=False, weights=None).save((weights := tmp_path) / "weights.h5")
    network = backbone.keras and adapter.build_network(backbone, weights, backbone.size)
    monkeypatch.setattr(adapter, "build_network", lambda *_: network)
    conversion.convert_backbone(backbone, weights, None, True, tmp_path)
    converted = runtime.OpenVinoRuntime(tmp_path)
    if name in PAPER_PARAMETERS_IN_MILLIONS:
        assert BackboneMetadata.read(tmp_path).parameters / 1e6 == pytest.approx(
            PAPER_PARAMETERS_IN_MILLIONS[name], rel=0.005
        )
    if network:
        dataset = create_demo_dataset()
        images = dataset.get_images(dataset.get_shuffled_rows("val")[:3]).resized(backbone.resizing)
        keras_features = np.asarray(network(images.arrays(backbone.size).astype(np.float32)))
        assert converted(images) == pytest.approx(keras_features, abs=1e-3)
        trainable = len(network.trainable_weights)
        adapter.freeze_first_blocks(network, backbone, 2)
        assert 0 < len(network.trainable_weights) < trainable
    if name in REFERENCE_FEATURES:
        root = request.getfixturevalue("shared_data") / "compostnet/ds_clean_7"
        real_images = wastebench.Images(
            lambda label: (root / label / f"{label}1.jpg").read_bytes(), ["compost", "glass"]
        )
        features = converted(real_images)
        assert features[:, :: features.shape[1] // 32] == pytest.approx(np.array(REFERENCE_FEATURES[name]), abs=1e-3)


@pytest.mark.slow
def test_vgg19_preprocesses_and_pools_as_keras_does(tmp_path):
    from keras.applications import vgg19

    reference = vgg19.VGG19(include_top=False, weights=None, input_shape=(64, 64, 3), pooling="avg")
    reference.save(tmp_path / "weights.h5")
    pixels = np.stack([make_noise_image(index, (64, 64)) for index in range(2)]).astype(np.float32)
    expected = np.asarray(reference(vgg19.preprocess_input(pixels.copy())))
    actual = np.asarray(adapter.build_network(BACKBONES["vgg19"], tmp_path, 64)(pixels))
    assert expected.max() > 0
    assert actual == pytest.approx(expected, abs=1e-4 * float(expected.max()))


def test_a_failed_weights_download_is_an_error(monkeypatch):
    import keras

    def fail_download(**_):
        raise Exception("URL fetch failure")

    monkeypatch.setattr(keras.applications, "VGG19", fail_download)
    with pytest.raises(wastebench.WastebenchError, match="--param weights"):
        adapter.build_network(BACKBONES["vgg19"], None, 224)


def test_an_incomplete_weights_directory_is_an_error(tmp_path):
    with pytest.raises(wastebench.WastebenchError, match=re.escape("is missing config.json and model.safetensors")):
        create_job("resnet50-lr", weights=tmp_path).entry.build(0)


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["frozen", "finetune"])
def test_the_gpu_path_gives_the_same_features(scheme, stub_backbones, tmp_path, monkeypatch):
    job = create_job("resnet50-lr", scheme=scheme)
    exported = predict_test_split(job, tmp_path / "cpu", "embed")
    monkeypatch.setattr(gpu_detection, "has_gpu", lambda framework: framework == "tensorflow")
    monkeypatch.delattr(runtime, "OpenVinoRuntime")
    assert predict_test_split(job, tmp_path / "gpu", "embed") == pytest.approx(exported, abs=1e-3)


@pytest.mark.network
def test_a_backbone_too_large_for_one_file_is_saved_and_runs(tmp_path, monkeypatch):
    backbone, images = BACKBONES["mobilenetv2"], wastebench.Images(lambda _: encode_image(make_noise_image(0)), ["0"])
    features = []
    for max_bytes in (2**30, 0):
        monkeypatch.setattr("wastebench_plugins.graphs.builder.MAX_FILE_BYTES", max_bytes)
        (directory := tmp_path / str(max_bytes)).mkdir()
        conversion.convert_backbone(backbone, get_weights_or_skip(backbone), 64, True, directory)
        storage.link_backbone(directory, directory / "saved")
        features.append(runtime.OpenVinoRuntime(directory / "saved")(images))
    assert (directory / "saved" / storage.WEIGHTS_FILE).stat().st_size > 8e6
    assert np.array_equal(*features)


@pytest.mark.slow
@pytest.mark.network
@pytest.mark.parametrize(
    ("backbone", "min_correlation", "is_calibrated"), [("mobilenetv2", 0.9, True), ("dinov2", 0.995, False)]
)
def test_int8_is_smaller_and_gives_nearly_the_same_features(backbone, min_correlation, is_calibrated, tmp_path):
    embeddings, sizes = [], []
    for precision in ("fp32", "int8"):
        job = create_job(f"{backbone}-lr", precision=precision)
        try:
            model, _ = train_model(job, tmp_path / precision, create_cache(tmp_path / "cache"))
        except wastebench.WastebenchError as error:
            skip_unless_ci(error)
        model.save(tmp_path / precision)
        embeddings.append(
            type(model).load(tmp_path / precision).embed(job.dataset.get_images(job.dataset.get_shuffled_rows("val")))
        )
        sizes.append((tmp_path / precision / "backbone-1/backbone.onnx").stat().st_size)
    assert min_correlation < np.corrcoef(embeddings[0].ravel(), embeddings[1].ravel())[0, 1] < 0.99999
    assert sizes[1] < 0.35 * sizes[0]
    train_keys = job.dataset.get_images(job.dataset.get_split("train")).keys
    assert any(key in str(model.extractors[0].location.key) for key in train_keys) == is_calibrated


@pytest.mark.slow
@pytest.mark.network
@pytest.mark.skipif(not runtime.has_bf16(), reason="needs a processor with bf16")
def test_bf16_is_a_separate_entry_whose_saved_model_keeps_its_precision(tinted_dataset, data_directory):
    get_weights_or_skip(BACKBONES["mobilenetv2"])
    (result,) = wastebench.evaluate("mobilenetv2-lr", tinted_dataset, params={"precision": "bf16", "size": 64})
    assert result.entry == "mobilenetv2-lr precision=bf16 size=64"
    directory, images = next(data_directory.glob("runs/**/model")), wastebench.open_images(tinted_dataset)
    reduced = get_plugin_manager().find_loader_spec(result.model).cls.load(directory).embed(images)
    exact = runtime.OpenVinoRuntime(directory / "backbone-1")(images)
    assert 0.98 < np.corrcoef(reduced.ravel(), exact.ravel())[0, 1] < 0.999999


def test_bf16_is_rejected_on_a_cpu_without_it(monkeypatch):
    monkeypatch.setattr("wastebench_plugins.heads.settings.has_bf16", lambda: False)
    with pytest.raises(WastebenchError, match="Try --param precision=int8"):
        get_plugin_manager().find_spec(ModelSpec, "siglip2-lr").cls(seed=0, backbone="siglip2", precision="bf16")


@pytest.mark.slow
def test_a_registered_backbone_works_with_heads_the_cache_and_predict(tinted_dataset, data_directory):
    assert evaluate_accuracies(["mean-colour-lr", "mean-colour-knn", "mean-colour-guided"], tinted_dataset) == [1, 1, 1]
    assert len(list(data_directory.glob("cache/*/*/backbone.onnx"))) == 1
    assert wastebench.predict("mean-colour-knn", [tinted_dataset / "R/0.png"])[0]["prediction"] == "R"
    assert re.search(r"^mean-colour +", run_cli("models").stdout, re.MULTILINE)


@pytest.mark.slow
def test_editing_a_backbone_invalidates_its_cached_features(tinted_dataset, site_directory):
    assert evaluate_accuracies(["mean-colour-lr"], tinted_dataset) == [1]
    file = site_directory / "small_backbones.py"
    source = file.read_text().replace("y = AveragePool", "zero = Sub (x, x)\n y = AveragePool")
    file.write_text(source.replace("> (x)", "> (zero)"))
    process = run_cli("evaluate", "--model", "mean-colour-lr", "--dataset", tinted_dataset, "--json")
    assert json.loads(process.stdout)[0]["metrics"]["accuracy"] < 0.5


@pytest.mark.slow
def test_two_backbones_features_are_concatenated(tinted_dataset, tmp_path, data_directory):
    (result,) = wastebench.evaluate(["mean-colour+conv:svm"], [tinted_dataset])
    assert result.model == "mean-colour+conv-svm"
    directory, images = next(data_directory.glob("runs/**/model")), wastebench.open_images(tinted_dataset)
    features = [runtime.OpenVinoRuntime(directory / name)(images) for name in ("backbone-1", "backbone-2")]
    assert features[0] == pytest.approx(images.arrays(16).mean(axis=(1, 2)) / 255, abs=1e-5)
    assert np.array_equal(
        get_plugin_manager().find_loader_spec(result.model).cls.load(directory).embed(images), np.hstack(features)
    )


def test_an_invalid_backbone_spec_is_reported_as_a_problem(install_plugin):
    install_plugin("invalid_pooling")
    (problem,) = wastebench.models().problems
    assert all(text in problem for text in ("max-pooled", "'max'", "first+mean"))
