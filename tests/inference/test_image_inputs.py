"""The objects that `predict` accepts as images."""

import numpy as np
import pytest
from PIL import Image

import wastebench
from tests.helpers import make_noise_image, write_file
from wastebench.images.decoding import decode_image
from wastebench.inference.image_inputs import stream_image_inputs


def decode_inputs(images):
    return [decode_image(image.read_bytes()).tolist() for image in stream_image_inputs(images)]


def test_every_kind_of_input_gives_the_same_pixels(tmp_path):
    import datasets

    image = make_noise_image(0)
    array, file = np.asarray(image), write_file(tmp_path / "images/0.png", image)
    table = datasets.Dataset.from_dict({"image": [str(file)]}).cast_column("image", datasets.Image())
    undecoded = table.cast_column("image", datasets.Image(decode=False))
    sequence = wastebench.open_images(file.parent)
    for images in (file, file.parent, image, array, array[None], sequence, table, table["image"], undecoded["image"]):
        assert decode_inputs(images) == [array.tolist()]
    assert [item.name for item in stream_image_inputs(iter([image, file, array]))] == [0, str(file), 2]


@pytest.mark.parametrize(("mode", "suffix"), [("RGB", "jpg"), ("CMYK", "jpg"), ("RGBA", "png"), ("P", "png")])
def test_a_pil_image_is_decoded_like_its_file(mode, suffix, tmp_path):
    (exif := Image.Exif())[0x0112] = 6
    make_noise_image(0).convert(mode).save(file := tmp_path / f"image.{suffix}", exif=exif)
    with Image.open(file) as image:
        assert decode_inputs(image) == decode_inputs(file)


@pytest.mark.parametrize(
    ("images", "cause"),
    [
        (np.zeros((8, 8, 3)), "float64 array"),
        (np.zeros((3, 8, 8), np.uint8), r"shape \(3, 8, 8\)"),
        (None, "Image 0 is of type NoneType"),
        ([Image.new("RGB", (8, 8)), 1.5], "Image 1 is of type float"),
        ({"train": []}, "Pass one of its values"),
        ([], "at least one image"),
        ("missing.jpg", "no such file"),
    ],
)
def test_an_unsupported_input_is_named(images, cause):
    with pytest.raises(wastebench.WastebenchError, match=cause):
        decode_inputs(images)
