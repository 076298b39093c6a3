import io
import struct

import numpy as np
import pytest
from PIL import Image, ImageCms

from tests.helpers import encode_image, make_noise_image
from tests.helpers.color_profiles import make_wide_gamut_profile
from wastebench import ModelInput, Resizing
from wastebench.exports.client_code import bind_preprocessing
from wastebench.images.decoding import UnreadableImageError, decode_image, open_image

ORIGINAL = make_noise_image(0, (320, 240))
GREY = ORIGINAL.convert("L")


def encode_rotated(image_format):
    exif = Image.Exif()
    exif[0x0112] = 6
    return encode_image(
        ORIGINAL.transpose(Image.Transpose.ROTATE_90),
        image_format,
        exif=exif.tobytes(),
        **{} if image_format == "TIFF" else {"quality": 95},
    )


def encode_with_mistyped_tag():
    """Orientation 6, with a resolution tag that has the ASCII type."""
    tags = struct.pack("<HHII", 0x0112, 3, 1, 6) + struct.pack("<HHI4s", 0x011A, 2, 3, b"72")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)
    return encode_image(ORIGINAL.transpose(Image.Transpose.ROTATE_90), "JPEG", exif=exif, quality=95)


SIXTEEN_BIT = Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257)
CASES = {
    "exif": (encode_rotated("JPEG"), ORIGINAL),
    "mistyped exif": (encode_with_mistyped_tag(), ORIGINAL),
    "invalid exif": (encode_image(ORIGINAL, "JPEG", exif=b"Exif\0\0junk", quality=95), ORIGINAL),
    "rotated tiff": (encode_rotated("TIFF"), ORIGINAL),
    "rotated png": (encode_rotated("PNG"), ORIGINAL),
    "truncated": (encode_image(ORIGINAL, "JPEG", quality=95)[:-54], ORIGINAL),
    "progressive truncated": (encode_image(ORIGINAL, "JPEG", quality=95, progressive=True)[:-54], ORIGINAL),
    "heic": (encode_image(ORIGINAL, "HEIF", quality=95), ORIGINAL),
    "rotated heic": (encode_rotated("HEIF"), ORIGINAL),
    "webp": (encode_image(ORIGINAL, "WEBP", quality=95), ORIGINAL),
    "bmp": (encode_image(ORIGINAL, "BMP"), ORIGINAL),
    "cmyk": (encode_image(ORIGINAL.convert("CMYK"), "JPEG", quality=95), ORIGINAL),
    "grey": (encode_image(GREY, "JPEG", quality=95), GREY),
    "16-bit png": (encode_image(SIXTEEN_BIT), GREY),
    "16-bit tiff": (encode_image(SIXTEEN_BIT, "TIFF"), GREY),
    "16-bit pgm": (encode_image(SIXTEEN_BIT, "PPM"), GREY),
    "12 bits in 16": (encode_image(Image.fromarray(np.asarray(GREY).astype(np.uint16) * 16)), GREY),
    "8 bits in 16": (encode_image(Image.fromarray(np.asarray(GREY).astype(np.uint16))), GREY),
    "8 bits in 32": (encode_image(GREY.convert("I"), "TIFF"), GREY),
    "float 0-1": (encode_image(Image.fromarray(np.float32(GREY) / 255), "TIFF"), GREY),
    "float 0-255": (encode_image(GREY.convert("F"), "TIFF"), GREY),
    "float 0-65535": (encode_image(Image.fromarray(np.float32(GREY) * 257), "TIFF"), GREY),
    "palette": (encode_image(ORIGINAL.quantize()), ORIGINAL.quantize()),
    "transparent": (encode_image(Image.new("RGBA", (320, 240), (9, 0, 0, 0))), Image.new("RGB", (320, 240), "white")),
    "transparent palette": (
        encode_image(Image.new("P", (320, 240)), transparency=0),
        Image.new("RGB", (320, 240), "white"),
    ),
    "corrupt profile": (encode_image(ORIGINAL, icc_profile=b"nonsense"), ORIGINAL),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("size", [None, (30, 50)])
def test_decoded_pixels_match_an_image_viewer(case, size):
    data, expected_image = CASES[case]
    expected = np.asarray(expected_image.convert("RGB").resize(size[::-1]) if size else expected_image.convert("RGB"))
    pixels = decode_image(data, size)
    assert (pixels.shape, pixels.dtype) == (expected.shape, np.uint8)
    assert np.abs(pixels.astype(int) - expected).mean() < 4


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (b"<html>", "not an image"),
        (encode_image(ORIGINAL, "JPEG")[:3000], "corrupt"),
        (encode_image(ORIGINAL, "JPEG")[:-2000], "corrupt"),
        (encode_image(ORIGINAL, "JPEG", progressive=True)[:3000], "corrupt"),
    ],
    ids=["empty", "html", "mostly missing", "an eighth missing", "progressive"],
)
def test_an_unreadable_image_error_names_the_cause(data, cause):
    with pytest.raises(UnreadableImageError, match=cause):
        decode_image(data, (8, 8))


@pytest.mark.filterwarnings("ignore:Image size")
@pytest.mark.parametrize("image_size", [11_000, 20_000])
def test_an_image_over_the_pixel_limit_is_rejected(image_size):
    with pytest.raises(UnreadableImageError, match="120 megapixels"):
        decode_image(encode_image(Image.new("1", (image_size, image_size)), compress_level=1))


@pytest.mark.parametrize("case", ["exif", "rotated heic", "rotated tiff", "bmp"])
@pytest.mark.parametrize("size", [None, (12, 12)])
def test_a_box_crops_the_exif_oriented_image(case, size):
    crop = ORIGINAL.crop((200, 16, 320, 128))
    pixels = decode_image(CASES[case][0], size, (200, 16, 320, 128))
    assert np.abs(pixels.astype(int) - np.asarray(crop.resize(size) if size else crop)).mean() < 4


def test_only_a_truncated_file_is_flagged_as_truncated():
    assert [open_image(CASES[case][0]).is_truncated for case in ("exif", "truncated")] == [False, True]


def test_a_wide_gamut_is_converted_although_its_description_contains_srgb():
    srgb, wide = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes(), make_wide_gamut_profile()
    assert "sRGB" in ImageCms.getProfileDescription(io.BytesIO(wide))
    red = Image.new("RGB", (4, 4), (200, 60, 60))
    assert decode_image(encode_image(red, icc_profile=srgb))[0, 0].tolist() == [200, 60, 60]
    assert decode_image(encode_image(red, icc_profile=wide))[0, 0].tolist() == pytest.approx([217, 42, 52], abs=2)


@pytest.mark.parametrize(
    ("dtype", "samples", "expected"),
    [
        ("uint16", [0, 257 * 20, 257 * 40], [0, 20, 40]),  # a dark image stays dark
        (">u2", [0, 257 * 100, 65535], [0, 100, 255]),
        ("uint16", [0, 1606, 4095], [0, 100, 255]),
        ("uint16", [0, 0, 0], [0, 0, 0]),
        ("int32", [-1000, 0, 1550], [0, 100, 255]),
        ("int32", [0, 10**6, 2_550_000], [0, 100, 255]),
        ("float32", [0, 100, 200], [0, 100, 200]),
        ("float32", [-3, 100, 260], [0, 100, 255]),
        ("float32", [-0.02, 0.4, 1.05], [0, 102, 255]),
        ("float32", [-1, -0.2, 1], [0, 102, 255]),
        ("float32", [0, 2, 5], [0, 102, 255]),
        ("float32", [-3e38, -6e37, 3e38], [0, 102, 255]),
        ("float32", [np.nan, 100, np.inf], [0, 100, 255]),
        ("float32", [np.nan, np.nan, -np.inf], [0, 0, 0]),
    ],
)
def test_high_depth_samples_are_scaled_from_their_range(dtype, samples, expected):
    data = encode_image(Image.fromarray(np.array([samples], dtype)), "TIFF")
    assert decode_image(data)[0, :, 0].tolist() == expected


README_CASES = {name: data for name, (data, _) in CASES.items()} | {
    "wide gamut": encode_image(ORIGINAL, "JPEG", icc_profile=make_wide_gamut_profile()),
    "large jpeg": encode_image(ORIGINAL.resize((1600, 1200)), "JPEG"),
}


@pytest.mark.parametrize("case", README_CASES)
def test_readme_preprocessing_equals_decode(case):
    data = README_CASES[case]
    inputs = [ModelInput((24, 32)), ModelInput((96, 96), Resizing("bilinear", "shorter", 0.875))]
    feed = bind_preprocessing("litert", inputs)(data)
    for pixels, model_input in zip(feed.values(), inputs, strict=True):
        np.testing.assert_array_equal(pixels[0], decode_image(data, model_input.size, resizing=model_input.resizing))
    feed = bind_preprocessing("onnx", inputs[:1])(data)
    np.testing.assert_array_equal(feed["image"], open_image(data, 32).to_array())
