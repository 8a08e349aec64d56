"""Joins the tables of a dataset, and separates their labels, splits and groups from the other columns."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from jaxls.data.classes import sort_class_names
from jaxls.data.column_flags import GROUP_NOTE, ColumnFlags, split_names
from jaxls.data.sources.layout import SPLITS, parse_split_name
from jaxls.data.sources.source import LoadOptions
from jaxls.data.tabular.columns import find_split_column, select_label_columns
from jaxls.data.tabular.identifiers import find_group_column, find_name_column, is_identifier, read_groups
from jaxls.data.tabular.labels import check_class_names, read_labels
from jaxls.data.tabular.numbers import MISSING_NUMBER_CELLS
from jaxls.data.tabular.reading import read_table
from jaxls.data.tabular.table import Table, concatenate_tables, convert_to_text
from jaxls.errors import InputError, abbreviate_names


class TableSource(NamedTuple):
    """Holds one file of a dataset, or one table in memory."""

    split: str
    path: Path
    table: Table


class LabeledTable(NamedTuple):
    """Holds the N labeled rows of all files, ordered by split."""

    table: Table  # without the columns of labels and splits
    column_names: list[str]  # of the first file, with those columns
    split_sizes: dict[str, int]  # "train" first
    label_column: str
    label_names: np.ndarray  # (N,) class names
    class_names: list[str]
    group_column: str | None
    groups: np.ndarray | None  # (N,) ids
    paths: list[Path]
    path_ids: np.ndarray  # (N,) indices into `paths`
    row_indices: np.ndarray  # (N,) in each row's own file
    notes: tuple[str, ...]

    def get_names(self) -> np.ndarray:
        """Returns (N,) names: the values of the id column, or else the row indices."""
        name = find_name_column(self.table.take(np.arange(self.split_sizes["train"])))
        return self.row_indices if name is None else np.array(self.table.get_cells(name), object)


def read_labeled_table(
    paths_by_split: Mapping[str, Sequence[Path]],
    options: LoadOptions,
    file_column: str | None,
    *,
    root: Path | None = None,
    test_columns: Collection[str] = (),
    class_names: Collection[str] = (),
) -> LabeledTable:
    """Returns the labeled rows of the files of "train" and then of any other split.

    Args:
        paths_by_split: The files.
        options: The flags.
        file_column: The column of images, if any.
        root: The directory of a partitioned table.
        test_columns: The columns of a test table that is not among the files.
        class_names: The classes, if they are known from elsewhere.
    """
    version = options.decoding.rules.table_version
    sources = [
        TableSource(split, path, read_table(path, root=root, version=version))
        for split, paths in paths_by_split.items()
        for path in paths
    ]
    first, last = sources[0].table, sources[-1]
    if not any(source.table.row_count for source in sources if source.split == "train"):
        raise InputError(f"{first.name} has no rows")
    if options.label_column:
        label_columns = [first.require_column(options.label_column, "--label_column")]
    else:
        test_columns = last.table.columns if last.split != "train" and first.has_header else test_columns
        label_columns = select_label_columns(first, file_column, test_columns, class_names)
    return join_tables(sources, label_columns, options.column_flags, version, file_column, class_names)


def join_tables(
    sources: Sequence[TableSource],
    label_columns: list[str],
    flags: ColumnFlags,
    version: int,
    file_column: str | None = None,
    class_names: Collection[str] = (),
) -> LabeledTable:
    """Returns the labeled rows of `sources`. Rows and held-out files without labels are dropped and noted."""
    first = sources[0].table
    is_labeled = [each.split == "train" or _has_labels(each.table, first, label_columns) for each in sources]
    notes = [f"Label column: {abbreviate_names(label_columns)}"]
    notes += [
        f"Ignored unlabeled split: {each.path}" for each, kept in zip(sources, is_labeled, strict=True) if not kept
    ]
    splits, paths, tables = zip(*(each for each, kept in zip(sources, is_labeled, strict=True) if kept), strict=True)
    feature_names = {
        *resolve_columns(first, flags, "feature_columns"),
        *resolve_columns(first, flags, "categorical_columns"),
    }
    ignored_names = resolve_columns(first, flags, "ignore_columns")
    table = concatenate_tables(tables, _list_optional_columns(first, flags, file_column, label_columns))
    notes += table.notes
    path_ids = np.repeat(np.arange(len(tables)), [each.row_count for each in tables])
    row_indices = np.concatenate([np.arange(each.row_count) for each in tables])
    values, value_ids, markers = read_labels(table, label_columns, flags.missing_labels, version)
    has_label = np.array(values)[value_ids] != ""
    split_ids = np.array([SPLITS.index(split) for split in splits])[path_ids]
    candidates = table.drop_columns({*label_columns, *feature_names, *ignored_names})
    split_column = find_split_column(candidates, by_values=version > 1)
    if set(splits) != {"train"}:  # the files are the splits
        split_column = split_column if version > 1 else None
    elif split_column is not None:
        split_ids = _read_split_ids(table, split_column, has_label)
        notes.append(f"Split column: {split_column}")
    if not has_label.all():
        notes.append(f"Rows without a label dropped: {(~has_label).sum():,} of {len(has_label):,}")
    if markers and flags.missing_labels is None and version > 1:
        notes.append(f"Read as missing labels: {abbreviate_names(markers)}; --missing_labels=none makes them classes")
    rows = np.flatnonzero(has_label)[np.argsort(split_ids[has_label], kind="stable")]
    split_sizes = {SPLITS[index]: int(size) for index, size in enumerate(np.bincount(split_ids[rows])) if size}
    description = first.describe_column(label_columns[0])
    if "train" not in split_sizes:
        raise InputError(f"{description} has no labels for training")
    train_names = sort_class_names(values[index] for index in np.unique(value_ids[rows[: split_sizes["train"]]]))
    if (known_names := first.class_names.get(label_columns[0])) is None and not class_names:
        check_class_names(train_names, split_sizes["train"], description, flags.missing_labels, version)
    table, label_names = (
        table.drop_columns({split_column, *label_columns}).take(rows),
        np.array(values)[value_ids[rows]],
    )
    group_column = None
    if flags.group_column is None and version > 1:
        names = [name for name in table.columns if name not in (*feature_names, file_column, *table.image_columns)]
        group_column = find_group_column(table, names, np.unique(label_names, return_inverse=True)[1], path_ids[rows])
    elif flags.group_column not in (None, "none"):
        group_column = table.require_column(flags.group_column or "", "--group_column")
    if group_column is not None:
        notes.append(GROUP_NOTE + group_column)
    return LabeledTable(
        table if file_column is None else table._replace(columns={file_column: table.columns[file_column]}),
        list(first.columns),
        split_sizes,
        label_columns[0],
        label_names,
        known_names or train_names,
        group_column,
        None if group_column is None else read_groups(table, group_column),
        list(paths),
        path_ids[rows],
        row_indices[rows],
        tuple(notes),
    )


def resolve_columns(table: Table, flags: ColumnFlags, flag_name: str) -> list[str]:
    """Returns the columns of `table` that a flag lists."""
    return [table.require_column(name, f"--{flag_name}") for name in split_names(getattr(flags, flag_name))]


def _list_optional_columns(
    table: Table, flags: ColumnFlags, file_column: str | None, label_columns: list[str]
) -> set[str]:
    """Returns the columns that the files after the first need not have, since they are not features."""
    if file_column is not None:
        return set(table.columns) - {file_column, *label_columns}
    if feature_names := resolve_columns(table, flags, "feature_columns"):
        return set(table.columns) - {*feature_names, *label_columns}
    names = {name for name in table.columns if is_identifier(table, name)}
    names |= {*resolve_columns(table, flags, "ignore_columns"), table.find_column(flags.group_column or "") or ""}
    return names - {*resolve_columns(table, flags, "categorical_columns"), *label_columns}


def _has_labels(table: Table, train_table: Table, label_columns: list[str]) -> bool:
    names = [name for name in map(table.find_column, label_columns) if name is not None]
    if not train_table.has_header and len(table.columns) < len(train_table.columns):
        return False
    if table.row_count and table.has_header != train_table.has_header:
        raise InputError(f"only one of {train_table.name} and {table.name} has a header")
    if len(names) < len(label_columns):
        return False
    cells = set(convert_to_text(table.columns[names[0]], table.name).unique().to_pylist())
    return not cells <= MISSING_NUMBER_CELLS | {"-1"}


def _read_split_ids(table: Table, name: str, has_label: np.ndarray) -> np.ndarray:
    encoded: pa.DictionaryArray = convert_to_text(table.columns[name], name).dictionary_encode()
    cells, cell_ids = encoded.dictionary.to_pylist(), encoded.indices.to_numpy()
    splits = list(map(parse_split_name, cells))
    for index in np.unique(cell_ids[has_label]):
        if splits[index] is None:
            raise InputError(f"{table.describe_column(name)} has {cells[index]!r}, not train, validation or test")
    return np.array([SPLITS.index(split or "train") for split in splits])[cell_ids]
