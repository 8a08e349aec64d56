"""What a run infers about its table and stores in run.json, so that prediction infers nothing. It needs no pyarrow."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal

import xxhash

type ColumnKind = Literal["number", "date", "category"]


@dataclasses.dataclass(frozen=True)
class ColumnSchema:
    """Describes one feature column. Field names are the stored keys."""

    name: str
    kind: ColumnKind
    size: int = 1  # the count of numbers in each cell of a number or a date
    decimal_mark: str | None = None  # of numbers that were read from text, if the table shows it
    missing_cells: list[str] = dataclasses.field(default_factory=list)  # words that are common among its numbers
    date_format: str | None = None  # as `strptime` takes it
    has_indicator: bool = False  # whether a feature marks its missing numbers
    categories: list[str] = dataclasses.field(default_factory=list)  # "" stands for a missing value


@dataclasses.dataclass(frozen=True)
class TableSchema:
    """Describes a table and its encoding. Field names are the stored keys; a run of format 2 has only `columns`."""

    columns: list[ColumnSchema]  # numbers and dates, and then categories
    column_names: list[str] = dataclasses.field(default_factory=list)  # of all columns, in the table's order
    label_column: str | None = None
    group_column: str | None = None
    has_header: bool | None = None  # `None` if the run did not store its dialect
    field_count: int = 0  # in each row of delimited text
    delimiter: str | None = None
    decimal_mark: str | None = None

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> TableSchema:
        """Takes the `table_encoding` of a dataset or a run."""
        return cls(**{**content, "columns": [ColumnSchema(**column) for column in content["columns"]]})

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def compute_fingerprints(self) -> dict[str, str]:
        """Returns hashes of all that is not fitted to the training rows, keyed by their descriptions in errors."""
        types = [(column.name, column.kind, column.size, column.date_format) for column in self.columns]
        parts = {
            "the table's columns": (types, self.label_column, self.group_column),
            "the table's dialect": (self.has_header, self.delimiter, self.decimal_mark),
        }
        return {name: xxhash.xxh3_64_hexdigest(ascii(part).encode()) for name, part in parts.items()}


def list_features(table_encoding: Mapping[str, Any] | None) -> list[tuple[Any, ...]]:
    """Returns values that are equal for two tables whose vectors have the same meaning, whatever their dialects."""
    columns = TableSchema.from_json(table_encoding).columns if table_encoding else []
    return [(each.name, each.kind, each.size, each.has_indicator, each.categories) for each in columns]
