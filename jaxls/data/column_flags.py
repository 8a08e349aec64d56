"""The flags that overrule what is inferred about a table's columns. It does not import pyarrow."""

import csv
from typing import NamedTuple


class ColumnFlags(NamedTuple):
    """Holds the flags of the same names."""

    group_column: str | None = None
    feature_columns: str | None = None
    ignore_columns: str | None = None
    categorical_columns: str | None = None
    missing_labels: str | None = None


NO_COLUMN_FLAGS = ColumnFlags()


def split_names(text: str | None) -> list[str]:
    """Returns the comma-separated names in `text`. A name that contains a comma is quoted as in CSV."""
    cells = next(csv.reader([" ".join((text or "").splitlines())], skipinitialspace=True), [])
    return [name for cell in cells if (name := cell.strip())]
