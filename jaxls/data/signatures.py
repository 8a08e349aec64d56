"""Reduces an image to a few numbers that resizing and recompression hardly change.

All sums are of integers that floats hold exactly, so every machine gets the same signatures, and so the same splits.
"""

import numpy as np
from PIL import Image

from jaxls.data.split import Store

PATTERN_NORM = 1024
_MIN_SIDE, _THUMBNAIL_SIDE = 12, 32
_FREQUENCY_COUNT, _BASIS_SCALE = 8, 256
_RADII = np.sqrt(np.square(np.mgrid[:_FREQUENCY_COUNT, :_FREQUENCY_COUNT]).sum(0))
_IS_USED = (_RADII > 0) & (_RADII < _FREQUENCY_COUNT - 0.5)
# Without these weights, the lowest frequencies of a photo would hide all others.
_WEIGHTS = np.sqrt(_RADII[_IS_USED])
_LUMA_WEIGHTS = np.array([77, 150, 29], np.float32)  # they sum to 256
_MIN_CONTRAST = 0.25
_CHUNK_PIXEL_COUNT = 1 << 18

# The pattern is the direction of the low DCT coefficients of the luma. It is zero for a flat or tiny image.
SIGNATURE_DTYPE = np.dtype([("pattern", np.int16, (_IS_USED.sum(),)), ("contrast", np.float32), ("color", np.uint8, 3)])


def compute_signatures(images: np.ndarray) -> np.ndarray:
    """Returns the (N,) signatures of (N, H, W, C) uint8 `images`."""
    (count, height, width, channels), signatures = images.shape, np.zeros(len(images), SIGNATURE_DTYPE)
    if min(height, width) < _MIN_SIDE:
        return signatures
    pixels = images.reshape(-1, channels).astype(np.float32)
    luma = (pixels @ _LUMA_WEIGHTS if channels == 3 else 256 * pixels).reshape(count, height, width).astype(np.float64)
    luma -= luma.mean((1, 2), keepdims=True).round()
    coefficients = (_make_basis(height) @ (luma @ _make_basis(width).T))[:, _IS_USED] * _WEIGHTS
    coefficients = (coefficients / (height * width * _BASIS_SCALE**2)).round()  # in 1/256 of a gray level
    norms = np.sqrt(np.square(coefficients).sum(1))
    is_patterned = norms >= 256 * _MIN_CONTRAST
    signatures["pattern"][is_patterned] = (
        PATTERN_NORM * coefficients[is_patterned] / norms[is_patterned, None]
    ).round()
    signatures["contrast"] = norms / 256
    signatures["color"] = images.sum(1, np.uint32).sum(1, np.uint64) // (height * width)
    return signatures


def read_signatures(store: Store, rows: np.ndarray) -> np.ndarray:
    """Returns the signatures of `rows`. A store of image files has those of its uncropped images."""
    if (signatures := getattr(store, "signatures", None)) is not None:
        return signatures[rows]
    chunk_size = max(1, _CHUNK_PIXEL_COUNT // (store.shape[1] * store.shape[2]))
    chunks = np.split(rows, range(chunk_size, len(rows), chunk_size))
    return np.concatenate([compute_signatures(store[chunk]) for chunk in chunks])


def make_thumbnail(image: Image.Image) -> np.ndarray:
    """Returns (32, 32, 3) pixels with the signature of the opaque `image`, whatever its size and aspect ratio."""
    if min(image.size) < _MIN_SIDE:
        return np.zeros((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE, 3), np.uint8)
    image = image if image.mode == "RGB" else image.convert("RGB")
    return np.asarray(image.resize((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE), Image.Resampling.BICUBIC, reducing_gap=2))


class SignatureCollector:
    """Converts the results of `make_thumbnail` to signatures, many at a time."""

    def __init__(self) -> None:
        self._thumbnails: list[np.ndarray] = []
        self._chunks: list[np.ndarray] = []

    def add_thumbnail(self, thumbnail: np.ndarray) -> None:
        if len(self._thumbnails) * _THUMBNAIL_SIDE**2 >= _CHUNK_PIXEL_COUNT:
            self._chunks.append(compute_signatures(np.stack(self._thumbnails)))
            self._thumbnails.clear()
        self._thumbnails.append(thumbnail)

    def get_signatures(self) -> np.ndarray:
        """Returns the (N,) signatures of at least one thumbnail, in order."""
        return np.concatenate([*self._chunks, compute_signatures(np.stack(self._thumbnails))])


def _make_basis(size: int) -> np.ndarray:
    """Returns the (8, size) lowest vectors of the DCT, scaled to integers."""
    basis = np.cos(np.pi * np.arange(_FREQUENCY_COUNT)[:, None] * (np.arange(size) + 0.5) / size)
    basis[0] = 0.5**0.5
    return (_BASIS_SCALE * basis).round()
