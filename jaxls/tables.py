"""Decodes delimited text as spreadsheets export it, and finds its delimiter. It does not import the trainer."""

import codecs
import contextlib
import csv
import io
import json
import re
from collections import Counter
from typing import NamedTuple

DELIMITERS = "\t;,|"  # in order of precedence
WINDOWS_ENCODING = "Windows-1252"
_SAMPLE_ROW_COUNT = 200
_SAMPLE_CHARACTER_COUNT = 1 << 23
_EXCEL_SEPARATOR_LINE = re.compile(r"sep=.\s*$", re.MULTILINE)
_PADDING_TAB = re.compile(r"(?<=[,;])\t")
_NON_LATIN_WORD = re.compile(rb"[\xa1-\xff]{4}")


class Row(NamedTuple):
    """Holds one record of delimited text."""

    cells: list[str]  # stripped
    line_index: int

    @property
    def filled_count(self) -> int:
        return sum(map(bool, self.cells))


def decode_text(content: bytes | bytearray, *, is_complete: bool = True) -> tuple[str, str]:
    """Returns the text of `content` and its encoding, which is Unicode or else Excel's Windows-1252.

    Raises:
        UnicodeDecodeError: If it is neither. Another script's code page would be misread as Windows-1252.
    """
    try:
        encoding = json.detect_encoding(content)
        return codecs.getincrementaldecoder(encoding)().decode(content, is_complete), encoding
    except UnicodeDecodeError:
        if encoding != "utf-8" or _NON_LATIN_WORD.search(content):
            raise
        return content.decode(WINDOWS_ENCODING), WINDOWS_ENCODING


def sample_lines(text: str) -> list[str]:
    """Returns the first lines of `text`, with their line ends."""
    return io.StringIO(text[:_SAMPLE_CHARACTER_COUNT], newline="").readlines()[: 5 * _SAMPLE_ROW_COUNT]


def parse_sample(lines: list[str], delimiter: str, *, keep_empty_rows: bool = False) -> list[Row]:
    """Returns the first rows in `lines`. A row of empty cells is skipped, unless `keep_empty_rows` is set."""
    reader, line_index = csv.reader(lines, delimiter=delimiter, skipinitialspace=True), 0
    rows: list[Row] = []
    with contextlib.suppress(csv.Error):  # parsing the whole text reports it
        for cells in reader:
            cells = [cell.strip() for cell in cells]
            if (any(cells) or (keep_empty_rows and len(cells) > 1)) and not cells[0].startswith("sep="):
                rows.append(Row(cells, line_index))
            if len(rows) == _SAMPLE_ROW_COUNT:
                break
            line_index = reader.line_num
    return rows


def find_delimiter(lines: list[str], *, allow_spaces: bool) -> str:
    """Returns the delimiter that gives the most rows of one width. Spaces delimit only if nothing else does."""

    def compute_regular_fraction(rows: list[Row]) -> float:
        width_counts = Counter(len(row.cells) for row in rows if len(row.cells) > 1)
        return max(width_counts.values(), default=0) / max(1, len(rows))

    lines = [_PADDING_TAB.sub("", line) for line in lines]
    fractions = {each: compute_regular_fraction(parse_sample(lines, each)) for each in DELIMITERS}
    if fractions[delimiter := max(fractions, key=fractions.__getitem__)] > 1 / 4:
        return delimiter
    rows = parse_sample([line.strip() for line in lines], " ") if allow_spaces else []
    # A first row of one cell is the header of one column.
    is_regular = rows and len(rows[0].cells) > 1 and compute_regular_fraction(rows[1:] or rows) > 3 / 4
    return " " if is_regular else ","


def parse_table(content: bytes, comment_pattern: str | None = None) -> list[list[str]]:
    """Parses a small table.

    Args:
        content: Text that `decode_text` takes.
        comment_pattern: A regular expression for comments to remove.

    Returns:
        Rows of stripped cells, without empty rows, empty leading columns and empty trailing cells.

    Raises:
        ValueError: If `content` cannot be decoded or parsed.
    """
    text, _ = decode_text(content)
    if separator_line := _EXCEL_SEPARATOR_LINE.match(text):
        text = text[separator_line.end() :]
    text = _PADDING_TAB.sub("", re.sub(comment_pattern, "", text) if comment_pattern else text)
    delimiter = find_delimiter(sample_lines(text), allow_spaces=False)
    try:
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
        rows = [cells for row in reader if any(cells := [cell.strip() for cell in row])]
    except csv.Error as error:
        raise ValueError(str(error)) from error
    nonempty_columns = [[index for index, cell in enumerate(row) if cell] for row in rows]
    first_column = min((columns[0] for columns in nonempty_columns), default=0)
    return [row[first_column : columns[-1] + 1] for row, columns in zip(rows, nonempty_columns, strict=True)]
