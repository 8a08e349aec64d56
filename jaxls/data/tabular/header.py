"""Finds the header among the first rows of delimited text."""

import itertools
import re
import statistics

from jaxls.data.image_files import has_image_suffix
from jaxls.data.tabular.numbers import MISSING_NUMBER_CELLS
from jaxls.tables import Row

_MAX_TITLE_ROW_COUNT = 10
_NUMBER_PATTERN = re.compile(r"[-+]?[.,]?\d[\d.,]*(e[-+]?\d+)?", re.IGNORECASE)
_PLAIN_NUMBER_PATTERN = re.compile(r"[-+]?\d+(\.\d+)?")
_HEADER_WORDS = {"id", "label", "labels", "class", "target", "file", "filename", "image", "path"}


def count_title_rows(rows: list[Row]) -> int:
    """Returns the number of rows above the header or, if there is none, above the data."""
    filled_count = statistics.median_high(row.filled_count for row in rows)
    # pandas leaves the name of its index empty.
    start = next(
        index
        for index, row in enumerate(rows)
        if 2 * row.filled_count > filled_count or (not row.cells[0] and all(row.cells[1:]))
    )
    for index, row in enumerate(rows[start : start + _MAX_TITLE_ROW_COUNT], start):
        if row.filled_count > rows[start].filled_count:  # a header below rows such as "Exported,2024-01-31"
            is_text = not any(map(_NUMBER_PATTERN.fullmatch, row.cells))
            is_header_below = is_text and not has_image_suffix(row.cells[0]) and is_header(rows[index:])
            return index if is_header_below and not omits_row_names(rows[start:]) else start
    return start


def omits_row_names(rows: list[Row]) -> bool:
    """Returns whether all rows but the first begin with a name that has no heading, as R's `write.table` saves them."""
    first_cells, other_rows = rows[0].cells, rows[1:]
    return (
        len({row.cells[0] for row in other_rows}) == len(other_rows) > 1
        and all(len(row.cells) == len(first_cells) + 1 for row in other_rows)
        and any(row.cells[-1] for row in other_rows)
        and all(cell and not _NUMBER_PATTERN.fullmatch(cell) for cell in first_cells)
    )


def is_header(rows: list[Row]) -> bool:
    """Returns whether the first row is a header. It is, unless it resembles the other rows."""
    first_cells = rows[0].cells
    names = list(filter(None, first_cells))
    if any(map(has_image_suffix, names)):
        return False
    if not _HEADER_WORDS.isdisjoint(map(str.lower, names)) or names == list(map(str, range(max(2, len(names))))):
        return True
    known_word_count = new_word_count = 0
    numbers: list[tuple[str, list[str]]] = []
    other_rows = [row.cells for row in rows[1:] if row.cells != first_cells]
    for name, column in zip(first_cells, itertools.zip_longest(*other_rows, fillvalue=""), strict=False):
        cells = [cell for cell in column if cell not in MISSING_NUMBER_CELLS]
        if name in MISSING_NUMBER_CELLS or not cells:
            continue
        is_numeric = 2 * sum(bool(_NUMBER_PATTERN.fullmatch(cell)) for cell in cells) > len(cells)
        if is_numeric and _NUMBER_PATTERN.fullmatch(name):
            numbers.append((name, cells))
        elif name in cells:
            known_word_count += 1
        elif is_numeric and not _is_code(name, cells):
            return True
        elif 2 * len(set(cells)) <= len(cells):
            new_word_count += 1
    if new_word_count <= known_word_count:
        return not known_word_count and not numbers
    return _are_headings(numbers)  # a new word is a heading or a rare value


def _is_code(name: str, cells: list[str]) -> bool:
    """Returns whether `name` may be a code such as V45, in a column that has such codes among its numbers."""
    return any(map(str.isdecimal, name)) and not all(map(_NUMBER_PATTERN.fullmatch, cells))


def _are_headings(numbers: list[tuple[str, list[str]]]) -> bool:
    """Returns whether numbers are headings, such as years or wavelengths. Each comes with the cells below it."""
    columns = [
        (float(name), [float(cell) for cell in cells if _PLAIN_NUMBER_PATTERN.fullmatch(cell)])
        for name, cells in numbers
        if _PLAIN_NUMBER_PATTERN.fullmatch(name)
    ]
    steps = {round(second[0] - first[0], 6) for first, second in itertools.pairwise(columns)}
    if not numbers or (len(columns) > 2 and len(steps) == 1 and 0 not in steps):
        return True
    return 2 * sum(not min(values) <= name <= max(values) for name, values in columns if values) > len(numbers)
