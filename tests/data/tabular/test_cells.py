import datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

from jaxls.data.tabular.cells import infer_column
from jaxls.data.tabular.table import convert_to_table
from jaxls.errors import InputError


def infer(cells):
    return infer_column(convert_to_table({"x": cells}, "the table"), "x", None, 2)


@pytest.mark.parametrize(
    "cells",
    [
        ["2024-02-13 18:30:00", "2024-03-01", ""],
        ["2024-02-13T18:30:00.000Z", "2024/3/1", "NaT"],
        ["13/02/2024 18:30", "01/03/2024", "NA"],
        ["2/13/24 6:30 PM", "3/1/24 12:00 AM", ""],
        ["13.02.2024 18:30", "1.3.2024", ""],
        ["Feb 13, 2024 18:30", "March 1, 2024", ""],
        ["13-Feb-24 18:30", "1-Mar-24", ""],
        pa.array([datetime.datetime(2024, 2, 13, 18, 30), datetime.datetime(2024, 3, 1), None]),
    ],
)
def test_dates_in_any_notation_become_the_same_numbers(cells):
    assert_allclose(infer(cells)[1], [[19766.77, 43, 1, 18.5], [19783, 60, 4, 0], [np.nan] * 4], atol=0.01)


@pytest.mark.parametrize(
    "cells",
    [["01/02/2024", "01/03/2024"], [*map(str, range(130, 160)), "V45"], ["[1, 2]", "[3]"], ["0", "1", "2", "3+"]],
)
def test_ambiguous_dates_codes_and_tokens_are_categories(cells):
    assert infer(cells)[0].kind == "category"


def test_stray_word_among_dates_raises():
    with pytest.raises(InputError, match="holds dates as %Y-%m-%d, but also 'soon'"):
        infer([f"2024-01-{day}" for day in range(1, 31)] + ["soon"])


@pytest.mark.parametrize("first_cell", ["[0.1, -2.0]", "[ 0.1 -2. ]", "[1e-1,-2]"])
def test_lists_in_text_become_vectors(first_cell):
    assert_allclose(infer([first_cell, "", "[3.5, 4]"])[1], [[0.1, -2], [np.nan, np.nan], [3.5, 4]])


def test_pandas_intervals_are_categories_and_durations_are_seconds():
    assert infer(pd.cut(pd.Series([1, 7, None]), [0, 5, 10]))[1].values == ["(0, 5]", "(5, 10]", ""]
    assert_allclose(infer(pd.to_timedelta(pd.Series([1, None]), "min"))[1], [[60], [np.nan]])


def test_common_word_among_numbers_is_a_missing_value():
    schema, values = infer([*map(str, range(30)), *["unknown"] * 10])
    assert (schema.missing_cells, np.isnan(values).sum(), np.nanmax(values)) == (["unknown"], 10, 29)
