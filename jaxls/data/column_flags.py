"""The flags that overrule what is inferred about a table's columns. It does not import pyarrow."""

import csv
from typing import NamedTuple

from jaxls.errors import InputError

GROUP_NOTE = "Group column: "  # begins the note of a dataset whose table has one


class ColumnFlags(NamedTuple):
    """Holds the flags of the same names."""

    group_column: str | None = None
    feature_columns: str | None = None
    ignore_columns: str | None = None
    categorical_columns: str | None = None
    missing_labels: str | None = None

    def refuse_feature_flags(self, reason: str) -> None:
        """Raises `InputError`, which gives the `reason`, if a flag about feature columns is set."""
        for name in ("feature_columns", "ignore_columns", "categorical_columns"):
            if getattr(self, name):
                raise InputError(f"--{name} requires a table of features, but {reason}")


NO_COLUMN_FLAGS = ColumnFlags()


def split_names(text: str | None) -> list[str]:
    """Returns the comma-separated names in `text`. A name that contains a comma is quoted as in CSV."""
    cells = next(csv.reader([" ".join((text or "").splitlines())], skipinitialspace=True), [])
    return [name for cell in cells if (name := cell.strip())]
