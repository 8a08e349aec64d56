"""Joins the tables of a dataset, and separates their labels and splits from the other columns."""

import re
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from jaxls.data.classes import check_no_unlabeled_marker, sort_class_names
from jaxls.data.sources.layout import SPLITS, parse_split_name
from jaxls.data.tabular.columns import find_name_column, find_split_column, read_one_hot, select_label_columns
from jaxls.data.tabular.numbers import MISSING_NUMBER_CELLS
from jaxls.data.tabular.table import Table, concatenate_tables, convert_to_text, normalize_cells, read_table
from jaxls.errors import InputError, abbreviate_names

_INTEGER_PATTERN = re.compile(r"(-?\d+)(?:[.,]0*|\.0*e\+00)?")
_FRACTION_PATTERN = re.compile(r"-?\d*[.,]\d+(e[-+]?\d+)?", re.IGNORECASE)
_MAX_SPARSE_CLASS_COUNT = 20


class LabeledTable(NamedTuple):
    """Holds the N labeled rows of all files, ordered by split."""

    table: Table  # without the columns of labels and splits
    split_sizes: dict[str, int]  # "train" first
    label_column: str
    label_names: np.ndarray  # (N,) class names
    class_names: list[str]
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
    label_column: str | None,
    file_column: str | None,
    *,
    test_columns: Collection[str] = (),
    class_names: Collection[str] = (),
) -> LabeledTable:
    """Returns the labeled rows. Rows and held-out files without labels are dropped and noted.

    Args:
        paths_by_split: The files of "train" and then of any other split.
        label_column: A value of `--label_column`.
        file_column: The column of images, if any.
        test_columns: The columns of a test table that is not among the files.
        class_names: The classes, if they are known from elsewhere.
    """
    sources = [(split, path, read_table(path)) for split, paths in paths_by_split.items() for path in paths]
    first = sources[0][2]
    if not first.row_count:
        raise InputError(f"{first.name} has no rows")
    if label_column:
        label_columns = [first.require_column(label_column, "--label_column")]
    else:
        test_columns = sources[-1][2].columns if sources[-1][0] != "train" and first.has_header else test_columns
        label_columns = select_label_columns(first, file_column, test_columns, class_names)
    is_labeled = [split == "train" or _has_labels(table, first, label_columns) for split, _, table in sources]
    notes = [f"Label column: {abbreviate_names(label_columns)}"]
    notes += [
        f"Ignored unlabeled split: {source[1]}" for source, kept in zip(sources, is_labeled, strict=True) if not kept
    ]
    splits, paths, tables = zip(
        *(source for source, kept in zip(sources, is_labeled, strict=True) if kept), strict=True
    )
    split_column = find_split_column(first) if set(splits) == {"train"} else None
    if file_column is not None:  # held-out files need not have the other columns
        kept_names = [name for name in first.columns if name in (file_column, split_column, *label_columns)]
        first = first._replace(columns={name: first.columns[name] for name in kept_names})
    table = concatenate_tables([first, *tables[1:]])
    path_ids = np.repeat(np.arange(len(tables)), [each.row_count for each in tables])
    row_indices = np.concatenate([np.arange(each.row_count) for each in tables])
    values, value_ids = _read_labels(table, label_columns)
    has_label = np.array(values)[value_ids] != ""
    split_ids = np.array([SPLITS.index(split) for split in splits])[path_ids]
    if split_column is not None and split_column not in label_columns:
        split_ids = _read_split_ids(table, split_column, has_label)
        notes.append(f"Split column: {split_column}")
    if not has_label.all():
        notes.append(f"Rows without a label dropped: {(~has_label).sum():,} of {len(has_label):,}")
    rows = np.flatnonzero(has_label)[np.argsort(split_ids[has_label], kind="stable")]
    split_sizes = {SPLITS[index]: int(size) for index, size in enumerate(np.bincount(split_ids[rows])) if size}
    description = f"column {label_columns[0]!r} of {first.name}"
    if "train" not in split_sizes:
        raise InputError(f"{description} has no labels for training")
    train_names = sort_class_names(values[index] for index in np.unique(value_ids[rows[: split_sizes["train"]]]))
    if (known_names := first.class_names.get(label_columns[0])) is None and not class_names:
        _check_class_names(train_names, split_sizes["train"], description)
    other_columns = {
        name: column for name, column in table.columns.items() if name not in (split_column, *label_columns)
    }
    return LabeledTable(
        table._replace(columns=other_columns).take(rows),
        split_sizes,
        label_columns[0],
        np.array(values)[value_ids[rows]],
        known_names or train_names,
        list(paths),
        path_ids[rows],
        row_indices[rows],
        tuple(notes),
    )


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


def _read_labels(table: Table, label_columns: list[str]) -> tuple[list[str], np.ndarray]:
    """Returns class names, of which an empty one means no label, and (N,) indices into them."""
    if len(label_columns) > 1:
        if (indices := read_one_hot(table, label_columns)) is None:
            raise InputError(f"the columns {abbreviate_names(label_columns)} are not one-hot in every file")
        return label_columns, indices
    description = f"column {label_columns[0]!r} of {table.name}"
    encoded = convert_to_text(table.columns[label_columns[0]], description).dictionary_encode()
    if label_columns[0] in table.class_names:
        return encoded.dictionary.to_pylist(), encoded.indices.to_numpy()
    names = normalize_cells(encoded.dictionary).to_pylist()
    if len(present_names := set(names) - MISSING_NUMBER_CELLS) > 1:
        if all(map(_INTEGER_PATTERN.fullmatch, present_names)):
            names = [match[1] if (match := _INTEGER_PATTERN.fullmatch(name)) else "" for name in names]
        elif all(_INTEGER_PATTERN.fullmatch(name) or _FRACTION_PATTERN.fullmatch(name) for name in present_names):
            example = next(name for name in names if name in present_names and not _INTEGER_PATTERN.fullmatch(name))
            raise InputError(f"{description} has non-integer numbers such as {example}, which are not class labels")
    return names, encoded.indices.to_numpy()


def _read_split_ids(table: Table, name: str, has_label: np.ndarray) -> np.ndarray:
    encoded: pa.DictionaryArray = convert_to_text(table.columns[name], name).dictionary_encode()
    cells, cell_ids = encoded.dictionary.to_pylist(), encoded.indices.to_numpy()
    splits = list(map(parse_split_name, cells))
    for index in np.unique(cell_ids[has_label]):
        if splits[index] is None:
            raise InputError(f"column {name!r} of {table.name} has {cells[index]!r}, not train, validation or test")
    return np.array([SPLITS.index(split or "train") for split in splits])[cell_ids]


def _check_class_names(names: list[str], row_count: int, description: str) -> None:
    check_no_unlabeled_marker(names, description)
    if len(names) > max(_MAX_SPARSE_CLASS_COUNT, row_count / 2):
        raise InputError(
            f"{description} has {len(names):,} distinct values in {row_count:,} rows, so they are not classes; "
            "set --label_column to another column"
        )
    first_spellings: dict[str, str] = {}
    for name in names:
        key = unicodedata.normalize("NFKC", name).casefold().removesuffix(".")
        if len(name) > 1 and (first := first_spellings.setdefault(key, name)) != name:  # a and A may be classes
            raise InputError(f"{description} has both {first!r} and {name!r}; spell each class in one way")
