"""Encodes a table's columns as float32 vectors: numbers, then indicators of missing numbers, then one-hot categories.

An encoding is JSON, `{"columns": [...]}`. Each column has a "name" and a "kind". A "number" has "size", which is 1
unless each cell is a list, and "has_indicator". A "category" has "categories", where "" stands for a missing value.
"""

import dataclasses
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from jaxls.data.dataset import Dataset
from jaxls.data.tabular.numbers import MISSING_CELLS, find_decimal_mark, is_text, parse_numbers
from jaxls.data.tabular.table import Table, convert_to_text, normalize_cells
from jaxls.errors import InputError, abbreviate_names

MAX_CATEGORY_COUNT = 200
_MISSING_ARRAY = pa.array(sorted(MISSING_CELLS))
_BOOLEAN_CELLS = pa.array(["True", "TRUE", "False", "FALSE"])
_CHUNK_ROW_COUNT = 4096

type TableEncoding = dict[str, Any]


class Categories(NamedTuple):
    """Holds a column of strings."""

    values: list[str]  # distinct
    value_ids: np.ndarray  # (N,) indices into `values`


class ParsedColumns(NamedTuple):
    """Holds the N rows of the feature columns. Nothing in it is fitted."""

    sizes: dict[str, int]  # of each numeric column
    numbers: np.ndarray  # (N, sum of `sizes`) float32, with NaN for missing values
    categories: dict[str, Categories]

    @classmethod
    def from_columns(cls, columns: Mapping[str, np.ndarray | Categories], row_count: int) -> ParsedColumns:
        """Takes the results of `parse_column`, by name."""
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

    def __init__(self, columns: ParsedColumns, encoding: TableEncoding) -> None:
        self.columns = columns
        entries = {entry["name"]: entry for entry in encoding["columns"]}
        starts = np.cumsum([0, *columns.sizes.values()])[:-1]
        self._indicator_sources = starts[np.array([entries[name]["has_indicator"] for name in columns.sizes], bool)]
        feature_count = columns.numbers.shape[1] + len(self._indicator_sources)
        self._feature_indices = {}  # for each value of each column; -1 for an unknown one
        for name, column in columns.categories.items():
            indices = {value: index for index, value in enumerate(entries[name]["categories"], feature_count)}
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


def parse_column(table: Table, name: str, decimal_mark: str | None, kind: str | None = None) -> np.ndarray | Categories:
    """Returns a column as (N, size) float32 numbers or as categories. `kind` is inferred unless it is given."""
    column, description = table.columns[name], f"column {name!r} of {table.name}"
    numbers = None
    if kind != "category" and hasattr(column, "values") and pa.types.is_nested(column.type):
        numbers = _parse_lists(column, description)
    elif kind != "category" and (pa.types.is_integer(column.type) or pa.types.is_floating(column.type)):
        numbers = column.to_numpy(False)
    elif kind == "number" or (kind is None and name not in table.class_names and _may_hold_numbers(column)):
        numbers = parse_numbers(convert_to_text(column, description), description, decimal_mark, required=bool(kind))
    if numbers is None:
        cells = convert_to_text(column, description).dictionary_encode()
        values = normalize_cells(cells.dictionary)
        values = pc.if_else(pc.is_in(values, _BOOLEAN_CELLS), pc.utf8_lower(values), values)
        encoded = pc.if_else(pc.is_in(values, _MISSING_ARRAY), "", values).dictionary_encode()
        return Categories(encoded.dictionary.to_pylist(), encoded.indices.take(cells.indices).to_numpy())
    with np.errstate(over="ignore"):
        floats = numbers.astype(np.float32).reshape(len(column), -1)
    if np.isinf(floats).any():
        value = numbers.ravel()[np.isinf(floats).argmax()]
        raise InputError(f"{description} has {value:g}, which is not a finite float32; correct or empty such cells")
    return floats


def fit_encoding(columns: ParsedColumns, rows: np.ndarray) -> TableEncoding:
    """Returns the encoding whose missing-value indicators and categories are those of the training `rows`."""
    has_missing = np.isnan(columns.numbers)[rows].any(0)
    starts = np.cumsum([0, *columns.sizes.values()])[:-1]
    entries: list[dict[str, Any]] = [
        {"name": name, "kind": "number", "size": size, "has_indicator": bool(has_missing[start])}
        for (name, size), start in zip(columns.sizes.items(), starts, strict=True)
    ]
    for name, column in columns.categories.items():
        counts = np.bincount(column.value_ids[rows])
        ranked_ids = sorted(np.flatnonzero(counts), key=lambda index: (-counts[index], column.values[index]))
        categories = sorted(column.values[index] for index in ranked_ids[:MAX_CATEGORY_COUNT])
        entries.append({"name": name, "kind": "category", "categories": categories})
    return {"columns": entries}


def refit_encoding(dataset: Dataset) -> Dataset:
    """Returns a table's `dataset` with the encoding of all splits fitted on its current training split."""
    store = dataset.train.store
    assert isinstance(store, EncodedTable)
    encoding = fit_encoding(store.columns, dataset.train.rows)
    store = EncodedTable(store.columns, encoding)
    splits = {name: dataclasses.replace(split, store=store) for name, split in dataset.splits.items()}
    if dataset.test is dataset.train:
        splits["test"] = splits["train"]
    return dataset.replace(**splits, table_encoding=encoding)


def encode_table(table: Table, encoding: TableEncoding) -> EncodedTable:
    """Returns the vectors of new rows. Other columns are ignored, and unknown categories give a warning."""
    if not table.row_count:
        raise InputError(f"{table.name} has no rows")
    columns, unknown_values, decimal_mark = {}, [], find_decimal_mark(table.columns.values())
    for entry in encoding["columns"]:
        name = table.require_column(entry["name"], "the run was trained on it")
        column = parse_column(table, name, decimal_mark, entry["kind"])
        if isinstance(column, Categories):
            known_values = {value.casefold(): value for value in entry["categories"]}
            values = [
                value if value in entry["categories"] else known_values.get(value.casefold(), value)
                for value in column.values
            ]
            column = column._replace(values=values)
            if len(entry["categories"]) < MAX_CATEGORY_COUNT:
                unknown_values += [
                    f"{name}={value!r}" for value in values if value and value.casefold() not in known_values
                ]
        elif column.shape[1] != entry["size"]:
            raise InputError(
                f"column {name!r} of {table.name} has {column.shape[1]} numbers a row, not {entry['size']}"
            )
        columns[entry["name"]] = column
    if unknown_values:
        message = (
            f"{table.name} has categories that the run was not trained on: {abbreviate_names(unknown_values, 200)}"
        )
        warnings.warn(message, stacklevel=2)
    return EncodedTable(ParsedColumns.from_columns(columns, table.row_count), encoding)


def _may_hold_numbers(column: pa.Array) -> bool:
    return is_text(column) or pa.types.is_decimal(column.type) or pa.types.is_null(column.type)


def _parse_lists(column: pa.Array, description: str) -> np.ndarray:
    lengths = pc.list_value_length(column).unique()
    if len(lengths) != 1 or not lengths[0].as_py():
        raise InputError(f"{description} must have a list of the same length in every row")
    return column.flatten().cast(pa.float64(), safe=False).to_numpy(False)
