"""Hub models and SigLIP 2 against timm and transformers. Those tests need the `torch` extra and the checkpoints."""

import json
import os
import shutil
from importlib.util import find_spec

import numpy as np
import pytest
from PIL import Image

import wastebench
from tests.helpers import create_cache, encode_image, make_noise_image, run_cli, skip_unless_ci, write_class_directories
from wastebench.plugin_api.plugin_manager import get_plugin_manager
from wastebench.runs.entry import make_entries
from wastebench_plugins.backbones import gpu_detection, hub, runtime
from wastebench_plugins.backbones.builtin import SIGLIP2
from wastebench_plugins.backbones.checkpoints import locate_weights
from wastebench_plugins.backbones.extractor import Extractor

needs_torch = pytest.mark.skipif(not all(map(find_spec, hub.REQUIRED_PACKAGES)), reason="needs the torch extra")
# Odd crop margins on both axes, since libraries round those differently.
PIL_IMAGES = [make_noise_image(0, (512, 384)), make_noise_image(1, (301, 440)), make_noise_image(2, (203, 131))]
IMAGES = wastebench.Images(lambda index: encode_image(PIL_IMAGES[int(index)]), ["0", "1", "2"])


def find_backbone_or_skip(name):
    try:
        backbone = wastebench.find_backbone(name)
        return backbone, locate_weights(backbone)
    except wastebench.WastebenchError as error:
        skip_unless_ci(error)


def create_extractor(backbone, weights, directory, size=None, pooled=True):
    return Extractor.from_pretrained(backbone, weights, "test", size, create_cache(directory), pooled)


def compute_cosines(actual, expected):
    expected = np.asarray(expected).reshape(actual.shape)
    return (actual * expected).sum(axis=-1) / np.linalg.norm(actual, axis=-1) / np.linalg.norm(expected, axis=-1)


def run_timm(name):
    import timm
    import torch

    network = timm.create_model(name, pretrained=True, num_classes=0).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    with torch.inference_mode():
        return network(torch.stack([transform(image) for image in PIL_IMAGES]))


def run_transformers(weights, get_features, **processing):
    import torch
    import transformers

    inputs = transformers.AutoImageProcessor.from_pretrained(weights, **processing)(
        images=PIL_IMAGES, return_tensors="pt"
    )
    with torch.inference_mode():
        return get_features(transformers.AutoModel.from_pretrained(weights), inputs)


LIBRARY_FEATURES = {
    "timm/resnet18.a1_in1k": None,
    "microsoft/resnet-50": lambda model, inputs: model(**inputs).pooler_output,
    "facebook/dinov2-small": lambda model, inputs: model(**inputs).pooler_output,
    # Its checkpoint has no pooler, so the library's pooled output is random.
    "google/vit-base-patch16-224": lambda model, inputs: model(**inputs).last_hidden_state[:, 0],
    "google/siglip2-base-patch16-224": lambda model, inputs: model.get_image_features(**inputs).pooler_output,
}


@needs_torch
@pytest.mark.slow
@pytest.mark.parametrize("name", LIBRARY_FEATURES)
@pytest.mark.network
def test_a_hub_model_gives_its_librarys_features(name, tmp_path, capsys):
    backbone, weights = find_backbone_or_skip(name)
    expected = (
        run_transformers(weights, LIBRARY_FEATURES[name]) if LIBRARY_FEATURES[name] else run_timm(f"hf-hub:{name}")
    )
    capsys.readouterr()
    assert compute_cosines(create_extractor(backbone, weights, tmp_path)(IMAGES), expected).min() > 0.9999
    assert capsys.readouterr().err == ""


@needs_torch
@pytest.mark.slow
@pytest.mark.network
def test_siglip2_matches_transformers_in_images_and_text(tmp_path):
    import torch
    import transformers

    backbone, weights = find_backbone_or_skip("google/siglip2-base-patch16-224")
    actual = create_extractor(SIGLIP2, locate_weights(SIGLIP2), tmp_path)(IMAGES)
    assert (
        compute_cosines(actual, run_transformers(weights, LIBRARY_FEATURES[backbone.checkpoint.repository])).min()
        > 0.9999
    )
    prompts = ["this is a photo of a crushed can.", "übrige abfälle, 2 stück"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(SIGLIP2.checkpoint.repository)
    tokens = tokenizer(prompts, padding="max_length", max_length=64, return_tensors="pt")["input_ids"]
    model = transformers.AutoModel.from_pretrained(weights)
    with torch.inference_mode():
        expected = (
            torch.nn.functional.normalize(model.get_text_features(tokens).pooler_output) * model.logit_scale.exp()
        )
    assert SIGLIP2.text(weights, prompts) == pytest.approx(expected.numpy(), abs=1e-3)


@needs_torch
@pytest.mark.slow
@pytest.mark.parametrize("mode", ["center", "squash", "border"])
def test_every_crop_mode_gives_timms_pixels(mode, tmp_path):
    import timm

    from wastebench_plugins.backbones.torch.timm_models import resolve_preprocessing

    data_config = {"input_size": [3, 96, 96], "crop_pct": 0.9, "crop_mode": mode, "interpolation": "bilinear"}
    (tmp_path / "config.json").write_text(json.dumps({"pretrained_cfg": data_config}))
    transform = timm.data.create_transform(**data_config, normalize=False)
    expected = [transform(image).numpy().transpose(1, 2, 0) for image in PIL_IMAGES]
    assert np.array_equal(IMAGES.resized(resolve_preprocessing(SIGLIP2, tmp_path).resizing).arrays(96), expected)


def mock_hub(directory, patch):
    patch.setattr(hub, "_download_file", lambda _, name, __: directory / name if (directory / name).exists() else None)


def create_local_backbone(directory):
    """Returns the spec of a mock repository that holds the files of `directory`."""
    (commit := directory.with_name("0" * 40)).symlink_to(directory)
    with pytest.MonkeyPatch.context() as patch:
        mock_hub(commit, patch)
        return hub.find_hub_backbone("owner/name")


@needs_torch
@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "options", "patch_count"),
    [
        ("vit_tiny_patch16_224", {"depth": 1}, 197),
        ("swin_tiny_patch4_window7_224", {"depths": (1, 1, 1, 1), "embed_dim": 24}, 49),
        ("convnext_atto", {"depths": (1, 1, 1, 1)}, 49),
        ("tf_mobilenetv3_small_minimal_100", {}, 49),
    ],
)
def test_other_timm_architectures_give_timms_features(architecture, options, patch_count, tmp_path):
    import timm

    from wastebench_plugins.backbones.torch.adapter import TorchBackbone

    network = timm.create_model(architecture, **options)
    timm.models._hub.save_for_hf(network, directory := tmp_path / "saved", model_args=options, safe_serialization=True)
    backbone = create_local_backbone(directory)
    assert (
        compute_cosines(
            create_extractor(backbone, directory, tmp_path)(IMAGES), run_timm(f"local-dir:{directory}")
        ).min()
        > 0.9999
    )
    assert TorchBackbone(backbone, directory, pooled=False).extract(IMAGES.arrays(224)).shape[:2] == (3, patch_count)


SMALL_ENCODER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


@needs_torch
@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "processor", "options"),
    [
        ("CLIP", "CLIP", {"vision_config": SMALL_ENCODER, "text_config": SMALL_ENCODER}),
        ("Swin", "ViT", {"depths": [1, 1], "num_heads": [2, 2], "embed_dim": 16}),
        ("MobileNetV2", "MobileNetV2", {"depth_multiplier": 0.35, "initializer_range": 0.4}),
    ],
)
def test_other_transformers_architectures_give_the_librarys_features(family, processor, options, tmp_path, capsys):
    import transformers

    directory = tmp_path / "saved"
    transformers.AutoModel.from_config(getattr(transformers, f"{family}Config")(**options)).save_pretrained(directory)
    getattr(transformers, f"{processor}ImageProcessor")().save_pretrained(directory)
    # Pillow's resizing, since random weights magnify the last bit in which torchvision's differs.
    expected = run_transformers(
        directory, lambda model, x: getattr(model, "get_image_features", model)(**x).pooler_output, backend="pil"
    )
    assert (
        compute_cosines(create_extractor(create_local_backbone(directory), directory, tmp_path)(IMAGES), expected).min()
        > 0.9999
    )
    assert "does more than resize" not in capsys.readouterr().err


@needs_torch
@pytest.mark.slow
@pytest.mark.network
def test_patches_and_the_gpu_path_of_a_hub_model(tmp_path, monkeypatch):
    backbone, weights = find_backbone_or_skip("timm/resnet18.a1_in1k")
    converted = create_extractor(backbone, weights, tmp_path, size=96, pooled=False)(IMAGES)
    assert converted.shape == (3, 9, 512)
    monkeypatch.setattr(gpu_detection, "find_torch_gpu", lambda: "cpu")
    monkeypatch.delattr(runtime, "OpenVinoRuntime")
    assert create_extractor(backbone, weights, tmp_path, size=96, pooled=False)(IMAGES) == pytest.approx(
        converted, abs=0.02
    )


@needs_torch
@pytest.mark.slow
@pytest.mark.network
def test_a_hub_model_records_its_revision_and_predicts_without_torch_or_a_hub(tmp_path):
    backbone, _ = find_backbone_or_skip("timm/resnet18.a1_in1k")
    files = write_class_directories(tmp_path / "images", {"a": 12, "b": 12})
    process = run_cli("evaluate", "--model", "timm/resnet18.a1_in1k:lr", "--dataset", tmp_path / "images", "--json")
    assert process.returncode == 0, process.stderr
    (result,) = json.loads(process.stdout)
    assert result["model"] == "timm/resnet18.a1_in1k:lr"
    assert str(backbone.checkpoint) in next(tmp_path.glob("home/runs/**/result.json")).read_text()
    (tmp_path / "blocked").mkdir()
    for library in hub.REQUIRED_PACKAGES:
        (tmp_path / f"blocked/{library}.py").write_text("raise ImportError")
    offline_environment = {
        "PYTHONPATH": str(tmp_path / "blocked"),
        "HF_HUB_OFFLINE": "1",
        "HF_HOME": str(tmp_path / "no hub"),
    }
    process = run_cli("predict", result["run_id"], files[0], "--json", env=os.environ | offline_environment)
    assert process.returncode == 0, process.stderr
    assert json.loads(process.stdout)[0]["probabilities"].keys() == {"a", "b"}


@needs_torch
@pytest.mark.slow
@pytest.mark.network
def test_remote_code_is_never_run(tmp_path):
    backbone, weights = find_backbone_or_skip("facebook/dinov2-small")
    shutil.copytree(weights, directory := tmp_path / "custom")
    config = {"model_type": "remote", "auto_map": {"AutoConfig": "remote.Config", "AutoModel": "remote.Model"}}
    (directory / "config.json").write_text(json.dumps(config))
    (directory / "remote.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(wastebench.WastebenchError, match="remote code, which wastebench never runs"):
        create_extractor(backbone, directory, tmp_path / "cache")
    assert not (tmp_path / "ran").exists()


@pytest.fixture
def repository(tmp_path, monkeypatch):
    """A hub with one repository, owner/name, whose files the test writes."""
    (directory := tmp_path / ("c0ffee" * 7)[:40]).mkdir()
    monkeypatch.setattr(hub, "find_spec", lambda name: True)
    mock_hub(directory, monkeypatch)
    get_plugin_manager.cache_clear()
    yield directory
    get_plugin_manager.cache_clear()


def test_a_hub_models_revision_decides_its_keys(repository):
    for name in ("config.json", "preprocessor_config.json"):
        (repository / name).write_text("{}")
    (repository / hub.INDEX_FILE).write_text(json.dumps({"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}}))
    spec = get_plugin_manager().find_spec(wastebench.ModelSpec, "owner/name+dinov2:svm")
    assert spec.preset == {"backbone": f"owner/name@{repository.name}+dinov2"}
    assert f"description of owner/name@{repository.name}" in spec.code.numbers
    assert make_entries([spec], ["none"], {})[0][0].model_component.list_changed_files() == []
    assert wastebench.find_backbone("owner/name").checkpoint.files[-2:] == ("1.safetensors", "2.safetensors")


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ([], "neither a timm nor a transformers model"),
        (["config.json", "model.safetensors"], "not an image model"),
        (["config.json", "preprocessor_config.json", "pytorch_model.bin"], "loading them can execute code"),
    ],
)
def test_an_unsupported_repository_reports_the_cause(files, cause, repository):
    for name in files:
        (repository / name).write_text("{}")
    with pytest.raises(wastebench.WastebenchError, match=cause):
        get_plugin_manager().find_spec(wastebench.ModelSpec, "owner/name:lr")


def test_without_the_extra_one_line_says_how_to_install_it(repository, monkeypatch):
    monkeypatch.setattr(hub, "find_spec", lambda name: None)
    with pytest.raises(wastebench.WastebenchError, match=r"^[^\n]*pip install '\.\[torch\]'$"):
        wastebench.evaluate(["timm/resnet18.a1_in1k:lr"], ["demo"])
    assert get_plugin_manager().find_loader_spec("timm/resnet18.a1_in1k:lr").cls.__name__ == "Logistic"


def test_resizing_crops_the_centre_or_pads():
    image = Image.new("RGB", (90, 30), "red")
    image.paste("blue", (30, 0, 60, 30))
    cropped = wastebench.Resizing("nearest", "shorter").apply(image, (10, 10))
    assert cropped.getcolors() == [(100, (0, 0, 255))]
    padded = np.asarray(wastebench.Resizing("nearest", "longer", border=(9, 9, 9)).apply(image, (9, 9)))
    assert padded[:, 4, 2].tolist() == [9, 9, 9, 255, 255, 255, 9, 9, 9]
