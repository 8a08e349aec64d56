"""Reads the encoded images in a column of Parquet files, as the Hugging Face `datasets` library stores them."""

import bisect
import functools
import io
import itertools
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq
import xxhash

from jaxls.data.cache import DecodeOptions, ExampleReader, decode_examples
from jaxls.data.classes import convert_to_class_indices
from jaxls.data.dataset import Dataset, Split
from jaxls.data.images import DecodedImage, read_image
from jaxls.data.sources.labeled_files import hash_file_metadata
from jaxls.data.tabular.labeled_table import LabeledTable
from jaxls.data.tabular.table import check_size, wrap_read_errors
from jaxls.errors import InputError

_CACHED_GROUP_COUNT = 2  # threads read on both sides of a boundary


class ImageColumn(Sequence[io.BytesIO]):
    """The images of one Parquet file, which are read on access."""

    def __init__(self, path: Path, column: str, row_count: int) -> None:
        self._images, self._path, self._rows = ParquetImages([path], column), path, range(row_count)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[row] for row in self._rows[index]]
        file = self._images.read(0, self._rows[index])
        file.name = f"row {self._rows[index]} of {self._path}"
        return file


class ParquetImages:
    """Reads the bytes of images by row. It holds the most recent row groups in memory, and is thread-safe."""

    def __init__(self, paths: Sequence[Path], column: str) -> None:
        self._paths, self._column, self._lock = paths, column, threading.Lock()
        self._get_metadata = functools.cache(self._read_metadata)
        self._get_group = functools.lru_cache(_CACHED_GROUP_COUNT)(self._read_group)

    def read(self, path_id: int, row: int) -> io.BytesIO:
        """Returns the image file in `row` of `paths[path_id]`."""
        with self._lock:
            starts = self._get_metadata(path_id)[1]
            group = bisect.bisect(starts, row) - 1
            cell = self._get_group(path_id, group)[row - starts[group]].as_py()
        if isinstance(cell, dict) and not cell["bytes"] and cell.get("path"):  # the image was not embedded
            return io.BytesIO((self._paths[path_id].parent / cell["path"]).read_bytes())
        return io.BytesIO((cell["bytes"] if isinstance(cell, dict) else cell) or b"")

    def _read_metadata(self, path_id: int) -> tuple[pq.FileMetaData, list[int]]:
        with wrap_read_errors(path := self._paths[path_id]):
            metadata = pq.read_metadata(path)
        if self._column not in metadata.schema.to_arrow_schema().names:
            raise InputError(f"{path} has no column {self._column!r}")
        groups = list(map(metadata.row_group, range(metadata.num_row_groups)))
        check_size(path, max((group.total_byte_size for group in groups), default=0))
        return metadata, [0, *itertools.accumulate(group.num_rows for group in groups)]

    def _read_group(self, path_id: int, group: int) -> Any:
        path = self._paths[path_id]
        with wrap_read_errors(path), pq.ParquetFile(path, metadata=self._get_metadata(path_id)[0]) as file:
            return file.read_row_group(group, [self._column], use_threads=False).column(0)


def load_parquet_images(labeled: LabeledTable, column: str, options: DecodeOptions) -> Dataset:
    """Returns the dataset of the images in `column` of the files of `labeled`."""
    labels = convert_to_class_indices(labeled.label_names, labeled.class_names, "a held-out split")
    images = ParquetImages(labeled.paths, column)
    path_ids, rows = labeled.path_ids.tolist(), labeled.row_indices.tolist()

    def read_example(index: int, min_side: int) -> tuple[DecodedImage, int]:
        return read_image(
            images.read(path_ids[index], rows[index]), min_side, color_space=options.rules.color_space
        ), labels[index]

    selection = xxhash.xxh3_128_hexdigest(np.stack([labeled.path_ids, labeled.row_indices]))
    reader = ExampleReader(
        f"{hash_file_metadata(labeled.paths)} {column} {selection}",
        len(labels),
        labeled.split_sizes["train"],
        read_example,
        lambda index: f"row {rows[index]} of {labeled.paths[path_ids[index]]}",
    )
    decoded = decode_examples(reader, options)
    file_names = labeled.table.get_cells(column)
    all_examples = Split.from_arrays(
        decoded.store,
        labels,
        decoded.digests,
        file_names if all(file_names) else labeled.get_names(),
        groups=labeled.groups,
    )
    return Dataset.from_splits(
        all_examples.partition(labeled.split_sizes),
        labeled.class_names,
        pixel_range=decoded.pixel_range,
        notes=labeled.notes,
        rules=options.rules,
    )
