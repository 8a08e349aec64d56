"""Decodes random resized crops (Szegedy 2015, Going Deeper with Convolutions) from encoded images."""

import io
import math
import random
import struct

import numpy as np
from PIL import ExifTags, Image

from jaxls.data.color_profiles import convert_to_srgb
from jaxls.data.images import convert_to_opaque, open_image, read_image
from jaxls.data.rules import ColorSpace

try:
    import cykooz_resizer
except ImportError:  # it has no build for Linux on Arm
    cykooz_resizer = None  # type: ignore[assignment]

_AREA_RANGE = (0.08, 1.0)
_MAX_ASPECT_RATIO = 4 / 3
_MAX_SAMPLING_ATTEMPTS = 10
_BASELINE_RGB_FRAME_MARKER = b"\xff\xc0\x00\x11\x08"  # followed by the height and the width
_CHROMA_CONTEXT_ROWS = 16

type Box = tuple[int, int, int, int]  # left, top, right, bottom


def sample_crop_box(width: int, height: int, rng: random.Random) -> Box:
    """Returns a box with 8% to 100% of the image's area, and a log-uniform aspect ratio in [3/4, 4/3].

    If no sampled box fits, it returns the largest centered box with such a ratio, as torchvision does.
    """
    # Only `random()` has a stream that is stable across Python versions.
    for _ in range(_MAX_SAMPLING_ATTEMPTS):
        area = width * height * (_AREA_RANGE[0] + (_AREA_RANGE[1] - _AREA_RANGE[0]) * rng.random())
        ratio = _MAX_ASPECT_RATIO ** (2 * rng.random() - 1)
        box_width, box_height = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if 0 < box_width <= width and 0 < box_height <= height:
            left, top = int(rng.random() * (width - box_width + 1)), int(rng.random() * (height - box_height + 1))
            break
    else:
        box_width = min(width, round(height * _MAX_ASPECT_RATIO))
        box_height = min(height, round(width * _MAX_ASPECT_RATIO))
        left, top = (width - box_width) // 2, (height - box_height) // 2
    return left, top, left + box_width, top + box_height


def decode_random_crop(
    content: bytes, size: tuple[int, int], rng: random.Random, color_space: ColorSpace = "srgb"
) -> np.ndarray:
    """Returns a random box of the image file `content`, resized to (*size, 3) uint8 pixels."""
    with open_image(io.BytesIO(content)) as image:
        is_upright_jpeg = image.format == "JPEG" and not _has_orientation(image)
        width, height = image.size
    if is_upright_jpeg:
        crop = _decode_jpeg_box(content, width, height, sample_crop_box(width, height, rng), size)
        return _resize(convert_to_srgb(crop) if color_space == "srgb" else crop, size)
    opaque = convert_to_opaque(read_image(io.BytesIO(content), color_space=color_space))
    return _resize(opaque.crop(sample_crop_box(*opaque.size, rng)), size)


def _has_orientation(image: Image.Image) -> bool:
    try:
        return image.getexif().get(ExifTags.Base.Orientation, 1) != 1
    except Exception:  # Pillow raises many exception types; `read_image` handles malformed EXIF data
        return True


def _decode_jpeg_box(content: bytes, width: int, height: int, box: Box, size: tuple[int, int]) -> Image.Image:
    """Returns `box`, decoded at the smallest of JPEG's scales at which it still has at least `size` pixels."""
    left, top, right, bottom = box
    max_reduction = min((right - left) // size[1], (bottom - top) // size[0])
    # With a smaller height in its frame header, the decoder stops below the box.
    row_count = min(height, bottom + _CHROMA_CONTEXT_ROWS)
    header, new_header = (_BASELINE_RGB_FRAME_MARKER + struct.pack(">HH", rows, width) for rows in (height, row_count))
    with open_image(io.BytesIO(content.replace(header, new_header, 1))) as image:
        image.decodermaxblock = len(content)  # type: ignore[attr-defined]
        if max_reduction > 1 and (draft := image.draft(None, (width // max_reduction, image.height // max_reduction))):
            scale = draft[1][2] / width
            box = round(left * scale), round(top * scale), round(right * scale), round(bottom * scale)
        return image.crop(box)


def _resize(image: Image.Image, size: tuple[int, int]) -> np.ndarray:
    """Resizes bilinearly with antialiasing. The SIMD resizer is about 4 times as fast as Pillow."""
    image = image if image.mode == "RGB" else image.convert("RGB")
    if cykooz_resizer is None:
        return np.asarray(image.resize(size[::-1], Image.Resampling.BILINEAR))
    source = cykooz_resizer.ImageData(*image.size, cykooz_resizer.PixelType.U8x3, image.tobytes())
    target = cykooz_resizer.ImageData(size[1], size[0], cykooz_resizer.PixelType.U8x3)
    algorithm = cykooz_resizer.ResizeAlg.convolution(cykooz_resizer.FilterType.bilinear)
    cykooz_resizer.Resizer().resize(source, target, cykooz_resizer.ResizeOptions(algorithm))
    return np.frombuffer(target.get_buffer(), np.uint8).reshape(*size, 3)
