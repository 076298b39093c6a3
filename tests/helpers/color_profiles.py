"""ICC profiles for decoding and export tests."""

import struct

from PIL import ImageCms


def make_wide_gamut_profile():
    wide = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    primaries = {
        b"rXYZ": (0.5151, 0.2412, -0.0011),
        b"gXYZ": (0.292, 0.6922, 0.0419),
        b"bXYZ": (0.1571, 0.0666, 0.7841),
    }
    for tag, values in primaries.items():
        start = int.from_bytes(wide[wide.index(tag) + 4 :][:4]) + 8
        wide[start : start + 12] = struct.pack(">3i", *(round(value * 65536) for value in values))
    return bytes(wide)
