from functools import partial

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageOps

import wastebench
from tests.helpers import encode_image, make_noise_image, write_file
from wastebench.auditing.duplicates import _MIRRORS, find_similar_pairs, scan_images
from wastebench.datasets.image_record import ImageRecord


def test_plain_objects_on_white_are_not_duplicates(tmp_path):
    for colour in ("red", "green", "blue", "black", "grey"):
        for shape, box in (("ellipse", (60, 40, 140, 160)), ("rectangle", (65, 45, 135, 155))):
            image = Image.new("RGB", (200, 200), "white")
            getattr(ImageDraw.Draw(image), shape)(box, colour)
            write_file(tmp_path / "d" / f"{colour}-{shape}.png", image)
    assert wastebench.audit(tmp_path / "d").duplicate_groups == []


def test_the_search_finds_mirrored_noisy_pairs_among_many():
    rng = np.random.default_rng(0)
    points = rng.normal(size=(8000, 100)).astype(np.float32)
    points[4000:4200] = (points[:200] + rng.normal(0, 0.12, (200, 100))) * _MIRRORS[1]
    points /= np.linalg.norm(points, axis=1, keepdims=True)
    assert find_similar_pairs(points) == {(index, index + 4000) for index in range(200)}


def test_finds_resized_recompressed_and_mirrored_real_images(shared_data, tmp_path):
    files = sorted((shared_data / "compostnet/ds_clean_7").glob("*/*0.jpg"))[::4]
    for file in files:
        image = Image.open(file)
        write_file(tmp_path / "d" / file.stem / "original.jpg", file.read_bytes())
        write_file(
            tmp_path / "d" / file.stem / "copy.jpg",
            encode_image(ImageOps.mirror(image).resize((240, 180)), "JPEG", quality=50),
        )
    groups = wastebench.audit(tmp_path / "d").duplicate_groups
    assert groups == sorted([f"{file.stem}/copy.jpg", f"{file.stem}/original.jpg"] for file in files)


@pytest.mark.parametrize("transpose", [None, *Image.Transpose])
@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_finds_flipped_rotated_and_greyscale_copies(transpose, mode):
    original = make_noise_image(0)
    copy = (original if transpose is None else original.transpose(transpose)).convert(mode)
    images = {"original": original, "copy": copy, "other": make_noise_image(1)}
    records = [ImageRecord(name, partial(encode_image, image)) for name, image in images.items()]
    assert scan_images(records).get_duplicate_groups() == [["copy", "original"], ["other"]]
    is_mirror = mode == "RGB" and copy.size == original.size
    assert len(scan_images(records, match_transforms=False).get_duplicate_groups()) == (2 if is_mirror else 3)
