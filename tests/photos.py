"""Synthetic photos, their recompressed copies, and ICC profiles."""

import io
import struct

import numpy as np
from PIL import Image

D50 = (0.9642, 1.0, 0.8249)
ADOBE_RGB_PRIMARIES = {
    b"r": (0.60974, 0.31111, 0.01947),
    b"g": (0.20528, 0.62567, 0.06087),
    b"b": (0.14919, 0.06322, 0.74457),
}


def make_photo(seed, size=(48, 40)):
    """Returns a smooth random RGB image."""
    pixels = np.random.default_rng(seed).integers(256, size=(8, 8, 3), dtype=np.uint8)
    return Image.fromarray(pixels).resize(size, Image.Resampling.BICUBIC)


def make_copy(image, scale=0.75, quality=70):
    buffer = io.BytesIO()
    image.resize((round(scale * image.width), round(scale * image.height))).save(buffer, "JPEG", quality=quality)
    return Image.open(buffer)


def make_profile(color_space=b"RGB ", gamma=563 / 256):
    """Returns a version 2 ICC profile with the primaries and the gamma of Adobe RGB, or with b"GRAY" a gray one."""

    def pack_xyz(values):
        return struct.pack(">3i", *(round(65536 * value) for value in values))

    curve = b"curv" + struct.pack(">4xIH2x", 1, round(256 * gamma))
    tags = {b"wtpt": b"XYZ " + bytes(4) + pack_xyz(D50)}
    if color_space == b"GRAY":
        tags[b"kTRC"] = curve
    else:
        for channel, primary in ADOBE_RGB_PRIMARIES.items():
            tags |= {channel + b"XYZ": b"XYZ " + bytes(4) + pack_xyz(primary), channel + b"TRC": curve}
    table, offset = struct.pack(">I", len(tags)), 132 + 12 * len(tags)
    for name, content in tags.items():
        table += struct.pack(">4sII", name, offset, len(content))
        offset += len(content)
    header = struct.pack(">I4xI4s4s4s12x4s28x", offset, 0x02100000, b"mntr", color_space, b"XYZ ", b"acsp")
    return (header + pack_xyz(D50)).ljust(128, b"\0") + table + b"".join(tags.values())
