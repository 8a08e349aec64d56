"""Infers the type of a column, and parses its cells as that type."""

import dataclasses
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxls.data.tabular.dates import DATE_SIZE, find_date_formats, parse_dates
from jaxls.data.tabular.numbers import MISSING_CELLS, find_placeholders, infer_numbers, is_text, parse_numbers
from jaxls.data.tabular.schema import ColumnSchema
from jaxls.data.tabular.table import Table, convert_to_text, normalize_cells
from jaxls.errors import InputError

_MISSING_ARRAY = pa.array(sorted(MISSING_CELLS))
_BOOLEAN_CELLS = pa.array(["True", "TRUE", "False", "FALSE"])
_LIST_PATTERN = r"^\[[-+\d\s.,eE]*\d[-+\d\s.,eE]*\]$"
_SAMPLE_ROW_COUNT = 100


class Categories(NamedTuple):
    """Holds a column of strings."""

    values: list[str]  # distinct
    value_ids: np.ndarray  # (N,) indices into `values`

    @property
    def is_missing(self) -> np.ndarray:
        """(N,) whether each cell is a missing value."""
        return np.array([not value for value in self.values])[self.value_ids]


type ColumnValues = np.ndarray | Categories  # numbers are (N, size) float32, with NaN for missing values


def is_encodable(column: pa.Array) -> bool:
    """Returns whether `column` holds scalars or vectors of numbers."""
    if not pa.types.is_nested(data_type := column.type):
        return True
    is_list = pa.types.is_list(data_type) or pa.types.is_large_list(data_type) or pa.types.is_fixed_size_list(data_type)
    if is_list and pa.types.is_integer(data_type.value_type):  # tokens vary in number
        return len(pc.list_value_length(column).drop_null().unique()) == 1
    return is_list and pa.types.is_floating(data_type.value_type)


def infer_column(table: Table, name: str, decimal_mark: str | None, version: int) -> tuple[ColumnSchema, ColumnValues]:
    """Returns the type of a column and its values.

    Args:
        table: All labeled rows.
        name: The column.
        decimal_mark: The table's, if its cells show one.
        version: `DataRules.table_version`. Version 1 reads dates, and lists in text, as categories.
    """
    column, description = table.columns[name], table.describe_column(name)
    schema, numbers = ColumnSchema(name, "number"), None
    if name in table.categorical_columns or name in table.class_names:
        pass
    elif pa.types.is_nested(column.type):
        numbers = _flatten_lists(column, description)
    elif _is_numeric(column) and (version > 1 or not pa.types.is_duration(column.type)):
        numbers = _convert_to_numbers(column)
    else:
        cells = convert_to_text(column, description)
        if version > 1 and len(date_formats := find_date_formats(cells)) == 1:
            schema = ColumnSchema(name, "date", DATE_SIZE, date_format=date_formats[0])
            numbers = parse_dates(cells, description, date_formats[0])
        elif version > 1 and (lists := _find_vectors(cells)) is not None:
            numbers = _flatten_lists(lists, description)
        elif is_text(column) or pa.types.is_decimal(column.type) or pa.types.is_null(column.type):
            try:
                numbers, mark = infer_numbers(cells, description, decimal_mark, version)
            except InputError:
                schema = dataclasses.replace(schema, missing_cells=find_placeholders(cells))
                numbers, mark = infer_numbers(_empty_cells(cells, schema), description, decimal_mark, version)
            schema = dataclasses.replace(schema, decimal_mark=mark)
    if numbers is None:
        return ColumnSchema(name, "category"), parse_categories(column, description, merge_floats=version > 1)
    values = _convert_to_floats(numbers, len(column), description)
    return dataclasses.replace(schema, size=values.shape[1]), values


def parse_numeric_column(column: pa.Array, description: str, schema: ColumnSchema) -> np.ndarray:
    """Returns (N, `schema.size`) float32 for a column of new rows."""
    if schema.kind == "date":
        numbers = parse_dates(convert_to_text(column, description), description, schema.date_format or "")
    elif pa.types.is_nested(column.type) and is_encodable(column):
        numbers = _flatten_lists(column, description)
    elif _is_numeric(column):
        numbers = _convert_to_numbers(column)
    else:
        cells = _empty_cells(convert_to_text(column, description), schema)
        lists = _find_vectors(cells)
        numbers = (
            parse_numbers(cells, description, schema.decimal_mark)
            if lists is None
            else _flatten_lists(lists, description)
        )
    values = _convert_to_floats(numbers, len(column), description)
    if values.shape[1] != schema.size and not np.isnan(values).all():
        raise InputError(f"{description} has {values.shape[1]} numbers a row, not {schema.size}")
    return np.broadcast_to(values[:, : schema.size], (len(column), schema.size))


def parse_categories(column: pa.Array, description: str, *, merge_floats: bool) -> Categories:
    """Returns `column` as categories, of which "" is the missing value. `merge_floats` reads 1.0 as 1."""
    cells = convert_to_text(column, description).dictionary_encode()
    values = normalize_cells(cells.dictionary)
    values = pc.if_else(pc.is_in(values, _BOOLEAN_CELLS), pc.utf8_lower(values), values)
    if merge_floats:
        values = pc.replace_substring_regex(values, r"^(-?\d+)[.,]00?$", r"\1")
    encoded = pc.if_else(pc.is_in(values, _MISSING_ARRAY), "", values).dictionary_encode()
    return Categories(encoded.dictionary.to_pylist(), encoded.indices.take(cells.indices).to_numpy())


def _empty_cells(cells: pa.Array, schema: ColumnSchema) -> pa.Array:
    return pc.if_else(pc.is_in(cells, pa.array(schema.missing_cells)), "", cells) if schema.missing_cells else cells


def _is_numeric(column: pa.Array) -> bool:
    return pa.types.is_integer(column.type) or pa.types.is_floating(column.type) or pa.types.is_duration(column.type)


def _convert_to_numbers(column: pa.Array) -> np.ndarray:
    """A duration gives its seconds."""
    values = column.to_numpy(False)
    return values / np.timedelta64(1, "s") if pa.types.is_duration(column.type) else values


def _convert_to_floats(numbers: np.ndarray, row_count: int, description: str) -> np.ndarray:
    with np.errstate(over="ignore"):
        floats = numbers.astype(np.float32).reshape(row_count, -1)
    if np.isinf(floats).any():
        value = numbers.ravel()[np.isinf(floats).argmax()]
        raise InputError(f"{description} has {value:g}, which is not a finite float32; correct or empty such cells")
    return floats


def _find_vectors(cells: pa.Array) -> pa.Array | None:
    """Returns strings such as "[0.1, 0.2]" as lists, or `None` if `cells` are anything else."""
    cells = pc.if_else(pc.is_in(cells, _MISSING_ARRAY), None, cells)
    for part in (cells[:_SAMPLE_ROW_COUNT], cells):
        if (matches := pc.match_substring_regex(part, _LIST_PATTERN)).false_count:
            return None
    if not matches.true_count:
        return None
    lists = pc.ascii_split_whitespace(
        pc.ascii_trim_whitespace(pc.replace_substring(pc.ascii_trim(cells, "[]"), ",", " "))
    )
    has_fractions = pc.match_substring(cells, ".").true_count
    try:
        lists = lists.cast(pa.large_list(pa.float64() if has_fractions else pa.int64()))
    except pa.ArrowInvalid:
        return None
    return lists if is_encodable(lists) else None


def _flatten_lists(column: pa.Array, description: str) -> np.ndarray:
    """Returns (N, size) float64, with NaN in a row that has no list."""
    lengths = pc.list_value_length(column).drop_null().unique().to_pylist() or [1]
    if len(lengths) != 1 or not lengths[0]:
        raise InputError(f"{description} must have a list of the same length in every row")
    values = column.flatten().cast(pa.float64(), safe=False).to_numpy(False).reshape(-1, lengths[0])
    if not column.null_count:
        return values
    numbers = np.full((len(column), lengths[0]), np.nan)
    numbers[column.is_valid().to_numpy(False)] = values
    return numbers
