"""Builds a dataset of vectors from a labeled table, leaving out the columns that must not be features."""

import os
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxls.data.classes import convert_to_class_indices
from jaxls.data.dataset import Dataset, Split
from jaxls.data.duplicates import compute_vector_digests
from jaxls.data.rules import DataRules
from jaxls.data.tabular.columns import is_id_name, is_label_name, split_words
from jaxls.data.tabular.encoding import (
    MAX_CATEGORY_COUNT,
    Categories,
    EncodedTable,
    ParsedColumns,
    fit_encoding,
    parse_column,
    refit_encoding,
)
from jaxls.data.tabular.labeled_table import LabeledTable
from jaxls.data.tabular.numbers import find_decimal_mark
from jaxls.errors import InputError, abbreviate_names

_MIN_EVIDENCE_ROW_COUNT = 20  # in fewer rows, a feature may be distinct or increasing by chance


def build_table_dataset(labeled: LabeledTable, rules: DataRules) -> Dataset:
    """Returns the dataset of the feature columns of `labeled`."""
    table, train_count = labeled.table, labeled.split_sizes["train"]
    labels = convert_to_class_indices(labeled.label_names, labeled.class_names, "a held-out split")
    decimal_mark = find_decimal_mark(table.columns.values())
    features, ignored_names = {}, defaultdict(list)
    names = []
    for name, cells in table.columns.items():
        if is_id_name(name) or not _is_encodable(cells):
            ignored_names["ids" if is_id_name(name) else "neither numbers nor categories"].append(name)
        else:
            names.append(name)
    with ThreadPoolExecutor(os.process_cpu_count()) as executor:  # pyarrow releases the GIL
        parsed_columns = list(executor.map(lambda name: parse_column(table, name, decimal_mark), names))
    for name, column in zip(names, parsed_columns, strict=True):
        values = column.value_ids[:train_count] if isinstance(column, Categories) else column[:train_count, 0]
        is_scalar = isinstance(column, Categories) or column.shape[1] == 1
        is_named_like_label = is_label_name(name) or split_words(labeled.label_column) in split_words(name)
        if is_scalar and is_named_like_label and _is_one_to_one(values, labels[:train_count]):
            ignored_names["copies of the labels"].append(name)
        elif isinstance(column, Categories) and _is_free_text(column, train_count):
            ignored_names["text with mostly distinct values"].append(name)
        elif isinstance(column, np.ndarray) and np.isnan(values).all():
            ignored_names["empty"].append(name)
        elif isinstance(column, np.ndarray) and is_scalar and _is_counter(values):
            ignored_names["ids"].append(name)
        else:
            features[name] = column
    notes = [f"Ignored columns ({reason}): {abbreviate_names(names, 200)}" for reason, names in ignored_names.items()]
    if not features:
        raise InputError(
            f"{table.name} has no column of numbers or categories to train on. "
            + "".join(f"{note}. " for note in notes)
            + "Convert text to embeddings, or set --file_column to a column that names images"
        )
    columns = ParsedColumns.from_columns(features, table.row_count)
    notes.insert(0, f"Feature columns: {len(columns.sizes):,} numeric, {len(columns.categories):,} categorical")
    if names := [name for name, column in columns.categories.items() if len(column.values) > MAX_CATEGORY_COUNT]:
        notes.append(
            f"Only the {MAX_CATEGORY_COUNT} most frequent categories are encoded of: {abbreviate_names(names)}"
        )
    store = EncodedTable(columns, fit_encoding(columns, np.arange(train_count)))
    (digests,) = compute_vector_digests(columns.hash_cells())
    splits = Split.from_arrays(store, labels, digests, labeled.get_names()).partition(labeled.split_sizes)
    return refit_encoding(
        Dataset.from_splits(
            splits, labeled.class_names, notes=(*labeled.notes, *notes), rules=rules, cells=columns.hash_cells()
        )
    )


def _is_encodable(cells: pa.Array) -> bool:
    if not pa.types.is_nested(data_type := cells.type):
        return True
    is_list = pa.types.is_list(data_type) or pa.types.is_large_list(data_type) or pa.types.is_fixed_size_list(data_type)
    if is_list and pa.types.is_integer(data_type.value_type):  # tokens vary in number
        return len(pc.list_value_length(cells).unique()) == 1
    return is_list and pa.types.is_floating(data_type.value_type)


def _is_one_to_one(values: np.ndarray, labels: np.ndarray) -> bool:
    distinct_values, value_ids = np.unique(values, return_inverse=True)
    pair_count = len(np.unique(value_ids.astype(np.int64) * (labels.max() + 1) + labels))
    return pair_count == len(distinct_values) == len(np.unique(labels))


def _is_free_text(column: Categories, train_count: int) -> bool:
    counts = np.bincount(column.value_ids[:train_count], minlength=len(column.values))
    counts = counts[[value != "" for value in column.values]]
    return bool(counts.max(initial=0) <= 1 or np.count_nonzero(counts) > max(_MIN_EVIDENCE_ROW_COUNT, counts.sum() / 2))


def _is_counter(values: np.ndarray) -> bool:
    """Returns whether `values` are integers that increase from row to row, or consecutive integers in any order."""
    if (
        len(values) < _MIN_EVIDENCE_ROW_COUNT
        or len(np.unique(values[:_MIN_EVIDENCE_ROW_COUNT])) < _MIN_EVIDENCE_ROW_COUNT
    ):
        return False
    if (values != values.round()).any():
        return False
    return bool(
        (np.diff(values) > 0).all() or (np.ptp(values) < 2 * len(values) and len(np.unique(values)) == len(values))
    )
