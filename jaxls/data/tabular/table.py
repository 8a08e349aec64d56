"""Reads a CSV, Parquet or JSON Lines file, or an object such as a DataFrame, into named columns."""

import contextlib
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json
import pyarrow.parquet as pq

from jaxls.data.classes import normalize_class_name
from jaxls.data.sources.table_files import get_table_format
from jaxls.data.tabular.delimited import read_delimited
from jaxls.data.tabular.numbers import is_text
from jaxls.errors import InputError, abbreviate_names

UNNAMED_PREFIX = "Unnamed: "  # as in pandas
_PREVIEW_ROW_COUNT = 200
_MAX_MEMORY_FRACTION = 0.1  # parsing and encoding hold several copies
_CELL_BYTES = 4


class Table(NamedTuple):
    """Holds columns of equal length."""

    name: str  # for messages
    columns: dict[str, pa.Array]
    has_header: bool = True  # without one, the columns are named "1", "2", ...
    image_columns: tuple[str, ...] = ()  # of encoded images, which are not read; `columns` has their file names
    class_names: Mapping[str, list[str]] = {}  # of each Hugging Face `ClassLabel`; `columns` has names, not indices

    @property
    def row_count(self) -> int:
        """The number of rows."""
        return len(next(iter(self.columns.values()), ()))

    def find_column(self, name: str) -> str | None:
        """Returns the column called `name`, ignoring case and spacing unless a column matches exactly."""
        if name in self.columns:
            return name
        return next((column for column in self.columns if _simplify(column) == _simplify(name)), None)

    def require_column(self, name: str, reason: str) -> str:
        """Returns the result of `find_column`, or raises `InputError` with the `reason` why it is required."""
        if (column := self.find_column(name)) is None:
            raise InputError(
                f"{self.name} has no column {name!r} ({reason}); it has {abbreviate_names([*self.columns])}"
            )
        return column

    def get_cells(self, name: str) -> list[str]:
        """Returns a column as strings, which are empty for missing values."""
        return convert_to_text(self.columns[name], f"column {name!r} of {self.name}").to_pylist()

    def take(self, rows: np.ndarray) -> Table:
        """Returns the table of the given row indices."""
        if np.array_equal(rows, np.arange(self.row_count)):
            return self
        return self._replace(columns={name: column.take(rows) for name, column in self.columns.items()})


def read_table(path: Path, *, preview: bool = False) -> Table:
    """Returns the table in a file. With `preview`, only its first rows are read."""
    table_format = get_table_format(path)
    with wrap_read_errors(path):
        if table_format == "parquet":
            return _read_parquet(path, preview)
        if table_format == "jsonl":
            with pa.input_stream(path) as stream:
                check_size(path, path.stat().st_size)
                reader = pyarrow.json.open_json(stream) if preview else None
                return convert_to_table(
                    reader.read_next_batch() if reader else pyarrow.json.read_json(stream), str(path)
                )
        header, columns = read_delimited(path, _get_max_bytes(), preview=preview)
    is_used = [
        bool(header and header[index]) or pc.any(pc.not_equal(column, "")).as_py()
        for index, column in enumerate(columns)
    ]
    columns = [column for column, used in zip(columns, is_used, strict=True) if used]
    if header is None:
        return Table(str(path), {str(number): column for number, column in enumerate(columns, 1)}, has_header=False)
    names = [name for name, used in zip(header, is_used, strict=True) if used]
    names[0] = names[0].removeprefix("# ")  # from np.savetxt
    return Table(str(path), dict(zip(_make_unique(names), columns, strict=True)))


def convert_to_table(source: Any, name: str) -> Table:
    """Returns a DataFrame, an Arrow table or a mapping of columns as a `Table` called `name`."""
    try:
        if hasattr(source, "items"):  # pandas marks missing strings with NaN
            source = {str(key): pa.array(values, from_pandas=True) for key, values in source.items()}
        table = pa.table(source)
    except (pa.ArrowException, TypeError, ValueError) as error:
        raise InputError(f"{name} must be a table: a DataFrame, a dict of columns or a file ({error})") from error
    columns = [column.combine_chunks() for column in table.columns]
    columns = [pc.utf8_trim_whitespace(column) if is_text(column) else column for column in columns]
    return Table(name, dict(zip(_make_unique(table.column_names), columns, strict=True)))


def concatenate_tables(tables: Sequence[Table]) -> Table:
    """Returns the rows of all `tables`, with the columns and metadata of the first."""
    first, columns = tables[0], {}
    for name in first.columns:
        parts = [table.columns[table.require_column(name, f"{first.name} has it")] for table in tables]
        if len({part.type for part in parts}) > 1:
            parts = [convert_to_text(part, f"column {name!r} of {first.name}") for part in parts]
        columns[name] = pa.concat_arrays(parts) if len(parts) > 1 else parts[0]
    return first._replace(columns=columns)


def convert_to_text(column: pa.Array, description: str) -> pa.Array:
    """Returns `column` as strings, which are empty for missing values."""
    try:
        return column.cast(pa.large_string()).fill_null("")
    except pa.ArrowException as error:
        raise InputError(f"{description} must have one number or string in each row, not {column.type}") from error


def normalize_cells(cells: pa.Array) -> pa.Array:
    """Returns strings in Unicode NFC form, with one space for each run of spaces and invisible characters."""
    cells = pc.replace_substring_regex(pc.utf8_normalize(cells, "NFC"), r"[\p{Z}\p{Cc}\x{200b}\x{feff}]+", " ")
    return pc.utf8_trim_whitespace(cells)


def has_image_column(file: IO[bytes], path: Path) -> bool:
    """Returns whether the open Parquet `file`, which errors call `path`, has a column of encoded images."""
    with wrap_read_errors(path):
        return bool(_list_image_columns(pq.read_schema(file)))


def _list_image_columns(schema: pa.Schema) -> tuple[str, ...]:
    """Returns the columns of bytes, or of the `bytes` and `path` pairs that Hugging Face's `Image` feature stores."""
    return tuple(
        field.name
        for field in schema
        if field.type in (pa.binary(), pa.large_binary())
        or (pa.types.is_struct(field.type) and "bytes" in field.type.names)
    )


def check_size(path: Path, byte_count: int) -> None:
    """Raises `InputError` if `byte_count` bytes of the file at `path` are too many to hold in memory."""
    if byte_count > _get_max_bytes():
        raise InputError(f"{path} unpacks to over {_get_max_bytes() / 1e9:.1f} GB, the limit for this machine's memory")


@contextlib.contextmanager
def wrap_read_errors(path: Path) -> Iterator[None]:
    """Converts pyarrow's errors about the file at `path` to `InputError`."""
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"cannot read {path}: {str(error).strip().partition(chr(10))[0][:200]}") from error


def _get_max_bytes() -> int:
    return int(_MAX_MEMORY_FRACTION * psutil.virtual_memory().total)


def _read_parquet(path: Path, preview: bool) -> Table:
    with pq.ParquetFile(path) as file:
        schema = file.schema_arrow
        image_columns = _list_image_columns(schema)
        leaf_paths = [column.path for column in file.schema]
        name_paths = [f"{name}.path" for name in image_columns if f"{name}.path" in leaf_paths]
        selected = [name for name in schema.names if name not in image_columns] + name_paths
        if preview:
            content = next(file.iter_batches(_PREVIEW_ROW_COUNT, columns=selected), schema.empty_table())
        else:
            indices = [index for index, leaf in enumerate(leaf_paths) if leaf.split(".")[0] not in image_columns]
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            chunks = (group.column(index) for group in groups for index in indices)
            check_size(
                path, sum(max(chunk.total_uncompressed_size, _CELL_BYTES * chunk.num_values) for chunk in chunks)
            )
            content = file.read(selected)
    table = convert_to_table(content, str(path))
    columns, class_names = dict(table.columns), _read_class_names(schema)
    for name in image_columns:
        has_names = f"{name}.path" in name_paths
        columns[name] = pc.struct_field(columns[name], "path") if has_names else pa.nulls(content.num_rows, pa.string())
    class_names = {
        name: names
        for name, names in class_names.items()
        if name in columns and pa.types.is_integer(columns[name].type)
    }
    for name, names in class_names.items():  # -1 marks a withheld label
        columns[name] = pa.array(names, pa.string()).take(pc.if_else(pc.less(columns[name], 0), None, columns[name]))
    return table._replace(columns=columns, image_columns=image_columns, class_names=class_names)


def _read_class_names(schema: pa.Schema) -> dict[str, list[str]]:
    with contextlib.suppress(KeyError, TypeError, ValueError, AttributeError):  # it is not from Hugging Face
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return {
            name: _make_unique([str(class_name) for class_name in feature["names"]])
            for name, feature in features.items()
            if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
        }
    return {}


def _make_unique(names: Sequence[str]) -> list[str]:
    unique_names: dict[str, None] = {}
    for index, name in enumerate(map(normalize_class_name, names)):
        name = name or f"{UNNAMED_PREFIX}{index}"
        unique_names[f"{name}.{index}" if name in unique_names else name] = None
    return list(unique_names)


def _simplify(name: str) -> str:
    return "".join(normalize_class_name(name).casefold().replace("_", " ").split())
