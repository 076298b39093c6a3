"""Indexing a custom dataset."""

import time

import numpy as np
from PIL import Image

from tests.helpers import encode_image, write_file
from wastebench.ingest.resolver import resolve_dataset


def measure_seconds(function, *arguments):
    started = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - started


def test_opening_is_linear(tmp_path, benchmark, print_table):
    """Images of 16×16 pixels keep decoding out of it. Half are named as frames of videos."""
    rng, rows, written = np.random.default_rng(0), [], 0
    for count in (25_000, 250_000):
        for index in range(written, count):
            name = f"vid{index // 400}_frame{index}" if index % 2 else f"image{index}"
            image = Image.fromarray(rng.integers(256, size=(16, 16, 3), dtype=np.uint8))
            write_file(tmp_path / f"images/class{index // 400 % 5}/{name}.bmp", encode_image(image, "BMP"))
        written = count
        rows.append(
            (
                count,
                measure_seconds(resolve_dataset, tmp_path / "images"),
                measure_seconds(resolve_dataset, tmp_path / "images"),
            )
        )
    benchmark.pedantic(resolve_dataset, [tmp_path / "images"], rounds=1)
    print_table(("images", "first time, s", "unchanged, s"), rows)
