"""Decodes image files and resizes them to arrays of one size, for both training and prediction."""

import contextlib
import dataclasses
import os
import re
import statistics
import sys
import warnings
from collections.abc import Container, Sequence
from typing import IO, Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps, TiffImagePlugin

from jaxls.data.color_profiles import convert_to_srgb, find_srgb_transform
from jaxls.data.pixel_range import BYTE_RANGE, PixelRange, select_pixel_range
from jaxls.data.rules import ColorSpace

# Pillow also opens PostScript, video and scientific containers, which are not treated as images.
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF", "HEIF", "JPEG2000")
_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_16_BIT_COLOR_MODE = re.compile("(?:[RGB]|RGB[AX]?);16[BLN]")  # Pillow's raw modes; the last letter is the byte order
_MAX_12_BIT_HIGH_BYTE = 16
_OPPOSITE_BYTE_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
MAX_DEFAULT_SIDE = 224

Image.init()  # registers the formats in `Image.OPEN`

type ImageSource = str | os.PathLike[str] | IO[bytes]


class HighBitDepthImage(NamedTuple):
    """Holds an image of over 8 bits per channel, whose pixel range depends on its dataset."""

    values: np.ndarray  # (H, W, 1) or (H, W, 3) integers
    alpha: Image.Image | None = None

    @property
    def size(self) -> tuple[int, int]:
        """The (width, height), as in Pillow."""
        return self.values.shape[1], self.values.shape[0]


type DecodedImage = Image.Image | HighBitDepthImage


@dataclasses.dataclass(frozen=True)
class SizePolicy:
    """Selects the stored image size: `side` × `side`, or by default the data's own. Its repr is in the cache key."""

    side: int | None = None

    def select_size(self, sizes: Sequence[tuple[int, ...]]) -> tuple[int, int]:
        """Returns the stored (height, width) for images whose (height, width) are `sizes`."""
        if self.side:
            return self.side, self.side
        most_common_size = statistics.mode(sizes)
        if sizes.count(most_common_size) > len(sizes) / 2 and max(most_common_size) <= MAX_DEFAULT_SIDE:
            return most_common_size[0], most_common_size[1]
        side = min(statistics.median_low(map(min, sizes)), MAX_DEFAULT_SIDE)
        return side, side


def open_image(source: ImageSource) -> Image.Image:
    """Opens `source` lazily, if it is in one of `FORMATS`."""
    with contextlib.suppress(Image.UnidentifiedImageError):
        return Image.open(source, formats=[name for name in FORMATS if name in Image.OPEN and name != "HEIF"])
    import pi_heif  # here, because few datasets have HEIC files

    if "HEIF" not in Image.OPEN:
        pi_heif.register_heif_opener()
    return Image.open(source, formats=["HEIF"])


def read_image(
    source: ImageSource,
    min_side: int | None = None,
    *,
    full_size_areas: Container[int] = (),
    legacy: bool = False,
    color_space: ColorSpace = "srgb",
) -> DecodedImage:
    """Returns the decoded image, with its EXIF orientation applied.

    Args:
        source: A path or a binary file.
        min_side: Lets a large JPEG be decoded faster at a reduced size, of at least twice this side.
        full_size_areas: The pixel counts of images that must be decoded at full size.
        legacy: Selects the rules of format 1.
        color_space: "srgb" applies the image's ICC profile.
    """
    with open_image(source) as image:
        if min_side and image.width * image.height not in full_size_areas:
            image.draft(None, (2 * min_side, 2 * min_side))
        # A profile marks a photo, whose high bytes suffice, and not measurements in a part of the 16-bit range.
        has_profile = color_space == "srgb" and find_srgb_transform(image) is not None
        is_truncated = not (legacy or has_profile) and _has_16_bit_color(image)
        low_byte_tiles = _make_low_byte_tiles(image) if is_truncated else None
        decoded = load_image(image, legacy=legacy, color_space=color_space)
    if not low_byte_tiles:
        if is_truncated and np.asarray(decoded)[..., :3].max() <= _MAX_12_BIT_HIGH_BYTE:
            raise ValueError(
                "it has 12 bits or fewer in a 16-bit layout that cannot be read in full; save it as RGB PNG"
            )
        return decoded
    with open_image(source) as image:
        image.tile = low_byte_tiles  # type: ignore[attr-defined]
        low_bytes = np.asarray(load_image(image, color_space="file"))
    high_bytes = np.asarray(decoded, np.uint16)
    alpha = Image.fromarray(high_bytes[..., 3].astype(np.uint8)) if high_bytes.shape[-1] == 4 else None
    return HighBitDepthImage((high_bytes << 8 | low_bytes)[..., :3], alpha)


def load_image(image: Image.Image, *, legacy: bool = False, color_space: ColorSpace = "srgb") -> DecodedImage:
    """Like `read_image`, for an open `image`."""
    image.load()
    is_inverted = getattr(image, "tag_v2", {}).get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION) == 0 and not legacy
    # `ImageOps.exif_transpose` also rewrites the EXIF block, which fails on any tag of the wrong type.
    transpose = None
    with contextlib.suppress(Exception):  # Pillow raises many exception types
        transpose = _TRANSPOSE_BY_ORIENTATION.get(int(image.getexif().get(ExifTags.Base.Orientation, 1)))
    oriented = image.copy() if transpose is None else image.transpose(transpose)
    if not oriented.mode.startswith(("I", "F")):
        return convert_to_srgb(oriented) if color_space == "srgb" else oriented
    values = np.asarray(oriented)[..., None]
    if oriented.mode == "F":
        if not 0 <= values.min() <= values.max() < 255.5 / 255:
            raise ValueError("its values are neither integers nor floats from 0 to 1")
        return to_pil_image((255 * (1 - values if is_inverted else values)).round().astype(np.uint8))
    return HighBitDepthImage(np.iinfo(values.dtype).max - values if is_inverted else values)


def _has_16_bit_color(image: Any) -> bool:
    """Returns whether Pillow truncates this 16-bit file to 8 bits, as it does for all but plain grayscale."""
    arguments = [tile.args if isinstance(tile.args, tuple) else (tile.args,) for tile in image.tile[:1]]
    is_16_bit = any(
        re.search(";16[BLN]", str(tile_args[:1])) or (image.format == "PPM" and tile_args[-1] == 65_535)
        for tile_args in arguments
    )
    return is_16_bit and not image.mode.startswith("I")


def _make_low_byte_tiles(image: Any) -> list[Any] | None:
    """Returns tiles with the opposite byte order, so that Pillow decodes the low bytes instead of the high bytes."""
    if image.tile[0].codec_name == "libtiff" and image.tag_v2.get(TiffImagePlugin.PLANAR_CONFIGURATION) == 2:
        return None  # this decoder chooses the byte order itself
    tiles = []
    for tile in image.tile:
        raw_mode, *other_args = tile.args if isinstance(tile.args, tuple) and tile.args else [tile.args]
        if not _16_BIT_COLOR_MODE.fullmatch(str(raw_mode)):
            return None
        raw_mode = raw_mode[:-1] + _OPPOSITE_BYTE_ORDER[raw_mode[-1]]
        tiles.append(tile._replace(args=(raw_mode, *other_args) if isinstance(tile.args, tuple) else raw_mode))
    return tiles


def suppress_warnings() -> warnings.catch_warnings:
    """Returns a context that ignores warnings, such as Pillow's about malformed EXIF data and large images."""
    return warnings.catch_warnings(action="ignore")


def format_decode_error(error: Exception) -> str:
    """Returns a short description of why an image could not be decoded."""
    if isinstance(error, Image.DecompressionBombError):
        return f"over the limit of {2 * (Image.MAX_IMAGE_PIXELS or 0):,} pixels"
    if isinstance(error, Image.UnidentifiedImageError):
        return f"not in a readable format: {', '.join(FORMATS)}"
    return getattr(error, "strerror", None) or str(error)


def to_pil_image(pixels: np.ndarray) -> Image.Image:
    """Returns (H, W, C) uint8 `pixels` as a Pillow image."""
    return Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)


def convert_to_opaque(image: DecodedImage, pixel_range: PixelRange = BYTE_RANGE) -> Image.Image:
    """Returns `image` with 8 bits per channel, and with any transparency composited onto white."""
    if isinstance(image, HighBitDepthImage):
        values, alpha = image
        image = to_pil_image(select_pixel_range(values, pixel_range).quantize(values))
        if alpha is not None:
            image.putalpha(alpha)
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image


def resize_and_crop(
    image: DecodedImage,
    height: int,
    width: int,
    channels: int = 3,
    pixel_range: PixelRange = BYTE_RANGE,
    crop: str = "center",
) -> np.ndarray:
    """Fits an image to a size, and composites any transparency onto white.

    Args:
        image: The decoded image.
        height: The output height.
        width: The output width.
        channels: 1 or 3.
        pixel_range: The range of the training images. It applies only to a `HighBitDepthImage`.
        crop: A value of `--crop`. "stretch" resizes the whole image bilinearly, as torchvision's `Resize` does. The
            others keep the aspect ratio and crop the center.

    Returns:
        (height, width, channels) uint8 pixels.
    """
    image = convert_to_opaque(image, pixel_range).convert("RGB" if channels == 3 else "L")
    if crop == "stretch":
        fitted = image.resize((width, height), Image.Resampling.BILINEAR)
    else:
        fitted = ImageOps.fit(image, (width, height), Image.Resampling.BICUBIC)
    return np.asarray(fitted).reshape(height, width, channels)
