"""Encodes a table's columns as float32 vectors: numbers, indicators of missing numbers, and one-hot categories."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import xxhash

from jaxls.data.dataset import Dataset
from jaxls.data.tabular.cells import Categories, ColumnValues
from jaxls.data.tabular.schema import TableSchema

MAX_CATEGORY_COUNT = 200
_CHUNK_ROW_COUNT = 4096


class ParsedColumns(NamedTuple):
    """Holds the N rows of the feature columns. Nothing in it is fitted."""

    sizes: dict[str, int]  # of each numeric column
    numbers: np.ndarray  # (N, sum of `sizes`) float32, with NaN for missing values
    categories: dict[str, Categories]

    @classmethod
    def from_columns(cls, columns: Mapping[str, ColumnValues], row_count: int) -> ParsedColumns:
        """Takes each column's values, by name."""
        arrays = {name: column for name, column in columns.items() if isinstance(column, np.ndarray)}
        sizes = {name: array.shape[1] for name, array in arrays.items()}
        numbers = np.empty((row_count, sum(sizes.values())), np.float32)
        for start in range(0, row_count if arrays else 0, _CHUNK_ROW_COUNT):  # transposes blocks that fit in the cache
            rows = slice(start, start + _CHUNK_ROW_COUNT)
            numbers[rows] = np.concatenate([array[rows].T for array in arrays.values()]).T
        return cls(sizes, numbers, {name: column for name, column in columns.items() if isinstance(column, Categories)})

    def hash_cells(self) -> np.ndarray:
        """Returns (N, columns) uint32 values that are equal for equal cells."""
        hashes = [
            np.array([xxhash.xxh32_intdigest(value.encode()) for value in column.values], np.uint32)[column.value_ids]
            for column in self.categories.values()
        ]
        return np.column_stack([self.numbers.view(np.uint32), *hashes]) if hashes else self.numbers.view(np.uint32)


class EncodedTable:
    """A `Store` of (N, D) vectors that are encoded on access, since one-hot features are much larger than cells."""

    dtype = np.dtype(np.float32)

    def __init__(self, columns: ParsedColumns, schema: TableSchema) -> None:
        self.columns, self.schema = columns, schema
        entries = {entry.name: entry for entry in schema.columns}
        starts = np.cumsum([0, *columns.sizes.values()])[:-1]
        self._indicator_sources = starts[np.array([entries[name].has_indicator for name in columns.sizes], bool)]
        feature_count = columns.numbers.shape[1] + len(self._indicator_sources)
        self._feature_indices = {}  # for each value of each column; -1 for an unknown one
        for name, column in columns.categories.items():
            indices = {value: index for index, value in enumerate(entries[name].categories, feature_count)}
            self._feature_indices[name] = np.array([indices.get(value, -1) for value in column.values], int)
            feature_count += len(indices)
        self.shape = (len(columns.numbers), feature_count)

    def __getitem__(self, rows: Any) -> np.ndarray:
        flat_rows = np.ravel(rows)
        numbers = self.columns.numbers[flat_rows]
        indicators = np.isnan(numbers[:, self._indicator_sources])
        vectors = np.zeros((len(flat_rows), self.shape[1]), np.float32)
        vectors[:, : numbers.shape[1]] = numbers
        vectors[:, numbers.shape[1] :][:, : indicators.shape[1]] = indicators
        for name, column in self.columns.categories.items():
            indices = self._feature_indices[name][column.value_ids[flat_rows]]
            vectors[indices >= 0, indices[indices >= 0]] = 1
        return vectors.reshape(*np.shape(rows), self.shape[1])


def fit_schema(schema: TableSchema, columns: ParsedColumns, rows: np.ndarray) -> TableSchema:
    """Returns `schema` with the missing-value indicators and the categories of the training `rows`."""
    has_missing = np.isnan(columns.numbers)[rows].any(0)
    starts = dict(zip(columns.sizes, np.cumsum([0, *columns.sizes.values()]), strict=False))
    entries = []
    for entry in schema.columns:
        if entry.name in starts:
            entries.append(dataclasses.replace(entry, has_indicator=bool(has_missing[starts[entry.name]])))
            continue
        column = columns.categories[entry.name]
        counts = np.bincount(column.value_ids[rows])
        ranked_ids = sorted(np.flatnonzero(counts), key=lambda index: (-counts[index], column.values[index]))
        categories = sorted(column.values[index] for index in ranked_ids[:MAX_CATEGORY_COUNT])
        entries.append(dataclasses.replace(entry, categories=categories))
    return dataclasses.replace(schema, columns=entries)


def refit_encoding(dataset: Dataset) -> Dataset:
    """Returns a table's `dataset` with the encoding of all splits fitted on its current training split."""
    store = dataset.train.store
    assert isinstance(store, EncodedTable)
    schema = fit_schema(store.schema, store.columns, dataset.train.rows)
    store = EncodedTable(store.columns, schema)
    splits = {name: dataclasses.replace(split, store=store) for name, split in dataset.splits.items()}
    if dataset.test is dataset.train:
        splits["test"] = splits["train"]
    return dataset.replace(**splits, table_encoding=schema.to_json())
