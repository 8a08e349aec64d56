import numpy as np
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

from jaxls.data.tabular.numbers import find_decimal_mark, infer_numbers
from jaxls.errors import InputError


def parse(cells, other_cells=()):
    columns = [pa.array(cells), pa.array(other_cells, pa.string())]
    return infer_numbers(columns[0], "price", find_decimal_mark(columns), 2)[0]


@pytest.mark.parametrize(
    "cells",
    [
        ["1234.5", "-0.25", ""],
        ["1234,5", "-0,25", "NA"],
        ["1,234.50", "−.25", "?"],
        ["1.234,5", "-2,5E-01", "-"],
        ["1\u202f234,50 €", "-0,25 €", "#N/A"],
        ["$1,234.50", "($0.25)", "n/a"],
        ["123450%", "-25 %", "NaN"],
        ["1234.5", "-0,25", ""],
        ["１２３４．５", "0.25-", ""],
    ],
)
def test_parse_numbers_in_any_notation_gives_the_same_values(cells):
    assert_allclose(parse(cells), [1234.5, -0.25, np.nan])


@pytest.mark.parametrize(
    ("cell", "other_cell", "expected"),
    [("1,234", "0,5", 1.234), ("1,234", "0.5", 1234), ("1.234", "0,5", 1234), ("1.234", "5", 1.234)],
)
def test_parse_numbers_with_three_digits_after_the_mark_follows_the_other_columns(cell, other_cell, expected):
    assert_allclose(parse([cell, "7"], [other_cell]), [expected, 7])


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["1,234", "7"], "'1,234', whose comma may be"),
        (["1.459 €", "1.519 €"], "whose point may be"),
        ([*map(str, range(30)), "1O"], "numbers, but also '1O'"),
    ],
)
def test_parse_numbers_that_are_ambiguous_names_the_cell(cells, message):
    with pytest.raises(InputError, match=message):
        parse(cells)


@pytest.mark.parametrize("cells", [["$4,231", "$850"], ["4.231 €", "850 €"], ["4,231", *map(str, range(850, 870))]])
def test_parse_numbers_that_are_amounts_reads_three_digits_as_thousands(cells):
    assert_allclose(parse(cells)[:2], [4231, 850])


def test_parse_numbers_of_numbered_categories_returns_none():
    assert parse(["0", "1", "2", "3+"]) is None
