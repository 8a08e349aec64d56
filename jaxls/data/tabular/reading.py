"""Reads a table from delimited text, a spreadsheet, JSON Lines or Parquet."""

import csv
import io
import json
import zipfile
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from jaxls.data.sources.table_files import get_table_format, parse_partitions
from jaxls.data.tabular.delimited import parse_delimited
from jaxls.data.tabular.parquet import read_parquet
from jaxls.data.tabular.schema import TableSchema
from jaxls.data.tabular.table import Table, check_size, convert_to_table, make_unique, wrap_read_errors
from jaxls.errors import InputError, abbreviate_names
from jaxls.tables import WINDOWS_ENCODING, decode_text

_PREVIEW_BYTES = 1 << 21
_PREVIEW_ROW_COUNT = 200


def read_table(
    path: Path, *, root: Path | None = None, preview: bool = False, schema: TableSchema | None = None, version: int = 2
) -> Table:
    """Returns the table in a file.

    Args:
        path: The file.
        root: The dataset's directory. Directories such as year=2024 between it and the file become columns.
        preview: Reads only the first rows.
        schema: That of a run, if these are rows to classify.
        version: `DataRules.table_version`. Without a header, version 1 numbers only the columns that are not empty.
    """
    with wrap_read_errors(path):
        table = _read_file(path, preview, schema)
    if version == 1 and not table.has_header:
        used_columns = filter(_has_cells, table.columns.values())
        return table._replace(columns={str(number): column for number, column in enumerate(used_columns, 1)})
    partitions = {
        name: pa.repeat(pa.scalar(value, pa.large_string()), table.row_count)
        for name, value in (parse_partitions(path, root) if root and version > 1 else {}).items()
    }
    return table._replace(
        columns=table.columns | {name: partitions[name] for name in partitions if name not in table.columns}
    )


def _read_file(path: Path, preview: bool, schema: TableSchema | None) -> Table:
    table_format = get_table_format(path)
    if table_format == "parquet":
        return read_parquet(path, preview=preview)
    text, notes = _read_sheet(path) if table_format == "spreadsheet" else _read_text(path, preview)
    if table_format == "jsonl":
        return _parse_json_lines(text, path, preview)._replace(notes=notes)
    header, columns, delimiter, skipped_counts = parse_delimited(text, path, preview=preview, schema=schema)
    if counts := [f"{count:,} {reason}" for reason, count in skipped_counts.items() if count]:
        notes += (f"Rows skipped in {path}: {', '.join(counts)}",)
    used_indices = [index for index, column in enumerate(columns) if (header and header[index]) or _has_cells(column)]
    table = Table(str(path), {}, header is not None, delimiter=delimiter, field_count=len(columns), notes=notes)
    if header is None:
        # An empty column keeps its position, so that the same field has the same name in every file.
        indices = range(min(used_indices, default=0), max(used_indices, default=-1) + 1)
        indices = range(len(columns)) if schema else indices
        return table._replace(columns={str(index + 1): columns[index] for index in indices})
    names = [header[index] for index in used_indices]
    names[0] = names[0].removeprefix("# ")  # from np.savetxt
    return table._replace(columns=dict(zip(make_unique(names), (columns[each] for each in used_indices), strict=True)))


def _has_cells(column: pa.Array) -> bool:
    return bool(pc.any(pc.not_equal(column, "")).as_py())


def _read_text(path: Path, preview: bool) -> tuple[str, tuple[str, ...]]:
    """Returns the text of an optionally compressed file, and notes for the user."""
    content = bytearray()
    check_size(path, path.stat().st_size)
    with pa.input_stream(path) as stream:
        while not (preview and content) and (block := stream.read(_PREVIEW_BYTES)):
            content += block
            check_size(path, len(content))
    is_complete = not preview or len(content) < _PREVIEW_BYTES
    try:
        text, encoding = decode_text(content, is_complete=is_complete)
    except UnicodeDecodeError as error:
        line_number = content.count(b"\n", 0, error.start) + 1
        raise InputError(f"line {line_number:,} of {path} is not Unicode text; save the file as CSV UTF-8") from error
    notes = (f"{path} is not Unicode text, and is read as {encoding}",) if encoding == WINDOWS_ENCODING else ()
    return text if is_complete else text[: text.rfind("\n") + 1] or text, notes


def _read_sheet(path: Path) -> tuple[str, tuple[str, ...]]:
    """Returns the visible sheet with the most cells as tab-separated text, and notes for the user."""
    import python_calamine as calamine

    with wrap_read_errors(path, calamine.CalamineError, zipfile.BadZipFile):
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                check_size(path, sum(member.file_size for member in archive.infolist()))
        with calamine.CalamineWorkbook.from_path(path) as workbook:
            sheets = [
                workbook.get_sheet_by_name(each.name, load_merged_cells=False)
                for each in workbook.sheets_metadata
                if each.visible == calamine.SheetVisibleEnum.Visible and each.typ == calamine.SheetTypeEnum.WorkSheet
            ]
    if not (sheets := [sheet for sheet in sheets if sheet.height]):
        return "", ()
    sheet, output = max(sheets, key=lambda each: each.height * each.width), io.StringIO()
    csv.writer(output, delimiter="\t").writerows(map(_format_cell, row) for row in sheet.to_python())
    other_names = abbreviate_names([each.name for each in sheets if each is not sheet], 200)
    return output.getvalue(), (f"Sheet {sheet.name} of {path} is read; ignored sheets: {other_names}",) * bool(
        other_names
    )


def _format_cell(value: Any) -> str:
    """A spreadsheet stores an integer as a float. The exponent keeps 4.125 from being read as grouped digits."""
    if isinstance(value, float):
        text = repr(value)
        return text.removesuffix(".0") + "e0" * (text[-4:-3] == "." and "e" not in text)
    return " ".join(str(value).split())


def _parse_json_lines(text: str, path: Path, preview: bool) -> Table:
    """Python's parser takes NaN and fields of mixed types, which pyarrow's refuses."""
    records: list[Any] = []
    for line_number, line in enumerate(io.StringIO(text, newline=""), 1):
        if preview and len(records) == _PREVIEW_ROW_COUNT:
            break
        try:
            records += [json.loads(line)] if line.strip() else []
            if records and not isinstance(records[-1], dict):
                raise ValueError(f"it is a {type(records[-1]).__name__}")
        except (ValueError, RecursionError) as error:
            raise InputError(f"line {line_number:,} of {path} is not a JSON object: {error}") from error
    names = dict.fromkeys(name for record in records for name in record)
    check_size(path, 8 * len(names) * len(records))
    return convert_to_table({name: [record.get(name) for record in records] for name in names}, str(path))
