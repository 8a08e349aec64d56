"""Parses small delimited text files as spreadsheets export them. It does not import the trainer."""

import csv
import io
import json
import re

_QUOTED_CELL = re.compile(r'"[^"]*"')
_EXCEL_SEPARATOR_LINE = re.compile(r"sep=.\s*$", re.MULTILINE)


def parse_table(content: bytes, comment_pattern: str | None = None) -> list[list[str]]:
    """Parses a table whose delimiter is a tab, a semicolon or a comma, in that order of precedence.

    Args:
        content: UTF-8 or UTF-16 text.
        comment_pattern: A regular expression for comments to remove.

    Returns:
        Rows of stripped cells, without empty rows, empty leading columns and empty trailing cells.

    Raises:
        ValueError: If `content` cannot be decoded or parsed.
    """
    text = content.decode(json.detect_encoding(content))
    if separator_line := _EXCEL_SEPARATOR_LINE.match(text):
        text = text[separator_line.end() :]
    text = re.sub(r"(?<=[,;])\t", "", re.sub(comment_pattern, "", text) if comment_pattern else text)
    unquoted_lines = [line.strip() for line in _QUOTED_CELL.sub("x", text).splitlines()]
    # A title, or a file name with a semicolon in it, must not determine the delimiter.
    delimiter = next(
        (
            candidate
            for candidate in "\t;"
            if 2 * sum(candidate in line for line in unquoted_lines) >= sum(map(bool, unquoted_lines))
        ),
        ",",
    )
    try:
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
        rows = [cells for row in reader if any(cells := [cell.strip() for cell in row])]
    except csv.Error as error:
        raise ValueError(str(error)) from error
    nonempty_columns = [[index for index, cell in enumerate(row) if cell] for row in rows]
    first_column = min((columns[0] for columns in nonempty_columns), default=0)
    return [row[first_column : columns[-1] + 1] for row, columns in zip(rows, nonempty_columns, strict=True)]
