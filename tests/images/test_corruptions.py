import numpy as np
import pytest
from PIL import Image
from scipy.ndimage import convolve

from tests.helpers import encode_image, make_noise_image
from wastebench import WastebenchError
from wastebench.images.corruptions import (
    CORRUPTIONS,
    CORRUPTIONS_VERSION,
    KINDS,
    Corruption,
    corrupt_images,
    split_set_name,
)

# The mean absolute change of `make_texture`, overall and in one patch. Other JPEG encoders may round differently.
KNOWN_OUTPUTS = {
    1: {
        "motion-blur-1": (20.38, 19.2),
        "motion-blur-2": (26.77, 26.21),
        "defocus-1": (18.57, 17.25),
        "defocus-2": (26.67, 25.98),
        "low-light-1": (46.22, 45.86),
        "low-light-2": (74.34, 73.84),
        "jpeg-1": (19.92, 18.32),
        "jpeg-2": (23.08, 21.17),
        "dirty-lens-1": (5.8, 10.21),
        "dirty-lens-2": (13.33, 27.55),
    }
}


def make_texture():
    rows, columns, channels = np.indices((320, 460, 3))
    return (40 + (rows // 9 + columns // 13 + channels) % 4 * 45 + (rows * columns) % 23).astype(np.uint8)


def compute_change(corruption, image_key="key"):
    image = make_texture()
    return np.abs(corruption.apply(image, image_key).astype(int) - image)


def summarize_output(corruption):
    change = compute_change(corruption)
    return round(float(change.mean()), 2), round(float(change[100:132, 200:232].mean()), 2)


def corrupt_file(data, image_key="key", size=48):
    return {name: images.arrays(size)[0] for name, images in corrupt_images(lambda _: data, [image_key]).items()}


@pytest.mark.parametrize("corruption", CORRUPTIONS, ids=str)
def test_outputs_change_only_with_the_version(corruption):
    expected = KNOWN_OUTPUTS[CORRUPTIONS_VERSION][str(corruption)]
    assert summarize_output(corruption) == pytest.approx(expected, abs=0.1 if corruption.kind == "jpeg" else 0.02)


@pytest.mark.parametrize("kind", KINDS)
def test_the_second_severity_changes_more(kind):
    assert 1 < compute_change(Corruption(kind, 1)).mean() < compute_change(Corruption(kind, 2)).mean()


@pytest.mark.parametrize("kind", ["motion-blur", "low-light", "dirty-lens"])
def test_random_corruptions_differ_between_images(kind):
    assert not np.array_equal(*(compute_change(Corruption(kind, 1), key) for key in "ab"))


def test_defocus_is_a_convolution_with_a_disk():
    image, disk = make_texture()[:40, :50], np.hypot(*np.mgrid[-4:5, -4:5]) <= 4
    expected = convolve(image.astype(float), (disk / disk.sum())[..., None], mode="nearest")
    assert np.abs(Corruption("defocus", 1).apply(image, "key") - expected).max() <= 0.5


def test_severity_is_independent_of_resolution():
    low, high = (corrupt_file(encode_image(make_noise_image(0, size), "BMP")) for size in ((200, 150), (1600, 1200)))
    assert all(np.abs(low[name].astype(int) - high[name]).mean() < 3 for name in CORRUPTIONS)


def test_a_box_is_cropped_before_it_is_corrupted():
    image = Image.new("RGB", (80, 40), "red")
    image.paste("blue", (40, 0, 80, 40))
    assert (corrupt_file(encode_image(image), "key 40 0 80 40")[Corruption("defocus", 2)] == (0, 0, 255)).all()


@pytest.mark.parametrize("size", [(1, 1), (3000, 1), (2, 900)])
def test_any_shape_is_accepted(size):
    assert len(corrupt_file(encode_image(Image.new("L", size, 128)))) == len(CORRUPTIONS)


def test_every_corrupted_image_has_its_own_cache_key():
    keys = [key for images in corrupt_images(bytes, ["a", "b"]).values() for key in images.keys]
    assert len(set(keys)) == 2 * len(CORRUPTIONS)


def test_set_names():
    assert split_set_name("test+jpeg-2", ["test"]) == ("test", Corruption("jpeg", 2))
    assert split_set_name("day+night", ["day+night"]) == ("day+night", None)
    with pytest.raises(WastebenchError, match="no corruption 'jpeg-3'"):
        split_set_name("test+jpeg-3", ["test"])
