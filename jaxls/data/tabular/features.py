"""Builds a dataset of vectors from a labeled table, leaving out the columns that must not be features."""

import os
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from jaxls.data.classes import convert_to_class_indices
from jaxls.data.column_flags import ColumnFlags, split_names
from jaxls.data.dataset import Dataset, Split
from jaxls.data.duplicates import compute_vector_digests
from jaxls.data.rules import DataRules
from jaxls.data.tabular.cells import Categories, ColumnValues, infer_column, is_encodable
from jaxls.data.tabular.columns import is_id_name, is_label_name, split_words
from jaxls.data.tabular.encoding import MAX_CATEGORY_COUNT, EncodedTable, ParsedColumns, fit_schema, refit_encoding
from jaxls.data.tabular.identifiers import (
    MIN_EVIDENCE_ROW_COUNT,
    copies_labels,
    is_counter,
    is_identifier,
    is_one_to_one,
)
from jaxls.data.tabular.labeled_table import LabeledTable
from jaxls.data.tabular.numbers import find_decimal_mark, is_text
from jaxls.data.tabular.schema import ColumnSchema, TableSchema
from jaxls.errors import InputError, abbreviate_names

_LABEL_COPY = "copies of the labels"


def build_table_dataset(labeled: LabeledTable, flags: ColumnFlags, rules: DataRules) -> Dataset:
    """Returns the dataset of the feature columns of `labeled`."""
    table, version = labeled.table, rules.table_version
    labels = convert_to_class_indices(labeled.label_names, labeled.class_names, "a held-out split")
    decimal_mark = find_decimal_mark(table.columns.values())
    features, notes = _select_features(labeled, labels[: labeled.split_sizes["train"]], flags, decimal_mark, version)
    if not features:
        raise InputError(
            f"{table.name} has no column of numbers or categories to train on. "
            + "".join(f"{note}. " for note in notes)
            + "Convert text to embeddings, name the columns in --feature_columns, "
            "or set --file_column to a column that names images"
        )
    features.sort(key=lambda feature: feature[0].kind == "category")
    columns = ParsedColumns.from_columns({each.name: values for each, values in features}, table.row_count)
    schema = TableSchema([each for each, _ in features])
    if version > 1:
        names = (labeled.column_names, labeled.label_column, labeled.group_column)
        schema = TableSchema(schema.columns, *names, table.has_header, table.field_count, table.delimiter, decimal_mark)
    store = EncodedTable(columns, fit_schema(schema, columns, np.arange(labeled.split_sizes["train"])))
    cells = columns.hash_cells()
    examples = Split.from_arrays(
        store, labels, compute_vector_digests(cells)[0], labeled.get_names(), groups=labeled.groups
    )
    dataset = Dataset.from_splits(
        examples.partition(labeled.split_sizes),
        labeled.class_names,
        cells,
        notes=(*labeled.notes, *_describe_features(schema, columns), *notes),
        rules=rules,
        extra_fingerprints=schema.compute_fingerprints() if version > 1 else {},
    )
    return refit_encoding(dataset)


def _select_features(
    labeled: LabeledTable, train_labels: np.ndarray, flags: ColumnFlags, decimal_mark: str | None, version: int
) -> tuple[list[tuple[ColumnSchema, ColumnValues]], list[str]]:
    """Returns the feature columns, and notes on the others."""
    table = labeled.table
    selected, ignored, categorical = (
        {column for name in split_names(text) if (column := table.find_column(name))}
        for text in (flags.feature_columns, flags.ignore_columns, flags.categorical_columns)
    )
    if conflicts := sorted(ignored & (selected | categorical)):
        raise InputError(f"--ignore_columns names {abbreviate_names(conflicts)}, which another flag makes a feature")
    if len(selected) < len(set(split_names(flags.feature_columns))):
        raise InputError(f"--feature_columns must not name the label column, {labeled.label_column}, or a column twice")
    # Version 1 reads a declared category of integers as numbers.
    declared = set(table.categorical_columns) & {
        name for name, cells in table.columns.items() if version > 1 or is_text(cells)
    }
    table = table._replace(categorical_columns=(*declared, *categorical))
    ignored_names, names = defaultdict(list), []
    for name, cells in table.columns.items():
        if name in ignored or (selected and name not in selected):
            ignored_names["by the flags"].append(name)
        elif name in selected | categorical:
            if not is_encodable(cells):
                raise InputError(
                    f"{table.describe_column(name)} holds neither numbers nor categories, but {cells.type}"
                )
            names.append(name)
        elif name == labeled.group_column or (is_identifier(table, name) if version > 1 else is_id_name(name)):
            ignored_names["ids"].append(name)
        elif not is_encodable(cells):
            ignored_names["neither numbers nor categories"].append(name)
        else:
            names.append(name)
    with ThreadPoolExecutor(os.process_cpu_count()) as executor:  # pyarrow releases the GIL
        parsed_columns = list(executor.map(lambda name: infer_column(table, name, decimal_mark, version), names))
    features = []
    for name, (schema, values) in zip(names, parsed_columns, strict=True):
        is_named_like_label = is_label_name(name) or split_words(labeled.label_column) in split_words(name)
        reason = None if name in selected else _find_defect(values, train_labels, is_named_like_label, version)
        if reason is None or (name in categorical and reason != _LABEL_COPY):
            features.append((schema, values))
        else:
            ignored_names[reason].append(name)
    notes = [f"Ignored columns ({reason}): {abbreviate_names(names, 200)}" for reason, names in ignored_names.items()]
    return features, notes


def _find_defect(column: ColumnValues, labels: np.ndarray, is_named_like_label: bool, version: int) -> str | None:
    """Returns why `column` must not be a feature, if there is a reason. `labels` are those of its first rows."""
    if isinstance(column, Categories):
        values, is_missing, is_scalar = column.value_ids[: len(labels)], column.is_missing[: len(labels)], True
    else:
        values, is_scalar = column[: len(labels), 0], column.shape[1] == 1
        is_missing = np.isnan(values)
    if is_scalar and is_named_like_label and is_one_to_one(values, labels):
        return _LABEL_COPY
    if is_scalar and version > 1 and copies_labels(values, is_missing, labels):
        return _LABEL_COPY
    if isinstance(column, Categories):
        counts = np.bincount(values[~is_missing])
        is_free_text = counts.max(initial=0) <= 1 or np.count_nonzero(counts) > max(
            MIN_EVIDENCE_ROW_COUNT, counts.sum() / 2
        )
        return "text with mostly distinct values" if is_free_text else None
    if is_missing.all():
        return "empty"
    return "ids" if is_scalar and is_counter(values, version) else None


def _describe_features(schema: TableSchema, columns: ParsedColumns) -> list[str]:
    kinds = [column.kind for column in schema.columns]
    dates = f", {kinds.count('date'):,} of dates" if "date" in kinds else ""
    notes = [f"Feature columns: {kinds.count('number'):,} numeric, {kinds.count('category'):,} categorical{dates}"]
    if cells := [f"{column.name}={cell!r}" for column in schema.columns for cell in column.missing_cells]:
        notes.append(f"Read as missing numbers: {abbreviate_names(cells, 200)}")
    if names := [name for name, column in columns.categories.items() if len(column.values) > MAX_CATEGORY_COUNT]:
        notes.append(
            f"Only the {MAX_CATEGORY_COUNT} most frequent categories are encoded of: {abbreviate_names(names)}"
        )
    return notes
