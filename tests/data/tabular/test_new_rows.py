from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from jaxls.data.column_flags import ColumnFlags
from jaxls.data.sources.registry import load_dataset
from jaxls.data.tabular.new_rows import convert_rows, encode_rows
from jaxls.data.tabular.reading import read_table
from jaxls.data.tabular.schema import TableSchema
from jaxls.errors import InputError

NAN = np.nan


def fit_schema(header, format_row, **options):
    Path("train.csv").write_text(header + "".join(f"{format_row(row)}\n" for row in range(30)))
    return TableSchema.from_json(load_dataset("train.csv", **options).table_encoding)


def encode(rows, schema):
    if isinstance(rows, str):
        Path("new.csv").write_text(rows)
        rows = read_table(Path("new.csv"), schema=schema)
    store = encode_rows(convert_rows(rows, schema), schema)
    return store[np.arange(store.shape[0])]


def test_new_rows_keep_the_stored_decimal_mark_unless_they_show_another():
    schema = fit_schema("price;rate;label\n", lambda row: f"{row + 1}.500;0,{row};{row % 2}")
    assert_allclose(encode("price;rate\n4.200;1\n", schema), [[4200, 1]])
    assert_allclose(encode("rate,price\n0.5,4.200\n", schema), [[4.2, 0.5]])


def test_new_rows_keep_the_stored_order_of_day_and_month():
    schema = fit_schema("day,label\n", lambda row: f"{row + 1}/01/2024,{row % 2}")
    assert encode("day\n01/02/2024\n2024-02-01\n", schema)[:, 1].tolist() == [31, 31]


def test_blank_new_row_gets_a_vector():
    schema = fit_schema("a,b,label\n", lambda row: f"{row / 2},{row / 4},{row % 2}")
    assert_allclose(encode("a,b\n1,2\n,\n3,4\n\n", schema), [[1, 2], [NAN, NAN], [3, 4]])
    schema = fit_schema("a,label\n", lambda row: f"{row / 2},{row % 2}")
    assert_allclose(encode("a\n1\n\n3\n", schema), [[1], [NAN], [3]])


def test_new_rows_without_a_header_are_read_by_position():
    schema = fit_schema("", lambda row: f"{row / 2},{row % 2},{row / 4}", label_column="2")
    assert_allclose(encode(",1,7\n,0,8\n", schema), [[NAN, 7], [NAN, 8]])
    assert_allclose(encode("5,7\n", schema), [[5, 7]])
    with pytest.raises(InputError, match="no header and 4 columns, but the run takes 3, or 2 without the labels"):
        encode("1,2,3,4\n", schema)


def test_new_rows_match_a_category_however_its_integer_is_written():
    flags = ColumnFlags(categorical_columns="code")
    schema = fit_schema("code,label\n", lambda row: f"{row % 3},{row % 2}", column_flags=flags)
    assert_allclose(encode("code\n1.0\n02\n", schema), [[0, 1, 0], [0, 0, 1]])


def test_frames_are_read_by_name_in_every_split_and_in_new_rows():
    frame = pd.DataFrame({"a": np.arange(30) / 2, "b": np.arange(30) / 4, "c": pd.Categorical(np.arange(30) % 3)})
    labels, reordered = pd.Series(np.arange(30) % 2), frame[["c", "b", "a"]]
    arrays = {"x_train": frame[2:], "y_train": labels[2:], "x_test": reordered[:2], "y_test": labels[:2]}
    dataset = load_dataset(arrays)
    schema, expected = TableSchema.from_json(dataset.table_encoding), [[0, 0, 1, 0, 0], [0.5, 0.25, 0, 1, 0]]
    for vectors in (dataset.test.read_inputs(), encode(reordered[:2], schema), encode(frame[:2].to_numpy(), schema)):
        assert_allclose(vectors, expected)


def test_swapped_headings_change_the_fingerprints():
    fingerprints = []
    for header in ("a,b,label\n", "b,a,label\n"):
        fit_schema(header, lambda row: f"{row / 2},{row / 4},{row % 2}")
        fingerprints.append(load_dataset("train.csv").compute_fingerprints())
    assert [name for name, value in fingerprints[0].items() if fingerprints[1][name] != value] == [
        "the table's columns"
    ]
