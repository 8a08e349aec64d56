"""Converts the images that a user passes for prediction to the pixels that a run was trained on."""

import io
import itertools
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from PIL import Image, ImageFile

from jaxls.data.images import (
    format_decode_error,
    load_image,
    read_image,
    resize_and_crop,
    suppress_warnings,
    to_pil_image,
)
from jaxls.data.pixel_range import BYTE_RANGE, FULL_16_BIT_RANGE, PixelRange
from jaxls.data.sources.arrays import convert_to_images
from jaxls.errors import InputError, summarize_items
from jaxls.storage.schema import RunDescription

_MAX_CHUNK_PIXELS = 1 << 22  # a chunk's size is a power of two, which fills the batches of large images
_MIN_CHUNK_SIZE = 8

type ImageLike = str | os.PathLike[str] | io.IOBase | Image.Image | np.ndarray


class ImageConverter:
    """Applies a run's size, crop, color space and pixel range."""

    def __init__(self, description: RunDescription) -> None:
        self._legacy, self._crop = description.legacy, description.settings.get("crop", "center")
        self._pixel_range = PixelRange(*description.pixel_range) if description.pixel_range else None
        self._color_space = description.rules.color_space
        height, width, channels = description.stored_shape
        self._shape = (height, width, channels)

    def iterate_chunks(self, images: Sequence[ImageLike] | ImageLike) -> Iterator[np.ndarray]:
        """Yields (n, H, W, C) uint8 pixels. It raises one `InputError`, at the end, for all unreadable images."""
        batch: Any = [images] if isinstance(images, str | os.PathLike | io.IOBase | Image.Image) else images
        if hasattr(batch, "shape"):
            if len(batch.shape) == 3 and batch.shape[-1] in (1, 3):
                raise InputError(f"an array of shape {batch.shape} looks like one image; pass a list, [image]")
            batch = convert_to_images(np.asarray(batch), "the array of images", self._pixel_range)
        chunk_size = max(_MIN_CHUNK_SIZE, _MAX_CHUNK_PIXELS >> (self._shape[0] * self._shape[1] - 1).bit_length())
        chunks, failures = (batch[start : start + chunk_size] for start in range(0, len(batch), chunk_size)), []
        if isinstance(batch, np.ndarray) and batch.shape[1:] == self._shape:
            yield from chunks
            return
        with suppress_warnings(), ThreadPoolExecutor(os.process_cpu_count()) as threads:
            # `pairwise` reads ahead, so that the next chunk is decoded while the caller computes.
            decodings = itertools.chain((threads.map(self._decode_image, chunk) for chunk in chunks), [()])
            for decoding, _ in itertools.pairwise(decodings):
                pixels = list(decoding)
                failures += [failure for failure in pixels if isinstance(failure, str)]
                if not failures:
                    yield np.asarray(pixels)
        if failures:
            raise InputError(f"cannot read {len(failures):,} of the images: {summarize_items(failures)}")

    def _decode_image(self, image: Any) -> np.ndarray | str:
        """Returns uint8 pixels of the stored shape, or the description of a failure."""
        if not isinstance(image, str | os.PathLike | io.IOBase | Image.Image):
            return resize_and_crop(
                to_pil_image(convert_to_images(np.asarray(image)[None], "an image", self._pixel_range)[0]),
                *self._shape,
                crop=self._crop,
            )
        has_deep_images = self._pixel_range not in (None, BYTE_RANGE)
        if has_deep_images and isinstance(image, ImageFile.ImageFile) and image.filename and not image.tell():
            image = os.fsdecode(image.filename)  # Pillow would keep only the high byte of 16-bit color
        try:
            if isinstance(image, Image.Image):
                decoded = load_image(image, legacy=self._legacy, color_space=self._color_space)
            else:
                decoded = read_image(image, max(self._shape[:2]), legacy=self._legacy, color_space=self._color_space)
            return resize_and_crop(
                decoded, *self._shape, pixel_range=self._pixel_range or FULL_16_BIT_RANGE, crop=self._crop
            )
        except Exception as error:  # Pillow's decoders raise many kinds
            name = getattr(image, "name", image) if isinstance(image, io.IOBase) else image
            return f"{name} ({format_decode_error(error)})"
