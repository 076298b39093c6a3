"""`mobilenetv2-lr` from empty caches, start to finish, compared with the same work in Keras and torch."""

import os
import random
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.helpers import encode_image, make_noise_image, write_file

from .measurement import HAS_TORCH, measure_evaluate, measure_peer

MODEL = ("--model", "mobilenetv2-lr")
INSTRUCTION_SET_VARIABLES = ("ONEDNN_MAX_CPU_ISA", "OV_CPU_MAX_ISA")  # OpenVINO reads both


def write_large_images(source, image_directory):
    """CompostNet's images at 12 megapixels, with the grain that makes a phone's files several megabytes."""
    grain = np.random.default_rng(0).integers(16, size=(3000, 4000, 1), dtype=np.uint8)
    for split, count in (("train", 14), ("val", 3), ("test", 5)):
        for directory in source.glob(f"{split}/*"):
            for file in sorted(directory.iterdir())[:count]:
                small = Image.open(file).convert("RGB").point(lambda level: level * 15 // 16)
                large = Image.fromarray(np.asarray(small.resize((4000, 3000), Image.Resampling.BILINEAR)) + grain)
                write_file(
                    image_directory / split / directory.name / file.name, encode_image(large, "JPEG", quality=92)
                )
    return image_directory


def write_realwaste_sample(image_directory):
    if not (source := os.environ.get("BENCHMARK_REALWASTE")):
        pytest.skip("set BENCHMARK_REALWASTE to the full path of RealWaste's class directories")
    splits = ["train"] * 1680 + ["val"] * 300 + ["test"] * 420
    for split, file in zip(splits, random.Random(0).sample(sorted(Path(source).glob("*/*")), len(splits)), strict=True):
        write_file(image_directory / split / file.parent.name / file.name, file.read_bytes())
    return image_directory


@pytest.mark.parametrize("instruction_set", ["native", "AVX2"])
@pytest.mark.parametrize("data", ["realwaste", "sekar", "large"])
def test_a_linear_probe(data, instruction_set, fetch_published, tmp_path, monkeypatch, benchmark, print_table):
    if data == "sekar":
        dataset, image_directory = data, fetch_published(data)
    else:
        dataset = image_directory = (
            write_large_images(fetch_published("compostnet"), tmp_path / data)
            if data == "large"
            else write_realwaste_sample(tmp_path / data)
        )
        monkeypatch.setenv("WASTEBENCH_HOME", str(tmp_path / "new"))
    for variable in INSTRUCTION_SET_VARIABLES if instruction_set != "native" else ():
        monkeypatch.setenv(variable, instruction_set)
    cold_run = benchmark.pedantic(measure_evaluate, [*MODEL, "--dataset", dataset], rounds=1)
    runs = {"wastebench": cold_run, "warm": measure_evaluate(*MODEL, "--dataset", dataset, "--force")}
    measurements = [(name, run, run.output[0]["metrics"]["accuracy"]) for name, run in runs.items()]
    for library in ["keras", *["torch-channels-last"] * (HAS_TORCH and data != "sekar")]:
        run = measure_peer("linear_probe", "probe", library, "mobilenetv2", image_directory)
        measurements.append((library, run, run.output["test"]))
    print_table(
        ("implementation", "seconds", "CPU seconds", "speedup", "peak GB", "accuracy, %"),
        [
            (name, run.seconds, run.cpu_seconds, run.seconds / cold_run.seconds, run.gigabytes, 100 * score)
            for name, run, score in measurements
        ],
    )


def test_ten_times_the_images(tmp_path, monkeypatch, benchmark, print_table):
    """At a small input size, the features are as wide as ever and the backbone doesn't hide the rest."""
    rows = []
    for count in (25_000, 250_000):
        for index in range(count):
            tint = Image.new("RGB", (48, 48), ("red", "green", "blue", "grey")[index % 4])
            image = Image.blend(make_noise_image(index, (48, 48)), tint, 0.1)
            write_file(tmp_path / f"{count}/{index % 4}/{index}.jpg", encode_image(image, "JPEG"))
        monkeypatch.setenv("WASTEBENCH_HOME", str(tmp_path / f"home-{count}"))
        arguments = [*MODEL, "--param", "size=32", "--dataset", tmp_path / str(count)]
        run = measure_evaluate(*arguments) if not rows else benchmark.pedantic(measure_evaluate, arguments, rounds=1)
        rows.append((count, run.seconds, 1000 * run.seconds / count, run.gigabytes))
    print_table(("images", "seconds", "ms per image", "peak GB"), rows)
