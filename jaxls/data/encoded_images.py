"""A store of images that are decoded whenever they are read, so that no decoded copy of the dataset exists."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from jaxls.data.images import DecodedImage, format_decode_error, resize_and_crop, suppress_warnings
from jaxls.data.rules import ColorSpace
from jaxls.errors import InputError


class FileReader:
    """Returns the content of a file by index. The paths are one array, which is quick to send to a worker process."""

    def __init__(self, paths: Iterable[str | os.PathLike[str]]) -> None:
        self._paths = np.array([os.fsencode(os.path.abspath(path)) for path in paths])

    def __call__(self, index: int) -> bytes:
        with open(bytes(self._paths[index]), "rb", buffering=0) as file:
            return file.read()


class EncodedImageStore:
    """A `Store` of resized and center-cropped images, for evaluation. Training crops the files of `read_encoded`.

    Args:
        shape: (N, H, W, 3).
        read_image: Returns the decoded image of a row.
        read_encoded: Returns the encoded image of a row. It must be picklable with cloudpickle.
        get_name: Returns the name of a row, for errors.
        color_space: That of `read_image`, which the training crops must have too.
        signatures: (N,) by which copies are found.
    """

    dtype = np.dtype(np.uint8)

    def __init__(
        self,
        shape: tuple[int, int, int, int],
        read_image: Callable[[int], DecodedImage],
        read_encoded: Callable[[int], bytes],
        get_name: Callable[[int], str],
        color_space: ColorSpace = "srgb",
        signatures: np.ndarray | None = None,
    ) -> None:
        self.shape, self.read_encoded, self.color_space, self.signatures = shape, read_encoded, color_space, signatures
        self._read_image, self._get_name = read_image, get_name

    def __getitem__(self, rows: Any) -> np.ndarray:
        unique_rows, positions = np.unique(rows, return_inverse=True)  # the evaluator pads with repeated rows
        images = np.empty((len(unique_rows), *self.shape[1:]), np.uint8)

        def decode_row(index: int, row: int) -> None:
            try:
                images[index] = resize_and_crop(self._read_image(row), *self.shape[1:])
            except Exception as error:  # Pillow's decoders raise many exception types
                raise self.make_read_error(row, format_decode_error(error)) from error

        with suppress_warnings(), ThreadPoolExecutor(os.process_cpu_count()) as executor:
            list(executor.map(decode_row, range(len(images)), unique_rows.tolist()))
        return images[positions.reshape(np.shape(rows))]

    def make_read_error(self, row: int, reason: str) -> InputError:
        """Returns the error for a `row` that was readable when the dataset was indexed."""
        return InputError(f"cannot read {self._get_name(row)} any more ({reason}); restore it, then resume")
