"""Caches decoded images in a file that is read by row, so that a dataset need not fit in memory.

With `--crop=random_resized` the images stay encoded, and an entry holds only their labels, digests and signatures.
"""

import contextlib
import hashlib
import math
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import numpy as np
import xxhash
from tqdm import tqdm

from jaxls import files
from jaxls.caches import evict_entries, get_max_cache_bytes
from jaxls.data.dataset import compute_digests
from jaxls.data.encoded_images import EncodedImageStore
from jaxls.data.image_store import ImageFile, compact_to_one_channel, write_header
from jaxls.data.images import (
    MAX_DEFAULT_SIDE,
    DecodedImage,
    HighBitDepthImage,
    SizePolicy,
    convert_to_opaque,
    format_decode_error,
    resize_and_crop,
    suppress_warnings,
)
from jaxls.data.pixel_range import BYTE_RANGE, FULL_16_BIT_RANGE, PixelRange, find_extrema, fit_pixel_range
from jaxls.data.rules import CURRENT_RULES, FORMAT_2_RULES, DataRules
from jaxls.data.signatures import SignatureCollector, make_thumbnail
from jaxls.errors import DamagedFileError, InputError, summarize_items

_SIZE_SAMPLE_COUNT = 101
_CHUNK_IMAGE_COUNT = 256
_DIGEST_MIN_SIDE = 32
# Decoding a smaller image is mostly Python code, so threads only contend for the GIL.
_MAX_SERIAL_AREA = 64 * 64
_ENTRY_PATTERN = r"([0-9a-f]{24})(?:\.npy|-index\.npz|-labels\.npy|\.partial)"


class ExampleReader(NamedTuple):
    """Reads images that are still encoded or not yet resized, by index."""

    key: str  # changes whenever the examples do
    count: int  # type: ignore[assignment]
    train_count: int  # the training images come first
    read: Callable[[int, int], tuple[DecodedImage, int]]  # (index, minimum side) -> (image, label)
    get_name: Callable[[int], str] = "example {}".format
    read_encoded: Callable[[int], bytes] | None = None  # the image file of an index; picklable with cloudpickle


class DecodeOptions(NamedTuple):
    """Specifies the size of decoded images and where they are cached."""

    size_policy: SizePolicy
    cache_directory: Path
    legacy: bool = False
    crop: str = "center"  # a value of `--crop`
    rules: DataRules = CURRENT_RULES


class DecodedImages(NamedTuple):
    """Holds an open cache entry."""

    store: ImageFile | EncodedImageStore
    labels: np.ndarray  # (N,)
    digests: np.ndarray  # (N,)
    pixel_range: PixelRange


def decode_examples(reader: ExampleReader, options: DecodeOptions, channels: int | None = None) -> DecodedImages:
    """Returns all examples at one size, from the cache if possible.

    Args:
        reader: The examples.
        options: The size policy and the cache directory.
        channels: 3 keeps three channels. Otherwise the result has one channel if all images are grayscale.
    """
    key = f"{reader.key} {reader.train_count} {options.size_policy} {options.legacy}"
    key += "" if options.crop == "center" else f" {options.crop}"
    key += "" if options.rules == FORMAT_2_RULES else f" {options.rules.color_space} signatures"
    entry_name, directory = hashlib.sha256(os.fsencode(key)).hexdigest()[:24], options.cache_directory
    images_path, index_path, partial_path = (
        directory / f"{entry_name}{suffix}" for suffix in (".npy", "-index.npz", ".partial")
    )
    keeps_encoded = options.crop == "random_resized"
    if keeps_encoded and reader.read_encoded is None:
        raise make_not_encoded_error()

    def open_entry() -> DecodedImages:
        arrays = files.read_arrays(files.resolve_path(index_path))
        labels, digests, signatures = arrays["labels"], arrays["digests"], arrays.get("signatures")
        store = (
            _create_encoded_store(reader, arrays["size"].tolist(), options, signatures)
            if keeps_encoded
            else ImageFile(images_path, digests, signatures)
        )
        with contextlib.suppress(PermissionError):
            os.utime(index_path)  # for the eviction order
        return DecodedImages(store, labels, digests, PixelRange(*arrays["pixel_range"].tolist()))

    with contextlib.suppress(OSError, DamagedFileError, KeyError):  # the entry is missing or damaged
        return open_entry()
    directory.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(directory / f"{entry_name}.lock"), suppress_warnings():
        with contextlib.suppress(OSError, DamagedFileError, KeyError):  # another process may have written it meanwhile
            return open_entry()
        evict_entries(directory, _ENTRY_PATTERN, get_max_cache_bytes(), keep=entry_name)
        if keeps_encoded:
            files.write_arrays(files.resolve_path(index_path), _index_images(reader, options))
            return open_entry()
        try:
            arrays = _write_images(partial_path, reader, options, channels)
            with contextlib.closing(ImageFile(partial_path)) as store:
                arrays["digests"] = compute_digests(store)
            files.write_arrays(files.resolve_path(index_path), arrays)
            partial_path.replace(images_path)
        finally:
            partial_path.unlink(missing_ok=True)
        return open_entry()


def make_not_encoded_error() -> InputError:
    """Returns the error for `--crop=random_resized` with a dataset that has no encoded images."""
    return InputError("--crop=random_resized requires a --dataset of image files, such as a directory or tfds:NAME")


def _create_encoded_store(
    reader: ExampleReader, size: list[int], options: DecodeOptions, signatures: np.ndarray | None
) -> EncodedImageStore:
    assert reader.read_encoded is not None
    height, width = size
    return EncodedImageStore(
        (reader.count, height, width, 3),
        lambda row: reader.read(row, max(height, width))[0],
        reader.read_encoded,
        reader.get_name,
        options.rules.color_space,
        signatures,
    )


def _index_images(reader: ExampleReader, options: DecodeOptions) -> dict[str, Any]:
    """Decodes every image at a reduced size, so that unreadable files and duplicates are found before training."""

    def summarize_image(_: int, image: DecodedImage) -> tuple[int, np.ndarray]:
        if isinstance(image, HighBitDepthImage):
            raise ValueError("--crop=random_resized reads at most 8 bits per channel")
        opaque = convert_to_opaque(image).convert("RGB")
        return xxhash.xxh3_64_intdigest(opaque.tobytes(), seed=image.width), make_thumbnail(opaque)

    failures: dict[int, str] = {}
    labels, digests, collector = [], [], SignatureCollector()
    indexed = _read_examples(reader, range(reader.count), _DIGEST_MIN_SIDE, summarize_image, failures)
    for (digest, thumbnail), label in tqdm(
        indexed, "Indexing", reader.count, leave=False, disable=None, unit=" images"
    ):
        labels.append(label)
        digests.append(digest)
        collector.add_thumbnail(thumbnail)
    _check_no_failures(reader, failures)
    return {
        "labels": np.array(labels, np.int32),
        "digests": np.array(digests, np.uint64),
        "signatures": collector.get_signatures(),
        "pixel_range": BYTE_RANGE,
        "size": _select_size(reader, options),
    }


def _select_size(reader: ExampleReader, options: DecodeOptions) -> tuple[int, int]:
    sample_indices = range(0, reader.count, 1 + reader.count // _SIZE_SAMPLE_COUNT)
    sizes = _read_examples(reader, sample_indices, MAX_DEFAULT_SIDE, lambda _, image: image.size[::-1], failures={})
    return options.size_policy.select_size([size for size, _ in sizes] or [(1, 1)])


def _check_no_failures(reader: ExampleReader, failures: dict[int, str]) -> None:
    if failures:
        descriptions = [f"{reader.get_name(index)} ({reason})" for index, reason in sorted(failures.items())]
        raise InputError(
            f"cannot read {len(failures):,} of the images; repair or remove: {summarize_items(descriptions)}"
        )


def _write_images(path: Path, reader: ExampleReader, options: DecodeOptions, channels: int | None) -> dict[str, Any]:
    """Returns the labels, signatures and pixel range. High-bit-depth images may need a second pass with that range."""
    size = _select_size(reader, options)
    extrema: dict[int, tuple[float, float]] = {}  # of each high-bit-depth image

    def write_with_range(pixel_range: PixelRange) -> dict[str, Any]:
        def convert_image(index: int, image: DecodedImage) -> tuple[np.ndarray, np.ndarray]:
            if isinstance(image, HighBitDepthImage):
                extrema[index] = find_extrema(image.values)
            opaque = convert_to_opaque(image, pixel_range).convert("RGB")
            return resize_and_crop(opaque, *size, crop=options.crop), make_thumbnail(opaque)

        return _write_pixels(path, reader, size, channels, convert_image)

    arrays = write_with_range(FULL_16_BIT_RANGE)
    if options.legacy:
        return arrays | {"pixel_range": FULL_16_BIT_RANGE}
    train_values = [value for index, pair in extrema.items() if index < reader.train_count for value in pair]
    pixel_range = fit_pixel_range(min(train_values), max(train_values)) if train_values else BYTE_RANGE
    if extrema and pixel_range != FULL_16_BIT_RANGE:
        arrays = write_with_range(pixel_range)
    return arrays | {"pixel_range": pixel_range}


def _write_pixels(
    path: Path,
    reader: ExampleReader,
    size: tuple[int, int],
    channels: int | None,
    convert: Callable[[int, DecodedImage], tuple[np.ndarray, np.ndarray]],
) -> dict[str, Any]:
    """`convert` returns the stored pixels and the thumbnail."""
    failures: dict[int, str] = {}
    labels, is_grayscale, collector = [], channels != 3, SignatureCollector()
    with path.open("w+b") as file:
        write_header(file, (reader.count, *size, 3))
        data_offset = file.tell()
        decoded = _read_examples(reader, range(reader.count), max(size), convert, failures)
        progress = tqdm(decoded, "Decoding", reader.count, leave=False, disable=None, unit=" images")
        for (pixels, thumbnail), label in progress:
            file.write(pixels.tobytes())
            collector.add_thumbnail(thumbnail)
            labels.append(label)
            is_grayscale = is_grayscale and bool((pixels == pixels[..., :1]).all())
        _check_no_failures(reader, failures)
        if is_grayscale:
            compact_to_one_channel(file, data_offset, reader.count, size)
        file.flush()
        os.fsync(file.fileno())
    return {"labels": np.array(labels, np.int32), "signatures": collector.get_signatures()}


def _read_examples(
    reader: ExampleReader,
    indices: range,
    min_side: int,
    convert: Callable[[int, DecodedImage], Any],
    failures: dict[int, str],
) -> Iterator[tuple[Any, int]]:
    areas: list[int] = []  # of the images in the last chunk

    def read(index: int) -> tuple[Any, int] | None:
        try:
            image, label = reader.read(index, min_side)
            areas.append(max(math.prod(image.size), min_side**2))
            return convert(index, image), label
        except InputError:  # the whole source is invalid
            raise
        except Exception as error:  # Pillow's decoders raise many exception types
            failures[index] = format_decode_error(error)
            return None

    with ThreadPoolExecutor(os.process_cpu_count()) as executor:
        for chunk_start in range(0, len(indices), _CHUNK_IMAGE_COUNT):
            is_serial = bool(areas) and sum(areas) < _MAX_SERIAL_AREA * len(areas)
            areas.clear()
            chunk = indices[chunk_start : chunk_start + _CHUNK_IMAGE_COUNT]
            yield from filter(None, map(read, chunk) if is_serial else executor.map(read, chunk))
