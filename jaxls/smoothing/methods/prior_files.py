"""Reads the `distribution` argument of `prior` from a file."""

import itertools
import os
import re
from pathlib import Path

import numpy as np

from jaxls.errors import InputError
from jaxls.tables import parse_table

_COMMENT_PATTERN = r"#(?!DIV/0|N/A|NAME|NULL|NUM|REF|VALUE)[^\r\n]*"  # except spreadsheet error values
# 1,234 is either a count with a thousands separator or a number with a decimal comma.
_AMBIGUOUS_NUMBER = re.compile(r"[1-9]\d{0,2},\d{3}")


def read_prior(path: str | os.PathLike[str]) -> np.ndarray:
    """Returns the (K,) vector or (K, K) matrix in `path`, which is a .npy file or a delimited text table."""
    path = Path(path).expanduser()
    try:
        if path.suffix.lower() == ".npy":
            return np.load(path, allow_pickle=False).astype(np.float32)
        return _parse_numbers(parse_table(path.read_bytes(), _COMMENT_PATTERN))
    except (OSError, ValueError, EOFError) as error:
        raise InputError(f"cannot read {path} as .npy or as a table of numbers: {error}") from error


def _parse_numbers(rows: list[list[str]]) -> np.ndarray:
    # Skip title rows, which have one cell. A header of class names is rejected, because its order cannot be verified.
    rows = list(itertools.dropwhile(lambda row: len(row) == 1 and row[0][:1].isalpha(), rows))
    if not rows:
        raise ValueError("it contains no numbers")
    if len(rows) > 1 and all(len(row) == 2 and row[0] == "0" for row in rows):
        raise ValueError(f"the comma in {','.join(rows[0])!r} may separate cells or decimals; use a decimal point")
    if len(rows) > 1 and any(len(row) != len(rows[0]) for row in rows):
        raise ValueError(f"its rows have from {min(map(len, rows))} to {max(map(len, rows))} cells")
    return np.array([[_parse_number(cell) for cell in row] for row in rows]).squeeze()


def _parse_number(cell: str) -> float:
    if _AMBIGUOUS_NUMBER.fullmatch(cell):
        raise ValueError(f"the comma in {cell!r} may separate thousands or decimals; use a decimal point")
    try:
        return float(cell.replace(",", "."))
    except ValueError:
        raise ValueError(f"{cell[:40]!r} is not a number; list the classes in order, without names") from None
