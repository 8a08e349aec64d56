"""Converts images to sRGB by their embedded ICC profiles."""

import functools
import io
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

if TYPE_CHECKING:
    from PIL.ImageCms import ImageCmsTransform

# The mode in which the colors of each 8-bit mode are converted.
_COLOR_MODES = {"L": "L", "LA": "L", "P": "RGB", "PA": "RGB", "RGB": "RGB", "RGBA": "RGB", "CMYK": "CMYK"}
_PROBE_LEVELS = np.arange(0, 256, 17, dtype=np.uint8)


def find_srgb_transform(image: Image.Image) -> ImageCmsTransform | None:
    """Returns the transform of the profile of `image`, unless it has none, an unusable one, or one that equals sRGB."""
    profile, mode = image.info.get("icc_profile"), _COLOR_MODES.get(image.mode)
    return _build_transform(profile, mode) if mode and profile and isinstance(profile, bytes) else None


def convert_to_srgb(image: Image.Image) -> Image.Image:
    """Returns `image` in sRGB, with its transparency. Without a usable profile, it is taken to be in sRGB already."""
    if (transform := find_srgb_transform(image)) is None:
        return image
    alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    mode = _COLOR_MODES[image.mode]
    converted = transform.apply(image if image.mode == mode else image.convert(mode))
    if mode == "L":
        converted = converted.convert("L")
    if alpha is not None:
        converted.putalpha(alpha)
    return converted


@functools.lru_cache(32)
def _build_transform(profile: bytes, mode: str) -> ImageCmsTransform | None:
    from PIL import ImageCms

    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError:  # a damaged profile, or one of another color space; viewers ignore those too
        return None
    colors = np.stack(np.meshgrid(*[_PROBE_LEVELS] * 3), -1).reshape(1, -1, 3)
    probe = Image.fromarray(colors).convert(mode)
    difference = np.asarray(transform.apply(probe), np.int16) - np.asarray(probe.convert("RGB"))
    return transform if np.abs(difference).max() > 1 else None
