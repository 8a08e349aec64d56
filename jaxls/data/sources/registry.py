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
from jaxls.data.column_flags import GROUP_NOTE, NO_COLUMN_FLAGS, ColumnFlags
from jaxls.data.dataset import Dataset, InputKind, Split, compute_digests
from jaxls.data.encoded_images import EncodedImageStore
from jaxls.data.images import SizePolicy, to_pil_image
from jaxls.data.rules import CURRENT_RULES, DataRules
from jaxls.data.sources import archives, arrays, cifar, digits, directories, tfds
from jaxls.data.sources.array_keys import find_split_keys
from jaxls.data.sources.source import DataSource, LoadOptions
from jaxls.data.tensors import is_table
from jaxls.errors import InputError, make_unknown_name_error

TABLE_KEY = "<table>"  # under which the arrays of a run hold one table with its labels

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
    if isinstance(name, str) and not _find_source(name).reads_tables:
        _refuse_table_flags(options, name)
    dataset = _find_source(name).load(name, options) if isinstance(name, str) else _load_objects(name, options)
    if dataset.table_encoding is None:
        column_flags.refuse_feature_flags("the dataset holds images")
    if column_flags.group_column not in (None, "none") and not any(
        note.startswith(GROUP_NOTE) for note in dataset.notes
    ):
        raise InputError("--group_column requires a table that labels the examples")
    if crop == "random_resized" and not isinstance(dataset.train.store, EncodedImageStore):
        raise make_not_encoded_error()
    dataset = dataset.replace(legacy=legacy, rules=rules)
    spec = dataset.train.input_spec
    if spec.kind != "image" or decoding.size_policy.select_size([spec.shape[:2]]) == spec.shape[:2]:
        return dataset
    return dataset.replace(**{key: _resize_split(split, decoding) for key, split in dataset.splits.items()})


def holds_tables(objects: Mapping[str, Any]) -> bool:
    """Returns whether `objects` are one table under `TABLE_KEY`, or arrays whose training inputs are a table."""
    return TABLE_KEY in objects or is_table(objects[find_split_keys(objects, "the dataset")["train"][0]])


def _load_objects(objects: Mapping[str, Any], options: LoadOptions) -> Dataset:
    flags, rules = options.column_flags, options.decoding.rules
    if rules.table_version == 1 or not holds_tables(objects):  # version 1 reads a table as an array, by position
        _refuse_table_flags(options, "an array")
        return arrays.load_arrays(objects, rules=rules, uses_groups=flags.group_column != "none")
    from jaxls.data.tabular import frames  # pyarrow is slow to import

    if options.file_column or (options.label_column and TABLE_KEY not in objects):
        name = "file_column requires a table in a file" if options.file_column else "label_column cannot be used with y"
        raise InputError(f"--{name}")
    if TABLE_KEY in objects:
        return frames.load_frame(objects[TABLE_KEY], options.label_column, flags, rules)
    return frames.load_split_frames(objects, flags, rules)


def _refuse_table_flags(options: LoadOptions, dataset_name: str) -> None:
    values = {"label_column": options.label_column, "file_column": options.file_column}
    for name, value in (values | options.column_flags._asdict()).items():
        if value and (name, value) != ("group_column", "none"):
            raise InputError(f"--{name} requires a table, which {dataset_name} is not")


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
