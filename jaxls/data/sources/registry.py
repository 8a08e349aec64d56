"""Maps each value of `--dataset` to its data source."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import platformdirs
import xxhash

from jaxls import files
from jaxls.data.cache import DecodeOptions, ExampleReader, decode_examples, make_not_encoded_error
from jaxls.data.column_flags import NO_COLUMN_FLAGS, ColumnFlags
from jaxls.data.dataset import Dataset, InputKind, Split, compute_digests
from jaxls.data.encoded_images import EncodedImageStore
from jaxls.data.images import SizePolicy, to_pil_image
from jaxls.data.rules import CURRENT_RULES, DataRules
from jaxls.data.sources import archives, arrays, cifar, digits, directories, tfds
from jaxls.data.sources.source import DataSource, LoadOptions
from jaxls.errors import InputError, make_unknown_name_error

# The first that matches is used.
DATA_SOURCES: dict[str, DataSource] = {
    "digits": digits.SOURCE,
    "cifar": cifar.SOURCE,
    "tfds": tfds.SOURCE,
    "directory": directories.SOURCE,
    "table": directories.TABLE_SOURCE,
    "archive": archives.SOURCE,
    "npz": arrays.SOURCE,
}


def list_dataset_names() -> list[str]:
    """Returns the names of the built-in datasets, whose content is fixed."""
    return [name for source in DATA_SOURCES.values() for name in source.names]


def is_path(name: str) -> bool:
    """Returns whether `name` denotes a local path, which need not exist."""
    return all(source.is_path for source in DATA_SOURCES.values() if source.matches(name))


def find_input_kind(name: str, file_column: str | None = None) -> InputKind:
    """Returns the kind of input in the dataset `name`, without loading it. An unreadable dataset gives "image"."""
    try:
        return _find_source(name).find_input_kind(name, file_column)
    except InputError, OSError:
        return "image"


def load_dataset(
    name: str | Mapping[str, Any],
    data_dir: str | None = None,
    side: int | None = None,
    *,
    legacy: bool = False,
    label_column: str | None = None,
    file_column: str | None = None,
    crop: str = "center",
    column_flags: ColumnFlags = NO_COLUMN_FLAGS,
    rules: DataRules = CURRENT_RULES,
) -> Dataset:
    """Returns the dataset `name`, with all images at one size.

    Args:
        name: A value of `--dataset`, or arrays with the keys of an .npz file.
        data_dir: A value of `--data_dir`.
        side: Images are `side` × `side`, or by default of the data's own size.
        legacy: Selects the rules of format 1, which ../legacy.py describes.
        label_column: A value of `--label_column`.
        file_column: A value of `--file_column`.
        crop: A value of `--crop`.
        column_flags: The other flags about a table's columns.
        rules: The rules that a stored run began with.
    """
    configured_directory = data_dir or os.environ.get("JAXLS_DATA_DIR")
    default_directory = platformdirs.user_cache_dir("jaxls")
    directory = files.resolve_path(configured_directory or default_directory)
    cache_directory = Path(directory if _is_writable(directory) else default_directory, "decoded")
    decoding = DecodeOptions(SizePolicy(side), cache_directory, legacy, crop, rules)
    options = LoadOptions(directory, not configured_directory, decoding, label_column, file_column, column_flags)
    if isinstance(name, str) and (label_column or file_column) and not _find_source(name).reads_tables:
        raise InputError(f"--{'label' if label_column else 'file'}_column requires a table, which {name} is not")
    dataset = _find_source(name).load(name, options) if isinstance(name, str) else arrays.load_arrays(name, rules=rules)
    if crop == "random_resized" and not isinstance(dataset.train.store, EncodedImageStore):
        raise make_not_encoded_error()
    dataset = dataset.replace(legacy=legacy, rules=rules)
    spec = dataset.train.input_spec
    if spec.kind != "image" or decoding.size_policy.select_size([spec.shape[:2]]) == spec.shape[:2]:
        return dataset
    return dataset.replace(**{key: _resize_split(split, decoding) for key, split in dataset.splits.items()})


def _find_source(name: str) -> DataSource:
    source = next((source for source in DATA_SOURCES.values() if source.matches(name)), None)
    if source is None and name.isidentifier():
        raise make_unknown_name_error("dataset or directory", name, list_dataset_names())
    if source is None:
        raise InputError(f"--dataset={name} is not a local file or directory")
    return source


def _is_writable(directory: os.PathLike[str]) -> bool:
    if files.is_remote(directory):
        return False
    return not os.path.exists(directory) or (os.path.isdir(directory) and os.access(directory, os.W_OK))


def _resize_split(split: Split, options: DecodeOptions) -> Split:
    images = split.store
    digests = compute_digests(images) if split.store_digests is None else split.store_digests
    key = f"{xxhash.xxh3_128_hexdigest(digests)} {images.shape}"
    reader = ExampleReader(key, len(digests), 0, lambda index, _: (to_pil_image(images[index]), 0))
    return dataclasses.replace(split, store=decode_examples(reader, options, images.shape[-1]).store)
