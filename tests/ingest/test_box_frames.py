"""Stated image sizes and EXIF orientations of annotated images."""

import json

import pytest
from PIL import Image

from tests.helpers import encode_image, write_file
from wastebench import WastebenchError
from wastebench.datasets.options import DatasetOptions
from wastebench.images.decoding import open_image
from wastebench.ingest.resolver import resolve_as_test_set


def encode_white_box(orientation):
    image, exif = Image.new("RGB", (96, 72), (0, 0, orientation)), Image.Exif()
    image.paste("white", (10, 20, 40, 40))
    exif[0x0112] = orientation
    return encode_image(image, exif=exif.tobytes())


def write_dataset(root, annotations):
    """Write an image for each of `annotations`: its orientation, stated size and box corners."""
    document = {"images": [], "annotations": [], "categories": [{"id": 0, "name": "glass"}]}
    for index, (orientation, (width, height), (left, top, right, bottom)) in enumerate(annotations):
        write_file(root / f"{index}.png", encode_white_box(orientation))
        document["images"].append({"id": index, "file_name": f"{index}.png", "width": width, "height": height})
        bbox = [left, top, right - left, bottom - top]
        document["annotations"].append({"image_id": index, "category_id": 0, "bbox": bbox})
    return write_file(root / "annotations.json", json.dumps(document).encode())


def count_white_pixels(dataset):
    return [(pixels[..., 0] == 255).sum() for pixels in dataset.get_images(dataset.manifest.rows)]


@pytest.mark.parametrize("order", ["before", "after"])
def test_all_orientations_are_read_alike(order, tmp_path, capsys):
    annotations = []
    for orientation in range(1, 9):
        image = open_image(encode_white_box(orientation if order == "after" else 1)).image
        annotations.append((orientation, image.size, image.getchannel("R").getbbox()))
    assert count_white_pixels(resolve_as_test_set(write_dataset(tmp_path / "d", annotations))) == [30 * 20] * 8
    assert f"read boxes as drawn {order} it in 7 images" in capsys.readouterr().err


def test_boxes_follow_a_resized_image(tmp_path, capsys):
    annotations = [(orientation, (192, 144), (20, 40, 80, 80)) for orientation in (1, 6)]
    assert count_white_pixels(resolve_as_test_set(write_dataset(tmp_path / "d", annotations))) == [30 * 20] * 2
    assert "resized after annotation: 0.png (stated 192×144, file 96×72)" in capsys.readouterr().err


@pytest.mark.parametrize("size", [(72, 96), (96, 96)])
def test_a_rotated_or_cropped_image_is_rejected(size, tmp_path):
    file = write_dataset(tmp_path / "d", [(1, size, (10, 20, 40, 40)), (2, (96, 72), (10, 20, 40, 40))])
    with pytest.raises(WastebenchError, match=rf"0\.png \(stated {size[0]}×{size[1]}, file 96×72\)"):
        resolve_as_test_set(file)
    assert [row.id for row in resolve_as_test_set(file, DatasetOptions(skip_unreadable=True)).manifest.rows] == [
        "1.png#1"
    ]
