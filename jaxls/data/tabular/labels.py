"""Reads the class names in a table's label column, and refuses values that are not classes."""

import re
import unicodedata
from decimal import Decimal

import numpy as np

from jaxls.data.classes import check_no_unlabeled_marker
from jaxls.data.column_flags import split_names
from jaxls.data.tabular.columns import read_one_hot
from jaxls.data.tabular.numbers import MISSING_CELLS, MISSING_NUMBER_CELLS
from jaxls.data.tabular.table import Table, convert_to_text, normalize_cells
from jaxls.errors import InputError, abbreviate_names

_INTEGER_PATTERN = re.compile(r"(-?\d+)(?:[.,]0*|\.0*e\+00)?")
_NUMBER_PATTERN = re.compile(r"[-+−]?(\d+|\d*[.,]\d+(e[-+]?\d\d?)?|\d+[.,]|\d+e[-+]\d\d?)", re.IGNORECASE)
_FRACTION_PATTERN = re.compile(r"-?\d*[.,]\d+(e[-+]?\d+)?", re.IGNORECASE)
_SEPARATOR_PATTERN = re.compile(r"\s*[|;,]\s*")
_MAX_SPARSE_CLASS_COUNT = 20
_MULTI_LABEL_ADVICE = (
    "but the trainer takes one label for each row; for several, use jaxls.binary_cross_entropy in your own loop"
)


def read_labels(
    table: Table, label_columns: list[str], missing_labels: str | None, version: int
) -> tuple[list[str], np.ndarray, list[str]]:
    """Returns class names, of which an empty one means no label, (N,) indices into them, and the markers found.

    Args:
        table: N rows.
        label_columns: One column of labels, or several one-hot columns.
        missing_labels: A value of `--missing_labels`.
        version: `DataRules.table_version`. In version 1, NA among words is a class.
    """
    if len(label_columns) > 1:
        if (indices := read_one_hot(table, label_columns)) is None:
            raise InputError(f"the columns {abbreviate_names(label_columns)} are not one-hot in every file")
        return label_columns, indices, []
    description = table.describe_column(label_columns[0])
    if hasattr(table.columns[label_columns[0]], "value_lengths"):
        raise InputError(f"{description} has lists, {_MULTI_LABEL_ADVICE}")
    encoded = convert_to_text(table.columns[label_columns[0]], description).dictionary_encode()
    if label_columns[0] in table.class_names:
        return encoded.dictionary.to_pylist(), encoded.indices.to_numpy(), []
    cells = normalize_cells(encoded.dictionary).to_pylist()
    markers = MISSING_CELLS if version > 1 else frozenset()
    if missing_labels is not None:
        markers = frozenset(split_names(missing_labels) if missing_labels != "none" else ())
    names = ["" if cell in markers else cell for cell in cells]
    present_names = set(names) - (MISSING_NUMBER_CELLS if missing_labels is None else {""})
    if len(present_names) > 1 and (integers := _parse_integers(present_names, description, version)):
        names = ["" if (integer := integers.get(name, "")) in markers else integer for name in names]
    found_markers = sorted({cell for cell, name in zip(cells, names, strict=True) if cell and not name})
    return names, encoded.indices.to_numpy(), found_markers


def check_class_names(
    names: list[str], row_count: int, description: str, missing_labels: str | None, version: int
) -> None:
    """Raises `InputError` if the distinct labels `names` of `row_count` training rows are not plausible classes."""
    if missing_labels is None:
        advice = "set --missing_labels=-1 to drop those rows, or --missing_labels=none to keep the class"
        check_no_unlabeled_marker(names, description, advice)
    known_names = set(names)
    for name in names if version > 1 else ():
        if len(parts := _SEPARATOR_PATTERN.split(name)) > 1 and known_names.issuperset(parts):
            raise InputError(f"{description} has {name[:60]!r}, which combines other labels, {_MULTI_LABEL_ADVICE}")
    if len(names) > max(_MAX_SPARSE_CLASS_COUNT, row_count / 2):
        raise InputError(
            f"{description} has {len(names):,} distinct values in {row_count:,} rows, so they are not classes; "
            "set --label_column to another column"
        )
    first_spellings: dict[str, str] = {}
    for name in names:
        key = unicodedata.normalize("NFKC", name).casefold().removesuffix(".")
        if len(name) > 1 and (first := first_spellings.setdefault(key, name)) != name:  # a and A may be classes
            raise InputError(f"{description} has both {first!r} and {name!r}; spell each class in one way")


def _parse_integers(cells: set[str], description: str, version: int) -> dict[str, str] | None:
    """Returns the class name of each of `cells`, or `None` unless all are numbers. 007 keeps its zeros."""
    if not all(map((_NUMBER_PATTERN if version > 1 else _INTEGER_PATTERN).fullmatch, cells)):
        is_numeric = all(_INTEGER_PATTERN.fullmatch(cell) or _FRACTION_PATTERN.fullmatch(cell) for cell in cells)
        if not is_numeric:
            return None
    names = {}
    for cell in sorted(cells):
        if match := _INTEGER_PATTERN.fullmatch(cell):
            names[cell] = match[1]
        elif _NUMBER_PATTERN.fullmatch(cell) and (value := _parse_decimal(cell)) == int(value):
            names[cell] = str(int(value))
        else:
            raise InputError(f"{description} has non-integer numbers such as {cell}, which are not class labels")
    return names


def _parse_decimal(cell: str) -> Decimal:
    return Decimal(cell.replace(",", ".").replace("−", "-"))
