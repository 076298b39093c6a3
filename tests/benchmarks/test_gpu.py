"""A linear probe on a GPU, as a whole command from empty caches, compared with the plain timm recipe."""

from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np
import pytest
from PIL import Image

import wastebench
from tests.helpers import create_cache, encode_image, write_file
from wastebench_plugins.backbones.checkpoints import locate_weights
from wastebench_plugins.backbones.extractor import Extractor

from .measurement import measure_evaluate, measure_peer

pytestmark = pytest.mark.skipif(not wastebench.gpus(), reason="needs an NVIDIA GPU")

IMAGE_COUNT, CLASS_COUNT = 24_000, 6
SPLITS = ["train"] * 8 + ["val", "test"]
# The same architecture, by wastebench's name and by timm's.
MODELS = {
    "ResNet50": ("timm/resnet50.a1_in1k:lr", "resnet50.a1_in1k"),
    "ViT-B": ("siglip2-lr", "vit_base_patch16_siglip_224.v2_webli"),
}


def write_image(directory, index):
    """Writes a JPEG with TrashNet's dimensions, of about 40 kB: smooth random colours, a class's tint, and grain."""
    rng, label = np.random.default_rng(index), index // len(SPLITS) % CLASS_COUNT
    tint = 24 * np.array([(label + 1) >> bit & 1 for bit in range(3)])
    colours = Image.fromarray((rng.integers(216, size=(9, 12, 3)) + tint).astype(np.uint8))
    pixels = np.asarray(colours.resize((512, 384), Image.Resampling.BILINEAR))
    image = Image.fromarray(pixels + rng.integers(16, size=(384, 512, 1), dtype=np.uint8))
    file = directory / SPLITS[index % len(SPLITS)] / f"class{label}" / f"{rng.bytes(8).hex()}.jpg"
    write_file(file, encode_image(image, "JPEG", quality=85))


def write_images(directory):
    with ProcessPoolExecutor() as pool:
        list(pool.map(partial(write_image, directory), range(IMAGE_COUNT), chunksize=100))
    return directory


@pytest.fixture(scope="module")
def image_directory(tmp_path_factory):
    return write_images(tmp_path_factory.mktemp("images"))


@pytest.mark.parametrize("architecture", MODELS)
def test_a_linear_probe_on_a_gpu(architecture, image_directory, tmp_path, monkeypatch, benchmark, print_table):
    model_name, timm_name = MODELS[architecture]
    locate_weights(wastebench.find_backbone(model_name[: -len("-lr")]))  # downloads are not timed
    pytest.importorskip("timm").create_model(timm_name, pretrained=True)
    runs = {"timm": benchmark.pedantic(measure_peer, ["timm_recipe", timm_name, image_directory], rounds=1)}
    for precision in ("fp32", "fp16"):
        monkeypatch.setenv("WASTEBENCH_HOME", str(tmp_path / precision))
        arguments = "--model", model_name, "--param", f"precision={precision}", "--dataset", image_directory
        runs[f"wastebench, {precision}"] = measure_evaluate(*arguments)
    print_table(
        ("implementation", "seconds", "speedup", "peak GB"),
        [(name, run.seconds, runs["timm"].seconds / run.seconds, run.gigabytes) for name, run in runs.items()],
    )


@pytest.mark.parametrize("name", ["mobilenetv2", "dinov2", "siglip2", "timm/resnet50.a1_in1k"])
def test_gpu_features_match_the_cpu(name, shared_data, print_table):
    backbone, images = wastebench.find_backbone(name), wastebench.open_images(shared_data / "compostnet")
    images = images.take(range(0, len(images), len(images) // 48))
    extractor = Extractor.from_pretrained(backbone, locate_weights(backbone), name, None, create_cache())
    expected, rows = Extractor(extractor.directory)(images), []
    for precision in ("fp32", "fp16"):
        actual = extractor.to_precision(precision, images)(images).astype(np.float64)
        cosines = (actual * expected).sum(axis=1) / np.linalg.norm(actual, axis=1) / np.linalg.norm(expected, axis=1)
        rows.append((precision, f"1 - {1 - cosines.min():.1e}"))
        assert cosines.min() >= 0.999
    print_table(("precision", "lowest cosine similarity"), rows)
