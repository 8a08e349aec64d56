"""Named columns of equal length, from a file or from an object such as a DataFrame."""

import contextlib
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from jaxls.data.classes import normalize_class_name, simplify_name
from jaxls.data.tabular.numbers import is_text
from jaxls.errors import InputError, abbreviate_names

UNNAMED_PREFIX = "Unnamed: "  # as in pandas
_MAX_MEMORY_FRACTION = 0.1  # parsing and encoding hold several copies


class Table(NamedTuple):
    """Holds columns of equal length."""

    name: str  # for messages
    columns: dict[str, pa.Array]
    has_header: bool = True  # without one, the columns are named "1", "2", ... by their position
    image_columns: tuple[str, ...] = ()  # of encoded images, which are not read; `columns` has their file names
    class_names: Mapping[str, list[str]] = {}  # of each Hugging Face `ClassLabel`; `columns` has names, not indices
    categorical_columns: tuple[str, ...] = ()  # which the file declares as such, whatever their type
    delimiter: str | None = None
    field_count: int = 0  # in each row of delimited text, with the empty columns that are left out
    notes: tuple[str, ...] = ()  # messages for the user about how the file was read

    @property
    def row_count(self) -> int:
        """The number of rows."""
        return len(next(iter(self.columns.values()), ()))

    def find_column(self, name: str) -> str | None:
        """Returns the column called `name`, ignoring case and spacing unless a column matches exactly."""
        if name in self.columns:
            return name
        return next((column for column in self.columns if simplify_name(column) == simplify_name(name)), None)

    def require_column(self, name: str, reason: str) -> str:
        """Returns the result of `find_column`, or raises `InputError` with the `reason` why it is required."""
        if (column := self.find_column(name)) is None:
            raise InputError(
                f"{self.name} has no column {name!r} ({reason}); it has {abbreviate_names([*self.columns])}"
            )
        return column

    def describe_column(self, name: str) -> str:
        """Returns what messages call a column."""
        return f"column {name!r} of {self.name}"

    def get_cells(self, name: str) -> list[str]:
        """Returns a column as strings, which are empty for missing values."""
        return convert_to_text(self.columns[name], self.describe_column(name)).to_pylist()

    def take(self, rows: np.ndarray) -> Table:
        """Returns the table of the given row indices."""
        if np.array_equal(rows, np.arange(self.row_count)):
            return self
        return self._replace(columns={name: column.take(rows) for name, column in self.columns.items()})

    def drop_columns(self, names: Collection[str | None]) -> Table:
        """Returns the table without the columns in `names`."""
        return self._replace(columns={name: column for name, column in self.columns.items() if name not in names})


def convert_to_table(source: Any, name: str) -> Table:
    """Returns a DataFrame, an Arrow table or a mapping of columns as a `Table` called `name`."""
    try:
        if hasattr(source, "items"):
            pairs = [(str(key), values) for key, values in source.items()]
            source = pa.table([_convert_to_column(values) for _, values in pairs], [key for key, _ in pairs])
        table = pa.table(source)
    except (pa.ArrowException, TypeError, ValueError) as error:
        raise InputError(f"{name} must be a table: a DataFrame, a dict of columns or a file ({error})") from error
    columns = dict(zip(make_unique(table.column_names), table.columns, strict=True))
    categorical_names = tuple(key for key, column in columns.items() if pa.types.is_dictionary(column.type))
    return Table(
        name, {key: _simplify_type(each) for key, each in columns.items()}, categorical_columns=categorical_names
    )


def _convert_to_column(values: Any) -> pa.Array:
    """Takes NaN for a missing value, as pandas does, and converts values of mixed types to text."""
    if (
        getattr(getattr(values, "dtype", None), "name", None) == "category"
        and values.dtype.categories.dtype.kind == "O"
    ):
        values = values.map(str, na_action="ignore").astype("category")  # such as the intervals of `pandas.cut`
    try:
        return pa.array(values, from_pandas=True)
    except pa.ArrowInvalid, pa.ArrowTypeError, OverflowError:
        if getattr(values, "ndim", 1) != 1:
            raise
        is_missing = (value is None or (isinstance(value, float) and math.isnan(value)) for value in values)
        return pa.array([None if missing else str(value) for value, missing in zip(values, is_missing, strict=True)])


def _simplify_type(chunks: pa.ChunkedArray) -> pa.Array:
    if pa.types.is_dictionary(chunks.type):
        chunks = pa.chunked_array(
            [each.dictionary.cast(_replace_view(each.dictionary.type)).take(each.indices) for each in chunks.chunks],
            _replace_view(chunks.type.value_type),
        )
    column = chunks.cast(_replace_view(chunks.type)).combine_chunks()
    return pc.utf8_trim_whitespace(column) if is_text(column) else column


def _replace_view(data_type: pa.DataType) -> pa.DataType:
    """Polars holds strings as views, which few compute functions take."""
    return pa.large_string() if pa.types.is_string_view(data_type) else data_type


def concatenate_tables(tables: Sequence[Table], optional_names: Collection[str] = ()) -> Table:
    """Returns the rows of all `tables`, with the columns of the first. The others may lack `optional_names`."""
    first, columns = tables[0], {}
    for name, first_part in first.columns.items():
        parts = [
            pa.nulls(table.row_count, first_part.type)
            if name in optional_names and not table.find_column(name)
            else table.columns[table.require_column(name, f"{first.name} has it")]
            for table in tables
        ]
        if len({part.type for part in parts}) > 1:
            if name in optional_names and any(pa.types.is_nested(part.type) for part in parts):
                continue
            parts = [convert_to_text(part, first.describe_column(name)) for part in parts]
        columns[name] = pa.concat_arrays(parts) if len(parts) > 1 else parts[0]
    return first._replace(columns=columns, notes=tuple(note for table in tables for note in table.notes))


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


def make_unique(names: Sequence[str]) -> list[str]:
    """Returns `names` with a name for each empty one, and with the index after each repeated one."""
    unique_names: dict[str, None] = {}
    for index, name in enumerate(map(normalize_class_name, names)):
        name = name or f"{UNNAMED_PREFIX}{index}"
        unique_names[f"{name}.{index}" if name in unique_names else name] = None
    return list(unique_names)


def has_image_column(file: IO[bytes], path: Path) -> bool:
    """Returns whether the open Parquet `file`, which errors call `path`, has a column of encoded images."""
    with wrap_read_errors(path):
        return bool(list_image_columns(pq.read_schema(file)))


def list_image_columns(schema: pa.Schema) -> tuple[str, ...]:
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
def wrap_read_errors(path: Path, *error_types: type[Exception]) -> Iterator[None]:
    """Converts pyarrow's errors about the file at `path`, and other `error_types`, to `InputError`."""
    try:
        yield
    except (pa.ArrowException, OSError, *error_types) as error:
        raise InputError(f"cannot read {path}: {str(error).strip().partition(chr(10))[0][:200]}") from error


def _get_max_bytes() -> int:
    return int(_MAX_MEMORY_FRACTION * psutil.virtual_memory().total)
