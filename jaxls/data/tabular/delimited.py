"""Parses delimited text of any size, as spreadsheets and scripts write it, into columns of strings."""

import contextlib
import csv
import io
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from jaxls.data.classes import simplify_name
from jaxls.data.tabular.header import count_title_rows, is_header, omits_row_names
from jaxls.data.tabular.schema import TableSchema
from jaxls.errors import InputError
from jaxls.tables import DELIMITERS, Row, find_delimiter, parse_sample, sample_lines

_BLOCK_BYTES = 1 << 24
# A quoted cell has swallowed rows if its lines have this many delimiters, each line as many as a row.
_MIN_SWALLOWED_DELIMITER_COUNT = 6


class DelimitedTable(NamedTuple):
    """Holds the stripped cells of each column."""

    header: list[str] | None
    columns: list[pa.Array]
    delimiter: str
    skipped_counts: dict[str, int]  # of rows, by their description


class _QuoteError(InputError):
    """A quote is misplaced or unclosed."""


def parse_delimited(
    text: str, path: Path, *, preview: bool = False, schema: TableSchema | None = None
) -> DelimitedTable:
    """Returns the table in `text`, which errors call `path`.

    Args:
        text: The content of a file.
        path: The file.
        preview: Parses only the first rows.
        schema: That of a run, if these are rows to classify. It decides the header, and rows of empty cells are kept.
    """
    lines = sample_lines(text)
    delimiter, rows, has_header = (schema and _match_layout(lines, schema)) or _infer_layout(lines)
    if not rows:
        return DelimitedTable(None, [], delimiter, {})
    first_row = rows[0]
    header = first_row.cells if has_header else None
    width = len(header) if header else statistics.mode(len(row.cells) for row in rows)
    # In a comma-separated file without quotes, longer rows may as well have decimal commas.
    if header and omits_row_names(rows) and (delimiter != "," or lines[first_row.line_index].startswith('"')):
        header, width = ["", *header], width + 1
    text = text[sum(map(len, lines[: first_row.line_index])) :]
    if preview:
        columns = [pa.array(cells) for cells in zip(*(_pad(row.cells, width) for row in rows), strict=True)]
    else:
        columns = _parse_columns(text, delimiter, width, path, first_row.line_index, keeps_empty_lines=bool(schema))
    empty_rows = [] if schema else _match_rows(columns, [""] * width)
    header_rows = sorted({0, *_match_rows(columns, _pad(first_row.cells, width))}) if header else []
    skipped_counts = {
        "above the table": sum(bool(line.strip()) for line in lines[: first_row.line_index]),
        "empty": len(empty_rows),
        "repeating the header": len(header_rows[1:]),  # as concatenated files do
    }
    return DelimitedTable(header, _drop_rows(columns, sorted({*empty_rows, *header_rows})), delimiter, skipped_counts)


def _infer_layout(lines: list[str]) -> tuple[str, list[Row], bool]:
    """Returns the delimiter, the first rows of the table, and whether they begin with a header."""
    delimiter = find_delimiter(lines, allow_spaces=True)
    if not (rows := parse_sample(lines, delimiter)):
        return delimiter, [], False
    rows = rows[count_title_rows(rows) :]
    return delimiter, rows, (omits_row_names(rows) and delimiter != ",") or is_header(rows)


def _match_layout(lines: list[str], schema: TableSchema) -> tuple[str, list[Row], bool] | None:
    """Like `_infer_layout`, for a table that has the columns of `schema`. Returns `None` if no row names them."""
    if schema.has_header is None:
        return None
    names = {simplify_name(column.name) for column in schema.columns}
    for delimiter in dict.fromkeys((schema.delimiter or ",", *DELIMITERS, " ")):
        rows = parse_sample(lines, delimiter, keep_empty_rows=not schema.has_header)
        for index, row in enumerate(rows):
            if not schema.has_header and len(row.cells) >= len(names):
                return delimiter, rows[index:], False
            if schema.has_header and names <= {simplify_name(cell.removeprefix("# ")) for cell in row.cells}:
                return delimiter, rows[index:], True
    return None


def _parse_columns(
    text: str, delimiter: str, width: int, path: Path, line_offset: int, *, keeps_empty_lines: bool
) -> list[pa.Array]:
    names = list(map(str, range(width)))

    def parse(content: str) -> list[pa.Array]:
        table = pyarrow.csv.read_csv(
            pa.py_buffer(content.encode()),
            pyarrow.csv.ReadOptions(column_names=names, block_size=_BLOCK_BYTES),
            pyarrow.csv.ParseOptions(delimiter=delimiter, newlines_in_values=True),
            pyarrow.csv.ConvertOptions(check_utf8=False, column_types=dict.fromkeys(names, pa.large_string())),
        )
        return [pc.utf8_trim_whitespace(column).combine_chunks() for column in table.columns]

    def normalize_rows(quoting: Any) -> str:
        output = io.StringIO()
        records = _iterate_records(text, delimiter, width, quoting, path, line_offset)
        rows = (
            _pad(cells, width)
            for cells in records
            if len(cells) > 1 or any(cells) or (keeps_empty_lines and width == 1)
        )
        csv.writer(output, delimiter=delimiter).writerows(rows)
        return output.getvalue()

    # pyarrow requires rows of one width and no space before a quote, and it reads on after a stray quote.
    if delimiter != " " and width > 1 and f'{delimiter} "' not in text and (quote_count := text.count('"')) % 2 == 0:
        with contextlib.suppress(pa.ArrowInvalid):
            columns = parse(text)
            if not quote_count or not any(pc.match_substring_regex(each, "[\r\n]").true_count for each in columns):
                return columns
    try:
        return parse(normalize_rows(csv.QUOTE_MINIMAL))
    except _QuoteError:
        if delimiter != "\t":
            raise
        return parse(normalize_rows(csv.QUOTE_NONE))  # most programs that write tabs do not quote


def _iterate_records(
    text: str, delimiter: str, width: int, quoting: Any, path: Path, line_offset: int
) -> Iterator[list[str]]:
    """Yields the cells of each row, of which at most `width` are not empty."""
    lines = io.StringIO(text, newline="").readlines()
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True, quoting=quoting)
    start = 0

    def describe_line() -> str:
        return f"line {line_offset + start + 1:,} of {path}"

    try:
        for cells in reader:
            if (line_count := reader.line_num - start) > 1 and (
                delimiter == "\t" or line_count * (width - 1) >= _MIN_SWALLOWED_DELIMITER_COUNT
            ):
                record_lines = lines[start : reader.line_num]
                if all(line.count(delimiter) >= width - 1 > 0 for line in record_lines if line.strip()):
                    raise csv.Error(f"it joins {line_count:,} rows")
            if delimiter == "\t" and any(cells[width:]) and sum(map(bool, cells)) == width:  # tabs that align columns
                cells = list(filter(None, cells))
            if any(map(str.strip, cells[width:])):
                raise InputError(
                    f"{describe_line()} has {len(cells)} cells, but the table has {width} columns; "
                    f"name every column, and quote cells that contain {delimiter!r}"
                )
            yield list(map(_remove_quotes, cells)) if quoting == csv.QUOTE_NONE else cells
            start = reader.line_num
    except csv.Error as error:
        raise _QuoteError(f"{describe_line()} has a misplaced or unclosed quote ({error})") from error


def _remove_quotes(cell: str) -> str:
    return cell[1:-1] if len(cell) > 1 and cell[0] == cell[-1] == '"' else cell


def _pad(cells: list[str], width: int) -> list[str]:
    return cells[:width] + [""] * (width - len(cells))


def _match_rows(columns: list[pa.Array], cells: list[str]) -> list[int]:
    """Returns the indices of the rows that equal `cells`."""
    indices: Any = pa.arange(0, len(columns[0]))
    for column, cell in zip(columns, cells, strict=True):
        if len(indices):
            indices = indices.filter(pc.equal(column.take(indices), cell))
    return indices.to_pylist()


def _drop_rows(columns: list[pa.Array], rows: list[int]) -> list[pa.Array]:
    if rows == list(range(len(rows))):
        return [column[len(rows) :] for column in columns]
    is_kept = pc.invert(pc.is_in(pa.arange(0, len(columns[0])), pa.array(rows)))
    return [column.filter(is_kept) for column in columns]
