"""Builds a dataset from tables in memory, such as DataFrames."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from jaxls.data.classes import convert_to_class_names
from jaxls.data.column_flags import ColumnFlags
from jaxls.data.dataset import Dataset
from jaxls.data.rules import DataRules
from jaxls.data.sources.array_keys import find_group_keys, find_split_keys
from jaxls.data.tabular.columns import select_label_columns
from jaxls.data.tabular.features import build_table_dataset
from jaxls.data.tabular.labeled_table import TableSource, join_tables
from jaxls.data.tabular.table import Table, convert_to_table
from jaxls.data.tensors import convert_to_array, is_table
from jaxls.errors import InputError


def load_frame(frame: Any, label_column: str | None, flags: ColumnFlags, rules: DataRules) -> Dataset:
    """Returns the dataset in one table that includes the labels."""
    table = convert_to_table(frame, "the table")
    if not table.row_count:
        raise InputError(f"{table.name} has no rows")
    names = (
        [table.require_column(label_column, "--label_column")] if label_column else select_label_columns(table, None)
    )
    sources = [TableSource("train", Path(table.name), table)]
    return build_table_dataset(join_tables(sources, names, flags, rules.table_version), flags, rules)


def load_split_frames(arrays: Mapping[str, Any], flags: ColumnFlags, rules: DataRules) -> Dataset:
    """Returns the dataset in `arrays`, whose x_train is a table. The columns of other splits are matched by name."""
    split_keys = find_split_keys(arrays, "the dataset")
    group_keys = find_group_keys(arrays) if flags.group_column is None else {}
    label_name, group_name = split_keys["train"][1], group_keys.get("train")
    sources: list[TableSource] = []
    train_names: list[str] = []
    for split, (x_key, y_key) in split_keys.items():
        table = _convert_inputs(arrays[x_key], x_key, train_names)
        train_names = train_names or list(table.columns)
        columns = {label_name: (y_key, _convert_labels(arrays[y_key], y_key))}
        if group_name and (key := group_keys.get(split)):
            columns[group_name] = (key, _convert_vector(arrays[key], key))
        for name, (key, column) in columns.items():
            if name in table.columns:
                raise InputError(f"{x_key} has a column {name!r}, which is also the key of an array; rename it")
            if len(column) != table.row_count or not len(column):
                raise InputError(f"{x_key} has {table.row_count} rows and {key} has {len(column)} values")
        added_columns = {name: column for name, (_, column) in columns.items()}
        sources.append(TableSource(split, Path(x_key), table._replace(columns=table.columns | added_columns)))
    flags = flags._replace(group_column=group_name or flags.group_column)
    labeled = join_tables(sources, [label_name], flags, rules.table_version)
    return build_table_dataset(labeled._replace(column_names=train_names), flags, rules)


def _convert_inputs(values: Any, key: str, train_names: list[str]) -> Table:
    """A held-out split may be an array of the training table's columns."""
    if is_table(values):
        return convert_to_table(values, key)
    array = convert_to_array(values, key)
    if array.shape[1:] != (len(train_names),):
        raise InputError(f"{key} has shape {array.shape}, but the training table has {len(train_names)} columns")
    return convert_to_table(dict(zip(train_names, array.T, strict=True)), key)


def _convert_labels(values: Any, key: str) -> pa.Array:
    """Like labels in any array, booleans become 0 and 1, and one-hot rows become indices."""
    if is_table(values) or (not isinstance(values, list | tuple) and getattr(values, "ndim", 1) != 1):
        return pa.array(convert_to_class_names(convert_to_array(values, key), key))
    column = _convert_vector(values, key)
    return column.cast(pa.int8()) if pa.types.is_boolean(column.type) else column


def _convert_vector(values: Any, key: str) -> pa.Array:
    if hasattr(values, "__dlpack__") and not isinstance(values, np.ndarray | pa.Array):
        values = convert_to_array(values, key)
    return convert_to_table({key: values}, key).columns[key]
