"""A large JPEG that the audit has decoded is not decoded again for the first model."""

import numpy as np
import pytest
from PIL import Image

import wastebench
from tests.helpers import encode_image, make_noise_image, read_event_log, write_file
from wastebench.cache.cost import Clock
from wastebench.images import decode_cache, sequences
from wastebench.images.decode_cache import enable_decode_cache, open_thumbnail
from wastebench.images.decoding import decode_image
from wastebench.utils.hardware import cores


@pytest.fixture(scope="module")
def large_jpeg():
    exif = Image.Exif()
    exif[0x0112] = 6
    return encode_image(make_noise_image(0, (2403, 1801)), "JPEG", exif=exif)


@pytest.mark.parametrize(
    ("image_size", "is_cache_hit"), [(112, False), (113, True), (224, True), (225, True), (226, False)]
)
def test_a_cached_image_gives_the_same_pixels_and_is_used_once(
    large_jpeg, image_size, is_cache_hit, monkeypatch, data_directory
):
    decode_calls = []
    monkeypatch.setattr(
        sequences, "decode_image", lambda *arguments: decode_calls.append(1) or decode_image(*arguments)
    )
    images, uncached = wastebench.Images(lambda _: large_jpeg, ["a"]), open_thumbnail(large_jpeg, "a", 32)
    with enable_decode_cache():
        assert open_thumbnail(large_jpeg, "a", 32) == uncached
        for count in (1, 2):
            assert np.array_equal(images.arrays(image_size)[0], decode_image(large_jpeg, (image_size, image_size)))
            assert len(decode_calls) == count - is_cache_hit
    assert not list(data_directory.glob("cache/*"))


def test_saved_decoding_time_is_added_to_the_cost(large_jpeg, monkeypatch):
    with enable_decode_cache():
        with monkeypatch.context() as patch:
            patch.setattr(decode_cache.time, "thread_time", iter([0, 1000]).__next__)
            open_thumbnail(large_jpeg, "a", 32)
        clock = Clock()
        wastebench.Images(lambda _: large_jpeg, ["a"]).arrays(224)
    assert clock.get_total_cost().seconds >= 1000 / cores()


def test_a_first_run_receives_the_images_that_the_audit_decoded(tmp_path, install_plugin, event_log, mlflow_store):
    install_plugin("decode_cache_probe")
    for seed, directory in enumerate(f"{split}/{label}" for split in ("train", "val", "test") for label in "ab"):
        write_file(
            tmp_path / "images" / directory / "0.jpg", encode_image(make_noise_image(seed, (1800, 1800)), "JPEG")
        )
    assert wastebench.evaluate("probe", tmp_path / "images")[0].n_test == 2
    assert read_event_log("cached_images") == ["6"]
