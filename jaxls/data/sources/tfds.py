"""Reads image classification datasets from TensorFlow Datasets. A prepared dataset does not require TensorFlow."""

import bisect
import importlib.util
import io
import itertools
import os
import threading
from typing import Any

import numpy as np

from jaxls import files
from jaxls.data.cache import DecodeOptions, ExampleReader, decode_examples
from jaxls.data.dataset import Dataset, Split
from jaxls.data.images import DecodedImage, read_image
from jaxls.data.sources.source import DataSource, LoadOptions
from jaxls.errors import InputError, abbreviate_names

_SPLITS = ("train", "validation", "test")
_VALIDATION_NAMES = ("validation", "val", "valid", "dev", "eval")


def load_tfds(name: str, data_dir: str | None, options: DecodeOptions) -> Dataset:
    """Returns a TFDS dataset.

    Args:
        name: Its name in TFDS, optionally with a config and a version.
        data_dir: TFDS's data directory, or `None` for its default.
        options: How to decode the images.
    """
    sources = _open_splits(name, data_dir)
    from tensorflow_datasets.proto import tf_example_pb2

    if "train" not in sources:
        raise InputError(f"tfds:{name} has no train split, only {', '.join(sources)}")
    info = sources["train"].dataset_info
    image_key, label_key = _find_feature_key(info, "Image", name), _find_feature_key(info, "ClassLabel", name)
    if info.features[image_key].np_dtype == np.float32:
        raise InputError(f"tfds:{name} contains floats, not 8-bit or 16-bit images")
    if not options.legacy and (alias := next((alias for alias in _VALIDATION_NAMES if alias in sources), None)):
        sources["validation"] = sources.pop(alias)
    unused_splits = [split for split in sources if split not in _SPLITS]
    sources = {split: sources[split] for split in _SPLITS if split in sources}
    split_sources, split_starts = list(sources.values()), [0, *itertools.accumulate(map(len, sources.values()))]
    lock = threading.Lock()

    def read_example(index: int, min_side: int) -> tuple[DecodedImage, int]:
        split_index = bisect.bisect(split_starts, index) - 1
        try:
            with lock:
                fields = tf_example_pb2.Example.FromString(
                    split_sources[split_index][index - split_starts[split_index]]
                ).features.feature
        except Exception as error:  # from ArrayRecord or protobuf
            raise InputError(f"{info.data_dir} is truncated or corrupt; remove it to prepare it again") from error
        file = io.BytesIO(fields[image_key].bytes_list.value[0])
        image = read_image(file, min_side, legacy=options.legacy, color_space=options.rules.color_space)
        return image, fields[label_key].int64_list.value[0]

    records = [source.data_source for source in split_sources]

    def read_encoded(index: int) -> bytes:
        from tensorflow_datasets.proto import tf_example_pb2  # worker processes receive this function by value

        split_index = bisect.bisect(split_starts, index) - 1
        example = tf_example_pb2.Example.FromString(records[split_index][index - split_starts[split_index]])
        return example.features.feature[image_key].bytes_list.value[0]

    key = (
        f"{info.data_dir} {info.as_json} {files.resolve_path(info.data_dir).joinpath('dataset_info.json').stat().mtime}"
    )
    decoded = decode_examples(
        ExampleReader(
            f"{key} {list(sources)}", split_starts[-1], split_starts[1], read_example, read_encoded=read_encoded
        ),
        options,
    )
    indices_in_split = np.concatenate([np.arange(len(source)) for source in split_sources])
    all_examples = Split.from_arrays(decoded.store, decoded.labels, decoded.digests, indices_in_split)
    splits = {}
    for split, rows in zip(sources, np.split(all_examples.rows, split_starts[1:-1]), strict=True):
        # Test labels that a competition withholds are -1.
        if len(labeled_rows := rows[all_examples.labels[rows] >= 0]):
            splits[split] = all_examples.select(labeled_rows)
    if "train" not in splits:
        raise InputError(f"tfds:{name} has no labels in its train split")
    ignored_splits = unused_splits + [f"{split} (unlabeled)" for split in sources if split not in splits]
    notes = (f"Ignored splits: {abbreviate_names(ignored_splits)}",) if ignored_splits else ()
    class_names = info.features[label_key].names
    return Dataset.from_splits(
        splits, class_names, pixel_range=decoded.pixel_range, notes=notes, legacy=options.legacy, rules=options.rules
    )


def _open_splits(name: str, data_dir: str | None) -> dict[str, Any]:
    """Returns each split's serialized records. TFDS's own decoder misreads palette and CMYK images."""
    try:
        import tensorflow_datasets as tfds

        options = {"file_format": "array_record"}  # by default TFDS prepares TFRecords, which it cannot read by row
        builder = tfds.builder(name, data_dir=data_dir, **options)
        if builder.is_prepared() or importlib.util.find_spec("tensorflow"):
            raw_bytes = tfds.decode.DeserializeMethod.RAW_BYTES
            return dict(tfds.data_source(name, data_dir=data_dir, builder_kwargs=options, deserialize_method=raw_bytes))
    except ImportError as error:
        extra = "tfds-prepare" if error.name == "tensorflow" else "tfds"
        raise InputError(
            f"tfds:{name} requires {error.name or error}; install jaxls with the extra [{extra}]"
        ) from error
    except Exception as error:  # TFDS raises many exception types, some of which list all its datasets
        reason, *detail_lines = str(error).strip().splitlines() or [repr(error)]
        if "tfrecord" in reason.lower():
            reason = "it was prepared as TFRecord files; choose another --data_dir, to prepare it as ArrayRecord"
        hints = [line for line in detail_lines if line.startswith("Did you mean")]
        raise InputError(" ".join([f"cannot load tfds:{name}: {reason}", *hints[:1]])) from error
    raise InputError(f"tfds:{name} is not in {builder.data_dir}; to prepare it, install the extra [tfds-prepare]")


def _find_feature_key(info: Any, feature_type: str, name: str) -> str:
    """Returns the key of the supervised feature of `feature_type`, or else of the only one."""
    import tensorflow_datasets as tfds

    matching_keys = [
        key for key, feature in info.features.items() if isinstance(feature, getattr(tfds.features, feature_type))
    ]
    selected_keys = [
        key for key in matching_keys if key in (info.supervised_keys or ("image", "label"))
    ] or matching_keys
    if len(selected_keys) != 1:
        raise InputError(
            f"tfds:{name} is not for image classification: it has {len(selected_keys)} {feature_type} features"
        )
    return selected_keys[0]


def _load_prefixed_name(name: str, options: LoadOptions) -> Dataset:
    data_dir = None if options.is_default_data_dir else os.fspath(options.data_dir)
    return load_tfds(name.removeprefix("tfds:"), data_dir, options.decoding)


SOURCE = DataSource(lambda name: name.startswith("tfds:"), _load_prefixed_name)
