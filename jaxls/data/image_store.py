"""The file of a cache entry, which holds decoded images."""

import threading
import weakref
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from jaxls import files
from jaxls.errors import InputError

_CHUNK_IMAGE_COUNT = 256


class ImageFile:
    """A `Store` backed by a .npy file. The file stays open, so eviction by another process is safe."""

    dtype = np.dtype(np.uint8)

    def __init__(self, path: Path, digests: np.ndarray | None = None, signatures: np.ndarray | None = None) -> None:
        """Opens `path`. Each image that is read is verified against the (N,) `digests`, if given."""
        mapped = files.map_array(files.resolve_path(path))
        self.shape, self._offset, self._digests = mapped.shape, mapped.offset, digests  # type: ignore[attr-defined]
        self._path, self._file, self._lock = path, path.open("rb", buffering=0), threading.Lock()
        self.signatures = signatures  # (N,) of the images before they were cropped
        self.close = weakref.finalize(self, self._file.close)

    def __getitem__(self, rows: Any) -> np.ndarray:
        # Pages of a memory-mapped file would count toward this process's resident memory.
        images = np.empty((*np.shape(rows), *self.shape[1:]), np.uint8)
        for row, image in zip(np.ravel(rows).tolist(), images.reshape(-1, *self.shape[1:]), strict=True):
            with self._lock:
                self._file.seek(self._offset + row * image.size)
                self._file.readinto(image.data)
            if self._digests is not None and xxhash.xxh3_64_intdigest(image) != int(self._digests[row]):
                self._path.unlink(missing_ok=True)
                raise InputError(f"the cache entry {self._path} was damaged and is deleted; run the command again")
        return images


def compact_to_one_channel(file: Any, data_offset: int, count: int, size: tuple[int, int]) -> None:
    """Keeps the first of the three channels of `count` images of `size`, in place."""
    area = size[0] * size[1]
    for chunk_start in range(0, count, _CHUNK_IMAGE_COUNT):
        file.seek(data_offset + 3 * chunk_start * area)
        gray_bytes = file.read(3 * _CHUNK_IMAGE_COUNT * area)[::3]
        file.seek(data_offset + chunk_start * area)
        file.write(gray_bytes)
    file.truncate()
    write_header(file, (count, *size, 1))


def write_header(file: Any, shape: tuple[int, ...]) -> None:
    """Writes the .npy header, whose length is the same for one and three channels."""
    file.seek(0)
    np.lib.format.write_array_header_1_0(file, {"descr": "|u1", "fortran_order": False, "shape": shape})
    file.flush()
