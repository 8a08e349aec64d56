"""Reads arrays of images or vectors, such as x_train, y_train, x_test and y_test, from an .npz file or a mapping."""

import contextlib
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from jaxls.data.classes import (
    check_no_unlabeled_marker,
    convert_to_class_indices,
    convert_to_class_names,
    sort_class_names,
)
from jaxls.data.dataset import Dataset, InputKind, Split, compute_digests
from jaxls.data.duplicates import compute_vector_digests
from jaxls.data.pixel_range import (
    BYTE_RANGE,
    FULL_16_BIT_RANGE,
    MAX_UNIT_VALUE,
    PixelRange,
    find_extrema,
    fit_pixel_range,
    select_pixel_range,
)
from jaxls.data.rules import CURRENT_RULES, DataRules
from jaxls.data.sources.array_keys import find_group_keys, find_split_keys
from jaxls.data.sources.source import DataSource
from jaxls.data.tensors import convert_to_array
from jaxls.errors import InputError

_CHUNK_IMAGE_COUNT = 1024


def load_npz(
    path: Path, *, legacy: bool = False, rules: DataRules = CURRENT_RULES, uses_groups: bool = True
) -> Dataset:
    """Returns the dataset in the .npz file at `path`. The other arguments are those of `load_arrays`."""
    with open_npz(path) as file:
        return load_arrays(file, str(path), legacy=legacy, rules=rules, uses_groups=uses_groups)


def load_arrays(
    arrays: Mapping[str, Any],
    source_name: str = "the dataset",
    *,
    legacy: bool = False,
    rules: DataRules = CURRENT_RULES,
    uses_groups: bool = True,
) -> Dataset:
    """Returns the dataset of images or vectors in `arrays`, which has the keys of an .npz file.

    Args:
        arrays: Values that `np.asarray` converts. They are not modified.
        source_name: The name of `arrays` in error messages.
        legacy: Selects the rules of format 1.
        rules: The rules that a stored run began with.
        uses_groups: Whether groups_train and its like keep examples in one split.
    """
    split_keys = find_split_keys(arrays, source_name, legacy=legacy)
    inputs, names, pixel_range = {}, {}, None
    for split, (x_key, y_key) in split_keys.items():
        values = convert_to_array(arrays[x_key], x_key)
        if values.ndim == 2:
            inputs[split] = convert_to_vectors(values, x_key)
        else:
            values = _read_pixel_values(values, x_key)
            if split == "train" and not legacy:
                pixel_range = fit_pixel_range(*find_extrema(values))
            inputs[split] = _quantize_images(values, x_key, pixel_range)
        names[split] = convert_to_class_names(convert_to_array(arrays[y_key], y_key), y_key)
        noun = "example" if values.ndim == 2 else "image"
        if len(inputs[split]) != len(names[split]):
            raise InputError(f"{x_key} has {len(inputs[split])} {noun}s and {y_key} has {len(names[split])} labels")
        shape, train_shape = inputs[split].shape[1:], inputs["train"].shape[1:]
        if shape != train_shape:
            raise InputError(f"{x_key} has {noun} shape {shape}, but {split_keys['train'][0]} has {train_shape}")
    class_names = sort_class_names(np.unique(names["train"]).tolist())
    check_no_unlabeled_marker(class_names, split_keys["train"][1])
    is_vector = inputs["train"].ndim == 2
    digests = compute_vector_digests(*inputs.values()) if is_vector else map(compute_digests, inputs.values())
    sizes = {split: len(values) for split, values in inputs.items()}
    groups = _read_groups(arrays, sizes) if uses_groups and rules.grouping == "related" else {}
    splits = {
        split: Split.from_arrays(
            inputs[split], convert_to_class_indices(names[split], class_names, y_key), digest, groups=groups.get(split)
        )
        for (split, (_, y_key)), digest in zip(split_keys.items(), digests, strict=True)
    }
    return Dataset.from_splits(
        splits, class_names, pixel_range=pixel_range or FULL_16_BIT_RANGE, legacy=legacy, rules=rules
    )


def convert_to_vectors(values: Any, array_name: str) -> np.ndarray:
    """Returns (N, D) finite numbers as float32. `array_name` names `values` in error messages."""
    array = convert_to_array(values, array_name)
    if array.ndim != 2 or not array.size or not np.can_cast(array.dtype, np.float64, "same_kind"):
        raise InputError(f"{array_name} must be (N, D) numbers, not {array.dtype} {array.shape}")
    with np.errstate(over="ignore"):
        vectors = np.ascontiguousarray(array, np.float32)
    if not np.isfinite([vectors.min(), vectors.max()]).all():
        row, column = np.argwhere(~np.isfinite(vectors))[0]
        raise InputError(f"{array_name}[{row}, {column}] is {array[row, column]}, which is not a finite float32")
    return vectors


def _read_groups(arrays: Mapping[str, Any], sizes: Mapping[str, int]) -> dict[str, np.ndarray]:
    """Returns (N,) ids for each split of N examples that has groups. Equal values in two splits get the same id."""
    names = {}
    for split, key in find_group_keys(arrays).items():
        values = convert_to_array(arrays[key], key)
        if values.size != sizes.get(split) or values.dtype.kind not in "biufSUM" or (values != values).any():
            raise InputError(
                f"{key} must have a number or a string for each of the {sizes.get(split, 0)} examples of its split, "
                f"and no NaN; it has {values.dtype} {values.shape}"
            )
        is_integer = values.dtype.kind == "f" and (values == values.round()).all()
        names[split] = (values.astype(np.int64) if is_integer else values).ravel().astype(str)
    distinct_names = np.unique(np.concatenate([[""], *names.values()]))
    return {split: np.searchsorted(distinct_names, split_names) for split, split_names in names.items()}


def convert_to_images(array: np.ndarray, array_name: str, train_range: PixelRange | None) -> np.ndarray:
    """Returns `array` as (N, H, W, C) uint8 images.

    Args:
        array: (N, H, W), (N, H, W, C) or (N, C, H, W) pixels, in any common range.
        array_name: The name of `array` in error messages.
        train_range: The range of the training images, or `None` for a legacy run, which scales each array separately.
    """
    return _quantize_images(_read_pixel_values(array, array_name), array_name, train_range)


def _read_pixel_values(array: np.ndarray, array_name: str) -> np.ndarray:
    """Checks the shape and the range, and returns (N, H, W, C)."""
    if array.dtype.kind not in "biuf" or array.ndim not in (3, 4) or not array.size:
        raise InputError(
            f"{array_name} must be (N, H, W), (N, H, W, C) or (N, C, H, W), not {array.dtype} {array.shape}"
        )
    array = array[..., None] if array.ndim == 3 else _move_channels_last(array, array_name)
    min_value, max_value = float(array.min()), float(array.max())
    # Floats slightly above 1 would become black if their range were taken to be [0, 255].
    if (
        not 0 <= min_value <= max_value <= (255 if array.dtype.kind == "f" else 65_535)
        or MAX_UNIT_VALUE < max_value < 2
    ):
        raise InputError(
            f"{array_name} has range [{min_value:g}, {max_value:g}]; use unnormalized pixels in [0, 1] or [0, 255]"
        )
    if array.shape[-1] == 4 and array[..., 3].min() < max_value:
        raise InputError(f"{array_name} has a fourth channel, which may be transparency or data; use 1 or 3 channels")
    return array[..., :3]


def _quantize_images(values: np.ndarray, array_name: str, train_range: PixelRange | None) -> np.ndarray:
    if train_range is None:
        pixel_range = fit_pixel_range(0, values.max()) if values.max() <= 255 else FULL_16_BIT_RANGE
    else:
        try:
            pixel_range = select_pixel_range(values, train_range)
        except ValueError as error:
            raise InputError(f"{array_name}: {error}") from error
    if values.dtype != np.uint8 or pixel_range != BYTE_RANGE:
        chunks = np.split(values, range(_CHUNK_IMAGE_COUNT, len(values), _CHUNK_IMAGE_COUNT))
        values = np.concatenate(list(map(pixel_range.quantize, chunks)))
    return np.ascontiguousarray(values)


def _move_channels_last(array: np.ndarray, array_name: str) -> np.ndarray:
    is_channels_first, is_channels_last = (size in (1, 3, 4) for size in (array.shape[1], array.shape[3]))
    if is_channels_first == is_channels_last:
        raise InputError(f"{array_name} has shape {array.shape}; the axis of its 1 or 3 channels is ambiguous")
    return np.moveaxis(array, 1, 3) if is_channels_first else array


@contextlib.contextmanager
def open_npz(path: Path) -> Iterator[Mapping[str, np.ndarray]]:
    """Opens an .npz file whose arrays are read on access, and converts its errors to `InputError`."""
    try:
        with zipfile.ZipFile(path) as archive:
            unpacked_bytes = sum(member.file_size for member in archive.infolist())
            if not all(name.endswith(".npy") for name in archive.namelist()):
                raise zipfile.BadZipFile("it has members that are not arrays")
        if unpacked_bytes > psutil.virtual_memory().total / 2:
            raise InputError(
                f"{path} unpacks to {unpacked_bytes / 1e9:.0f} GB, over half of the memory; use an image directory"
            )
        with np.load(path) as file:
            yield file
    except InputError:
        raise
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, MemoryError) as error:
        if "allow_pickle" in str(error):
            raise InputError(
                f"{path} contains Python objects, which are unsafe to load; save labels with .astype(str)"
            ) from error
        if path.suffix.lower() != ".npz":
            raise InputError(
                f"{path} is not in a readable format; save a table as .csv or .parquet, arrays as .npz, "
                "and an archive as .zip or .tar"
            ) from error
        raise InputError(f"{path} is not a valid .npz file ({error})") from error


def _find_input_kind(name: str, file_column: str | None) -> InputKind:
    with open_npz(Path(name).expanduser()) as file:
        x_key = find_split_keys(file, name)["train"][0]
        with file.zip.open(f"{x_key}.npy") as member:  # type: ignore[attr-defined]
            is_version_1 = np.lib.format.read_magic(member) == (1, 0)
            read_header = np.lib.format.read_array_header_1_0 if is_version_1 else np.lib.format.read_array_header_2_0
            return "vector" if len(read_header(member)[0]) == 2 else "image"


SOURCE = DataSource(
    lambda name: Path(name).expanduser().is_file(),
    lambda name, options: load_npz(
        Path(name).expanduser(),
        legacy=options.decoding.legacy,
        rules=options.decoding.rules,
        uses_groups=options.column_flags.group_column != "none",
    ),
    is_path=True,
    find_input_kind=_find_input_kind,
)
