"""Parses delimited text of any size, as spreadsheets and scripts write it, into columns of strings."""

import codecs
import contextlib
import csv
import io
import itertools
import json
import re
import statistics
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from jaxls.data.image_files import has_image_suffix
from jaxls.data.tabular.numbers import MISSING_NUMBER_CELLS
from jaxls.errors import InputError

_DELIMITERS = "\t;,|"  # in order of precedence
_SAMPLE_ROW_COUNT = 200
_PREVIEW_BYTES = 1 << 21
_BLOCK_BYTES = 1 << 24
_MAX_TITLE_ROW_COUNT = 10
_NUMBER_PATTERN = re.compile(r"[-+]?[.,]?\d[\d.,]*(e[-+]?\d+)?", re.IGNORECASE)
_HEADER_WORDS = {"id", "label", "labels", "class", "target", "file", "filename", "image", "path"}


class _Row(NamedTuple):
    cells: list[str]  # stripped
    line_index: int

    @property
    def filled_count(self) -> int:
        return sum(map(bool, self.cells))


def read_delimited(path: Path, max_bytes: int, *, preview: bool = False) -> tuple[list[str] | None, list[pa.Array]]:
    """Returns the header, or `None` if there is none, and the stripped cells of each column, without empty rows.

    Args:
        path: UTF-8 or UTF-16 text, optionally compressed.
        max_bytes: The limit on the size of the text.
        preview: Reads only the first rows.
    """
    text = _read_text(path, max_bytes, preview)
    lines = io.StringIO(text[: 4 * _PREVIEW_BYTES], newline="").readlines()[: 5 * _SAMPLE_ROW_COUNT]
    delimiter = _find_delimiter(lines)
    if not (rows := _parse_sample(lines, delimiter)):
        return None, []
    rows = rows[_count_title_rows(rows) :]
    first_row, has_header = rows[0], _is_header(rows)
    width = len(first_row.cells) if has_header else statistics.mode(len(row.cells) for row in rows)
    text = text[sum(map(len, lines[: first_row.line_index])) :]
    if preview:
        columns = [pa.array(cells) for cells in zip(*(_pad(row.cells, width) for row in rows), strict=True)]
    else:
        columns = _parse_columns(text, delimiter, width, path, first_row.line_index)
    is_dropped = _match_rows(columns, [""] * width)
    if has_header:  # concatenated files repeat it
        is_dropped = sorted({0, *is_dropped, *_match_rows(columns, first_row.cells)})
    if is_dropped == list(range(len(is_dropped))):
        columns = [column[len(is_dropped) :] for column in columns]
    else:
        is_kept = pc.invert(pc.is_in(pa.arange(0, len(columns[0])), pa.array(is_dropped)))
        columns = [column.filter(is_kept) for column in columns]
    return (first_row.cells if has_header else None), columns


def _read_text(path: Path, max_bytes: int, preview: bool) -> str:
    content = bytearray()
    with pa.input_stream(path) as stream:
        while path.stat().st_size <= max_bytes >= len(content) and (block := stream.read(_PREVIEW_BYTES)):
            content += block
            if preview:
                break
    if max(path.stat().st_size, len(content)) > max_bytes:
        raise InputError(f"{path} has over {max_bytes / 1e9:.1f} GB of text, the limit for this machine's memory")
    is_complete = not preview or len(content) < _PREVIEW_BYTES
    try:
        text = codecs.getincrementaldecoder(json.detect_encoding(content))().decode(content, is_complete)
    except UnicodeDecodeError as error:
        line_number = content.count(b"\n", 0, error.start) + 1
        raise InputError(f"line {line_number:,} of {path} is not Unicode text; save the file as CSV UTF-8") from error
    return text if is_complete else text[: text.rfind("\n") + 1] or text


def _parse_sample(lines: list[str], delimiter: str) -> list[_Row]:
    """Returns the first rows that are not empty."""
    reader, line_index = csv.reader(lines, delimiter=delimiter, skipinitialspace=True), 0
    rows: list[_Row] = []
    with contextlib.suppress(csv.Error):  # parsing the whole text reports it
        for cells in reader:
            if any(cells := [cell.strip() for cell in cells]) and not cells[0].startswith("sep="):
                rows.append(_Row(cells, line_index))
            if len(rows) == _SAMPLE_ROW_COUNT:
                break
            line_index = reader.line_num
    return rows


def _find_delimiter(lines: list[str]) -> str:
    """Returns the delimiter that gives the most rows of one width. Spaces delimit only if nothing else does."""
    lines = [re.sub(r"(?<=[,;])\t", "", line) for line in lines]
    fractions: dict[str, float] = {}
    for delimiter in _DELIMITERS + " ":
        if delimiter == " " and max(fractions.values()) > 1 / 4:
            break
        rows = _parse_sample(lines, delimiter)
        if delimiter == " " and rows and len(rows[0].cells) == 1:  # the header of one column
            break
        width_counts = Counter(len(row.cells) for row in rows if len(row.cells) > 1)
        fractions[delimiter] = max(width_counts.values(), default=0) / max(1, len(rows))
    delimiter = max(fractions, key=fractions.__getitem__)
    return delimiter if fractions[delimiter] > (3 / 4 if delimiter == " " else 1 / 4) else ","


def _count_title_rows(rows: list[_Row]) -> int:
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
            return index if is_text and not has_image_suffix(row.cells[0]) and _is_header(rows[index:]) else start
    return start


def _is_header(rows: list[_Row]) -> bool:
    """Returns whether the first row is a header. It is, unless it resembles the other rows."""
    first_cells = rows[0].cells
    names = list(filter(None, first_cells))
    if any(map(has_image_suffix, names)):
        return False
    if not _HEADER_WORDS.isdisjoint(map(str.lower, names)) or names == list(map(str, range(max(2, len(names))))):
        return True
    resembles_data = False
    other_rows = [row.cells for row in rows[1:] if row.cells != first_cells]
    for name, column in zip(first_cells, itertools.zip_longest(*other_rows, fillvalue=""), strict=False):
        cells = [cell for cell in column if cell not in MISSING_NUMBER_CELLS]
        if name in MISSING_NUMBER_CELLS or not cells:
            continue
        is_numeric = 2 * sum(bool(_NUMBER_PATTERN.fullmatch(cell)) for cell in cells) > len(cells)
        if name in cells or (is_numeric and _NUMBER_PATTERN.fullmatch(name)):
            resembles_data = True
        elif is_numeric or 2 * len(set(cells)) <= len(cells):
            return True
    return not resembles_data


def _parse_columns(text: str, delimiter: str, width: int, path: Path, line_offset: int) -> list[pa.Array]:
    names = list(map(str, range(width)))

    def parse(content: str) -> list[pa.Array]:
        table = pyarrow.csv.read_csv(
            pa.py_buffer(content.encode()),
            pyarrow.csv.ReadOptions(column_names=names, block_size=_BLOCK_BYTES),
            pyarrow.csv.ParseOptions(delimiter=delimiter, newlines_in_values=True),
            pyarrow.csv.ConvertOptions(check_utf8=False, column_types=dict.fromkeys(names, pa.large_string())),
        )
        return [pc.utf8_trim_whitespace(column).combine_chunks() for column in table.columns]

    # pyarrow requires rows of one width and no space before a quote, and does not report an unclosed quote.
    if delimiter != " " and f'{delimiter} "' not in text and text.count('"') % 2 == 0:
        with contextlib.suppress(pa.ArrowInvalid):
            return parse(text)
    return parse(_normalize_rows(text, delimiter, width, path, line_offset))


def _normalize_rows(text: str, delimiter: str, width: int, path: Path, line_offset: int) -> str:
    """Returns `text` with `width` cells in every row."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True, strict=True)
    output, line_number = io.StringIO(), line_offset + 1
    writer = csv.writer(output, delimiter=delimiter)
    try:
        for cells in reader:
            if any(map(str.strip, cells[width:])):
                raise InputError(
                    f"line {line_number:,} of {path} has {len(cells)} cells, but the table has {width} columns; "
                    f"name every column, and quote cells that contain {delimiter!r}"
                )
            writer.writerow(_pad(cells, width))
            line_number = line_offset + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"line {line_number:,} of {path} has a misplaced or unclosed quote ({error})") from error
    return output.getvalue()


def _pad(cells: list[str], width: int) -> list[str]:
    return cells[:width] + [""] * (width - len(cells))


def _match_rows(columns: list[pa.Array], cells: list[str]) -> list[int]:
    """Returns the indices of the rows that equal `cells`."""
    indices: Any = pa.arange(0, len(columns[0]))
    for column, cell in zip(columns, cells, strict=True):
        if len(indices):
            indices = indices.filter(pc.equal(column.take(indices), cell))
    return indices.to_pylist()
