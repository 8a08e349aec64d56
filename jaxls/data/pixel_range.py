"""The black and white levels of a dataset. They are fitted to the training images and stored with the run."""

from typing import NamedTuple

import numpy as np

MAX_UNIT_VALUE = 1.001  # floats that are meant to end at 1 may exceed it by rounding error
_MAX_12_BIT_VALUE = 4095
# Values are on another scale than the training images' if this fraction of them is above twice the white level.
_MAX_OVERFLOW_FRACTION = 0.01


class PixelRange(NamedTuple):
    """Holds the values that map to 0 and to 255."""

    black: int
    white: int

    def quantize(self, values: np.ndarray) -> np.ndarray:
        """Returns `values` as uint8 of the same shape, clipped to the range."""
        scaled = (values.astype(np.float32) - self.black) * (255 / (self.white - self.black))
        return scaled.round().clip(0, 255).astype(np.uint8)


UNIT_RANGE, BYTE_RANGE, FULL_16_BIT_RANGE = PixelRange(0, 1), PixelRange(0, 255), PixelRange(0, 65_535)


def find_extrema(values: np.ndarray) -> tuple[float, float]:
    """Returns the minimum and maximum of `values`, ignoring 65,535, with which sensors mark defective pixels."""
    max_value = values.max()
    if float(max_value) == FULL_16_BIT_RANGE.white:
        max_value = values.max(where=values < max_value, initial=0)
    return float(min(values.min(), max_value)), float(max_value)


def fit_pixel_range(min_value: float, max_value: float) -> PixelRange:
    """Returns the range of the smallest bit depth that covers the training values.

    Signed values, and values that fill under a quarter of that depth, as in CT and thermal images, keep their range.
    """
    if min_value >= 0 and max_value <= BYTE_RANGE.white:
        return UNIT_RANGE if max_value <= MAX_UNIT_VALUE else BYTE_RANGE
    white = 2 ** int(max_value).bit_length() - 1
    if min_value < 0 or 0 < max_value - min_value < white / 4:
        return PixelRange(int(min_value), max(int(max_value), int(min_value) + 1))
    return PixelRange(0, white)


def select_pixel_range(values: np.ndarray, train_range: PixelRange) -> PixelRange:
    """Returns `train_range`, unless the dtype or magnitude of `values` (any shape) indicates another scale.

    Raises:
        ValueError: If they are on another scale, and their bit depth is ambiguous.
    """
    max_value = find_extrema(values)[1]
    if max_value <= MAX_UNIT_VALUE:
        is_unit = values.dtype == bool or (values.dtype.kind == "f" and (values % 1).any())
        if is_unit or train_range == UNIT_RANGE:
            return UNIT_RANGE
    if values.dtype == np.uint8:
        return BYTE_RANGE
    if train_range not in (UNIT_RANGE, BYTE_RANGE):
        return train_range
    if max_value <= BYTE_RANGE.white or np.mean(values > 2 * BYTE_RANGE.white) <= _MAX_OVERFLOW_FRACTION:
        return BYTE_RANGE
    if max_value <= _MAX_12_BIT_VALUE:
        raise ValueError(f"its values reach {max_value:g} and the training images have 8 bits; convert it to 8 bits")
    return FULL_16_BIT_RANGE
