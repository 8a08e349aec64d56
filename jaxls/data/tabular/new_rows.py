"""Encodes the rows to classify by the schema that a run has stored."""

import dataclasses
import re
import warnings
from typing import Any

import numpy as np

from jaxls.data.tabular.cells import Categories, ColumnValues, parse_categories, parse_numeric_column
from jaxls.data.tabular.encoding import MAX_CATEGORY_COUNT, EncodedTable, ParsedColumns
from jaxls.data.tabular.numbers import find_decimal_mark
from jaxls.data.tabular.schema import ColumnSchema, TableSchema
from jaxls.data.tabular.table import Table, convert_to_table
from jaxls.errors import InputError, abbreviate_names

_INTEGER_PATTERN = re.compile(r"(-?)0*(\d+)(?:[.,]0+)?")


def convert_rows(rows: Any, schema: TableSchema) -> Table:
    """Returns a table, or an (N, D) array of the training table's columns in their order, as a `Table`."""
    if isinstance(rows, Table):
        return rows
    if isinstance(rows, np.ndarray) and rows.ndim == 2:
        names = [name for name in schema.column_names if name != schema.label_column]
        names = names or [column.name for column in schema.columns]
        if rows.shape[1] != len(names):
            raise InputError(f"the array has {rows.shape[1]} columns, but the run takes {abbreviate_names(names, 200)}")
        rows = dict(zip(names, rows.T, strict=True))
    return convert_to_table(rows, "the input")


def encode_rows(table: Table, schema: TableSchema) -> EncodedTable:
    """Returns the vectors of new rows. Other columns are ignored, and unknown categories give a warning."""
    if not table.row_count:
        raise InputError(f"{table.name} has no rows")
    table = _restore_positions(table, schema)
    names = [table.require_column(column.name, "the run was trained on it") for column in schema.columns]
    number_names = [name for name, column in zip(names, schema.columns, strict=True) if column.kind == "number"]
    shown_mark = find_decimal_mark(table.columns[name] for name in number_names)
    columns: dict[str, ColumnValues] = {}
    unknown_values = []
    for name, column in zip(names, schema.columns, strict=True):
        cells, description = table.columns[name], table.describe_column(name)
        if column.kind == "category":
            values = _match_categories(parse_categories(cells, description, merge_floats=False), column)
            if len(column.categories) < MAX_CATEGORY_COUNT:
                unknown_values += [f"{name}={each!r}" for each in sorted(set(values.values) - {"", *column.categories})]
            columns[column.name] = values
        else:
            # The stored mark holds, unless the numbers of this table cannot be read with it.
            is_overruled = shown_mark and (not column.decimal_mark or column.decimal_mark == schema.decimal_mark)
            mark = shown_mark if is_overruled else column.decimal_mark
            columns[column.name] = parse_numeric_column(
                cells, description, dataclasses.replace(column, decimal_mark=mark)
            )
    if unknown_values:
        listed_values = abbreviate_names(unknown_values, 200)
        warnings.warn(f"{table.name} has categories that the run was not trained on: {listed_values}", stacklevel=2)
    return EncodedTable(ParsedColumns.from_columns(columns, table.row_count), schema)


def _restore_positions(table: Table, schema: TableSchema) -> Table:
    """Gives the columns of a table without a header the names that they had in training, beside the labels."""
    if table.has_header or schema.has_header is not False or table.field_count == schema.field_count:
        return table
    if table.field_count != schema.field_count - 1:
        raise InputError(
            f"{table.name} has no header and {table.field_count} columns, but the run takes "
            f"{schema.field_count}, or {schema.field_count - 1} without the labels"
        )
    label_position = int(schema.label_column or 0)
    columns = {str(int(name) + (int(name) >= label_position)): column for name, column in table.columns.items()}
    return table._replace(columns=columns)


def _match_categories(column: Categories, schema: ColumnSchema) -> Categories:
    """Replaces each value by the stored category that differs only in case, or in how an integer is written."""

    def simplify_value(value: str) -> str:
        return match[1] + match[2] if (match := _INTEGER_PATTERN.fullmatch(value)) else value.casefold()

    exact_values = set(schema.categories)
    known_values = {simplify_value(value): value for value in schema.categories}
    values = [each if each in exact_values else known_values.get(simplify_value(each), each) for each in column.values]
    return column._replace(values=values)
